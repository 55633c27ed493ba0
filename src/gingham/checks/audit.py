"""Runs a call with some or all of its kernels on trial, and has the wrong ones repaired.

The reference is thousands of times slower than the device, so an audit has an allowance of work that
its kernels share. Small kernels are compared in full, and leave the rest to samples of large ones.
A deep model launches each kernel many times. A first call tries the first launch of each, and as many
of the later ones, evenly spread, as an allowance of downloads covers.
"""

import contextlib
import time
from collections.abc import Iterator, Sequence

from gingham.base.files import digest
from gingham.base.target import ceil_div
from gingham.checks import sampling
from gingham.checks.audit_cache import AuditCache
from gingham.checks.containment import is_a_bug, note_failed_check
from gingham.checks.history import History
from gingham.checks.oracle import Oracle
from gingham.checks.repairer import Repairer
from gingham.checks.screening import Screening, Suspect, is_screenable
from gingham.checks.trial import Staging, Trial, bytes_for
from gingham.graph.fragment import Fragment
from gingham.runtime.compiled_kernel import CompiledKernel
from gingham.runtime.executable import Call
from gingham.runtime.executor import Execution, Span
from gingham.runtime.program import Launch
from gingham.runtime.repairs import SyncMode

# The reference's work, in operations on single elements. Each takes a few nanoseconds.
WORK_PER_CALL = 100_000_000
MOST_WORK_PER_KERNEL = 16_000_000
LEAST_WORK_PER_KERNEL = 1_000_000
FAMILIAR_WORK = 150_000
REPEATED_BYTES, LEAST_BYTES_PER_TRIAL = 4 << 30, 16 << 20


