"""Scaled dot-product attention, written out. `passes/attention.py` keeps its scores out of memory.

The gradient computes the weights again. Where one program has both passes, the two are merged.
"""

import math

from gingham.base.dtypes import BOOL, widened
from gingham.frontends.pytorch.rules.reductions import softmax
from gingham.frontends.pytorch.rules.table import AtenOp, Value, cast, rule, wide
from gingham.graph.lowering.contractions import contract
from gingham.graph.lowering.reductions import total
from gingham.graph.tensor import Tensor, iota, where


def _batched(x: Tensor) -> Tensor:
    return x.reshape(math.prod(x.shape[:-2]), *x.shape[-2:])


def _for_each_head(x: Tensor, q: Tensor) -> Tensor:
    """A group of the queries' heads may share one."""
    if q.rank != 4 or x.shape[1] == q.shape[1]:
        return x
    batch, groups, *rest = x.shape
    spread = x.broadcast((batch, groups, q.shape[1] // groups, *rest), [0, 1, 3, 4])
    return spread.reshape(*q.shape[:2], *rest)


def _scores(a: Tensor, b: Tensor) -> Tensor:
    """Each row of one times each row of the other, not rounded to a narrow type."""
    return contract(_batched(a), _batched(b), widened(a.dtype)).reshape(*a.shape[:-1], b.shape[-2])


def _mixed(weights: Tensor, rows: Tensor) -> Tensor:
    return contract(_batched(weights), _batched(rows).transpose(0, 2, 1), rows.dtype)


def _weights(q: Tensor, k: Tensor, mask: Tensor | None, is_causal: bool, scale: Value) -> Tensor:
    """A query that may see no key has none."""
    scores = _scores(q, k) * cast(scale, widened(q.dtype))
    if mask is not None:
        scores = (
            where(mask, scores, -math.inf)
            if mask.dtype == BOOL
            else scores + mask.astype(scores.dtype)
        )
    if is_causal:
        square = scores.shape[-2:]
        scores = where(iota(square, 1) <= iota(square, 0), scores, -math.inf)
    return softmax(scores, [scores.rank - 1], is_safe=mask is not None)


def _dropped(x: Tensor, keep: Tensor | None, gain: Value) -> Tensor:
    return x if keep is None else where(keep, x * cast(gain, x.dtype), 0)


@rule(has_settings=True)
def attention(
    _: AtenOp,
    q: Tensor,
    k: Tensor,
    v: Tensor,
    mask: Tensor | None,
    keep: Tensor | None,
    gain: Value,
    is_causal: bool,
    scale: Value,
) -> Tensor:
    k, v = _for_each_head(k, q), _for_each_head(v, q)
    return _mixed(_dropped(_weights(q, k, mask, is_causal, scale), keep, gain).astype(v.dtype), v)


@rule(has_settings=True)
def attention_backward(
    _: AtenOp,
    g: Tensor,
    result: Tensor,
    q: Tensor,
    k: Tensor,
    v: Tensor,
    mask: Tensor | None,
    keep: Tensor | None,
    gain: Value,
    is_causal: bool,
    scale: Value,
) -> list[Tensor]:
    weights = _weights(q, k, mask, is_causal, scale)
    for_v = _mixed(_dropped(weights, keep, gain).astype(v.dtype).move_axis(-1, -2), g)
    expected = total(wide(g) * wide(result), [g.rank - 1])
    for_scores = (
        weights * (_dropped(_scores(g, v), keep, gain) - expected) * cast(scale, weights.dtype)
    ).astype(q.dtype)
    return [_mixed(for_scores, k), _mixed(for_scores.move_axis(-1, -2), q), for_v]
