"""TensorFlow's CPU random numbers, written out in operations that XLA compiles.

XLA's own versions of these operations keep no state, and make other numbers from the same seeds.
"""

import functools
import math
import secrets
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from gingham.frontends.tensorflow import private
from gingham.frontends.tensorflow.private import Operation, Tensor, tf

MULTIPLIERS, KEY_STEPS = (0xD2511F53, 0xCD9E8D57), (0x9E3779B9, 0xBB67AE85)
SCRAMBLING_KEY = 0x02461E29_3EC8F720
PHILOX = 1
RESERVED = 256
"""A stream skips so many blocks for each number that it gives, and a truncated draw for each four."""
TRIES = 4
"""Blocks in which to find four normals within two deviations. One draw in 10^14 would need more."""

Blocks = Callable[[Tensor], Tensor]
"""For each of some distances along a stream, four random words."""


def _u64(value: Any) -> Tensor:
    return tf.cast(value, tf.uint64) if tf.is_tensor(value) else tf.constant(value, tf.uint64)


def _halves(x: Tensor) -> list[Tensor]:
    return [tf.cast(half, tf.uint32) for half in (x, tf.bitwise.right_shift(x, _u64(32)))]


def _joined(low: Tensor, high: Tensor) -> Tensor:
    return _u64(low) + tf.bitwise.left_shift(_u64(high), _u64(32))


def _philox(key: Tensor, low: Tensor, high: Tensor, distances: Tensor) -> Tensor:
    xor, place = tf.bitwise.bitwise_xor, low + distances
    words, keys = [*_halves(place), *_halves(high + _u64(place < low))], _halves(key)
    for _ in range(10):
        (low0, high0), (low1, high1) = (
            _halves(_u64(word) * _u64(x)) for word, x in zip(words[::2], MULTIPLIERS, strict=True)
        )
        words = [xor(xor(high1, words[1]), keys[0]), low1, xor(xor(high0, words[3]), keys[1]), low0]
        keys = [x + np.uint32(step) for x, step in zip(keys, KEY_STEPS, strict=True)]
    return tf.stack(words, -1)


@functools.cache
def _traced_philox() -> Any:
    """Traced once, since it is some two hundred operations."""
    specs = [*[tf.TensorSpec([], tf.uint64)] * 3, tf.TensorSpec([None], tf.uint64)]
    return tf.function(_philox, specs, autograph=False)


def _blocks(key: Tensor, low: Tensor, high: Tensor) -> Blocks:
    return lambda distances: _traced_philox()(key, low, high, _u64(distances))


