"""Reads and writes at positions that are data. An index out of range is an error, as on the CPU."""

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from gingham.base.dtypes import I32, I64, is_float
from gingham.base.errors import NotOnDeviceError
from gingham.base.target import LARGEST_32_BIT
from gingham.frontends.pytorch.rules.table import (
    AtenOp,
    Complaint,
    Limit,
    Value,
    at_least_1d,
    cast,
    linear_rule,
    promoted,
    require_alike,
    rule,
    wide,
)
from gingham.graph.index import ZERO, flatten
from gingham.graph.lowering import scatter as scattering
from gingham.graph.lowering.indexing import Indexing, take_along
from gingham.graph.lowering.reductions import identity, monoid, running_totals
from gingham.graph.sizes import upper_bound
from gingham.graph.tensor import (
    Function,
    Shape,
    Tensor,
    broadcast_shapes,
    coordinates,
    from_index,
    full,
    scalar,
    where,
)

COMBINERS = {"add": "add", "sum": "add", "mean": "add", "multiply": "multiply", "prod": "multiply"}
COMBINERS |= {"amax": "maximum", "amin": "minimum"}


def _replace(_: Tensor, new: Tensor) -> list[Tensor]:
    return [new]


def checked(
    op: AtenOp,
    index: Tensor,
    x: Tensor,
    dim: int,
    kind: type[Exception] = IndexError,
    wraps: bool = False,
) -> Tensor:
    """As a position on that axis. If it `wraps`, a negative one counts from the end."""
    if index.dtype not in (I32, I64):
        raise NotOnDeviceError(f"its indices are {index.dtype}")
    extent = x.shape[dim]
    text = f"index {{}} is out of bounds for dimension {dim % x.rank} with size {{size}}"
    op.confine(index, Limit(-extent * wraps, extent - 1, None, Complaint(kind, text, extent)))
    index = index.astype(I32 if x.size < LARGEST_32_BIT else I64)
    return where(index < 0, index + extent, index) if wraps else index


def take_rows(table: Tensor, rows: Tensor) -> Tensor:
    """Along its first axis."""
    width, shape = math.prod(table.shape[1:]), (*rows.shape, *table.shape[1:])
    if not table.size or not rows.size:
        return full(shape, 0, table.dtype)
    spread = rows.reshape(rows.size, 1).broadcast((rows.size, width))
    return take_along(table.reshape(table.shape[0], width), spread, 0).reshape(*shape)


def put_rows(table: Tensor, rows: Tensor, updates: Tensor, combine: Function) -> Tensor:
    """A row out of range is dropped."""
    width, work = math.prod(table.shape[1:]), table if combine is _replace else wide(table)
    if not table.size or not rows.size:
        return table
    (result,) = scattering.scatter(
        [work.reshape(table.shape[0], width)],
        rows.reshape(rows.size),
        [updates.astype(work.dtype).reshape(rows.size, width)],
        Indexing([1], [0], [], [], [0], 1),
        combine,
    )
    return result.astype(table.dtype).reshape(*table.shape)


def _reduced(table: Tensor, rows: Tensor, updates: Tensor, how: str, includes_own: bool) -> Tensor:
    name, table = COMBINERS[how], wide(table)
    if not includes_own:
        table = put_rows(
            table, rows, full(updates.shape, identity(name, table.dtype), table.dtype), _replace
        )
    result = put_rows(table, rows, updates, monoid(name))
    if how != "mean":
        return result
    if not is_float(table.dtype):
        raise NotOnDeviceError("it averages integers")
    counts = full(table.shape[:1], includes_own, table.dtype)
    counts = put_rows(counts, rows, full(rows.shape, 1, table.dtype), monoid("add"))
    return result / where(counts.eq(0), 1, counts).broadcast(table.shape, [0])


# Whole slices


@rule()
def embedding(op: AtenOp, table: Tensor, index: Tensor, *options: Any) -> Tensor:
    return take_rows(table, checked(op, index, table, 0))


@rule()
def embedding_dense_backward(
    op: AtenOp, g: Tensor, index: Tensor, count: int, padding: int, by_frequency: bool
) -> Tensor:
    rows, g = where(index.eq(padding), -1, index.astype(I32)), wide(g)
    zeros = full(op.shape, 0, g.dtype)
    if by_frequency:
        return _reduced(zeros, rows, g, "mean", includes_own=False)
    return put_rows(zeros, rows, g, monoid("add"))


def _slices(
    op: AtenOp, x: Tensor, dim: int, index: Tensor, wraps: bool = False
) -> tuple[Tensor, Tensor]:
    """It with that axis first, and the rows."""
    x = at_least_1d(x)
    return x.move_axis(dim, 0), checked(op, at_least_1d(index), x, dim, wraps=wraps)


