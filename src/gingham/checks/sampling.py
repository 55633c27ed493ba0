"""Chooses where a large kernel is compared with the reference. A small one is compared everywhere.

A sample is a grid: some places along each axis, in all combinations. A product of m rows by n columns
then gives m * n results for the price of reading m + n lines. The longest axis shrinks until the
reference's work is within what is allowed.
"""

import math
from collections.abc import Iterable, Iterator, Sequence

import numpy as np

from gingham.base.dtypes import Array
from gingham.graph.fragment import Output, Part, in_place
from gingham.graph.index import Var, invert, unflatten
from gingham.graph.nodes import Elementwise, RowWise, Scatter
from gingham.reference.interpreter import (
    BLOCK,
    Grid,
    Interpreter,
    Tolerance,
    elements_touched,
    whole_grid,
)

ROW_WISE_WORK = 16


def work(part: Part, counts: Sequence[int] | None = None) -> int:
    """The reference's effort on a grid of this shape, in operations on single elements."""
    counts = counts or [axis.extent for axis in part.axes[:4]]
    operations = 2 + sum(isinstance(node.op, Elementwise) for node in part.nodes)
    operations += ROW_WISE_WORK * isinstance(part.members[0].node.op, RowWise)
    if part.scores:
        splits, batches, rows, _ = counts
        depths = sum(op.length for op in part.scores.values())
        # The rows of a reduction are spread over the batches, each of which has keys of its own.
        keys = batches if part.contraction else min(rows, *(x.batch for x in part.scores.values()))
        return splits * part.chunk * (batches * rows * operations + 4 * keys * depths)
    if part.contraction:
        return 2 * elements_touched(part, counts) + math.prod(counts) * (
            operations + part.chunk // 32
        )
    return elements_touched(part, counts) * operations


def sample(part: Part, allowed: int, random: np.random.Generator) -> Grid:
    """Along each axis: both ends, where edge cases are, and places drawn afresh each time."""
    if any(in_place(output.node) for output in part.outputs):
        return whole_grid(part)
    extents = [axis.extent for axis in part.axes[:4]]
    counts = list(extents)
    # Splits and batches differ only in an offset, so few of them are enough.
    weights = (16, 16, 1, 1)
    while work(part, counts) > allowed and max(counts) > 3:
        axis = max(range(4), key=lambda a: counts[a] * weights[a] * (counts[a] > 3))
        counts[axis] = max(counts[axis] * 2 // 3, 3)
    return tuple(
        _choose(extent, count, random) for extent, count in zip(extents, counts, strict=True)
    )


def rows_of_scatter(
    part: Part, inputs: Sequence[Array], tolerance: Tolerance
) -> tuple[Array, bool]:
    """The row that each update goes to, and whether rounding has no say in any."""
    node, position = part.members[0]
    assert isinstance(node.op, Scatter)
    firsts, zero = np.arange(0, part.axes.row.extent, node.op.width), np.arange(1)
    interpreter = Interpreter(part, inputs, (zero, zero, firsts, zero), tolerance)
    with np.errstate(all="ignore"):
        rows = interpreter.at(node.operands[1], position // node.op.width)
    return np.resize(rows.value, firsts.size).astype(np.int64), not np.any(rows.bound)


def sample_runs(
    part: Part, rows: Array, allowed: int, random: np.random.Generator
) -> Iterator[Grid]:
    """A scatter's result depends on all the updates to a row, so those are taken together: the first
    run, the last, and others while the work allows. They come in blocks that stay in the cache."""
    width = part.axes.row.extent // rows.size
    heads = np.flatnonzero(np.r_[True, rows[1:] != rows[:-1]])
    lengths, most = np.diff(heads, append=rows.size), allowed * rows.size // work(part)
    order = np.r_[0, heads.size - 1, random.choice(heads.size, min(heads.size, most), False)]
    order = order[lengths[order] <= max(most, lengths.min())]
    is_chosen = np.zeros(heads.size, bool)
    is_chosen[order[: max(int(np.searchsorted(lengths[order].cumsum(), most)), 2)]] = True
    updates, zero = np.flatnonzero(is_chosen.repeat(lengths)), np.arange(1)
    starts = np.r_[0, lengths[is_chosen].cumsum()[:-1]]
    _, firsts = np.unique(starts * width // BLOCK, return_index=True)
    for block in np.split(updates, starts[firsts[1:]]):
        yield zero, zero, (block[:, None] * width + np.arange(width)).ravel(), zero


def _choose(extent: int, count: int, random: np.random.Generator) -> Array:
    if count == extent:
        return np.arange(extent)
    edge = max(count // 6, 1)
    # One place from each of equal stretches, so that no wide band goes unseen.
    bounds = np.linspace(edge, extent - edge, count - 2 * edge + 1).astype(np.int64)
    inside = random.integers(bounds[:-1], np.maximum(bounds[1:], bounds[:-1] + 1))
    return np.concatenate([np.arange(edge), inside, np.arange(extent - edge, extent)])


def is_whole(part: Part, grid: Grid) -> bool:
    return all(len(chosen) == axis.extent for chosen, axis in zip(grid, part.axes, strict=False))


def grids_at(part: Part, output: Output, addresses: Iterable[int]) -> Iterator[Grid]:
    """For each address of an output, the one point at which it is computed."""
    axes = [axis for axis in part.axes if axis in output.position.variables]
    flat = Var("flat", math.prod(axis.extent for axis in axes))
    coordinates = dict(
        zip(axes, unflatten(flat.index, [axis.extent for axis in axes]), strict=True)
    )
    if (inverse := invert(output.position.substitute(coordinates), flat)) is None:
        return
    for address in addresses:
        place = {flat: inverse.evaluate({flat: address})}
        point = {axis: coordinate.evaluate(place) for axis, coordinate in coordinates.items()}
        point.setdefault(part.axes.split, point.get(part.axes.term, 0) // part.chunk)
        yield tuple(np.array([point.get(axis, 0)]) for axis in part.axes[:4])
