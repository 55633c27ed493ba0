"""What happens around an optimizer's step."""

import sys
from collections.abc import Callable
from typing import Any

import torch
from torch.optim.optimizer import (
    register_optimizer_step_post_hook,
    register_optimizer_step_pre_hook,
)

from gingham.frontends.pytorch.aliases import replace
from gingham.frontends.pytorch.private import Tensor
from gingham.frontends.pytorch.recorder import recorder
from gingham.frontends.pytorch.storage import is_ours

CHOICES = "foreach", "fused", "capturable", "differentiable", "has_complex"


def _before_step(optimizer: torch.optim.Optimizer, *_: Any) -> None:
    """Only a fused optimizer is handed gradients that may have overflowed."""
    recorder.is_scaling &= hasattr(optimizer, "found_inf")
    recorder.is_making_state = not optimizer.state


def _after_step(*_: Any) -> None:
    recorder.is_making_state = False
    recorder.flush()


def _adam(
    original: Callable[..., None], parameters: list[Tensor], *state: Any, **options: Any
) -> None:
    """Unless the script has chosen, the update is one operation, which is quicker to record than eight."""
    is_plain = not any(map(options.get, CHOICES)) and options.get("foreach") is None
    has_floats = all(isinstance(options.get(x), int | float) for x in ("lr", "beta1", "beta2"))
    are_ours = (type(x) is torch.nn.Parameter and not x.is_cpu for x in parameters)
    if is_plain and has_floats and parameters and is_ours(parameters[0]) and all(are_ours):
        options["fused"] = True
    original(parameters, *state, **options)


def install() -> None:
    register_optimizer_step_pre_hook(_before_step)
    register_optimizer_step_post_hook(_after_step)
    replace(sys.modules["torch.optim.adam"], "adam", _adam)
