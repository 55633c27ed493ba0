"""Runs a call's steps. This is the only code that follows loops and branches.

It turns the steps into spans: stretches of launches with no decision between them, each to be run
some number of times. A driver queues a span without Python. Whoever wants to do more than that, as
the audit, the patrol, the tuner and the profiler do, takes a span's launches one by one:

    for span in execution.spans():
        for launch in execution.one_by_one(span):
            ...  # Look at its inputs.
            execution.launch(launch)
"""

import dataclasses
import functools
import hashlib
import itertools
from collections import deque
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple, cast

import numpy as np

from gingham.base.dtypes import Array
from gingham.devices.driver import Fence, swap
from gingham.graph.sizes import value_of
from gingham.kernels.ir import INFINITY_BITS
from gingham.reference import interpreter
from gingham.runtime.executable import Call
from gingham.runtime.program import (
    BranchStep,
    HostStep,
    Launch,
    LoopStep,
    Program,
    Swaps,
    TypedSlot,
)
from gingham.runtime.repairs import SyncMode

ATTEMPTS = 8
"""So many lost launches in a row are no accident."""
LAUNCHES_AT_ONCE = 2048
"""A long loop waits now and then, which bounds the queue's memory and lets Ctrl-C in."""
LAUNCHES_BETWEEN_TESTS = 128
DECISIONS_BETWEEN_COUNTS = 32


class LostLaunchError(Exception):
    """Something that was queued never ran, so the call must be run again."""


class Span(NamedTuple):
    start: int
    stop: int
    notable: bool = True
    """It is outside any loop, or in trips that stand for the others."""
    times: int = 1
    swaps: Swaps = ()
    """After each time."""


Queue = Callable[["Execution", Span], None]
"""Queues a span in a way of its own, as the profiler does."""


def queue_call(call: Call) -> int:
    """As `Execution.run`, and returns its peak. Eager code makes many calls of one span, which need
    no execution."""
    executable = call.executable
    program, device = executable.program, executable.device
    if program.is_straight and program.steps and executable.is_whole and not device.sync:
        executable.replay_of(call.bindings, 0, count := len(program.steps), ())(call.table, 1)
        device.status.expect(program, 0, count)
        return 0
    (execution := Execution(call)).run()
    return execution.peak


