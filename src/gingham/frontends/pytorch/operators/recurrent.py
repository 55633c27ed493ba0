"""LSTM, GRU and RNN layers. Each direction of a layer is one operation, however many steps it has.

Packed sequences are padded, and a mask holds each state still beyond its sequence's end. So a program
serves any lengths.
"""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch.nn.functional import dropout, linear

from gingham.frontends.pytorch import private
from gingham.frontends.pytorch.operators.own import (
    define,
    is_first_order,
    operators,
    plain_gradients,
)
from gingham.frontends.pytorch.private import Tensor
from gingham.frontends.pytorch.recording.surveys import Layer

aten = torch.ops.aten
MODES = "lstm", "gru", "rnn_tanh", "rnn_relu"
Tensors = Sequence[Tensor]


def _cell(mode: str, given: Tensor, own: Tensor, state: Tensors) -> list[Tensor]:
    """From the input's and the state's shares of the gates, to the next state."""
    if mode == "lstm":
        i, f, g, o = (given + own).chunk(4, -1)
        c = f.sigmoid() * state[1] + i.sigmoid() * g.tanh()
        return [o.sigmoid() * c.tanh(), c]
    if mode == "gru":
        (r, z, n), (own_r, own_z, own_n) = given.chunk(3, -1), own.chunk(3, -1)
        new = (n + (r + own_r).sigmoid() * own_n).tanh()
        return [new + (z + own_z).sigmoid() * (state[0] - new)]
    return [(given + own).tanh() if mode == "rnn_tanh" else (given + own).relu()]


def _step_by_step(
    mode: str,
    given: Tensor,
    state: Tensors,
    weight: Tensor,
    bias: Tensor,
    active: Tensor | None,
    projection: Tensor | None = None,
) -> list[Tensor]:
    rows = []
    for time, share in enumerate(given):
        new = _cell(mode, share, own := linear(state[0], weight, bias), state)
        new[0] = new[0] if projection is None else linear(new[0], projection)
        state = (
            new
            if active is None
            else [a.where(active[time], b) for a, b in zip(new, state, strict=True)]
        )
        rows.append([own, *state])
    return [torch.stack(x) for x in zip(*rows, strict=True)]


def _unrolled(*arguments: Any) -> Tensors:
    """All of h, and then the last state."""
    _, *states = _step_by_step(*arguments)
    return states[0], *(x[-1] for x in states)


def _histories(_: str, given: Tensor, start: Tensors, *rest: Any) -> list[Tensor]:
    return [given.new_empty(len(given), *x.shape) for x in (given[0], *start)]


@define(
    "(str mode, Tensor given, Tensor[] start, Tensor weight, Tensor bias, Tensor? active) -> Tensor[]",
    _histories,
)
def recurrence(*arguments: Any) -> list[Tensor]:
    return _step_by_step(*arguments)


def _gradients(mode: str, upstream: Tensor, last: Tensors, given: Tensor, *_: Any) -> list[Tensor]:
    return [x.new_empty(x.shape) for x in (*last, *[given] * (1 + (mode == "gru")))]


@define(
    "(str mode, Tensor upstream, Tensor[] last, Tensor given, Tensor own, Tensor[] before, Tensor weight, "
    "Tensor? active) -> Tensor[]",
    _gradients,
)
def recurrence_backward(
    mode: str,
    upstream: Tensor,
    last: Tensors,
    given: Tensor,
    own: Tensor,
    before: Tensors,
    weight: Tensor,
    active: Tensor | None,
) -> list[Tensor]:
    """Autograd differentiates each step, which is independent of the rule's own derivatives."""
    results, later = _gradients(mode, upstream, last, given), list(last)
    for time in reversed(range(len(given))):
        later[0] = later[0] + upstream[time]
        with private.with_autograd():
            inputs = [x[time].clone().requires_grad_() for x in (given, own, *before)]
            state = inputs[2:]
            new = _cell(mode, inputs[0], inputs[1], state)
            new = (
                new
                if active is None
                else [a.where(active[time].clone(), b) for a, b in zip(new, state, strict=True)]
            )
            for_given, for_own, *later = torch.autograd.grad(
                new, inputs, later, materialize_grads=True
            )
        later[0] = later[0] + for_own @ weight
        results[len(last)][time], results[-1][time] = for_given, for_own
    return [*(x.contiguous() for x in later), *results[len(last) :]]


class _Recurrence(Layer):
    @staticmethod
    def forward(
        context: Any,
        mode: str,
        given: Tensor,
        weight: Tensor,
        bias: Tensor,
        active: Tensor | None,
        *start: Tensor,
    ) -> Tensors:
        own, *states = operators.recurrence(mode, given, start, weight, bias, active)
        context.key, context.settings = 0, mode
        context.save_for_backward(given, own, weight, bias, active, *start, *states)
        return states[0], *(x[-1].clone() for x in states)

    @staticmethod
    def backward(context: Any, upstream: Tensor, *last: Tensor) -> Sequence[Tensor | None]:
        given, own, weight, bias, active, *rest = context.saved_tensors
        if not is_first_order(upstream, *last):

            def plainly(given: Tensor, weight: Tensor, bias: Tensor, *start: Tensor) -> Tensors:
                return _unrolled(context.settings, given, start, weight, bias, active)

            operands = given, weight, bias, *rest[: len(last)]
            plain = plain_gradients(plainly, operands, (upstream, *last))
            return None, *plain[:3], None, *plain[3:]
        before = [
            torch.cat([x[None], xs[:-1]]) for x, xs in zip(rest, rest[len(last) :], strict=False)
        ]
        found = operators.recurrence_backward(
            context.settings, upstream, last, given, own, before, weight, active
        )
        for_own = found[-1].flatten(0, 1)
        for_weight = for_own.T @ before[0].flatten(0, 1)
        return None, found[len(last)], for_weight, for_own.sum(0), None, *found[: len(last)]


