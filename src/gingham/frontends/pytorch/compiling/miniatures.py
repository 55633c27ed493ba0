"""Smaller copies of a large operation, for torch's CPU to run in a moment.

Each extent above a few is replaced by a small one wherever it occurs, in a shape or as an integer argument.
Extents are often related: an image is twice its strided result, or two more than its unpadded one, and
channels are a multiple of the groups. So one that is nearly a multiple of a smaller one stays so. For
a convolution's gradient at batch 32,

    28 -> 5    32 -> 5 + 4    56 -> 2 * 5    64 -> 2 * 9

That is a guess, and torch's CPU may refuse it. Plainer guesses follow.
"""

import itertools
import math
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch

from gingham.frontends.pytorch.compiling.plans import LARGEST_ON_CPU, Plan
from gingham.frontends.pytorch.compiling.signatures import Signature
from gingham.frontends.pytorch.private import Tensor
from gingham.frontends.pytorch.storage import Layout, new_tensor

FEW, NEAR = 8, 4
LARGEST = 1 << 21
"""Elements in an operand of a miniature."""
Extents = Callable[[int, int], int]
"""Takes an extent and its axis, which is -1 for an integer argument."""


def of(plan: Plan, numbers: Sequence[Any]) -> Iterator[tuple[Signature, Sequence[Any]]]:
    """Each with its numbers. An operation that is small already comes first itself."""
    if plan.size <= LARGEST_ON_CPU:
        yield plan.signature, numbers
    operator, unused = plan.operator, iter(numbers)

    def tensor(layout: Layout, _: str) -> Layout:
        next(unused)
        return layout

    def number(kind: Any) -> Any:
        x = next(unused)
        return x if isinstance(kind, type) else torch.tensor(x, dtype=kind, device="cpu")

    arguments, options = operator.call_of(plan.signature, tensor, number)
    if operator.is_parallel:
        arguments = [x[:2] if isinstance(x, list) else x for x in arguments]
    leaves = [y for x in (*arguments, *options.values()) for y in (x if type(x) is list else [x])]
    layouts = [x for x in leaves if isinstance(x, Layout)]
    extents = [n for x in layouts for n in x.shape]
    if any(x and math.prod(x.shape) > LARGEST_ON_CPU for x in plan.results):
        extents += [x for x in leaves if type(x) is int]
    counts = [x for x in leaves if type(x) is int and FEW < x < max(extents, default=0)]
    for change in _guesses(layouts, sorted({*extents, *counts})):
        if all(math.prod(_resized(x, change).shape) <= LARGEST for x in layouts):
            small = [_changed(x, change) for x in arguments]
            named = {key: _changed(x, change) for key, x in options.items()}
            if _is_consistent(operator.name, small):
                own: list[Any] = []
                yield operator.signature(small, named, [], own), own


def _guesses(layouts: Sequence[Layout], extents: Sequence[int]) -> Iterator[Extents]:
    for near in (0, NEAR):
        table = _table(extents, near)
        yield lambda n, _, table=table: table.get(n, n)  # type: ignore[misc]
    # Only the channels and the batch.
    leading = _table(sorted({n for x in layouts for n in x.shape[:2]}), 0)
    yield lambda n, axis: leading.get(n, n) if axis < 2 else n
    batch = layouts[0].shape[:1] if layouts else ()
    yield lambda n, axis: 2 if axis == 0 and (n,) == batch else n


def _table(extents: Sequence[int], near: int) -> dict[int, int]:
    """They come in ascending order."""
    table: dict[int, int] = {}
    fresh = itertools.cycle([5, 7, 6])

    def small(n: int) -> int:
        if n > FEW and n not in table:
            misses = {x: n - round(n / x) * x for x in reversed(table) if x < n}
            base = min(misses, key=lambda x: abs(misses[x]), default=0)
            is_related = base and abs(misses[base]) <= near
            table[n] = (
                small(round(n / base)) * table[base] + misses[base] if is_related else next(fresh)
            )
        return table.get(n, n)

    return {n: small(n) for n in extents}


def _resized(layout: Layout, change: Extents) -> Layout:
    """Its axes keep their order in memory, and a broadcast stays one."""
    shape = [change(n, axis) for axis, n in enumerate(layout.shape)]
    strides, step = [0] * len(shape), 1
    for axis in sorted(range(len(shape)), key=lambda axis: (layout.strides[axis], -axis)):
        if layout.strides[axis]:
            strides[axis], step = step, step * max(shape[axis], 1)
    return Layout.fitting(shape, strides, layout.dtype)


def _changed(x: Any, change: Extents) -> Any:
    if isinstance(x, Layout):
        return new_tensor(_resized(x, change))
    if isinstance(x, list):
        return [_changed(y, change) for y in x]
    return change(x, -1) if type(x) is int else x


def _is_consistent(name: str, arguments: Sequence[Any]) -> bool:
    """The CPU's kernel takes the shape of a convolution's gradient on trust."""
    if name != "convolution_backward":
        return True
    g, x, weight = (_on_meta(y) for y in arguments[:3])
    try:
        return bool(torch.convolution(x, weight, None, *arguments[4:10]).shape == g.shape)
    except RuntimeError:
        return False


def _on_meta(x: Tensor) -> Tensor:
    return torch.empty(x.shape, device="meta")
