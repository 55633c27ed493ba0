"""Buffers as ranges of large blocks.

A driver may allow only 4,096 allocations, and takes long over each. So small buffers share blocks, in which
each takes the first gap that holds it. A large buffer is a block of its own. A block goes back to the driver
with its last buffer.
"""

import bisect
import functools
import weakref
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from gingham.base.dtypes import U8, Array
from gingham.base.errors import DeviceFullError
from gingham.base.target import ceil_div
from gingham.devices.vulkan.api import NULL, ffi, new
from gingham.devices.vulkan.cards import CACHED, DEVICE_LOCAL, MAPPABLE
from gingham.devices.vulkan.context import Context

USAGE = 0x1 | 0x2 | 0x20 | 0x20000
"""Copied from and to, and reached by kernels through its address."""
ALIGNMENT, WITH_ADDRESSES = 256, 2


class Need(NamedTuple):
    wanted: int
    unwanted: int = 0


ON_DEVICE = [Need(DEVICE_LOCAL, MAPPABLE), Need(DEVICE_LOCAL)]
ON_HOST = [Need(MAPPABLE | CACHED, DEVICE_LOCAL), Need(MAPPABLE | CACHED), Need(MAPPABLE)]
UNIFIED = [Need(DEVICE_LOCAL | MAPPABLE | CACHED), *ON_DEVICE]
WITHIN_REACH = [UNIFIED[0], Need(DEVICE_LOCAL | MAPPABLE), *ON_DEVICE]
FOR_TABLES = [Need(DEVICE_LOCAL | MAPPABLE), Need(MAPPABLE)]
"""The host writes it, and kernels read it."""


class Gaps:
    """The unused ranges of a block, in order."""

    def __init__(self, size: int) -> None:
        self.size, self._gaps = size, [(0, size)]

    def take(self, size: int) -> int | None:
        for place, (start, stop) in enumerate(self._gaps):
            if start + size <= stop:
                self._gaps[place : place + 1] = [(start + size, stop)] * (start + size < stop)
                return start
        return None

    def give(self, start: int, stop: int) -> None:
        gaps = self._gaps
        first = last = bisect.bisect(gaps, (start, stop))
        if first and gaps[first - 1][1] == start:
            start = gaps[first := first - 1][0]
        if last < len(gaps) and gaps[last][0] == stop:
            stop, last = gaps[last][1], last + 1
        gaps[first:last] = [(start, stop)]


class MemoryBlock:
    def __init__(self, context: Context, size: int, needs: Sequence[Need]) -> None:
        vk, device, families = context.vk, context.handle, list(context.families)
        self.context, self.gaps = context, Gaps(size)
        self.handle = context.create(
            self,
            "Buffer",
            size=size,
            usage=USAGE,
            sharingMode=len(families) > 1,
            queueFamilyIndexCount=len(families),
            pQueueFamilyIndices=ffi.new("u32[]", families),
        )
        vk.vkGetBufferMemoryRequirements(
            device, self.handle, asked := ffi.new("MemoryRequirements *")
        )
        memory, granted = self._allocate(asked.size, asked.memoryTypeBits, needs)
        context.call("vkBindBufferMemory", device, self.handle, memory, 0)
        about = new("BufferDeviceAddressInfo", buffer=self.handle)
        self.address: int = vk.vkGetBufferDeviceAddress(device, about)
        self.pointer, self.is_cached = 0, bool(granted & CACHED)
        if granted & MAPPABLE:
            context.call("vkMapMemory", device, memory, 0, size, 0, pointer := ffi.new("void **"))
            self.pointer = int(ffi.cast("uintptr_t", pointer[0]))

    def _allocate(self, size: int, allowed: int, needs: Sequence[Need]) -> tuple[int, int]:
        """Also returns the properties of the need that it met."""
        context, memory = self.context, self.context.card.memory()
        kinds = list(enumerate(memory.memoryTypes[0 : memory.memoryTypeCount]))
        choices = [
            (number, kind.heapIndex, wanted)
            for wanted, unwanted in needs
            for number, kind in kinds
            if allowed >> number & 1 and kind.propertyFlags & (wanted | unwanted) == wanted
        ]
        for number, heap, granted in choices:
            if size <= context.card.room_in(heap):
                flags = new("MemoryAllocateFlagsInfo", flags=WITH_ADDRESSES)
                info = new(
                    "MemoryAllocateInfo", pNext=flags, allocationSize=size, memoryTypeIndex=number
                )
                context.call(
                    "vkAllocateMemory", context.handle, info, NULL, made := ffi.new("Handle *")
                )
                return context.own(self, "vkFreeMemory", made[0]), granted
        raise DeviceFullError


class VulkanBuffer:
    __slots__ = ("__weakref__", "address", "block", "offset", "size")

    def __init__(self, block: MemoryBlock, offset: int, size: int) -> None:
        self.block, self.offset, self.size = block, offset, size
        self.address = block.address + offset

    def mapped(self) -> Array:
        """Its bytes, which keep it alive."""
        start = ffi.gc(ffi.cast("char *", self.block.pointer + self.offset), lambda _: self)
        return np.frombuffer(ffi.buffer(start, self.size), U8)


class Heap:
    def __init__(self, context: Context, needs: Sequence[Need], block_size: int) -> None:
        self.context, self._needs, self._block_size = context, needs, block_size
        self._blocks: list[weakref.ref[MemoryBlock]] = []

    def allocate(self, size: int) -> VulkanBuffer:
        rounded = ceil_div(size, ALIGNMENT) * ALIGNMENT
        is_small = rounded <= self._block_size // 4
        with self.context.lock:
            for block in self._living():
                if (offset := block.gaps.take(rounded)) is not None:
                    break
            else:
                block = MemoryBlock(
                    self.context, self._block_size if is_small else rounded, self._needs
                )
                self._blocks.append(weakref.ref(block))
                offset = block.gaps.take(rounded) or 0
            buffer = VulkanBuffer(block, offset, size)
            self.context.after(buffer, functools.partial(block.gaps.give, offset, offset + rounded))
        return buffer

    def _living(self) -> list[MemoryBlock]:
        blocks = [block for reference in self._blocks if (block := reference())]
        self._blocks = list(map(weakref.ref, blocks))
        return blocks

    def locate(self, data: Array) -> tuple[MemoryBlock, int] | None:
        """The block and the offset, if these bytes are this heap's."""
        pointer = int(ffi.cast("uintptr_t", ffi.from_buffer(data)))
        for reference in self._blocks:
            if (block := reference()) and 0 <= pointer - block.pointer < block.gaps.size:
                return block, pointer - block.pointer
        return None
