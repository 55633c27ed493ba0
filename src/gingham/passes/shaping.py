"""Fits sums to the device: turns them the way memory runs, and splits the long ones.

A reduction notes whether its terms or its rows are neighbours in memory, so that neighbouring items
read neighbouring addresses. A product that is only read transposed swaps its operands instead. Narrow
factors are widened, unless the device has matrix units for them.

A sum of a million terms into one result would keep one group busy and the rest of the device idle. It
becomes two nodes: partial sums over fixed chunks, and their total. Unlike atomics, that adds in the same
order in every run.
"""

import dataclasses
from typing import TypeVar

import numpy as np

from gingham.base.target import Target, ceil_div
from gingham.graph.access import distances, only_moves
from gingham.graph.index import ZERO, flatten, unflatten
from gingham.graph.lowering.reductions import monoid, trace_combiner
from gingham.graph.nodes import (
    BAND_STEP,
    Contract,
    ContractScores,
    Copy,
    Elementwise,
    Graph,
    Node,
    Reduce,
    ReduceScores,
    Summation,
    View,
    While,
    constant,
    view,
    with_regions,
)  # fmt: skip
from gingham.graph.sizes import HEADROOM, assume_at_most, gcd, is_symbolic, typical
from gingham.graph.tensor import Tensor
from gingham.passes import matrix_tiles
from gingham.passes.tiles import (
    CPU_CHUNK,
    LONGEST_CHUNK,
    best_splits,
    panel_width,
    typical_product,
    whole_splits,
)

GROUPS_PER_UNIT = 4
SHORTEST_CHUNK_OF_SCORES = 512
DEEPEST_TILE = 128
S = TypeVar("S", bound=Summation)


def shape_sums(graph: Graph, target: Target, in_loop: bool = False) -> Graph:
    turned = _read_transposed(graph)
    partial_sums: dict[tuple[object, ...], list[Node]] = {}

    def rebuild(node: Node, operands: list[Node]) -> Node:
        match node.op:
            case ContractScores() | ReduceScores() as op:
                return _over_scores(node, op, operands, target)
            case Contract() as op:
                if node in turned:
                    op = dataclasses.replace(op, rows=op.columns, columns=op.rows)
                    operands = operands[::-1]
                return _contraction(node, op, operands, target, in_loop)
            case Reduce() as op:
                op = dataclasses.replace(op, lengthwise=_runs_lengthwise(operands[0], op.length))
                siblings = partial_sums.setdefault((op.combiner, op.length, *operands), [])
                if not op.ordered:
                    op = _cut(op, _wanted_splits(op, typical(node.size), target))
                return _split_reduction(node, op, operands, siblings)
            case View(pieces) if node.operands[0] in turned:
                old = turned[node.operands[0]]
                batch, row, column = unflatten(
                    pieces[0].address, (old.batch, old.rows, old.columns)
                )
                address = flatten([batch, column, row], (old.batch, old.columns, old.rows))
                return view(operands[0], address, node.size, node.location)
        repeats = in_loop or isinstance(node.op, While)
        return node.changed(
            with_regions(node.op, lambda x: shape_sums(x, target, repeats)), operands
        )

    return graph.rebuilt(rebuild)


def _cut(op: S, wanted: int, longest: int = LONGEST_CHUNK) -> S:
    """Into about so many splits. A symbolic length is cut into fixed chunks, or must stay below `longest`."""
    length = typical(op.length)
    splits = whole_splits(length, wanted)
    if not is_symbolic(op.length):
        return dataclasses.replace(op, splits=splits)
    if splits == 1 and HEADROOM * length <= longest:
        assume_at_most(op.length, longest)
        return op
    chunk = ceil_div(length, splits * DEEPEST_TILE) * DEEPEST_TILE
    splits = ceil_div(op.length, chunk)
    assume_at_most(splits, LONGEST_CHUNK)
    return dataclasses.replace(op, splits=splits, fixed_chunk=chunk)


def _read_transposed(graph: Graph) -> dict[Node, Contract]:
    """The products that only transposing views read, and any conversions on the way to those."""
    users, found = graph.users(), dict[Node, Contract]()
    for node in graph.nodes:
        if type(node.op) is Contract:
            chain = [node]
            while [x.op for x in users[chain[-1]]] == [Elementwise("convert")]:
                chain += users[chain[-1]]
            steps = set(map(_first_step, users[chain[-1]]))
            if steps == {node.op.columns} and not any(x in graph.results for x in chain):
                found |= dict.fromkeys(chain, node.op)
    return found


def _first_step(node: Node) -> int | None:
    """How far a plain view's address moves from its first element to its second."""
    if (address := node.plain_address) is None:
        return None
    return (node.at(address, ZERO + 1) - node.at(address, ZERO)).offset


