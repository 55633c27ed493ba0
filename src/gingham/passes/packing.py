"""Puts small, independent kernels into one launch. A launch costs more than any of them does."""

import math
from collections.abc import Iterator, Sequence

from gingham.graph.nodes import Contract, Control, Node
from gingham.passes.fusion import MOST_WORK, Group
from gingham.passes.ownership import overwritten

LARGEST_MAP = 1 << 19
LARGEST_REDUCTION = 1 << 19
LARGEST_CONTRACTION = 1 << 26
MOST_BUFFERS = 64
MOST_CONTRACTIONS = 4
FEW_KERNELS = 64
"""Sums are packed only in programs this short. In a deep network, equal kernels are built once."""


def pack(groups: Sequence[Group], most_buffers: int, sums_too: bool) -> Iterator[list[Group]]:
    """Holds small groups back until something needs them, each as early as its inputs allow."""
    waiting: list[list[Group]] = []
    written: dict[Node, int] = {}
    read: dict[Node, int] = {}
    for group in groups:
        targets = [x for node in group.positions for x in overwritten(node)]
        after = max(
            [-1, *(written.get(x, -1) for x in group.inputs), *(read.get(x, -1) for x in targets)]
        )
        if not _is_small(group, sums_too and len(groups) <= FEW_KERNELS):
            if after >= 0 or isinstance(group.leader.op, Control):
                yield from waiting
                waiting, written, read = [], {}, {}
            yield [group]
            continue
        places = range(after + 1, len(waiting))
        place = next((n for n in places if _fits([*waiting[n], group], most_buffers)), len(waiting))
        if place == len(waiting):
            waiting.append([])
        waiting[place].append(group)
        written.update(dict.fromkeys(group.positions, place))
        read.update({x: max(read.get(x, -1), place) for x in group.inputs})
    yield from waiting


def _is_small(group: Group, sums_too: bool) -> bool:
    size = math.prod(axis.extent for axis in group.axes[1:])
    if group.is_map:
        return size <= (LARGEST_MAP if sums_too else LARGEST_MAP // 8)
    if isinstance(group.leader.op, Contract):
        return sums_too and size <= LARGEST_CONTRACTION
    return sums_too and bool(group.reductions) and size <= LARGEST_REDUCTION


def _fits(groups: Sequence[Group], most_buffers: int) -> bool:
    return (
        sum(len(x.inputs) + len(x.positions) for x in groups) <= min(most_buffers, MOST_BUFFERS)
        and sum(x.work for x in groups) <= MOST_WORK
        and sum(isinstance(x.leader.op, Contract) for x in groups) <= MOST_CONTRACTIONS
    )
