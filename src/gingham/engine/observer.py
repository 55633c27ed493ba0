"""Lets a tool look over the engine's shoulder while somebody's script runs."""

from __future__ import annotations

from collections.abc import Sequence
from typing import TYPE_CHECKING, Any, Protocol

if TYPE_CHECKING:
    from gingham.base.dtypes import Array, DType
    from gingham.checks.baseline import Divergence
    from gingham.checks.oracle import Failure
    from gingham.graph.fragment import Fragment
    from gingham.graph.nodes import Graph
    from gingham.runtime.compiled_kernel import CompiledKernel
    from gingham.runtime.executable import Executable
    from gingham.runtime.memory import Allocation
    from gingham.runtime.report import Report


class Observed(Protocol):
    """What an observer may do with an engine."""

    report: Report

    def fetch(self, allocation: Allocation, dtype: DType, size: int, /) -> Array: ...

    def stands_audit(
        self,
        executable: Executable,
        arguments: Sequence[Allocation],
        results: Sequence[Allocation],
        /,
    ) -> bool: ...


class Observer:
    """This one looks at nothing."""

    wants_graphs = False
    """Then no program comes from the cache, which has none."""

    def compiled(
        self, executable: Executable, graph: Graph, source: Any, kept: Sequence[int]
    ) -> None:
        """`kept` says which results of the StableHLO module `source` the executable returns.

        There is no source if the front end compares the calls with its framework's CPU itself.
        """

    def called(
        self,
        engine: Observed,
        executable: Executable,
        arguments: Sequence[Allocation],
        results: Sequence[Allocation],
    ) -> None:
        """The results are not judged yet."""

    def wants_verdict(self, executable: Executable) -> bool:
        """Whether the next call is to be compared with the CPU, whatever that costs."""
        return False

    def take_verdict(
        self,
        engine: Observed,
        executable: Executable,
        distance: float,
        divergence: Divergence | None,
    ) -> None:
        """`distance` is the largest among the results that agree, for their size."""

    def found_fault(self, fragment: Fragment, kernel: CompiledKernel, failure: Failure) -> None:
        """Before the kernel is repaired."""
