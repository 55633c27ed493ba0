"""Every elementwise operation in every type, on awkward values."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

from gingham.base.dtypes import SMALL_FLOATS, SMALL_INTEGERS, bits, extremes, is_float
from gingham.checks.probes import spread
from gingham.devices.opencl_c import SPELLINGS
from gingham.frontends.stablehlo.rules import ELEMENTWISE, RULES
from gingham.graph.nodes import Graph, Node, Parameter
from gingham.graph.tensor import Tensor
from gingham.kernels import own_math
from gingham.kernels.variant import OWN_BUILT_IN
from gingham.reference.functions import FUNCTIONS
from tests.helpers.harness import (
    assert_agrees,
    assert_no_alarm,
    every_pair,
    on,
    slow,
    using_engine,
    whole,
)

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


def test_every_operation_has_a_reference_and_every_own_built_in_a_name():
    assert set(ELEMENTWISE) <= set(FUNCTIONS)
    assert set(own_math.OWN) == set(OWN_BUILT_IN) <= set(SPELLINGS)


@pytest.fixture(
    scope="module", params=["cpu", slow("webgpu"), "plain webgpu", "vulkan", slow("plain vulkan")]
)
def engine(request):
    """Each dialect. The schedules make no difference here."""
    with using_engine(request.param, host="never" if request.param == "cpu" else "allow") as engine:
        yield engine


@pytest.mark.parametrize("dtype", INTEGERS)
def test_integers(engine, dtype):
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
            [f(a) for f in unary] + [a.astype(np.int64) <= 9],
            [a.astype(x) for x in (bool, np.int8, np.int64, np.uint64, np.float32)],
        )

    assert_agrees(engine, everything, *every_pair(values, dtype), tolerance=0)


@pytest.mark.parametrize("dtype", FLOATS)
def test_floats(engine, dtype):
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
    assert [x for x in engine.report.findings if x.blame == "device"] == []


def test_a_remainder_among_infinities(engine):
    x = np.where(np.eye(8), 9.0, -np.inf)
    assert_agrees(engine, lambda x: lax.rem(x, 7.0), x, tolerance=0)


@pytest.mark.parametrize("dtype", [np.float16, jnp.bfloat16])
def test_every_half_precision_value_converts_exactly(engine, dtype):
    halves = np.arange(1 << 16, dtype=np.uint16).view(dtype)
    singles = spread(1 << 16, np.random.default_rng(0))
    wide, same, narrow = on(
        "gingham", lambda x, y: (x.astype(np.float32), x[::-1], y.astype(dtype)), halves, singles
    )
    with np.errstate(all="ignore"):
        for got, want in ((wide, halves), (same, halves[::-1]), (narrow, singles.astype(dtype))):
            np.testing.assert_array_equal(got.astype(np.float32), want.astype(np.float32))


def spread_of_float64(size, random):
    """With values near 1 for large powers, and the one that is nearest to a multiple of pi/2."""
    x = spread(size, random) * (1 + random.random(size) * 2.0**-23)
    x[::5] *= np.exp2(random.integers(-890, 890, x[::5].size))
    x[1::7], x[2] = random.uniform(0.7, 1.5, x[1::7].size), 6381956970095103 * 2.0**797
    return x


@pytest.mark.parametrize(
    ("target", "sample"),
    [
        ("cpu", spread),
        ("plain webgpu", spread),
        ("vulkan", spread_of_float64),
        slow("webgpu", spread_of_float64),
    ],
)
def test_own_built_ins_are_accurate_over_the_whole_range(target, sample):
    functions = {
        "sqrt": lax.sqrt, "rsqrt": lax.rsqrt, "exponential": lax.exp, "exponential_minus_one": lax.expm1,
        "log": lax.log, "log_plus_one": lax.log1p, "tanh": lax.tanh, "sine": lax.sin, "cosine": lax.cos,
        "tan": lax.tan, "cbrt": lax.cbrt,
    }  # fmt: skip
    binary = {"power": lax.pow, "atan2": lax.atan2, "remainder": lax.rem}
    random = np.random.default_rng(1)
    x, y = sample(1 << 17, random), sample(1 << 17, random)
    y[::3] = np.round(y[::3])
    y[1::14] = random.uniform(-2000, 2000, y[1::14].size)
    with jax.enable_x64(), using_engine(target, check="off") as engine:
        engine.device.repairs.everywhere.update(OWN_BUILT_IN.values())
        results = on(
            "gingham",
            lambda x, y: (
                {n: f(x, y) for n, f in binary.items()} | {n: f(x) for n, f in functions.items()}
            ),
            x,
            y,
        )
        sources = [kernel.source for kernel in engine.device.kernel_cache._kernels.values()]
    calls = [SPELLINGS[name].source.partition("{")[0] for name in results]
    assert sources and not any(call in source for call in calls for source in sources)
    info = np.finfo(x.dtype)
    with np.errstate(all="ignore"):
        for name, got in results.items():
            want = FUNCTIONS[name](
                *(v.astype(float) for v in (x, y)[: 1 + (name in binary)])
            ).astype(x.dtype)
            np.testing.assert_allclose(got, want, own_math.ULPS * info.eps, info.tiny, err_msg=name)


def test_a_compiler_does_not_cancel_the_rounding_of_a_sum(engine):
    for dtype in [np.float32, np.float64][: 1 + engine.device.info.target.float64]:
        x = np.linspace(0.001, 0.002, 16, dtype=dtype)
        with jax.enable_x64():
            lost = on("gingham", lambda x, y: x - ((x + y) - y), x, np.ones_like(x))
        np.testing.assert_array_equal(lost, x - ((x + 1) - 1))


def test_the_greater_zero_is_the_positive_one(engine):
    def signs(a, b):
        pairs = [(a, b), (a, 0.0), (a, -0.0), (0.0, b), (-0.0, b)]
        pairs += [(np.float32([0.0, -0.0] * 2), np.float32([0.0] * 2 + [-0.0] * 2))]  # Folded.
        rows = jnp.stack([a, b])
        found = [f(*map(jnp.float32, pair)) for f in (lax.max, lax.min) for pair in pairs]
        return [jnp.signbit(x) for x in (*found, rows.max(0), rows.min(0))]

    a, b = every_pair([0.0, -0.0], np.float32)
    left, right = np.signbit(a), np.signbit(b)
    pairs = [
        (left, right),
        (left, False),
        (left, True),
        (False, right),
        (True, right),
        (right, left),
    ]
    expected = [f(*pair) for f in (np.logical_and, np.logical_or) for pair in pairs]
    with assert_no_alarm(engine):
        actual = on("gingham", signs, a, b)
    np.testing.assert_array_equal(actual, [*expected, left & right, left | right])


def test_a_reciprocal_needs_no_repair(engine):
    exact = np.r_[np.exp2(np.arange(-126, 127.0)), 0, np.inf, np.nan].astype(np.float32)
    values = np.r_[exact, -exact, np.arange(3, 200, dtype=np.float32)]
    with assert_no_alarm(engine):
        got, count = on("gingham", lambda x: 1 / x, values), 2 * exact.size
    with np.errstate(divide="ignore"):
        np.testing.assert_array_equal(got[:count], 1 / values[:count])
    np.testing.assert_array_max_ulp(got[count:], 1 / values[count:], 3)


def test_exact_quotients_and_logarithms_are_exact(engine):
    quotient, divisor = np.mgrid[1:200, 1:200].astype(np.float32)
    scale = np.exp2(np.arange(199) % 120 - 60).astype(np.float32)
    got = on("gingham", jnp.divide, quotient * divisor * scale, divisor)
    np.testing.assert_array_equal(got, quotient * scale)
    np.testing.assert_array_equal(on("gingham", lambda x: 1 / x, scale), 1 / scale)

    x = Tensor(Node(Parameter(0), (), scale.dtype, 2 * scale.size), (2 * scale.size,))
    values = np.r_[scale, scale * 3]
    program = engine.compile(Graph([x.node], [RULES["log2"](None, x).node]), "log2")
    got = engine.fetch(*engine.call(program, [engine.upload(values)]), x.dtype, x.size)
    np.testing.assert_array_equal(got[: scale.size], np.log2(scale))
    np.testing.assert_allclose(got, np.log2(values), 1e-6)


def test_counting_past_32_bits(engine):
    def count(start):
        wide = jnp.arange(5) * 10**10
        unsigned = jnp.arange(5, dtype=np.uint32) * 10**9
        return start + wide, (wide >> 33) + start, unsigned.astype(np.float32) + start

    assert_agrees(engine, count, np.int64(1), tolerance=0)
    with assert_no_alarm(engine):
        far = on("gingham", lambda start: start + lax.iota(np.int64, 2**33)[-3:], np.int64(1))
    assert far.tolist() == [2**33 - 2, 2**33 - 1, 2**33]


SMALL = sorted(SMALL_FLOATS | SMALL_INTEGERS, key=str)
USUAL = [np.dtype(x) for x in (jnp.float8_e4m3fn, jnp.float8_e5m2, jnp.int4)]


@pytest.mark.parametrize("dtypes", [USUAL, *(slow([x]) for x in SMALL if x not in USUAL)], ids=str)
def test_every_value_of_a_small_type_converts_exactly(engine, dtypes):
    codes = [np.arange(1 << bits(x), dtype=np.uint8).view(x) for x in dtypes]
    singles = np.r_[spread(4000, np.random.default_rng(0)), np.arange(-600, 600) / 32]
    singles = np.where(np.abs(singles) < 1e-37, 0, singles).astype(np.float32)
    with assert_no_alarm(engine):
        results = on(
            "gingham",
            lambda xs, y: [(x.astype(np.float32), x[::-1], y.astype(x.dtype)) for x in xs],
            codes,
            singles,
        )
    with np.errstate(all="ignore"):
        for x, (wide, same, narrow) in zip(codes, results, strict=True):
            inside = (
                singles if is_float(x.dtype) else np.nan_to_num(singles).clip(*extremes(x.dtype))
            )
            for got, want in ((wide, x), (same, x[::-1]), (narrow, inside.astype(x.dtype))):
                np.testing.assert_array_equal(got.astype(np.float32), want.astype(np.float32))


@pytest.mark.parametrize(
    "dtype", [jnp.int4, slow(jnp.uint4), jnp.float8_e4m3fn, slow(jnp.float8_e5m2)]
)
def test_arithmetic_on_a_small_type(engine, dtype):
    def everything(a, b):
        functions = (
            COMMON if is_float(a.dtype) else [*COMMON, lax.shift_left, lax.shift_right_logical]
        )
        return (
            # Without the barrier, newer JAX on the CPU skips the rounding.
            [lax.optimization_barrier(f(a, b)).astype(np.float32) for f in functions],
            lax.bitcast_convert_type(a if is_float(a.dtype) else a.reshape(-1, 2), np.uint8),
            jnp.where(a < b, np.resize(np.array([3, 1, 2], dtype), 256), np.array(2, dtype)),
        )

    assert_agrees(engine, everything, *every_pair(np.arange(-8, 8), dtype), tolerance=0)

    x, wide = whole(9, 9, dtype=dtype), np.float32 if is_float(np.dtype(dtype)) else np.int32
    product = on("gingham", lambda x: lax.dot(x, x, preferred_element_type=wide), x)
    np.testing.assert_array_equal(product, x.astype(wide) @ x.astype(wide))


def test_padding_converts_between_wide_types(engine):
    """Such a kernel converts a literal, which wgpu would try to do itself."""
    types = [np.int32, np.int64, np.uint64, np.float32, np.float64]

    def totals(*xs):
        return [jnp.pad(x, (0, 1), constant_values=3).astype(t).max() for x in xs for t in types]

    assert_agrees(engine, totals, *(np.array([1, 2], t) for t in types), tolerance=0)


def test_complex_functions_at_infinite_arguments(cpu_engine):
    z = np.empty(25, np.complex64)
    z.real, z.imag = every_pair([0, 1, -1, np.inf, -np.inf], np.float32)

    def parts(z):
        functions = jnp.exp, jnp.log, jnp.sqrt, jnp.tanh, jnp.sin, jnp.cos, jnp.expm1, jnp.log1p
        return [part(f(z)) for f in functions for part in (jnp.real, jnp.imag)]

    assert_agrees(cpu_engine, parts, z)
