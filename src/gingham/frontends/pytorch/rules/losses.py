"""Loss functions and their gradients."""

from typing import Any

from gingham.base.dtypes import I32, I64
from gingham.base.errors import NotOnDeviceError
from gingham.frontends.pytorch.rules.indexing import take_rows
from gingham.frontends.pytorch.rules.pointwise import Formula, clamp, in_common_type, sign
from gingham.frontends.pytorch.rules.table import AtenOp, Complaint, Limit, Value, cast, rule, wide
from gingham.graph.lowering.indexing import take_along
from gingham.graph.lowering.reductions import total
from gingham.graph.lowering.special import exp, log, log1p
from gingham.graph.tensor import Tensor, apply, iota, where

NONE, MEAN, SUM = range(3)


def _reduced(losses: Tensor, reduction: int) -> Tensor:
    if reduction == NONE:
        return losses
    return total(losses, range(losses.rank)) / (losses.size if reduction == MEAN else 1)


def _labels(
    x: Tensor, labels: Tensor, weight: Tensor | None, ignored: int
) -> tuple[int, Tensor, Tensor]:
    """The axis of the classes. With an extent of 1 there: the labels, and the weight of each."""
    if labels.dtype != I64:
        raise NotOnDeviceError(f"its labels are {labels.dtype}")
    axis = min(x.rank - 1, 1)
    labels = labels.reshape(*x.shape[:axis], 1, *x.shape[axis + 1 :])
    counts = labels.ne(ignored)
    weights = (
        counts.astype(x.dtype)
        if weight is None
        else where(counts, take_rows(wide(weight), labels), 0)
    )
    return axis, labels, weights


@rule("nll_loss_forward nll_loss2d_forward")
def nll_loss(
    op: AtenOp, x: Tensor, labels: Tensor, weight: Tensor | None, reduction: int, ignored: int
) -> list[Any]:
    axis, labels, weights = _labels(x := wide(x), labels, weight, ignored)
    counts = labels.ne(ignored)
    complaint = Complaint(IndexError, "Target {} is out of bounds.")
    op.confine(labels, Limit(0, x.shape[axis] - 1, ignored, complaint))
    losses = where(counts, -take_along(x, labels, axis) * weights, 0) if x.size else weights
    if reduction == NONE and x.rank > 1:
        return [losses, 0]
    loss, whole = (total(y, range(y.rank)) for y in (losses, weights))
    return [loss / whole if reduction == MEAN else loss, whole]


@rule("nll_loss_backward nll_loss2d_backward")
def nll_loss_backward(
    _: AtenOp,
    g: Tensor,
    x: Tensor,
    labels: Tensor,
    weight: Tensor | None,
    reduction: int,
    ignored: int,
    whole: Tensor,
) -> Tensor:
    axis, labels, weights = _labels(wide(x), labels, weight, ignored)
    g = wide(g).reshape(*labels.shape) if g.size > 1 else wide(g).reshape()
    share = -weights * (g / wide(whole) if reduction == MEAN else g)
    chosen = where(labels.eq(ignored), -1, labels.astype(I32))
    return where(iota(x.shape, axis).eq(chosen), share, 0)


def _of_difference(name: str, loss: Formula, slope: Formula) -> None:
    @rule(name, has_settings=True)
    def forward(op: AtenOp, x: Tensor, target: Tensor, reduction: int, *rest: Value) -> Tensor:
        x, target = in_common_type(op, (x, target))
        return _reduced(loss(x - target, *(cast(y, x.dtype) for y in rest)), reduction)

    @rule(f"{name}_backward", has_settings=True)
    def backward(
        op: AtenOp, g: Tensor, x: Tensor, target: Tensor, reduction: int, *rest: Value
    ) -> Any:
        g, x, target = in_common_type(op, (g, x, target))
        return (
            g
            * slope(x - target, *(cast(y, x.dtype) for y in rest))
            / (x.size if reduction == MEAN else 1)
        )


_of_difference("mse_loss", lambda d: d * d, lambda d: d * 2)
_of_difference(
    "smooth_l1_loss",
    lambda d, beta: where(abs(d) < beta, d * d * 0.5 / beta, abs(d) - 0.5 * beta),
    lambda d, beta: where(abs(d) >= beta, sign(d), d / beta),
)
_of_difference(
    "huber_loss",
    lambda d, delta: where(abs(d) < delta, d * d * 0.5, (abs(d) - 0.5 * delta) * delta),
    lambda d, delta: clamp(d, -delta, delta),
)


@rule()
def binary_cross_entropy(
    op: AtenOp, x: Tensor, target: Tensor, weight: Tensor | None, reduction: int
) -> Tensor:
    x, target, weight = in_common_type(op, (x, target.reshape(*x.shape), weight))
    for name, y in (("input", x), ("target", target)):
        op.forbid(
            ~((y >= 0) & (y <= 1)),
            y,
            RuntimeError,
            f"all elements of {name} should be between 0 and 1",
        )
    losses = (target - 1) * clamp(log1p(-x), -100, None) - target * clamp(log(x), -100, None)
    return _reduced(losses if weight is None else losses * weight, reduction)


@rule()
def binary_cross_entropy_backward(
    op: AtenOp, g: Tensor, x: Tensor, target: Tensor, weight: Tensor | None, reduction: int
) -> Tensor:
    g, x, target, weight = in_common_type(op, (g, x, target.reshape(*x.shape), weight))
    slope: Tensor = g * (x - target) / apply("maximum", (1 - x) * x, 1e-12)
    return (slope if weight is None else slope * weight) / (x.size if reduction == MEAN else 1)


@rule()
def binary_cross_entropy_with_logits(
    op: AtenOp,
    x: Tensor,
    target: Tensor,
    weight: Tensor | None,
    positive: Tensor | None,
    reduction: int,
) -> Tensor:
    x, target, weight, positive = in_common_type(op, (x, target, weight, positive))
    surprise = log1p(exp(-abs(x))) - apply("minimum", x, 0)
    surprise = surprise if positive is None else surprise * ((positive - 1) * target + 1)
    losses = (1 - target) * x + surprise
    return _reduced(losses if weight is None else losses * weight, reduction)
