"""Right answers that a careless check would take for the device's fault."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

from gingham.graph.nodes import Reduce, Scatter
from gingham.passes.pipeline import PASSES
from tests.campaigns.hostile_graphs import try_programs
from tests.helpers.harness import assert_agrees, assert_no_alarm, normal, on, slow

F = np.float32


def ops_of(engine, monkeypatch, function, *arguments):
    """Those of the graph that the function is imported as."""
    graphs, simplify = [], PASSES["simplify"]
    monkeypatch.setitem(
        PASSES, "simplify", lambda *given: graphs.append(given[0]) or simplify(*given)
    )
    assert_agrees(engine, function, *arguments)
    return [node.op for node in graphs[0].nodes]


def test_argmax_takes_the_first_of_ties_masks_and_nans(engine, monkeypatch):
    logits = np.full((4, 20_001), -np.inf, F)
    logits[0, 5:45], logits[1, [9000, 17, 20_000]], logits[2, 77::500] = normal(40), np.nan, 0.0
    ops = ops_of(engine, monkeypatch, lambda x: (x.argmax(1), (-x).argmin(1)), logits)
    assert {op.ordered for op in ops if isinstance(op, Reduce)} == {False}  # The fast way.


def test_products_and_unknown_combiners_take_neighbours_first(engine):
    def last_positive(x):
        return lax.reduce(x, F(0), lambda a, b: jnp.where(b > 0, b, a), [0])

    x, y = np.tile(F([2.0**33, 2.0**-33]), 1500), normal(3000)
    with assert_no_alarm(engine):
        results = on("gingham", lambda x, y: (x.prod(), x.cumprod(), last_positive(y)), x, y)
    for got, want in zip(results, (1, np.cumprod(x), y[y > 0][-1]), strict=True):
        np.testing.assert_array_equal(got, want)


def test_sums_whose_errors_lean_one_way(engine):
    """The checks try these on other numbers, which must not meet in one buffer, or fail in turn."""
    x = np.full((3, 1023), 2.0**-12 * 0.99, F)
    x[:, 0] = 1
    x = jax.device_put(x, jax.devices("gingham")[0])

    def sums(p, q, rows):
        return (p * q).sum(1), jnp.zeros(2).at[rows].add(0.1)

    with assert_no_alarm(engine):
        squares, tenths = on("gingham", sums, x, x, np.zeros(2000, np.int32))
    np.testing.assert_allclose([*squares, tenths[0]], [1, 1, 1, 200], 1e-4)


def test_indices_are_unique_only_where_that_is_proved(engine, monkeypatch):
    def scatters(x, rows):
        return (
            x.at[rows].add(1, unique_indices=True),
            x.at[jnp.arange(6) // 2].add(2, unique_indices=True),
            x.at[jnp.repeat(jnp.arange(3), 2)].add(3, unique_indices=True),
            x.at[::-2, 1::2].add(4),
            x.at[rows[0], ::2].add(5),
            jax.vmap(lambda row, at: row.at[at].add(6))(x, rows),
        )

    ops = ops_of(engine, monkeypatch, scatters, normal(8, 6), np.int32([1, 2, 1, 1, 5, 2, 1, 0]))
    assert [op.chunk == 1 for op in ops if isinstance(op, Scatter)] == [False] * 3 + [True] * 3


def test_a_place_or_a_sign_that_rounding_decides(engine):
    def delicate(x, table):
        nearly = jnp.exp(jnp.log(x))
        rows = nearly.astype(np.int32)
        return (
            [lax.dynamic_update_slice(table, x[:2], [rows[n]]) for n in (4, 6, 9)],
            jax.vmap(lambda at: table.at[at].set(0))(rows),
            jnp.tanh(1 / ((nearly - x) * 0)),
            jnp.tanh(jnp.tan(nearly * np.pi / 2)),
        )

    with assert_no_alarm(engine):
        on("gingham", delicate, np.arange(1, 61, dtype=F), normal(64))


def test_an_array_that_another_thread_fills_while_it_is_uploaded(engine, monkeypatch):
    driver, values = engine.device.driver, np.zeros(1234, F)
    write = driver.write

    def write_and_change(*arguments):
        write(*arguments)
        values[:] += 1

    monkeypatch.setattr(driver, "write", write_and_change)
    with assert_no_alarm(engine):
        for _ in range(3):
            engine.upload(values)


@pytest.mark.parametrize("first", [0, *map(slow, range(4, 40, 4))])
def test_hostile_programs(engine, first):
    first += 1000 * engine.device.info.target.gpu
    try_programs(engine, range(first, first + 4))
