"""LU factorisation with partial pivoting, which serves `solve`, `inv` and `det`. It pivots as LAPACK does.

A narrow panel is factored one column after another: find the largest element, swap its row to the top, and
eliminate. A small matrix is one panel, and a whole batch of them takes each step together. In a large one, a
panel's swaps are then applied to the other columns, a triangular solve finishes its rows, and one product
updates the rest. Every trip works on the whole matrix, with masks, so that all have the same kernels.
"""

import math

from gingham.base.dtypes import I32, widened
from gingham.graph.lowering.contractions import contract
from gingham.graph.lowering.control import repeat
from gingham.graph.lowering.indexing import take_along
from gingham.graph.lowering.reductions import argmax
from gingham.graph.lowering.triangular import block_of, solve
from gingham.graph.tensor import Tensor, full, iota, scalar, where

PANEL = 32
MOST_UNROLLED = 8


def lu(a: Tensor) -> list[Tensor]:
    """Both factors in one matrix, the row that each step swapped, and the order of the rows."""
    *batch, height, width = a.shape
    count, steps = math.prod(batch), min(height, width)
    if not a.size:
        return [a, full((*batch, steps), 0, I32), iota((*batch, height), -1)]
    x = a.astype(widened(a.dtype)).reshape(count, height, width)
    if width <= 2 * PANEL:
        x, pivots, order = _factor_panel(x, scalar(0, I32), steps, height)
    else:
        x = x.pad(0, [(0, 0, 0), (0, -height % PANEL, 0), (0, -width % PANEL, 0)])
        x, pivots, order = _factor_in_panels(x, min(x.shape[1:]), height)
    return [
        x.slice(slice(count), range(height), range(width)).astype(a.dtype).reshape(*a.shape),
        pivots.slice_axis(1, range(steps)).reshape(*batch, steps),
        order.slice_axis(1, range(height)).reshape(*batch, height),
    ]


def _rows_at(x: Tensor, rows: Tensor) -> Tensor:
    return take_along(x, rows.broadcast((*rows.shape, x.shape[2]), [0, 1]), 1)


def _factor_panel(panel: Tensor, first: Tensor, steps: int, real: int) -> list[Tensor]:
    """Its first pivot belongs in the row `first`. Rows from `real` on are padding, and stay in place."""
    count, height, width = panel.shape

    def step(number: Tensor, x: Tensor, pivots: Tensor, order: Tensor) -> list[Tensor]:
        places, rows, columns = iota(order.shape, 1), iota(x.shape, 1), iota(x.shape, 2)
        top = first + number
        sizes = abs(block_of(x, 2, 1, number)).reshape(count, height)
        may_lead = places.eq(top) | ((places > top) & (places < real))
        chosen = argmax(where(may_lead, sizes, -1)).reshape(count, 1)
        sources = where(places.eq(top), chosen, where(places.eq(chosen), top, places))

        # Each is a gather of the panel's own shape, so none is stored, and a step is two launches.
        def element(row: Tensor, column: Tensor) -> Tensor:
            flat, addresses = (y.reshape(count, height * width) for y in (x, row * width + column))
            return take_along(flat, addresses, 1).reshape(*x.shape)

        best = chosen.broadcast(x.shape, [0, 1])
        source = where(rows.eq(top), best, where(rows.eq(best), top, rows))
        swapped, leading = element(source, columns), element(best, columns)
        column, pivot = element(source, number), element(best, number)
        multiples = where(pivot.eq(0), column, column / pivot)
        reduced = where(columns.eq(number), multiples, swapped - multiples * leading)
        return [
            where((rows > top) & (columns >= number), reduced, swapped),
            where(iota(pivots.shape, 1).eq(number), chosen, pivots),
            take_along(order, sources, 1),
        ]

    state = [panel, full((count, steps), 0, I32), iota((count, height), 1)]
    if steps > MOST_UNROLLED:
        return repeat(steps, step, state)
    for number in range(steps):
        state = step(scalar(number, I32), *state)
    return state


def _factor_in_panels(a: Tensor, steps: int, real: int) -> list[Tensor]:
    count, height, width = a.shape

    def tiled(x: Tensor, axis: int, extent: int) -> Tensor:
        """Repeated along an axis, which is then that long."""
        before, after = x.shape[:axis], x.shape[axis:]
        copies = x.reshape(*before, 1, *after).broadcast((*before, extent // PANEL, *after))
        return copies.reshape(*before, extent, *after[1:])

    def step(number: Tensor, x: Tensor, pivots: Tensor, order: Tensor) -> list[Tensor]:
        first, rows, columns = number * PANEL, iota(a.shape, 1), iota(a.shape, 2)
        panel = block_of(x, 2, PANEL, number)
        panel, own_pivots, sources = _factor_panel(panel, first, PANEL, real)
        swapped, top = _rows_at(x, sources), _rows_at(x, block_of(sources, 1, PANEL, number))
        upper = solve(block_of(panel, 1, PANEL, number), top, True, True, True)
        assert isinstance(upper, Tensor)
        rest = swapped - contract(panel, upper.transpose(0, 2, 1), x.dtype)
        right = where(
            rows < first, swapped, where(rows < first + PANEL, tiled(upper, 1, height), rest)
        )
        right = where(columns < first + PANEL, tiled(panel, 2, width), right)
        return [
            where(columns < first, swapped, right),
            where(iota(pivots.shape, 1) < first, pivots, tiled(own_pivots, 1, steps)),
            take_along(order, sources, 1),
        ]

    return repeat(steps // PANEL, step, [a, full((count, steps), 0, I32), iota((count, height), 1)])
