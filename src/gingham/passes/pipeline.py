"""Runs the passes, and cuts the resulting groups into self-contained fragments."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable, Container, Sequence
from dataclasses import dataclass

from gingham.base.dtypes import is_float
from gingham.base.target import Target
from gingham.graph.fragment import Fragment, Member, Output, Part, in_place
from gingham.graph.nodes import Control, Graph, Node, SizeTable, While, ancestors
from gingham.graph.subgraph import extract
from gingham.passes import packing
from gingham.passes.attention import fuse_attention
from gingham.passes.bundling import bundle_operands
from gingham.passes.fusion import Group, fuse
from gingham.passes.hoisting import hoist_sorts
from gingham.passes.ownership import own_buffers
from gingham.passes.predication import predicate
from gingham.passes.roughening import roughen
from gingham.passes.shaping import shape_sums
from gingham.passes.simplify import drop_barriers, simplify
from gingham.passes.splitting import split_products
from gingham.passes.stacking import join_stacks
from gingham.passes.storing import choose_stored

PASSES: dict[str, Callable[[Graph, Target], Graph]] = {
    "simplify": lambda graph, _: simplify(graph),
    "hoisting": lambda graph, _: hoist_sorts(graph),
    "attention": fuse_attention,
    "barriers": lambda graph, _: drop_barriers(graph),
    "splitting": split_products,
    "predication": predicate,
    "stacking": join_stacks,
    "shaping": shape_sums,
    "roughening": roughen,
    "bundling": bundle_operands,
    "ownership": lambda graph, _: own_buffers(graph),
}
"""Those that give another graph, in order."""


@dataclass(frozen=True)
class Task:
    """A fragment, and the nodes of the graph that its inputs and outputs stand for."""

    fragment: Fragment
    inputs: list[Node]
    outputs: list[Node]


@dataclass(frozen=True)
class Nested:
    node: Node
    regions: list[Schedule]


@dataclass(frozen=True)
class Schedule:
    graph: Graph
    steps: list[Task | Nested]


def schedule_program(
    graph: Graph, target: Target, watch: bool = True, unwatched: Container[int] = ()
) -> Schedule:
    """With `watch`, the program's results are marked for the sentinel, but for the `unwatched`."""
    table = next((x for x in graph.parameters if isinstance(x.op, SizeTable)), None)
    if table:  # It takes one of each kernel's arguments.
        target = dataclasses.replace(target, arguments=target.arguments - 1)
    for rewrite in PASSES.values():
        graph = rewrite(graph, target)
    watched = set()
    for number, node in enumerate(graph.results if watch else ()):
        while is_float(node.dtype) and node not in watched and number not in unwatched:
            watched.add(node)
            node = node.operands[0] if in_place(node) else node
    return _schedule(graph, target, watched, table)


def _schedule(
    graph: Graph, target: Target, watched: set[Node], table: Node | None, in_loop: bool = False
) -> Schedule:
    groups = fuse(graph, choose_stored(graph, target, in_loop), target)
    written = {*graph.results, *(node for group in groups for node in group.inputs)}
    steps: list[Task | Nested] = []
    for pack in packing.pack(groups, target):
        if isinstance((node := pack[0].leader).op, Control):
            repeats = in_loop or isinstance(node.op, While)
            steps.append(
                Nested(node, [_schedule(x, target, set(), table, repeats) for x in node.regions])
            )
        else:
            steps.append(_cut_out(pack, written, watched, table))
    return Schedule(graph, steps)


def _cut_out(
    pack: Sequence[Group], written: set[Node], watched: set[Node], table: Node | None
) -> Task:
    outside = {node for group in pack for node in group.inputs}
    members = (x for group in pack for x in group.positions)
    inputs, copies = extract(ancestors(members, outside.__contains__))
    if table and any(x.is_symbolic for x in copies.values()):
        copies[table] = table.changed(SizeTable(len(inputs)))
        inputs.append(table)
    parts = [
        Part(
            group.axes,
            tuple(Member(copies[x], at) for x, at in group.positions.items()),
            tuple(
                Output(copies[x], at, x in watched)
                for x, at in group.positions.items()
                if x in written
            ),
        )
        for group in pack
    ]
    outputs = [node for group in pack for node in group.positions if node in written]
    return Task(Fragment(tuple(copies[x] for x in inputs), tuple(parts)), inputs, outputs)
