"""Batch, layer and group normalisation."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

from gingham.frontends.pytorch.rules.table import (
    Operation,
    Value,
    average,
    cast,
    kept,
    rule,
    total,
    wide,
)
from gingham.graph.tensor import Tensor, apply

Optional = Tensor | None


def _statistics(x: Tensor, axes: Sequence[int]) -> tuple[Tensor, Tensor]:
    """The mean and the variance, from two passes."""
    centred = x - (mean := average(x, axes))
    return mean, average(centred * centred, axes)


def _in_one_pass(x: Tensor, axes: Sequence[int]) -> tuple[Tensor, Tensor]:
    """Squares are taken about a rough mean, so that little cancels even where the mean is large."""
    sample = x.slice(
        *(range(n)[:: math.ceil(n / 4) if a in axes else 1] for a, n in enumerate(x.shape))
    )
    near = x - (rough := average(sample, axes))
    shift = average(near, axes)
    return rough + shift, apply("maximum", average(near * near, axes) - shift * shift, 0)


def _affine(x: Tensor, weight: Optional, bias: Optional, shape: Sequence[int]) -> Tensor:
    x = x if weight is None else x * weight.astype(x.dtype).reshape(*shape)
    return x if bias is None else x + bias.astype(x.dtype).reshape(*shape)


def _for_input(g: Tensor, normal: Tensor, axes: Sequence[int]) -> Tensor:
    """The gradient through the statistics, before its division by the deviation."""
    return g - average(g, axes) - normal * average(g * normal, axes)


@rule("native_batch_norm _native_batch_norm_legit")
def batch_norm(
    op: Operation,
    x: Tensor,
    weight: Optional,
    bias: Optional,
    running_mean: Optional,
    running_variance: Optional,
    is_training: bool,
    momentum: Value,
    epsilon: float,
) -> list[Tensor]:
    x, axes = wide(x), x.other_axes(1)
    if is_training:
        mean, variance = _in_one_pass(x, axes)
        count, share = math.prod(x.extents(axes)), cast(momentum, x.dtype)
        for old, new in ((running_mean, mean), (running_variance, variance * count / (count - 1))):
            if old is not None:
                op.writes.append(
                    (old, old.astype(x.dtype) * (1 - share) + new.reshape(new.size) * share)
                )
    else:
        assert running_mean and running_variance
        mean, variance = (
            kept(y.astype(x.dtype), x, axes) for y in (running_mean, running_variance)
        )
    inverse = apply("rsqrt", variance + epsilon)
    gain = _affine(inverse, weight, None, mean.shape)
    return [_affine((x - mean) * gain, None, bias, mean.shape), mean, inverse]


@rule("_native_batch_norm_legit.no_stats")
def batch_norm_without_history(
    op: Operation,
    x: Tensor,
    weight: Optional,
    bias: Optional,
    is_training: bool,
    _: Value,
    epsilon: float,
) -> list[Tensor]:
    return batch_norm(op, x, weight, bias, None, None, is_training, 0, epsilon)


@rule()
def native_batch_norm_backward(
    _: Operation,
    g: Tensor,
    x: Tensor,
    weight: Optional,
    running_mean: Tensor,
    running_variance: Tensor,
    mean: Tensor,
    inverse: Tensor,
    is_training: bool,
    epsilon: float,
    wanted: list[bool],
) -> list[Tensor]:
    g, x, axes = wide(g), wide(x), x.other_axes(1)
    if not is_training:
        mean, inverse = running_mean, apply("rsqrt", wide(running_variance) + epsilon)
    mean, inverse = (kept(y.astype(x.dtype), x, axes) for y in (mean, inverse))
    centred, count = x - mean, math.prod(x.extents(axes))
    for_bias, for_weight = total(g, axes), total(g * centred, axes) * inverse
    if is_training:
        g = g - for_bias / count - centred * (for_weight * inverse / count)
    return [g * _affine(inverse, weight, None, mean.shape), for_weight, for_bias]


@rule()
def native_layer_norm(
    _: Operation, x: Tensor, shape: list[int], weight: Optional, bias: Optional, epsilon: float
) -> list[Tensor]:
    mean, variance = _statistics(x := wide(x), range(x.rank - len(shape), x.rank))
    inverse = apply("rsqrt", variance + epsilon)
    return [_affine((x - mean) * inverse, weight, bias, shape), mean, inverse]


@rule()
def native_layer_norm_backward(
    _: Operation,
    g: Tensor,
    x: Tensor,
    shape: list[int],
    mean: Tensor,
    inverse: Tensor,
    weight: Optional,
    *rest: Any,
) -> list[Tensor]:
    g, x, first = wide(g), wide(x), x.rank - len(shape)
    axes, others = range(first, x.rank), range(first)
    mean, inverse = (kept(y.astype(x.dtype), x, axes) for y in (mean, inverse))
    normal = (x - mean) * inverse
    for_x = _for_input(_affine(g, weight, None, shape), normal, axes) * inverse
    return [for_x, total(g * normal, others), total(g, others)]


def _in_groups(x: Tensor, batch: int, channels: int, area: int, groups: int) -> Tensor:
    """As [batch, area, group, channel], which is how a convolution leaves it."""
    return wide(x).reshape(batch, groups, channels // groups, area).transpose(0, 3, 1, 2)


@rule()
def native_group_norm(
    _: Operation, x: Tensor, weight: Optional, bias: Optional, *rest: Any
) -> list[Tensor]:
    *sizes, epsilon = rest
    mean, variance = _statistics(x := _in_groups(x, *sizes), [1, 3])
    inverse = apply("rsqrt", variance + epsilon)
    y = _affine((x - mean) * inverse, weight, bias, x.shape[2:])
    return [y.transpose(0, 2, 3, 1), mean, inverse]


@rule()
def native_group_norm_backward(
    _: Operation, g: Tensor, x: Tensor, mean: Tensor, inverse: Tensor, weight: Optional, *rest: Any
) -> list[Tensor]:
    g, x = (_in_groups(y, *rest[:4]) for y in (g, x))
    mean, inverse = (kept(y.astype(x.dtype), x, [1, 3]) for y in (mean, inverse))
    normal = (x - mean) * inverse
    for_x = _for_input(_affine(g, weight, None, x.shape[2:]), normal, [1, 3]) * inverse
    return [for_x.transpose(0, 2, 3, 1), total(g * normal, [0, 1]), total(g, [0, 1])]
