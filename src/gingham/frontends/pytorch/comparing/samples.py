"""Holds one operation's rule to torch's CPU, on made-up values and at a size that takes a moment.

This is for programs that are too large for the CPU to repeat. The rule's graph goes through the passes, and
the reference evaluates it, so nothing is built. The audit holds the device's kernels to that same reference.
"""

import functools
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np
import torch

from gingham.base.dtypes import BOOL, U8, Array, is_float
from gingham.base.settings import Settings
from gingham.checks.agreement import Agreement
from gingham.devices.host import HostDriver
from gingham.engine import local
from gingham.engine.comparison import RefusedError
from gingham.engine.engine import Engine
from gingham.frontends.pytorch.comparing.judging import Judge
from gingham.frontends.pytorch.comparing.replay import CpuReplay
from gingham.frontends.pytorch.compiling import miniatures, views
from gingham.frontends.pytorch.compiling.importer import import_trace
from gingham.frontends.pytorch.compiling.planner import new_plan
from gingham.frontends.pytorch.compiling.plans import Plan
from gingham.frontends.pytorch.compiling.scalars import ScalarPattern
from gingham.frontends.pytorch.compiling.signatures import Signature
from gingham.frontends.pytorch.compiling.traces import Trace
from gingham.frontends.pytorch.host import undisturbed
from gingham.runtime.report import Report

_passed: set[Signature] = set()
"""Miniatures. Many operations have the same one."""


def compare(plan: Plan, numbers: Sequence[Any]) -> Agreement | None:
    """None if the CPU cannot tell."""
    with undisturbed():
        for signature, given in miniatures.of(plan, numbers):
            if signature in _passed:
                return Agreement()
            small = plan if signature is plan.signature else new_plan(signature, given)
            if small is None or small.obstacle or small.size > miniatures.LARGEST:
                continue
            if found := _on_sample(small, given):
                _passed.update([] if found.divergence else [signature])
                return found
    return None


def _on_sample(plan: Plan, numbers: Sequence[Any]) -> Agreement | None:
    slots = tuple(range(len(plan.layouts)))
    inputs = slots[: len(plan.operands)]
    trace = Trace((plan,), (slots,), (False,), inputs, tuple(plan.written(slots)))
    replay, usable = CpuReplay(trace, numbers), None
    for given in _made_up(plan):
        try:
            results = replay(*given)
        except RefusedError:
            continue
        usable = given
        if all(np.isfinite(x).all() for x in results):
            break
    if usable is None:
        return None
    return Judge(trace, numbers, usable, None)(_by_reference(trace, numbers, usable))


def _made_up(plan: Plan) -> Iterator[list[Array]]:
    """Values of both signs, and then milder ones, for operators with a narrow domain."""
    random = np.random.default_rng(0)
    # The CPU takes some indices on trust, such as those of a gradient.
    extents = [n for x in plan.layouts if x.dtype.is_floating_point for n in x.shape]
    limits = {cell: limit.high + 1 for cell, limit in plan.limits}
    for is_mild in (False, True):
        given = []
        for cell, layout in enumerate(plan.operands):
            dtype, size = views.flat_type(layout)
            x: Array
            if is_float(dtype):
                x = random.uniform(0.1, 0.9, size) if is_mild else random.normal(size=size)
            elif dtype == BOOL:
                x = random.integers(is_mild, 2, size)
            else:
                count = max(limits.get(cell) or min(extents, default=2 if is_mild else 9), 1)
                x = random.integers(min(is_mild, count - 1), count, size)
            given.append(x.astype(dtype))
        if mend := CONDITIONS.get(plan.operator.name):
            mend(plan, given)
        yield given


def _choose_winners(plan: Plan, given: list[Array]) -> None:
    """A max pool's gradient needs places that lie in their windows."""
    arguments, _ = plan.operator.call_of(plan.signature, lambda x, _: x, lambda x: x)
    _, x, *window, places = arguments
    forward = getattr(torch.ops.aten, plan.operator.name.removesuffix("_backward"))
    whole = torch.from_numpy(given[-1])
    found = forward(torch.rand(x.shape, generator=torch.Generator(), device="cpu"), *window)[1]
    places.over(whole, 0).copy_(found)


def _sort_all(_: Plan, given: list[Array]) -> None:
    for x in given:
        x.sort()


def _fill_buffer(plan: Plan, given: list[Array]) -> None:
    """The CPU's kernel takes part of its answer from the forward pass."""
    _, x, buffer = (
        layout.over(torch.from_numpy(y.view(U8)), 0)
        for layout, y in zip(plan.operands, given, strict=True)
    )
    buffer.copy_(x.abs().neg().exp())


CONDITIONS: dict[str, Callable[[Plan, list[Array]], None]] = {
    "max_pool2d_with_indices_backward": _choose_winners,
    "max_pool3d_with_indices_backward": _choose_winners,
    "searchsorted": _sort_all,
    "bucketize": _sort_all,
    "log_sigmoid_backward": _fill_buffer,
}
"""For the operators whose operands cannot be just any numbers."""


@functools.cache
def _host() -> Engine:
    settings = Settings(check="off", cache_dir=local.engine().device.settings.cache_dir)
    return Engine(settings, HostDriver(), Report(None))


def _by_reference(trace: Trace, numbers: Sequence[Any], given: Sequence[Array]) -> list[Array]:
    host = _host()
    graph, interface = import_trace(trace, ScalarPattern(numbers, range(len(numbers))))
    executable = host.compile(graph, "")
    arguments = [given[x] for x in interface.inputs] + interface.scalars(numbers)
    made = host.call(executable, list(map(host.upload, arguments)))
    results = executable.program.results
    return [host.fetch(x, y.dtype, y.size) for x, y in zip(made, results, strict=True)]
