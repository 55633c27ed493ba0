"""Runs recorded operations with torch's own CPU kernels."""

import contextlib
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np
import torch

from gingham.base.dtypes import U8, Array
from gingham.engine.comparison import RefusedError
from gingham.frontends.pytorch import private
from gingham.frontends.pytorch.compiling import views
from gingham.frontends.pytorch.compiling.plans import Plan, call_with
from gingham.frontends.pytorch.compiling.traces import Trace
from gingham.frontends.pytorch.host import on_one_thread, undisturbed
from gingham.frontends.pytorch.private import Tensor
from gingham.frontends.pytorch.storage import Layout, bytes_of

LARGEST_ON_ONE_THREAD = 1 << 20


def _sort(x: Tensor, dim: int = -1, descending: bool = False, stable: object = None) -> Any:
    return x.sort(dim=dim, descending=descending, stable=True)


def _ranked(x: Tensor, first: int, count: int, dim: int, descending: bool) -> list[Tensor]:
    return [torch.atleast_1d(y).narrow(dim, first, count) for y in _sort(x, dim, descending)]


STABLE: dict[str, Callable[..., Any]] = {
    "sort": _sort,
    "topk": lambda x, k, dim=-1, largest=True, _=True: _ranked(x, 0, k, dim, largest),
    "kthvalue": lambda x, k, dim=-1, _=False: _ranked(x, k - 1, 1, dim, False),
}
"""Torch may put ties in any order, and gingham keeps theirs."""


def run_step(
    plan: Plan,
    slots: Sequence[int],
    numbers: Iterator[Any],
    storages: dict[int, Tensor],
    exactly: bool = False,
) -> None:
    """`storages` has bytes, and one that it lacks is zeros. The caller is `unseen`.

    To compute `exactly` is to do so on contiguous copies in float64, and then to round once.
    """
    unused, operands = iter(slots), list[tuple[Tensor, Tensor]]()

    def stored(layout: Layout, offset: int) -> Tensor:
        if (slot := next(unused)) not in storages:
            storages[slot] = torch.from_numpy(np.zeros(layout.nbytes, U8))
        return layout.over(storages[slot], offset)

    def copied(layout: Layout, offset: int) -> Tensor:
        x = stored(layout, offset)
        is_inexact = x.is_floating_point() or x.is_complex()
        dtype = torch.promote_types(x.dtype, torch.float64) if is_inexact else x.dtype
        operands.append((x, x.to(dtype, copy=True, memory_format=torch.contiguous_format)))
        return operands[-1][1]

    try:
        returned = call_with(plan.signature, numbers, copied if exactly else stored, "cpu", STABLE)
    except (RuntimeError, IndexError, ValueError) as error:
        raise RefusedError from error
    for cell in plan.writes if exactly else ():
        Tensor.copy_(*operands[cell])
    results = returned if isinstance(returned, tuple | list) else [returned]
    taken = {storages[x].data_ptr() for x in slots[: len(plan.operands)]}
    for layout, x in zip(plan.results, results, strict=False):
        if layout and _can_stand_for(x, layout) and x.untyped_storage().data_ptr() not in taken:
            storages[next(unused)] = torch.from_numpy(bytes_of(x))
            taken.add(x.untyped_storage().data_ptr())
        elif layout and (target := stored(layout, 0)).numel() == x.numel():
            target.copy_(x.reshape(layout.shape))


def _can_stand_for(x: Tensor, layout: Layout) -> bool:
    is_plain = not (x.is_conj() or x.is_neg() or x.storage_offset() or private.is_zero(x))
    return is_plain and Layout.of(x) == layout and x.untyped_storage().nbytes() == layout.nbytes


class CpuReplay:
    """A function from a trace's inputs to its outputs, each a flat array."""

    def __init__(self, trace: Trace, numbers: Sequence[Any], exactly: bool = False) -> None:
        self.trace, self.numbers, self.exactly = trace, numbers, exactly
        self.layouts: dict[int, Layout] = {}
        """For each slot, that of its first use."""
        self.last_use: dict[int, int] = {}
        self.last_write: dict[int, int] = {}
        for step, (plan, slots) in enumerate(zip(trace.plans, trace.slots, strict=True)):
            for slot, layout in zip(slots, plan.layouts, strict=True):
                self.layouts.setdefault(slot, layout)
                self.last_use[slot] = step
            self.last_write |= dict.fromkeys(plan.written(slots), step)

    def __call__(self, *inputs: Array) -> list[Array]:
        trace, numbers, kept = self.trace, iter(self.numbers), set(self.trace.outputs)
        is_small = all(x.size <= LARGEST_ON_ONE_THREAD for x in trace.plans)
        with undisturbed(), on_one_thread() if is_small else contextlib.nullcontext():
            storages = {
                slot: torch.from_numpy(np.array(x.view(U8), copy=slot in self.last_write))
                for slot, x in zip(trace.inputs, inputs, strict=True)
            }
            for step, (plan, slots) in enumerate(zip(trace.plans, trace.slots, strict=True)):
                run_step(plan, slots, numbers, storages, self.exactly)
                for slot in {x for x in slots if self.last_use[x] == step} - kept:
                    del storages[slot]
            return [
                bytes_of(storages[x]).view(views.flat_type(self.layouts[x])[0])
                for x in trace.outputs
            ]
