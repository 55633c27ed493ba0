"""A finished tape. Each storage that its steps use has a number, its **slot**."""

import itertools
from collections.abc import Sequence
from typing import Any, NamedTuple

from gingham.frontends.pytorch.compiling.locations import Place
from gingham.frontends.pytorch.compiling.plans import Plan


class Trace(NamedTuple):
    """All that decides a program, but for its numbers."""

    plans: tuple[Plan, ...]
    slots: tuple[tuple[int, ...], ...]
    """For each step: those of its cells, and then those of its new tensors."""
    guarded: tuple[bool, ...]
    """For each step: whether the device must look for the values that torch refuses."""
    inputs: tuple[int, ...]
    outputs: tuple[int, ...]
    unwatched: frozenset[int] = frozenset()
    """Outputs that may overflow, since a loss scaler looks at them."""

    def __hash__(self) -> int:
        """The slots would take ten times as long, and seldom tell two apart."""
        return hash((self.plans, self.outputs))

    @property
    def matters(self) -> bool:
        return bool(self.outputs) or any(self.guarded)


class Work(NamedTuple):
    """One run of a trace, with the numbers of all its steps, and the place of each."""

    trace: Trace
    numbers: list[Any]
    places: tuple[Place, ...]

    def numbers_by_step(self) -> list[list[Any]]:
        return by_step(self.trace.plans, self.numbers)


def by_step(plans: Sequence[Plan], numbers: list[Any]) -> list[list[Any]]:
    ends = itertools.accumulate((len(x.operands) + len(x.scalars) for x in plans), initial=0)
    return [numbers[start:stop] for start, stop in itertools.pairwise(ends)]
