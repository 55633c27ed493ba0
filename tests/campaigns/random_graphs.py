"""Seeded random programs. To run many:  python -m tests.campaigns.random_graphs FIRST_SEED COUNT [cpu|gpu]

Values stay small whole numbers, so every order of summation gives the same bits and any difference
from JAX's CPU is a mistake.
"""

import math
import random
import sys

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from tests.helpers.harness import assert_agrees, using_engine

EXTENTS = (1, 2, 3, 4, 5, 8, 12, 17, 32, 70)
LARGEST = 20_000


def tamed(x):
    return jnp.remainder(x, 7) - 3


def cast(x, dtype):
    """An infinity would become an integer too large to add exactly."""
    return (x if jnp.issubdtype(dtype, jnp.floating) else jnp.clip(x, -99, 99)).astype(dtype)


def like(rng, pool, x):
    """Another value, bent to the shape of x."""
    same = [y for y in pool if y.shape == x.shape]
    y = rng.choice(same if same and rng.random() < 0.7 else pool)
    return cast(jnp.resize(y, x.shape), x.dtype)


def axis_of(rng, x):
    return rng.randrange(x.ndim)


def elementwise(rng, pool, x):
    y = like(rng, pool, x)
    return rng.choice([
        lambda: tamed(x + y), lambda: tamed(x * y), lambda: jnp.maximum(x, y), lambda: -x,
        lambda: jnp.where(x > y, x, 1 - y), lambda: jnp.maximum(x, 0) - (x > 0),
        lambda: cast(x, rng.choice([np.int32, np.float32])),
    ])()  # fmt: skip


def transpose(rng, pool, x):
    return x.transpose(rng.sample(range(x.ndim), x.ndim))


