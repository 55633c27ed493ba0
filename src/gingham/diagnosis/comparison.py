"""Repeats each of a script's calls on JAX's CPU, from the same arguments, and compares the results.

Two runs that are left to themselves drift apart through rounding alone. These cannot. A front end
whose framework has CPU kernels of its own repeats its calls itself, and hands in the outcomes.
"""

import functools
import math
import weakref
from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

from gingham.base.dtypes import Array
from gingham.base.messages import say
from gingham.checks import agreement
from gingham.checks.agreement import Agreement, Divergence
from gingham.checks.baseline import Baseline, epsilon
from gingham.engine.comparison import Comparison
from gingham.engine.observer import Observed, Observer
from gingham.frontends import jax_private
from gingham.frontends.stablehlo import mlir
from gingham.graph.nodes import Graph, ancestors
from gingham.runtime.executable import Executable
from gingham.runtime.memory import Allocation


@dataclass(frozen=True)
class StepDivergence:
    program: str
    step: int
    layer: str
    source: str
    message: str


@dataclass
class _CpuProgram:
    """A program as JAX's CPU has compiled it."""

    run: Callable[..., Sequence[Array]]
    graph: Graph
    types: list[mlir.TensorType]
    kept: Sequence[int]

    def __call__(self, *arguments: Array) -> list[Array]:
        results = self.run(*arguments)
        return [results[n] for n in self.kept]


class _JaxComparison(Comparison):
    def __init__(self, cpu: _CpuProgram, *call: Any) -> None:
        super().__init__(*call)
        self._cpu = cpu

    @functools.cached_property
    def _baseline(self) -> Baseline:
        given = [
            self.engine.fetch(x, dtype, math.prod(shape)).reshape(shape)
            for x, (shape, dtype) in zip(self.arguments, self._cpu.types, strict=True)
        ]
        # The CPU skips some of the roundings to narrow types that a program asks for.
        coarsest = _coarsest_rounding(self._cpu.graph)
        return Baseline(self._cpu, given, [0, coarsest, coarsest])

    def judge(self, results: Sequence[Allocation]) -> Agreement:
        pairs = zip(results, self._baseline.results, strict=False)
        got = [self.engine.fetch(x, y.dtype, y.size).reshape(y.shape) for x, y in pairs]
        return agreement.of_values(got, self._baseline, self._explain)

    def _explain(self, number: int, ours: str, theirs: str) -> Divergence:
        behind = ancestors([self._cpu.graph.results[number]])[::-1]
        places = [x.location for x in behind if x.location]
        location = next((x for x in places if x.layer), places[0])
        text = f"after {location}, the device has {ours} where the CPU has {theirs}."
        return Divergence(location.layer, location.source, text)


class Comparer(Observer):
    wants_graphs = True

    def __init__(self, most_steps: int | None) -> None:
        self.most_steps = most_steps or math.inf
        self.divergence: StepDivergence | None = None
        self.calls: Counter[str] = Counter()
        self.skipped: set[str] = set()
        self.largest = 0.0
        """The largest difference that rounding does not explain, for a result's size."""
        self._on_cpu = weakref.WeakKeyDictionary[Executable, _CpuProgram | None]()
        self._busy = False

    def compiled(
        self, executable: Executable, graph: Graph, source: Any, kept: Sequence[int]
    ) -> None:
        if source is None:
            self._on_cpu[executable] = None
        elif self.divergence is None and jax_private.CALLBACK not in str(source):
            run = jax_private.compile_for_cpu(source)
            self._on_cpu[executable] = _CpuProgram(run, graph, mlir.argument_types(source), kept)

    def called(
        self,
        engine: Observed,
        executable: Executable,
        arguments: Sequence[Allocation],
        results: Sequence[Allocation],
    ) -> None:
        if self._busy or not self.wants_comparison(executable):
            return
        if executable not in self._on_cpu:
            self.skipped.add(executable.name)
        elif cpu := self._on_cpu[executable]:
            comparison, self._busy = _JaxComparison(cpu, engine, executable, arguments), True
            try:
                comparison.outcome(results)
            finally:
                self._busy = False
            if found := comparison.first:  # The script has those results, whatever an audit mends.
                self.compared(executable, found)
                if (
                    self.divergence
                    and found.divergence
                    and self.divergence.message == found.divergence.message
                ):
                    say(found.divergence.message)

    def wants_comparison(self, executable: Executable) -> bool:
        return not self.divergence and self.calls[executable.name] < self.most_steps

    def compared(self, executable: Executable, agreement: Agreement) -> None:
        name, (distance, divergence) = executable.name, agreement
        self.calls[name] += 1
        self.largest = max(self.largest, distance)
        if finding := next(
            (x for x in executable.device.report.findings if x.blame == "device"), None
        ):
            divergence = Divergence(finding.layer, finding.source, finding.message)
        if divergence:
            self.divergence = StepDivergence(name, self.calls[name], *divergence)


def _coarsest_rounding(graph: Graph) -> float:
    inner = (_coarsest_rounding(region) for node in graph.nodes for region in node.regions)
    return max([0.0, *(epsilon(node.dtype) for node in graph.nodes), *inner])
