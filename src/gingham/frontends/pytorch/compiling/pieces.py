"""Cuts a trace into pieces that run one after another, each as a program of its own."""

import itertools
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from gingham.frontends.pytorch.compiling.traces import Trace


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
