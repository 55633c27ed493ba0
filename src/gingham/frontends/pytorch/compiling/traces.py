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

    @property
    def matters(self) -> bool:
        return bool(self.outputs) or any(self.guarded)


class Work(NamedTuple):
    """One run of a trace, with the numbers and the place of each step."""

    trace: Trace
    numbers: Sequence[list[Any]]
    places: tuple[Place, ...]

    def all_numbers(self) -> list[Any]:
        return list(itertools.chain.from_iterable(self.numbers))
