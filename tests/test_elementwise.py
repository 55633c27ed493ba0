"""Every elementwise operation in every type, on awkward values."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from harness import assert_agrees, on, using_engine
from jax import lax

from gingham.checks.probes import spread
from gingham.devices.opencl_c import SPELLINGS
from gingham.graph.stablehlo.rules import ELEMENTWISE
from gingham.kernels import own_math
from gingham.kernels.variant import OWN_BUILT_IN
from gingham.reference.functions import FUNCTIONS

INTEGERS = [np.int8, np.uint8, np.int16, np.uint16, np.int32, np.uint32, np.int64, np.uint64]
FLOATS = [np.float16, jnp.bfloat16, np.float32, np.float64]
COMMON = [
    lax.add,
    lax.sub,
    lax.mul,
    lax.div,
    lax.rem,
    lax.max,
    lax.min,
    lax.eq,
    lax.ne,
    lax.lt,
    lax.ge,
]


@pytest.fixture(autouse=True)
def wide_types():
    with jax.enable_x64():
        yield


def every_pair(values, dtype):
    with np.errstate(all="ignore"):
        values = np.array(values, dtype)
    return np.repeat(values, len(values)), np.tile(values, len(values))


def test_every_operation_has_a_reference_and_every_own_built_in_a_name():
    assert set(ELEMENTWISE) <= set(FUNCTIONS)
    assert set(own_math.OWN) == set(OWN_BUILT_IN) <= set(SPELLINGS)


@pytest.mark.parametrize("dtype", INTEGERS)
def test_integers(cpu_engine, dtype):
    info = np.iinfo(dtype)
    values = [
        0,
        1,
        2,
        3,
        7,
        8,
        15,
        16,
        31,
        32,
        63,
        64,
        100,
        info.max,
        info.min,
        -1 if info.min else info.max - 1,
    ]
    binary = [*COMMON, lax.bitwise_and, lax.bitwise_or, lax.bitwise_xor]
    binary += [lax.shift_left, lax.shift_right_logical, lax.shift_right_arithmetic]
    unary = [lax.neg, lax.bitwise_not, lax.population_count, lax.clz, jnp.abs, jnp.sign]

    def everything(a, b):
        return (
            [f(a, b) for f in binary],
            [f(a) for f in unary],
            [a.astype(x) for x in (bool, np.int8, np.uint64, np.float32)],
        )

    assert_agrees(cpu_engine, everything, *every_pair(values, dtype), tolerance=0)


@pytest.mark.parametrize("dtype", FLOATS)
def test_floats(cpu_engine, dtype):
    values = [
        0.0,
        -0.0,
        1,
        -1,
        0.5,
        -2.5,
        1.5,
        3,
        1e-3,
        -7.25,
        30,
        200,
        -1000,
        np.inf,
        -np.inf,
        np.nan,
    ]
    unary = [
        lax.neg,
        lax.abs,
        lax.sign,
        lax.floor,
        lax.ceil,
        lax.round,
        jnp.rint,
        lax.is_finite,
        lax.sqrt,
        lax.rsqrt,
    ]
    unary += [lax.cbrt, lax.exp, lax.expm1, lax.log, lax.log1p, lax.tanh, lax.sin, lax.cos, lax.tan]

    def everything(a, b):
        casts = [
            a.astype(x) for x in (bool, np.int8, np.uint32, np.int64, np.float16, jnp.bfloat16)
        ]
        return [f(a, b) for f in (*COMMON, lax.pow, lax.atan2)], [f(a) for f in unary], casts

    pairs = every_pair(values, dtype)
    for got, want in zip(
        *(jax.tree.leaves(on(x, everything, *pairs)) for x in ("gingham", "cpu")), strict=True
    ):
        inexact = jnp.issubdtype(want.dtype, jnp.floating)
        bound = (
            (2 if want.itemsize == 2 else 20) * float(jnp.finfo(want.dtype).eps) if inexact else 0
        )
        floor = float(jnp.finfo(want.dtype).tiny) if inexact else 0
        np.testing.assert_allclose(got.astype(float), want.astype(float), bound, floor)
    assert [x for x in cpu_engine.report.findings if x.blame == "device"] == []


@pytest.mark.parametrize("dtype", [np.float16, jnp.bfloat16])
def test_every_half_precision_value_converts_exactly(cpu_engine, dtype):
    halves = np.arange(1 << 16, dtype=np.uint16).view(dtype)
    singles = spread(1 << 16, np.random.default_rng(0))
    wide, same, narrow = on(
        "gingham", lambda x, y: (x.astype(np.float32), x[::-1], y.astype(dtype)), halves, singles
    )
    with np.errstate(all="ignore"):
        for got, want in ((wide, halves), (same, halves[::-1]), (narrow, singles.astype(dtype))):
            np.testing.assert_array_equal(got.astype(np.float32), want.astype(np.float32))


def test_own_built_ins_are_accurate_over_the_whole_range():
    functions = {
        "sqrt": lax.sqrt, "rsqrt": lax.rsqrt, "exponential": lax.exp, "exponential_minus_one": lax.expm1,
        "log": lax.log, "log_plus_one": lax.log1p, "tanh": lax.tanh, "sine": lax.sin, "cosine": lax.cos,
    }  # fmt: skip
    random = np.random.default_rng(1)
    x, y = spread(1 << 18, random), spread(1 << 18, random)
    y[::3] = np.round(y[::3])
    with using_engine("cpu", check="off") as engine:
        engine.supervisor.mechanic.repairs.everywhere.update(OWN_BUILT_IN.values())
        results = on(
            "gingham",
            lambda x, y: {"power": lax.pow(x, y)} | {n: f(x) for n, f in functions.items()},
            x,
            y,
        )
        sources = [kernel.source for kernel in engine.device.foundry._kernels.values()]
    assert sources and not any(
        SPELLINGS[name].source.partition("{")[0] in s for name in OWN_BUILT_IN for s in sources
    )
    info = np.finfo(np.float32)
    with np.errstate(all="ignore"):
        for name, got in results.items():
            want = FUNCTIONS[name](
                *(v.astype(float) for v in (x, y)[: 1 + (name == "power")])
            ).astype(np.float32)
            np.testing.assert_allclose(got, want, own_math.ULPS * info.eps, info.tiny, err_msg=name)
