"""Whether a call agrees with a framework's own CPU kernels. Only a clear difference counts.

The other checks hold each kernel to the graph. This holds the graph to the user's program, and so finds
where gingham's translation is wrong.
"""

import itertools
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from gingham.base.dtypes import F32, Array
from gingham.checks.baseline import TOLERANCE, Baseline, Divergence, distance_of, epsilon, norm
from gingham.runtime.executable import Executable

SECONDS = 4
"""For one run on the CPU."""
CPU_FLOPS, MOST_BYTES = 3e10, 1 << 30
PERTURBATIONS = (1, 1, 4, 16, 64, 64)
"""In last bits of float32. They grow, until a tie that the device broke otherwise shows as one."""
NEGLIGIBLE = 1e-6
"""What is left of a sum that cancels, where the CPU has exactly zero."""
AFTER_MAGNIFYING = 0.05
"""The tolerance once a weight has taken another step, since the same call may go on to use it."""


class Verdict(NamedTuple):
    distance: float = 0.0
    """The largest among the results that agree, for their size."""
    divergence: Divergence | None = None


def is_affordable(executable: Executable, overhead: float) -> bool:
    """`overhead` is in seconds. A loop counts once."""
    program = executable.program
    work = sum(x.kernel.work for x in program.launches)
    size = executable.bytes_needed + sum(x.nbytes for x in program.parameters)
    return work / CPU_FLOPS + overhead <= SECONDS and size <= MOST_BYTES


def baseline_for(
    run: Callable[..., Sequence[Array]], arguments: Sequence[Array], precision: float
) -> Baseline:
    """Where half precision is in use, its own last bit is already more than any perturbation."""
    return Baseline(run, arguments, [max(x * epsilon(F32), precision) for x in PERTURBATIONS])


def judge(
    got: Sequence[Array],
    olds: Sequence[Array | None],
    baseline: Baseline,
    precision: float,
    explain: Callable[[int, Array, Array], Divergence],
) -> Verdict | None:
    """None if the CPU cannot tell. `olds` has the value that each variable started from.

    `precision` is the coarsest rounding in the program. `explain` takes a result's number and both values.
    """
    share, largest = max(TOLERANCE, 8 * precision), 0.0
    pairs = list(map(_Pair, got, baseline.results, olds))
    if _excuse_magnified(pairs, share):
        share = max(share, AFTER_MAGNIFYING)
    for n, pair in enumerate(pairs):
        if not (distance := pair.distance):
            continue
        if distance <= pair.allowance(share):
            largest = max(largest, distance / max(norm(pair.want), distance))
        elif not baseline.explains(n, distance):
            if baseline.takes_nan:  # How far a NaN spreads differs even between CPUs.
                return None
            return Verdict(largest, explain(n, pair.got, pair.want))
    return Verdict(largest)


@dataclass
class _Pair:
    """A result on the device and on the CPU. A variable also has the value that it started from."""

    got: Array
    want: Array
    old: Array | None

    @property
    def distance(self) -> float:
        return distance_of(self.got, self.want)

    def allowance(self, share: float) -> float:
        """A variable is judged by its step, which may be far smaller than it."""
        if not (last_bit := epsilon(self.want.dtype)):
            return 0
        size = norm(self.want)
        step = size if self.old is None else min(size, distance_of(self.want, self.old))
        return share * step + 4 * last_bit * size + NEGLIGIBLE * math.sqrt(self.want.size)


def _excuse_magnified(pairs: Sequence[_Pair], share: float) -> bool:
    """Drops the differences that an optimizer has made out of rounding, and says if there were any.

    Where a gradient's terms cancel, what is left depends on their order, which no perturbation
    changes. Adam then scales it up to a full step. Its moments show such places: they have the
    weight's shape, and there they differ by much of their own size, yet by a negligible amount.
    """
    changed = [x for x in pairs if x.old is not None and 0 < x.distance < math.inf]
    agree = [x.distance <= x.allowance(share) for x in changed]
    excused = False
    for weight in (x for x, fine in zip(changed, agree, strict=True) if not fine):
        before = weight.distance
        for moment in itertools.compress(changed, agree):
            if moment.want.shape == weight.want.shape:
                is_noise = np.abs(moment.got - moment.want) > share * np.abs(moment.want)
                weight.got = np.where(is_noise, weight.want, weight.got)
        excused |= weight.distance < before
    return excused
