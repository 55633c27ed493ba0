"""Reading MLIR's types and attributes as Python values."""

import functools
import re
from typing import Any

import numpy as np
from jaxlib.mlir import ir
from jaxlib.mlir.dialects import stablehlo

from gingham.base import dtypes
from gingham.base.dtypes import Array, DType
from gingham.base.errors import UnsupportedError
from gingham.base.jax_private import make_ir_context
from gingham.graph.tensor import Shape

ELEMENT_TYPES: dict[str, DType] = {
    "i1": dtypes.BOOL,
    "i8": dtypes.I8, "i16": dtypes.I16, "i32": dtypes.I32, "i64": dtypes.I64,
    "ui8": dtypes.U8, "ui16": dtypes.U16, "ui32": dtypes.U32, "ui64": dtypes.U64,
    "f16": dtypes.F16, "bf16": dtypes.BF16, "f32": dtypes.F32, "f64": dtypes.F64,
}  # fmt: skip
TensorType = tuple[Shape, DType]


def parse_module(artifact: bytes) -> Any:
    context = make_ir_context()
    context.allow_unregistered_dialects = True
    return stablehlo.deserialize_portable_artifact(context, artifact)


def current_version() -> list[int]:
    return [int(part) for part in stablehlo.get_current_version().split(".")]


def tensor_type(value: Any) -> TensorType:
    return _parse_type(str(value.type))


@functools.lru_cache(maxsize=4096)
def _parse_type(text: str) -> TensorType:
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


def dense_values(attribute: Any, shape: Shape, dtype: DType) -> Array:
    """The elements, or just one if all are equal."""
    dense: Any = ir.DenseElementsAttr(attribute)
    if 0 in shape:
        return np.empty(shape, dtype)
    if dtype == dtypes.BF16:
        values = _bfloat16_values(str(attribute))
        return values.reshape(() if dense.is_splat else shape)
    values = np.asarray(dense)
    return np.array(values.flat[0] if dense.is_splat else values, dtype)


def _bfloat16_values(text: str) -> Array:
    """Python's buffer protocol has no such type, so it is read from the attribute's text."""
    body = text[len("dense<") : text.rindex("> :")]
    if body.startswith('"'):
        return np.frombuffer(bytes.fromhex(body[3:-1]), dtypes.BF16)
    words = re.findall(r"[^\[\], ]+", body)
    patterns = (
        int(x, 16) if "x" in x else np.array(float(x), dtypes.BF16).view(np.uint16) for x in words
    )
    return np.fromiter(patterns, np.uint16).view(dtypes.BF16)


def integers(attribute: Any) -> list[int]:
    """Of an array or a dense tensor, flattened."""
    return [int(attribute[n]) for n in range(len(attribute))]


def enumerator(attribute: Any) -> str:
    """The value in `#stablehlo<comparison_direction LT>` and its like."""
    return str(attribute).rstrip(">").split()[-1].rpartition("<")[2]
