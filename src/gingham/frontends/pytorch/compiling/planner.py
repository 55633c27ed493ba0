"""Keeps a plan for each signature, and notices a scalar to which torch may object.

A signature leaves out the values of scalars, yet torch refuses some: 300 for a byte, or an integer divided by
zero. Such limits fall between a few magnitudes. So the first unusual scalar of each sign and magnitude is
rehearsed again.
"""

import bisect
import dataclasses
import itertools
import math
import weakref
from collections.abc import Mapping, Sequence
from typing import Any

import torch

from gingham.base.errors import NotOnDeviceError
from gingham.base.interruptions import is_interruption
from gingham.frontends.notices import gingham_failed
from gingham.frontends.pytorch.compiling import miniatures, predictions
from gingham.frontends.pytorch.compiling.importer import try_rule
from gingham.frontends.pytorch.compiling.plans import Plan, rehearse
from gingham.frontends.pytorch.compiling.signatures import Operator, Signature
from gingham.frontends.pytorch.forms import Form
from gingham.frontends.pytorch.storage import Cell

MOST_PLANS, USES_TO_KEEP = 16_384, 31
MAGNITUDES = sorted(
    [0, *(2**bits + n for bits in (7, 8, 15, 16, 31, 32, 63, 64) for n in (-1, 0))]
    + [torch.finfo(x).max for x in (torch.float16, torch.bfloat16, torch.float32, torch.float64)]
)
_plans: dict[Signature, Plan] = {}
withdrawn: list[Plan] = []
_uses = itertools.count()
_in_use = weakref.WeakValueDictionary[Signature, Plan]()
"""Programs are found by the identity of their plans, so those that are still in use must come back."""
_accepted = weakref.WeakKeyDictionary[Form, set[object]]()
"""The kinds of unusual scalar to which torch has had no objection."""


def plan_for(
    operator: Operator,
    arguments: Sequence[Any],
    options: Mapping[str, Any],
    cells: list[Cell],
    numbers: list[Any],
) -> Plan | None:
    """Adds to `cells` and `numbers`. None if torch may have an objection."""
    signature = operator.signature(arguments, options, cells, numbers)
    if (plan := _plans.get(signature) or _unkept(signature, numbers)) is None:
        return None
    if plan.usual:
        low, high = plan.usual
        for place in plan.scalars:
            if not low <= numbers[place].real <= high:
                return plan if _is_accepted(plan, numbers) else None
    return plan


def _unkept(signature: Signature, numbers: Sequence[Any]) -> Plan | None:
    """Most sizes never come again, and their plans would only burden the collector. So one that is quick to
    make is kept at only one use in many, which soon reaches those that are used often."""
    if (plan := _in_use.get(signature)) is None and (
        plan := predictions.predict(signature, numbers)
    ):
        _in_use[signature] = plan
    if plan and next(_uses) % USES_TO_KEEP:
        return plan
    if plan := plan or new_plan(signature, numbers):
        if len(_plans) > MOST_PLANS:
            _in_use.update(_plans)
            _plans.clear()
        _plans[signature] = plan
    return plan


def new_plan(signature: Signature, numbers: Sequence[Any]) -> Plan | None:
    if (plan := rehearse(signature, numbers)) is None:
        return None
    try:
        if plan.operator.rule is None:
            raise NotOnDeviceError
        return try_rule(plan, numbers)
    except NotOnDeviceError as error:
        obstacle = str(error) or "gingham has no kernel for it"
    except Exception as error:
        if is_interruption(error):
            raise
        obstacle = gingham_failed(error)
    return dataclasses.replace(plan, obstacle=obstacle)


def withdraw(plan: Plan, obstacle: str) -> None:
    """Such operations are no longer recorded."""
    predictions.forget(plan)
    withdrawn.append(plan)
    _plans[plan.signature] = dataclasses.replace(plan, obstacle=obstacle)


def _is_accepted(plan: Plan, numbers: Sequence[Any]) -> bool:
    """Only the CPU objects, so a large operation is tried at a small size. That may be amiss in itself."""
    scalars = (numbers[x].real for x in plan.scalars)
    kind = tuple((x < 0, math.isnan(x), bisect.bisect_left(MAGNITUDES, abs(x))) for x in scalars)
    if kind not in (accepted := _accepted.setdefault(plan.form, set())):
        for signature, given in miniatures.of(plan, numbers):
            if rehearse(signature, given):
                break
            if signature is plan.signature or rehearse(signature, _with_ones(signature, given)):
                return False
        accepted.add(kind)
    return True


def _with_ones(signature: Signature, numbers: Sequence[Any]) -> list[Any]:
    """In place of the scalars."""
    given, plain = iter(numbers), list[Any]()
    signature[0].call_of(
        signature,
        lambda *_: plain.append(next(given)),
        lambda _: plain.append(type(next(given))(1)),
    )
    return plain
