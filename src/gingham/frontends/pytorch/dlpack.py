"""Makes tensors on the device through DLPack, the standard by which libraries share arrays.

It is the one way in which torch makes a tensor and its storage in a single call, and so the quickest by far.
"""

import ctypes
import struct
from collections.abc import Sequence
from typing import Any

import torch

from gingham.frontends.pytorch import private

EXTENSION_DEVICE, MOST_AXES = 12, 64
TYPES = {
    getattr(torch, name): code | getattr(torch, name).itemsize << 11 | 1 << 16
    for code, names in {
        0: "int8 int16 int32 int64",
        1: "uint8",
        2: "float16 float32 float64",
        4: "bfloat16",
        6: "bool",
    }.items()
    for name in names.split()
}
"""A code, the bits and one lane."""
HEAD = struct.Struct("QiiiIPP24x")
"""A `DLManagedTensor`: address, device, rank, type, shape, strides, and no offset, owner or deleter."""
PACKERS = [struct.Struct(f"{HEAD.format}{2 * n}q").pack_into for n in range(MOST_AXES + 1)]
"""By rank, with the shape and the strides after the head."""
_capsule = ctypes.PYFUNCTYPE(ctypes.py_object, ctypes.c_void_p, ctypes.c_char_p, ctypes.c_void_p)(
    ("PyCapsule_New", ctypes.pythonapi)
)
_allocate = ctypes.PYFUNCTYPE(ctypes.c_void_p, ctypes.c_size_t, ctypes.c_size_t)(
    ("PyMem_Calloc", ctypes.pythonapi)
)
_idle: list[tuple[int, Any]] = []
"""Structures with room for their axes. None is ever freed, since a dying tensor looks there for a deleter."""


def _structure() -> tuple[int, Any]:
    start = _allocate(1, size := HEAD.size + 16 * MOST_AXES)
    return start, (ctypes.c_char * size).from_address(start)


def tensor_at(
    address: int, dtype: torch.dtype, shape: Sequence[int], strides: Sequence[int]
) -> private.Tensor | None:
    """None if DLPack cannot describe it."""
    if (rank := len(shape)) > MOST_AXES or (code := TYPES.get(dtype)) is None:
        return None
    try:
        start, room = own = _idle.pop()
    except IndexError:
        start, room = own = _structure()
    axes = start + HEAD.size
    PACKERS[rank](
        room, 0, address, EXTENSION_DEVICE, 0, rank, code, axes, axes + 8 * rank, *shape, *strides
    )
    tensor = private.from_capsule(_capsule(start, b"dltensor", None))
    _idle.append(own)
    return tensor
