"""Reading MLIR's types and attributes as Python values."""

import functools
import math
import re
from collections.abc import Mapping
from typing import Any

import numpy as np
from jaxlib.mlir import ir
from jaxlib.mlir.dialects import stablehlo

from gingham.base import dtypes
from gingham.base.dtypes import Array, DType
from gingham.base.errors import UnsupportedError
from gingham.frontends.jax_private import make_ir_context
from gingham.graph.lowering.complex import part_type
from gingham.graph.tensor import Shape

ELEMENT_TYPES: dict[str, DType] = {
    "i1": dtypes.BOOL,
    "i8": dtypes.I8, "i16": dtypes.I16, "i32": dtypes.I32, "i64": dtypes.I64,
    "ui8": dtypes.U8, "ui16": dtypes.U16, "ui32": dtypes.U32, "ui64": dtypes.U64,
    "f16": dtypes.F16, "bf16": dtypes.BF16, "f32": dtypes.F32, "f64": dtypes.F64,
    "complex<f32>": dtypes.C64, "complex<f64>": dtypes.C128,
    **{x.name.replace("int", "i"): x for x in sorted(dtypes.SMALL_INTEGERS, key=str)},
    **{"f" + x.name[5:].replace("_", "").upper(): x for x in sorted(dtypes.SMALL_FLOATS, key=str)},
}  # fmt: skip
TensorType = tuple[Shape, DType]


def parse_module(artifact: bytes) -> Any:
    context = make_ir_context()
    context.allow_unregistered_dialects = True
    return stablehlo.deserialize_portable_artifact(context, artifact)


def current_version() -> list[int]:
    return [int(part) for part in stablehlo.get_current_version().split(".")]


def functions(module: Any) -> dict[str, Any]:
    return {
        op.attributes["sym_name"].value: op.operation
        for op in module.body.operations
        if op.operation.name == "func.func"
    }


def called_computations(op: Any) -> list[str]:
    """The functions that a custom call names."""
    named = op.name == "stablehlo.custom_call" and "called_computations" in op.attributes
    return [x.value for x in op.attributes["called_computations"]] if named else []


def needed_functions(op: Any, functions: Mapping[str, Any]) -> list[str]:
    """Those that the operation names, and that they name in turn."""
    needed: dict[str, None] = {}
    pending = [op]

    def note(inner: Any) -> Any:
        direct = [x for x in ("callee", "decomposition") if x in inner.attributes]
        for name in (*called_computations(inner), *(inner.attributes[x].value for x in direct)):
            if name not in needed:
                needed[name] = None
                pending.append(functions[name])
        return ir.WalkResult.ADVANCE

    while pending:
        pending.pop().walk(note)
    return list(needed)


def argument_types(module: Any) -> list[TensorType]:
    return list(map(tensor_type, functions(module)["main"].regions[0].blocks[0].arguments))


def tensor_type(value: Any) -> TensorType:
    return _parse_type(str(value.type))


def flat_results(op: Any) -> list[Any]:
    """Their MLIR types. After a round trip through XLA, a custom call may give them as one tuple."""
    if gives_tuple(op):
        whole = ir.TupleType(op.result.type)
        return [whole.get_type(n) for n in range(whole.num_types)]
    return [x.type for x in op.results]


def result_types(op: Any) -> list[TensorType]:
    return [_parse_type(str(x)) for x in flat_results(op)]


def gives_tuple(op: Any) -> bool:
    return op.name == "stablehlo.custom_call" and any(
        str(x.type).startswith("tuple") for x in op.results
    )


@functools.lru_cache(maxsize=4096)
def _parse_type(text: str) -> TensorType:
    if text == "!stablehlo.token":
        return (0,), dtypes.BOOL
    match = re.fullmatch(r"tensor<((?:\d+x)*)([a-z].*)>", text)
    if match is None:
        raise UnsupportedError(
            f"gingham needs arrays of fixed shape, not {text}. Trace with fixed sizes"
        )
    if match[2] not in ELEMENT_TYPES:
        raise UnsupportedError(
            f"gingham has no element type {match[2]}. Cast to one of {', '.join(ELEMENT_TYPES)}"
        )
    return tuple(int(n) for n in match[1].split("x")[:-1]), ELEMENT_TYPES[match[2]]


def constant_values(op: Any, shape: Shape, dtype: DType) -> Array:
    """The elements, or just one if all are equal."""
    if 0 in shape:
        return np.empty(shape, dtype)
    # MLIR's bindings cannot hand these over.
    if dtype == dtypes.BF16 or dtype.kind == "c" or dtypes.is_small(dtype):
        values = _parse_values(op.get_asm(use_local_scope=True), dtype)
        return values.reshape(shape if values.size > 1 else ())
    dense: Any = ir.DenseElementsAttr(op.attributes["value"])
    values = np.asarray(dense)
    return np.array(values.flat[0] if dense.is_splat else values, dtype)


def _parse_values(text: str, dtype: DType) -> Array:
    body = text.partition("dense<")[2].partition(">")[0]
    if body.startswith('"'):
        return np.frombuffer(bytes.fromhex(body[3:-1]), dtype)
    part = part_type(dtype)
    pattern = np.dtype(f"u{part.itemsize}")
    words = re.findall(r"[^][(), ]+", body)
    bits = (int(x, 16) if "x" in x else np.array(float(x), part).view(pattern) for x in words)
    return np.fromiter(bits, pattern).view(dtype)


def integers(attribute: Any) -> list[int]:
    """Of an array or a dense tensor, flattened."""
    return [int(attribute[n]) for n in range(len(attribute))]


def enumerator(attribute: Any) -> str:
    """The value in `#stablehlo<comparison_direction LT>` and its like."""
    return str(attribute).rstrip(">").split()[-1].rpartition("<")[2]


def replica_groups(op: Any) -> list[list[int]]:
    """They come as a table, or as the axes of a mesh along which a group's members lie."""
    attribute = op.attributes["replica_groups"]
    if not (named := re.search(r"mesh = @([\w.$-]+)", str(attribute))):
        return [list(map(int, group)) for group in np.asarray(ir.DenseElementsAttr(attribute))]
    while op.parent:
        op = op.parent
    mesh = str(ir.SymbolTable(op)[named[1]].attributes["mesh"])
    extents = {name: int(size) for name, size in re.findall(r'"([^"]*)"=(\d+)', mesh)}
    along = [list(extents).index(x) for x in re.findall(r'name = "([^"]*)"', str(attribute))]
    devices = np.arange(math.prod(extents.values())).reshape(*extents.values())
    ordered = np.moveaxis(devices, along, range(-len(along), 0))
    return list(ordered.reshape(-1, math.prod(devices.shape[x] for x in along)).tolist())
