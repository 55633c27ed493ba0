"""Operations that run on the host: Python callbacks, and whatever only JAX's CPU can do."""

import contextlib
import functools
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import numpy as np
from jaxlib.mlir import ir

from gingham.base import jax_private
from gingham.base.dtypes import Array
from gingham.base.errors import UnsupportedError
from gingham.base.interruptions import is_interruption
from gingham.graph.lowering.complex import Number, from_stored, is_complex, stored_type, to_stored
from gingham.graph.lowering.control import on_host
from gingham.graph.stablehlo import mlir, rehearsal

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
        return jax_private.callbacks[name]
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
        compiled = functools.cache(functools.partial(jax_private.compile_for_cpu, module))
        if not is_expected(
            op
        ):  # XLA crashes on some LAPACK calls of empty arrays, which never run.
            with _refusing(what):
                if target_of(op) and rehearsal.crashes(str(module)):
                    raise RuntimeError("it crashes there")
                compiled()

    def run(*arrays: Array) -> Sequence[Array]:
        with _refusing(what):
            return compiled()(*arrays)

    return run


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
    kinds = [(x.shape, x.dtype) for x in operands]

    def on_stored(*arrays: Array) -> list[Array]:
        given = (
            x.ravel().view(dtype).reshape(shape)
            for x, (shape, dtype) in zip(arrays, kinds, strict=True)
        )
        results = zip(function(*given), types, strict=True)
        return [
            np.ascontiguousarray(x, dtype).view(stored_type(shape, dtype)[1])
            if is_complex(dtype)
            else x
            for x, (shape, dtype) in results
        ]

    stored = on_host(on_stored, list(map(to_stored, operands)), [stored_type(*x) for x in types])
    return [from_stored(x, dtype) for x, (_, dtype) in zip(stored, types, strict=True)]
