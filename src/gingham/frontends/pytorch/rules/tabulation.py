"""Arrays that the host makes from a call's sizes, for a rule that has no formula for them."""

from __future__ import annotations

import dataclasses
import functools
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from gingham.base.dtypes import Array
from gingham.base.target import power_of_two_above
from gingham.frontends.pytorch.forms import mapped, parted
from gingham.frontends.pytorch.host import on_one_thread, unseen
from gingham.graph.sizes import example, is_symbolic, value_of

Tabulate = Callable[[Any], list[Array]]


@dataclasses.dataclass(frozen=True)
class Tabulation:
    function: Tabulate
    given: Any
    """Its argument, which holds symbolic sizes."""
    width: int
    """The most rows that the program has room for."""

    @classmethod
    def of(
        cls, function: Tabulate, given: Any, may_widen: bool
    ) -> tuple[Tabulation | None, list[Array]]:
        """None if no size is symbolic. The arrays are for the call at hand."""
        arrays = _made(function, mapped(given, example))
        if not any(map(is_symbolic, parted(given)[1])):
            return None, arrays
        return cls(function, given, power_of_two_above(max(len(arrays[0]), 1 + may_widen))), arrays

    def at(self, sizes: Sequence[int]) -> list[Array]:
        """With rows of zeros up to its width. None of them if they are too wide."""
        arrays = _made(self.function, mapped(self.given, lambda n: value_of(n, sizes)))
        if (spare := self.width - len(arrays[0])) < 0:
            return []
        return [np.concatenate([x, np.zeros((spare, x.shape[1]), x.dtype)]) for x in arrays]


@functools.lru_cache(1024)
def _made(function: Tabulate, given: Any) -> list[Array]:
    with unseen(), on_one_thread():
        return function(given)
