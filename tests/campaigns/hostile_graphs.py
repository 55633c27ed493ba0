"""Random programs on values that trip checks up. To run many:

    python -m tests.campaigns.hostile_graphs FIRST_SEED COUNT [TARGET]

Any finding against the device, and any check that breaks, is a failure. Even seeds mix infinities,
NaNs, signed zeros and ties into small whole numbers, and must also give just what JAX's CPU does.
Odd seeds add extremes, denormals and every kind of function, where no two back ends need agree.
"""

import math
import os
import random
import sys

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from tests.campaigns import random_graphs as plain
from tests.campaigns.random_graphs import axis_of, cast, like, tamed
from tests.helpers.harness import TARGETS, assert_no_alarm, using_engine

LONG = [(1, 50_257), (3, 20_001), (40_000, 4), (65_536,), (2, 9000, 3), (300, 300)]
LARGEST = 200_000
CALLS = 3


def is_float(x):
    return jnp.issubdtype(x.dtype, jnp.floating)


def floating(x):
    return x if is_float(x) else x.astype(np.float32)


def values(draw, shape, dtype, wild):
    """Of one style, with a few special values or very many."""
    size = math.prod(shape)
    x = draw.integers(-3, 4, size) if draw.random() < 0.7 else np.full(size, draw.integers(-1, 3))
    if not jnp.issubdtype(dtype, jnp.floating):
        info = np.iinfo(dtype)
        special, x = [info.min, info.max, info.max // 2 + 1, -1] if wild else [0], x.astype(dtype)
    else:
        special, x = [-np.inf, -np.inf, np.inf, np.nan, 0.0, -0.0], x.astype(np.float64)
        if wild:
            info = jnp.finfo(dtype)
            top, tiny, eps = (float(y) for y in (info.max, info.tiny, info.eps))
            special += [top, -top, top**0.5, tiny, tiny / 4, -tiny / 4, tiny**0.5, 1 + eps, 88.7]
            big = draw.choice([2.0, 1e4, top**0.3, top / 2])
            x = [
                x, x * 0.1, draw.normal(size=size), np.exp(draw.normal(size=size) * 2),
                x * np.exp2(draw.uniform(-1, 1, size) * (info.maxexp - 2)), x * tiny,
                np.resize([big, 1 / big], size), np.resize([big, -big], size),
                np.where(np.arange(size) % shape[-1], eps**0.5 * 0.7, 1), x * np.pi / 2,
            ][draw.integers(10)]  # fmt: skip
    chosen = draw.choice(np.array(special, x.dtype), draw.integers(1, 4))
    places = draw.random(size) < draw.choice([0, 1 / size, 3 / size, 0.1, 0.5, 0.999])
    with np.errstate(all="ignore"):
        return np.where(places, draw.choice(chosen, size), x).astype(dtype).reshape(shape)


def mask(rng, pool, x):
    x, y = floating(x), like(rng, pool, x)
    return rng.choice([
        lambda: jnp.where(y > 0, x, -jnp.inf), lambda: jnp.where(jnp.isfinite(x), x, 1),
        lambda: jnp.clip(jnp.nan_to_num(x), -3, 3), lambda: jnp.minimum(x, floating(y)),
    ])()  # fmt: skip


def pick(rng, pool, x):
    axis = axis_of(rng, x)
    return rng.choice([
        lambda: tamed(x.argmax(axis, keepdims=True)), lambda: tamed(x.argmin(axis, keepdims=True)),
        lambda: x.min(axis, keepdims=True), lambda: lax.cummax(x, axis),
        lambda: (x > 0).any(axis, keepdims=True).astype(x.dtype),
        lambda: jnp.prod(jnp.sign(x), axis, keepdims=True),
    ])()  # fmt: skip


def scatter(rng, pool, x):
    rows = like(rng, pool, jnp.empty(rng.choice([2, 5, 40]), np.int32))
    place, update = x.at[rows], like(rng, pool, x[rows])
    return tamed(rng.choice([place.add, place.add, place.max, place.min])(update))


def widen(rng, pool, x):
    return cast(x, rng.choice([np.float64, np.int64]))


UNARY = [
    jnp.exp, jnp.log, jnp.log1p, jnp.expm1, jnp.sqrt, lax.rsqrt, jnp.tanh, jnp.sin, jnp.cos, jnp.tan,
    jnp.cbrt, jnp.log2, jnp.floor, jnp.ceil, jnp.round, jnp.sign, jnp.square, jnp.reciprocal, lax.erf,
    jax.nn.sigmoid, jax.nn.softplus, jax.nn.gelu, jax.nn.relu, lambda x: jnp.copysign(1, x),
]  # fmt: skip
BINARY = [
    jnp.add, jnp.subtract, jnp.multiply, jnp.divide, jnp.power, jnp.arctan2, jnp.fmod, jnp.maximum,
    jnp.logaddexp, lambda x, y: jnp.where(x >= y, x, 1 / y), lambda x, y: (x + y) - y,
]  # fmt: skip
NARROW = [np.float16, jnp.bfloat16, jnp.float8_e4m3fn, jnp.float8_e5m2, np.int8, np.int32, bool]


def function(rng, pool, x):
    x = floating(x)
    for _ in range(rng.randint(1, 3)):
        if rng.random() < 0.5:
            x = rng.choice(UNARY)(x)
        else:
            x = rng.choice(BINARY)(x, like(rng, pool, x))
    return x


def convert(rng, pool, x):
    return x.astype(rng.choice(NARROW)).astype(rng.choice([x.dtype, np.float32, np.float16]))


def total(rng, pool, x):
    x, axis = floating(x), axis_of(rng, x)
    y, start = like(rng, pool, x), np.zeros((), x.dtype)
    return rng.choice([
        lambda: x.sum(axis, keepdims=True), lambda: (x * y).sum(axis, keepdims=True),
        lambda: x.prod(axis, keepdims=True), lambda: jnp.cumprod(x, axis), lambda: x.cumsum(axis),
        lambda: jax.nn.softmax(x, axis), lambda: jax.nn.standardize(x, axis),
        lambda: jax.nn.logsumexp(x, axis, keepdims=True), lambda: ((x > 0) * 0.1).sum(axis, keepdims=True),
        lambda: jnp.expand_dims(lax.reduce(x, start, lambda a, b: a + b - a * b, [axis]), axis),
        lambda: jax.random.categorical(jax.random.key(0), x, axis)[None],
        lambda: jnp.tensordot(x, like(rng, pool, jnp.empty((x.shape[axis], 5), x.dtype)), (axis, 0)),
    ])()  # fmt: skip


def place(rng, pool, x):
    """At rows that rounding may decide, and that are falsely said to differ."""
    rows = (like(rng, pool, jnp.empty(rng.choice([1, 6]), np.float32)) * 0.1 * 10).astype(np.int32)
    update, at = like(rng, pool, x[rows]), x.at[rows]
    return rng.choice([
        lambda: rng.choice([at.add, at.set, at.multiply])(update, unique_indices=True),
        lambda: lax.dynamic_update_index_in_dim(x, update[0], rows[0], 0),
        lambda: jnp.take(x, rows, 0),
    ])()  # fmt: skip


def gradient(rng, pool, x):
    step = rng.choice([function, total, plain.index, plain.window])
    return jax.grad(lambda x: floating(step(rng, pool, x)).sum())(floating(x))


FOR_ANY_SIZE = [plain.elementwise, plain.reduce, plain.transpose, plain.cut, mask, pick, widen]
EXACT = [*FOR_ANY_SIZE, plain.reduce, plain.running, pick, scatter]
WILD = [*FOR_ANY_SIZE, *[function, total] * 4, convert, place, scatter]


def hostile_program(seed):
    """A function, and arguments for each of several calls."""
    rng, wild = random.Random(seed), seed % 2
    shapes = [[rng.choice(plain.EXTENTS) for _ in range(rng.randint(1, 2))] for _ in range(3)]
    shapes[-1] = rng.choice(LONG) if rng.random() < 0.3 else [*shapes[-1], rng.choice([1, 3, 8])]
    shapes[1] = rng.choice(shapes)
    types = [np.float32] * 5 + [np.float64, np.float64, np.int64]
    dtypes = [rng.choice(types + [np.float16, jnp.bfloat16] * wild) for _ in shapes]
    aliased, draw = rng.random() < 0.3, np.random.default_rng(seed)

    def arguments():
        arrays = [values(draw, *kind, wild) for kind in zip(shapes, dtypes, strict=True)]
        return [arrays[0], arrays[2], arrays[2]] if aliased else arrays

    def program(*inputs):
        rng, pool = random.Random(seed), list(inputs)
        for _ in range(rng.randint(3, 8)):
            x = rng.choice(pool[-3:])
            others = [gradient] * 2 * wild + plain.STEPS[::2] if x.size <= plain.LARGEST else []
            x = rng.choice((WILD if wild else EXACT) + others)(rng, pool, x)
            if 0 < x.size <= LARGEST and 0 < x.ndim <= 4:
                pool.append(x)
        return pool[-1], rng.choice(pool), rng.choice(pool)

    return program, [arguments() for _ in range(CALLS)]


def on(platform, function, calls):
    """An array that is given twice is one buffer."""
    device = jax.devices(platform)[0]

    def placed(groups):
        buffers = {id(x): jax.device_put(x, device) for group in groups for x in group}
        return [[buffers[id(x)] for x in group] for group in groups]

    lowered = function.lower(placed(calls[0]))
    with np.errstate(all="raise"):  # As a user may have set it.
        compiled = lowered.compile()
        return [jax.tree.map(np.asarray, compiled(placed(groups))) for groups in calls]


def try_programs(engine, seeds):
    """As one program, which compiles in far less time than they do apart."""
    programs, calls = zip(*map(hostile_program, seeds), strict=True)

    def run(platform, places):
        def together(groups):
            return [programs[n](*x) for n, x in zip(places, groups, strict=True)]

        by_call = [[calls[n][call] for n in places] for call in range(CALLS)]
        return dict(
            zip(places, zip(*on(platform, jax.jit(together), by_call), strict=True), strict=True)
        )

    with jax.enable_x64():
        with assert_no_alarm(engine):
            actual = run("gingham", range(len(seeds)))
        exact = [n for n, seed in enumerate(seeds) if seed % 2 == 0]
        for n, expected in run("cpu", exact).items():
            try:
                jax.tree.map(np.testing.assert_array_equal, actual[n], expected)
            except (
                AssertionError
            ):  # XLA's own rewrites can lose a NaN, but not one operation alone.
                stepwise = tuple(programs[n](*map(jnp.asarray, x)) for x in calls[n])
                jax.tree.map(np.testing.assert_array_equal, actual[n], stepwise)


if __name__ == "__main__":
    # With that library, some releases of JAX lose NaNs in a large maximum.
    os.environ["XLA_FLAGS"] = "--xla_cpu_experimental_ynn_fusion_type="
    target = "".join(sys.argv[3:]) or "cpu"
    with using_engine(target, host="allow" if "device" in TARGETS[target] else "never") as engine:
        sys.exit(
            plain.campaign(lambda seeds: try_programs(engine, seeds), *map(int, sys.argv[1:3]))
        )
