"""Philox4x32-10 and Threefry2x32-20 (Salmon et al., 2011), with their bits laid out as XLA has them.

Each takes a state, which is a key and then a counter, and gives the next state and the bits.
"""

import math
from collections.abc import Sequence

from gingham.base.dtypes import U32, U64, DType, unsigned
from gingham.base.target import ceil_div
from gingham.graph.tensor import Shape, Tensor, concatenate, iota, stack

MULTIPLIERS = (0xD2511F53, 0xCD9E8D57)
KEY_STEPS = (0x9E3779B9, 0xBB67AE85)
PHILOX_ROUNDS = 10
ROTATIONS = ((13, 15, 26, 6), (17, 29, 16, 24))
KEY_PARITY = 0x1BD11BDA


def philox(state: Tensor, shape: Shape, dtype: DType) -> tuple[Tensor, Tensor]:
    key, low, *rest = _words(state)
    high = rest[0] if rest else key
    words = math.prod(shape) * (2 if dtype.itemsize == 8 else 1)
    blocks = ceil_div(words, 4)

    def advanced(steps: Tensor | int) -> list[Tensor]:
        return [low + steps, high + (low + steps < low).astype(U64)]

    x = [half for word in advanced(iota((blocks,), 0, U64)) for half in _halves(word)]
    keys = _halves(key)
    for _ in range(PHILOX_ROUNDS):
        (low0, high0), (low1, high1) = (
            _halves(x[2 * n].astype(U64) * MULTIPLIERS[n]) for n in (0, 1)
        )
        x = [high1 ^ x[1] ^ keys[0], low1, high0 ^ x[3] ^ keys[1], low0]
        keys = [half + step for half, step in zip(keys, KEY_STEPS, strict=True)]
    if dtype.itemsize == 8:
        x = [_joined(x[:2]), _joined(x[2:])]
    stream = stack(x).reshape(blocks * len(x)).slice(range(math.prod(shape)))
    new_state = concatenate([key, *advanced(blocks)][: state.size], 0)
    return new_state, stream.astype(unsigned(dtype)).bitcast(dtype).reshape(*shape)


def threefry(state: Tensor, shape: Shape, dtype: DType) -> tuple[Tensor, Tensor]:
    key, counter, *_ = _words(state)
    # A block's two words are neighbours along the first even axis, or else along the longest.
    extents = shape or (1,)
    axis = next((a for a, n in enumerate(extents) if n % 2 == 0), extents.index(max(extents)))
    outer, inner = math.prod(extents[:axis]), math.prod(extents[axis + 1 :])
    pairs = extents[axis] if dtype.itemsize == 8 else ceil_div(extents[axis], 2)
    blocks = outer * pairs * inner

    x, keys = _halves(counter + iota((blocks,), 0, U64)), _halves(key)
    keys.append(keys[0] ^ keys[1] ^ KEY_PARITY)
    a, b = x[0] + keys[0], x[1] + keys[1]
    for turn in range(1, 6):
        for distance in ROTATIONS[(turn - 1) % 2]:
            a += b
            b = a ^ (b << distance | b >> 32 - distance)
        a, b = a + keys[turn % 3], b + keys[(turn + 1) % 3] + turn

    if dtype.itemsize == 8:
        bits = _joined([a, b])
    else:
        bits = concatenate([word.reshape(outer, pairs, 1, inner) for word in (a, b)], 2)
        bits = bits.reshape(outer, 2 * pairs, inner).slice_axis(1, slice(extents[axis]))
    new_state = concatenate([key, counter + blocks], 0)
    return new_state, bits.astype(unsigned(dtype)).bitcast(dtype).reshape(*shape)


def _words(state: Tensor) -> list[Tensor]:
    return [state.slice(range(n, n + 1)) for n in range(state.size)]


def _halves(word: Tensor) -> list[Tensor]:
    return [word.astype(U32), (word >> 32).astype(U32)]


def _joined(halves: Sequence[Tensor]) -> Tensor:
    return halves[0].astype(U64) | halves[1].astype(U64) << 32
