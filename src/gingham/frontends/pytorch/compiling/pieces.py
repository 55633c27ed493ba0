"""Runs traces whose shapes keep changing without compiling each one whole.

Generating text makes a new trace for every token, though only the few operations on the key-value cache
differ. Traces with the same operators count as one family. Once a family has had a few shapes, a new trace
is cut up: runs of operations that all its traces have shared stay fused, and every other operation runs
alone. Those small programs serve all layers, and mostly use kernels that suit any size. A shape that comes
back often is compiled whole after all.
"""

import itertools
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from cachetools import LRUCache

from gingham.frontends.pytorch.compiling.plans import Plan
from gingham.frontends.pytorch.compiling.traces import Trace

MOST_FAMILIES = 256
FREE_SHAPES = 3
"""A batch, the last batch of an epoch, and one to spare."""
OFTEN, MOST_COUNTED = 24, 4096


@dataclass
class _TraceFamily:
    shared: set[Plan]
    whole: set[int] = field(default_factory=set)


class ShapeHistory:
    def __init__(self) -> None:
        self._families: LRUCache[frozenset[object], _TraceFamily] = LRUCache(MOST_FAMILIES)
        self._counts: LRUCache[int, int] = LRUCache(MOST_COUNTED)

    def cut(self, trace: Trace) -> list[slice] | None:
        """For a trace without a program: its steps for each piece, or None if it should stay whole."""
        operators, shapes = frozenset(x.operator for x in trace.plans), hash(trace.plans)
        family = self._families.setdefault(operators, _TraceFamily(set(trace.plans)))
        family.shared.intersection_update(trace.plans)
        self._counts[shapes] = self._counts.get(shapes, 0) + 1
        if len(family.whole) < FREE_SHAPES:
            family.whole.add(shapes)
        if shapes in family.whole or self._counts[shapes] >= OFTEN:
            return None
        return runs_of([x in family.shared for x in trace.plans])


def one_by_one(trace: Trace) -> list[slice]:
    return runs_of([False] * len(trace.plans))


def runs_of(joins: Sequence[bool]) -> list[slice]:
    """A step that does not join its neighbours is alone."""
    starts = [n for n in range(len(joins)) if not (n and joins[n] and joins[n - 1])]
    return [slice(*x) for x in itertools.pairwise([*starts, len(joins)])]


class TracePiece(NamedTuple):
    trace: Trace
    """With slots of its own, so that equal pieces are one program."""
    steps: slice
    slots: list[int]
    """For each of its slots, the whole trace's."""
    intermediates: list[int]
    """Its outputs that only later pieces see."""
    last_used: list[int]


def pieces_of(trace: Trace, runs: Sequence[slice]) -> Iterator[TracePiece]:
    last = {slot: step for step, slots in enumerate(trace.slots) for slot in slots}
    last |= dict.fromkeys(trace.outputs, len(trace.slots))
    valued = set(trace.inputs)
    for steps in runs:
        plans, used = trace.plans[steps], trace.slots[steps]
        own = {slot: n for n, slot in enumerate(dict.fromkeys(itertools.chain(*used)))}
        written = {x for plan, slots in zip(plans, used, strict=True) for x in plan.written(slots)}
        outputs = [x for x in own if x in written and last[x] >= steps.stop]
        piece = Trace(
            plans,
            tuple(tuple(own[x] for x in slots) for slots in used),
            trace.guarded[steps],
            tuple(n for x, n in own.items() if x in valued),
            tuple(own[x] for x in outputs),
            frozenset(own[x] for x in outputs if x in trace.unwatched),
        )
        valued.update(outputs)
        intermediates = [own[x] for x in outputs if last[x] < len(trace.slots)]
        yield TracePiece(
            piece, steps, list(own), intermediates, [x for x in own if last[x] < steps.stop]
        )
