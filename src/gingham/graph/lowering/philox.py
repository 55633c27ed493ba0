"""The Philox4x32-10 generator (Salmon et al., 2011), with its bits laid out as XLA has them."""

import math

from gingham.base.dtypes import U32, U64, DType, unsigned
from gingham.base.target import ceil_div
from gingham.graph.tensor import Shape, Tensor, concatenate, iota, stack

MULTIPLIERS = (0xD2511F53, 0xCD9E8D57)
KEY_STEPS = (0x9E3779B9, 0xBB67AE85)
ROUNDS = 10


def random_bits(state: Tensor, shape: Shape, dtype: DType) -> tuple[Tensor, Tensor]:
    """The new state and the bits. A state is a key, then one or two words of a counter."""
    key, low, *rest = (state.slice(range(n, n + 1)) for n in range(state.size))
    high = rest[0] if rest else key
    words = math.prod(shape) * (2 if dtype.itemsize == 8 else 1)
    blocks = ceil_div(words, 4)

    def advanced(steps: Tensor | int) -> list[Tensor]:
        return [low + steps, high + (low + steps < low).astype(U64)]

    x = [half for word in advanced(iota((blocks,), 0, U64)) for half in _halves(word)]
    keys = _halves(key)
    for _ in range(ROUNDS):
        (low0, high0), (low1, high1) = (
            _halves(x[2 * n].astype(U64) * MULTIPLIERS[n]) for n in (0, 1)
        )
        x = [high1 ^ x[1] ^ keys[0], low1, high0 ^ x[3] ^ keys[1], low0]
        keys = [half + step for half, step in zip(keys, KEY_STEPS, strict=True)]
    if dtype.itemsize == 8:
        x = [x[n].astype(U64) | x[n + 1].astype(U64) << 32 for n in (0, 2)]
    stream = stack(x).reshape(blocks * len(x)).slice(range(math.prod(shape)))
    new_state = concatenate([key, *advanced(blocks)][: state.size], 0)
    return new_state, stream.astype(unsigned(dtype)).bitcast(dtype).reshape(*shape)


def _halves(word: Tensor) -> list[Tensor]:
    return [word.astype(U32), (word >> 32).astype(U32)]
