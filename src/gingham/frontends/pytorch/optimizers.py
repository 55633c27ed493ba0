"""What happens around an optimizer's step. One that the device cannot finish changes nothing."""

import functools
import sys
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch.optim import Optimizer

from gingham.frontends.pytorch import private, updates
from gingham.frontends.pytorch.aliases import replace
from gingham.frontends.pytorch.private import Tensor
from gingham.frontends.pytorch.recorder import is_late, recorder
from gingham.frontends.pytorch.signals import holding
from gingham.frontends.pytorch.storage import find_cell

PLAIN = Tensor, torch.nn.Parameter
CHOICES = "capturable", "differentiable", "has_complex"


class _Snapshot:
    """No program writes to its arguments, so this copies nothing on the device."""

    def __init__(self, optimizer: Optimizer) -> None:
        self.optimizer = optimizer
        self.keys = set(map(id, optimizer.state))
        tables = [*optimizer.param_groups, *optimizer.state.values()]
        tables = [x for x in tables if type(x) is dict]
        self.tables = [(x, x.copy()) for x in tables]
        held = [x for group in optimizer.param_groups for x in group["params"]]
        held = [x for x in held + [y for x in tables for y in x.values()] if type(x) in PLAIN]
        self.counts = [(x, x.item()) for x in held if x.is_cpu and not x.dim()]
        cells = filter(None, [find_cell(x) for x in held if not x.is_cpu])
        self.values = [(x, x.allocation or recorder.value_of(x)) for x in cells if not x.loss]

    @holding
    def restore(self) -> None:
        for cell, allocation in self.values:
            recorder.replace(cell, allocation)
        for x, count in self.counts:
            x.detach().fill_(count)
        for table, before in self.tables:
            table.clear()
            table.update(before)
        for key in [x for x in self.optimizer.state if id(x) not in self.keys]:
            del self.optimizer.state[key]


def _whole(step: Callable[..., Any]) -> Callable[..., Any]:
    undivided = holding(step)  # A signal's handler may save the state, and must find a whole one.

    @functools.wraps(step)
    def whole_step(optimizer: Optimizer, *arguments: Any, **options: Any) -> Any:
        # Only a fused optimizer is handed gradients that may have overflowed.
        recorder.is_scaling &= hasattr(optimizer, "found_inf")
        recorder.raise_owed()
        snapshot = _Snapshot(optimizer)
        try:
            recorder.is_making_state = not optimizer.state
            has_closure = any(map(callable, (*arguments, *options.values())))
            run = undivided if snapshot.values and not has_closure else step
            result = run(optimizer, *arguments, **options)
            recorder.flush()
        except Exception as error:
            if snapshot.values and is_late(error):
                snapshot.restore()
            raise
        finally:
            recorder.is_making_state = False
        return result

    return whole_step


def _has_repeats(parameters: list[Tensor]) -> bool:
    return len(set(map(id, parameters))) < len(parameters)


def _default_form(original: Callable[..., Any], weights: Any, *rest: Any, **options: Any) -> Any:
    """A tied weight that is listed twice takes two whole steps, as on the CPU. On CUDA they race."""
    return (False, False) if _has_repeats(weights) else original(weights, *rest, **options)


def _adam(original: Callable[..., None], *lists: list[Tensor], **options: Any) -> None:
    """In half precision, torch's own steps round differently from one operation."""
    parameters = lists[0]
    has_floats = all(isinstance(options[x], int | float) for x in ("lr", "beta1", "beta2"))
    is_scaled = any(options[x] is not None for x in ("grad_scale", "found_inf"))
    is_plain = has_floats and not (is_scaled or any(map(options.get, CHOICES)))
    are_plain = {*map(type, parameters)} <= {*PLAIN} and not _has_repeats(parameters)
    if not (is_plain and parameters and are_plain):
        return original(*lists, **options)
    for (device, dtype), (group, _) in private.group_by_type(list(lists)).items():
        if device.type == private.NAME and dtype in (torch.float32, torch.float64):
            private.foreach_add_(group[-1], torch.ones((), device="cpu"), alpha=1.0)
            updates.fused_adam(options["decoupled_weight_decay"], *group, **options)
        else:
            original(*group, **options)


def _kinds(kind: Any) -> Iterator[Any]:
    for child in kind.__subclasses__():
        yield child
        yield from _kinds(child)


def install() -> None:
    with_hooks = Optimizer.profile_hook_step
    Optimizer.profile_hook_step = staticmethod(lambda step: with_hooks(_whole(step)))
    for kind in set(_kinds(Optimizer)):  # Those that have been used already.
        if getattr(vars(kind).get("step"), "hooked", False):
            kind.step = _whole(kind.step)
    replace(sys.modules["torch.optim.adam"], private.ADAM_FOR_LISTS, _adam)
    for name, module in list(sys.modules.items()):
        if name.startswith("torch.optim.") and private.DEFAULT_FORM in vars(module):
            replace(module, private.DEFAULT_FORM, _default_form)
