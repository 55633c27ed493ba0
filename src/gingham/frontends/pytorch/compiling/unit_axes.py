"""Finds the sizes at which a general program serves a trace that has a 1 where others had more.

A count that is mostly a few, such as that of an image's boxes, is sometimes 1. That makes a trace of another
form, since torch broadcasts such an axis and gives it any stride. With k such counts, a step would need 2**k
sets of programs. But an axis of 1 is also just a short one. So the symbols are read off the trace, and the
general program serves if at those sizes it has the same operations, apart from the strides that lead nowhere.
"""

import dataclasses
import itertools
from collections.abc import Hashable, Iterator, Sequence
from typing import Any

from gingham.frontends.pytorch.compiling.plans import Plan
from gingham.frontends.pytorch.compiling.size_patterns import SizePattern, Symbols
from gingham.frontends.pytorch.compiling.traces import Trace
from gingham.frontends.pytorch.forms import NESTED
from gingham.frontends.pytorch.storage import Layout


def kin_key(trace: Trace) -> Hashable:
    """The same for families that may differ only in axes of 1."""
    return tuple([x.operator for x in trace.plans]), *trace[1:]


def symbols_for(
    pattern: SizePattern, samples: Sequence[Plan], plans: Sequence[Plan]
) -> Symbols | None:
    """The pattern has the sizes of those `samples`, one after another."""
    plans = list(map(_with_leading_ones, samples, plans))
    try:
        found = list(itertools.chain.from_iterable(map(_sizes_like, samples, plans)))
    except (TypeError, ValueError):  # Their ranks differ, or the kinds of their arguments.
        return None
    if not pattern.covers(symbols := pattern.solve(found)):
        return None
    if min(values := pattern.values_at(symbols)) < 1:
        return None
    unused = iter(values)
    for sample, plan in zip(samples, plans, strict=True):
        sizes = tuple(itertools.islice(unused, len(sample.sizes)))
        is_same = plan.form is sample.form and plan.sizes == sizes
        if not is_same and _meaning(sample.with_sizes(sizes)) != _meaning(plan):
            return None
    return symbols


def _with_leading_ones(sample: Plan, plan: Plan) -> Plan:
    """In `x[indices] = values`, torch drops those of the values."""
    if plan.operator.name != "index_put_":
        return plan
    operator, default, (x, indices, values, *rest), named = plan.signature
    if not isinstance(values, tuple) or len(sample.operands) != len(plan.operands):
        return plan
    ones = (1,) * (len(sample.operands[-1].shape) - len(values[0]))
    values = (*ones, *values[0]), (*ones, *values[1]), *values[2:]
    return dataclasses.replace(
        plan, signature=(operator, default, (x, indices, values, *rest), named)
    )


def _sizes_like(sample: Plan, plan: Plan) -> Iterator[int]:
    """What it has in each place where the sample has a size."""
    if plan.form is sample.form:
        yield from plan.sizes[: len(plan.sizes) - len(plan.operands)]
    else:
        yield from _in_places((sample.signature, sample.results), (plan.signature, plan.results))
    for _, x in zip(sample.operands, plan.operands, strict=True):
        yield x.nbytes // x.dtype.itemsize


def _in_places(sample: Any, other: Any) -> Iterator[int]:
    for x, y in zip(sample, other, strict=True):
        if isinstance(x, NESTED):
            yield from _in_places(x, y)
        elif type(x) is int and abs(x) > 1:
            yield abs(y)


def _meaning(plan: Plan) -> Any:
    def plain(x: Layout | None, _: str = "") -> Layout | None:
        return x and x._replace(
            strides=tuple([step * (n != 1) for n, step in zip(x.shape, x.strides, strict=True)])
        )

    call = plan.operator.call_of(plan.signature, plain, lambda kind: kind)
    return plan.signature[1], call, list(map(plain, plan.results))
