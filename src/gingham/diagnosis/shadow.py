"""Repeats each of a script's calls on JAX's CPU, from the same arguments, and compares the results.

Two runs that are left to themselves drift apart through rounding alone. These cannot.
"""

from __future__ import annotations

import math
import weakref
from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from gingham.base import jax_private
from gingham.base.dtypes import BOOL, Array, float_info, is_float, is_integer
from gingham.base.messages import say
from gingham.engine.engine import Engine
from gingham.engine.watcher import Watcher
from gingham.graph.location import Location
from gingham.graph.nodes import Graph, ancestors
from gingham.graph.stablehlo import mlir
from gingham.runtime.executable import Executable
from gingham.runtime.memory import Allocation

TOLERANCE = 1e-3
ROUNDING_ALLOWANCE = 10
"""A result may be so many times further off than the last bits of its arguments move it on the CPU."""


@dataclass(frozen=True)
class Parting:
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


class Shadow(Watcher):
    def __init__(self, most_steps: int | None) -> None:
        self.most_steps = most_steps or math.inf
        self.parting: Parting | None = None
        self.compared: Counter[str] = Counter()
        self.skipped: set[str] = set()
        self.largest = 0.0
        """The largest difference that rounding does not explain, for a result's size."""
        self._twins: weakref.WeakKeyDictionary[Executable, _Twin] = weakref.WeakKeyDictionary()
        self._busy = False

    def compiled(
        self, executable: Executable, graph: Graph, source: Any, kept: Sequence[int]
    ) -> None:
        if self.parting is None and jax_private.CALLBACK not in str(source):
            run = jax_private.compile_for_cpu(source)
            self._twins[executable] = _Twin(run, graph, mlir.argument_types(source), kept)

    def called(
        self,
        engine: Engine,
        executable: Executable,
        arguments: Sequence[Allocation],
        results: Sequence[Allocation],
    ) -> None:
        name = executable.name
        if self.parting or self._busy or self.compared[name] >= self.most_steps:
            return
        if (twin := self._twins.get(executable)) is None:
            self.skipped.add(name)
            return
        self.compared[name] += 1
        self._busy = True
        try:
            difference = self._difference(engine, twin, arguments, results)
            if difference:  # An audit can tell the very kernel.
                engine.stands_audit(executable, arguments, results)
        finally:
            self._busy = False
        step = self.compared[name]
        if finding := next((x for x in engine.report.findings if x.blame == "device"), None):
            self.parting = Parting(name, step, finding.layer, finding.source, finding.message)
        elif difference:
            location, text = difference
            self.parting = Parting(name, step, location.layer, location.source, text)
            say(text)

    def _difference(
        self,
        engine: Engine,
        twin: _Twin,
        arguments: Sequence[Allocation],
        results: Sequence[Allocation],
    ) -> tuple[Location, str] | None:
        given = [
            engine.fetch(x, dtype, math.prod(shape)).reshape(shape)
            for x, (shape, dtype) in zip(arguments, twin.arguments, strict=True)
        ]
        wanted, nudged = twin.run(*given), None
        for number, node, allocation in zip(twin.kept, twin.graph.results, results, strict=False):
            want = wanted[number].ravel()
            got = engine.fetch(allocation, want.dtype, want.size)
            if (distance := _distance(got, want)) > _tolerance(want):
                nudged = nudged or [
                    twin.run(*(_nudge(x, seed) for x in given)) for seed in range(3)
                ]
                spread = max(_distance(other[number].ravel(), want) for other in nudged)
                if distance <= ROUNDING_ALLOWANCE * spread:
                    continue
                places = [x.location for x in ancestors([node])[::-1] if x.location]
                location = next((x for x in places if x.layer), places[0])
                worst = int(np.argmax(np.nan_to_num(_gaps(got, want), nan=np.inf)))
                text = f"after {location}, the device has {got[worst]} where the CPU has {want[worst]}."
                return location, text
            self.largest = max(self.largest, distance)
        return None


def _tolerance(values: Array) -> float:
    exact = values.dtype == BOOL or is_integer(values.dtype)
    return 0 if exact else max(TOLERANCE, 8 * float(float_info(values.dtype).eps))


def _gaps(a: Array, b: Array) -> Array:
    with np.errstate(all="ignore"):
        same = (a == b) | (np.isnan(a) & np.isnan(b))
        wide = np.complex128 if a.dtype.kind == "c" else np.float64
        return np.where(same, 0, np.maximum(np.abs(a.astype(wide) - b.astype(wide)), 1e-100))


def _distance(a: Array, b: Array) -> float:
    """For the size of `b`. A NaN or an infinity on one side alone is the furthest that there is."""
    gaps, sizes = _gaps(a, b), np.abs(b[np.isfinite(b)]).astype(np.float64)
    if not np.isfinite(gaps).all():
        return 1e30
    return float(np.linalg.norm(gaps)) / (float(np.linalg.norm(sizes)) or 1e-30)


def _nudge(values: Array, seed: int) -> Array:
    if not is_float(values.dtype):
        return values
    steps = np.random.default_rng(seed).integers(-2, 3, values.shape)
    return np.asarray(values * (1 + steps * float(float_info(values.dtype).eps)), values.dtype)
