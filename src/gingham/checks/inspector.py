"""Makes the check that the `policy` has chosen. Each runs the call too, and leaves its right results."""

import functools
from collections.abc import Callable

from gingham.base.errors import BadMemoryError, DeviceFullError
from gingham.checks import probes
from gingham.checks.audit import Audit
from gingham.checks.containment import contained
from gingham.checks.edges import calls_at_edges
from gingham.checks.history import History
from gingham.checks.patrol import Patrol, Snapshot
from gingham.checks.policy import Check
from gingham.checks.records import Records
from gingham.checks.recovery import Recovery, Run
from gingham.checks.repairer import Repairer
from gingham.checks.scrubber import Scrubber
from gingham.checks.transfers import same_bytes
from gingham.checks.trial import Trial
from gingham.runtime.device import Device
from gingham.runtime.executable import Call, Executable
from gingham.runtime.executor import Execution, Queue, Span
from gingham.runtime.planning import compile_graph
from gingham.runtime.program import Program
from gingham.runtime.report import FAILED_CHECKS

EARLY_SECONDS = 0.05


class Inspector:
    def __init__(
        self, device: Device, records: Records, repairer: Repairer, recovery: Recovery, queue: Queue
    ) -> None:
        self._device, self._counts, self._records = device, device.report.counts, records
        self._repairer, self._recovery, self._queue = repairer, recovery, queue
        self.patrol, self.scrubber = Patrol(device, records.budget), Scrubber(device)
        self._mended_before_patrol = self._mended()
        self.checks: dict[Check, Callable[[Call], Execution]] = {
            Check.AUDIT: self._audit,
            Check.NEW_KERNELS: self._audit_new_kernels,
            Check.NEW_SIZES: self._audit_new_sizes,
            Check.EARLY_PATROL: functools.partial(self._patrol_in_line, early=True),
            Check.PATROL_IN_LINE: self._patrol_in_line,
            Check.PATROL_FROM_COPIES: self._patrol_from_copies,
            Check.SCRUB: self._scrub,
        }

    def probe(self, name: str, user: Program) -> None:
        """Tests a built-in over its whole range, before that program uses it."""
        graph, inputs = probes.probe(name, probes.first_use(user, name))
        program = compile_graph(graph, f"the test of {name}", self._device.info.target, watch=False)
        executable = Executable(program, self._device)
        self._repairer.avoid_crashes(program)
        self._repairer.equip(executable)
        call = executable.prepare([self._device.upload(x) for x in inputs])
        self._records.histories[executable], failed = History(), self._counts[FAILED_CHECKS]
        self._recovery.complete(call, self._recovery.audit_of(call).run)
        if self._counts[FAILED_CHECKS] == failed:
            self._records.passed.add(name)

    def run_freely(self, execution: Execution) -> None:
        execution.run(self._queue)

    def run_twice(self, call: Call) -> Execution:
        # A callback must have fired when the call returns, so a difference is settled at once.
        if call.executable.program.calls_host:
            return self._recovery.agree(call)
        return self._recovery.complete(call, self._with_twin(self.run_freely))

    def _with_twin(self, run: Run) -> Run:
        return functools.partial(self._recovery.twins.run, run_first=run)

    def _scrub(self, call: Call) -> Execution:
        def run(execution: Execution) -> None:
            self.scrubber.scrub(execution)
            self.run_freely(execution)

        return self._recovery.complete(call, run)

    # Audits

    def _audit(self, call: Call) -> Execution:
        audit = self._recovery.audit_of(call)
        history = audit.history
        every_trip = self._records.strict or history.is_on_probation(call.number)
        execution = self._recovery.finished(call, lambda x: audit.run(x, every_trip, screens=True))
        if audit.suspects:
            execution = self._recovery.finished(call, audit.follow_up)
        if audit.repaired and audit.skipped:
            execution = self._recovery.finished(call, lambda x: audit.run(x, every_trip=True))
        self._counts["calls audited"] += 1
        if history.last_good == call.number - 1 and not audit.skipped:
            history.last_good = call.number
        if is_new := audit.first_trials and not history.slips:
            execution = self._recovery.rerun(execution)
        if call.sizes and not history.audited_sizes:
            execution = self._audit_edges(call, history)
        if is_new:
            self._remember_passed(call)
        return execution

    def _audit_edges(self, call: Call, history: History) -> Execution:
        history.audited_sizes, repaired = call.sizes, 0
        for other in calls_at_edges(call):
            repaired += self._at_its_sizes(other)[0].repaired
        return self._audit(call) if repaired else self._recovery.finished(call)

    def _audit_new_sizes(self, call: Call) -> Execution:
        audit, execution = self._at_its_sizes(call)
        audit.history.audited_sizes = list(map(max, audit.history.audited_sizes, call.sizes))
        audit.history.has_audited_one |= 1 in call.sizes
        return self._audit(call) if audit.repaired else execution

    def _at_its_sizes(self, call: Call) -> tuple[Audit, Execution]:
        audit = self._recovery.audit_of(call)
        execution = self._recovery.finished(call, audit.run_for_sizes)
        return audit, self._recovery.finished(
            call, audit.follow_up
        ) if audit.suspects else execution

    def _remember_passed(self, call: Call) -> None:
        if not (self._records.reliability.faults or self._counts[FAILED_CHECKS]):
            sizes = self._records.histories[call.executable].audited_sizes
            self._records.passed.add_program(call.executable, call.number, sizes)

    def _audit_new_kernels(self, call: Call) -> Execution:
        """Only a span that has new kernels leaves the fast path."""
        audit = self._recovery.audit_of(call)

        def queue(execution: Execution, span: Span) -> None:
            if not audit.try_new(execution, span):
                self._queue(execution, span)

        execution = self._recovery.complete(call, lambda x: x.run(queue))
        if audit.repaired:  # Kernels before the wrong one went unchecked in this call.
            return self._audit(call)
        return self._recovery.rerun(execution) if audit.first_trials else execution

    # Patrols

    def _patrol_in_line(self, call: Call, early: bool = False) -> Execution:
        audit, budget = self._recovery.audit_of(call), self._records.budget
        seconds = EARLY_SECONDS if early else max(budget.seconds, 1e-6)
        audit.history.patrol_in_line = False
        execution = self._recovery.complete(call, lambda x: audit.run_for(x, seconds))
        budget.spend(0 if early else audit.seconds)
        if audit.repaired:
            return self._audit(call)
        if audit.first_trials or audit.ended_round:
            with budget.spending(free=early):
                execution = self._recovery.rerun(execution)
        if early:
            self._remember_passed(call)
        return execution

    def _patrol_from_copies(self, call: Call) -> Execution:
        history = self._records.histories[call.executable]
        self._mended_before_patrol = self._mended()
        run: Run = functools.partial(self.patrol.accompany, history=history)
        try:
            twice = self._records.reliability.twice
            return self._recovery.complete(call, self._with_twin(run) if twice else run)
        except DeviceFullError:  # Perhaps only its copies lack room.
            history.patrol_in_line = True
            raise

    def _mended(self) -> tuple[int, int]:
        return self._device.repairs.revision, self._repairer.skips

    def suspicion(self, wait: bool) -> Snapshot | None:
        """That of a patrol from copies, once it has ended."""
        return contained(lambda: self.patrol.collect(wait), self._device.report)

    def confirm(self, suspicion: Snapshot) -> None:
        """Unless a repair or a lost launch since then accounts for it. The queue must be idle."""
        if self._mended_before_patrol != self._mended():
            return
        executable, launch, kernel = suspicion.executable, suspicion.launch, suspicion.kernel
        history, written = self._records.histories[executable], suspicion.written(checked=True)
        table = {slot: x.buffer for slot, x in (suspicion.outputs | suspicion.inputs).items()}
        trial = Trial(executable, launch, table, suspicion.oracle)
        try:
            if again := trial.attempt(kernel):
                self._repairer.mend(trial, kernel, again, history, history.calls + 1)
            elif suspicion.failure and not all(map(same_bytes, written, trial.written)):
                self._repairer.note_slip(trial, suspicion.failure, history, history.calls + 1)
        except BadMemoryError as error:
            self._recovery.retire(error)
