"""What runs on the host, and JAX's conventions for arrays."""

import pickle

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax
from jax.experimental import io_callback

from gingham.frontends.stablehlo import mlir
from gingham.frontends.stablehlo.rules import RULES
from tests.helpers.harness import assert_agrees, normal, on, using_engine


def test_factorisations(cpu_engine):
    def factorise(x):
        square = x.mT @ x
        linalg = jnp.linalg
        return (
            linalg.qr(x),
            linalg.eigh(square),
            linalg.svd(x),
            linalg.eigvals(x[:, :5]),
            linalg.det(square),
            linalg.inv(square[0, :0, :0]),
        )

    assert_agrees(cpu_engine, factorise, normal(2, 12, 5), tolerance=2e-4)


@pytest.mark.parametrize("check", ["on", "strict", "off"])
def test_callbacks_fire_once_and_in_order_although_calls_are_replayed(check, capsys):
    seen = []

    def doubled(x):
        seen.append("pure")
        return 2 * np.asarray(x)

    def trip(i, x):
        io_callback(lambda i: seen.append(int(i)), None, i, ordered=True)
        lax.cond(i == 1, lambda: jax.debug.print("trip {}", i), lambda: None)
        return x + 1

    def program(x):
        return jnp.log(-jax.pure_callback(doubled, x, lax.fori_loop(0, 3, trip, x)))

    with using_engine("cpu", check=check):
        assert np.isnan(on("gingham", program, np.float32([1, 2]))).all()
        jax.effects_barrier()
    assert seen == [0, 1, 2, "pure"]
    assert capsys.readouterr().out == "trip 1\n"


def test_a_callback_in_the_condition_of_a_counted_loop(cpu_engine):
    seen = []

    def more(i):
        jax.debug.callback(lambda i: seen.append(int(i)), i)
        return i < 3

    assert on("gingham", lambda: lax.while_loop(more, lambda i: i + 1, 0)) == 3
    assert seen == [0, 1, 2, 3]


def test_approximate_top_k_runs_on_the_device(cpu_engine):
    def top(x):
        return lax.approx_max_k(x, 3), lax.approx_min_k(x, 2, 0, aggregate_to_topk=False)

    assert_agrees(cpu_engine, top, normal(5, 9))


@pytest.mark.slow
def test_no_custom_call_crashes_the_process(monkeypatch):
    def top(x):
        return lax.approx_max_k(x, 3)

    monkeypatch.delitem(RULES, "custom_call")  # So that the CPU gets one that names a function.
    with using_engine("cpu", host="allow") as engine:
        assert_agrees(engine, top, normal(9))
        monkeypatch.setattr(mlir, "needed_functions", lambda *_: [])
        with pytest.raises(jax.errors.JaxRuntimeError, match=r"'ApproxTopK' \(it crashes there"):
            on("gingham", top, normal(8))


def test_a_failing_callback_shows_its_own_error(cpu_engine):
    with pytest.raises(jax.errors.JaxRuntimeError, match="ZeroDivisionError"):
        on("gingham", lambda x: jax.pure_callback(lambda _: 1 / 0, x, x), normal(2))


def test_an_operation_without_a_kernel_runs_on_the_cpu_with_a_notice(capsys, monkeypatch):
    monkeypatch.delitem(RULES, "reverse")  # As if a newer JAX had brought it.
    with using_engine("cpu"), pytest.raises(jax.errors.JaxRuntimeError, match="GINGHAM_HOST=allow"):
        on("gingham", jnp.flip, normal(5))
    with using_engine("cpu", host="allow") as engine:
        assert_agrees(engine, jnp.flip, normal(5))
    assert "no kernel for reverse" in capsys.readouterr().err
    assert engine.report.on_host == {"reverse"}


def test_arrays_move_pickle_and_are_counted(cpu_engine):
    device, cpu = jax.devices("gingham")[0], jax.devices("cpu")[0]
    values = normal(300, 100)
    before = device.memory_stats()["bytes_in_use"]
    x = jax.device_put(jax.device_put(values, cpu), device)
    assert device.memory_stats()["bytes_in_use"] - before >= values.nbytes
    known = {"bytes_in_use", "peak_bytes_in_use", "bytes_reserved", "bytes_limit"}
    assert {name for name, size in device.memory_stats().items() if size not in (0, -1)} == known
    assert np.array_equal(jax.device_put(x, cpu), values)
    assert np.array_equal(pickle.loads(pickle.dumps(x)), values)


def test_debug_nans(cpu_engine):
    with jax.debug_nans(), pytest.raises(FloatingPointError):
        on("gingham", jnp.log, -np.ones(3, np.float32))


def test_collectives_on_one_device(cpu_engine):
    def spread(x):
        return lax.psum(x, "i"), lax.all_gather(x, "i"), lax.ppermute(x, "i", [(0, 0)])

    x = normal(1, 4)
    total, gathered, moved = jax.pmap(spread, "i", devices=jax.devices("gingham"))(x)
    assert all(np.array_equal(np.ravel(y), x[0]) for y in (total, gathered, moved))
