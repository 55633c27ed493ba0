"""Lets a tool look over the engine's shoulder while somebody's script runs."""

from __future__ import annotations

from collections.abc import Sequence
from typing import TYPE_CHECKING, Any, Protocol

if TYPE_CHECKING:
    from gingham.base.dtypes import Array, DType
    from gingham.checks.agreement import Agreement
    from gingham.checks.oracle import Failure
    from gingham.graph.fragment import Fragment
    from gingham.graph.nodes import Graph
    from gingham.runtime.compiled_kernel import CompiledKernel
    from gingham.runtime.executable import Executable
    from gingham.runtime.memory import Allocation


class Observed(Protocol):
    """What an observer may do with an engine."""

    observer: Observer

    def fetch(self, allocation: Allocation, dtype: DType, size: int, /) -> Array: ...

    def call_under_audit(
        self, executable: Executable, arguments: Sequence[Allocation], /
    ) -> list[Allocation]: ...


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

    def wants_comparison(self, executable: Executable) -> bool:
        """Whether the next call is to be compared with the CPU, whatever that costs."""
        return False

    def compared(self, executable: Executable, agreement: Agreement) -> None:
        """The outcome of a comparison that it wanted."""

    def found_fault(self, fragment: Fragment, kernel: CompiledKernel, failure: Failure) -> None:
        """Before the kernel is repaired."""
