"""Queues calls, and knows when their results may be read. The checks' supervisor extends this.

A script that reads its loss after every step would leave the device idle while it prepares the next. But
the loss is ready long before the gradients are. So a program may get a milestone: a mark in the queue after
the results that have been read before, for which a later reader waits instead.
"""

from collections.abc import Callable
from typing import Generic

from gingham.devices.driver import Fence
from gingham.runtime.device import Device
from gingham.runtime.executable import Call, Executable
from gingham.runtime.executor import Execution, Queue, queue_call
from gingham.runtime.in_flight import F, InFlight
from gingham.runtime.memory import Allocation


class Dispatcher(Generic[F]):
    def __init__(self, device: Device, mark: Callable[[], F], queue: Queue | None) -> None:
        self.device, self._queue, self._is_profiled = device, queue or Execution.queue, bool(queue)
        self._mark = mark
        self._in_flight = InFlight(device.info.target, lambda: self._marked(mark))
        self._interrupted = False
        """Queueing was cut short. A driver may have dropped what it had not yet handed to the device."""

    def _marked(self, mark: Callable[[], F]) -> F:
        before, self._interrupted = self._interrupted, True
        fence, self._interrupted = mark(), before
        return fence

    def admit(self, executable: Executable, equip: Callable[[], None]) -> None:
        """Has a new program get its kernels."""
        equip()

    def distrust(self, executable: Executable) -> None:
        """Has every kernel audited in its next call, if there are checks."""

    def yield_memory(self) -> None:
        """Gives up what it can do without. The queue is idle."""

    def make_room(self) -> None:
        """Before the next call takes its buffers."""
        while self._in_flight.is_full:
            self._retire_oldest()

    def submit(self, call: Call) -> None:
        if self._interrupted:
            self.settle()
        self._interrupted = True
        if self._is_profiled:
            Execution(call).run(self._queue)
        elif call.executable.milestone:
            self._queue_with_milestone(call)
        else:
            queue_call(call)
        self._in_flight.add(call)
        self._interrupted = False

    def _queue_with_milestone(self, call: Call) -> None:
        execution, step = Execution(call), call.executable.milestone
        execution.run_steps(0, step)
        call.milestone = step, self._mark()
        execution.run_steps(step, len(call.executable.program.steps))

    def aside(self, errand: Callable[[], object]) -> None:
        """Does something with the device that no result depends on, such as tuning."""
        self.settle()
        errand()

    def fence_for(self, allocation: Allocation) -> Fence | None:
        """What ends the call that makes this allocation, unless that call has been settled."""
        batch = self._in_flight.maker_of(allocation)
        return self._in_flight.fence_of(batch) if batch else None

    def milestone_for(self, allocation: Allocation) -> Fence | None:
        """The mark after which this result is ready, if its call has one. If not, later calls may."""
        call = next(
            (
                x
                for x in self._in_flight.calls()
                if x.executable.reads_early and allocation in x.fresh
            ),
            None,
        )
        if call is None or (program := call.executable.program).reads_back:
            return None
        step = program.early_results.get(len(call.arguments) + call.fresh.index(allocation), 0)
        call.executable.milestone = max(call.executable.milestone, step)
        return call.milestone[1] if call.milestone and 0 < step <= call.milestone[0] else None

    def is_sound_up_to(self, milestone: Fence, allocation: Allocation) -> bool:
        """Once the device has passed it. Earlier batches are judged first."""
        while (
            batch := self._in_flight.maker_of(allocation)
        ) and batch is not self._in_flight.batches[0]:
            self._retire_oldest()
        return batch is not None and not self._interrupted

    def settle(self) -> None:
        """Returns once every submitted call is done, and its results can be trusted."""
        while self._in_flight.batches:
            self._retire_oldest()

    def settle_after(self, fence: Fence) -> None:
        """As `settle`, but leaves later calls running."""
        while any(fence is batch.fence for batch in self._in_flight.batches):
            self._retire_oldest()

    def conclude(self) -> None:
        """As `settle`, and also ends whatever else goes on beside the calls."""
        self.settle()

    def _retire_oldest(self) -> None:
        if self._interrupted:
            for call in self._in_flight.calls():
                Execution(call).run()
            self.device.driver.finish()
            self._in_flight.batches.clear()
        else:
            self._in_flight.fence_of(self._in_flight.batches[0]).wait()
            self._in_flight.batches.popleft()
