"""Large programs, whose kernels the workers generate and compare."""

import itertools
import time

import jax.numpy as jnp
import numpy as np
import pytest

from gingham.checks.screening import Screening
from gingham.runtime.worker import CrashError, Worker
from gingham.runtime.worker_pool import WorkerPool
from tests.helpers.faulty_driver import losing_the_last_group, spoiling_outputs
from tests.helpers.harness import normal, on, slow, using_engine

X = normal(40, 40) / 6


def model(x):
    for n in range(2, 6):
        x = (x @ x.T)[n:, n:] + x.sum(0)[n:] / 9
    return x


@pytest.fixture
def screened(monkeypatch, tmp_path):
    """Gives the engine of a run whose result was right. The ring is so short that it wraps."""

    def run(*faults):
        with using_engine("gpu", *faults, cache_dir=tmp_path, own_workers=True) as engine:
            np.testing.assert_allclose(on("gingham", model, X), on("cpu", model, X), 1e-4, 1e-5)
            assert len(launches) >= 6
            return engine

    def noted(self, trial, kernel):
        launches.append(trial.launch)
        compare(self, trial, kernel)

    launches, compare = [], Screening.compare
    monkeypatch.setattr(Screening, "compare", noted)
    monkeypatch.setattr("gingham.checks.screening.RING_BYTES", 50_000)
    monkeypatch.setattr("gingham.runtime.worker_pool.MOST_WORKERS", 2)
    monkeypatch.setattr("gingham.runtime.worker_pool.FEWEST_MUSTERED", 1)
    monkeypatch.setattr("gingham.runtime.kernel_cache.MANY_KERNELS", 4)
    run.launches = launches
    return run


def once(screened):
    """Spoils a launch in the midst of the screening."""
    turns = itertools.count()
    return spoiling_outputs(lambda: len(screened.launches) == 3 and not next(turns))


def test_a_launch_that_is_wrong_once_is_reported_and_done_again(screened, monkeypatch):
    monkeypatch.setattr("gingham.runtime.rendering.generate", None)  # The workers have their own.
    monkeypatch.setattr("gingham.checks.inspector.Inspector.probe", lambda *_: None)
    (finding,) = screened(once(screened)).report.findings
    assert "was right when run again" in finding.message


@pytest.mark.slow
def test_a_wrong_kernel_is_repaired(screened):
    assert {x.repair for x in screened(losing_the_last_group).report.findings} == {"a spare group"}


@pytest.fixture
def crashing_workers(monkeypatch):
    def crashing(worker, function, *rest):
        if function.__name__ != "build":
            raise CrashError("on purpose")
        return call(worker, function, *rest)

    call = Worker.call
    monkeypatch.setattr(Worker, "call", crashing)


@pytest.mark.parametrize("faulty", [slow(False), slow(True)])
def test_workers_that_crash_change_no_outcome(screened, crashing_workers, faulty):
    assert len(screened(*[once(screened)] * faulty).report.findings) == faulty


@pytest.mark.slow
def test_workers_that_crash_hide_no_wrong_kernel(screened, crashing_workers):
    assert {x.repair for x in screened(losing_the_last_group).report.findings} == {"a spare group"}


@pytest.mark.slow
def test_idle_workers_leave(monkeypatch, tmp_path):
    monkeypatch.setattr("gingham.runtime.worker_pool.IDLE_SECONDS", 0.5)
    monkeypatch.setattr("gingham.runtime.worker_pool.FEWEST_MUSTERED", 1)
    with using_engine("cpu", cache_dir=tmp_path, own_workers=True) as engine:
        (pool := engine.device.kernel_cache.workers).muster()
        assert np.array_equal(on("gingham", jnp.negative, X), -X)
        deadline = time.monotonic() + 60
        while (len(pool._workers) > 1 or pool.is_mustered) and time.monotonic() < deadline:
            time.sleep(0.1)
        assert len(pool._workers) == 1 and not pool.is_mustered


def test_what_is_lent_has_one_borrower_and_leaves_with_the_workers():
    pool = WorkerPool(None, 1)
    pool.is_mustered = True
    with pool.lending("ring", object) as first, pool.lending("ring", object) as second:
        assert first is not second
    with pool.lending("ring", object) as again:
        assert again is first
        pool.close()
    with pool.lending("ring", object) as later:
        assert later is not first
