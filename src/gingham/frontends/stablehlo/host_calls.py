"""Operations that run on the host: Python callbacks, and whatever only JAX's CPU can do."""

import contextlib
import functools
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from jaxlib.mlir import ir

from gingham.base.dtypes import Array
from gingham.base.errors import UnsupportedError
from gingham.base.interruptions import is_interruption
from gingham.frontends import jax_private
from gingham.frontends.stablehlo import mlir, rehearsal
from gingham.graph.lowering.complex import Number, from_stored, is_complex, stored_type, to_stored
from gingham.graph.lowering.control import on_host

LINEAR_ALGEBRA = ("lapack_", "Qr", "ProductOfElementaryHouseholderReflectors", "Eigh")
HostFunction = Callable[..., Sequence[Array]]


def target_of(op: Any) -> str:
    return op.attributes["call_target_name"].value if "call_target_name" in op.attributes else ""


def is_callback(op: Any) -> bool:
    return target_of(op) == jax_private.CALLBACK


def has_effect(op: Any) -> bool:
    marks = op.attributes
    return is_callback(op) and "has_side_effect" in marks and marks["has_side_effect"].value


def is_expected(op: Any) -> bool:
    """Nobody would want it on the device, so it needs no notice."""
    return target_of(op).startswith((jax_private.CALLBACK, *LINEAR_ALGEBRA))


def function_for(op: Any, functions: Mapping[str, Any]) -> HostFunction:
    """`functions` are those of its module."""
    if is_callback(op):
        name = op.attributes["backend_config"].value if "backend_config" in op.attributes else ""
        if name not in jax_private.callbacks:
            raise UnsupportedError("its callback is not one of this process's. Trace it again here")
        return _Callback(name)
    with op.context, op.location:
        signature = ir.FunctionType.get([x.type for x in op.operands], mlir.flat_results(op))
        module = ir.Module.create()
        with ir.InsertionPoint(module.body):
            attributes = {
                "sym_name": ir.StringAttr.get("main"),
                "function_type": ir.TypeAttr.get(signature),
            }
            main = ir.Operation.create("func.func", attributes=attributes, regions=1)
            for name in mlir.needed_functions(op, functions):
                functions[name].clone()
        block = main.regions[0].blocks.append(*signature.inputs)
        with ir.InsertionPoint(block):
            if mlir.gives_tuple(op):
                marks = {name: op.attributes[name] for name in op.attributes}
                alone = ir.Operation.create(op.name, signature.results, list(op.operands), marks)
            else:
                alone = op.clone()
            for number, argument in enumerate(block.arguments):
                alone.operands[number] = argument
            ir.Operation.create("func.return", operands=list(alone.results))
    what = f"the custom call {target_of(op)!r}" if target_of(op) else "this operation"
    function = _OnCpu(str(module), what)
    if not is_expected(op):  # XLA crashes on some LAPACK calls of empty arrays, which never run.
        with _refusing(what):
            if target_of(op) and rehearsal.crashes(function.module):
                raise RuntimeError("it crashes there")
            _compiled(function.module)
    return function


class _Callback:
    """A stored program names it, and only the very module that names it finds that program."""

    def __init__(self, name: str) -> None:
        self.name, self._function = name, jax_private.callbacks[name]

    def __reduce__(self) -> tuple[Any, ...]:
        return _Callback, (self.name,)

    def __call__(self, *arrays: Array) -> Sequence[Array]:
        return list(self._function(*arrays))


@dataclass(frozen=True)
class _OnCpu:
    module: str
    what: str

    def __call__(self, *arrays: Array) -> Sequence[Array]:
        with _refusing(self.what):
            return _compiled(self.module)(*arrays)


@functools.lru_cache(maxsize=256)
def _compiled(module: str) -> HostFunction:
    context = jax_private.make_ir_context()
    context.allow_unregistered_dialects = True
    return jax_private.compile_for_cpu(ir.Module.parse(module, context))


@contextlib.contextmanager
def _refusing(what: str) -> Iterator[None]:
    try:
        yield
    except (RuntimeError, ValueError) as error:
        if is_interruption(error):
            raise
        raise UnsupportedError(
            f"neither gingham nor JAX's cpu back end can run {what} ({str(error).splitlines()[0]}). "
            "Write that part with standard JAX operations"
        ) from None


def call(
    function: HostFunction, operands: Sequence[Number], types: Sequence[mlir.TensorType]
) -> list[Number]:
    on_stored = functools.partial(
        _on_stored, function, [(x.shape, x.dtype) for x in operands], types
    )
    stored = on_host(on_stored, list(map(to_stored, operands)), [stored_type(*x) for x in types])
    return [from_stored(x, dtype) for x, (_, dtype) in zip(stored, types, strict=True)]


def _on_stored(
    function: HostFunction,
    operands: Sequence[mlir.TensorType],
    results: Sequence[mlir.TensorType],
    *arrays: Array,
) -> list[Array]:
    """A complex array is stored as pairs of reals."""
    pairs = zip(arrays, operands, strict=True)
    values = function(*(x.ravel().view(dtype).reshape(shape) for x, (shape, dtype) in pairs))
    return [
        np.ascontiguousarray(x, dtype).view(stored_type(shape, dtype)[1])
        if is_complex(dtype)
        else x
        for x, (shape, dtype) in zip(values, results, strict=True)
    ]


def in_order(function: HostFunction, *arrays: Array) -> list[Array]:
    """The last argument and the last result only keep side effects in their order."""
    return [*function(*arrays[:-1]), np.array(True)]
