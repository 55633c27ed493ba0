"""Evaluates a part of a fragment at chosen points, without ever materialising a view.

The points are a grid: some splits, batches, rows and columns, each with all its terms. Arrays here
have those five axes, or broadcast to them. So a large kernel can be judged on a sample, and a small
one, or one that runs on the host, a block at a time.
"""

import math
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from gingham.base.dtypes import F64, Array, is_float
from gingham.graph.access import elementwise_cone, operand_positions
from gingham.graph.fragment import Axes, Fragment, Member, Output, Part, in_place, written
from gingham.graph.index import ZERO, Index, Var
from gingham.graph.nodes import (
    Attention,
    Cholesky,
    Constant,
    Contract,
    Elementwise,
    Gather,
    Graph,
    Iota,
    Node,
    Parameter,
    Reduce,
    Rough,
    RowWise,
    Scatter,
    Scores,
    Solve,
    Sort,
    Update,
    View,
    element,
)  # fmt: skip
from gingham.reference import bounds, recurrences, sums
from gingham.reference.bounds import Estimate

Grid = tuple[Array, ...]
"""The chosen splits, batches, rows and columns."""
BLOCK = 1 << 15
"""Elements evaluated at once: few enough to stay in the processor's cache."""


class Tolerance(NamedTuple):
    ulps: Mapping[str, float] = {}
    worst_case: bool = False


class Expectation(NamedTuple):
    """What some of an output's elements must be."""

    addresses: Array
    estimate: Estimate
    astray: bool = False
    """Rounding decides where an update in place goes, so it may change other elements instead."""


def whole_grid(part: Part) -> Grid:
    return tuple(np.arange(axis.extent) for axis in part.axes[:4])


