"""OpenCL's launches keep their order, and none is dropped, whichever thread queues them."""

import random
import threading
from types import SimpleNamespace

import jax
import numpy as np
import pytest
from jax import lax

from gingham.devices.opencl_launcher import ffi, lib
from tests.helpers.harness import assert_no_alarm, using_engine

OUT_OF_MEMORY, OUT_OF_RESOURCES, INVALID_QUEUE = -4, -5, -36
START = np.arange(5, dtype=np.uint32)


def scramble(x, trips):
    """Every trip counts, and so does their order."""
    return lax.fori_loop(0, trips, lambda n, x: x[::-1] * 3 + n.astype("u4"), x)


def expected(x, trips):
    for n in range(trips):
        x = x[::-1] * 3 + n
    return x


@pytest.fixture(params=["on", "off"])
def engine(request):
    with using_engine("cpu", check=request.param) as engine:
        with jax.default_device(jax.devices("gingham")[0]), assert_no_alarm(engine):
            yield engine


@pytest.fixture
def driver():
    """It refuses launches while `status` is set, but for the next `allowed`."""
    state, real = SimpleNamespace(status=0, allowed=0, threads=set()), lib.cl.clEnqueueNDRangeKernel

    @ffi.callback(ffi.typeof(real))
    def enqueue(*arguments):
        state.threads.add(threading.get_ident())
        state.allowed -= 1
        return state.status if state.status and state.allowed < 0 else real(*arguments)

    lib.cl.clEnqueueNDRangeKernel = enqueue
    yield state
    lib.cl.clEnqueueNDRangeKernel = real


def test_long_and_short_calls_and_reads_in_any_order(driver, engine):
    choice, step = random.Random(0), jax.jit(scramble, static_argnums=1)
    x = want = START
    for _ in range(400):
        trips = choice.choice([2, 41])
        x, want = step(x, trips), expected(want, trips)
        if choice.random() < 0.1:
            assert np.array_equal(x, want)
    assert np.array_equal(x, want) and len(driver.threads) > 1


@pytest.mark.parametrize(
    ("status", "text"),
    [
        (OUT_OF_MEMORY, "Out of device memory"),
        (OUT_OF_RESOURCES, "Out of device memory"),
        (INVALID_QUEUE, "driver failed"),
    ],
)
def test_a_call_that_is_refused_half_way_goes_on_later(driver, engine, monkeypatch, status, text):
    monkeypatch.setattr("gingham.checks.budget.Budget.seconds", 0)
    step, x = jax.jit(lambda x: scramble(x, 41)), jax.device_put(START)
    for _ in range(20):
        step(x).block_until_ready()
    engine.settle()
    jax.block_until_ready([step(x) for _ in range(40)])  # So that the next call allocates nothing.
    driver.status, driver.allowed = status, 20
    result = step(x)
    with pytest.raises(jax.errors.JaxRuntimeError, match=text):
        jax.device_get(step(x))
    driver.status = 0
    assert np.array_equal(step(result), expected(expected(START, 41), 41))
