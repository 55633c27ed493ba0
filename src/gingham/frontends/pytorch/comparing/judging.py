"""Decides whether gingham or torch's CPU is wrong, where their results for a trace differ.

The CPU is not always right. It sums halves coarsely, and some of its kernels mistake unusual strides. So a
referee computes each operation in float64 on contiguous copies, and gingham is wrong only if the referee
sides with the CPU.
"""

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


def judge(
    trace: Trace,
    numbers: Sequence[Any],
    given: Sequence[Array],
    got: Sequence[Array],
    places: Sequence[Place] | None,
) -> Agreement | None:
    """None if the CPU cannot tell. Under a loss scaler, overflow depends on where each side rounds."""
    precision, replay = precision_of(trace), CpuReplay(trace, numbers)
    # What starts from nothing, as Adam's moments do, counts as a variable too.
    inputs = dict(zip(trace.inputs, given, strict=True))
    olds = [
        inputs[x] if x in inputs else np.zeros(y.shape, y.dtype)
        for x, y in zip(trace.outputs, got, strict=True)
    ]

    def against(baseline: Baseline, results: Sequence[Array]) -> Agreement | None:
        if trace.unwatched and not all(np.isfinite(x).all() for x in (*results, *baseline.results)):
            return None
        # The CPU may overflow on its way to a result that exists.
        pairs = zip(results, baseline.results, strict=True)
        results = [
            x if (exists := np.isfinite(y)).all() else np.where(exists, x, y) for x, y in pairs
        ]
        return agreement.of_step(results, olds, baseline, precision, explain)

    def explain(number: int, ours: str, theirs: str) -> Divergence:
        step, text = replay.last_write[trace.outputs[number]], mistranslation("torch", ours, theirs)
        if places is None:
            return Divergence("", "", f"on a sample, {text}")
        location = location_at(trace.plans[step].operator.name, places[step])
        return Divergence(location.layer, location.source, f"after {location}, {text}")

    try:
        cpu = agreement.baseline_for(replay, given, precision)
        if (found := against(cpu, got)) is None or not found.divergence:
            return found
        referee = agreement.baseline_for(CpuReplay(trace, numbers, exactly=True), given, precision)
        if (ours := against(referee, got)) is None or not ours.divergence:
            return ours
        theirs = against(referee, cpu.results)
    except RefusedError:
        return None
    return found if theirs and not theirs.divergence else None
