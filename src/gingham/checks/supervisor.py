"""Decides how closely each call is watched, and judges it before anyone sees its results.

Several calls may be unjudged. Their arguments are kept and never written, so they can be run again.
Behind each batch of calls comes a reading of the status words, which says whether all launches so far
ran, whether any result holds a NaN or an infinity, and whether a call differed from its twin. After a
bad reading, that batch and all later ones are replayed in order, a call at a time, into the buffers
that were handed out.

Whatever makes the host act on the device's values, such as a branch, a callback or an audit, first
waits for the verdicts on all earlier calls.

Deciding all this for each call would slow eager code by a fifth. So a program that is past its early
checks is "routine", and its calls are just queued, until a patrol or a twin is due, or anything
unusual happens.
"""

from __future__ import annotations

import contextlib
import functools
import time
from collections.abc import Callable

import numpy as np

from gingham.base.dtypes import U8
from gingham.base.errors import BadMemoryError, DeviceFullError, GinghamError
from gingham.checks import probes
from gingham.checks.audit_cache import AuditCache
from gingham.checks.blame import Cause, Origin
from gingham.checks.budget import Budget
from gingham.checks.containment import contained, is_a_bug, note_failed_check
from gingham.checks.explanation import model_finding
from gingham.checks.history import History
from gingham.checks.nan_replay import NanReplay
from gingham.checks.patrol import Patrol, Snapshot
from gingham.checks.recovery import Recovery, Run
from gingham.checks.repairer import Repairer
from gingham.checks.scrubber import Scrubber
from gingham.checks.transfers import CheckedCopier, same_bytes
from gingham.checks.trial import Trial
from gingham.devices.driver import Fence
from gingham.kernels.ir import DIFFERENCE, INFINITY_BITS
from gingham.runtime.dispatcher import Dispatcher, Queue
from gingham.runtime.executable import Call, Executable
from gingham.runtime.executor import Execution, queue_call
from gingham.runtime.memory import Allocation
from gingham.runtime.planning import compile_graph
from gingham.runtime.program import Program
from gingham.runtime.report import CALLS, CALLS_RUN_TWICE, FAILED_CHECKS
from gingham.runtime.status import PendingReading

Check = Callable[[Call], Execution]
EARLY_PATROLS = frozenset({2, 3, 4, 8, 16})
"""These calls wait for their patrol, since a first call's zeros may have hidden a fault."""
EARLY_SECONDS = 0.05
FIRST_SCRUB, FIRST_TWIN = 17, 18
"""Bad memory is then met early, and what these must build and allocate stalls no later step."""


