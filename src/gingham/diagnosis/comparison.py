"""Repeats each of a script's calls on JAX's CPU, from the same arguments, and compares the results.

Two runs that are left to themselves drift apart through rounding alone. These cannot. A front end
whose framework has CPU kernels of its own repeats its calls itself, and hands in the verdicts.
"""

from __future__ import annotations

import math
import weakref
from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

from gingham.base.dtypes import Array
from gingham.base.messages import say
from gingham.checks.baseline import (
    Baseline,
    Divergence,
    distance_of,
    epsilon,
    norm,
    tolerance,
    worst_pair,
)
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
class _Twin:
    run: Callable[..., Sequence[Array]]
    graph: Graph
    arguments: list[mlir.TensorType]
    kept: Sequence[int]


class CpuComparison(Observer):
    wants_graphs = True

    def __init__(self, most_steps: int | None) -> None:
        self.most_steps = most_steps or math.inf
        self.divergence: StepDivergence | None = None
        self.compared: Counter[str] = Counter()
        self.skipped: set[str] = set()
        self.largest = 0.0
        """The largest difference that rounding does not explain, for a result's size."""
        self._twins: weakref.WeakKeyDictionary[Executable, _Twin | None] = (
            weakref.WeakKeyDictionary()
        )
        self._busy = False

    def compiled(
        self, executable: Executable, graph: Graph, source: Any, kept: Sequence[int]
    ) -> None:
        if source is None:
            self._twins[executable] = None
        elif self.divergence is None and jax_private.CALLBACK not in str(source):
            run = jax_private.compile_for_cpu(source)
            self._twins[executable] = _Twin(run, graph, mlir.argument_types(source), kept)

    def called(
        self,
        engine: Observed,
        executable: Executable,
        arguments: Sequence[Allocation],
        results: Sequence[Allocation],
    ) -> None:
        if self._busy or not self.wants_verdict(executable):
            return
        if executable not in self._twins:
            self.skipped.add(executable.name)
        elif twin := self._twins[executable]:
            self._busy = True
            try:
                distance, divergence = self._difference(engine, twin, arguments, results)
                if divergence:  # An audit can tell the very kernel.
                    engine.stands_audit(executable, arguments, results)
            finally:
                self._busy = False
            self.take_verdict(engine, executable, distance, divergence)
            if divergence and self.divergence and self.divergence.message == divergence.message:
                say(divergence.message)

    def wants_verdict(self, executable: Executable) -> bool:
        return not self.divergence and self.compared[executable.name] < self.most_steps

    def take_verdict(
        self,
        engine: Observed,
        executable: Executable,
        distance: float,
        divergence: Divergence | None,
    ) -> None:
        name = executable.name
        self.compared[name] += 1
        self.largest = max(self.largest, distance)
        if finding := next((x for x in engine.report.findings if x.blame == "device"), None):
            divergence = Divergence(finding.layer, finding.source, finding.message)
        if divergence:
            self.divergence = StepDivergence(name, self.compared[name], *divergence)

    def _difference(
        self,
        engine: Observed,
        twin: _Twin,
        arguments: Sequence[Allocation],
        results: Sequence[Allocation],
    ) -> tuple[float, Divergence | None]:
        given = [
            engine.fetch(x, dtype, math.prod(shape)).reshape(shape)
            for x, (shape, dtype) in zip(arguments, twin.arguments, strict=True)
        ]
        # The CPU skips some of the roundings to narrow types that a program asks for.
        coarsest = _coarsest_rounding(twin.graph)
        baseline, largest = Baseline(twin.run, given, [0, coarsest, coarsest]), 0.0
        for number, node, allocation in zip(twin.kept, twin.graph.results, results, strict=False):
            want = baseline.results[number]
            got = engine.fetch(allocation, want.dtype, want.size).reshape(want.shape)
            distance, size = distance_of(got, want), norm(want) or 1e-30
            if distance <= tolerance(want.dtype) * size:
                largest = max(largest, distance / size)
            elif not baseline.explains(number, distance):
                places = [x.location for x in ancestors([node])[::-1] if x.location]
                location = next((x for x in places if x.layer), places[0])
                ours, theirs = worst_pair(got, want)
                text = f"after {location}, the device has {ours} where the CPU has {theirs}."
                return largest, Divergence(location.layer, location.source, text)
        return largest, None


def _coarsest_rounding(graph: Graph) -> float:
    inner = (_coarsest_rounding(region) for node in graph.nodes for region in node.regions)
    return max([0.0, *(epsilon(node.dtype) for node in graph.nodes), *inner])
