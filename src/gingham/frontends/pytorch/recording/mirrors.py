"""Knows the values of indices on the host, so that one out of range raises at once, as on the CPU.

Labels and tokens come from the host, and pass through a few small operations on their way to a lookup or a
loss. So an uploaded storage of integers keeps a copy of itself: its **mirror**. A small operation that makes
integers from mirrored storages gives its results mirrors too, which torch's CPU computes only if a check
asks. An index that has passed needs no guard on the device, and no wait for that guard's answer. Nor
does the script wait, if it asks for one such number.
"""

import contextlib
import functools
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch

from gingham.base.dtypes import Array
from gingham.engine.comparison import RefusedError
from gingham.frontends.pytorch.comparing.replay import run_step
from gingham.frontends.pytorch.compiling.plans import Plan
from gingham.frontends.pytorch.host import unseen
from gingham.frontends.pytorch.storage import DTYPES, Cell, Mirror, bytes_of

LARGEST_INDICES, LARGEST_OTHER = 64 << 20, 64 << 10
"""Bytes. A small array of another type may yet be converted to indices, or mask them."""
DEEPEST = 48
"""Operations behind a mirror that has not been computed. It ends a counter's endless chain."""


def of_upload(data: Array, dtype: torch.dtype) -> Mirror | None:
    if data.nbytes > (LARGEST_INDICES if dtype in (torch.int32, torch.int64) else LARGEST_OTHER):
        return None
    kept = data.copy()
    return Mirror(lambda: kept)


def _follow(
    plan: Plan, slots: Sequence[int], numbers: Sequence[Any], read: dict[int, Mirror], wanted: int
) -> Array | None:
    """None if the CPU refuses this operation, or one behind it."""
    storages, written = {}, plan.written(slots)
    with unseen(), contextlib.suppress(RefusedError):
        for slot, mirror in read.items():
            if (data := mirror.data()) is None:
                return None
            storages[slot] = torch.from_numpy(data.copy() if slot in written else data)
        run_step(plan, slots, iter(numbers), storages)
        return bytes_of(storages[wanted])
    return None


def derive(
    plan: Plan, known: Sequence[Mirror | None], slots: Sequence[int], numbers: Sequence[Any]
) -> list[Mirror]:
    """For each storage that the operation writes, if all that it reads has a mirror."""
    read = {}
    for mirror, slot in list(zip(known, slots, strict=False))[plan.ignores_first :]:
        if mirror is None or mirror.depth >= DEEPEST:
            return []
        read[slot] = mirror
    depth = 1 + max((x.depth for x in read.values()), default=0)
    recipes = (
        functools.partial(_follow, plan, slots, numbers, read, x) for x in plan.written(slots)
    )
    return [Mirror(x, depth) for x in recipes]


def check(plan: Plan, cells: Sequence[Cell], numbers: Sequence[Any]) -> bool:
    """Raises torch's error for an index out of range. False if only the device can tell."""
    offsets = [x for place, x in enumerate(numbers) if place not in plan.scalars]
    is_settled = plan.has_only_limits
    for cell, (low, high, ignored, (kind, text, extent)) in plan.limits:
        if (mirror := cells[cell].mirror) is None or (data := mirror.data()) is None:
            is_settled = False
            continue
        shape, strides, dtype, *_ = plan.operands[cell]
        size = dtype.itemsize
        distinct = [n if step else 1 for n, step in zip(shape, strides, strict=True)]
        x = np.ndarray(
            distinct, DTYPES[dtype], data, offsets[cell] * size, [n * size for n in strides]
        )
        if not low <= x.min() <= x.max() <= high:
            faults = x[((x < low) | (x > high)) & (x != ignored)]
            if faults.size:
                raise kind(text.format(faults[0], size=extent))
    return is_settled
