"""Whether the hardware is still taken to repeat itself, and what the user is told when it does not.

Nothing here is remembered. A card that flips a bit today may have been too hot, and a bad block has no
name that outlasts the process.
"""

from collections.abc import Sequence
from typing import Any

from gingham.base.errors import BadMemoryError, DeviceError
from gingham.base.messages import say_once
from gingham.devices.driver import Buffer, DeviceInfo
from gingham.graph.location import Location
from gingham.runtime.report import CALLS, CALLS_RUN_TWICE, Report, finding

RUN_TWICE, OTHER_MEMORY = "running every call twice", "other memory"
MOST_BAD_BLOCKS = 64
ADVICE = "The card may be failing: undo any overclocking, and try `gingham doctor --minutes 10`."


class Reliability:
    def __init__(self, info: DeviceInfo, report: Report, twice: bool) -> None:
        self.info, self.report = info, report
        self.twice = twice
        """Every call runs twice, and every copy is read back."""
        self.faults = self._bad_blocks = 0

    def note_fault(
        self,
        problem: str,
        locations: Sequence[Location],
        unchecked: str = "",
        kind: str = "wrong-result",
        repair: str = RUN_TWICE,
        **details: Any,
    ) -> None:
        """`problem` follows the device's name, and `unchecked` names the calls that came before."""
        text = f"{self.info.name} {problem}."
        if not self.twice:
            counts = self.report.counts
            text += f" From now on every call runs twice, until two runs agree.{unchecked}"
            if doubted := counts[CALLS] - counts[CALLS_RUN_TWICE]:
                text += (
                    f" Of all calls so far, {doubted:,} ran only once and cannot be vouched for."
                )
        self.twice, self.faults = True, self.faults + 1
        self.report.add(finding(kind, locations, repair, f"{text} {ADVICE}", **details))

    def note_gap(self) -> None:
        say_once(
            f"some calls cannot run twice on {self.info.name}, and are not vouched for. If memory is "
            "short, use a smaller batch."
        )

    def bad_memory(
        self,
        buffers: Sequence[Buffer],
        where: object,
        locations: Sequence[Location],
        unchecked: str = "",
    ) -> DeviceError:
        """Reports it, and returns what to raise."""
        self._bad_blocks += 1
        problem = f"has bad memory: {where}"
        if self._bad_blocks > MOST_BAD_BLOCKS:
            problem += ". That is one block too many to do without"
            self.note_fault(problem, locations, repair="none")
            return DeviceError(f"{self.info.name} {problem}. Use another device.")
        problem += ". That memory is not used again in this run"
        self.note_fault(problem, locations, unchecked, repair=OTHER_MEMORY)
        return BadMemoryError(f"{self.info.name} {problem}.", buffers)
