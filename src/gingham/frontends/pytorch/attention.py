"""`scaled_dot_product_attention` as one operation, which saves no scores for its gradient."""

import functools
import math
from collections.abc import Sequence
from typing import Any

import torch
from torch.autograd.function import once_differentiable

from gingham.frontends.pytorch import private, random
from gingham.frontends.pytorch.own_operators import define, operators
from gingham.frontends.pytorch.private import Tensor
from gingham.frontends.pytorch.storage import is_ours

OPERANDS = "Tensor q, Tensor k, Tensor v, Tensor? mask, Tensor? keep, float gain, bool is_causal, float scale"


def _weights(q: Tensor, k: Tensor, mask: Tensor | None, is_causal: bool, scale: float) -> Tensor:
    scores = q @ k.mT * scale
    if is_causal:
        mask = scores.new_ones(scores.shape[-2:], dtype=torch.bool).tril()
    if mask is not None:
        scores = scores.where(mask, -math.inf) if mask.dtype == torch.bool else scores + mask
    return scores.softmax(-1).masked_fill(scores.isneginf().all(-1, keepdim=True), 0)


def _widened(*tensors: Tensor) -> list[Tensor]:
    return [x.to(torch.promote_types(x.dtype, torch.float32)) for x in tensors]


def _result_like(q: Tensor, v: Tensor) -> Tensor:
    """Heads lie inside positions, where the next projection wants them."""
    *batch, length, _ = q.shape
    if not batch:
        return q.new_empty(length, v.shape[-1])
    return q.new_empty(*batch[:-1], length, batch[-1], v.shape[-1]).transpose(-2, -3)


@define(f"({OPERANDS}) -> Tensor", lambda q, k, v, *_: _result_like(q, v))
def attention(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    mask: Tensor | None,
    keep: Tensor | None,
    gain: float,
    *rest: Any,
) -> Tensor:
    weights = _weights(*_widened(q, k), mask, *rest)  # type: ignore[call-arg]
    return _result_like(q, v).copy_(
        (weights if keep is None else weights * keep * gain) @ v.to(weights.dtype)
    )


def _gradients_like(g: Tensor, result: Tensor, *operands: Any) -> tuple[Tensor, ...]:
    return tuple(_result_like(x, x) for x in operands[:3])


@define(f"(Tensor g, Tensor result, {OPERANDS}) -> (Tensor, Tensor, Tensor)", _gradients_like)
def attention_backward(g: Tensor, result: Tensor, *operands: Any) -> tuple[Tensor, ...]:
    *_, mask, keep, gain, is_causal, scale = operands
    g, q, k, v = _widened(g, *operands[:3])
    weights, shares = _weights(q, k, mask, is_causal, scale), 1 if keep is None else keep * gain
    for_weights = g @ v.mT * shares
    for_scores = weights * (for_weights - (for_weights * weights).sum(-1, keepdim=True)) * scale
    found = for_scores @ k, for_scores.mT @ q, (weights * shares).mT @ g
    return tuple(map(Tensor.copy_, _gradients_like(g, result, *operands), found))


class _Attention(torch.autograd.Function):  # type: ignore[misc]
    @staticmethod
    def forward(
        context: Any, q: Tensor, k: Tensor, v: Tensor, mask: Tensor | None, *options: Any
    ) -> Tensor:
        context.options = (random.new_key() if options[0] else 0), *options
        result = operators.attention(q, k, v, mask, *_with_dropout(q, k, *context.options))
        context.save_for_backward(result, q, k, v, mask)
        return result

    @staticmethod
    @once_differentiable  # type: ignore[untyped-decorator]
    def backward(context: Any, g: Tensor) -> Sequence[Tensor | None]:
        _, q, k, *_ = saved = context.saved_tensors
        rest = _with_dropout(q, k, *context.options)
        return *operators.attention_backward(g, *saved, *rest), *[None] * 4


def _with_dropout(q: Tensor, k: Tensor, key: int, chance: float, *rest: Any) -> tuple[Any, ...]:
    """Its mask is made again from the key, and never saved."""
    size = (*q.shape[:-1], k.shape[-2])
    return random.kept_by_dropout(q, key, size, chance) if chance else None, 1 / (1 - chance), *rest


def scaled_dot_product_attention(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    mask: Tensor | None = None,
    dropout: float = 0.0,
    is_causal: bool = False,
    *,
    scale: float | None = None,
    enable_gqa: bool = False,
) -> Tensor:
    plainly = functools.partial(
        private.composite_kernel(torch.ops.aten.scaled_dot_product_attention.default),
        *(q, k, v, mask, dropout, is_causal),
        scale=scale,
        enable_gqa=enable_gqa,
    )
    if enable_gqa and min(x.dim() for x in (q, k, v)) > 2:
        k, v = (x.repeat_interleave(q.shape[-3] // max(x.shape[-3], 1), -3) for x in (k, v))
    if not (_is_usual(q, k, v, mask) and 0 <= dropout < 1) or (is_causal and mask is not None):
        return plainly()
    scale = q.shape[-1] ** -0.5 if scale is None else scale
    return _Attention.apply(q, k, v, mask, dropout, is_causal, scale)


def _is_usual(q: Tensor, k: Tensor, v: Tensor, mask: Tensor | None) -> bool:
    """Otherwise torch's own steps serve, or name the mistake. Only they have second derivatives."""
    switches = torch.backends.cuda
    if (
        not (switches.flash_sdp_enabled() or switches.mem_efficient_sdp_enabled())
        or private.under_functorch()
    ):
        return False
    if not all(is_ours(x) and x.dim() > 1 and x.numel() and x.dtype == q.dtype for x in (q, k, v)):
        return False
    if mask is not None:
        scores = (*q.shape[:-1], k.shape[-2])
        fits = all(a in (1, b) for a, b in zip(mask.shape[::-1], scores[::-1], strict=False))
        is_typed = mask.dtype in (torch.bool, torch.float32, q.dtype)
        if not (fits and is_typed and mask.dim() <= q.dim()) or mask.requires_grad:
            return False
    matches = (
        q.shape[:-2] == k.shape[:-2] and k.shape[:-1] == v.shape[:-1] and q.shape[-1] == k.shape[-1]
    )
    return bool(matches and q.is_floating_point())
