"""Factorisations and solutions of linear systems. Each reports failure in `info`, as LAPACK does."""

from gingham.base.dtypes import I32
from gingham.base.errors import NotOnDeviceError
from gingham.frontends.pytorch.rules.table import AtenOp, rule
from gingham.graph.lowering import pivoting, triangular
from gingham.graph.lowering.control import repeat
from gingham.graph.lowering.indexing import take_along
from gingham.graph.lowering.reductions import total
from gingham.graph.tensor import Tensor, coordinates, iota, where


def _diagonal(x: Tensor) -> Tensor:
    shape = (*x.shape[:-2], min(x.shape[-2:]))
    return x.read_at(shape, [*coordinates(shape), coordinates(shape)[-1]])


def _first(holds: Tensor) -> Tensor:
    """Along the last axis, counted from 1. It is 0 if there is none."""
    beyond = holds.shape[-1] + 1
    first = total(where(holds, iota(holds.shape, -1) + 1, beyond), [holds.rank - 1], "minimum")
    return where(first >= beyond, 0, first).astype(I32)


def _solved(a: Tensor, b: Tensor, left: bool, lower: bool, is_unit: bool = False) -> Tensor:
    x = triangular.solve(a.broadcast((*b.shape[:-2], *a.shape[-2:])), b, left, lower, is_unit)
    assert isinstance(x, Tensor)
    return x


@rule()
def linalg_solve_triangular(
    op: AtenOp, a: Tensor, b: Tensor, upper: bool, left: bool, is_unit: bool
) -> Tensor:
    return _solved(a, b.broadcast(op.shape), left, not upper, is_unit)


@rule()
def cholesky_solve(op: AtenOp, b: Tensor, factor: Tensor, upper: bool) -> Tensor:
    lower = factor.move_axis(-1, -2) if upper else factor
    halfway = _solved(lower, b.broadcast(op.shape), True, True)
    return _solved(lower.move_axis(-1, -2), halfway, True, False)


@rule()
def linalg_lu_factor_ex(op: AtenOp, a: Tensor, pivots: bool, checks: bool) -> list[Tensor]:
    if not (pivots and a.size):
        raise NotOnDeviceError
    factors, swaps, _ = pivoting.lu(a)
    info = _first(_diagonal(factors).eq(0))
    if checks:
        op.forbid(
            info > 0,
            info,
            RuntimeError,
            "The matrix is singular, since diagonal element {} of U is zero",
        )
    return [factors, swaps + 1, info]


@rule()
def order_of_rows(op: AtenOp, swaps: Tensor, height: int) -> Tensor:
    """Each row follows the exchanges backwards, to where it began."""
    steps = swaps.shape[-1]

    def undo(count: Tensor, rows: Tensor) -> list[Tensor]:
        here = (steps - 1) - count
        other = take_along(swaps, here.broadcast(op.shape), -1) - 1
        return [where(rows.eq(here), other, where(rows.eq(other), here, rows))]

    return repeat(steps, undo, [iota(op.shape, -1)])[0]


@rule()
def cholesky_factor(_: AtenOp, a: Tensor) -> list[Tensor]:
    factor = triangular.cholesky(a, lower=True)
    assert isinstance(factor, Tensor)
    succeeds = total(_diagonal(factor) > 0, range(a.rank - 1), "and").reshape()
    return [where(succeeds, factor, 0), succeeds]
