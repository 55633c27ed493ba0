"""Takes each call from the engine to the driver, and judges it before anyone sees its results.

`submit` asks the `policy` which check the call gets, has the `inspector` make it, and returns while the device
is still at work. So several calls may be **in flight**: queued, and not yet judged. Their arguments are kept
and never written, so they can be run again.

Behind each batch of calls comes a reading of the status words, which says whether all launches so far ran,
whether any result holds a NaN or an infinity, and whether a call differed from its twin. After a bad reading,
that batch and all later ones are replayed in order, a call at a time, into the buffers that were handed out.
`recovery` finds out what went wrong, and `nan_search` where a NaN came from.

Whatever makes the host act on the device's values, such as a branch, a callback or an audit, first waits
until all earlier calls have been judged.
"""

import functools
from collections.abc import Callable

from gingham.base.errors import GinghamError
from gingham.checks.containment import contained
from gingham.checks.history import History
from gingham.checks.inspector import Inspector
from gingham.checks.nan_search import NanSearch
from gingham.checks.policy import BESIDE_OTHER_CALLS, Policy
from gingham.checks.records import Records
from gingham.checks.recovery import Recovery
from gingham.checks.repairer import Repairer
from gingham.checks.transfers import CheckedCopier
from gingham.devices.driver import Fence
from gingham.kernels.ir import DIFFERENCE
from gingham.runtime.device import Device
from gingham.runtime.dispatcher import Dispatcher
from gingham.runtime.executable import Call, Executable
from gingham.runtime.executor import Queue, queue_call
from gingham.runtime.memory import Allocation
from gingham.runtime.report import CALLS, CALLS_RUN_TWICE
from gingham.runtime.status import PendingReading


