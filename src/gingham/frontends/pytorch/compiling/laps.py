"""Traces that hold a loop of varying length, such as the backward pass through an episode's steps.

No one program serves all lengths. So such a trace is cut wherever an operation comes round again, and each lap
is then the same program. That gives up some fusion, so it begins only with the third length, and spares any
length that is common.
"""

import itertools
from collections import Counter
from collections.abc import Iterable, Iterator

from cachetools import LRUCache

from gingham.frontends.pytorch.compiling.traces import Work
from gingham.frontends.pytorch.forms import Form

MOST_KINDS, FREE_LENGTHS = 256, 2
COMMON_CALLS, COMMON_SHARE = 4, 1 / 4
SHORT_LAP, BUNDLE = 8, 8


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
        laps, seen = [list[Form]()], set[object]()
        for plan, place in zip(plans, work.places, strict=True):
            # A list's last few tensors are joined apart from the rest, as their number varies by itself.
            own = plan.operator if plan.operator.name == "cat" else plan.form, place
            if own in seen:
                laps.append([])
                seen.clear()
            seen.add(own)
            laps[-1].append(plan.form)
        ends = itertools.accumulate(_piece_lengths(laps), initial=0)
        pieces = [slice(*x) for x in itertools.pairwise(ends)]
        return pieces if len(pieces) > 1 else None


def _piece_lengths(laps: Iterable[list[Form]]) -> Iterator[int]:
    """A call costs the host as much as a dozen operations, so short laps go several at a time."""
    for lap, alike in itertools.groupby(laps):
        count = sum(1 for _ in alike)
        bundles = count // BUNDLE if len(lap) <= SHORT_LAP else 0
        yield from [len(lap) * BUNDLE] * bundles + [len(lap)] * (count - bundles * BUNDLE)
