"""Takes small decisions away from the host, for which each costs a wait as long as several launches.

A branch whose sides are all cheap becomes a `select` among their results. So does one that is slight beside
the rest of its graph, such as the update that a loss scaler may skip, since the host could not prepare the
next call while it waited. A cheap loop that tests its data gets that test in its body too:

    while test(x): x = body(x)    becomes    while test(x): x = select(test(x), body(x), x)

A trip too many then changes nothing, so the executor can queue several trips between two looks at the
test. Both are safe because no operation on the device can trap, and `select` keeps a NaN of the side
not taken out of the result.
"""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from gingham.base.dtypes import BOOL, is_small
from gingham.base.target import Target
from gingham.graph.access import is_lazy
from gingham.graph.fragment import in_place
from gingham.graph.nodes import (
    Case,
    Constant,
    Control,
    Elementwise,
    Exchange,
    Graph,
    Node,
    Parameter,
    Result,
    Summation,
    While,
    constant,
    with_regions,
)
from gingham.passes.simplify import simplify

MOST_WORK_ON_A_GPU, MOST_WORK_ON_A_CPU = 1 << 24, 1 << 18
"""Operations that may be done for nothing in one trip, or on the sides not taken."""
MOST_SELECTED = 1 << 16
"""Elements. A larger array may be updated in place, which a `select` would prevent."""
MOST_KERNELS_IN_A_BRANCH, MOST_KERNELS_IN_A_LOOP = 4, 32
SLIGHT_WORK, SLIGHT_KERNELS = 1 / 64, 1 / 4
"""Shares. The first is small because a map's operations, which wait for memory, cost more than a product's."""


def predicate(graph: Graph, target: Target) -> Graph:
    if not any(node.regions for node in graph.nodes):
        return graph
    selected: dict[Node, list[Node]] = {}
    whole = _BranchCost.of([graph])

    def rebuild(node: Node, operands: list[Node]) -> Node:
        if isinstance(node.op, Result) and operands[0] in selected:
            return selected[operands[0]][node.op.number]
        node = node.changed(with_regions(node.op, lambda x: predicate(x, target)), operands)
        match node.op:
            case Case(branches) if _may_select(_BranchCost.of(branches), whole, target):
                selected[node] = _select_among(node, branches)
            case While(test, body, None) if _BranchCost.of([test, body]).is_cheap(
                MOST_KERNELS_IN_A_LOOP, target
            ):
                return node.changed(While(test, _guarded(node, test, body), predicated=True))
        return node

    return graph.rebuilt(rebuild)


class _BranchCost(NamedTuple):
    work: int
    kernels: int
    largest_result: int
    is_plain: bool
    """It can run whether it is wanted or not, and `select` takes its results."""
    updates_in_place: bool

    @classmethod
    def of(cls, regions: Sequence[Graph]) -> "_BranchCost":
        nodes = [x for y in regions for x in y.nodes if not isinstance(x.op, Parameter | Constant)]
        results = [x for graph in regions for x in graph.results]
        steers = any(isinstance(x.op, Control | Exchange) for x in nodes)
        return cls(
            sum(x.size * (x.op.chunk if isinstance(x.op, Summation) else 1) for x in nodes),
            sum(not is_lazy(x) for x in nodes),
            max((x.size for x in results), default=0),
            not steers and not any(is_small(x.dtype) for x in results),
            any(map(in_place, nodes)),
        )

    def is_cheap(self, most_kernels: int, target: Target) -> bool:
        return (
            self.is_plain
            and self.kernels <= most_kernels
            and self.work <= (MOST_WORK_ON_A_GPU if target.gpu else MOST_WORK_ON_A_CPU)
            and self.largest_result <= MOST_SELECTED
        )


def _may_select(sides: _BranchCost, whole: _BranchCost, target: Target) -> bool:
    return sides.is_cheap(MOST_KERNELS_IN_A_BRANCH, target) or (
        sides.is_plain
        and not sides.updates_in_place
        and max(sides.work, sides.largest_result) <= SLIGHT_WORK * whole.work
        and sides.kernels <= SLIGHT_KERNELS * whole.kernels
    )


def _inlined(region: Graph, arguments: Sequence[Node]) -> Sequence[Node]:
    return region.inlined(dict(zip(region.parameters, arguments, strict=True)))


def _select(control: Node, test: Node, chosen: Node, other: Node) -> Node:
    if chosen is other or not chosen.size:
        return chosen
    operands = [test, chosen, other]
    return Node(Elementwise("select"), operands, chosen.dtype, chosen.size, control.location)


def _select_among(case: Node, branches: Sequence[Graph]) -> list[Node]:
    selector, *captured = case.operands
    *earlier, results = (list(_inlined(branch, captured)) for branch in branches)
    for number, own in enumerate(earlier):
        operands = [selector, constant(np.array(number, selector.dtype))]
        test = Node(Elementwise("eq"), operands, BOOL, 1, case.location)
        results = [_select(case, test, *pair) for pair in zip(own, results, strict=True)]
    return results


def _guarded(loop: Node, test: Graph, body: Graph) -> Graph:
    goes_on = _inlined(test, body.parameters)[0]
    pairs = zip(body.results, body.parameters, strict=False)
    return simplify(Graph(body.parameters, [_select(loop, goes_on, *pair) for pair in pairs]))
