"""`scaled_dot_product_attention` as one operation, which saves no scores for its gradient."""

import math
from collections.abc import Sequence
from typing import Any

import torch

from gingham.frontends.pytorch import private
from gingham.frontends.pytorch.operators import random
from gingham.frontends.pytorch.operators.own import (
    define,
    is_first_order,
    operators,
    plain_gradients,
)
from gingham.frontends.pytorch.private import Tensor
from gingham.frontends.pytorch.recording.surveys import Layer
from gingham.frontends.pytorch.storage import is_ours

OPERANDS = "Tensor q, Tensor k, Tensor v, Tensor? mask, Tensor? keep, float gain, bool is_causal, float scale"


def _weights(q: Tensor, k: Tensor, mask: Tensor | None, is_causal: bool, scale: float) -> Tensor:
    scores = q @ k.mT * scale
    if is_causal:
        mask = scores.new_ones(scores.shape[-2:], dtype=torch.bool).tril()
    if mask is not None:
        scores = scores.where(mask, -math.inf) if mask.dtype == torch.bool else scores + mask
    is_blind = scores.isneginf().all(-1, keepdim=True)
    return scores.masked_fill(is_blind, 0).softmax(-1).masked_fill(is_blind, 0)


def _widened(*tensors: Tensor) -> list[Tensor]:
    return [x.to(torch.promote_types(x.dtype, torch.float32)) for x in tensors]


def _result_like(q: Tensor, v: Tensor) -> Tensor:
    """Its axes lie in the order of the queries'."""
    order = sorted(range(q.dim() - 1), key=lambda axis: -q.stride(axis) or -math.inf)
    shape = (*q.shape[:-1], v.shape[-1])
    return torch.empty_permuted(shape, [*order, q.dim() - 1], dtype=q.dtype, device=q.device)


def _for_each_head(q: Tensor, *shared: Tensor) -> list[Tensor]:
    counts = (
        q.shape[-3] // max(x.shape[-3], 1) if min(q.dim(), x.dim()) > 2 else 1 for x in shared
    )
    return [
        x if n == 1 else x.repeat_interleave(n, -3) for x, n in zip(shared, counts, strict=True)
    ]


def _plainly(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    mask: Tensor | None,
    keep: Tensor | None,
    gain: float,
    *rest: Any,
) -> Tensor:
    weights = _weights(*_widened(q, k), mask, *rest)  # type: ignore[call-arg]
    weights = weights if keep is None else weights * keep * gain
    return (weights @ v.to(weights.dtype)).to(q.dtype)


@define(f"({OPERANDS}) -> Tensor", lambda q, k, v, *_: _result_like(q, v))
def attention(q: Tensor, k: Tensor, v: Tensor, *rest: Any) -> Tensor:
    return _result_like(q, v).copy_(_plainly(q, *_for_each_head(q, k, v), *rest))


def _gradients_like(g: Tensor, result: Tensor, *operands: Any) -> tuple[Tensor, ...]:
    return tuple(_result_like(x, x) for x in operands[:3])


@define(f"(Tensor g, Tensor result, {OPERANDS}) -> (Tensor, Tensor, Tensor)", _gradients_like)
def attention_backward(g: Tensor, result: Tensor, *operands: Any) -> tuple[Tensor, ...]:
    *_, mask, keep, gain, is_causal, scale = operands
    g, result, q, k, v = _widened(g, result, *operands[:3])
    weights, shares = _weights(q, k, mask, is_causal, scale), 1 if keep is None else keep * gain
    for_weights = g @ v.mT * shares
    for_scores = weights * (for_weights - (g * result).sum(-1, keepdim=True)) * scale
    found = for_scores @ k, for_scores.mT @ q, (weights * shares).mT @ g
    return tuple(map(Tensor.copy_, _gradients_like(g, result, *operands), found))


class _FusedAttention(Layer):
    @staticmethod
    def forward(
        context: Any, q: Tensor, k: Tensor, v: Tensor, mask: Tensor | None, *options: Any
    ) -> Tensor:
        context.key, context.settings = random.new_key() if options[0] else 0, options
        result = operators.attention(
            q, k, v, mask, *_with_dropout(q, k, context.key, *context.settings)
        )
        context.save_for_backward(result, q, k, v, mask)
        return result

    @staticmethod
    def backward(context: Any, g: Tensor) -> Sequence[Tensor | None]:
        _, q, k, v, mask = saved = context.saved_tensors
        rest = _with_dropout(q, k, context.key, *context.settings)
        if is_first_order(g):
            return *operators.attention_backward(g, *saved, *rest), *[None] * 4
        return *plain_gradients(lambda *x: _plainly(*x, mask, *rest), (q, k, v), [g]), *[None] * 4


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
    given = q, k, v, mask, dropout, is_causal
    is_saved = torch.is_grad_enabled() and (q.requires_grad or k.requires_grad or v.requires_grad)
    is_fused = _has_fused_kernel(q, k, v, mask)
    # Without a gradient, the operation itself lets heads share keys.
    is_grouped = enable_gqa and is_fused and not is_saved and _are_groups(q, k)
    if enable_gqa and not is_grouped:
        k, v = _for_each_head(q, k, v)
    is_usual = _is_usual(q, k, v, mask, is_grouped) and 0 <= dropout < 1
    if not is_usual or (is_causal and mask is not None):
        plainly = private.composite_kernel(torch.ops.aten.scaled_dot_product_attention.default)
        return plainly(*given, scale=scale, enable_gqa=enable_gqa)
    scale = q.shape[-1] ** -0.5 if scale is None else scale
    if is_fused and not is_saved:
        rest = _with_dropout(q, k, random.new_key() if dropout else 0, dropout, is_causal, scale)
        return operators.attention.default(q, k, v, mask, *rest)
    # A script may edit in place whatever torch's own kernels would not have saved.
    if mask is not None and is_saved and (mask.dtype == torch.bool or not is_fused):
        mask = mask[tuple(slice(None if step else 1) for step in mask.stride())].clone()
    if is_fused:
        return _FusedAttention.apply(q, k, v, mask, dropout, is_causal, scale)
    result = _FusedAttention.apply(q.clone(), k.clone(), v, mask, dropout, is_causal, scale)
    return result.clone(memory_format=torch.contiguous_format)


def _has_fused_kernel(q: Tensor, k: Tensor, v: Tensor, mask: Tensor | None) -> bool:
    """In torch, where the result then lies as the queries do. Otherwise it is contiguous."""
    if not (q.dim() == k.dim() == v.dim() == 4 and (mask is None or mask.dim() in (2, 4))):
        return False
    return bool(q.stride(3) == k.stride(3) == v.stride(3) == 1 and q.shape[3] == v.shape[3])


def _are_groups(q: Tensor, k: Tensor) -> bool:
    return bool(k.shape[1] and not q.shape[1] % k.shape[1] and q.shape[0] == k.shape[0])


def _is_usual(q: Tensor, k: Tensor, v: Tensor, mask: Tensor | None, is_grouped: bool) -> bool:
    """Otherwise torch's own steps serve, or name the mistake."""
    switches = torch.backends.cuda
    if (
        not (switches.flash_sdp_enabled() or switches.mem_efficient_sdp_enabled())
        or private.is_transformed()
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
    queries, keys = q.shape, k.shape
    matches = keys[:-1] == v.shape[:-1] and queries[-1] == keys[-1]
    return bool(matches and (is_grouped or queries[:-2] == keys[:-2]) and q.is_floating_point())