@linear_rule()
def index_select(op: AtenOp, x: Tensor, dim: int, index: Tensor) -> Tensor:
    return take_rows(*_slices(op, x, dim, index)).move_axis(0, dim)


@rule()
def index_add(
    op: AtenOp, x: Tensor, dim: int, index: Tensor, source: Tensor, alpha: Value
) -> Tensor:
    updates = at_least_1d(wide(source)).move_axis(dim, 0)
    updates *= cast(alpha, updates.dtype)
    return put_rows(*_slices(op, x, dim, index), updates, monoid("add")).move_axis(0, dim)


@linear_rule()
def index_copy(op: AtenOp, x: Tensor, dim: int, index: Tensor, source: Tensor) -> Tensor:
    updates = at_least_1d(source).move_axis(dim, 0)
    return put_rows(*_slices(op, x, dim, index), updates, _replace).move_axis(0, dim)


@rule()
def index_fill(op: AtenOp, x: Tensor, dim: int, index: Tensor, value: Value) -> Tensor:
    table, rows = _slices(op, x, dim, index, wraps=True)
    updates = cast(value, x.dtype).broadcast((rows.size, *table.shape[1:]))
    return put_rows(table, rows, updates, _replace).move_axis(0, dim)


@rule()
def index_reduce(
    op: AtenOp, x: Tensor, dim: int, index: Tensor, source: Tensor, *how: Any
) -> Tensor:
    updates = at_least_1d(source).move_axis(dim, 0)
    return _reduced(*_slices(op, x, dim, index), updates, *how).move_axis(0, dim)


# Single elements


@linear_rule()
def gather(op: AtenOp, x: Tensor, dim: int, index: Tensor, sparse: bool) -> Tensor:
    x = at_least_1d(x)
    return take_along(x, checked(op, at_least_1d(index), x, dim, RuntimeError), dim)


def _scattered(
    op: AtenOp, x: Tensor, dim: int, index: Tensor, source: Value, put: Callable[..., Tensor]
) -> Tensor:
    """`put` takes a table, rows and updates. Where the index is expanded, whole rows move as one."""
    if not index.size:
        return x
    strides, x, index = op.strides.get(id(index), ()), at_least_1d(x), at_least_1d(index)
    dim %= x.rank
    dtype = checked(op, index, x, dim, RuntimeError).dtype
    expanded = (axis for axis, step in enumerate(strides) if step == 0 and axis != dim)
    columns = [axis for axis in expanded if index.shape[axis] == x.shape[axis]]
    outer = x.other_axes(*columns)
    places = index.slice(*(slice(1 if a in columns else n) for a, n in enumerate(index.shape)))
    places, extents = places.reshape(*index.extents(outer)).astype(dtype), x.extents(outer)
    others = [
        ZERO if a == dim else at for a, at in zip(outer, coordinates(places.shape), strict=True)
    ]
    rows = from_index(places.shape, flatten(others, extents), dtype)
    rows += places * math.prod(extents[outer.index(dim) + 1 :])
    updates = cast(source, x.dtype)
    updates = (
        updates.slice(*map(slice, index.shape)) if updates.rank else updates.broadcast(index.shape)
    )
    order = *outer, *columns
    table = x.transpose(*order).reshape(math.prod(extents), math.prod(x.extents(columns)))
    result = put(table, rows, updates.transpose(*order))
    return result.reshape(*x.extents(order)).broadcast(x.shape, order)


@rule()
def scatter(op: AtenOp, x: Tensor, dim: int, index: Tensor, source: Value, how: str = "") -> Tensor:
    combine = monoid(COMBINERS[how]) if how else _replace
    return _scattered(op, x, dim, index, source, functools.partial(put_rows, combine=combine))


@linear_rule()
def scatter_add(op: AtenOp, x: Tensor, dim: int, index: Tensor, source: Tensor) -> Tensor:
    return scatter(op, x, dim, index, source, "add")


@rule()
def scatter_reduce(
    op: AtenOp, x: Tensor, dim: int, index: Tensor, source: Tensor, how: str, includes_own: bool
) -> Tensor:
    put = functools.partial(_reduced, how=how, includes_own=includes_own)
    return _scattered(op, x, dim, index, source, put)


@linear_rule()
def take(op: AtenOp, x: Tensor, index: Tensor) -> Tensor:
    return take_rows(flat := x.reshape(x.size), checked(op, index, flat, 0, wraps=True))