class Execution:
    def __init__(self, call: Call) -> None:
        self.call, self.executable = call, call.executable
        self._outline, self.device = call.executable.program, call.executable.device
        """Its sizes may be symbolic, which does not matter to the order of its steps."""
        if call.generation != self.executable.generation:
            self.executable.rebind(call)
        self.table = list(call.table)
        self.peak = 0
        """The sentinel's findings that have been collected so far."""
        self._host_turns = self._decisions = 0

    @functools.cached_property
    def program(self) -> Program:
        return self.call.program

    def run(self, queue: Queue | None = None) -> None:
        for span in self.spans():
            (queue or Execution.queue)(self, span)

    def run_steps(self, start: int, stop: int) -> None:
        """For a program that never calls the host. No loop may reach across either end."""
        self._sampled = False
        for span in self._spans(start, stop, True):
            self.queue(cast(Span, span))

    def run_serially(self) -> None:
        for launch in (x for span in self.spans() for x in self.one_by_one(span)):
            self.launch(launch)
            self.device.driver.finish()

    def run_to_host(self) -> Iterator[HostStep]:
        """As `run`, but pauses before each step of the host's."""
        self._sampled = False
        for piece in self._spans(0, len(self._outline.steps), True):
            if isinstance(piece, Span):
                self.queue(piece)
            else:
                yield piece
                self._call_host(piece)

    def queue(self, span: Span) -> None:
        start, stop, _, times, swaps = span
        if self.device.sync or not self.executable.is_whole:
            for launch in self.one_by_one(span):
                self.launch(launch)
        elif times:
            self.executable.replay_of(self.call.bindings, start, stop, swaps)(self.table, times)
            first = cast(Launch, self._outline.steps[start]).number
            self.device.status.expect(self._outline, first, stop - start, times)
            if times % 2:
                swap(self.table, swaps)

    def one_by_one(self, span: Span) -> Iterator[Launch]:
        """The caller does the work of each."""
        launches = self.program.launches_in(span.start, span.stop)
        for _ in range(span.times):
            yield from launches
            swap(self.table, span.swaps)

    def launch(self, launch: Launch) -> Any:
        """Returns what the driver needs to time it."""
        if self.executable.kernels[launch.number] is None:
            return self.run_on_host(launch)

        def start() -> Any:
            started = self.executable.start_of(launch, self.call.bindings)(self.table)
            self.device.status.expect(self._outline, launch.number)
            return started

        return self.confirm(start)

    def confirm(self, start: Callable[[], Any]) -> Any:
        """Queues one launch, with the waiting and counting that the device needs."""
        device = self.device
        for _ in range(ATTEMPTS):
            started = start()
            if device.sync:
                device.driver.finish()
            if not (device.sync == SyncMode.CONFIRMED and device.checked and self.count_lost()):
                return started
        raise LostLaunchError

    # Loops and branches

    def spans(
        self, sampled: bool = False, after_host: Callable[[HostStep], None] | None = None
    ) -> Iterator[Span]:
        """Each must have been run before the next is asked for. Unless loops are `sampled`, all their
        trips count as notable."""
        self._sampled = sampled
        for piece in self._spans(0, len(self._outline.steps), True):
            if isinstance(piece, Span):
                yield piece
            else:
                self._call_host(piece)
                if after_host:
                    after_host(piece)

    def _spans(self, at: int, stop: int, notable: bool) -> Iterator[Span | HostStep]:
        while at < stop:
            step = self._outline.steps[at]
            if isinstance(step, Launch):
                yield Span(at, at := min(self._outline.stretch_ends[at], stop), notable)
            elif isinstance(step, LoopStep):
                yield from self._loop(at, step, notable)
                at = step.end
            elif isinstance(step, BranchStep):
                bounds = list(itertools.pairwise([at + 1, *step.ends]))
                chosen = self._decision(step.selector)
                yield from self._spans(
                    *bounds[chosen if 0 <= chosen < len(bounds) else -1], notable
                )
                at = step.ends[-1]
            else:
                yield step
                at += 1

    def _loop(self, at: int, loop: LoopStep, notable: bool) -> Iterator[Span | HostStep]:
        length, trip = max(loop.end - loop.test_end, 1), 0
        fences: deque[Fence] = deque()
        if loop.trips and self.call.sizes:
            loop = dataclasses.replace(loop, trips=value_of(loop.trips, self.call.sizes))
        while trip != loop.trips:
            if loop.trips is not None:
                count = min(loop.trips - trip, LAUNCHES_AT_ONCE // length)
                if trip:
                    fences.append(self.device.driver.fence())
                if len(fences) > 1:
                    fences.popleft().wait()
            else:
                assert loop.predicate
                yield from self._spans(
                    at + 1, loop.test_end, notable and self._stands_out(loop, trip)
                )
                if not self._decision(loop.predicate):
                    return
                # The batches double, so that at most half of all trips are for nothing.
                count = min(trip, LAUNCHES_BETWEEN_TESTS // length) * loop.predicated
            trips = range(trip, trip := trip + max(count, 1))
            if notable and self._sampled:
                for kind, alike in itertools.groupby(trips, lambda x: self._stands_out(loop, x)):
                    yield from self._trips(loop, len(list(alike)), kind)
            else:
                yield from self._trips(loop, len(trips), notable)

    def _stands_out(self, loop: LoopStep, trip: int) -> bool:
        """The first two trips and the last. Where that is not known, ever rarer ones stand in for it."""
        is_last = trip == loop.trips - 1 if loop.trips else trip.bit_count() == 1
        return not self._sampled or trip < 2 or is_last

    def _trips(self, loop: LoopStep, count: int, notable: bool) -> Iterator[Span | HostStep]:
        if loop.test_end < loop.end <= self._outline.stretch_ends[loop.test_end]:
            yield Span(loop.test_end, loop.end, notable, count, loop.swaps)
            return
        for _ in range(count):
            yield from self._spans(loop.test_end, loop.end, notable)
            swap(self.table, loop.swaps)

    # The host's part

    def count_lost(self) -> int:
        reading = self.device.status.collect()
        self.peak = max(self.peak, reading.peak)
        return reading.lost

    def synchronise(self) -> None:
        """Before the host acts on a result, everything that led to it must have run."""
        if not self.device.checked:
            self.device.driver.finish()
        elif self.count_lost():
            raise LostLaunchError

    def read(self, array: TypedSlot) -> Array:
        return self.device.download(self.table[array.slot], array.dtype, array.size)

    def _decision(self, scalar: TypedSlot) -> int:
        """A lost launch may send a call the wrong way, until it is judged and run again. Launches
        are counted here only so that it cannot loop for ever."""
        self._decisions += 1
        if self._decisions % DECISIONS_BETWEEN_COUNTS:
            self.device.driver.finish()
        else:
            self.synchronise()
        return int(self.read(scalar)[0])

    def _call_host(self, step: HostStep) -> None:
        self.synchronise()
        arguments = list(map(self.read, step.inputs))
        self._host_turns += 1
        key = self._host_turns, hashlib.sha256(b"".join(x.tobytes() for x in arguments)).digest()
        results = self.call.host_results.get(key) or step.function(*arguments)
        self.call.host_results[key] = results
        for number, array in step.outputs.items():
            self.device.copier.write(self.table[array.slot], results[number])

    def run_on_host(self, launch: Launch) -> None:
        self.synchronise()
        fragment = self.program.fragment(launch)
        results = interpreter.run(fragment, list(map(self.read, launch.inputs)))
        outputs = (output for part in fragment.parts for output in part.outputs)
        for output, array, values in zip(outputs, launch.outputs, results, strict=True):
            self.device.copier.write(self.table[array.slot], values)
            if output.watched and self.device.checked and not np.isfinite(values).all():
                self.peak = max(self.peak, INFINITY_BITS + int(np.isnan(values).any()))