def elements_touched(part: Part, counts: Sequence[int]) -> int:
    """The size of the largest arrays that a grid of this shape needs."""
    splits, batches, rows, columns = counts
    if part.contraction:
        return splits * batches * ((rows + columns) * part.chunk + rows * columns)
    if part.kind == "solve":  # Each row has a copy of its matrix, and takes it a line at a time.
        return rows * part.chunk * (part.chunk // 8 + 1)
    return splits * rows * part.chunk


def blocks(part: Part, grid: Grid) -> Iterator[Grid]:
    counts = [len(chosen) for chosen in grid]
    # A matrix product wants large blocks, since each one gathers both operands again.
    limit = 32 * BLOCK if part.contraction else BLOCK
    indivisible = isinstance(part.members[0].node.op, Scatter)
    if indivisible or elements_touched(part, counts) <= limit or max(counts) == 1:
        yield grid
        return
    axis = next((a for a in (0, 1) if counts[a] > 1), counts.index(max(counts)))
    for half in np.array_split(grid[axis], 2):
        yield from blocks(part, (*grid[:axis], half, *grid[axis + 1 :]))


def run(fragment: Fragment, inputs: Sequence[Array]) -> list[Array]:
    """All of a fragment's outputs."""
    results = []
    for part in fragment.parts:
        outputs = [
            inputs[fragment.inputs.index(node.operands[0])].copy()
            if in_place(node)
            else np.empty(node.size, node.dtype)
            for node, *_ in part.outputs
        ]
        for grid in blocks(part, whole_grid(part)):
            for array, expected in zip(
                outputs, Interpreter(part, inputs, grid).expect(), strict=True
            ):
                with np.errstate(all="ignore"):
                    array[expected.addresses] = expected.estimate.value
        results += outputs
    return results


def fold(node: Node) -> Array:
    """The value of a lazy node or an unsplit reduction that depends only on constants."""
    axes = Axes.of(node)
    part = Part(axes, (Member(node, axes.row.index),), (Output(node, axes.row.index, False),))
    return run(Fragment((), (part,)), [])[0]


class Interpreter:
    def __init__(
        self,
        part: Part,
        inputs: Sequence[Array],
        grid: Grid,
        tolerance: Tolerance | None = None,
        actual: Mapping[Node, Array] | None = None,
    ) -> None:
        """With the device's `actual` outputs, a recurrence is judged one step at a time."""
        self.actual = actual or {}
        self.part, self.inputs, self.tolerance = part, inputs, tolerance or Tolerance()
        *chosen, term = np.ix_(*grid, np.arange(part.chunk))
        length = part.axes.term.extent
        term = term + chosen[0] * part.chunk if part.axes.split.extent > 1 else term
        self.beyond_end = term >= length if term.max() >= length else None
        self.values: dict[Var, Any] = dict(
            zip(part.axes, (*chosen, np.minimum(term, length - 1)), strict=True)
        )
        self.known: dict[tuple[Node, Index], Estimate] = {}
        self.sources: dict[tuple[Node, Index], Index] = {}
        """Where each gather read."""

    def expect(self) -> list[Expectation]:
        with np.errstate(all="ignore"):
            self._evaluate_members()
            return [self._expect(node, position) for node, position, _ in self.part.outputs]

    def _evaluate_members(self) -> None:
        for node, position in self.part.members:
            if not in_place(node):
                self.at(node, position)

    def _expect(self, node: Node, position: Index) -> Expectation:
        if isinstance(node.op, Scatter):
            return self._scatter(node, node.op)
        estimate, doubt = self.at(written(node), position), None
        if isinstance(node.op, Update):
            position, doubt = self._destination(node, node.op, position)
        addresses = self.positions(position)
        estimate = estimate.map(lambda x: np.broadcast_to(x, addresses.shape))
        return Expectation(addresses, estimate, _any(doubt))

    def _destination(self, node: Node, op: Update, position: Index) -> tuple[Index, Any]:
        address = op.address.substitute({element(node.operands[1].size): position})
        return self._moved(address, op.starts, node.operands[2:], position)

    def destinations(self, node: Node, position: Index) -> Array:
        """The address that an update or a scatter writes at each point."""
        if isinstance(node.op, Update):
            return self.positions(self._destination(node, node.op, position)[0])
        assert isinstance(node.op, Scatter)
        update, column = divmod(position, node.op.width)
        rows = self.at(node.operands[1], node.operands[1].aligned(update)).value
        return np.asarray(rows.astype(np.int64) * node.op.width + self.positions(column))

    def positions(self, index: Index) -> Array:
        found = np.asarray(index.evaluate(self.values))
        return found if found.ndim else found.reshape([1] * len(self.part.axes))

    def at(self, node: Node, position: Index) -> Estimate:
        if (node, position) not in self.known:
            cone = elementwise_cone(node, lambda x: (x, x.aligned(position)) in self.known)
            for inner in cone[:-1]:
                self.known[inner, inner.aligned(position)] = self._compute(
                    inner, inner.aligned(position)
                )
            self.known[node, position] = self._compute(node, position)
        return self.known[node, position]

    def terms(self, node: Node) -> list[tuple[Node, Index]]:
        """Where a reduction or a contraction reads each operand."""
        _, batch, row, column, term = self.part.axes
        if isinstance(node.op, Contract):
            return [
                (x, batch.index * (x.size // batch.extent) + own.index * term.extent + term.index)
                for x, own in zip(node.operands, (row, column), strict=True)
            ]
        return [
            (x, row.index * term.extent + term.index)
            for x in node.operands[: len(node.operands) // 2]
        ]

    def stretches(self, node: Node, position: Index) -> list[tuple[Node, Index, int]]:
        """Of a row-wise node or of scores: the start and the length of what it needs from each operand."""
        if isinstance(op := node.op, Scores):
            starts = operand_positions(node, position)
            return [(x, start, op.length) for x, start in zip(node.operands, starts, strict=True)]
        assert isinstance(op, RowWise)
        row = position // op.length
        found = [(x, row * op.length, op.length) for x in node.operands]
        if isinstance(op, Solve):
            found[1] = node.operands[1], row // op.sides * op.length**2, op.length**2
        return found

    def along(self, starts: Array, length: int, extent: int) -> Index:
        """An index for stretches of an array of this `extent`. They run along the last axis."""
        variable = Var(f"along{len(self.values)}", extent)
        self.values[variable] = starts.reshape(1, 1, -1, 1, 1) + np.arange(length)
        return variable.index

    def _gathered(self, node: Node, starts: Array, length: int) -> Estimate:
        """A row for each start."""
        shape, known = (1, 1, starts.size, 1, length), len(self.known)
        found = self.at(node, node.aligned(self.along(starts, length, node.size)))
        while len(self.known) > known:  # Nothing else is read there, and there may be many batches.
            self.known.popitem()
        return found.map(lambda x: np.broadcast_to(x, shape).reshape(-1, length))

    def _scores(self, node: Node, op: Scores, position: Index) -> Estimate:
        """In each batch that the points reach, all their rows times all their columns."""
        left, right = (self.positions(x) for x in operand_positions(node, position))
        batches = np.broadcast_to(left // (op.rows * op.length), np.broadcast(left, right).shape)
        value, error = np.empty(batches.shape), np.empty(batches.shape)
        for batch in np.unique(left // (op.rows * op.length)):
            factors, places, chosen = [], [], batches == batch
            for x, starts in zip(node.operands, (left, right), strict=True):
                lines = np.unique(starts[starts // (x.size // op.batch) == batch])
                factors.append(self._gathered(x, lines, op.length))
                places.append(np.broadcast_to(np.searchsorted(lines, starts), chosen.shape)[chosen])
            products = self._product(node, *factors).at(tuple(places))
            value[chosen], error[chosen] = products.value, products.bound
        return Estimate(value, error)

    def _product(self, node: Node, left: Estimate, right: Estimate) -> Estimate:
        """Widening a factor changes no value, but only matrix units truncate."""
        truncates = node.operands[0].dtype != node.dtype
        if truncates and not is_float(node.dtype):
            left, right = (x.map(lambda x: x.astype(node.dtype)) for x in (left, right))
        return sums.product(left, right, node.dtype, self.tolerance.worst_case, truncates)

    def _row_wise(self, node: Node, position: Index) -> Estimate:
        op, stretches = node.op, self.stretches(node, position)
        starts = np.broadcast_arrays(*(self.positions(start) for _, start, _ in stretches))
        operands = [
            self._gathered(x, at, n) for (x, _, n), at in zip(stretches, starts, strict=True)
        ]
        if isinstance(op, Sort):
            order = np.lexsort([x.value for x in reversed(operands)])
            doubts = [x.error.max(-1, keepdims=True) for x in operands if x.error is not None]
            rows = Estimate(np.take_along_axis(operands[-1].value, order, -1))
            rows = _doubted(rows, sum(doubts) if doubts else None)
        else:
            assert isinstance(op, Solve | Cholesky)
            if (seen := self.actual.get(node)) is not None:
                seen = seen.reshape(-1, op.length)[starts[0].ravel() // op.length]
            step = recurrences.Steps(node.dtype, self.tolerance.ulps, seen)
            rows = step.solve(*operands) if isinstance(op, Solve) else step.cholesky(*operands)
        return rows.map(lambda x: x.reshape(*starts[0].shape[:-1], -1))

    def _compute(self, node: Node, position: Index) -> Estimate:
        match node.op:
            case Elementwise(name):
                operands = [self.at(x, x.aligned(position)) for x in node.operands]
                if node.op == Rough("exponential"):
                    operands = [bounds.roughened(*operands)]
                return bounds.apply(
                    name, operands, node.operands[-1].dtype, node.dtype, self.tolerance.ulps
                )
            case Parameter(number):
                return self._load(self.inputs[number], position)
            case Constant():
                return self._load(node.values, position)
            case Iota(value):
                return bounds.given(self.positions(node.at(value, position)).astype(node.dtype))
            case View() as op:
                return self._view(node, op, position)
            case Gather(address, starts):
                source, doubt = self._moved(
                    node.at(address, position), starts, node.operands[1:], position
                )
                self.sources[node, position] = source
                return _doubted(self.at(node.operands[0], source), doubt)
            case Reduce() as op:
                return self._reduce(node, op)
            case Contract():
                return self._contract(node)
            case Scores() as op:
                return self._scores(node, op, position)
            case RowWise():
                return self._row_wise(node, position)
        return self.at(node.operands[0], position)

    def _load(self, array: Array, position: Index) -> Estimate:
        # Addresses under a false condition may lie anywhere. Their values are never used.
        return bounds.given(array.take(self.positions(position), mode="clip"))

    def applies(self, node: Node, conditions: Sequence[Index], position: Index) -> Array:
        holds = [self.positions(node.at(condition, position)) >= 0 for condition in conditions]
        return np.asarray(math.prod(sorted(holds, key=np.size), start=np.True_))

    def _view(self, node: Node, op: View, position: Index) -> Estimate:
        *pieces, result = map(self.at, node.operands, operand_positions(node, position))
        for piece, estimate in reversed(list(zip(op.pieces, pieces, strict=False))):
            result = bounds.choose(self.applies(node, piece.conditions, position), estimate, result)
        return result

    def _moved(
        self, address: Index, starts: Sequence[Var], operands: Sequence[Node], position: Index
    ) -> tuple[Index, Any]:
        """The address with its starts read, and where a device might have read other starts."""
        doubt: Any = None
        fresh = {}
        for start, operand in zip(starts, operands, strict=True):
            value, error = self.at(operand, operand.aligned(position))
            variable = Var(f"read{len(self.values)}", start.extent)
            self.values[variable] = np.clip(value.astype(F64), 0, start.extent - 1).astype(np.int64)
            fresh[start] = variable.index
            if error is not None:
                doubt = error if doubt is None else doubt + error
        return address.substitute(fresh), doubt

    def _spread(self, estimate: Estimate, axes: Sequence[Var], filler: Estimate) -> Estimate:
        """Gives terms their full shape, with `filler` beyond the end of a short last chunk."""
        if self.beyond_end is not None:
            estimate = bounds.choose(self.beyond_end, filler, estimate)
        shape = np.broadcast_shapes(*(self.values[axis].shape for axis in axes))
        return estimate.map(lambda x: np.broadcast_to(x, shape))

    def _contract(self, node: Node) -> Estimate:
        split, batch, row, column, term = self.part.axes
        zero = bounds.given(np.zeros(1, node.dtype))
        factors = [self.at(*read) for read in self.terms(node)]
        left, right = (
            self._spread(x, (split, batch, own, term), zero)
            for x, own in zip(factors, (row, column), strict=True)
        )
        left, right = left.map(lambda x: x[:, :, :, 0]), right.map(lambda x: x[:, :, 0])
        total = self._product(node, left, right)
        if isinstance(node.op, Attention) and node.op.banded:
            # A value that is not finite spoils only the rows whose kernel did not skip its term.
            total = _doubted(total, ~np.isfinite(right.value).all(-1)[:, :, None])
        return total.map(lambda x: x[..., None])

    def _reduce(self, node: Node, op: Reduce) -> Estimate:
        split, _, row, _, term = self.part.axes
        initial = [self.at(x, ZERO) for x in node.operands[len(node.operands) // 2 :]]
        terms = [
            self._spread(self.at(*read), (split, row, term), start)
            for read, start in zip(self.terms(node), initial, strict=True)
        ]
        if op.combiner.monoid == "add" and is_float(node.dtype):
            return sums.total(terms[0], node.dtype, self.tolerance.worst_case)
        if op.ordered:
            for number in range(op.chunk):
                initial = self._combine(
                    op.combiner, [*initial, *_columns(terms, slice(number, number + 1))]
                )
            return initial[op.which]
        # The combiner does not round, and every order gives the same.
        while (count := terms[0].value.shape[-1]) > 1:
            halves = (
                _columns(terms, slice(count // 2)),
                _columns(terms, slice((count + 1) // 2, None)),
            )
            joined = self._combine(op.combiner, [*halves[0], *halves[1]])
            middle = _columns(terms, slice(count // 2, (count + 1) // 2))
            terms = list(map(bounds.beside, joined, middle)) if count % 2 else joined
        return self._combine(op.combiner, [*initial, *terms])[op.which]

    def _combine(self, combiner: Graph, arguments: Sequence[Estimate]) -> list[Estimate]:
        values = dict(zip(combiner.parameters, arguments, strict=True))
        for node in combiner.nodes:
            if isinstance(node.op, Elementwise):
                operands = [values[x] for x in node.operands]
                source = node.operands[-1].dtype
                values[node] = bounds.apply(
                    node.op.name, operands, source, node.dtype, self.tolerance.ulps
                )
            elif isinstance(node.op, Constant):
                values[node] = bounds.given(node.values)
        shape = np.broadcast_shapes(*(x.value.shape for x in arguments))
        return [values[x].map(lambda v: np.broadcast_to(v, shape)) for x in combiner.results]

    def _scatter(self, node: Node, op: Scatter) -> Expectation:
        base, row_numbers, updates = node.operands
        point = self.part.axes.row.index
        shape = self.positions(point).shape

        def table(estimate: Estimate) -> Estimate:
            return estimate.map(lambda x: np.broadcast_to(x, shape).reshape(-1, op.width))

        numbers = table(self.at(row_numbers, point // op.width))
        rows, astray = numbers.value[:, 0], _any(numbers.error)
        heads = np.flatnonzero(np.r_[True, rows[1:] != rows[:-1]])
        lengths = np.diff(np.r_[heads, len(rows)])
        kept = (rows[heads] >= 0) & (rows[heads] < node.size // op.width)
        addresses = rows[heads[kept], None].astype(np.int64) * op.width + np.arange(op.width)
        assert isinstance(base.op, Parameter)
        result = bounds.given(self.inputs[base.op.number][addresses])
        new = table(self.at(updates, point))
        if op.combiner.monoid == "add":

            def summed(x: Array) -> Any:
                return np.add.reduceat(x, heads, dtype=x.dtype)[kept]

            exact = result.value + summed(new.value)
            inherited = result.bound + (0.0 if new.error is None else summed(new.error))
            if not is_float(node.dtype):
                return Expectation(addresses, Estimate(exact, np.asarray(inherited)), astray)
            squares = sums.squared(result.value, node.dtype)
            squares = squares + summed(sums.squared(new.value, node.dtype))
            whole = self.tolerance.worst_case and sums.is_whole(new.value).all()
            whole = whole and sums.is_whole(result.value)
            terms = sums.Terms(exact, squares, inherited, lengths[kept, None] + 1, whole)
            estimate = sums.bounded_sum(terms, node.dtype, self.tolerance.worst_case)
            return Expectation(addresses, estimate, astray)
        value, error = result.value.copy(), np.zeros(addresses.shape) + result.bound
        active, heads, lengths = np.arange(len(addresses)), heads[kept], lengths[kept]
        for step in range(lengths.max(initial=0)):
            active = active[lengths[active] > step]
            taken = heads[active] + step
            arguments = [Estimate(value[active], error[active]), new.map(lambda x: x[taken])]  # noqa: B023
            (combined,) = self._combine(op.combiner, arguments)
            value[active], error[active] = combined.value, combined.bound
        return Expectation(addresses, Estimate(value, error), astray)


def _any(doubt: Any) -> bool:
    return doubt is not None and bool(np.any(doubt))


def _columns(estimates: Sequence[Estimate], kept: slice) -> list[Estimate]:
    return [estimate.map(lambda x: x[..., kept]) for estimate in estimates]


def _doubted(estimate: Estimate, doubt: Any) -> Estimate:
    return (
        estimate
        if doubt is None
        else Estimate(estimate.value, np.where(doubt > 0, np.inf, estimate.bound))
    )
