"""Puts small, independent kernels into one launch. A launch costs more than any of them does.

An optimizer updates hundreds of small arrays, none of which needs another. Each becomes a part of one
kernel, which picks the part by its group's number. Small groups wait in a list of packs, each in the
first that comes after all that it reads, until a large group needs one of them.
"""

import math
from collections.abc import Iterator, Sequence

from gingham.base.target import Target
from gingham.graph.nodes import Attention, Contract, Control, Node
from gingham.graph.sizes import typical
from gingham.passes.bundling import bindings, room_for_buffers
from gingham.passes.fusion import MOST_WORK, Group
from gingham.passes.ownership import overwritten

LARGEST_MAP = 1 << 19
LARGEST_REDUCTION = 1 << 19
LARGEST_CONTRACTION = 1 << 26
MOST_BUFFERS = 64
MOST_CONTRACTIONS = 4
FEW_KERNELS = 64
"""Sums are packed only in programs this short. In a deep network, equal kernels are built once."""


def pack(groups: Sequence[Group], target: Target) -> Iterator[list[Group]]:
    """Holds small groups back until something needs them, each as early as its inputs allow."""
    sums_too = len(groups) <= FEW_KERNELS and not (target.gpu and target.emulated_barriers)
    waiting: list[list[Group]] = []
    written: dict[Node, int] = {}
    read: dict[Node, int] = {}
    for group in groups:
        targets = [x for node in group.positions for x in overwritten(node)]
        after = max(
            [-1, *(written.get(x, -1) for x in group.inputs), *(read.get(x, -1) for x in targets)]
        )
        if not _is_small(group, sums_too, target):
            if after >= 0 or isinstance(group.leader.op, Control):
                yield from waiting
                waiting, written, read = [], {}, {}
            yield [group]
            continue
        places = range(after + 1, len(waiting))
        place = next((n for n in places if _fits([*waiting[n], group], target)), len(waiting))
        if place == len(waiting):
            waiting.append([])
        waiting[place].append(group)
        written.update(dict.fromkeys(group.positions, place))
        read.update({x: max(read.get(x, -1), place) for x in group.inputs})
    yield from waiting


def _is_small(group: Group, sums_too: bool, target: Target) -> bool:
    size = typical(math.prod(axis.extent for axis in group.axes[1:]))
    if isinstance(group.leader.op, Attention):
        return False
    if group.is_map:
        return size <= (LARGEST_MAP if sums_too else LARGEST_MAP // 8)
    if isinstance(group.leader.op, Contract):
        is_for_units = group.leader.operands[0].dtype != group.leader.dtype
        # A product's local memory would leave too little room for the other parts' groups.
        starves = target.unit.is_tight
        return sums_too and size <= LARGEST_CONTRACTION and not (is_for_units or starves)
    return sums_too and bool(group.reductions) and size <= LARGEST_REDUCTION


def _fits(groups: Sequence[Group], target: Target) -> bool:
    buffers = (node for x in groups for node in (*x.inputs, *x.positions))
    return (
        bindings(buffers, target) <= min(room_for_buffers(target), MOST_BUFFERS)
        and sum(x.work for x in groups) <= MOST_WORK
        and sum(isinstance(x.leader.op, Contract) for x in groups) <= MOST_CONTRACTIONS
    )
