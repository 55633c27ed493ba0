"""The fused optimizers, and the loss scaler's two operators. All write their operands."""

import functools

from gingham.base.dtypes import F32, widened
from gingham.frontends.pytorch.rules.pointwise import lerp
from gingham.frontends.pytorch.rules.table import AtenOp, Value, cast, rule, wide
from gingham.graph.lowering.numerics import is_finite
from gingham.graph.lowering.reductions import total
from gingham.graph.lowering.special import sqrt
from gingham.graph.nodes import Copy, Node
from gingham.graph.tensor import Tensor, apply, where

Tensors = list[Tensor]


class _WeightUpdate:
    """Of one parameter. Nothing changes in a step for which the loss scaler has found an overflow."""

    def __init__(
        self, op: AtenOp, grad: Tensor, maximises: bool, scale: Value | None, overflow: Value | None
    ) -> None:
        self.op, self.dtype = op, widened(grad.dtype)
        self.skips = None if overflow is None else cast(overflow, F32).ne(0).reshape()
        g = wide(grad)
        if scale is not None:
            g = self.write(grad, g / self.number(scale))
        self.gradient = -g if maximises else g

    def number(self, x: Value) -> Tensor:
        return cast(x, self.dtype).reshape()

    def write(self, old: Tensor, new: Tensor) -> Tensor:
        self.op.writes.append(
            (old, new if self.skips is None else where(self.skips, wide(old), new))
        )
        return new


@rule()
def fused_adam(
    op: AtenOp,
    parameters: Tensors,
    grads: Tensors,
    means: Tensors,
    squares: Tensors,
    peaks: Tensors,
    steps: list[Value],
    rate: Value,
    pace1: Value,
    pace2: Value,
    decay: Value,
    epsilon: Value,
    is_decoupled: bool,
    maximises: bool,
    *scaler: Tensor | None,
) -> None:
    for n, parameter in enumerate(parameters):
        update, x = _WeightUpdate(op, grads[n], maximises, *scaler), wide(parameter)
        g, scalars = update.gradient, (rate, pace1, pace2, steps[n], decay, epsilon)
        lr, p1, p2, step, shrink, tiny = map(update.number, scalars)
        if is_decoupled:
            x *= 1 - lr * shrink
        else:  # An infinite weight times no decay is no NaN.
            g = where(shrink.eq(0), g, g + x * shrink)
        mean = update.write(means[n], lerp(wide(means[n]), g, p1))
        square = update.write(squares[n], wide(squares[n]) * (1 - p2) + g * p2 * g)
        if peaks:
            square = update.write(peaks[n], apply("maximum", wide(peaks[n]), square))
        first, second = _correction(p1, step), _correction(p2, step)
        update.write(parameter, x - lr / first * mean / (sqrt(square) / sqrt(second) + tiny))


def _correction(pace: Tensor, step: Tensor) -> Tensor:
    """1 - beta ** step, in an array of its own, so that no kernel computes it for every element."""
    value = -apply("exponential_minus_one", apply("log_plus_one", -pace) * step)
    return Tensor(Node(Copy(), [value.node], value.dtype, 1), ())


@rule("_fused_sgd")
def sgd(
    op: AtenOp,
    parameters: Tensors,
    grads: Tensors,
    velocities: Tensors,
    decay: Value,
    momentum: Value,
    rate: Value,
    dampening: Value,
    nesterov: bool,
    maximises: bool,
    is_first: bool,
    *scaler: Tensor | None,
) -> None:
    for n, parameter in enumerate(parameters):
        update, x = _WeightUpdate(op, grads[n], maximises, *scaler), wide(parameter)
        g, keep = update.gradient + x * update.number(decay), update.number(momentum)
        if velocities:
            moved = wide(velocities[n]) * keep + g * (1 - update.number(dampening))
            velocity = update.write(velocities[n], g if is_first else moved)
            g = g + velocity * keep if nesterov else velocity
        update.write(parameter, x - g * update.number(rate))


@rule("_amp_foreach_non_finite_check_and_unscale")
def unscale(op: AtenOp, grads: Tensors, overflow: Tensor, inverse: Tensor) -> None:
    op.writes.extend((g, wide(g) * inverse.astype(widened(g.dtype)).reshape()) for g in grads)
    flags = (total(~is_finite(g), range(g.rank), "or").reshape() for g in grads)
    op.writes.append((overflow, where(functools.reduce(Tensor.__or__, flags), 1, overflow)))


@rule("_amp_update_scale")
def update_scale(
    op: AtenOp,
    scale: Tensor,
    streak: Tensor,
    overflow: Tensor,
    growth: float,
    backoff: float,
    interval: int,
) -> Tensor:
    failed = overflow.ne(0)
    grows = (streak + 1).eq(interval)
    op.writes.append((streak, where(failed | grows, 0, streak + 1)))
    return where(
        failed, scale * backoff, where(grows & is_finite(scale * growth), scale * growth, scale)
    )
