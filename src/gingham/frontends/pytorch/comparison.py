"""Repeats a trace with torch's own CPU kernels, and compares a program's first call with that."""

from __future__ import annotations

import functools
import itertools
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch

from gingham.base.dtypes import F32, U8, Array
from gingham.checks import agreement
from gingham.checks.agreement import Verdict
from gingham.checks.baseline import Divergence, epsilon, worst_pair
from gingham.checks.containment import contained
from gingham.engine import local
from gingham.frontends import notices
from gingham.frontends.pytorch import views
from gingham.frontends.pytorch.importer import Trace
from gingham.frontends.pytorch.places import Place, location_at
from gingham.frontends.pytorch.plans import call_with, undisturbed
from gingham.frontends.pytorch.private import Tensor
from gingham.frontends.pytorch.storage import DTYPES, Layout, bytes_of
from gingham.runtime.executable import Executable
from gingham.runtime.memory import Allocation

COMPARED = "programs compared with torch"
SECONDS_FOR_AN_OPERATION = 1e-4
HALF_SLOWDOWN = 30
"""Most processors have no arithmetic for halves."""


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


class _RefusedError(Exception):
    """Torch's CPU raises an error for these values, or has no kernel."""


class _Replay:
    def __init__(self, trace: Trace, numbers: Sequence[Any]) -> None:
        self.trace, self.numbers = trace, numbers
        self.layouts: dict[int, Layout] = {}
        """For each slot, that of its first use."""
        self.last_use: dict[int, int] = {}
        self.last_write: dict[int, int] = {}
        for step, (plan, slots) in enumerate(zip(trace.plans, trace.slots, strict=True)):
            for slot, layout in zip(
                slots, [*plan.operands, *filter(None, plan.results)], strict=True
            ):
                self.layouts.setdefault(slot, layout)
                self.last_use[slot] = step
            self.last_write |= dict.fromkeys(plan.written(slots), step)

    def fetch(self, values: Mapping[int, Allocation], slots: Sequence[int]) -> list[Array]:
        return [local.engine().fetch(values[x], *views.flat_type(self.layouts[x])) for x in slots]

    def __call__(self, *inputs: Array) -> list[Array]:
        storages = {
            slot: torch.tensor(x.view(U8), device="cpu")
            for slot, x in zip(self.trace.inputs, inputs, strict=True)
        }
        numbers, kept = iter(self.numbers), set(self.trace.outputs)

        def tensor(slots: Any, layout: Layout, offset: int) -> Tensor:
            if (slot := next(slots)) not in storages:
                storages[slot] = torch.zeros(layout.nbytes, dtype=torch.uint8, device="cpu")
            return layout.over(storages[slot], offset)

        for step, (plan, slots) in enumerate(zip(self.trace.plans, self.trace.slots, strict=True)):
            operand = functools.partial(tensor, iter(slots))
            try:
                with undisturbed():
                    returned = call_with(plan.signature, numbers, operand, "cpu", STABLE)
            except (RuntimeError, IndexError) as error:
                raise _RefusedError from error
            results = returned if isinstance(returned, tuple | list) else [returned]
            for layout, x in zip(plan.results, results, strict=False):
                if layout and (target := operand(layout, 0)).numel() == x.numel():
                    target.copy_(x.reshape(layout.shape))
            for slot in {x for x in slots if self.last_use[x] == step} - kept:
                del storages[slot]
        return [
            bytes_of(storages[x]).view(views.flat_type(self.layouts[x])[0])
            for x in self.trace.outputs
        ]


def on_cpu(
    trace: Trace, numbers: Sequence[Any], inputs: Mapping[int, Allocation]
) -> dict[int, Allocation]:
    replay = _Replay(trace, numbers)
    try:
        results = replay(*replay.fetch(inputs, trace.inputs))
    except _RefusedError as refusal:
        raise refusal.__cause__ or refusal from None
    return dict(zip(trace.outputs, map(local.engine().upload, results), strict=True))


@dataclass
class Call:
    trace: Trace
    numbers: Sequence[Any]
    places: Sequence[Place]
    inputs: Mapping[int, Allocation]
    executable: Executable
    arguments: Sequence[Allocation]
    results: list[Allocation]

    @functools.cached_property
    def precision(self) -> float:
        layouts = itertools.chain(*((*x.operands, *x.results) for x in set(self.trace.plans)))
        return max([epsilon(F32), *(epsilon(DTYPES[x.dtype]) for x in layouts if x)])

    @property
    def is_affordable(self) -> bool:
        """Torch's CPU stores every result, where the program has fused them away."""
        if (
            sum(x.nbytes for plan in self.trace.plans for x in plan.results if x)
            > agreement.MOST_BYTES
        ):
            return False
        work = self.executable.program.work * HALF_SLOWDOWN ** (self.precision > epsilon(F32))
        overhead = len(self.trace.plans) * SECONDS_FOR_AN_OPERATION + work / agreement.CPU_FLOPS
        return agreement.is_affordable(self.executable, overhead)

    def verdict(self) -> Verdict | None:
        """None if the CPU cannot tell. Under a loss scaler, overflow depends on where each side rounds."""
        trace, replay = self.trace, _Replay(self.trace, self.numbers)

        def judged() -> Verdict | None:
            got = replay.fetch(dict(zip(trace.outputs, self.results, strict=False)), trace.outputs)
            if not all(np.isfinite(x).all() for x in (*got, *baseline.results)) and trace.unwatched:
                return None
            # The CPU may overflow on its way to a result that exists.
            got = [
                np.where(np.isfinite(y), x, y) for x, y in zip(got, baseline.results, strict=True)
            ]
            return agreement.judge(got, olds, baseline, self.precision, explain)

        def explain(number: int, got: Array, want: Array) -> Divergence:
            step, (ours, theirs) = replay.last_write[trace.outputs[number]], worst_pair(got, want)
            location = location_at(trace.plans[step].operator.name, self.places[step])
            message = (
                f"after {location}, gingham has {ours} where torch has {theirs}. The fault is in "
                "gingham's translation, and not in the device. Please report this"
            )
            return Divergence(location.layer, location.source, message)

        given = dict(zip(trace.inputs, replay.fetch(self.inputs, trace.inputs), strict=True))
        try:
            baseline = agreement.baseline_for(replay, list(given.values()), self.precision)
            # What starts from nothing, as Adam's moments do, counts as a variable too.
            olds = [
                given.get(x, np.zeros_like(y))
                for x, y in zip(trace.outputs, baseline.results, strict=True)
            ]
            if (verdict := judged()) and verdict.divergence:
                # A kernel that is wrong only now and then must not be taken for a wrong translation.
                local.engine().distrust(self.executable)
                self.results = local.engine().call(self.executable, self.arguments)
                verdict = judged()
        except _RefusedError:
            return None
        return verdict


def agrees(call: Call) -> bool:
    """Unless torch's CPU clearly does otherwise."""
    engine = local.engine()
    asked = engine.observer.wants_verdict(call.executable)
    if not (asked or (engine.device.checked and call.is_affordable)):
        return True
    if (verdict := contained(call.verdict, engine.report)) is None:
        return True
    engine.report.counts[COMPARED] += 1
    if asked:
        engine.observer.take_verdict(engine, call.executable, *verdict)
    if verdict.divergence:
        notices.stays_on_cpu("torch", call.executable.name, verdict.divergence.message)
    return not verdict.divergence
