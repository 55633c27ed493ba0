"""A check that breaks or is interrupted leaves the arguments, the results and the process intact."""

import functools
import itertools
import signal
import threading

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from gingham.checks.oracle import Failure
from gingham.checks.trial import Trial
from gingham.diagnosis.page import verdict_of
from gingham.kernels.ir import DIFFERENCE
from gingham.kernels.scans import ScanKind
from gingham.runtime.report import FAILED_CHECKS
from gingham.runtime.scan import Scan
from gingham.runtime.worker import Worker
from tests.helpers.harness import using_engine

X = np.full((2, 64), 1 / 8, np.float32)
WEIGHTS = np.float32([0, 2])


def program(x, y):
    """Its logarithm needs a probe, and its infinity a replay."""
    return jnp.log((x * y).sum(1) * WEIGHTS)


def assert_right(result):
    np.testing.assert_allclose(result, [-np.inf, np.log(2)], 1e-3)


@pytest.fixture
def engine(monkeypatch):
    """With no memory of earlier audits, and no patrol on another thread."""
    monkeypatch.setattr("gingham.checks.audit_cache.AuditCache.recall", lambda *_: [0])
    monkeypatch.setattr("gingham.checks.budget.Budget.seconds", 0)
    with using_engine("cpu") as engine, jax.default_device(jax.devices("gingham")[0]):
        yield engine


@pytest.mark.parametrize(
    "part",
    [
        "trial.Trial._compare",
        "trial.Trial._stray_writes",
        "trial.Staging.carve",
        "blame.explain",
        "nan_search.model_finding",
        "recovery.in_shares",
        "transfers.same_bytes",
    ],
)
def test_a_check_that_breaks_costs_one_notice(engine, part, monkeypatch, capsys):
    def broken(*_, **__):
        raise MemoryError("on purpose") if "carve" in part else IndexError("on purpose")

    monkeypatch.setattr(f"gingham.checks.{part}", broken)
    for _ in range(5):
        assert_right(jax.jit(program)(X, X))
    assert capsys.readouterr().err.count("on purpose") == 1
    assert [x for x in engine.report.findings if x.blame == "device"] == []
    assert "could not be made" in verdict_of({"findings": [], "counts": engine.report.counts}).text


def test_a_convicted_kernel_is_not_used_because_its_repair_breaks(engine, monkeypatch):
    def wrong(trial, kernel, **_):
        trial.run(kernel)
        trial.device.copier.write(trial.table[trial.launch.outputs[0].slot], np.float32([7, 7]))
        return Failure("is wrong")

    monkeypatch.setattr("gingham.checks.trial.Trial.attempt", wrong)
    monkeypatch.setattr("gingham.checks.repairer.Repairer.mend", None)
    for _ in range(20):
        assert jax.jit(jnp.negative)(WEIGHTS).tolist() == [0, -2]
    assert engine.report.counts[FAILED_CHECKS] == 20


class Alarm(Exception):
    """What a signal's handler raises need not be a KeyboardInterrupt."""


def ring(*_):
    raise Alarm


def test_an_interruption_at_any_point_of_the_checks(engine, monkeypatch):
    """It comes after each use of the driver in turn: in probes, audits, patrols, reruns and replays."""
    x, y, driver, left = jnp.asarray(X), jnp.asarray(X.copy()), engine.device.driver, [0]

    def interrupting(method):
        def counted(*arguments, **options):
            result = method(*arguments, **options)
            left[0] -= 1
            if left[0] == 0:
                signal.raise_signal(signal.SIGUSR1)
            return result

        return counted

    for name in ("write", "read", "read_later", "fill", "finish", "bind"):
        monkeypatch.setattr(driver, name, interrupting(getattr(driver, name)))
    monkeypatch.setattr(type(engine.dispatcher._records.passed), "__contains__", lambda *_: False)
    # So that every trial makes up numbers first.
    monkeypatch.setattr(Trial, "attempt", functools.partialmethod(Trial.attempt, again=True))
    earlier = signal.signal(signal.SIGUSR1, ring)
    try:
        for point in itertools.count(1):
            step, results = jax.jit(lambda x, y: program(x, y)), []
            try:
                left[0] = point
                for _ in range(2):
                    results.append(step(x, y))
                    results[-1].block_until_ready()
                break
            except Alarm:
                assert left[0] <= 0
            finally:
                unspent, left[0] = left[0], 0
            for result in (*results, step(x, y)):
                assert_right(result)
            assert np.array_equal(x + 0, X) and np.array_equal(y + 0, X)
    finally:
        signal.signal(signal.SIGUSR1, earlier)
    assert unspent > 0 and point > 100
    assert [x.blame for x in engine.report.findings] == ["model"]
    assert not engine.report.counts[FAILED_CHECKS]


def test_an_interrupted_build_does_not_answer_the_next(tmp_path, monkeypatch):
    def interrupting(worker, message):
        send(worker, message)
        if isinstance(message, tuple) and not next(orders):
            signal.pthread_kill(threading.main_thread().ident, signal.SIGUSR1)

    def alarm_of(kind):
        table = [device.upload(x) for x in (X, X + 1)]
        return Scan(device, kind, [X.nbytes]).run([x.buffer for x in table])

    send, orders = Worker._send, itertools.count()
    monkeypatch.setattr(Worker, "_send", interrupting)
    with using_engine("cpu", cache_dir=tmp_path) as engine:
        device, earlier = engine.device, signal.signal(signal.SIGUSR1, ring)
        try:
            with pytest.raises(Alarm):
                alarm_of(ScanKind.PATTERN)
        finally:
            signal.signal(signal.SIGUSR1, earlier)
        assert alarm_of(ScanKind.COMPARE) == DIFFERENCE
