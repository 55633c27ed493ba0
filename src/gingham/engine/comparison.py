"""Holds one call to its framework's own CPU kernels.

The other checks hold each kernel to the graph. This holds the graph to the user's program, and so finds where
gingham's translation is wrong. A front end says how its CPU repeats the call, and `checks/agreement.py` whether
the results agree. If they do not, the call is run again under audit, since a kernel that is wrong only now and
then must not be taken for a wrong translation.
"""

import abc
from collections.abc import Sequence

from gingham.base.errors import GinghamError
from gingham.checks.agreement import Agreement
from gingham.checks.containment import contained
from gingham.engine.observer import Observed
from gingham.runtime.executable import Executable
from gingham.runtime.memory import Allocation

SECONDS = 4
"""For one run on the CPU."""
CPU_FLOPS, MOST_BYTES = 3e10, 1 << 30


class RefusedError(GinghamError):
    """The framework's CPU raises an error for these values."""


class Comparison(abc.ABC):
    def __init__(
        self, engine: Observed, executable: Executable, arguments: Sequence[Allocation]
    ) -> None:
        self.engine, self.executable, self.arguments = engine, executable, arguments
        self.program, self.report = executable.program_for(arguments), executable.device.report
        self.is_asked = engine.observer.wants_comparison(executable)
        self.results: Sequence[Allocation] = ()
        """Those of its latest run."""
        self.first: Agreement | None = None
        """Before any run under audit."""

    @abc.abstractmethod
    def judge(self, results: Sequence[Allocation]) -> Agreement | None:
        """None if the CPU cannot tell."""

    def is_affordable(self, overhead: float) -> bool:
        """`overhead` is in seconds. A loop counts once."""
        program = self.program
        work = sum(x.kernel.work for x in program.launches)
        size = program.bytes_needed + sum(x.nbytes for x in program.parameters)
        return work / CPU_FLOPS + overhead <= SECONDS and size <= MOST_BYTES

    def outcome(self, results: Sequence[Allocation]) -> Agreement | None:
        """None also if the comparison breaks."""

        def compare() -> Agreement | None:
            self.first = self.judge(results)
            if not (self.first and self.first.divergence):
                return self.first
            self.results = self.engine.call_under_audit(self.executable, self.arguments)
            return self.judge(self.results)

        self.results = results
        return contained(compare, self.report)

    def record(self, agreement: Agreement, count: str) -> None:
        self.report.counts[count] += 1
        if self.is_asked:
            self.engine.observer.compared(self.executable, agreement)


def mistranslation(framework: str, ours: str, theirs: str) -> str:
    return (
        f"gingham has {ours} where {framework} has {theirs}. The fault is in gingham's translation, "
        "and not in the device. Please report this"
    )