def _runs_lengthwise(terms: Node, length: int) -> bool:
    if terms.size == length:
        return True
    along, across = (
        distances(terms, ZERO, ZERO + step, lambda x: x is not terms and not only_moves(x))
        for step in (1, length)
    )
    votes = [a <= b for a, b in zip(along, across, strict=False) if a and b]
    return 2 * sum(votes) >= len(votes)


def _contraction(
    node: Node, op: Contract, operands: list[Node], target: Target, in_loop: bool
) -> Node:
    unit = target.dialect.unit_for(operands[0].dtype.name)
    if not (unit and matrix_tiles.fitting_tiles(op, unit, target)):
        unit, operands = None, [_widened(x, node) for x in operands]
    left, right = operands
    if not target.gpu:
        right = _in_panels(right, op, target)
    if unit:
        splits = matrix_tiles.best_splits(typical_product(op), unit, target)
    else:
        splits = best_splits(typical_product(op), node.dtype, target, in_loop)
    return _split_contraction(node, _cut(op, splits), [left, right])


def _over_scores(
    node: Node, op: ContractScores | ReduceScores, operands: list[Node], target: Target
) -> Node:
    length, groups = typical(op.length), ceil_div(typical(operands[0].size // op.length), BAND_STEP)
    wanted = min(GROUPS_PER_UNIT * target.units // groups // 2, length // SHORTEST_CHUNK_OF_SCORES)
    # A trip takes a whole tile of terms. Only a driver that emulates barriers counts those within it.
    longest = LONGEST_CHUNK * (1 if target.emulated_barriers else BAND_STEP)
    op = _cut(op, max(wanted, ceil_div(length, longest)), longest)
    if isinstance(op, Contract):
        return _split_contraction(node, op, operands)
    return _split_reduction(node, op, operands, [])


def _split_contraction(node: Node, op: Contract, operands: list[Node]) -> Node:
    splits = op.splits
    partial = Node(op, operands, node.dtype, node.size * splits, node.location)
    if splits == 1:
        return partial
    total = Reduce(splits, trace_combiner(monoid("add"), [node.dtype]), lengthwise=False)
    return node.changed(total, [_by_row(partial, splits), constant(np.zeros(1, node.dtype))])


def _widened(operand: Node, product: Node) -> Node:
    if operand.dtype == product.dtype:
        return operand
    return Node(Elementwise("convert"), [operand], product.dtype, operand.size, product.location)


def _in_panels(right: Node, op: Contract, target: Target) -> Node:
    """Stores the right operand as a CPU wants to stream it, padded to whole panels of columns."""
    width = panel_width(op.columns, target)
    panels = ceil_div(op.columns, width)
    padded = Tensor(right, (op.batch, op.columns, op.length)).pad_axis(1, 0, -op.columns % width)
    if op.columns % width == 0:
        padded = Tensor(right, padded.shape)
    order = (0, 1, 3, 2)
    laid_out = padded.reshape(op.batch, panels, width, op.length).transpose(*order)
    stored = Node(Copy(), [laid_out.node], right.dtype, laid_out.size, right.location)
    return Tensor(stored, laid_out.shape).transpose(*order).node


def _by_row(partial: Node, splits: int) -> Node:
    return Tensor(partial, (splits, partial.size // splits)).transpose(1, 0).node


def _split_reduction(node: Node, op: Reduce, operands: list[Node], partials: list[Node]) -> Node:
    """`partials` is shared by the nodes of one reduction of several operands."""
    if (splits := op.splits) == 1:
        return node.changed(op, operands)
    count = len(operands) // 2
    if not partials:
        for which, terms in enumerate(operands[:count]):
            first = dataclasses.replace(op, which=which)
            partials.append(
                _by_row(
                    Node(first, operands, terms.dtype, node.size * splits, node.location), splits
                )
            )
    second = Reduce(splits, op.combiner, op.which, lengthwise=node.size == 1)
    return node.changed(second, [*partials, *operands[count:]])


def _wanted_splits(op: Reduce, rows: int, target: Target) -> int:
    length = typical(op.length)
    if not target.gpu:
        if op.lengthwise:
            # Each lane is a sum of its own, and an odd length has only one.
            return ceil_div(length, gcd(op.length, 8) * CPU_CHUNK)
        # A strip of columns is summed while its chunk of rows is in the cache.
        return ceil_div(length, min(max((1 << 16) // rows, 256), LONGEST_CHUNK))
    rows_per_group, terms_at_once = (
        (1, 1024) if op.lengthwise else (min(rows, 128), 1024 // min(rows, 128))
    )
    if length <= (16 * terms_at_once if op.lengthwise else 2048):
        return 1
    to_fill_device = GROUPS_PER_UNIT * target.units // ceil_div(rows, rows_per_group)
    worthwhile = min(to_fill_device, length // (4 * terms_at_once))
    return max(worthwhile, ceil_div(length, LONGEST_CHUNK * (64 if op.lengthwise else 1)))
