"""The arithmetic of the optimizers that are one operation.

Adam is an operator of gingham's own, which is quicker to record than the eight steps that torch takes it in.
Unlike torch's fused kernel, it takes any strides, and takes 1 - beta, which float32 can hold when it cannot
hold beta.
"""

import sys
from collections.abc import Callable, Sequence
from typing import Any

import torch

from gingham.frontends.pytorch import private
from gingham.frontends.pytorch.operators.own import define, operators
from gingham.frontends.pytorch.private import Tensor, replace
from gingham.frontends.pytorch.recording.optimizers import PLAIN

Tensors = list[Tensor]
CHOICES = "capturable", "differentiable", "has_complex"


def _require_like_sizes(parameters: Tensors, *others: Sequence[Tensor]) -> None:
    for tensors in filter(None, others):
        for parameter, x in zip(parameters, tensors, strict=True):
            if x.shape != parameter.shape:
                raise RuntimeError(
                    f"The size of a gradient or of the optimizer's state, {list(x.shape)}, must match "
                    f"the size of its parameter, {list(parameter.shape)}. After changing a "
                    "parameter's shape, make a new optimizer."
                )


@define(
    "(Tensor(a!)[] parameters, Tensor[] grads, Tensor(b!)[] means, Tensor(c!)[] squares, "
    "Tensor(d!)[] peaks, Tensor[] steps, Tensor rate, float pace1, float pace2, float decay, "
    "float epsilon, bool is_decoupled, bool maximises, Tensor? scale, Tensor? overflow) -> ()",
    lambda *arguments: _require_like_sizes(*arguments[:5]),
)
def fused_adam_(*arguments: Any) -> None:
    """Torch's plain Adam. The steps have been counted already, and a pace is 1 - beta."""
    *lists, rate, pace1, pace2, decay, epsilon, is_decoupled, maximises, scale, overflow = arguments
    _require_like_sizes(*lists[:5])
    if overflow is not None and overflow:
        return
    for n, parameter in enumerate(lists[0]):
        own = [x[n] for x in lists[:5] if x]
        x, g, mean, square, *peak = (y.to(torch.promote_types(y.dtype, torch.float32)) for y in own)
        if scale is not None:
            own[1].copy_(g := g / scale)
        g, lr, step = -g if maximises else g, float(rate), lists[5][n].double()
        if decay:
            x, g = (x * (1 - lr * decay), g) if is_decoupled else (x, g + x * decay)
        own[2].copy_(mean := mean.lerp(g, pace1))
        own[3].copy_(square := (square * (1 - pace2)).addcmul(g, g, value=pace2))
        if peak:
            own[4].copy_(square := square.maximum(*peak))
        size = square.sqrt() / (1 - (1 - pace2) ** step).sqrt() + epsilon
        parameter.copy_(x - lr / (1 - (1 - pace1) ** step) * mean / size)


def fused_adam(is_decoupled: bool, *lists: Tensors, **options: Any) -> None:
    """From the arguments of torch's own."""
    parameters, grads, means, squares, peaks, steps = lists
    rate = options["lr"]
    if not isinstance(rate, torch.Tensor):
        rate = torch.tensor(rate, dtype=torch.float64, device="cpu")
    operators.fused_adam_(
        *(parameters, grads, means, squares, peaks if options["amsgrad"] else [], steps, rate),
        *(1 - options["beta1"], 1 - options["beta2"], options["weight_decay"], options["eps"]),
        *(is_decoupled, options["maximize"], options.get("grad_scale"), options.get("found_inf")),
    )


def with_like_strides(operator: Any, *lists: Tensors, **options: Any) -> Any:
    """Torch's fused kernels for the CPU walk a parameter, its gradient and its state as flat arrays."""
    _require_like_sizes(*lists[:3])
    rows = zip(*filter(None, lists[:3]), strict=True)
    if all(_is_dense(x) and all(y.stride() == x.stride() for y in rest) for x, *rest in rows):
        return NotImplemented
    copies = [[x.new_empty(x.shape).copy_(x) for x in tensors] for tensors in lists[:3]]
    operator(*copies, *lists[3:], **options)
    for x, copy in zip(*map(private.tree_leaves, (lists[:3], copies)), strict=True):
        x.copy_(copy)
    return None


def _is_dense(x: Tensor) -> bool:
    return bool(x.is_contiguous() or x.is_contiguous(memory_format=torch.channels_last))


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
            fused_adam(options["decoupled_weight_decay"], *group, **options)
        else:
            original(*group, **options)


def install() -> None:
    replace(sys.modules["torch.optim.adam"], private.ADAM_FOR_LISTS, _adam)
    for name, module in list(sys.modules.items()):
        if name.startswith("torch.optim.") and private.DEFAULT_FORM in vars(module):
            replace(module, private.DEFAULT_FORM, _default_form)
