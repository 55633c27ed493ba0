"""Decides which check each call gets. `inspector` makes the checks.

Most faults are in a kernel, and show at once. So a program is doubted most while it is new:

    call 1               an audit, unless it has passed one in an earlier run
    calls 2, 3, 4, 8, 16 a short patrol, since the first call's zeros may have hidden a fault
    calls 17 and 18      a memory test and a twin, whose buffers and kernels then stall no later step

From then on it gets patrols as the budget allows, and twins and memory tests by the count of calls. A general
program's first audit also tries other sizes, and it gets a short one when a size has doubled or is first 1.

Deciding all this for each call would slow eager code by a fifth. So a program that is past its early checks
is **routine**: its calls need no decision, until a check falls due or anything unusual happens.
"""

import enum

from gingham.checks.history import History
from gingham.checks.patrol import Patrol
from gingham.checks.records import Records
from gingham.checks.scrubber import Scrubber
from gingham.checks.twins import Twins
from gingham.runtime.executable import Call, Executable

EARLY_PATROLS = frozenset({2, 3, 4, 8, 16})
FIRST_SCRUB, FIRST_TWIN = 17, 18


class Check(enum.Enum):
    AUDIT = enum.auto()
    NEW_KERNELS = enum.auto()
    """An audit of only those that have had none."""
    NEW_SIZES = enum.auto()
    """An audit of one launch of each kernel that reads them."""
    EARLY_PATROL = enum.auto()
    PATROL_IN_LINE = enum.auto()
    PATROL_FROM_COPIES = enum.auto()
    SCRUB = enum.auto()


BESIDE_OTHER_CALLS = None, Check.PATROL_FROM_COPIES, Check.SCRUB
"""The rest have the host act on the device's values, so all earlier calls must have been judged."""


class Policy:
    def __init__(self, records: Records, patrol: Patrol, scrubber: Scrubber, twins: Twins) -> None:
        self._records, self._reliability = records, records.reliability
        self._patrol, self._scrubber, self._twins = patrol, scrubber, twins
        self._routine: dict[int, History] = {}
        """By the identity of the executable, which this must not keep alive."""

    def check_for(self, call: Call, history: History) -> Check | None:
        executable, number, twice = call.executable, history.calls + 1, self._reliability.twice
        is_new = number == 1 and not history.passed_before
        if is_new or self._records.strict or history.is_on_probation(number):
            return Check.AUDIT
        if history.has_outgrown_audit(call.sizes):
            return Check.NEW_SIZES
        # A patrol's single run would hand a callback what no twin has confirmed.
        if twice and executable.program.calls_host:
            return Check.NEW_KERNELS if executable.unaudited else None
        if number in EARLY_PATROLS and number > history.passed_before:
            return Check.EARLY_PATROL
        is_due = self._patrol_is_due()
        if is_due and (history.patrol_in_line or executable.unaudited):
            return Check.PATROL_IN_LINE
        if executable.unaudited:
            return Check.NEW_KERNELS
        if self._scrubber.wants(number == FIRST_SCRUB) and not twice:
            return Check.SCRUB
        return Check.PATROL_FROM_COPIES if is_due and number != FIRST_TWIN else None

    def needs_twin(self, call: Call, check: Check | None) -> bool:
        if self._reliability.twice:  # A patrol from copies has brought one along.
            return not (check is Check.PATROL_FROM_COPIES and call.ran_twice)
        return not check and (self._twins.countdown <= 0 or call.number == FIRST_TWIN)

    def _patrol_is_due(self) -> bool:
        return not self._patrol.under_way and self._records.budget.seconds > 0

    # Routine

    def routine_history(self, executable: Executable) -> History | None:
        """Once for each call. None if that one needs a decision."""
        if self._twins.count_down() <= 0 or self._reliability.twice:
            return None
        return self._routine.get(id(executable))

    def note_plain_call(self, call: Call, history: History) -> None:
        if call.number >= FIRST_TWIN:
            self._routine[id(call.executable)] = history

    def note_clean_batch(self, calls: int) -> None:
        self._scrubber.note_batch(calls)
        if self._scrubber.is_due:
            self._routine.clear()
        elif self._routine and self._patrol_is_due():
            # The first is the one that followed the last patrol's, so each gets its turn.
            del self._routine[next(iter(self._routine))]

    def end_routine(self, executable: Executable | None = None) -> None:
        """For that program, or else for all."""
        if executable:
            self._routine.pop(id(executable), None)
        else:
            self._routine.clear()
