"""Launches, one at a time or as a stretch that is recorded once.

A kernel finds its buffers through a table of addresses. A single launch puts its table in the page of its
batch. A recording has tables of its own, on the device. To replay it, one command rewrites those, and
another runs it, so a step of a thousand launches costs the host little more than one. It also leaves out
the barriers between launches that do not depend on each other, so that small ones fill the device together.
"""

import itertools
import struct
from collections.abc import Callable, Collection, Iterator, Sequence
from typing import NamedTuple

import numpy as np

from gingham.base.dtypes import U64
from gingham.devices.driver import KernelBinding
from gingham.devices.vulkan.commands import Commands
from gingham.devices.vulkan.memory import VulkanBuffer
from gingham.devices.vulkan.stream import CommandStream
from gingham.devices.watchdog import Dispatch


class VulkanKernel:
    def __init__(
        self, stream: CommandStream, binding: KernelBinding, dispatches: Sequence[Dispatch]
    ) -> None:
        program, name, _, _, fixed, moving, _ = binding
        self._stream, self._alive = stream, binding
        self.pipeline, self.layout = program.get(name), program.layout
        self.dispatches, self.moving = dispatches, list(moving.items())
        count = len(fixed) + len(moving)
        self.addresses = [fixed[n].address if n in fixed else 0 for n in range(count)]
        self._format = struct.Struct(f"<{count}Q")

    def __call__(self, table: Sequence[VulkanBuffer]) -> None:
        addresses = self.addresses[:]
        for number, place in self.moving:
            addresses[number] = table[place].address
        data = self._format.pack(*addresses)
        with self._stream.context.lock:
            for first, groups, work in self.dispatches:
                batch = self._stream.batch(work, len(data))
                address = batch.page.address + batch.put(data)
                batch.commands.dispatch(self.pipeline, self.layout, address, first, groups)


class RecordedPart(NamedTuple):
    """As much of a pass as one submission may hold."""

    commands: Commands
    work: float


class Recording:
    """With swaps, odd and even passes use other buffers, so each kind has tables and commands."""

    def __init__(
        self,
        stream: CommandStream,
        allocate: Callable[[int], VulkanBuffer],
        launches: Sequence[VulkanKernel],
        swaps: Sequence[tuple[int, int]],
        overlapping: Collection[int],
    ) -> None:
        self._stream, self._launches, self._overlapping = stream, launches, overlapping
        passes, addresses, moves = [], list[int](), list[tuple[int, int]]()
        places = {place: place for pair in swaps for place in pair}
        for _ in range(2 if swaps else 1):
            passes.append(starts := list[int]())
            for launch in launches:
                starts.append(start := len(addresses))
                moves += [(start + n, places.get(x, x)) for n, x in launch.moving]
                addresses += launch.addresses
            for first, second in swaps:
                places[first], places[second] = places[second], places[first]
        self._addresses = np.array(addresses, U64)
        self._targets, sources = np.array(moves, int).reshape(-1, 2).T
        used, self._sources = np.unique(sources, return_inverse=True)
        self._places: list[int] = used.tolist()
        self._tables = allocate(self._addresses.nbytes)
        self._passes = [list(self._record(starts)) for starts in passes]

    def _record(self, starts: Sequence[int]) -> Iterator[RecordedPart]:
        stream, commands, work = self._stream, None, 0.0
        for number, (launch, start) in enumerate(zip(self._launches, starts, strict=True)):
            for dispatch in launch.dispatches:
                if commands and work + dispatch.work > stream.most_work:
                    commands.end()
                    yield RecordedPart(commands, work)
                    commands, work = None, 0
                waits = not (commands and (dispatch.first or number in self._overlapping))
                if not commands:
                    commands = Commands(stream.context, stream.timeline.family, secondary=True)
                    commands.begin()
                table = self._tables.address + 8 * start
                commands.dispatch(launch.pipeline, launch.layout, table, *dispatch[:2], waits)
                work += dispatch.work
        assert commands
        commands.end()
        yield RecordedPart(commands, work)

    def __call__(self, table: Sequence[VulkanBuffer], times: int) -> None:
        moving = np.array([table[x].address for x in self._places], U64)
        stream, passes = self._stream, itertools.islice(itertools.cycle(self._passes), times)
        with stream.context.lock:
            self._addresses[self._targets] = moving[self._sources]
            stream.batch().commands.update(self._tables, self._addresses.tobytes())
            for commands, work in itertools.chain.from_iterable(passes):
                stream.batch(work).commands.run(commands.handle)
