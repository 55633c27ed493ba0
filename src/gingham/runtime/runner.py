"""Runs a call's steps. The checks and the profiler are runners that do more around each launch."""

import hashlib
import itertools
from collections.abc import Sequence
from typing import Any

import numpy as np

from gingham.base.dtypes import Array
from gingham.devices.driver import Start
from gingham.kernels.ir import INFINITY_BITS
from gingham.reference import interpreter
from gingham.runtime.device import Pace
from gingham.runtime.executable import Call
from gingham.runtime.plan import Branch, Held, HostStep, Launch, Loop, Step

ATTEMPTS = 8
"""So many lost launches in a row are no accident."""
LAUNCHES_IN_FLIGHT = 4096


class LostLaunchError(Exception):
    """Something that was queued never ran, so the call must be run again."""


class Runner:
    def __init__(self, call: Call) -> None:
        self.call, self.executable, self.device = call, call.executable, call.executable.device
        self.table, self.status = list(call.table), self.device.status
        self._host_turns = itertools.count()
        self.peak = 0
        """The sentinel's findings that have been collected so far."""

    def run(self) -> None:
        self.run_steps(self.executable.plan.steps)

    def run_steps(self, steps: Sequence[Step]) -> None:
        launch = self.launch
        for step in steps:
            if isinstance(step, Launch):
                launch(step)
            elif isinstance(step, Loop):
                self._loop(step)
            elif isinstance(step, Branch):
                self.synchronise()
                chosen = int(self.read(step.selector)[0])
                self.run_steps(step.branches[chosen if 0 <= chosen < len(step.branches) else -1])
            else:
                self.call_host(step)

    def launch(self, launch: Launch) -> Any:
        start = self.executable.starts[launch.number] or self._bind(launch)
        if start is None:
            return self.run_on_host(launch)
        started = start(self.table)
        self.status.expected += 1
        if self.device.pace:
            self._await(start)
        return started

    def _bind(self, launch: Launch) -> Start | None:
        if kernel := self.executable.kernels[launch.number]:
            self.executable.starts[launch.number] = self.executable.bind(launch, kernel, self.table)
        return self.executable.starts[launch.number]

    def _await(self, start: Start) -> None:
        self.device.driver.finish()
        if self.device.pace == Pace.CONFIRMED and self.device.checked:
            for _ in range(ATTEMPTS):
                if not self.count_lost():
                    return
                start(self.table)
                self.status.expected += 1
            raise LostLaunchError

    def count_lost(self) -> int:
        reading = self.status.collect()
        self.peak = max(self.peak, reading.peak)
        return reading.lost

    def synchronise(self) -> None:
        """Before the host acts on a result, everything that led to it must have run."""
        if not self.device.checked:
            self.device.driver.finish()
        elif self.count_lost():
            raise LostLaunchError

    def _loop(self, loop: Loop) -> None:
        table = self.table
        # Waiting now and then bounds the queue's memory, and lets Ctrl-C in.
        pause = max(LAUNCHES_IN_FLIGHT // max(len(loop.body), 1), 1)
        for trip in itertools.count() if loop.trips is None else range(loop.trips):
            if loop.predicate:
                self.run_trip(loop.condition, trip, None)
                self.synchronise()
                if not self.read(loop.predicate)[0]:
                    break
            elif trip % pause == pause - 1:
                self.synchronise()
            self.run_trip(loop.body, trip, loop.trips)
            for first, second in loop.swaps:
                table[first], table[second] = table[second], table[first]

    def run_trip(self, steps: Sequence[Step], trip: int, trips: int | None) -> None:
        self.run_steps(steps)

    def read(self, held: Held) -> Array:
        return self.device.download(self.table[held.slot], held.dtype, held.size)

    def call_host(self, step: HostStep) -> None:
        self.synchronise()
        arguments = [self.read(held) for held in step.inputs]
        key = (
            next(self._host_turns),
            hashlib.sha256(b"".join(x.tobytes() for x in arguments)).digest(),
        )
        results = self.call.host_results.get(key) or step.function(*arguments)
        self.call.host_results[key] = results
        for number, held in step.outputs.items():
            self.device.copier.write(self.table[held.slot], results[number])

    def run_on_host(self, launch: Launch) -> None:
        self.synchronise()
        results = interpreter.run(launch.fragment, [self.read(held) for held in launch.inputs])
        outputs = (output for part in launch.fragment.parts for output in part.outputs)
        for output, held, values in zip(outputs, launch.outputs, results, strict=True):
            self.device.copier.write(self.table[held.slot], values)
            if output.watched and self.device.checked and not np.isfinite(values).all():
                self.peak = max(self.peak, INFINITY_BITS + int(np.isnan(values).any()))
