"""What the checks know about one program's calls so far."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, field

PROBATION = 8
LATE = ", and any wrong results there cannot be undone"


@dataclass
class History:
    calls: int = 0
    last_good: int = 0
    """The latest call that was audited throughout, with none unchecked before it."""
    last_repeated: int = 0
    """Likewise for running twice, which vouches for the hardware but not for the kernels."""
    passed_before: int = 0
    """Up to this call, the audit and the early patrols were passed in an earlier run."""
    slips: Counter[int] = field(default_factory=Counter)
    """How often each launch was wrong once and then right."""
    audited_until: int = 0
    """After a slip some calls are audited, in case the kernel has a race of its own."""
    inquired: bool = False
    """Its runs have kept differing, and the driver has been examined for that."""
    cursor: int = 0
    """The patrol's next launch. Launches are counted as they happen, so it reaches every trip of a loop."""
    patrol_in_line: bool = False
    """There was no room to check that launch from copies, so the next patrol stops the program for it."""
    explained_peak: int = 0
    """Its results have held an infinity or a NaN that was the model's own."""
    audited_sizes: Sequence[int] = ()
    """For a general program: each symbol's largest value in an audit."""
    has_audited_one: bool = False
    """At a size of 1, which only a real call can show that it serves."""

    def has_outgrown_audit(self, sizes: Sequence[int]) -> bool:
        if 1 in sizes and not self.has_audited_one:
            return True
        return any(n > 2 * most for n, most in zip(sizes, self.audited_sizes, strict=False))

    def put_on_probation(self, call: int) -> None:
        self.audited_until = max(self.calls, call) + PROBATION

    def is_on_probation(self, call: int) -> bool:
        return call <= self.audited_until

    def unchecked(self, call: int, consequence: str = LATE) -> str:
        """A sentence on the calls before that one, if any went unaudited."""
        return _since(self.last_good, call, consequence)

    def unrepeated(self, call: int) -> str:
        return _since(self.last_repeated, call, LATE)


def _since(good: int, call: int, consequence: str) -> str:
    first, last = good + 1, call - 1
    if last < first:
        return ""
    span = f"Calls {first} to {last} were" if last > first else f"Call {last} was"
    known = f"; call {good} is the last known to be good" * bool(good)
    return f" {span} not fully checked{consequence}{known}."
