"""Decides whether gingham or torch's CPU is wrong, where their results for a trace differ.

The CPU is not always right. It sums halves coarsely, and some of its kernels mistake unusual strides. So a
referee computes each operation in float64 on contiguous copies, and gingham is wrong only if the referee
sides with the CPU.
"""

import contextlib
from collections.abc import Sequence
from typing import Any

import numpy as np

from gingham.base.dtypes import F32, Array
from gingham.checks import agreement
from gingham.checks.agreement import Agreement, Divergence
from gingham.checks.baseline import Baseline, epsilon
from gingham.engine.comparison import RefusedError, mistranslation
from gingham.frontends.pytorch.comparing.replay import CpuReplay
from gingham.frontends.pytorch.compiling.locations import Place, location_at
from gingham.frontends.pytorch.compiling.traces import Trace
from gingham.frontends.pytorch.storage import DTYPES


def precision_of(trace: Trace) -> float:
    """Its coarsest rounding."""
    dtypes = {x.dtype for plan in set(trace.plans) for x in plan.layouts}
    return max([epsilon(F32), *(epsilon(DTYPES[x]) for x in dtypes)])


class Judge:
    """For one call of a trace. It runs the CPU at once."""

    def __init__(
        self,
        trace: Trace,
        numbers: Sequence[Any],
        given: Sequence[Array],
        places: Sequence[Place] | None,
    ) -> None:
        self._trace, self._given, self._places = trace, given, places
        self._precision, self.replay = precision_of(trace), CpuReplay(trace, numbers)
        self._cpu: Baseline | None = None
        with contextlib.suppress(RefusedError):
            self._cpu = agreement.baseline_for(self.replay, given, self._precision)

    def __call__(self, got: Sequence[Array]) -> Agreement | None:
        """None if the CPU cannot tell."""
        with contextlib.suppress(RefusedError):
            return self._with_referee(self._cpu, got) if self._cpu else None
        return None

    def _with_referee(self, cpu: Baseline, got: Sequence[Array]) -> Agreement | None:
        if (found := self._against(cpu, got)) is None or not found.divergence:
            return found
        exact = CpuReplay(self._trace, self.replay.numbers, exactly=True)
        referee = agreement.baseline_for(exact, self._given, self._precision)
        if (ours := self._against(referee, got)) is None or not ours.divergence:
            return ours
        theirs = self._against(referee, cpu.results)
        return found if theirs and not theirs.divergence else None

    def _against(self, baseline: Baseline, results: Sequence[Array]) -> Agreement | None:
        """Under a loss scaler, overflow depends on where each side rounds."""
        trace = self._trace
        if trace.unwatched and not all(np.isfinite(x).all() for x in (*results, *baseline.results)):
            return None
        # What starts from nothing, as Adam's moments do, counts as a variable too.
        inputs = dict(zip(trace.inputs, self._given, strict=True))
        olds = [
            inputs[x] if x in inputs else np.zeros(y.shape, y.dtype)
            for x, y in zip(trace.outputs, results, strict=True)
        ]
        # The CPU may overflow on its way to a result that exists.
        pairs = zip(results, baseline.results, strict=True)
        results = [
            x if (exists := np.isfinite(y)).all() else np.where(exists, x, y) for x, y in pairs
        ]
        return agreement.of_step(results, olds, baseline, self._precision, self._explain)

    def _explain(self, number: int, ours: str, theirs: str) -> Divergence:
        step = self.replay.last_write[self._trace.outputs[number]]
        text = mistranslation("torch", ours, theirs)
        if self._places is None:
            return Divergence("", "", f"on a sample, {text}")
        location = location_at(self._trace.plans[step].operator.name, self._places[step])
        return Divergence(location.layer, location.source, f"after {location}, {text}")