def allowance(needs: Sequence[int], total: int) -> int:
    """The work for each kernel, such that small kernels leave what they do not need to large ones."""
    for served, need in enumerate(sorted(needs)):
        if need * (left := len(needs) - served) > total:
            return min(max(total // left, LEAST_WORK_PER_KERNEL), MOST_WORK_PER_KERNEL)
        total -= need
    return MOST_WORK_PER_KERNEL


def _repeats_to_skip(launches: Sequence[Launch]) -> set[int]:
    firsts = {x.kernel: x for x in reversed(launches)}
    repeats = [x for x in launches if x is not firsts[x.kernel]]
    sizes = (sum(y.nbytes for y in (*x.inputs, *x.outputs)) for x in repeats)
    stride = ceil_div(sum(max(x, LEAST_BYTES_PER_TRIAL) for x in sizes), REPEATED_BYTES)
    return {x.number for place, x in enumerate(reversed(repeats)) if place % stride}


class Audit:
    """Of one call, which may take several executions if launches get lost."""

    def __init__(
        self, call: Call, repairer: Repairer, passed: AuditCache, history: History
    ) -> None:
        self.call, self.executable, self.program = call, call.executable, call.program
        self.repairer, self.passed, self.history = repairer, passed, history
        self.first_trials = self.repaired = self.skipped = 0
        self.seconds, self.ended_round = 0.0, False
        """Of a patrol."""
        self._staging, self.allowed = Staging(), LEAST_WORK_PER_KERNEL
        self._lenient = False
        """Kernels that have passed before, in this run or an earlier one, get a smaller sample."""
        self._screening: Screening | None = None
        self._screened: set[str] = set()
        """The sources of kernels that count as passed, unless a suspect turns out to be wrong."""
        self.suspects: dict[int, Suspect] = {}
        self._decoded: dict[int, Fragment] = {}

    def prepare_for_all(self, lenient: bool) -> None:
        launches = self.program.launches
        firsts = {x.kernel: x for x in reversed(launches)}
        self._decoded = decoded = {x.number: self.program.fragment(x) for x in firsts.values()}
        needs = {key: sum(map(sampling.work, decoded[x.number].parts)) for key, x in firsts.items()}
        keys = needs if lenient else [x.kernel for x in launches]
        self.allowed, self._lenient = allowance([needs[x] for x in keys], WORK_PER_CALL), lenient

    @contextlib.contextmanager
    def staged_for(self, launches: Sequence[Launch], screens: bool = False) -> Iterator[None]:
        """With host memory for trials of these. A large program has many audits, which share it."""
        device, work = self.executable.device, sum(x.kernel.work for x in self.program.launches)
        trips = 1 if self._lenient else max(self.program.work // max(work, 1), 1)
        workers = device.kernel_cache and device.kernel_cache.workers
        with contextlib.ExitStack() as lent:
            if workers and workers.is_mustered:
                self._staging = lent.enter_context(workers.lending("staging", Staging))
                if screens:
                    ring = lent.enter_context(workers.lending("ring", Staging))
                    self._screening = Screening(workers, ring, device.driver, launches)
                    launches = [x for x in launches if not is_screenable(x)]
            sizes = list(map(bytes_for, launches))
            self._staging.reserve(device.driver, max(sizes, default=0), trips * sum(sizes))
            try:
                yield
            finally:
                self._staging, self._screening = Staging(), None

    def run(self, execution: Execution, every_trip: bool = False, screens: bool = False) -> None:
        """Tries every kernel. In a loop, that is on the notable trips, unless `every_trip`.

        A caller that lets it screen must `follow_up` any suspects.
        """
        self.prepare_for_all(lenient=not every_trip and self.call.number == 1)
        self.skipped, self._screened, self.suspects = 0, set(), {}
        skippable = _repeats_to_skip(self.program.launches) if self._lenient else set()
        tried = [x for x in self.program.launches if x.number not in skippable]
        # Nothing but later launches may use a result that has yet to be compared.
        with self.staged_for(tried, screens and self._lenient and self.program.is_straight):
            self._try_all_but(skippable, execution, every_trip)
            self.suspects = self._screening.finish() if self._screening else {}
        if not self.suspects:
            self._accept_screened()

    def follow_up(self, execution: Execution) -> None:
        """Examines the suspects. After a repair, all that follows them counts as skipped."""
        skipped = self.skipped
        self._try_all_but(set(range(len(self.program.launches))) - set(self.suspects), execution)
        self.skipped = skipped + bool(self.repaired)
        self._accept_screened()

    def _accept_screened(self) -> None:
        for source in () if self.repaired else self._screened:
            self.passed.add(source)

    def _has_passed(self, kernel: CompiledKernel | None) -> bool:
        return bool(kernel and (kernel.source in self._screened or kernel.source in self.passed))

    def _try_all_but(
        self, skippable: set[int], execution: Execution, every_trip: bool = False
    ) -> None:
        for span in execution.spans(sampled=True):
            if span.notable or every_trip:
                for launch in execution.one_by_one(span):
                    if not (launch.number in skippable and self._skip(execution, launch)):
                        self.examine(execution, launch, span.notable)
            elif not self.try_new(execution, span):
                execution.queue(span)

    def run_for_sizes(self, execution: Execution) -> None:
        """Tries the first launch of each kernel that reads the table of sizes.

        One that has passed at its own sizes is left out, since most kernels use few of a program's symbols,
        and outlive a wrong guess about the others. The caller must `follow_up` any suspects.
        """
        table, self._lenient = self.program.parameters[-1], True
        firsts = {x.kernel.watched: x for x in self.program.launches[::-1] if table in x.inputs}
        self._decoded = {x.number: self.program.fragment(x) for x in firsts.values()}
        cases = {key: self._case(x) for key, x in firsts.items()}
        due = {key: x for key, x in firsts.items() if cases[key] not in self.passed.cases}
        with self.staged_for(list(due.values()), self.program.is_straight):
            for span in execution.spans(sampled=True):
                for launch in execution.one_by_one(span):
                    if due.pop(launch.kernel.watched, None):
                        self.examine(execution, launch)
                    else:
                        execution.launch(launch)
            self.suspects = self._screening.finish() if self._screening else {}
        if not (self.suspects or self.repaired):
            self.passed.cases.update(cases[key] for key in firsts if key not in due)

    def _case(self, launch: Launch) -> str:
        kernel = self.executable.kernels[launch.number]
        return digest(kernel and kernel.source, self._decoded[launch.number].own_key)

    def _skip(self, execution: Execution, launch: Launch) -> bool:
        """Queues the launch without a trial, if its kernel has passed one and all is well so far."""
        if self.repaired or not self._has_passed(self.executable.kernels[launch.number]):
            return False
        execution.launch(launch)
        self.executable.unaudited.discard(launch.number)
        self.skipped += 1
        return True

    def try_new(self, execution: Execution, span: Span) -> bool:
        """Runs the span if it has kernels that have never been on trial, and says whether it did."""
        launches, new = self.program.launches_in(span.start, span.stop), self.executable.unaudited
        if new.isdisjoint(x.number for x in launches):
            return False
        for launch in execution.one_by_one(span._replace(times=1)):
            if launch.number in new:
                self.examine(execution, launch, span.notable)
            else:
                execution.launch(launch)
        execution.queue(span._replace(times=span.times - 1))
        return True

    def run_for(self, execution: Execution, seconds: float) -> None:
        """Tries the next kernels in the patrol's rotation while the time lasts."""
        seen = 0
        for span in execution.spans():
            length = (span.stop - span.start) * span.times
            if self.seconds >= seconds or seen + length <= self.history.cursor:
                seen += length
                if not self.try_new(execution, span):
                    execution.queue(span)
                continue
            for launch in execution.one_by_one(span):
                if due := (seen := seen + 1) > self.history.cursor and self.seconds < seconds:
                    self.history.cursor = seen
                if due or launch.number in self.executable.unaudited:
                    execution.synchronise()
                    started = time.perf_counter()
                    self.examine(execution, launch)
                    self.seconds += time.perf_counter() - started
                else:
                    execution.launch(launch)
        if self.history.cursor >= seen:
            self.history.cursor, self.ended_round = 0, True

    def examine(self, execution: Execution, launch: Launch, notable: bool = True) -> Trial:
        """Does the launch's work, and leaves the right results."""
        kernel, report = self.executable.kernels[launch.number], execution.device.report
        suspect = self.suspects.get(launch.number)
        familiar = self._lenient and self._has_passed(kernel) and not suspect
        allowed = FAMILIAR_WORK if familiar else self.allowed if notable else LEAST_WORK_PER_KERNEL
        if execution.device.status.is_counted:
            execution.device.driver.finish()
        else:
            execution.synchronise()
        fragment = self._decoded.pop(launch.number, None) or self.program.fragment(launch)
        oracle = suspect.oracle if suspect else Oracle(fragment, allowed)
        screening = self._screening if is_screenable(launch) else None
        staging = screening or self._staging
        trial = Trial(self.executable, launch, execution.table, oracle, staging, familiar, notable)
        report.counts["kernels audited"] += bool(kernel)
        self.first_trials += launch.number in self.executable.unaudited
        failure = None
        try:
            if kernel and (failure := trial.attempt(kernel, compares=not screening)):
                self.repaired += 1
                if self._screening:  # A repair that breaks off gives up the workers' other work.
                    self._screening.finish()
                kernel = self.repairer.mend(trial, kernel, failure, self.history, self.call.number)
            elif kernel and screening:
                screening.compare(trial, kernel)
                self._screened.add(kernel.source)
            elif suspect and not self.repaired and suspect.was_a_slip(trial):
                self.repaired += 1
                self.repairer.note_slip(trial, suspect.failure, self.history, self.call.number)
            elif kernel and notable and not familiar:
                self.passed.add(kernel.source)
        except Exception as error:
            if not is_a_bug(error):
                raise
            execution.device.status.reset()
            if failure:  # It stays convicted, so the host does its work in every call.
                self.history.slips[launch.number], kernel = 2, None
                self.history.put_on_probation(self.call.number)
            elif kernel and trial.run(kernel):
                raise
            note_failed_check(error, report)
        self.executable.unaudited.discard(launch.number)
        if kernel is None:
            trial.restore()
            execution.run_on_host(launch)
        execution.peak = max(execution.peak, trial.peak if kernel else 0)
        for _ in range(trial.lost_launches):
            problem = "skipped a launch even though each was awaited"
            self.repairer.note_skip(SyncMode.CONFIRMED, problem, trial.fragment.locations())
        return trial
