"""Runs a call again and again, until its results can be trusted, and finds out why they could not.

A launch that was lost is a race, and waiting mends it. Two runs that differ have one of four causes:

- A flip. It does not repeat, so more runs outvote it.
- Bad memory. It repeats in one buffer, which a test finds and the pool retires.
- A race between kernels. Free runs differ, while runs that wait after each launch agree.
- A race within a kernel, which an audit finds and the repairer mends.

Only the last two are the driver's, and get repairs. Every method needs the queue to itself.
"""

import hashlib
import time
from collections.abc import Callable, Iterable, Sequence

import numpy as np

from gingham.base.dtypes import U8
from gingham.base.errors import BadMemoryError, DeviceError
from gingham.base.messages import amount
from gingham.base.threads import in_shares
from gingham.checks.audit import Audit
from gingham.checks.containment import is_a_bug, note_failed_check
from gingham.checks.memory_test import find_bad_word
from gingham.checks.records import Records
from gingham.checks.repairer import Repairer
from gingham.checks.twins import Twin, Twins
from gingham.graph.location import Location
from gingham.kernels.ir import DIFFERENCE
from gingham.runtime.device import Device
from gingham.runtime.executable import Call
from gingham.runtime.executor import Execution, LostLaunchError
from gingham.runtime.memory import Allocation
from gingham.runtime.repairs import SyncMode
from gingham.runtime.report import finding

Run = Callable[[Execution], object]
MOST_ROUNDS, ROUNDS_BEFORE_MOVING, ROUNDS_BEFORE_INQUIRY = 64, 4, 6
RACE_RUNS, RACES_NEEDED = 8, 5
"""Flips hit both kinds of run, so they seldom spoil so many free ones and no serial one."""


