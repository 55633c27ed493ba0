"""Compares a program's first call with torch's own CPU kernels.

A program that the CPU can repeat in a few seconds is compared whole, on its real values. Of any other, each
distinct operation is compared alone, on `samples`. What neither way can judge is named in the summary.

A difference proves little by itself. One last bit can decide a later test for equality, and made-up values can
break an operator's conditions. So the suspects are then run one at a time, and each is compared on the very
operands that it had. Only an operation that is wrong there goes to the CPU. If none is, and a whole program's
difference has gone, the fault is in its fusion.
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch

from gingham.base.dtypes import F32, Array
from gingham.base.files import source_digest
from gingham.base.messages import say
from gingham.checks import agreement
from gingham.checks.agreement import Verdict
from gingham.checks.audit_cache import AuditCache
from gingham.checks.baseline import Divergence, epsilon
from gingham.checks.containment import contained
from gingham.engine import local
from gingham.frontends import notices
from gingham.frontends.pytorch import samples, views
from gingham.frontends.pytorch.importer import Trace
from gingham.frontends.pytorch.judging import judge, precision_of
from gingham.frontends.pytorch.places import Place
from gingham.frontends.pytorch.plans import Plan
from gingham.frontends.pytorch.replay import RefusedError, Replay
from gingham.runtime.executable import Executable
from gingham.runtime.memory import Allocation
from gingham.runtime.report import OPERATIONS_COMPARED, PROGRAMS_COMPARED, PROGRAMS_UNFUSED

SECONDS_FOR_AN_OPERATION = 1e-4
HALF_SLOWDOWN = 30
"""Most processors have no arithmetic for halves."""


def _fetch(replay: Replay, values: Mapping[int, Allocation], slots: Sequence[int]) -> list[Array]:
    return [local.engine().fetch(values[x], *views.flat_type(replay.layouts[x])) for x in slots]


def on_cpu(
    trace: Trace, numbers: Sequence[Any], inputs: Mapping[int, Allocation]
) -> dict[int, Allocation]:
    replay = Replay(trace, numbers)
    try:
        results = replay(*_fetch(replay, inputs, trace.inputs))
    except RefusedError as refusal:
        raise refusal.__cause__ or refusal from None
    return dict(zip(trace.outputs, map(local.engine().upload, results), strict=True))


@dataclass
class Call:
    trace: Trace
    numbers: Sequence[list[Any]]
    """For each step."""
    places: Sequence[Place]
    inputs: Mapping[int, Allocation]
    executable: Executable
    arguments: Sequence[Allocation]
    results: list[Allocation] = field(default_factory=list)

    @functools.cached_property
    def is_asked(self) -> bool:
        return local.engine().observer.wants_verdict(self.executable)

    @functools.cached_property
    def is_affordable(self) -> bool:
        """Torch's CPU stores every result, where the program has fused them away."""
        plans = self.trace.plans
        if len(plans) == 1 and plans[0].is_suspect:
            return True
        if sum(x.nbytes for plan in plans for x in plan.results if x) > agreement.MOST_BYTES:
            return False
        has_halves = precision_of(self.trace) > epsilon(F32)
        work = self.executable.program.work * HALF_SLOWDOWN**has_halves
        overhead = len(plans) * SECONDS_FOR_AN_OPERATION + work / agreement.CPU_FLOPS
        return agreement.is_affordable(self.executable, overhead)

    def judged(self, results: Mapping[int, Allocation]) -> Verdict | None:
        """None if the CPU cannot tell."""
        trace, numbers = self.trace, [x for own in self.numbers for x in own]
        replay = Replay(trace, numbers)
        given = _fetch(replay, self.inputs, trace.inputs)
        return judge(trace, numbers, given, _fetch(replay, results, trace.outputs), self.places)

    def verdict(self) -> Verdict | None:
        verdict = self.judged(dict(zip(self.trace.outputs, self.results, strict=False)))
        if not (verdict and verdict.divergence):
            return verdict
        # A kernel that is wrong only now and then must not be taken for a wrong translation.
        local.engine().distrust(self.executable)
        self.results = local.engine().call(self.executable, self.arguments)
        return self.judged(dict(zip(self.trace.outputs, self.results, strict=False)))


def passes_samples(call: Call) -> bool:
    """If it is large. This comes before the call, where a wrong operation's NaN would be the model's."""
    if not local.engine().device.checked or call.is_asked or call.is_affordable:
        return True
    _compare_each(call)
    return not any(x.is_suspect for x in call.trace.plans)


def is_misfused(
    call: Call, results: list[Allocation], unfused: Callable[[], Mapping[int, Allocation]]
) -> bool:
    """Also gives an obstacle to each operation that is wrong by itself. `unfused` compares each alone."""
    engine, plans, call.results = local.engine(), call.trace.plans, results
    if not (call.is_asked or (engine.device.checked and call.is_affordable)):
        return False
    verdict = contained(call.verdict, engine.report)
    if len(plans) == 1 and plans[0].is_suspect:
        plans[0].is_suspect = False
        if not (verdict and verdict.divergence):  # These values may have hidden a fault.
            engine.report.not_compared.add(_name_of(plans[0]))
    if verdict is None:
        _compare_each(call)
        return False
    engine.report.counts[PROGRAMS_COMPARED] += 1
    is_to_blame = False
    if verdict.divergence and len(plans) == 1:
        _convict(plans[0], verdict.divergence, call.places[0])
    elif verdict.divergence and (values := unfused()) and not any(x.obstacle for x in plans):
        alone = contained(lambda: call.judged(values), engine.report)
        if is_to_blame := bool(alone and not alone.divergence):
            engine.report.counts[PROGRAMS_UNFUSED] += 1
            say(f"{call.executable.name} runs unfused, and slowly: {verdict.divergence.message}.")
        else:
            verdict = Verdict(verdict.distance)
    if call.is_asked:
        engine.observer.take_verdict(engine, call.executable, *verdict)
    return is_to_blame


def _name_of(plan: Plan) -> str:
    return f"torch's {plan.operator.name}"


def _convict(plan: Plan, divergence: Divergence, place: Place) -> None:
    where = f" at {place}" * bool(place.source)
    plan.obstacle = divergence.message
    notices.stays_on_cpu("torch", _name_of(plan), plan.obstacle, where)


def _compare_each(call: Call) -> None:
    engine = local.engine()
    passed = AuditCache(engine.device.repairs.folder, engine.device.quota)
    for plan, numbers in zip(call.trace.plans, call.numbers, strict=True):
        if plan.is_sampled or not (plan.writes or plan.results):
            continue
        key = f"{source_digest()} {torch.__version__} {plan.key}"
        verdict_on = functools.partial(samples.verdict_on, plan, numbers)
        verdict = Verdict() if key in passed else contained(verdict_on, engine.report)
        if verdict is None:
            engine.report.not_compared.add(_name_of(plan))
        elif verdict.divergence:
            plan.is_suspect = True
        else:
            passed.add(key)
        engine.report.counts[OPERATIONS_COMPARED] += verdict is not None
        plan.is_sampled = True