@linear_rule()
def put(op: AtenOp, x: Tensor, index: Tensor, source: Tensor, accumulates: bool) -> Tensor:
    rows = checked(op, index, flat := x.reshape(x.size), 0, wraps=True)
    return put_rows(flat, rows, source, monoid("add") if accumulates else _replace)


@rule()
def masked_scatter(op: AtenOp, x: Tensor, mask: Tensor, source: Tensor) -> Tensor:
    require_alike(x, source)
    chosen = mask.broadcast(op.shape).reshape(math.prod(op.shape))
    (counts,) = running_totals([chosen.astype(I32)], [scalar(0, I32)], monoid("add"))
    op.forbid(
        counts > source.size,
        counts,
        RuntimeError,
        "The mask has {} ones, more than the source has elements",
    )
    values = take_rows(source.reshape(source.size), counts - 1).reshape(*op.shape)
    return where(chosen.reshape(*op.shape), values, x)


# NumPy's advanced indexing


class _Selection(NamedTuple):
    table: Tensor
    """The indexed axes are joined into its first."""
    rows: Tensor
    order: list[int]
    """The table's axes before they were joined."""
    before: int
    """So many of the result's axes come before those of the rows."""

    @classmethod
    def of(cls, op: AtenOp, x: Tensor, indices: Sequence[Tensor | None]) -> "_Selection":
        given = {axis: index for axis, index in enumerate(indices) if index is not None}
        shape: Shape = broadcast_shapes(*(index.shape for index in given.values()))
        rows = None
        for axis, index in given.items():
            index = index if math.prod(shape) else full(shape, 0, I64)
            place = checked(op, index, x, axis, wraps=True)
            rows = place if rows is None else rows * x.shape[axis] + place
        assert rows is not None
        others = x.other_axes(*given)
        table = x.transpose(*given, *others).reshape(
            math.prod(x.extents(given)), *x.extents(others)
        )
        are_adjacent = max(given) - min(given) == len(given) - 1
        return cls(table, rows, [*given, *others], min(given) * are_adjacent)

    @property
    def result_order(self) -> list[int]:
        count = self.rows.rank
        others = range(count, count + self.table.rank - 1)
        return [*others[: self.before], *range(count), *others[self.before :]]


@linear_rule("index _unsafe_index")
def index_(op: AtenOp, x: Tensor, indices: list[Tensor | None]) -> Tensor:
    chosen = _Selection.of(op, x, indices)
    return take_rows(chosen.table, chosen.rows).transpose(*chosen.result_order)


@linear_rule("index_put _index_put_impl _unsafe_index_put")
def index_put(
    op: AtenOp,
    x: Tensor,
    indices: list[Tensor | None],
    values: Value,
    accumulates: bool,
    *rest: Any,
) -> Tensor:
    if isinstance(values, Tensor):
        require_alike(x, values)
    chosen, values = _Selection.of(op, x, indices), cast(values, x.dtype)
    order, plain = chosen.result_order, (*chosen.rows.shape, *chosen.table.shape[1:])
    shape = tuple(plain[axis] for axis in order)
    values = values.reshape(*values.shape[max(values.rank - len(shape), 0) :])
    if broadcast_shapes(shape, values.shape) != shape:
        raise NotOnDeviceError("its values have another shape")
    updates = values.broadcast(shape).broadcast(plain, order)
    table = put_rows(chosen.table, chosen.rows, updates, monoid("add") if accumulates else _replace)
    return table.reshape(*x.extents(chosen.order)).broadcast(x.shape, chosen.order)


# Searching


@rule("searchsorted.Tensor searchsorted.Scalar")
def searchsorted(
    _: AtenOp,
    edges: Tensor,
    values: Value,
    narrow: bool,
    right: bool,
    side: str | None,
    order: Tensor | None,
) -> Tensor:
    """A binary search, unrolled."""
    dtype, length = promoted(edges, values), edges.shape[-1]
    edges, values = wide(edges.astype(dtype)), wide(cast(values, dtype))
    edges = edges if order is None else take_along(edges, order, -1)
    values = values.reshape(values.size) if edges.rank == 1 else values
    low = full(values.shape, 0, I32)
    for level in reversed(range(upper_bound(length).bit_length())):
        edge = take_along(edges, low + ((1 << level) - 1), -1)
        is_past = ~(edge > values) if right or side == "right" else ~(edge >= values)
        low = where(is_past & (low + (1 << level) <= length), low + (1 << level), low)
    return low


@rule()
def bucketize(op: AtenOp, values: Value, edges: Tensor, narrow: bool, right: bool) -> Tensor:
    return searchsorted(op, edges, values, narrow, right, None, None)