def _direction(
    mode: str, x: Tensor, start: Tensors, weights: Tensors, has_biases: bool, active: Tensor | None
) -> Tensors:
    for_input, for_state, *rest = weights
    biases = rest[:2] if has_biases else [None, for_state.new_zeros(len(for_state))]
    given, projections = linear(x, for_input, biases[0]), rest[2 * has_biases :]
    if projections or private.is_transformed():
        return _unrolled(mode, given, start, for_state, biases[1], active, *projections)
    results: Tensors = _Recurrence.apply(mode, given, for_state, biases[1], active, *start)
    return results


def _layers(
    mode: str,
    x: Tensor,
    active: Tensor | None,
    start: Tensor | Tensors,
    weights: Tensors,
    has_biases: bool,
    count: int,
    chance: float,
    is_training: bool,
    is_bidirectional: bool,
) -> tuple[Tensor, ...]:
    """Time is the first axis. They keep their weights' type even under autocast."""
    directions, finals = 1 + is_bidirectional, list[Tensors]()
    each = len(weights) // (count * directions)
    start = [start] if isinstance(start, torch.Tensor) else start
    if torch.is_autocast_enabled(private.NAME):
        x, *start = (y.to(weights[0].dtype) for y in (x, *start))
    for layer in range(count):
        x, outputs = dropout(x, chance, is_training) if layer else x, []
        for number in range(layer * directions, (layer + 1) * directions):

            def turned(y: Any, is_backwards: int = number % directions) -> Any:
                return y.flip(0) if is_backwards and y is not None else y

            own, state = weights[number * each : (number + 1) * each], [y[number] for y in start]
            with private.without_autocast():
                output, *final = _direction(mode, turned(x), state, own, has_biases, turned(active))
            outputs.append(turned(output))
            finals.append(final)
        x = torch.cat(outputs, -1)
    return x, *(torch.stack(y) for y in zip(*finals, strict=True))


def _padded(mode: str, x: Tensor, *arguments: Any) -> tuple[Tensor, ...]:
    *arguments_, is_batch_first = arguments
    x = x.transpose(0, 1) if is_batch_first else x
    if not len(x):
        raise RuntimeError("Expected sequence length to be larger than 0 in RNN")
    output, *final = _layers(mode, x, None, *arguments_)
    return output.transpose(0, 1) if is_batch_first else output, *final


def _packed(mode: str, data: Tensor, batch_sizes: Tensor, *arguments: Any) -> tuple[Tensor, ...]:
    active = torch.arange(int(batch_sizes[0]), device="cpu") < batch_sizes[:, None]
    sources = (active.flatten().cumsum(0) - 1).view(active.shape).to(data.device)
    places = active.flatten().nonzero()[:, 0].to(data.device)
    output, *final = _layers(mode, data[sources], active[..., None].to(data.device), *arguments)
    return output.flatten(0, 1)[places], *final


def _pack(x: Tensor, lengths: Tensor, is_batch_first: bool) -> tuple[Tensor, Tensor]:
    """Torch copies once for each distinct length. So it packs only the positions, for one gather."""
    if x.dim() < 2 or not x.numel():
        aten._pack_padded_sequence(x.cpu(), lengths, is_batch_first)  # It says what is amiss.
    positions = torch.arange(x.shape[:2].numel(), device="cpu").view(x.shape[:2])
    places, batch_sizes = aten._pack_padded_sequence(positions, lengths, is_batch_first)
    return x.flatten(0, 1)[places.to(x.device)], batch_sizes


def _pad(
    data: Tensor, batch_sizes: Tensor, is_batch_first: bool, padding: Any, length: int
) -> tuple[Tensor, Tensor]:
    positions = torch.arange(len(data), device="cpu")
    places, lengths = aten._pad_packed_sequence(positions, batch_sizes, False, len(data), length)
    padded = torch.cat([data, data.new_full([1, *data.shape[1:]], padding)])[places.to(data.device)]
    return padded.transpose(0, 1) if is_batch_first else padded, lengths


def _single(
    mode: str, x: Tensor, state: Any, for_input: Tensor, for_state: Tensor, *biases: Any
) -> Any:
    state = state if mode == "lstm" else [state]
    (input_bias, state_bias, *_) = (*biases, None, None)
    if any(y.shape[:-1] != x.shape[:-1] or y.shape != state[0].shape for y in state):
        raise RuntimeError(
            f"Input batch size {len(x)} doesn't match hidden batch size {len(state[-1])}"
        )
    new = _cell(
        mode, linear(x, for_input, input_bias), linear(state[0], for_state, state_bias), state
    )
    return tuple(new) if mode == "lstm" else new[0]


KERNELS: dict[str, Callable[..., Any]] = {
    **{f"{mode}.input": functools.partial(_padded, mode) for mode in MODES},
    **{f"{mode}.data": functools.partial(_packed, mode) for mode in MODES},
    "_pack_padded_sequence": _pack,
    "_pad_packed_sequence": _pad,
    **{f"{mode}_cell": functools.partial(_single, mode) for mode in MODES},
}
