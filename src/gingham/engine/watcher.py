"""Lets a tool look over the engine's shoulder while somebody's script runs."""

from __future__ import annotations

from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from gingham.checks.baseline import Divergence
    from gingham.checks.trial import Failure
    from gingham.engine.engine import Engine
    from gingham.graph.fragment import Fragment
    from gingham.graph.nodes import Graph
    from gingham.runtime.building import Kernel
    from gingham.runtime.executable import Executable
    from gingham.runtime.memory import Allocation


class Watcher:
    """This one looks at nothing."""

    def compiled(
        self, executable: Executable, graph: Graph, source: Any, kept: Sequence[int]
    ) -> None:
        """`kept` says which results of the StableHLO module `source` the executable returns.

        There is no source if the front end compares the calls with its framework's CPU itself.
        """

    def called(
        self,
        engine: Engine,
        executable: Executable,
        arguments: Sequence[Allocation],
        results: Sequence[Allocation],
    ) -> None:
        """The results are not judged yet."""

    def wants_verdict(self, executable: Executable) -> bool:
        """Whether the next call is to be compared with the CPU, whatever that costs."""
        return False

    def take_verdict(
        self, engine: Engine, executable: Executable, distance: float, divergence: Divergence | None
    ) -> None:
        """`distance` is the largest among the results that agree, for their size."""

    def found_fault(self, fragment: Fragment, kernel: Kernel, failure: Failure) -> None:
        """Before the kernel is repaired."""
