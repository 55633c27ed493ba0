"""What stands behind a tensor on the device.

All state is on the storage, as one flat array of bytes. A tensor is only a shape, strides and an offset
into it, which torch keeps itself. So views alias exactly as they do on the CPU.
"""

import itertools
import math
import weakref
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np
import torch

from gingham.base.dtypes import BF16, U8, Array, DType
from gingham.base.errors import UnsupportedError
from gingham.frontends.pytorch import native, private
from gingham.frontends.pytorch.private import Tensor

if TYPE_CHECKING:
    from gingham.runtime.memory import Allocation

_NAMES = "bool uint8 uint16 uint32 uint64 int8 int16 int32 int64 float16 float32 float64"
DTYPES: dict[torch.dtype, DType] = {
    getattr(torch, name): np.dtype(name) for name in f"{_NAMES} complex64 complex128".split()
} | {torch.bfloat16: BF16}
TORCH_DTYPES = {ours: theirs for theirs, ours in DTYPES.items()}
DLPACK_CODES = {
    dtype: code | dtype.itemsize << 11 | 1 << 16
    for code, dtypes in {
        0: (torch.int8, torch.int16, torch.int32, torch.int64),
        1: (torch.uint8,),
        2: (torch.float16, torch.float32, torch.float64),
        4: (torch.bfloat16,),
        6: (torch.bool,),
    }.items()
    for dtype in dtypes
}
"""A kind, the bits and one lane."""
MOST_AXES: int = native.lib.MOST_AXES
"""Of a tensor that is made through DLPack."""

DEVICE = torch.device("privateuseone", 0)
"""It goes by gingham's name once the device has been added."""
_addresses = itertools.count(1 << 60, 1 << 20)
"""Libraries tell storages apart by their addresses. No memory lies at these."""


class Mirror:
    """A storage's bytes on the host, or a way to compute them. See `recording/mirrors.py`."""

    __slots__ = ("_data", "_recipe", "depth")

    def __init__(self, recipe: Callable[[], Array | None], depth: int = 0) -> None:
        self._data: Array | None = None
        self._recipe: Callable[[], Array | None] | None = recipe
        self.depth = depth
        """Operations behind it that have not been computed."""

    def data(self) -> Array | None:
        if self._recipe:
            self._data, self._recipe, self.depth = self._recipe(), None, 0
        return self._data


class Cell:
    """A storage's contents. It dies with the last tensor, and then nobody needs its value."""

    nbytes = 0
    allocation: "Allocation | None" = None
    """None if its value has yet to be computed, or if it has never been given one."""
    tape: object = None
    slot = 0
    """Its number on that tape."""
    loss: str | None = None
    """Why it has no value, if the operation that was to give it one has failed."""
    mirror: Mirror | None = None
    ref: "weakref.ref[Cell]"
    """Kept for the next tape, since each new object hastens Python's next full collection."""

    def assign(self, allocation: "Allocation | None", mirror: Mirror | None) -> None:
        """A whole new value, with which it leaves the tape."""
        self.allocation, self.mirror, self.tape, self.loss = allocation, mirror, None, None

    def join(self, tape: object, slot: int) -> None:
        self.tape, self.slot = tape, slot

    def receive(self, allocation: "Allocation | None") -> None:
        self.allocation = allocation

    def spoil(self, loss: str | None) -> None:
        """That operation has failed. With no `loss`, it keeps its earlier value."""
        self.mirror, self.loss = None, loss

    def grow(self, nbytes: int) -> None:
        self.nbytes = nbytes


class Layout(NamedTuple):
    """All of a tensor that decides what an operation does with it. The offset is kept apart."""

    shape: tuple[int, ...]
    strides: tuple[int, ...]
    dtype: torch.dtype
    nbytes: int
    """Of its whole storage."""
    conjugate: bool = False
    negative: bool = False

    @classmethod
    def of(cls, x: Tensor) -> "Layout":
        """For a copy of it that has a storage to itself."""
        return cls.fitting(x.shape, x.stride(), x.dtype)

    @classmethod
    def fitting(cls, shape: Sequence[int], strides: Sequence[int], dtype: torch.dtype) -> "Layout":
        span = 1 + sum((n - 1) * step for n, step in zip(shape, strides, strict=True))
        return cls(tuple(shape), tuple(strides), dtype, 0 if 0 in shape else span * dtype.itemsize)

    @property
    def reach(self) -> int:
        """Elements in it or in its storage, whichever has more."""
        return max(math.prod(self.shape), self.nbytes // self.dtype.itemsize)

    def over(self, data: Tensor, offset: int) -> Tensor:
        """On the CPU, where `data` has the storage's bytes."""
        x = torch.empty(0, dtype=self.dtype, device="cpu")
        x.set_(data.untyped_storage(), offset, self.shape, self.strides)
        private.set_conjugate(x, self.conjugate)
        private.set_negative(x, self.negative)
        return x


def new_storage(nbytes: int) -> Any:
    (cell := Cell()).grow(nbytes)
    return storage_over(cell)


def storage_over(cell: Cell, address: int | None = None) -> Any:
    """By default at a new address, or at none if it is empty."""
    if address is None:
        address = next(_addresses) if cell.nbytes else 0
    storage = private.storage_at(address, DEVICE, cell.nbytes)
    storage.cell = cell
    return storage


def all_bytes(cell: Cell) -> Tensor:
    return private.tensor_over(
        storage_over(cell, next(_addresses)), torch.uint8, 0, [cell.nbytes], [1]
    )


def _without_dlpack(layout: Layout, cell: Cell) -> Tensor:
    return private.tensor_over(storage_over(cell), layout.dtype, 0, layout.shape, layout.strides)


native.supply(cell_type=Cell, next_address=_addresses.__next__, dlpack_codes=DLPACK_CODES)
native.supply(make_slowly=_without_dlpack)
new_tensor: Callable[[Layout], Tensor] = native.function("new_tensor")


def is_ours(x: object) -> bool:
    return isinstance(x, torch.Tensor) and x.device.type == private.NAME


def find_cell(x: Any) -> Cell | None:
    """None for a tensor that is elsewhere, or that has no storage, as a sparse one has not."""
    try:
        cell: Cell = x.untyped_storage().cell
    except (AttributeError, RuntimeError):
        return None
    return cell


def cell_of(x: Tensor) -> Cell:
    if x.layout != torch.strided:
        raise UnsupportedError(
            f"gingham has no tensors of layout {x.layout}. Make this one on the CPU."
        )
    if (cell := vars(x.untyped_storage()).get("cell")) is None:
        raise UnsupportedError(
            "This tensor was made from a raw address, and gingham's tensors have none. "
            "Share it through the CPU, with .cpu()."
        )
    assert isinstance(cell, Cell)
    return cell


def bytes_of(x: Tensor) -> Array:
    """The whole storage of a tensor on the CPU, without a copy."""
    whole = torch.empty(0, dtype=torch.uint8, device="cpu").set_(x.untyped_storage())
    return np.from_dlpack(whole) if whole.numel() else np.empty(0, U8)
