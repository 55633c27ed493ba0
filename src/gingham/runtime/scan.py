"""Binds a kernel of `kernels/scans.py` to arrays of given sizes, in as few launches as it can."""

import functools
from collections import defaultdict
from collections.abc import Callable, Sequence

import numpy as np

from gingham.base.dtypes import U32
from gingham.devices.driver import Buffer, KernelBinding, Start
from gingham.kernels.scans import ScanKind, places_for, reach_for, rows_for, scan_kernel
from gingham.runtime.device import Device
from gingham.runtime.executor import ATTEMPTS
from gingham.runtime.memory import Allocation, Lane, capacity_for
from gingham.runtime.status import Status

Confirm = Callable[[Callable[[], object]], object]
"""Takes what queues one launch, and sees to it that the launch runs."""


class Scan:
    """Its table holds the arrays. After them come those to compare them with, or a pattern's numbers."""

    def __init__(
        self, device: Device, kind: ScanKind, sizes: Sequence[int], status: Status | None = None
    ) -> None:
        assert device.kernel_cache
        self.device, self.kind, self.sizes = device, kind, sizes
        self.status, self._held = status or device.status, list[Allocation]()
        by_reach, target = defaultdict(list), device.info.target
        for number, size in enumerate(sizes):
            by_reach[reach_for(size, target)].append(number)
        self._starts: list[Start] = []
        for reach, numbers in by_reach.items():
            places = places_for(kind, reach, target)
            self._starts += [
                self._bind(reach, numbers[n : n + places]) for n in range(0, len(numbers), places)
            ]
        self._replay = device.kernel_cache.driver.prepare(self._starts, ())

    def _bind(self, reach: int, numbers: Sequence[int]) -> Start:
        device, kind, target = self.device, self.kind, self.device.info.target
        assert device.kernel_cache
        kernel = device.kernel_cache.own(
            f"{kind.name.lower()}_{reach}", functools.partial(scan_kernel, kind, reach, target)
        )
        rows = np.array(list(rows_for([self.sizes[n] for n in numbers])), U32)
        self._held.append(table := device.upload(rows))
        slots = places_for(kind, reach, target) * kind.width
        sides = [n + side * len(self.sizes) for n in numbers for side in range(kind.width)]
        moving, fixed, unused = dict(enumerate(sides)), {}, range(len(sides), slots)
        if target.dialect.bindings_for(4 * reach) > 1:  # A filler must be as large as the others.
            moving |= dict.fromkeys(unused, sides[0])
        else:
            self._held += (
                fillers := device.pool.borrow([capacity_for(0)] * len(unused), Lane.FILLER)
            )
            fixed = {number: x.buffer for number, x in zip(unused, fillers, strict=True)}
        if kind == ScanKind.PATTERN:
            moving[slots], slots = len(self.sizes), slots + 1
        fixed |= {slots: table.buffer, slots + 1: self.status.buffer}
        name, group_size = kernel.entry[:2]
        binding = KernelBinding(kernel.program, name, len(rows), group_size, fixed, moving)
        return device.kernel_cache.driver.bind(binding)

    def queue(self, table: Sequence[Buffer], confirm: Confirm | None = None) -> None:
        if confirm:
            for start in self._starts:
                confirm(functools.partial(self._launch, start, table))
        else:
            self._replay(table, 1)
            self.status.expected += len(self._starts)

    def run(self, table: Sequence[Buffer]) -> int | None:
        """Waits for its alarm, on a status that is idle. None if its launches keep getting lost."""
        for _ in range(ATTEMPTS):
            self.queue(table)
            if not (reading := self.status.collect()).lost:
                return reading.peak
        return None

    def _launch(self, start: Start, table: Sequence[Buffer]) -> None:
        start(table)
        self.status.expected += 1
