"""Traces that hold a loop of varying length, such as the backward pass through an episode's steps.

No one program serves all lengths. So such a trace is cut wherever an operation comes round again, and each lap
is then the same program. That gives up some fusion, so it begins only with the third length, and spares any
length that is common.
"""

import itertools
from collections import Counter

from cachetools import LRUCache

from gingham.frontends.pytorch.compiling.traces import Work

MOST_KINDS, FREE_LENGTHS = 256, 2
COMMON_CALLS, COMMON_SHARE = 4, 1 / 4


class Laps:
    def __init__(self) -> None:
        self._lengths: LRUCache[frozenset[object], Counter[int]] = LRUCache(MOST_KINDS)
        """For the traces that have the same operators."""

    def cut(self, work: Work) -> list[slice] | None:
        """For a trace of a new family: its steps for each piece, or None if it should stay whole."""
        plans = work.trace.plans
        lengths = self._lengths.setdefault(frozenset(x.operator for x in plans), Counter())
        lengths[len(plans)] += 1
        is_common = lengths[len(plans)] >= max(COMMON_CALLS, COMMON_SHARE * lengths.total())
        if is_common or len(plans) in list(lengths)[:FREE_LENGTHS]:
            return None
        starts, lap = [0], set[object]()
        # A list's last few tensors are joined apart from the rest, as their number varies by itself.
        forms = (x.operator if x.operator.name == "cat" else x.form for x in plans)
        for step, own in enumerate(zip(forms, work.places, strict=True)):
            if own in lap:
                starts.append(step)
                lap.clear()
            lap.add(own)
        return (
            [slice(*x) for x in itertools.pairwise([*starts, len(plans)])] if starts[1:] else None
        )
