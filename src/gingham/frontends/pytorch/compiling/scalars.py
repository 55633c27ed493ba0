"""Decides which of a trace's numbers are compiled in, and which are arguments.

A float is an argument from the start, since schedules change them. An integer, such as an offset, is
compiled in until it changes. Equal numbers share an argument for as long as they stay equal: Adam gives
the same step size to hundreds of arrays, whose kernels are then alike.
"""

import marshal
import math
from collections.abc import Container, Hashable, Sequence
from typing import Any

LARGEST_COMPILED_IN = 1 << 31
"""A larger integer is a random key."""


def _bits(numbers: Any) -> bytes:
    """Tells -0.0 from 0.0, and takes a NaN for itself."""
    return marshal.dumps(numbers, 2)


def _is_steady(x: Any) -> bool:
    return not math.isfinite(x) if isinstance(x, float) else abs(x) < LARGEST_COMPILED_IN


class ScalarPattern:
    def __init__(
        self,
        numbers: Sequence[Any],
        roles: Sequence[Hashable],
        old: "ScalarPattern | None" = None,
        settings: Container[Hashable] = (),
        restless: Container[Hashable] = (),
    ) -> None:
        """It fits these numbers, and all that the `old` one did. Only those of one role share.

        Floats in the roles of `settings` are as steady as integers. No number in a `restless` role is.
        """
        leaders: dict[Hashable, int] = {}
        self.first = list(numbers)
        self.sources: list[int] = []
        """For each number, the first that shares its argument. A constant has its own place from the end."""
        for place, x in enumerate(numbers):
            before = old and old.key(place)
            is_steady = _is_steady(x) or (roles[place] in settings and isinstance(x, float))
            is_steady = (old.is_constant(place) and before == _bits(x)) if old else is_steady
            if is_steady and roles[place] not in restless:
                self.sources.append(place - len(numbers))
            else:
                self.sources.append(leaders.setdefault((before, roles[place], _bits(x)), place))

    def is_constant(self, place: int) -> bool:
        return self.sources[place] < 0

    def key(self, place: int) -> Hashable:
        """All that a program knows of this number."""
        return _bits(self.first[place]) if self.is_constant(place) else self.sources[place]

    def fits(self, numbers: list[Any]) -> bool:
        return _bits(list(map((numbers + self.first).__getitem__, self.sources))) == _bits(numbers)