def reshape(rng, pool, x):
    first = rng.choice([n for n in range(1, min(x.size, 70) + 1) if x.size % n == 0])
    second = rng.choice([n for n in range(1, 9) if x.size // first % n == 0])
    return x.reshape(rng.choice([(first, -1), (first, second, -1), (-1, second)]))


def cut(rng, pool, x):
    return x[tuple(slice(rng.randrange(n), None, rng.choice([1, 1, 2, -1])) for n in x.shape)]


def pad(rng, pool, x):
    widths = [
        (rng.randrange(3), rng.randrange(-(n > 1), 2), rng.choice([0, 0, 1])) for n in x.shape
    ]
    return lax.pad(x, np.array(rng.randrange(2), x.dtype), widths)


def concatenate(rng, pool, x):
    return jnp.concatenate([x, like(rng, pool, x), x][: rng.choice([2, 3])], axis_of(rng, x))


def broadcast(rng, pool, x):
    return jnp.repeat(
        jnp.expand_dims(x, axis := rng.randrange(x.ndim + 1)), rng.choice([2, 4]), axis
    )


def reduce(rng, pool, x):
    axes = tuple(rng.sample(range(x.ndim), rng.randint(1, x.ndim)))
    total = tamed(rng.choice([jnp.sum, jnp.max])(x, axes, keepdims=True))
    return rng.choice(
        [lambda: total, lambda: tamed(x - total), lambda: tamed(x.argmax(axes[0], keepdims=True))]
    )()


def running(rng, pool, x):
    return rng.choice([lambda a: tamed(jnp.cumsum(x, a)), lambda a: jnp.sort(x, a)])(
        axis_of(rng, x)
    )


def contract(rng, pool, x):
    axis = axis_of(rng, x)
    other = like(rng, pool, jnp.empty((x.shape[axis], rng.choice(EXTENTS)), x.dtype))
    return tamed(
        jnp.tensordot(x, other, (axis, 0))
        if rng.random() < 0.5
        else jnp.tensordot(other, x, (0, axis))
    )


def convolve(rng, pool, x):
    x = x.reshape(1, x.shape[0], -1).astype(np.float32)
    groups = rng.choice([1, x.shape[2]])
    shape = (rng.randint(1, 3), x.shape[2] // groups, groups * rng.choice([1, 4]))
    # Back ends differ on whether padding times an infinite weight is NaN.
    kernel = jnp.nan_to_num(like(rng, pool, jnp.empty(shape, np.float32)), posinf=1, neginf=-1)
    stride, spacing = rng.choice([(1, 1), (2, 1), (1, 2), (1, 3)])
    layout = ("NWC", "WIO", "NWC")
    return tamed(
        lax.conv_general_dilated(
            x, kernel, [stride], [(2, rng.randrange(2))], [spacing], None, layout, groups
        )
    )


def window(rng, pool, x):
    sizes, strides = ([rng.randint(1, 3) for _ in x.shape] for _ in range(2))
    return lax.reduce_window(x.astype(np.float32), -np.inf, lax.max, sizes, strides, "SAME")


def index(rng, pool, x):
    rows = like(rng, pool, jnp.empty(rng.choice([1, 3, 8]), np.int32))
    update = like(rng, pool, x[rows])
    return rng.choice([
        lambda: x[rows], lambda: tamed(x.at[rows].add(update)), lambda: x.at[rows[0]].set(update[0]),
        lambda: lax.dynamic_update_index_in_dim(x, update[0], rows[0], 0),
    ])()  # fmt: skip


def control(rng, pool, x):
    y = like(rng, pool, x)

    def trip(i, state):
        a, b = state
        return rng.choice(
            [lambda: (b, tamed(a + y)), lambda: (a.at[i].set(b[i]), tamed(b - a[i]))]
        )()

    if rng.random() < 0.3:
        return lax.cond(y.ravel()[0] > 0, lambda: x, lambda: tamed(x * y))
    return rng.choice(
        lax.fori_loop(0, rng.choice([3, 4, y.ravel()[0].astype(np.int32)]), trip, (x, y))
    )


STEPS = [elementwise] * 5 + [reduce, contract, transpose, reshape] * 2
STEPS += [cut, pad, concatenate, broadcast, running, convolve, window, index, control]


def random_program(seed):
    """A function and its arguments."""
    rng = random.Random(seed)
    shapes = [[rng.choice(EXTENTS) for _ in range(rng.randint(1, 3))] for _ in range(3)]
    shapes = [shape if math.prod(shape) <= LARGEST else shape[1:] for shape in shapes]
    arguments = [
        np.random.default_rng([seed, n]).integers(-3, 4, s).astype(np.float32)
        for n, s in enumerate(shapes)
    ]

    def function(*inputs):
        rng, pool = random.Random(seed), list(inputs)
        for _ in range(rng.randint(4, 12)):
            x = rng.choice(STEPS)(rng, pool, rng.choice(pool[-3:]))
            if 0 < x.size <= LARGEST and 0 < x.ndim <= 4:
                pool.append(x)
        return pool[-1], rng.choice(pool), rng.choice(pool)

    return function, *arguments


def several(seeds):
    """One program made of several, which compiles in far less time than they do apart."""
    functions, arguments = zip(*((f, xs) for f, *xs in map(random_program, seeds)), strict=True)
    return lambda *groups: [f(*xs) for f, xs in zip(functions, groups, strict=True)], *arguments


def failures_among(attempt, seeds):
    try:
        attempt(seeds)
    except Exception as error:
        print(f"seeds {seeds}: {str(error).strip()[-600:]}", flush=True)
        return max(sum(failures_among(attempt, [x]) for x in seeds), 1) if len(seeds) > 1 else 1
    return 0


def campaign(attempt, first, count):
    """Whether any failed."""
    failures = 0
    for start in range(first, first + count, 5):
        failures += failures_among(attempt, range(start, start + 5))
        if (done := start + 5 - first) % 25 == 0:
            jax.clear_caches()
            print(f"{done - failures} passed, {failures} failed", flush=True)
    return bool(failures)


if __name__ == "__main__":
    with using_engine("".join(sys.argv[3:]) or "cpu") as engine:

        def agree(seeds):
            assert_agrees(engine, *several(seeds), tolerance=0)

        sys.exit(campaign(agree, *map(int, sys.argv[1:3])))
