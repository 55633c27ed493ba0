"""Whether a call's results agree with those of a framework's own CPU. Only a clear difference counts.

A result agrees if it is within an allowance of the CPU's, or else if the `baseline` shows that rounding can
move it so far. Where the front end knows which results are variables, it is their step that gets the
allowance.
"""

import functools
import itertools
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from gingham.base.dtypes import F32, Array
from gingham.checks.baseline import TOLERANCE, Baseline, distance_of, epsilon, norm, worst_pair

PERTURBATIONS = (1, 1, 4, 16, 64, 64)
"""In last bits of float32. They grow, until a tie that the device broke otherwise shows as one."""
NEGLIGIBLE = 1e-6
"""What is left of a sum that cancels, where the CPU has exactly zero."""
AFTER_MAGNIFYING = 0.05
"""The tolerance once a weight has taken another step, since the same call may go on to use it."""


class Divergence(NamedTuple):
    layer: str
    source: str
    message: str


Explain = Callable[[int, str, str], Divergence]
"""Takes a result's number, and the device's and the CPU's value where they differ most."""


class Agreement(NamedTuple):
    distance: float = 0.0
    """The largest among the results that agree, for their size."""
    divergence: Divergence | None = None


def baseline_for(
    run: Callable[..., Sequence[Array]], arguments: Sequence[Array], precision: float
) -> Baseline:
    """Where half precision is in use, its own last bit is already more than any perturbation."""
    return Baseline(run, arguments, [max(x * epsilon(F32), precision) for x in PERTURBATIONS])


def of_values(got: Sequence[Array], baseline: Baseline, explain: Explain) -> Agreement:
    """Each may be off by a share of its size, which its own type decides."""
    outputs = [_Judged(x, y, None) for x, y in zip(got, baseline.results, strict=True)]
    return _compare(outputs, lambda x: _share(epsilon(x.want.dtype)) * x.size, baseline, explain)


def of_step(
    got: Sequence[Array],
    olds: Sequence[Array | None],
    baseline: Baseline,
    precision: float,
    explain: Explain,
) -> Agreement | None:
    """None if the CPU cannot tell. `olds` has the value that each variable started from.

    `precision` is the coarsest rounding in the program.
    """
    share, outputs = _share(precision), list(map(_Judged, got, baseline.results, olds))
    if _excuse_magnified(outputs, share):
        share = max(share, AFTER_MAGNIFYING)
    found = _compare(outputs, lambda x: x.allowance(share), baseline, explain)
    # How far a NaN spreads differs even between CPUs.
    return None if found.divergence and baseline.takes_nan else found


def _share(precision: float) -> float:
    return precision and max(TOLERANCE, 8 * precision)


def _compare(
    outputs: Sequence["_Judged"],
    allowance: Callable[["_Judged"], float],
    baseline: Baseline,
    explain: Explain,
) -> Agreement:
    largest = 0.0
    for n, x in enumerate(outputs):
        if not (distance := x.distance):
            continue
        if distance <= allowance(x):
            largest = max(largest, distance / max(x.size, distance))
        elif not baseline.explains(n, distance):
            return Agreement(largest, explain(n, *worst_pair(x.got, x.want)))
    return Agreement(largest)


@dataclass
class _Judged:
    """A result on the device and on the CPU. A variable also has the value that it started from."""

    got: Array
    want: Array
    old: Array | None

    def __post_init__(self) -> None:
        self.distance = distance_of(self.got, self.want)

    def excuse(self, places: Array) -> None:
        self.got = np.where(places, self.want, self.got)
        self.distance = distance_of(self.got, self.want)

    @functools.cached_property
    def size(self) -> float:
        return norm(self.want)

    @functools.cached_property
    def step(self) -> float:
        return self.size if self.old is None else min(self.size, distance_of(self.want, self.old))

    def allowance(self, share: float) -> float:
        """A variable is judged by its step, which may be far smaller than it."""
        if not (last_bit := epsilon(self.want.dtype)):
            return 0
        return share * self.step + 4 * last_bit * self.size + NEGLIGIBLE * math.sqrt(self.want.size)


def _excuse_magnified(outputs: Sequence[_Judged], share: float) -> bool:
    """Drops the differences that an optimizer has made out of rounding, and says if there were any.

    Where a gradient's terms cancel, what is left depends on their order, which no perturbation
    changes. Adam then scales it up to a full step. Its moments show such places: they have the
    weight's shape, and there they differ by much of their own size, yet by a negligible amount.
    """
    changed = [x for x in outputs if x.old is not None and 0 < x.distance < math.inf]
    agree = [x.distance <= x.allowance(share) for x in changed]
    excused = False
    for weight in (x for x, fine in zip(changed, agree, strict=True) if not fine):
        before = weight.distance
        for moment in itertools.compress(changed, agree):
            if moment.want.shape == weight.want.shape:
                is_noise = np.abs(moment.got - moment.want) > share * np.abs(moment.want)
                weight.excuse(is_noise)
        excused |= weight.distance < before
    return excused
