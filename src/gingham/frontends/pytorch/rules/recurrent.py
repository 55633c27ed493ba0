"""One direction of a recurrent layer as a loop, and its gradient as another, backwards in time.

The loops hold only what must be done step by step. The input's share of every gate is computed beforehand,
and the weights' gradient afterwards, each in one large product. A state is [h], or [h, c] for an LSTM.
"""

from collections.abc import Sequence

from gingham.base.dtypes import I32
from gingham.frontends.pytorch.rules.products import matmul
from gingham.frontends.pytorch.rules.table import AtenOp, rule, wide
from gingham.graph.lowering.control import repeat
from gingham.graph.lowering.indexing import dynamic_slice, dynamic_update_slice
from gingham.graph.lowering.numerics import logistic
from gingham.graph.tensor import Tensor, apply, concatenate, full, scalar, where

Tensors = Sequence[Tensor]


def _tanh(x: Tensor) -> Tensor:
    return apply("tanh", x)


def _parts(x: Tensor, count: int) -> list[Tensor]:
    width = x.shape[-1] // count
    return [x.slice_axis(-1, range(n * width, (n + 1) * width)) for n in range(count)]


def _lstm_gates(given: Tensor, own: Tensor) -> list[Tensor]:
    i, f, g, o = (a + b for a, b in zip(_parts(given, 4), _parts(own, 4), strict=True))
    return [logistic(i), logistic(f), _tanh(g), logistic(o)]


def _gru_gates(given: Tensor, own: Tensor) -> list[Tensor]:
    (r, z, n), (own_r, own_z, own_n) = _parts(given, 3), _parts(own, 3)
    reset = logistic(r + own_r)
    return [reset, logistic(z + own_z), _tanh(n + reset * own_n), own_n]


def _cell(mode: str, given: Tensor, own: Tensor, state: Tensors) -> list[Tensor]:
    """From the input's and the state's shares of the gates, to the next state."""
    if mode == "lstm":
        i, f, g, o = _lstm_gates(given, own)
        return [o * _tanh(c := f * state[1] + i * g), c]
    if mode == "gru":
        _, z, n, _ = _gru_gates(given, own)
        return [n + z * (state[0] - n)]
    return [_tanh(given + own) if mode == "rnn_tanh" else apply("maximum", given + own, 0)]


def _cell_backward(
    mode: str, given: Tensor, own: Tensor, state: Tensors, upstream: Tensors
) -> tuple[list[Tensor], list[Tensor]]:
    """For the gates, and for the state but for its way through them. A GRU's two shares differ."""
    dh, nothing = upstream[0], full(state[0].shape, 0, own.dtype)
    if mode == "lstm":
        i, f, g, o = _lstm_gates(given, own)
        shown = _tanh(f * state[1] + i * g)
        dc = upstream[1] + dh * o * (1 - shown * shown)
        gates = (
            dc * g * i * (1 - i),
            dc * state[1] * f * (1 - f),
            dc * i * (1 - g * g),
            dh * shown * o * (1 - o),
        )
        return [concatenate(gates, -1)], [nothing, dc * f]
    if mode == "gru":
        r, z, n, own_n = _gru_gates(given, own)
        dn = dh * (1 - z) * (1 - n * n)
        both = dn * own_n * r * (1 - r), dh * (state[0] - n) * z * (1 - z)
        return [concatenate([*both, dn], -1), concatenate([*both, dn * r], -1)], [dh * z]
    (h,) = _cell(mode, given, own, state)
    return [dh * (1 - h * h) if mode == "rnn_tanh" else where(h <= 0, 0, dh)], [nothing]


def _at(history: Tensor, time: Tensor) -> Tensor:
    starts = [time, scalar(0, I32), scalar(0, I32)]
    return dynamic_slice(history, starts, (1, *history.shape[1:])).reshape(*history.shape[1:])


def _noted(histories: Tensors, values: Tensors, time: Tensor) -> list[Tensor]:
    starts, pairs = [time, scalar(0, I32), scalar(0, I32)], zip(histories, values, strict=True)
    return [dynamic_update_slice(history, x.reshape(1, *x.shape), starts) for history, x in pairs]


def _held(
    active: Tensor | None, time: Tensor, new: Tensors, old: Sequence[Tensor | float]
) -> list[Tensor]:
    """A sequence keeps what it has, at steps beyond its end."""
    if active is None:
        return list(new)
    return [where(_at(active, time), a, b) for a, b in zip(new, old, strict=True)]


@rule()
def recurrence(
    op: AtenOp,
    mode: str,
    given: Tensor,
    start: Tensors,
    weight: Tensor,
    bias: Tensor,
    active: Tensor | None,
) -> list[Tensor]:
    """The state's share of the gates at each step, and each part of the state after it."""
    given, weight, bias, count = wide(given), wide(weight), wide(bias), len(start)

    def step(time: Tensor, *carried: Tensor) -> list[Tensor]:
        state = carried[:count]
        own = matmul(state[0], weight.transpose(1, 0)) + bias
        new = _held(active, time, _cell(mode, _at(given, time), own, state), state)
        return [*new, *_noted(carried[count:], [own, *new], time)]

    histories = [full(x[0], 0, given.dtype) for x in op.types if x]
    return repeat(given.shape[0], step, [*map(wide, start), *histories])[count:]


@rule()
def recurrence_backward(
    op: AtenOp,
    mode: str,
    upstream: Tensor,
    last: Tensors,
    given: Tensor,
    own: Tensor,
    before: Tensors,
    weight: Tensor,
    active: Tensor | None,
) -> list[Tensor]:
    """For the first state, and for the gates. `before` has the state before each step."""
    weight, count, steps = wide(weight), len(last), given.shape[0]

    def step(back: Tensor, *carried: Tensor) -> list[Tensor]:
        time = (steps - 1) - back
        later = [carried[0] + wide(_at(upstream, time)), *carried[1:count]]
        shares, state = ([wide(_at(x, time)) for x in xs] for xs in ((given, own), before))
        gates, direct = _cell_backward(mode, shares[0], shares[1], state, later)
        gates = _held(active, time, gates, [0] * len(gates))
        direct = _held(active, time, direct, later)
        return [
            direct[0] + matmul(gates[-1], weight),
            *direct[1:],
            *_noted(carried[count:], gates, time),
        ]

    histories = [full(x[0], 0, weight.dtype) for x in op.types[count:] if x]
    return repeat(steps, step, [*map(wide, last), *histories])
