"""Radix sorts, selection and segmented scatters, against NumPy."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

from gingham.base.dtypes import BF16, F16, F32, I8, I32, U16, U32
from gingham.base.target import Target
from gingham.frontends.stablehlo.importer import import_module
from gingham.graph.nodes import Scatter, Sort
from gingham.runtime.planning import compile_graph
from gingham.runtime.program import LoopStep
from tests.helpers.harness import (
    SMALL_GPU,
    assert_agrees,
    assert_no_alarm,
    on,
    slow,
    using_engine,
    whole,
)


@pytest.fixture(
    scope="module", params=["gpu", slow("cpu"), slow(SMALL_GPU), slow("plain vulkan")], ids=str
)
def engine(request):
    with using_engine(request.param) as engine:
        yield engine


def keys(shape, dtype, random):
    """With many ties, and every extreme of the type."""
    if dtype in (F32, F16, BF16):
        pool = np.r_[random.standard_normal(300), 0.0, -0.0, np.inf, -np.inf, np.nan, -np.nan]
    else:
        pool = np.r_[
            random.integers(np.iinfo(dtype).min, np.iinfo(dtype).max, 300), np.iinfo(dtype).max
        ]
    return random.choice(pool.astype(dtype), shape)


@pytest.mark.parametrize("seed", [*range(4), *map(slow, range(4, 14))])
def test_argsort_is_stable(engine, seed):
    random = np.random.default_rng(seed)
    dtype, shape = (
        (F32, I8, BF16, I32, F16, U16, U32)[seed % 7],
        [(2, 4100), (37, 100), (1, 2048), (900, 5)][seed % 4],
    )
    x, descending = keys(shape, dtype, random), seed % 3 == 1
    assert_agrees(engine, lambda x: jnp.argsort(x, descending=descending), x)


def test_several_keys_and_long_ones(engine):
    random = np.random.default_rng(0)
    first, second = random.random(700) > 0.5, random.integers(-3, 3, 700) << 31
    if not engine.device.info.target.dialect.int64:
        second = second.astype(np.int32)
    with jax.enable_x64(True), assert_no_alarm(engine):
        order = on("gingham", lambda *x: jnp.lexsort(x), second, first)
    np.testing.assert_array_equal(order, np.lexsort((second, first)))


@pytest.mark.parametrize(
    ("length", "count"), [(9000, 40), slow(2049, 512), slow(5000, 513), slow(300, 1)]
)
def test_top_k_gives_the_first_of_ties(engine, length, count):
    x = whole(2, length, high=200)
    x[1] = -np.inf
    assert_agrees(engine, lambda x: lax.top_k(x, count), x)


def skewed(count, rows):
    """Most go to the first few rows, and some to none."""
    return (np.random.default_rng(count).random(count) ** 4 * (rows + 9)).astype(I32)


@pytest.mark.parametrize("how", ["add", "set", slow("max"), slow("subtract"), slow("multiply")])
@pytest.mark.parametrize("width", [8, slow(1), slow(3)])
def test_long_runs_of_updates(engine, how, width):
    base, rows, updates = whole(50, width), skewed(2500, 50), whole(2500, width)
    updates = np.where(updates < 0, -1, 1).astype(F32) if how == "multiply" else updates
    with assert_no_alarm(engine):
        got = on("gingham", lambda x, rows, new: getattr(x.at[rows], how)(new), base, rows, updates)
    ufuncs = {"add": np.add, "max": np.maximum, "subtract": np.subtract, "multiply": np.multiply}
    expected, inside = base.copy(), rows < 50
    if how == "set":
        expected[rows[inside]] = updates[inside]
    else:
        ufuncs[how].at(expected, rows[inside], updates[inside])
    np.testing.assert_array_equal(got, expected)


def test_the_gradient_of_labels(engine):
    def loss(x, labels):
        return jnp.square(jnp.take_along_axis(x, labels, -1, mode="fill", fill_value=0)).sum()

    assert_agrees(engine, jax.grad(loss), whole(3, 5, 7), whole(3, 5, 1, low=-9, high=9, dtype=I32))


def program_of(function, *arguments):
    return compile_graph(
        import_module(jax.jit(function).lower(*arguments).compiler_ir()).graph, "", Target()
    )


def ops_of(program, kind):
    fragments = map(program.fragment, program.launches)
    return [x.op for fragment in fragments for x in fragment.nodes if isinstance(x.op, kind)]


def spread(x, rows):
    return jax.ops.segment_sum(x[rows[::-1]], rows, len(x))


def test_no_item_takes_a_long_run():
    program = program_of(spread, whole(1000, 4), skewed(100_000, 1000))
    scatters = (x for y in program.launches for x in program.fragment(y).outputs)
    runs = [x.op.chunk or x.operands[1].size for x in scatters if isinstance(x.op, Scatter)]
    assert len(runs) > 3 and max(runs) <= 64


def test_an_array_of_indices_is_sorted_once():
    def looped(x, rows):
        return lax.fori_loop(0, 5, lambda _, x: spread(spread(x, rows), rows), spread(x, rows))

    arguments = whole(1000, 4), skewed(5000, 1000)
    once, program = program_of(spread, *arguments), program_of(looped, *arguments)
    assert any(isinstance(x, LoopStep) for x in program.steps)
    assert len(ops_of(program, Sort)) == len(ops_of(once, Sort)) == 1


def test_a_sort_in_a_loop_is_right(engine):
    def looped(x, rows):
        return lax.fori_loop(0, 3, lambda n, x: spread(x, rows) % 7 + spread(x, (rows + n) % 20), x)

    assert_agrees(engine, looped, whole(20, low=0), skewed(60, 20) % 20)
