"""The arithmetic of the optimizers that are one operation.

Adam is an operator of gingham's own, which is quicker to record than the eight steps that torch takes it in.
Unlike torch's fused kernel, it takes any strides, and takes 1 - beta, which float32 can hold when it cannot
hold beta.
"""

from collections.abc import Sequence
from typing import Any

import torch

from gingham.frontends.pytorch import private
from gingham.frontends.pytorch.own_operators import define, operators
from gingham.frontends.pytorch.private import Tensor

Tensors = list[Tensor]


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
