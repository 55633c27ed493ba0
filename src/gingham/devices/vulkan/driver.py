"""Gingham's requests, in Vulkan's terms."""

from __future__ import annotations

import contextlib
import functools
import pickle
import threading
from collections.abc import Collection, Sequence
from typing import TYPE_CHECKING, Any, cast

from gingham.base.errors import DeviceError, DeviceFullError
from gingham.devices import watchdog
from gingham.devices.driver import (
    BuildError,
    DeviceInfo,
    Fence,
    KernelBinding,
    KernelDriver,
    Kind,
    Replay,
    Start,
)
from gingham.devices.spirv.assembler import assemble
from gingham.devices.spirv.operations import ULPS
from gingham.devices.spirv.renderer import render
from gingham.devices.vulkan.api import ffi
from gingham.devices.vulkan.cards import cards
from gingham.devices.vulkan.context import Context
from gingham.devices.vulkan.copies import MOST_BYTES_READ, VulkanCopies
from gingham.devices.vulkan.launches import Recording, VulkanKernel
from gingham.devices.vulkan.memory import (
    ON_DEVICE,
    ON_HOST,
    UNIFIED,
    WITHIN_REACH,
    Heap,
    VulkanBuffer,
)
from gingham.devices.vulkan.pipelines import Pipelines, create_layout
from gingham.devices.vulkan.stream import CommandStream
from gingham.devices.vulkan.timeline import Timeline

if TYPE_CHECKING:
    from gingham.base.dtypes import Array
    from gingham.kernels.ir import Kernel

RECORDED_FROM = 8
"""Launches. Fewer cost the host less one by one."""
DEVICE_BLOCK, HOST_BLOCK = 32 << 20, 1 << 20
MOST_BYTES_WRITTEN = 1 << 20
"""The host writes so much of a card's memory in less time than it takes to submit a copy."""
TIMESTAMPS, WIDE_AND_WAITING = 2, 3


