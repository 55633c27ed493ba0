"""Checks a little of a program now and then, without stopping it.

The patrol takes launches in rotation. Around the next one it queues copies, on the device, of its
inputs and outputs. A thread then downloads those and holds them to the reference, while training goes
on.

The thread convicts nobody. What it finds is a suspicion, which the supervisor follows up once the
queue is idle. One patrol is under way at a time, and all its time is charged to the budget.
"""

import functools
import time
from dataclasses import dataclass
from multiprocessing.pool import AsyncResult, ThreadPool

from gingham.base.dtypes import U8, Array
from gingham.base.errors import DeviceFullError
from gingham.base.threads import work_alone
from gingham.checks.audit import LEAST_WORK_PER_KERNEL
from gingham.checks.budget import Budget
from gingham.checks.history import History
from gingham.checks.oracle import Failure, Oracle, tolerance_for
from gingham.checks.trial import poison_outputs
from gingham.devices.driver import Fence
from gingham.runtime.compiled_kernel import CompiledKernel
from gingham.runtime.device import Device
from gingham.runtime.executable import Executable
from gingham.runtime.executor import Execution, Span
from gingham.runtime.in_flight import spare_memory
from gingham.runtime.memory import GUARD, Allocation, capacity_for
from gingham.runtime.program import Launch, Slot


@dataclass
class Snapshot:
    """One launch, with copies of what it read and wrote. It is a suspicion if it has a failure."""

    executable: Executable
    launch: Launch
    kernel: CompiledKernel
    inputs: dict[Slot, Allocation]
    outputs: dict[Slot, Allocation]
    failure: Failure | None = None

    @functools.cached_property
    def oracle(self) -> Oracle:
        return Oracle(self.executable.program.fragment(self.launch), LEAST_WORK_PER_KERNEL)

    def written(self, checked: bool) -> list[Array]:
        """The bytes of each output, with its guard."""
        download = self.executable.device.download
        return [
            download(self.outputs[x.slot].buffer, U8, x.nbytes + GUARD, checked)
            for x in self.launch.outputs
        ]

    def looks_wrong(self, checked: bool) -> bool:
        device, launch, written = self.executable.device, self.launch, self.written(checked)
        inputs = [
            device.download(self.inputs[x.slot].buffer, x.dtype, x.size, checked)
            for x in launch.inputs
        ]
        outputs = [x[:-GUARD].view(y.dtype) for x, y in zip(written, launch.outputs, strict=True)]
        tolerance = tolerance_for(device, self.kernel, worst_case=False)
        oracle = self.oracle
        self.failure = oracle.overrun(written) or oracle.compare(inputs, outputs, tolerance)
        return self.failure is not None


class Patrol:
    def __init__(self, device: Device, budget: Budget) -> None:
        self.device, self.budget = device, budget
        self.under_way: AsyncResult[tuple[float, Snapshot | None]] | None = None

    def accompany(self, execution: Execution, history: History) -> None:
        """Queues the call. Without room for copies, it leaves the check to an audit of the next."""
        ahead = history.cursor
        for span in execution.spans():
            length = span.stop - span.start
            if 0 <= ahead < length * span.times:
                history.patrol_in_line = not self._split(execution, span, *divmod(ahead, length))
            else:
                execution.queue(span)
            ahead -= length * span.times
        if not history.patrol_in_line:
            history.cursor = 0 if ahead >= -1 else history.cursor + 1

    def collect(self, wait: bool) -> Snapshot | None:
        if self.under_way is None or not (wait or self.under_way.ready()):
            return None
        self.under_way.wait()
        finished, self.under_way = self.under_way, None
        try:
            seconds, suspicion = finished.get()
        except DeviceFullError:  # The launch comes round again.
            return None
        self.budget.spend(seconds)
        return suspicion

    def close(self) -> None:
        if thread := self.__dict__.pop("_thread", None):
            thread.close()

    @functools.cached_property
    def _thread(self) -> ThreadPool:
        return ThreadPool(1, work_alone)

    def _split(self, execution: Execution, span: Span, trip: int, place: int) -> bool:
        execution.queue(span._replace(times=trip))
        made = True
        for number, launch in enumerate(execution.one_by_one(span._replace(times=1))):
            if number == place and (kernel := execution.executable.kernels[launch.number]):
                with self.budget.spending():
                    if made := self._snapshot(execution, launch, kernel):
                        continue
            execution.launch(launch)
        execution.queue(span._replace(times=span.times - trip - 1))
        return made

    def _snapshot(self, execution: Execution, launch: Launch, kernel: CompiledKernel) -> bool:
        """Queues the launch between its copies, or else nothing."""
        driver, table, take = self.device.driver, execution.table, self.device.pool.take_at_least
        if sum(x.nbytes for x in (*launch.inputs, *launch.outputs)) > self._room:
            return False
        try:
            inputs, outputs = (
                {x.slot: take(capacity_for(x.nbytes)) for x in arrays}
                for arrays in (launch.inputs, launch.outputs)
            )
        except MemoryError:
            return False
        for array in launch.inputs:
            driver.copy(table[array.slot], inputs[array.slot].buffer, array.nbytes)
        poison_outputs(driver, launch, table)
        execution.launch(launch)
        for array in launch.outputs:
            driver.copy(table[array.slot], outputs[array.slot].buffer, array.nbytes + GUARD)
        self._start(Snapshot(execution.executable, launch, kernel, inputs, outputs), driver.fence())
        return True

    @property
    def _room(self) -> int:
        return spare_memory(self.device.info.target)

    def _start(self, subject: Snapshot, copied: Fence) -> None:
        def look() -> tuple[float, Snapshot | None]:
            copied.wait()
            started = time.perf_counter()
            # Checking a copy would hold up the program's own copies.
            suspicion = subject if subject.looks_wrong(checked=False) else None
            return time.perf_counter() - started, suspicion

        self.under_way = self._thread.apply_async(look)
