"""Joins the arrays in which a loop saves its trips' values for the backward loop.

A scan writes one row of a stack in each trip, and the gradient of an LSTM needs a dozen stacks. Its
trips are so short that they take as long as the host needs to queue them, and on OpenCL fifteen more
buffers cost as much as another launch. So stacks of one shape lie end to end in one array:

    a = update(a, x, trip), b = update(b, y, trip)    becomes    ab = update(ab, concat(x, y), trip)

The loops that read them capture the whole array, and take their views of it inside.
"""

import dataclasses
from collections import defaultdict
from collections.abc import Iterator, Sequence

from gingham.base.target import Target
from gingham.graph.access import is_lazy
from gingham.graph.index import ZERO
from gingham.graph.nodes import (
    Graph,
    Node,
    Result,
    Update,
    While,
    ancestors,
    element,
    parameter,
    view,
    with_regions,
)
from gingham.graph.sizes import typical
from gingham.graph.tensor import Tensor, concatenate
from gingham.passes.ownership import overwritten

FEWEST_STACKS = 8
"""The joined rows cannot be a product's epilogue, so they may take a launch that fewer do not repay."""
LONGEST_ROW, MOST_BYTES = 1 << 16, 256 << 20


def join_stacks(graph: Graph, target: Target) -> Graph:
    if not target.gpu or not any(node.regions for node in graph.nodes):
        return graph
    users = graph.users()
    room = min(MOST_BYTES, target.buffer_bytes // 2, target.dialect.binding_bytes // 2)
    results_of: dict[Node, list[Node]] = {}
    slices: set[Node] = set()

    def is_for_loops(result: Node) -> bool:
        return result not in graph.results and all(
            isinstance(x.op, While) and result not in x.operands[: len(x.op.body.results)]
            for x in users[result]
        )

    def rebuild(node: Node, operands: list[Node]) -> Node:
        if isinstance(node.op, Result) and operands[0] in results_of:
            return results_of[operands[0]][node.op.number]
        new = node.changed(with_regions(node.op, lambda x: join_stacks(x, target)), operands)
        if not isinstance(new.op, While):
            return new
        new = _capturing_whole(new, slices)
        wanted = [x.op.number for x in users[node] if isinstance(x.op, Result) and is_for_loops(x)]
        if groups := list(_alike_stacks(new, wanted, room)):
            new, results = _joined(new, groups)
            results_of[new] = results
            slices.update(results[number] for group in groups for number in group)
        return new

    return graph.rebuilt(rebuild)


def _alike_stacks(loop: Node, candidates: Sequence[int], room: int) -> Iterator[list[int]]:
    """Groups of carried values that start out uniform, are written at the same place, and never read."""
    condition, body = loop.regions
    users, alike = body.users(), defaultdict(list)
    for number in sorted(set(candidates)):
        before, after, first = body.parameters[number], body.results[number], loop.operands[number]
        if (
            isinstance(after.op, Update)
            and users[before] == [after]
            and after.operands[0] is before
            and not users[after]
            and sum(x in (before, after) for x in body.results) == 1
            and condition.parameters[number] not in condition.nodes
            and first.plain_address == ZERO
            and 0 < typical(row := after.operands[1].size) <= LONGEST_ROW
        ):
            key = after.op, after.dtype, after.size, row, *after.operands[2:], *first.operands
            alike[key].append(number)
    for numbers in alike.values():
        most = max(room // typical(body.results[numbers[0]].nbytes), 1)
        groups = (numbers[start : start + most] for start in range(0, len(numbers), most))
        yield from (group for group in groups if len(group) >= FEWEST_STACKS)


def _joined(loop: Node, groups: Sequence[Sequence[int]]) -> tuple[Node, list[Node]]:
    """The new loop, which carries the joined arrays first, and what stands for each old result."""
    assert isinstance(loop.op, While)
    gone = {number for group in groups for number in group}
    kept = [number for number in range(len(loop.operands)) if number not in gone]
    carried = [number for number in kept if number < len(loop.op.body.results)]
    firsts = [(loop.operands[group[0]], len(group)) for group in groups]
    wholes = [view(x.operands[0], ZERO, x.size * count, x.location) for x, count in firsts]
    operands = wholes + [loop.operands[number] for number in kept]

    def taking_them(region: Graph) -> Graph:
        parameters = [parameter(n, x) for n, x in enumerate(operands)]
        given = {region.parameters[old]: parameters[n] for n, old in enumerate(kept, len(groups))}
        return Graph(parameters, region.inlined(given))

    condition, body = map(taking_them, loop.regions)
    in_place = {x for node in body.nodes for x in overwritten(node)}
    updates = [
        _update_of(whole, [body.results[number] for number in group], in_place)
        for whole, group in zip(body.parameters, groups, strict=False)
    ]
    body = Graph(body.parameters, updates + [body.results[number] for number in carried])
    new = loop.changed(dataclasses.replace(loop.op, condition=condition, body=body), operands)
    made = [
        Node(Result(n), [new], x.dtype, x.size, loop.location) for n, x in enumerate(body.results)
    ]
    results = dict(zip(carried, made[len(groups) :], strict=True))
    for whole, group in zip(made, groups, strict=False):
        size = whole.size // len(group)
        for place, number in enumerate(group):
            results[number] = view(whole, element(size).index + place * size, size, loop.location)
    return new, [results[number] for number in sorted(results)]


def _update_of(whole: Node, updates: Sequence[Node], in_place: set[Node]) -> Node:
    first, (_, row, *starts) = updates[0], updates[0].operands
    assert isinstance(first.op, Update)
    rows = concatenate([Tensor(x.operands[1], (row.size,)) for x in updates], 0).node
    rows = _recomputed(rows, in_place)
    which, within = divmod(element(rows.size).index, row.size)
    address = which * first.size + row.at(first.op.address, within)
    op = Update(address, first.op.starts)
    return Node(op, [whole, rows, *starts], whole.dtype, whole.size, first.location)


def _recomputed(node: Node, in_place: set[Node]) -> Node:
    """It shares no arithmetic with the trip's other results, and so need not be launched after them.

    To read an array again that has been updated `in_place` would take a copy of all of it.
    """
    copies: dict[Node, Node] = {}
    for inner in ancestors([node], lambda x: not (is_lazy(x) and in_place.isdisjoint(x.operands))):
        copies[inner] = inner.changed(operands=[copies.get(x, x) for x in inner.operands])
    return copies.get(node, node)


def _capturing_whole(loop: Node, slices: set[Node]) -> Node:
    if slices.isdisjoint(loop.operands):
        return loop
    operands = [x for x in loop.operands if x not in slices]
    wholes = list(dict.fromkeys(x.operands[0] for x in loop.operands if x in slices))

    def viewing_inside(region: Graph) -> Graph:
        parameters = [parameter(n, x) for n, x in enumerate(operands + wholes)]
        others = iter(parameters)
        inside = dict(zip(wholes, parameters[len(operands) :], strict=True))
        given = {
            old: x.changed(operands=[inside[x.operands[0]]]) if x in slices else next(others)
            for old, x in zip(region.parameters, loop.operands, strict=True)
        }
        return Graph(parameters, region.inlined(given))

    return loop.changed(with_regions(loop.op, viewing_inside), operands + wholes)