class Vulkan(KernelDriver):
    suffix, comment = ".spvasm", ";"
    ulps, overlaps = ULPS, True

    def __init__(self, info: DeviceInfo, timed: bool = False) -> None:
        self.info, self.timed = info, timed
        self.context = context = Context(cards()[info.number])
        locks = {place: threading.Lock() for place in (context.for_kernels, context.for_copies)}

        def timeline(place: tuple[int, int]) -> Timeline:
            return Timeline(context, place, self.waiter, locks[place])

        self._heap = Heap(
            context, ON_DEVICE if info.kind == Kind.DISCRETE else UNIFIED, DEVICE_BLOCK
        )
        is_open = info.kind == Kind.DISCRETE and context.card.maps_all_memory
        self._largest_near = MOST_BYTES_WRITTEN if is_open else MOST_BYTES_READ
        self._near = Heap(context, WITHIN_REACH, DEVICE_BLOCK if is_open else HOST_BLOCK)
        self._pinned = Heap(context, ON_HOST, HOST_BLOCK)
        self._uploads, self._downloads = (
            VulkanCopies(timeline(context.for_copies), self._pinned, x) for x in (True, False)
        )
        most_work = watchdog.most_work(info, bool(context.card.units))
        self._stream = CommandStream(timeline(context.for_kernels), most_work, self._uploads.land)
        self._layout = create_layout(context)

    # Memory and order

    def allocate(self, size: int) -> VulkanBuffer:
        return self._allocate(self._near if size <= self._largest_near else self._heap, size)

    def host_memory(self, size: int) -> Array:
        return self._allocate(self._pinned, size).mapped()

    def _allocate(self, heap: Heap, size: int) -> VulkanBuffer:
        self.context.sweep(self._stream.timeline.completed())
        with contextlib.suppress(DeviceFullError):
            return heap.allocate(size)
        self.finish()
        return heap.allocate(size)

    def write(
        self, buffer: VulkanBuffer, data: Array, offset: int = 0, mapped: bool = False
    ) -> None:
        """`mapped` asks for the other way, which here is the device's own copy."""
        self._uploads.move(buffer, data, offset, staged=mapped)

    def read(
        self, buffer: VulkanBuffer, data: Array, offset: int = 0, mapped: bool = False
    ) -> None:
        self._uploads.land()
        self._downloads.move(buffer, data, offset, staged=mapped)

    def read_later(self, buffer: VulkanBuffer, data: Array) -> Fence:
        landing = self._pinned.locate(data)
        assert landing
        with self.context.lock:
            self._stream.batch().commands.copy(buffer.block, buffer.offset, *landing, data.size)
            return self._stream.flush()

    def copy(self, source: VulkanBuffer, target: VulkanBuffer, size: int) -> None:
        if size:
            with self.context.lock:
                commands = self._stream.batch(size).commands
                commands.copy(source.block, source.offset, target.block, target.offset, size)

    def fill(self, buffer: VulkanBuffer, byte: int, offset: int, size: int) -> None:
        """Vulkan fills whole words. The bytes around those are copied."""
        stop = offset + size
        first = min(offset + 3 & ~3, stop)
        last = max(stop & ~3, first)
        with self.context.lock:
            batch = self._stream.batch(size, 8)
            batch.commands.fill(buffer, byte * 0x01010101, first, last)
            page, at = batch.page, batch.page.offset + batch.put(bytes([byte] * 4))
            for start, count in ((offset, first - offset), (last, stop - last)):
                if count:
                    batch.commands.copy(page.block, at, buffer.block, buffer.offset + start, count)

    def fence(self) -> Fence:
        with self.context.lock:
            return self._stream.flush()

    def finish(self) -> None:
        self.fence().wait()
        self.context.sweep(self._stream.timeline.completed())

    # Building

    def render(self, kernel: Kernel, name: str) -> str:
        return render(kernel, name, self.info.target.dialect, unroll=self.info.kind != Kind.CPU)

    def compile(self, sources: Sequence[str], optimise: bool) -> Pipelines:
        program = Pipelines(self.context, self._layout, map(assemble, sources), optimise, b"")
        self.finish_loading(program)
        return program

    def binary(self, program: Pipelines) -> bytes:
        return program.binary()

    def load(self, binary: bytes, optimise: bool) -> Pipelines:
        shaders, cache = pickle.loads(binary)
        return Pipelines(self.context, self._layout, shaders, optimise, cache)

    def finish_loading(self, program: Pipelines) -> None:
        for name in program.shaders:
            program.get(name)

    # Launching

    def bind(self, binding: KernelBinding) -> Start:
        most = self.context.card.properties.maxComputeWorkGroupCount[0]
        dispatches = watchdog.dispatches(binding.groups, binding.work, self._stream.most_work, most)
        try:
            bound = VulkanKernel(self._stream, binding, dispatches)
        except BuildError as error:
            raise DeviceError(
                f"The Vulkan driver refused the kernel {binding.name}: {error}"
            ) from None
        return functools.partial(self._timed, bound) if self.timed else bound

    def prepare(
        self,
        starts: Sequence[Start],
        swaps: Sequence[tuple[int, int]],
        overlapping: Collection[int] = (),
    ) -> Replay:
        one_by_one = super().prepare(starts, swaps)
        if self.timed:
            return one_by_one
        launches = cast(Sequence[VulkanKernel], starts)
        recording = functools.cache(
            lambda: Recording(self._stream, self.allocate, launches, swaps, overlapping)
        )

        def replay(table: Sequence[VulkanBuffer], times: int) -> None:
            if len(starts) == times == 1:  # As in eager code.
                starts[0](table)
            else:
                (recording() if len(starts) * times >= RECORDED_FROM else one_by_one)(table, times)

        return replay

    def _timed(self, bound: VulkanKernel, table: Sequence[VulkanBuffer]) -> _Stamps:
        stamps = _Stamps(self.context)
        with self.context.lock:
            commands = self._stream.batch().commands
            commands.reset_stamps(stamps.handle, 2)
            commands.stamp(stamps.handle, 0)
            bound(table)
            self._stream.batch().commands.stamp(stamps.handle, 1)
        return stamps

    def interval(self, started: Any) -> tuple[float, float]:
        context, ticks = self.context, ffi.new("u64[2]")
        place = 0, 2, ffi.sizeof(ticks), ticks, 8
        context.call(
            "vkGetQueryPoolResults", context.handle, started.handle, *place, WIDE_AND_WAITING
        )
        period = 1e-9 * context.card.properties.timestampPeriod
        return ticks[0] * period, ticks[1] * period


class _Stamps:
    def __init__(self, context: Context) -> None:
        self.handle = context.create(self, "QueryPool", queryType=TIMESTAMPS, queryCount=2)
