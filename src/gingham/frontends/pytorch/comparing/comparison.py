"""Compares a program's first call with torch's own CPU kernels.

A program that the CPU can repeat in a few seconds is compared whole, on its real values. Of any other, each
distinct operation is compared alone, on `samples`. What neither way can judge is named in the summary.

A difference proves little by itself. One last bit can decide a later test for equality, and made-up values can
break an operator's conditions. So the suspects are then run one at a time, and each is compared on the very
operands that it had. Only an operation that is wrong there goes to the CPU. If none is, and a whole program's
difference has gone, the fault is in its fusion.
"""

import functools
import weakref
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch

from gingham.base.dtypes import F32, Array
from gingham.base.files import source_digest
from gingham.base.garbage import uncollected
from gingham.base.messages import say
from gingham.checks.agreement import Agreement
from gingham.checks.audit_cache import AuditCache
from gingham.checks.baseline import epsilon
from gingham.checks.containment import contained
from gingham.engine import comparison, local
from gingham.frontends import notices
from gingham.frontends.pytorch.comparing import samples
from gingham.frontends.pytorch.comparing.judging import Judge, precision_of
from gingham.frontends.pytorch.comparing.replay import CpuReplay
from gingham.frontends.pytorch.compiling import pieces, planner, views
from gingham.frontends.pytorch.compiling.plans import Plan
from gingham.frontends.pytorch.compiling.traces import Trace, Work
from gingham.runtime.executable import Executable
from gingham.runtime.memory import Allocation
from gingham.runtime.report import OPERATIONS_COMPARED, PROGRAMS_COMPARED, PROGRAMS_UNFUSED

SECONDS_FOR_AN_OPERATION = 1e-4
HALF_SLOWDOWN = 30
"""Most processors have no arithmetic for halves."""
BySlot = Mapping[int, Allocation]
_sampled, convicted = weakref.WeakSet[Plan](), weakref.WeakSet[Plan]()
_suspects = weakref.WeakSet[Plan]()
"""On made-up values they have differed from torch's CPU, and real ones have yet to decide."""


def around_doubts(trace: Trace) -> list[slice] | None:
    """Its steps for each piece, if some of its operations have been faulted since they were recorded."""
    sound = [x not in convicted and x not in _suspects for x in trace.plans]
    return None if all(sound) else pieces.runs_of(sound)


def _fetch(replay: CpuReplay, values: BySlot, slots: Sequence[int]) -> list[Array]:
    return [local.engine().fetch(values[x], *views.flat_type(replay.layouts[x])) for x in slots]


def on_cpu(trace: Trace, numbers: Sequence[Any], inputs: BySlot) -> BySlot:
    replay = CpuReplay(trace, numbers)
    try:
        results = replay(*_fetch(replay, inputs, trace.inputs))
    except comparison.RefusedError as refusal:
        raise refusal.__cause__ or refusal from None
    return dict(zip(trace.outputs, map(local.engine().upload, results), strict=True))


class TraceComparison(comparison.Comparison):
    def __init__(
        self,
        work: Work,
        inputs: BySlot,
        executable: Executable,
        arguments: Sequence[Allocation],
        key: str,
    ) -> None:
        """The `key` is the same for the same program in every run."""
        super().__init__(local.engine(), executable, arguments)
        self.work, self.inputs, self._plans = work, inputs, work.trace.plans
        self._passed, self._key = AuditCache(executable.device), key
        self._is_whole = self.is_asked or (executable.device.checked and self._fits_the_cpu())
        is_strict = executable.device.settings.check == "strict"
        self._is_routine = not (self.is_asked or self._plans[0] in _suspects or is_strict)
        self._has_passed = self._is_whole and self._is_routine and key in self._passed

    def _fits_the_cpu(self) -> bool:
        """Torch's CPU stores every result, where the program has fused them away."""
        plans = self._plans
        if len(plans) == 1 and plans[0] in _suspects:
            return True
        if sum(x.nbytes for plan in plans for x in plan.results if x) > comparison.MOST_BYTES:
            return False
        has_halves = precision_of(self.work.trace) > epsilon(F32)
        seconds = self.program.work * HALF_SLOWDOWN**has_halves / comparison.CPU_FLOPS
        return self.is_affordable(len(plans) * SECONDS_FOR_AN_OPERATION + seconds)

    @uncollected()
    def begin(self) -> None:
        """Does the CPU's part, while the kernels are still being built.

        A large program's samples must come before its call, where a wrong operation's NaN would be the model's.
        """
        if not self._is_whole:
            if self.executable.device.checked:
                self._compare_each()
        elif not self._has_passed:
            contained(lambda: self._judge, self.report)

    @property
    def has_suspects(self) -> bool:
        return not (self._is_whole or _suspects.isdisjoint(self._plans))

    @functools.cached_property
    def _judge(self) -> Judge:
        trace, numbers = self.work.trace, self.work.numbers
        given = _fetch(CpuReplay(trace, numbers), self.inputs, trace.inputs)
        return Judge(trace, numbers, given, self.work.places)

    def judge(self, results: Sequence[Allocation]) -> Agreement | None:
        made = dict(zip(outputs := self.work.trace.outputs, results, strict=False))
        return self._judge(_fetch(self._judge.replay, made, outputs))

    def is_misfused(self, results: Sequence[Allocation], unfused: Callable[[], BySlot]) -> bool:
        """Also convicts each operation that is wrong by itself. `unfused` compares each alone."""
        plans, report, self.results = self._plans, self.report, results
        if not self._is_whole:
            return False
        if self._has_passed:
            self.record(Agreement(), PROGRAMS_COMPARED)
            return False
        found = self.outcome(results)
        if self._is_routine and found and not found.divergence:
            self._passed.add(self._key)
        if len(plans) == 1 and plans[0] in _suspects:
            _suspects.remove(plans[0])
            if not (found and found.divergence):  # These values may have hidden a fault.
                report.not_compared.add(_name_of(plans[0]))
        if found is None:
            self._compare_each()
            return False
        is_to_blame, (distance, divergence) = False, found
        if divergence and len(plans) == 1:
            self._convict(divergence.message)
        elif divergence and (values := unfused()) and convicted.isdisjoint(plans):
            alone = contained(
                lambda: self.judge([values[x] for x in self.work.trace.outputs]), report
            )
            if is_to_blame := bool(alone and not alone.divergence):
                report.counts[PROGRAMS_UNFUSED] += 1
                say(f"{self.executable.name} runs unfused, and slowly: {divergence.message}.")
            else:
                found = Agreement(distance)
        self.record(found, PROGRAMS_COMPARED)
        return is_to_blame

    def _convict(self, why: str) -> None:
        (plan,), (place,) = self._plans, self.work.places
        convicted.add(plan)
        planner.withdraw(plan, why)
        notices.stays_on_cpu("torch", _name_of(plan), why, f" at {place}" * bool(place.source))

    def _compare_each(self) -> None:
        passed, report = self._passed, self.report
        for plan, numbers in zip(self._plans, self.work.numbers_by_step(), strict=True):
            if plan in _sampled or not (plan.writes or plan.results):
                continue
            key = f"{source_digest()} {torch.__version__} {plan.key}"
            compare = functools.partial(samples.compare, plan, numbers)
            found = Agreement() if key in passed else contained(compare, report)
            if found is None:
                report.not_compared.add(_name_of(plan))
            elif found.divergence:
                _suspects.add(plan)
            else:
                passed.add(key)
            report.counts[OPERATIONS_COMPARED] += found is not None
            _sampled.add(plan)


def _name_of(plan: Plan) -> str:
    return f"torch's {plan.operator.name}"
