"""What happens around an optimizer's step. One that the device cannot finish changes nothing."""

import functools
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch.optim import Optimizer

from gingham.frontends.pytorch.private import Tensor
from gingham.frontends.pytorch.recording.failures import is_late
from gingham.frontends.pytorch.recording.recorder import recorder
from gingham.frontends.pytorch.recording.signals import holding
from gingham.frontends.pytorch.storage import find_cell

PLAIN = Tensor, torch.nn.Parameter
_is_making_state = False


class _Backup:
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
        global _is_making_state
        # Only a fused one gets gradients that may overflow.
        if not hasattr(optimizer, "found_inf"):
            recorder.note_scaling(False)
        recorder.failures.raise_owed()
        backup = _Backup(optimizer)
        try:
            _is_making_state = not optimizer.state
            has_closure = any(map(callable, (*arguments, *options.values())))
            run = undivided if backup.values and not has_closure else step
            result = run(optimizer, *arguments, **options)
            recorder.after_step()
        except Exception as error:
            if backup.values and is_late(error):
                backup.restore()
            raise
        finally:
            _is_making_state = False
        return result

    return whole_step


def is_making_state() -> bool:
    """An optimizer is taking its first step."""
    return _is_making_state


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