def _words(blocks: Blocks, size: Tensor) -> Tensor:
    """Whole blocks, with at least so many words."""
    return tf.reshape(blocks(tf.range((size + 3) // 4)), [-1])


def _unit(words: Tensor, dtype: Any = tf.float32) -> Tensor:
    """Their lowest bits become the mantissa of a number from 1 to 2."""
    unsigned = tf.as_dtype(f"uint{8 * dtype.size}")
    one, two = (np.array([1, 2], dtype.as_numpy_dtype).view(unsigned.as_numpy_dtype)).tolist()
    mantissas = tf.bitwise.bitwise_and(
        tf.cast(words, unsigned), tf.constant(two - one - 1, unsigned)
    )
    return tf.bitcast(mantissas + tf.constant(one, unsigned), dtype) - 1


def _box_muller(words: Tensor) -> Tensor:
    first, second = tf.unstack(tf.reshape(_unit(words), [-1, 2]), axis=1)
    radius, angle = tf.sqrt(-2 * tf.math.log(tf.maximum(first, 1e-7))), 2 * math.pi * second
    return tf.stack([tf.sin(angle) * radius, tf.cos(angle) * radius], -1)


def _uniform(blocks: Blocks, size: Tensor, dtype: Any) -> Tensor:
    if dtype.size < 8:
        return _unit(_words(blocks, size), dtype)
    words = _words(blocks, 2 * size)
    return _unit(_joined(words[1::2], words[::2]), dtype)


def _normal(blocks: Blocks, size: Tensor, dtype: Any) -> Tensor:
    return tf.cast(_box_muller(_words(blocks, size)), dtype)


def _truncated_normal(blocks: Blocks, size: Tensor, dtype: Any) -> Tensor:
    distances = _u64(tf.range((size + 3) // 4))[:, None] * _u64(RESERVED) + _u64(list(range(TRIES)))
    draws = tf.reshape(_box_muller(blocks(tf.reshape(distances, [-1]))), [-1, 1, 4 * TRIES])
    inside = tf.abs(draws) < 2
    rank = tf.cumsum(tf.cast(inside, tf.int32), axis=-1)
    chosen = inside & tf.equal(rank, [[1], [2], [3], [4]])
    return tf.cast(tf.reduce_sum(tf.where(chosen, draws, 0.0), -1), dtype)


def _bits(blocks: Blocks, size: Tensor, dtype: Any) -> Tensor:
    words = _words(blocks, size * (dtype.size // 4))
    return tf.bitcast(_joined(words[::2], words[1::2]) if dtype.size == 8 else words, dtype)


def _integers(blocks: Blocks, size: Tensor, dtype: Any, low: Tensor, high: Tensor) -> Tensor:
    bits = _bits(blocks, size, tf.as_dtype(f"u{dtype.name}"))
    low_bits, span = (tf.bitcast(x, bits.dtype) for x in (low, high - low))
    return tf.bitcast(low_bits + tf.math.floormod(bits, span), dtype)


FLOATS, INTEGERS = ["float16", "bfloat16", "float32"], ["int32", "int64"]
DRAWS: dict[str, tuple[Callable[..., Tensor], list[str]]] = {
    "RandomUniform": (_uniform, [*FLOATS, "float64"]),
    "RandomNormal": (_normal, FLOATS),
    "TruncatedNormal": (_truncated_normal, FLOATS),
    "RandomUniformInt": (_integers, INTEGERS),
    "RandomUniformFullInt": (_bits, [*INTEGERS, "uint32", "uint64"]),
}
"""How to draw, and in which types. Any other draw is left to TensorFlow."""


def is_random(op: Operation) -> bool:
    named = any(word in op.type for word in ("Random", "Normal", "Multinomial", "Shuffle"))
    return named and not op.type.endswith("GetAlg")


def _kind(op: Operation) -> str:
    return str(op.type.removeprefix("Stateless").removesuffix("V2").replace("Standard", ""))


def can_draw(op: Operation) -> bool:
    return _kind(op) in DRAWS and op.outputs[0].dtype.name in DRAWS[_kind(op)][1]


def key_and_counter(seed: Tensor) -> list[Tensor]:
    """What a stateless operation makes of its pair of seeds."""
    low, high = tf.unstack(tf.bitcast(tf.cast(seed, tf.int64), tf.uint64), 2)
    words = tf.unstack(_blocks(_u64(SCRAMBLING_KEY), low, high)([0])[0], 4)
    return [tf.stack([_joined(*words[:2])]), tf.stack([_u64(0), _joined(*words[2:])])]


class RandomStream:
    """The state of one stateful operation."""

    def __init__(self, op: Operation) -> None:
        seeds = [op.get_attr(name) % (1 << 64) for name in ("seed", "seed2")]
        self.seeded = any(seeds)
        self.seeds = seeds if self.seeded else [secrets.randbits(64) for _ in seeds]
        self.position = private.new_variable(np.uint64(0))

    def rewind(self) -> None:
        if self.seeded:
            tf.raw_ops.AssignVariableOp(resource=self.position, value=_u64(0))


def has_stream(op: Operation) -> bool:
    return can_draw(op) and not op.type.startswith("Stateless")


def _advance(stream: RandomStream, shape: Tensor) -> list[Tensor]:
    """The key and the counter for this draw."""
    start = tf.raw_ops.ReadVariableOp(resource=stream.position, dtype=tf.uint64)
    start.set_shape([])
    size = _u64(tf.reduce_prod(shape))
    tf.raw_ops.AssignVariableOp(resource=stream.position, value=start + size * RESERVED)
    return [_u64(stream.seeds[:1]), tf.stack([start, _u64(stream.seeds[1])])]


def draw_on_cpu(op: Operation, inputs: Sequence[Tensor], stream: RandomStream) -> Tensor:
    """By TensorFlow's stateless kernel, so that the device and the CPU go on with one stream."""
    shape, *limits = inputs
    key, counter = _advance(stream, shape)
    rest = dict(zip(("minval", "maxval"), limits, strict=False)) or {"dtype": op.outputs[0].dtype}
    kernel = getattr(tf.raw_ops, f"Stateless{_kind(op)}V2")
    return kernel(shape=shape, key=key, counter=counter, alg=PHILOX, **rest)


def draw(op: Operation, inputs: Sequence[Tensor], stream: RandomStream | None) -> Tensor:
    shape, *rest = inputs
    if stream:
        key, counter = _advance(stream, shape)
    elif op.type.endswith("V2"):
        key, counter, _, *rest = rest  # CPUs have only one algorithm.
    else:
        key, counter = key_and_counter(rest.pop(0))
    blocks, size = _blocks(key[0], counter[0], counter[1]), tf.reduce_prod(tf.cast(shape, tf.int32))
    dtype = op.outputs[0].dtype
    drawn = DRAWS[_kind(op)][0](blocks, size, dtype, *rest)
    return tf.reshape(tf.reshape(drawn, [-1])[:size], shape)