class Recovery:
    def __init__(self, device: Device, records: Records, repairer: Repairer) -> None:
        self.device, self.records, self.repairer = device, records, repairer
        self.reliability, self.histories = records.reliability, records.histories
        self.twins = Twins(device, self.reliability)

    def audit_of(self, call: Call) -> Audit:
        return Audit(call, self.repairer, self.records.passed, self.histories[call.executable])

    def replay(self, call: Call) -> Execution:
        call.ran_twice = False
        if self.reliability.twice:
            return self.despite_bugs(call, self.agree)
        return self.finished(call)

    def despite_bugs(
        self,
        call: Call,
        check: Callable[[Call], Execution],
        on_bug: Callable[[], None] | None = None,
    ) -> Execution:
        """If the check breaks, the call is run without it. An error that comes again is the call's."""
        started = time.perf_counter()
        try:
            return check(call)
        except Exception as error:
            if not is_a_bug(error):
                raise
            if on_bug:
                on_bug()
            self.device.status.reset()
            execution = self.finished(call)
            note_failed_check(error, self.device.report)
        call.executable.unaudited.clear()
        self.records.budget.spend(time.perf_counter() - started)
        return execution

    # Until no launch is lost, and no buffer is known to be bad

    def complete(self, call: Call, run: Run, wait: bool = False) -> Execution:
        while True:
            try:
                run(execution := Execution(call))
                if wait:
                    execution.synchronise()
                return execution
            except LostLaunchError:
                self.lost_launch(call)
            except BadMemoryError as error:
                self.retire(error)

    def finished(self, call: Call, run: Run = Execution.run) -> Execution:
        return self.complete(call, run, wait=True)

    def lost_launch(self, call: Call) -> None:
        name, locations = call.executable.name, _locations(call)
        if self.device.sync == SyncMode.CONFIRMED:
            note = self.histories[call.executable].unchecked(call.number, "")
            text = (
                f"{self.device.info.name} no longer runs the kernels of {name}. Restart the "
                f"program, or use another device.{note}"
            )
            self.device.report.add(finding("race", locations, "none", text))
            raise DeviceError(text)
        problem = f"skipped a launch in or after call {call.number} of {name}"
        self.repairer.note_skip(SyncMode(self.device.sync + 1), problem, locations)

    def retire(self, error: DeviceError) -> None:
        """Each call that is run again then takes other buffers in the place of these."""
        if not isinstance(error, BadMemoryError):
            raise error
        self.device.status.reset()
        for buffer in error.buffers:
            self.device.pool.retire(buffer)
        self.twins.forget()
        for executable in list(self.histories):
            executable.release_scratch()

    def _test_memory(self, call: Call, allocations: Iterable[Allocation]) -> bool:
        """Overwrites them, retires the bad ones, and says whether there were any."""
        tested = [(x.buffer, x.capacity) for x in allocations]
        found = [
            (x, bad) for x, size in tested if (bad := find_bad_word(self.device.driver, x, size))
        ]
        for buffer, bad in found:
            self.retire(self.reliability.bad_memory([buffer], bad, *self._context(call)))
        return bool(found)

    def _written_twice(self, calls: Sequence[Call]) -> Iterable[Allocation]:
        twins = filter(None, map(self.twins.of, {x.executable: x for x in calls}.values()))
        lists = [*map(_written, calls), *(x.scrubbed for x in calls), *(x.buffers for x in twins)]
        return dict.fromkeys(x for each in lists for x in each)

    def answer_alarm(self, batch: Sequence[Call], alarm: int) -> None:
        """The caller then runs the batch again, so the calls that nobody vouches for end before it."""
        suspects = [x for x in batch if x.ran_twice or x.scrubbed] or batch
        first = next(x for x in batch if x.executable is suspects[0].executable)
        # On a card that flips often, memory is tested only for a difference that comes again.
        if self.reliability.faults or not self._test_memory(first, self._written_twice(suspects)):
            what = (
                "gave different results in two runs"
                if alarm == DIFFERENCE
                else "lost a test pattern"
            )
            where = f"in or after call {first.number} of {first.executable.name}"
            self.note_difference(first, f"{what}, {where}")

    # Until two runs agree

    def agree(self, call: Call) -> Execution:
        ours: list[bytes] = []
        theirs: list[bytes] = []
        for turn in range(1, MOST_ROUNDS + 1):
            execution = self.finished(call, lambda x: self.twins.run(x, Execution.run))
            if execution.peak < DIFFERENCE or not (twin := self.twins.of(call)):
                return execution
            if not call.executable.program.calls_host:  # Such runs stop where they part.
                ours.append(_digest(call))
                theirs.append(_digest(twin.call_like(call)))
                if ours[-1] in theirs:
                    execution.peak = 0
                    return execution
            if turn == 1 and not self._test_memory(call, self._written_twice([call])):
                self.note_difference(call)
            elif turn == ROUNDS_BEFORE_INQUIRY:
                self._inquire(call)
            elif turn >= ROUNDS_BEFORE_MOVING and len(set(ours[1:])) == 1:
                self._move(call, twin, turn - ROUNDS_BEFORE_MOVING, len(set(theirs[1:])))
        text = (
            f"{self.device.info.name} gave no two equal results in {2 * MOST_ROUNDS} runs of call "
            f"{call.number} of {call.executable.name}. Use another device, and test this one with "
            "`gingham doctor`."
        )
        self.device.report.add(finding("wrong-result", _locations(call), "none", text))
        raise DeviceError(text)

    def _inquire(self, call: Call) -> None:
        history = self.histories[call.executable]
        if not history.inquired:
            history.inquired = True
            if not self._mend_race(call):
                self.finished(call, lambda x: self.audit_of(call).run(x, every_trip=True))

    def _move(self, call: Call, twin: Twin, turn: int, kinds: int) -> None:
        """Each side repeats its own answer, so one has memory that fails only with some values. The
        twin's buffers go first, and if that changes nothing, the call's own."""
        if turn < 2 and kinds == 1:
            doubted = _written(call) if turn else twin.buffers
            where = f"two runs keep differing in {amount(sum(x.capacity for x in doubted))} of it"
            buffers = [x.buffer for x in doubted]
            self.retire(self.reliability.bad_memory(buffers, where, *self._context(call)))

    def rerun(self, earlier: Execution) -> Execution:
        """After an audit, which waits for each launch, a free run must give the same results."""
        call = earlier.call
        if earlier.count_lost():
            self.lost_launch(call)
            self.finished(call)
        while True:
            expected, execution = _digest(call), self._run_afresh(call, Execution.run)
            if _digest(call) == expected:
                call.ran_twice = True
                return execution
            if not (self._test_memory(call, _written(call)) or self._mend_race(call)):
                self.note_difference(call)
                return self.agree(call)
            self.finished(call, self.audit_of(call).run)

    def _mend_race(self, call: Call) -> bool:
        if self.device.sync:
            return False
        expected, races = set(), 0
        for run in range(1, RACE_RUNS + 1):
            self._run_afresh(call, Execution.run_serially)
            expected.add(_digest(call))
            self._run_afresh(call, Execution.run)
            races += _digest(call) not in expected
            if len(expected) > 1 or run - races > RACE_RUNS - RACES_NEEDED:
                return False
        self.repairer.slow_down(SyncMode.SERIAL, _difference_in(call), *self._context(call))
        return True

    def _run_afresh(self, call: Call, run: Run) -> Execution:
        """So that a launch that runs too early finds nothing left from the last run."""

        def poisoned(execution: Execution) -> None:
            for allocation in _written(call):
                self.device.driver.fill(allocation.buffer, 0xFF, 0, allocation.capacity)
            run(execution)

        return self.finished(call, poisoned)

    def note_difference(self, call: Call, problem: str = "") -> None:
        self.reliability.note_fault(problem or _difference_in(call), *self._context(call))

    def _context(self, call: Call) -> tuple[list[Location], str]:
        return _locations(call), self.histories[call.executable].unrepeated(call.number)


def _difference_in(call: Call) -> str:
    return f"gave different results in two runs of call {call.number} of {call.executable.name}"


def _written(call: Call) -> list[Allocation]:
    return [*call.fresh, *call.executable.scratch]


def _digest(call: Call) -> bytes:
    """The results would not all fit on the host, and fresh pages for each would cost more than its copy."""
    results, sums = dict.fromkeys(call.program.results), list[bytes]()
    landing = np.empty(max((x.nbytes for x in results), default=0), U8)
    for array in results:
        call.executable.device.copier.read(call.table[array.slot], landing[: array.nbytes])
        sums += in_shares(lambda share: hashlib.sha256(landing[share].data).digest(), array.nbytes)
    return b"".join(sums)


def _locations(call: Call) -> list[Location]:
    program = call.executable.program
    return [program.fragment(launch).locations()[0] for launch in program.launches[:3]]
