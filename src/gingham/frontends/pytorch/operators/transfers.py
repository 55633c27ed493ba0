"""Copies between the host and the device."""

import contextlib
import math
from collections.abc import Callable
from typing import Any, TypeVar

import numpy as np
import torch

from gingham.base.dtypes import Array
from gingham.base.errors import OutOfMemoryError
from gingham.engine import local
from gingham.frontends.pytorch import private
from gingham.frontends.pytorch.compiling import views
from gingham.frontends.pytorch.private import Tensor
from gingham.frontends.pytorch.recording import mirrors
from gingham.frontends.pytorch.recording.recorder import recorder
from gingham.frontends.pytorch.recording.signals import holding, interruptible
from gingham.frontends.pytorch.storage import (
    DTYPES,
    Cell,
    Layout,
    all_bytes,
    bytes_of,
    cell_of,
    is_ours,
    new_tensor,
)

T = TypeVar("T")
LARGEST_READ_WHOLE = 1 << 20
"""Bytes. A small part of a larger storage is first cut out on the device."""


def layout_in_storage(x: Tensor) -> Layout:
    nbytes = cell_of(x).nbytes if is_ours(x) else x.untyped_storage().nbytes()
    return Layout(tuple(x.shape), x.stride(), x.dtype, nbytes, x.is_conj(), x.is_neg())


def _with_room(copy: Callable[[], T]) -> T:
    """The tape may hold memory that the script has let go."""
    with contextlib.suppress(OutOfMemoryError):
        return interruptible(copy)()
    recorder.release_memory()
    try:
        return interruptible(copy)()
    except OutOfMemoryError as error:
        raise torch.OutOfMemoryError(f"gingham is out of memory. {error}") from None


def _read(cell: Cell, into: Array) -> None:
    if (allocation := recorder.value_of(cell)) and cell.nbytes:
        _with_room(lambda: local.engine().download_early(allocation, into))
    else:
        into.fill(0)


@holding
def to_host(x: Tensor) -> Tensor:
    """With the same strides, unless it is a small part of its storage."""
    cell = cell_of(x)
    is_sliver = cell.nbytes > max(LARGEST_READ_WHOLE, 4 * x.nbytes)
    if is_sliver and x.dtype in DTYPES:
        cell = cell_of(x := x.detach().clone())
    _read(cell, bytes_of(data := torch.empty(cell.nbytes, dtype=torch.uint8, device="cpu")))
    return layout_in_storage(x).over(data, x.storage_offset())


@holding
def to_device(x: Tensor) -> Tensor:
    """With the same strides, if it has no gaps."""
    x = x.resolve_conj().resolve_neg()
    if not views.is_whole(layout := Layout.of(x)):
        layout = Layout.of(x := x.contiguous())
    result, start = new_tensor(layout), x.storage_offset() * x.itemsize
    if layout.nbytes:
        cell, data = cell_of(result), bytes_of(x)[start : start + layout.nbytes]
        recorder.before_upload(layout.nbytes)
        allocation = _with_room(lambda: local.engine().upload(data))
        cell.assign(allocation, mirrors.of_upload(data, layout.dtype))
    return result


def overwrite(target: Tensor, source: Tensor) -> None:
    """Copies from the host. Any conversion is done there, since the device may lack the source's type."""
    layout = layout_in_storage(target)
    if views.is_whole(layout) and not (layout.conjugate or layout.negative):
        if Layout.of(source) != layout:
            like = torch.empty_strided(
                layout.shape, layout.strides, dtype=layout.dtype, device="cpu"
            )
            source = like.copy_(source)
        new = cell_of(to_device(source))
        recorder.replace(cell_of(target), new.allocation, new.mirror)
    elif target.dtype in DTYPES:
        target.copy_(to_device(source.to(target.dtype)))
    else:
        edit_on_host(target, lambda x: x.copy_(source))


def edit_on_host(target: Tensor, edit: Callable[[Tensor], Any]) -> None:
    """Through its whole storage, which serves any type and any strides."""
    whole = all_bytes(cell_of(target))
    edit(layout_in_storage(target).over(data := to_host(whole), target.storage_offset()))
    overwrite(whole, data)


def copy_(target: Tensor, source: Any, non_blocking: bool = False) -> Any:
    if not isinstance(source, torch.Tensor) or (is_ours(target) and is_ours(source)):
        return NotImplemented
    if is_ours(source):
        return target.copy_(to_host(source))
    overwrite(target, source.cpu())
    return target


def to_copy(x: Tensor, **options: Any) -> Any:
    device = options.pop("device", None) or x.device
    if device.type == private.NAME and is_ours(x):
        return NotImplemented
    x = x.data  # A lazy parameter refuses to tell its shape.
    options = {
        key: options[key] for key in ("dtype", "memory_format") if options.get(key) is not None
    }
    if is_ours(x):
        host = to_host(x)
        is_tight = views.is_whole(layout_in_storage(host)) and not (x.is_conj() or x.is_neg())
        return host.to(device, copy=not is_tight, **options)
    return to_device(x.to("cpu", **options))


def item(x: Tensor) -> Any:
    dtype, cell = DTYPES.get(x.dtype), cell_of(x)
    if dtype is not None and x.numel() and not (x.is_conj() or x.is_neg()):
        if (known := recorder.mirrored_value_of(cell)) is not None:
            return np.frombuffer(known, dtype, 1, x.storage_offset() * x.itemsize).item()
        if cell.nbytes == x.itemsize:
            _read(cell, value := np.empty(1, dtype))
            return value.item()
    if math.prod(x.shape) != 1 and x.numel():
        x = x[(0,) * x.dim()]
    return to_host(x).item()
