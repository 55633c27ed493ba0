"""The element types that programs may use, as NumPy dtypes."""

from typing import Any, TypeAlias

import ml_dtypes
import numpy as np
import numpy.typing as npt

DType: TypeAlias = np.dtype[Any]
Array: TypeAlias = npt.NDArray[Any]

BOOL: DType = np.dtype(np.bool_)
I8, I16, I32, I64 = (np.dtype(f"i{size}") for size in (1, 2, 4, 8))
U8, U16, U32, U64 = (np.dtype(f"u{size}") for size in (1, 2, 4, 8))
F16, F32, F64 = (np.dtype(f"f{size}") for size in (2, 4, 8))
BF16: DType = np.dtype(ml_dtypes.bfloat16)
C64, C128 = (np.dtype(f"c{size}") for size in (8, 16))

FLOATS = frozenset({F16, BF16, F32, F64})


def is_float(dtype: DType) -> bool:
    return dtype in FLOATS


def bits(dtype: DType) -> int:
    return 8 * dtype.itemsize


def unsigned(dtype: DType) -> DType:
    return np.dtype(f"u{dtype.itemsize}")


def signed(dtype: DType) -> DType:
    return np.dtype(f"i{dtype.itemsize}")


def widened(dtype: DType) -> DType:
    """The type in which a device computes on this one: none has narrow arithmetic for sure."""
    if dtype.itemsize >= 4 or dtype == BOOL:
        return dtype
    return F32 if is_float(dtype) else I32 if dtype.kind == "i" else U32


def float_info(dtype: DType) -> Any:
    return ml_dtypes.finfo(dtype)


def extremes(dtype: DType) -> tuple[float, float]:
    """The values that compare below and above all others."""
    if is_float(dtype):
        return -np.inf, np.inf
    if dtype == BOOL:
        return False, True
    return np.iinfo(dtype).min, np.iinfo(dtype).max
