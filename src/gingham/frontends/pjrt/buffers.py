"""PJRT's buffers: copies to, from and between devices."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from gingham.base.dtypes import U8, Array, DType
from gingham.base.errors import UnsupportedError
from gingham.engine import local
from gingham.frontends.pjrt.api import as_error, ffi, serves, when_interrupted
from gingham.frontends.pjrt.handles import (
    DEVICES,
    MEMORIES,
    READY,
    TYPE_CODES,
    handles,
    shapes_of_one,
)
from gingham.graph.location import current_location

DTYPES = {code: dtype for dtype, code in TYPE_CODES.items()}
OTHER_TYPES = {30: "int1", 31: "uint1", 32: "float6", 33: "float6"}


def _host_array(
    address: Any, shape: Sequence[int], dtype: DType, strides: Sequence[int] = ()
) -> Array:
    """The caller's memory, not a copy."""
    if 0 in shape:
        return np.empty(shape, dtype)
    if not strides:
        return np.frombuffer(ffi.buffer(address, math.prod(shape) * dtype.itemsize), dtype)
    reaches = [stride * (extent - 1) for stride, extent in zip(strides, shape, strict=True)]
    before = -sum(reach for reach in reaches if reach < 0)
    memory = ffi.buffer(
        ffi.cast("char *", address) - before, sum(map(abs, reaches)) + dtype.itemsize
    )
    return np.ndarray(shape, dtype, memory, before, strides)


@serves("Client_BufferFromHostBuffer")
def _upload(a: Any) -> None:
    if a.type not in DTYPES:
        name = OTHER_TYPES.get(a.type, f"type {a.type}")
        place = f" at {source}" if (source := current_location().source) else ""
        raise UnsupportedError(
            f"gingham cannot hold the {name} array{place}. Cast it to one of {', '.join(map(str, TYPE_CODES))}."
        )
    shape, dtype = tuple(ffi.unpack(a.dims, a.rank)) if a.rank else (), DTYPES[a.type]
    strides = ffi.unpack(a.byte_strides, a.stride_count) if a.stride_count else ()
    values = np.ascontiguousarray(_host_array(a.data, shape, dtype, strides))
    handles.collect()
    device = MEMORIES.device_of(a.memory) if a.memory else DEVICES.device_of(a.device)
    allocation = local.engine_of(device).upload(values)
    shapes_of_one(shape, dtype, device).make([allocation], ffi.addressof(a, "buffer"))
    a.done = READY


@serves("Buffer_ToHostBuffer")
def _download(a: Any) -> None:
    buffer = a.self
    if not a.destination:
        a.size = buffer.bytes
        return
    dtype = DTYPES[buffer.type]
    values = _host_array(a.destination, [buffer.bytes // dtype.itemsize], dtype)
    local.engine_of(DEVICES.device_of(buffer.device)).download(handles.of_buffer(buffer), values)
    order = (
        ffi.unpack(a.layout.minor_to_major, a.layout.rank)[::-1]
        if a.layout and a.layout.rank > 1
        else []
    )
    if order != sorted(order):
        values[:] = values.reshape(ffi.unpack(buffer.dims, buffer.rank)).transpose(order).ravel()
    a.done = READY


@serves("Buffer_ReadyEvent", "Pointer")
def _wait(a: Any) -> None:
    """JAX aborts if this function fails, so an error is given as the event."""
    buffer = ffi.cast("Buffer *", a.self)
    try:
        local.engine_of(DEVICES.device_of(buffer.device)).wait(handles.of_buffer(buffer))
        a.value = READY
    except Exception as error:
        a.value = as_error(error)


def _give_up_waiting(a: Any, _: BaseException) -> None:
    """Whatever uses the array next waits for it again."""
    a.value = READY


when_interrupted("Buffer_ReadyEvent", _give_up_waiting)


def _copy(a: Any, target: int) -> None:
    """Arrays are never written, so a copy on the same device shares its original's memory."""
    original = ffi.cast("Buffer *", a.self)
    contents = handles.of_buffer(original)
    if (source := DEVICES.device_of(original.device)) != target:
        handles.collect()
        values = local.engine_of(source).fetch(contents, U8, original.bytes)
        contents = local.engine_of(target).upload(values)
    shape = tuple(ffi.unpack(original.dims, original.rank))
    shapes_of_one(shape, DTYPES[original.type], target).make([contents], ffi.addressof(a, "copy"))


serves("Buffer_CopyToDevice", "Copy")(lambda a: _copy(a, DEVICES.device_of(a.destination)))
serves("Buffer_CopyToMemory", "Copy")(lambda a: _copy(a, MEMORIES.device_of(a.destination)))
