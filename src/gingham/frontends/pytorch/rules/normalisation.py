"""Batch, layer and group normalisation."""

import math
from collections.abc import Sequence
from typing import Any

from gingham.frontends.pytorch.rules.table import AtenOp, Value, cast, rule, wide
from gingham.graph.lowering import normalisation
from gingham.graph.lowering.normalisation import affine, moments, moments_in_one_pass
from gingham.graph.lowering.reductions import average, kept, total
from gingham.graph.tensor import Tensor, apply, full

Maybe = Tensor | None


def _inverse_deviation(variance: Tensor, epsilon: Value) -> Tensor:
    return apply("rsqrt", variance + cast(epsilon, variance.dtype))


def _for_input(g: Tensor, normal: Tensor, axes: Sequence[int]) -> Tensor:
    """The gradient through the statistics, before its division by the deviation."""
    return g - average(g, axes) - normal * average(g * normal, axes)


@rule("native_batch_norm _native_batch_norm_legit", has_settings=True)
def batch_norm(
    op: AtenOp,
    x: Tensor,
    weight: Maybe,
    bias: Maybe,
    running_mean: Maybe,
    running_variance: Maybe,
    is_training: bool,
    momentum: Value,
    epsilon: Value,
) -> list[Tensor]:
    x, axes = wide(x), x.other_axes(1)
    if is_training:
        mean, variance = moments_in_one_pass(x, axes)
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
    inverse = _inverse_deviation(variance, epsilon)
    return [normalisation.batch_norm(x, mean, inverse, weight, bias), mean, inverse]


@rule("_native_batch_norm_legit.no_stats", has_settings=True)
def batch_norm_without_history(
    op: AtenOp, x: Tensor, weight: Maybe, bias: Maybe, is_training: bool, _: Value, epsilon: Value
) -> list[Tensor]:
    return batch_norm(op, x, weight, bias, None, None, is_training, 0, epsilon)


@rule(has_settings=True)
def native_batch_norm_backward(
    _: AtenOp,
    g: Tensor,
    x: Tensor,
    weight: Maybe,
    running_mean: Tensor,
    running_variance: Tensor,
    mean: Tensor,
    inverse: Tensor,
    is_training: bool,
    epsilon: Value,
    wanted: list[bool],
) -> list[Tensor]:
    g, x, axes = wide(g), wide(x), x.other_axes(1)
    if not is_training:
        mean, inverse = running_mean, _inverse_deviation(wide(running_variance), epsilon)
    mean, inverse = (kept(y.astype(x.dtype), x, axes) for y in (mean, inverse))
    return normalisation.batch_norm_gradients(g, x, mean, inverse, weight, axes, is_training)


@rule(has_settings=True)
def native_layer_norm(
    _: AtenOp, x: Tensor, shape: list[int], weight: Maybe, bias: Maybe, epsilon: Value
) -> list[Tensor]:
    mean, variance = moments(x := wide(x), range(x.rank - len(shape), x.rank))
    inverse = _inverse_deviation(variance, epsilon)
    return [affine((x - mean) * inverse, weight, bias, shape), mean, inverse]


@rule()
def native_layer_norm_backward(
    _: AtenOp,
    g: Tensor,
    x: Tensor,
    shape: list[int],
    mean: Tensor,
    inverse: Tensor,
    weight: Maybe,
    *rest: Any,
) -> list[Tensor]:
    g, x, first = wide(g), wide(x), x.rank - len(shape)
    axes, others = range(first, x.rank), range(first)
    mean, inverse = (kept(y.astype(x.dtype), x, axes) for y in (mean, inverse))
    normal = (x - mean) * inverse
    for_x = _for_input(affine(g, weight, None, shape), normal, axes) * inverse
    return [for_x, total(g * normal, others), total(g, others)]


def _in_groups(x: Tensor, batch: int, channels: int, area: int, groups: int) -> Tensor:
    """As [batch, area, group, channel], which is how a convolution leaves it."""
    return wide(x).reshape(batch, groups, channels // groups, area).transpose(0, 3, 1, 2)


@rule(has_settings=True)
def native_group_norm(
    _: AtenOp,
    x: Tensor,
    weight: Maybe,
    bias: Maybe,
    batch: int,
    channels: int,
    area: int,
    groups: int,
    epsilon: Value,
) -> list[Tensor]:
    mean, variance = moments(x := _in_groups(x, batch, channels, area, groups), [1, 3])
    inverse = _inverse_deviation(variance, epsilon)
    y = affine((x - mean) * inverse, weight, bias, x.shape[2:])
    return [y.transpose(0, 2, 3, 1), mean if area else full(mean.shape, 0, mean.dtype), inverse]


@rule()
def native_group_norm_backward(
    _: AtenOp, g: Tensor, x: Tensor, mean: Tensor, inverse: Tensor, weight: Maybe, *rest: Any
) -> list[Tensor]:
    g, x = (_in_groups(y, *rest[:4]) for y in (g, x))
    mean, inverse = (kept(y.astype(x.dtype), x, [1, 3]) for y in (mean, inverse))
    normal = (x - mean) * inverse
    for_x = _for_input(affine(g, weight, None, x.shape[2:]), normal, [1, 3]) * inverse
    return [for_x.transpose(0, 2, 3, 1), total(g * normal, [0, 1]), total(g, [0, 1])]
