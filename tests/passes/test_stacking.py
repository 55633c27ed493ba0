"""Gradients of random recurrences, whose saved values are joined into few arrays."""

import random

import jax
import jax.numpy as jnp
import pytest
from jax import lax

from gingham.passes import stacking
from tests.helpers.cases import lstm, with_gradients
from tests.helpers.harness import assert_agrees, normal, using_engine

STEPS = [
    lambda h, x: jnp.tanh(h) * x,
    lambda h, x: jax.nn.sigmoid(h + x) * h,
    lambda h, x: jnp.where(h > 0, h, x) * jnp.cos(x),
    lambda h, x: jnp.sin(h[::-1] * x),
    lambda h, x: h * x.sum() / (1 + h * h),
    lambda h, x: h.at[jnp.argmax(x) % len(h)].mul(x[0]) * x,
]


@pytest.fixture(scope="module")
def engine():
    with using_engine("gpu") as engine:
        yield engine


@pytest.fixture(autouse=True)
def must_join(monkeypatch):
    join, calls = stacking._joined, []
    monkeypatch.setattr(stacking, "_joined", lambda *x: calls.append(x) or join(*x))
    monkeypatch.setattr(stacking, "FEWEST_STACKS", 2)
    yield
    assert calls


@pytest.mark.parametrize("seed", range(4))
def test_a_random_recurrence(engine, seed):
    choice = random.Random(seed)
    steps, shape = choice.sample(STEPS, 4), choice.choice([(1,), (5,), (3, 4)])

    def cell(h, x):
        for step in steps:
            h = step(h, x)
        return h, h * 2

    def scan(h, xs):
        return lax.scan(cell, h, xs, reverse=bool(seed % 2))[1]

    assert_agrees(engine, with_gradients(scan), normal(*shape), normal(7, *shape))


def test_layers_in_a_loop_with_more_stacks_than_one_array_holds(engine, monkeypatch):
    def layers(xs, weights):
        return lax.scan(lambda xs, w: (jax.checkpoint(lstm)(xs, w), None), xs, weights)[0]

    monkeypatch.setattr(stacking, "MOST_BYTES", 4 * normal(5, 2, 3).nbytes)
    assert_agrees(engine, with_gradients(layers), normal(5, 2, 3), normal(2, 6, 12))