class Supervisor(Dispatcher[PendingReading]):
    def __init__(self, repairer: Repairer, copier: CheckedCopier, queue: Queue | None) -> None:
        super().__init__(device := repairer.device, device.status.request, queue)
        self.repairer, self.report, self._copier = repairer, repairer.report, copier
        self.strict = device.settings.check == "strict"
        self.passed = AuditCache(device.repairs.folder, device.quota)
        self._reliability, self._recovery = repairer.reliability, Recovery(repairer, self.passed)
        self._histories, self._twins = self._recovery.histories, self._recovery.twins
        self._budget = Budget()
        self._patrol = Patrol(device, self._budget)
        self._mended_before_patrol = self._mended()
        self._scrubber = Scrubber(device)
        self._expects_peak = False
        """The last call will probably leave the sentinel set, which would hide the next one's."""
        self._nan_explained = False
        self._routine: dict[int, History] = {}
        """By the identity of the executable, which this must not keep alive."""

    def admit(self, executable: Executable, equip: Callable[[], None]) -> None:
        program = executable.program
        for name in dict.fromkeys(
            x for launch in program.launches for x in launch.kernel.built_ins
        ):
            if self.device.kernel_cache and name not in self.passed:
                self.aside(functools.partial(self._probe, name, program))
        equip()
        self._routine.pop(id(executable), None)
        recalled = 0 if self.strict else self.passed.recall(executable)
        self._histories[executable] = History(passed_before=recalled)

    def _probe(self, name: str, user: Program) -> None:
        graph, inputs = probes.probe(name, probes.first_use(user, name))
        program = compile_graph(graph, f"the test of {name}", self.device.info.target, watch=False)
        executable = Executable(program, self.device)
        self.repairer.avoid_crashes(program)
        self.repairer.loader.equip(executable, self.repairer.mend_build)
        call = executable.prepare([self.device.upload(x) for x in inputs])
        self._histories[executable], failed = History(), self.report.counts[FAILED_CHECKS]
        self._recovery.complete(call, self._recovery.audit_of(call).run)
        if self.report.counts[FAILED_CHECKS] == failed:
            self.passed.add(name)

    def aside(self, errand: Callable[[], object]) -> None:
        self.settle()
        self._interrupted = True
        contained(errand, self.report)
        self.settle()

    def distrust(self, executable: Executable) -> None:
        self._routine.clear()
        executable.unaudited.update(n for n, kernel in enumerate(executable.kernels) if kernel)

    def yield_memory(self) -> None:
        self._twins.yield_memory()
        self._scrubber.yield_memory()

    def make_room(self) -> None:
        if self._patrol.under_way:
            self._follow_up(wait=False)
        if self._twins.borrowers:
            self.settle()
            self._twins.give_back()
        while self._in_flight.is_full:  # Going through `super` would slow eager code by 2%.
            self._retire_oldest()

    def conclude(self) -> None:
        self.settle()
        self._follow_up(wait=True)
        self._patrol.close()

    # Submitting

    def submit(self, call: Call) -> None:
        history, twins = self._routine.get(id(call.executable)), self._twins
        twins.countdown -= 1
        if not history or self._interrupted or twins.countdown <= 0 or self._reliability.twice:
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
        executable, history = call.executable, self._histories[call.executable]
        number = history.calls + 1
        check = self._check_for(executable, history, number)
        stands_alone = self._interrupted or self._expects_peak or history.explained_peak
        waits = executable.program.reads_back or self.device.sync or not executable.is_whole
        borrows = self._needs_twin(call, check, number) and self._twins.borrows(executable)
        if stands_alone or waits or borrows or check not in (None, self._accompany, self._scrub):
            self.settle()
            check = self._check_for(executable, history, number)
        call.number = number
        if check or waits or stands_alone:
            self._routine.clear()
        elif number >= FIRST_TWIN and not self._is_profiled:
            self._routine[id(executable)] = history
        self._interrupted = True
        execution = self._contained(check, call) if check else None
        if self._needs_twin(call, check, number):
            execution = self._contained(self._run_twice, call)
        execution = execution or self._recovery.complete(call, self._run_freely)
        history.calls = number  # Only now, since a call that found no room is submitted again.
        self._in_flight.add(call, execution.peak)
        self._interrupted = False
        self._expects_peak = bool(history.explained_peak or execution.peak)

    def _needs_twin(self, call: Call, check: Check | None, number: int) -> bool:
        if self._reliability.twice:  # A patrol from copies has brought one along.
            return not (check == self._accompany and call.ran_twice)
        return not check and (self._twins.countdown <= 0 or number == FIRST_TWIN)

    def _run_twice(self, call: Call) -> Execution:
        # A callback must have fired when the call returns, so a difference is settled at once.
        if call.executable.program.calls_host:
            return self._recovery.agree(call)
        return self._alongside(call, functools.partial(self._twins.run, run_first=self._run_freely))

    def _check_for(self, executable: Executable, history: History, number: int) -> Check | None:
        is_new = number == 1 and not history.passed_before
        if self.strict or is_new or number <= history.audited_until:
            return self._audit
        # A patrol's single run would hand a callback what no twin has confirmed.
        if self._reliability.twice and executable.program.calls_host:
            return self._try_new if executable.unaudited else None
        is_due = self._patrol_is_due()
        is_early = number in EARLY_PATROLS and number > history.passed_before
        if is_early or (is_due and (history.patrol_in_line or executable.unaudited)):
            return self._patrol_in_line
        if executable.unaudited:
            return self._try_new
        if self._scrubber.wants(number == FIRST_SCRUB) and not self._reliability.twice:
            return self._scrub
        return self._accompany if is_due and number != FIRST_TWIN else None

    def _patrol_is_due(self) -> bool:
        return not self._patrol.under_way and self._budget.seconds > 0

    def _contained(self, check: Check, call: Call) -> Execution:
        """If the check breaks, the call is run without it. An error that comes again is the call's."""
        started = time.perf_counter()
        try:
            return check(call)
        except Exception as error:
            if not is_a_bug(error):
                raise
            self.device.status.reset()
            execution = self._recovery.finished(call)
            note_failed_check(error, self.report)
        call.executable.unaudited.clear()
        self._budget.spend(time.perf_counter() - started)
        return execution

    # Judging

    def settle(self) -> None:
        self._routine.clear()
        super().settle()
        if self._interrupted:
            self.device.status.reset()
        self._interrupted = self._expects_peak = False

    def is_sound_up_to(self, milestone: Fence, allocation: Allocation) -> bool:
        is_clean = isinstance(milestone, PendingReading) and not any(milestone.get())
        return (
            super().is_sound_up_to(milestone, allocation)
            and is_clean
            and not self._in_flight.batches[0].peak
        )

    def _retire_oldest(self) -> None:
        oldest, reading = self._in_flight.batches[0], None
        if not self._interrupted:
            reading = self._in_flight.fence_of(oldest).get()
            if not (reading.lost or reading.peak or oldest.peak):
                self._count(self._in_flight.batches.popleft().calls)
                self._scrubber.note_batch(len(oldest.calls))
                if self._scrubber.is_due:
                    self._routine.clear()
                elif self._routine and self._patrol_is_due():
                    # The first is the one that followed the last patrol's, so each gets its turn.
                    del self._routine[next(iter(self._routine))]
                return
        self._routine.clear()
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
            self._judge(calls, peak if peak < DIFFERENCE else 0)
        except GinghamError as error:
            for result in (x for call in calls for x in call.fresh):
                result.error = error
            self._in_flight.batches.clear()
            raise
        self._in_flight.batches.clear()
        self._interrupted = False

    def _judge(self, calls: list[Call], peak: int) -> None:
        """Takes each off the list once it can be trusted. A `peak` says that all their launches ran."""
        if peak and len(calls) == 1:
            self._non_finite(calls[0], peak)
            return self._count(calls)
        first = calls[0]
        while calls:
            if own := self._replay(calls[0]).peak:
                self._non_finite(calls[0], own)
                peak = 0
            self._count([calls.pop(0)])
        if peak:
            self._unrepeated_nan(first)

    def _replay(self, call: Call) -> Execution:
        call.ran_twice = False
        if self._reliability.twice:
            return self._contained(self._recovery.agree, call)
        return self._recovery.finished(call)

    def _count(self, calls: list[Call]) -> None:
        counts, work = self.report.counts, self.report.work
        counts[CALLS] += len(calls)
        work[False] += sum(x.executable.program.work for x in calls if not x.ran_twice)
        for call in (x for x in calls if x.ran_twice):
            counts[CALLS_RUN_TWICE] += 1
            work[True] += call.executable.program.work
            history = self._histories[call.executable]
            history.last_repeated += history.last_repeated == call.number - 1

    # Audits and patrols

    def _audit(self, call: Call) -> Execution:
        audit = self._recovery.audit_of(call)
        history = audit.history
        every_trip = self.strict or call.number <= history.audited_until
        execution = self._recovery.finished(
            call, functools.partial(audit.run, every_trip=every_trip)
        )
        if audit.repaired and audit.skipped:
            execution = self._recovery.finished(call, functools.partial(audit.run, every_trip=True))
        self.report.counts["calls audited"] += 1
        if history.last_good == call.number - 1 and not audit.skipped:
            history.last_good = call.number
        if audit.first_trials and not history.slips:
            execution = self._recovery.rerun(execution)
            self._remember_passed(call)
        return execution

    def _remember_passed(self, call: Call) -> None:
        if not (self._reliability.faults or self.report.counts[FAILED_CHECKS]):
            self.passed.add_program(call.executable, call.number)

    def _try_new(self, call: Call) -> Execution:
        """Only a span that has new kernels leaves the fast path."""
        audit = self._recovery.audit_of(call)

        def run(execution: Execution) -> None:
            for span in execution.spans():
                if not audit.try_new(execution, span):
                    self._queue(execution, span)

        execution = self._recovery.complete(call, run)
        if audit.repaired:  # Kernels before the wrong one went unchecked in this call.
            return self._audit(call)
        return self._recovery.rerun(execution) if audit.first_trials else execution

    def _patrol_in_line(self, call: Call) -> Execution:
        audit = self._recovery.audit_of(call)
        early = call.number in EARLY_PATROLS and call.number > audit.history.passed_before
        seconds = EARLY_SECONDS if early else max(self._budget.seconds, 1e-6)
        audit.history.patrol_in_line = False
        execution = self._recovery.complete(call, functools.partial(audit.run_for, seconds=seconds))
        self._budget.spend(0 if early else audit.seconds)
        if audit.repaired:
            return self._audit(call)
        if audit.first_trials or audit.ended_round:
            with self._budget.spending(free=early):
                execution = self._recovery.rerun(execution)
        if early:
            self._remember_passed(call)
        return execution

    def _accompany(self, call: Call) -> Execution:
        history, self._mended_before_patrol = self._histories[call.executable], self._mended()
        patrol: Run = functools.partial(self._patrol.accompany, history=history)
        if self._reliability.twice:
            patrol = functools.partial(self._twins.run, run_first=patrol)
        try:
            return self._alongside(call, patrol)
        except DeviceFullError:  # Perhaps only its copies lack room.
            history.patrol_in_line = True
            raise

    def _scrub(self, call: Call) -> Execution:
        def run(execution: Execution) -> None:
            self._scrubber.scrub(execution)
            self._run_freely(execution)

        return self._alongside(call, run)

    def _alongside(self, call: Call, check: Run) -> Execution:
        """Earlier calls may be unjudged. If the check breaks, their readings are lost with it."""
        try:
            return self._recovery.complete(call, check)
        except Exception as error:
            if is_a_bug(error):
                self.settle()
                self._interrupted = True
            raise

    def _mended(self) -> tuple[int, int]:
        return self.device.repairs.revision, self.repairer.skips

    def _follow_up(self, wait: bool) -> None:
        """On a patrol's suspicion, unless a repair or a lost launch since then accounts for it."""
        if suspicion := contained(lambda: self._patrol.collect(wait), self.report):
            self.settle()
            if self._mended_before_patrol == self._mended():
                with self._budget.spending():
                    self.aside(functools.partial(self._confirm, suspicion))

    def _confirm(self, suspicion: Snapshot) -> None:
        executable, launch, kernel = suspicion.executable, suspicion.launch, suspicion.kernel
        history, written = self._histories[executable], suspicion.written(checked=True)
        table = {slot: x.buffer for slot, x in (suspicion.outputs | suspicion.inputs).items()}
        trial = Trial(executable, launch, table, suspicion.oracle, self.repairer.journal)
        try:
            if again := trial.attempt(kernel):
                self.repairer.mend(trial, kernel, again, history, history.calls + 1)
            elif suspicion.failure and not all(map(same_bytes, written, trial.written)):
                self.repairer.note_slip(trial, suspicion.failure, history, history.calls + 1)
        except BadMemoryError as error:
            self._recovery.retire(error)

    # The sentinel

    def _non_finite(self, call: Call, peak: int) -> None:
        """Replays the call under audit. Once that has explained this much, replays draw on the budget."""
        history, peak = self._histories[call.executable], min(peak, INFINITY_BITS + 1)
        known = peak <= history.explained_peak
        if known and not self.strict and self._budget.seconds <= 0:
            return
        with self._budget.spending(free=not known):
            if self._contained(self._explain, call).peak:
                history.explained_peak = max(history.explained_peak, peak)
            call.ran_twice = False
            if self._reliability.twice:
                self._replay(call)

    def _unrepeated_nan(self, call: Call) -> None:
        self._histories[call.executable].put_on_probation(call.number)
        where = f"in or after call {call.number} of {call.executable.name}"
        self._recovery.note_difference(
            call, f"gave a NaN or an infinity that a replay did not, {where}"
        )

    def _explain(self, call: Call) -> Execution:
        replay = NanReplay(self._recovery.audit_of(call), self.strict)
        execution = self._recovery.finished(call, replay.run)
        self.report.counts["calls replayed"] += 1
        if not execution.peak and not replay.audit.repaired:
            self._unrepeated_nan(call)
        elif execution.peak and (origin := replay.origin):
            if not self._follows_from_an_earlier_finding(replay, origin):
                self.report.add(model_finding(call, origin))
            self._nan_explained |= execution.peak > INFINITY_BITS
        return execution

    def _follows_from_an_earlier_finding(self, replay: NanReplay, origin: Origin) -> bool:
        """Once a NaN has reached the weights, or a copy has been damaged, what comes of it is no news."""
        findings, parameters = self.report.findings, replay.executable.program.parameters
        if origin.cause != Cause.GIVEN:
            return replay.given_non_finite and any(x.blame == "model" for x in findings)
        if self._nan_explained:
            return True
        if origin.holder and origin.holder.slot < len(parameters):
            # The NaN may be the work of an upload that went unchecked.
            size = parameters[origin.holder.slot].nbytes
            with contextlib.suppress(MemoryError):
                self._copier.check_next_upload(size)
                self.device.upload(np.zeros(size, U8))
        return any(x.details.get("unchecked_copies") for x in findings)
