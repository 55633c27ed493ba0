"""Whatever a healthy device may compute lies within the reference's bounds. NumPy plays the device."""

import inspect

import jax.numpy as jnp
import numpy as np
import pytest

from gingham.base.dtypes import BOOL, F32, F64
from gingham.graph.tensor import COMPARISONS
from gingham.reference import bounds, sums
from gingham.reference.bounds import Estimate

SIZE = 40_000
OPERATIONS = {
    "add": np.add, "subtract": np.subtract, "multiply": np.multiply, "divide": np.divide,
    "remainder": np.fmod, "maximum": np.maximum, "minimum": np.minimum, "power": np.power,
    "atan2": np.arctan2, "sign": np.sign, "floor": np.floor, "ceil": np.ceil, "abs": np.abs,
    "round_nearest_even": np.rint, "sqrt": np.sqrt, "rsqrt": lambda x: 1 / np.sqrt(x), "cbrt": np.cbrt,
    "exponential": np.exp, "exponential_minus_one": np.expm1, "log": np.log, "log_plus_one": np.log1p,
    "tanh": np.tanh, "sine": np.sin, "cosine": np.cos, "tan": np.tan, "fma": lambda a, b, c: a * b + c,
    "eq": np.equal, "ne": np.not_equal, "lt": np.less, "le": np.less_equal,
}  # fmt: skip


@pytest.fixture(autouse=True)
def quiet():
    with np.errstate(all="ignore"):
        yield


def uncertain(random, dtype):
    """An estimate, and values that it admits."""
    info = np.finfo(dtype)
    special = [0, 1, 2, 3, 0.5, np.pi / 2, np.pi, 88.7, np.inf, np.nan, info.max, info.tiny]
    scattered = np.exp2(random.choice([2, 20, info.maxexp], SIZE) * random.uniform(-1, 1, SIZE))
    value = np.where(random.random(SIZE) < 0.5, random.choice(special, SIZE), scattered)
    value = (value * random.choice([1, -1], SIZE)).astype(dtype).astype(F64)
    scale = np.where(random.random(SIZE) < 0.7, np.abs(value), 1)
    error = random.choice([0, 0, 1e-6, 1e-3, 0.4, 3], SIZE) * scale
    error = np.where(np.abs(value) + error < info.max, error, 0)
    moved = (value + error * random.choice([-1, -0.6, -0.1, 0, 0.3, 1], SIZE)).astype(dtype)
    return Estimate(value, error), np.where(
        np.abs(moved - value) <= error, moved, value.astype(dtype)
    )


def assert_admits(estimate, actual, operands):
    wrong = np.flatnonzero(~estimate.admits(actual))
    for n in wrong[:1]:
        given = [(x.value[n], x.error[n], y[n]) for x, y in operands]
        pytest.fail(f"{len(wrong)} refused. {actual[n]} for {estimate.value[n]}, from {given}")


@pytest.mark.parametrize("dtype", [F32, F64], ids=str)
@pytest.mark.parametrize("name", OPERATIONS)
def test_an_operation_on_uncertain_operands(name, dtype):
    random, function = np.random.default_rng(0), OPERATIONS[name]
    arity = getattr(function, "nin", 0) or len(inspect.signature(function).parameters)
    operands = [uncertain(random, dtype) for _ in range(arity)]
    result = BOOL if name in COMPARISONS else dtype
    estimate = bounds.apply(name, [x for x, _ in operands], dtype, result, {name: 4})
    actual = function(*(x.astype(F64) for _, x in operands)).astype(result)
    assert_admits(estimate, actual, operands)
    assert np.mean(estimate.bound < (1 if result == BOOL else np.inf)) > 0.3


@pytest.mark.parametrize(
    "dtype", [np.float16, jnp.bfloat16, jnp.float8_e4m3fn, jnp.float8_e5m2, jnp.float8_e8m0fnu]
)
def test_a_conversion_of_an_uncertain_operand(dtype):
    x, values = uncertain(np.random.default_rng(0), F32)
    estimate = bounds.apply("convert", [x], F32, np.dtype(dtype), {})
    assert_admits(estimate, values.astype(dtype), [(x, values)])


@pytest.mark.parametrize("dtype", [np.float16, jnp.bfloat16])
def test_a_half_that_is_rounded_the_wrong_way_is_refused(dtype):
    values = np.random.default_rng(0).uniform(1, 100, 1000).astype(F32)
    x = Estimate(values.astype(F64), values * 1e-6)
    estimate, right = bounds.apply("convert", [x], F32, np.dtype(dtype), {}), values.astype(dtype)
    assert estimate.admits(right).all()
    for neighbour in (right.view(np.uint16) - 1, right.view(np.uint16) + 1):
        assert estimate.admits(neighbour.view(dtype)).mean() < 0.01  # Only those near a tie.


@pytest.mark.parametrize("dtype", [np.float16, jnp.bfloat16])
@pytest.mark.parametrize("name", ["add", "multiply", "divide"])
def test_arithmetic_on_halves_is_held_to_the_nearest(name, dtype):
    random, dtype = np.random.default_rng(0), np.dtype(dtype)
    a, b = random.integers(0, 1 << 16, (2, 50_000), np.uint16).view(dtype)
    with np.errstate(all="ignore"):
        estimate = bounds.apply(name, [bounds.given(a), bounds.given(b)], dtype, dtype, {})
        right = getattr(np, name)(a.astype(F32), b.astype(F32)).astype(dtype)
        assert estimate.admits(right).all()
        is_usual = np.isfinite(right) & (np.abs(right.astype(F32)) > 1e-30)
        assert estimate.admits((right.view(np.uint16) - 1).view(dtype))[is_usual].mean() < 0.01

        # The first operand may be either neighbour too.
        near = [(a.view(np.uint16) + np.uint16(x)).view(dtype).astype(F64) for x in (1, 0xFFFF)]
        doubt = np.maximum(*(np.abs(x - a.astype(F64)) for x in near))
        unsure = Estimate(a.astype(F64), np.where(np.isfinite(doubt), doubt, np.inf))
        estimate = bounds.apply(name, [unsure, bounds.given(b)], dtype, dtype, {})
        for x in near:
            result = getattr(np, name)(x.astype(F32), b.astype(F32)).astype(dtype)
            assert estimate.admits(result)[np.isfinite(doubt)].all()


@pytest.mark.parametrize("dtype", [F32, F64], ids=str)
def test_a_sum_in_the_worst_order(dtype):
    info, ones = np.finfo(dtype), np.ones(4000)
    rows = [ones * 0.1, np.r_[1, ones[1:] * info.eps * 0.49], ones * info.tiny**0.7 / 3, ones * 3]
    terms = np.array([*rows, np.resize([info.max, -info.max], 4000)]).astype(dtype)
    estimate = sums.total(bounds.given(terms), dtype, worst_case=True)
    for order in (terms, terms[:, ::-1], np.sort(terms)):
        assert estimate.admits(order.cumsum(1)[:, -1:]).all()
    assert not estimate.admits(terms[:, 1:].sum(1, keepdims=True))[3]


def test_a_denormal_may_win_a_tie_with_zero():
    denormal, zero = np.float32([3e-39]), np.float32([0])
    least = bounds.apply("minimum", [bounds.given(denormal), bounds.given(zero)], F32, F32, {})
    assert least.admits(np.float32([3e-39, 0, 1e-36])).tolist() == [True, True, False]
