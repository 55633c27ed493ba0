"""Rewrites, fusion and buffer planning on programs that nobody thought of."""

import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

from gingham.passes import packing
from tests.campaigns.random_graphs import random_program
from tests.helpers.harness import assert_agrees, slow, whole


@pytest.fixture
def reversed_waves(engine, monkeypatch):
    """Launches that may overlap run in the opposite order. Gives how many did."""
    driver, moved = engine.device.driver, []

    def prepare(starts, swaps, overlapping=(), real=driver.prepare):
        waves = np.cumsum([n not in overlapping for n in range(len(starts))])
        moved.extend(overlapping)
        return real([starts[n] for n in np.lexsort([-np.arange(len(starts)), waves])], swaps)

    monkeypatch.setattr(driver, "prepare", prepare)
    return moved


@pytest.mark.parametrize("seed", [*range(10), *map(slow, range(10, 20))])
def test_random_program(engine, reversed_waves, seed):
    assert_agrees(engine, *random_program(seed + 1000 * engine.device.info.target.gpu), tolerance=0)


def test_nothing_overwrites_what_a_loop_has_left_in_its_spare(engine, reversed_waves, monkeypatch):
    def function(x, w):
        # The loop's state inherits this one's larger buffer, so the next product takes the spare.
        tall = jnp.tile(x, (2, 1)) @ w @ w
        y = lax.fori_loop(0, 3, lambda _, y: y[::-1] + 1, tall[:72] @ w)
        return tall, (z := y @ w), jnp.sign(z) @ y, x @ x @ w, w @ x

    monkeypatch.setattr(packing, "FEW_KERNELS", 0)
    assert_agrees(engine, function, whole(72, 72), whole(72, 72, low=-1, high=2), tolerance=0)
    assert reversed_waves
