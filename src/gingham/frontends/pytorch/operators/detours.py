"""Ways for an operation that cannot be recorded: other operations in its place, or else torch's CPU."""

import functools
import threading
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch

from gingham.base.interruptions import is_interruption
from gingham.frontends.pytorch import private
from gingham.frontends.pytorch.compiling.plans import Plan
from gingham.frontends.pytorch.compiling.signatures import Operator
from gingham.frontends.pytorch.operators.decompositions import DECOMPOSITIONS
from gingham.frontends.pytorch.operators.fallback import NO_KERNEL, run_on_cpu
from gingham.frontends.pytorch.operators.transfers import layout_in_storage
from gingham.frontends.pytorch.recording.failures import is_late
from gingham.frontends.pytorch.storage import is_ours, new_tensor


class _UnderWay(threading.local):
    def __init__(self) -> None:
        self.operators: set[Operator] = set()
        """Those being taken apart. A decomposition may lead back to its own operator."""


_under_way = _UnderWay()


def indirectly(
    operator: Operator, plan: Plan | None, arguments: Sequence[Any], options: Mapping[str, Any]
) -> Any:
    if operator.name.startswith("_foreach_"):
        return private.slow_foreach(operator.overload)(*arguments, **options)
    if plan is None:
        if operator.rule:
            _require_one_device(arguments, options)
    elif any(x.dtype.is_complex for x in plan.operands) and not operator.is_in_place:
        pass  # Torch's decompositions are not all right in complex numbers.
    elif operator.is_in_place:
        is_single = isinstance(arguments[0], torch.Tensor) and operator.returns
        if is_single and (found := _attempt(operator, operator.functional, arguments, options)):
            return arguments[0].copy_(found[0])
    elif found := _attempt(operator, decomposition_of(operator), arguments, options):
        if (results := _as_planned(plan, found[0], arguments)) is not None:
            return plan.pack(results)
    return run_on_cpu(operator, arguments, options, plan.obstacle if plan else NO_KERNEL)


def in_turn(operator: Operator, arguments: Sequence[Any], options: Mapping[str, Any]) -> None:
    """For one that writes to lists of tensors: a call for each place in them."""
    if operator.name.startswith("_foreach_"):
        private.slow_foreach(operator.overload)(*arguments, **options)
        return
    for n in range(len(arguments[0])):
        operator.overload(*(x[n : n + 1] if type(x) is list else x for x in arguments), **options)


def decomposition_of(operator: Operator) -> Callable[..., Any] | None:
    """None for one that has a rule for other types, since a decomposition may not be meant for these."""
    own = DECOMPOSITIONS.get(operator.name)
    return None if operator.rule else own or private.decomposition(operator.overload)


def _attempt(
    operator: Operator,
    function: Callable[..., Any] | None,
    arguments: Sequence[Any],
    options: Mapping[str, Any],
) -> list[Any]:
    """Its result, in a list that is empty if it fails. The CPU then has the last word."""
    if function is None or operator in _under_way.operators:
        return []
    _under_way.operators.add(operator)
    try:
        with private.without_any_autocast():
            return [function(*arguments, **options)]
    except Exception as error:
        if is_late(error) or is_interruption(error):
            raise
        return []
    finally:
        _under_way.operators.remove(operator)


def _as_planned(plan: Plan, returned: Any, arguments: Sequence[Any]) -> list[Any] | None:
    """A decomposition may give other strides than the operator does, or a view of an operand."""
    results = list(returned) if isinstance(returned, tuple | list) else [returned]
    if len(results) != len(plan.results):
        return None
    taken = {x.untyped_storage().data_ptr() for x in private.tree_leaves(arguments) if is_ours(x)}
    for number, (x, layout) in enumerate(zip(results, plan.results, strict=True)):
        if layout is None:
            results[number] = None
        elif not is_ours(x) or (x.shape != layout.shape and layout.nbytes):
            return None
        elif x.untyped_storage().data_ptr() in taken or layout_in_storage(x) != layout:
            results[number] = new_tensor(layout).copy_(x) if layout.nbytes else new_tensor(layout)
    return results


def into_outs(operator: Operator, arguments: Sequence[Any], options: Mapping[str, Any]) -> Any:
    outs = [options[x] for x in operator.outs]
    others = {key: x for key, x in options.items() if key not in operator.outs}
    function = operator.functional
    if operator.name in ("arange", "linspace", "eye", "randperm"):
        function = functools.partial(
            getattr(torch, operator.name), dtype=outs[0].dtype, device=outs[0].device
        )
    is_plain = all(is_ours(x) and (0 not in x.stride() or x.numel() < 2) for x in outs)
    if is_plain and (found := _attempt(operator, function, arguments, others)):
        results = found[0] if isinstance(found[0], tuple) else found
        pairs = list(zip(outs, results, strict=True))
        if all(x is not None and x.dtype == out.dtype for out, x in pairs):
            for out, x in pairs:
                (out if out.shape == x.shape else out.resize_(x.shape)).copy_(x)
            return outs[0] if len(outs) == 1 else tuple(outs)
    return run_on_cpu(operator, arguments, options, NO_KERNEL)


def _require_one_device(*given: Any) -> None:
    for x in private.tree_leaves(given):
        if isinstance(x, torch.Tensor) and x.dim() and not is_ours(x):
            raise RuntimeError(
                "Expected all tensors to be on the same device, but found at least two devices, "
                f"{private.NAME}:0 and {x.device}! Move them all with .to(device)."
            )