class Supervisor(Dispatcher[PendingReading]):
    def __init__(
        self, device: Device, repairer: Repairer, copier: CheckedCopier, queue: Queue | None
    ) -> None:
        super().__init__(device, device.status.request, queue)
        self._records = records = Records(device, copier.reliability)
        self._recovery = recovery = Recovery(device, records, repairer)
        self._inspector = inspector = Inspector(device, records, repairer, recovery, self._queue)
        self._twins, self._nans = recovery.twins, NanSearch(device, records, recovery, copier)
        self._policy = Policy(records, inspector.patrol, inspector.scrubber, self._twins)
        self._expects_peak = False
        """The last call will probably leave the sentinel set, which would hide the next one's."""

    # Before a call

    def admit(self, executable: Executable, equip: Callable[[], None]) -> None:
        program, records = executable.program, self._records
        built_ins = (x for launch in program.launches for x in launch.kernel.built_ins)
        for name in dict.fromkeys(built_ins):
            if self.device.kernel_cache and name not in records.passed:
                self.aside(functools.partial(self._inspector.probe, name, program))
        equip()
        self._policy.end_routine(executable)
        recalled, *sizes = [0] if records.strict else records.passed.recall(executable)
        records.histories[executable] = History(passed_before=recalled, audited_sizes=sizes)

    def make_room(self) -> None:
        if self._inspector.patrol.under_way:
            self._follow_patrol(wait=False)
        if self._twins.borrowers:
            self.settle()
            self._twins.give_back()
        while self._in_flight.is_full:  # Going through `super` would slow eager code by 2%.
            self._retire_oldest()

    # Queueing it

    def submit(self, call: Call) -> None:
        history = self._policy.routine_history(call.executable)
        if (
            not history
            or self._interrupted
            or (call.sizes and history.has_outgrown_audit(call.sizes))
        ):
            return self._submit_with_care(call)
        call.number = history.calls + 1
        self._interrupted = True
        if call.executable.milestone:
            self._queue_with_milestone(call)
        else:
            queue_call(call)
        history.calls = call.number
        self._in_flight.add(call)
        self._interrupted = False

    def _submit_with_care(self, call: Call) -> None:
        executable, policy, inspector = call.executable, self._policy, self._inspector
        history = self._records.histories[executable]
        call.number, check = history.calls + 1, policy.check_for(call, history)
        stands_alone = self._interrupted or self._expects_peak or history.explained_peak
        waits = executable.program.reads_back or self.device.sync or not executable.is_whole
        borrows = policy.needs_twin(call, check) and self._twins.borrows(executable)
        if stands_alone or waits or borrows or check not in BESIDE_OTHER_CALLS:
            self.settle()
            check = policy.check_for(call, history)
        if check or waits or stands_alone:
            policy.end_routine()
        elif not self._is_profiled:
            policy.note_plain_call(call, history)
        self._interrupted = True
        make = functools.partial(self._recovery.despite_bugs, call, on_bug=self._start_afresh)
        execution = make(inspector.checks[check]) if check else None
        if policy.needs_twin(call, check):
            execution = make(inspector.run_twice)
        execution = execution or self._recovery.complete(call, inspector.run_freely)
        history.calls = call.number  # Only now, since a call that found no room is submitted again.
        self._in_flight.add(call, execution.peak)
        self._interrupted = False
        self._expects_peak = bool(history.explained_peak or execution.peak)

    def _start_afresh(self) -> None:
        """A check has broken, and the readings of the calls in flight are lost with it."""
        self.settle()
        self._interrupted = True

    # Judging it

    def _retire_oldest(self) -> None:
        oldest, reading = self._in_flight.batches[0], None
        if not self._interrupted:
            reading = self._in_flight.fence_of(oldest).get()
            if not (reading.lost or reading.peak or oldest.peak):
                self._count(self._in_flight.batches.popleft().calls)
                return self._policy.note_clean_batch(len(oldest.calls))
        self._policy.end_routine()
        self._interrupted, calls = True, self._in_flight.calls()
        lost = reading and reading.lost
        if reading and not lost and len(self._in_flight.batches) > 1:
            # A later batch may have lost a launch, and a patrol must not take that for a flip.
            lost = self.device.status.request().get().lost
        self.device.status.reset()
        for pending in filter(None, (x.fence for x in self._in_flight.batches)):
            pending.wait()
        peak = max(reading.peak, oldest.peak) if reading and not reading.lost else 0
        try:
            if lost:
                self._recovery.lost_launch(calls[0])
            if peak >= DIFFERENCE:
                self._recovery.answer_alarm(oldest.calls, peak)
            self._replay(calls, peak if peak < DIFFERENCE else 0)
        except GinghamError as error:
            for result in (x for call in calls for x in call.fresh):
                result.error = error
            self._in_flight.batches.clear()
            raise
        self._in_flight.batches.clear()
        self._interrupted = False

    def _replay(self, calls: list[Call], peak: int) -> None:
        """Takes each off the list once it can be trusted. A `peak` says that all their launches ran."""
        if peak and len(calls) == 1:
            self._nans.search(calls[0], peak)
            return self._count(calls)
        first = calls[0]
        while calls:
            if own := self._recovery.replay(calls[0]).peak:
                self._nans.search(calls[0], own)
                peak = 0
            self._count([calls.pop(0)])
        if peak:
            self._nans.note_unrepeated(first)

    def _count(self, calls: list[Call]) -> None:
        counts, work = self.device.report.counts, self.device.report.work
        counts[CALLS] += len(calls)
        work[False] += sum(x.executable.program.work for x in calls if not x.ran_twice)
        for call in (x for x in calls if x.ran_twice):
            counts[CALLS_RUN_TWICE] += 1
            work[True] += call.executable.program.work
            history = self._records.histories[call.executable]
            history.last_repeated += history.last_repeated == call.number - 1

    def is_sound_up_to(self, milestone: Fence, allocation: Allocation) -> bool:
        is_clean = isinstance(milestone, PendingReading) and not any(milestone.get())
        is_first = super().is_sound_up_to(milestone, allocation)
        return is_first and is_clean and not self._in_flight.batches[0].peak

    # Between calls

    def settle(self) -> None:
        self._policy.end_routine()
        super().settle()
        if self._interrupted:
            self.device.status.reset()
        self._interrupted = self._expects_peak = False

    def conclude(self) -> None:
        self.settle()
        self._follow_patrol(wait=True)
        self._inspector.patrol.close()

    def _follow_patrol(self, wait: bool) -> None:
        if suspicion := self._inspector.suspicion(wait):
            self.settle()
            with self._records.budget.spending():
                self.aside(functools.partial(self._inspector.confirm, suspicion))

    def aside(self, errand: Callable[[], object]) -> None:
        self.settle()
        self._interrupted = True
        contained(errand, self.device.report)
        self.settle()

    def distrust(self, executable: Executable) -> None:
        self._policy.end_routine()
        executable.unaudited.update(n for n, kernel in enumerate(executable.kernels) if kernel)

    def yield_memory(self) -> None:
        self._twins.yield_memory()
        self._inspector.scrubber.yield_memory()
