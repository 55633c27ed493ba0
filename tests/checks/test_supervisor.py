"""Calls in flight, patrols on the side, and what leaves the fast path."""

import contextlib
from types import SimpleNamespace

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

from gingham.checks import audit
from gingham.checks.budget import Budget
from gingham.checks.reliability import RUN_TWICE
from gingham.checks.repairer import RUN_AGAIN
from gingham.runtime.executor import Execution
from tests.helpers.faulty_driver import (
    around_launches,
    damaging_downloads,
    editing_source,
    losing_launches,
    spoiling_outputs,
)
from tests.helpers.harness import PAST_EARLY_CHECKS, assert_no_alarm, normal, using_engine


@pytest.fixture
def budget(monkeypatch):
    """The test says when a patrol is due."""
    given = SimpleNamespace(seconds=0)
    monkeypatch.setattr(Budget, "seconds", property(lambda _: given.seconds))
    return given


@pytest.fixture
def start(tmp_path, budget):
    with contextlib.ExitStack() as stack:
        stack.enter_context(jax.default_device(jax.devices("gingham")[0]))
        yield lambda *faults, limits="cpu", **changes: stack.enter_context(
            using_engine(limits, *faults, cache_dir=tmp_path, **changes)
        )


def settled(function, x):
    for _ in range(PAST_EARLY_CHECKS):
        function(x).block_until_ready()
    return function


def summary(engine):
    engine.settle()
    return [(x.kind, x.repair) for x in engine.report.findings]


@pytest.mark.parametrize("limits", ["cpu", "webgpu", "vulkan"])
@pytest.mark.parametrize("lost", [0, 70, 149])
def test_a_lost_launch_is_made_up_for_in_all_calls_behind_it(start, limits, lost):
    losses = []
    engine = start(losing_launches(lambda: losses and losses.pop(0)), limits=limits)
    step, history = settled(jax.jit(lambda x: x + 1), x := jnp.asarray(np.zeros(5, "f4"))), []
    losses += [False] * lost + [True]
    for _ in range(150):
        history.append(x := step(x))
    assert len(engine.dispatcher._in_flight.calls()) > 64
    assert [np.asarray(x)[4] for x in history] == list(range(1, 151))
    assert summary(engine) == [("race", RUN_AGAIN)]


def test_a_launch_that_runs_late_counts_as_lost(start, monkeypatch):
    delays, late = [], []
    engine = start(
        around_launches(lambda _, run, __: late.append(run) if delays and delays.pop() else run())
    )
    step, driver = settled(jax.jit(jnp.negative), x := normal(5)), engine.device.driver
    read = driver.read_later
    monkeypatch.setattr(driver, "read_later", lambda *x: (read(*x), late and late.pop()())[0])
    delays.append(True)
    assert np.array_equal(step(x), -x) and summary(engine) == [("race", RUN_AGAIN)]


def test_only_a_second_lost_launch_is_remembered(start, tmp_path):
    losses = []
    engine = start(losing_launches(lambda: losses and losses.pop()))
    step = settled(jax.jit(lambda x: x + 1), x := jnp.asarray(np.float32(1)))
    for stored in (False, True):
        losses.append(True)
        assert np.asarray(step(x)) == 2 and bool(list(tmp_path.rglob("repairs.json"))) == stored
    assert summary(engine) == [("race", RUN_AGAIN), ("race", "waiting after every launch")]


def test_a_callback_never_sees_an_unjudged_result(start):
    losses, seen = [], []
    start(losing_launches(lambda: losses and losses.pop()))
    step = settled(jax.jit(lambda x: x + 1), x := jnp.asarray(np.float32(1000)))
    show = settled(jax.jit(lambda x: jax.debug.callback(seen.append, x) or -x), x)
    step(step(x)).block_until_ready()
    losses.append(True)
    show(step(step(jnp.asarray(np.float32(5))))).block_until_ready()
    assert seen[PAST_EARLY_CHECKS:] == [7]


def test_a_nan_in_a_batch_is_blamed_on_its_own_call(start):
    engine, root = start(), settled(jax.jit(jnp.sqrt), np.float32(1))
    roots = [root(np.float32(-1 if n == 4 else n)) for n in range(9)]
    assert np.isnan(jax.device_get(roots)).tolist() == [n == 4 for n in range(9)]
    (finding,) = engine.report.findings
    assert finding.blame == "model" and f"call {PAST_EARLY_CHECKS + 5} " in finding.message


def test_a_nan_that_the_device_makes_in_a_batch_is_never_seen(start):
    spoilt = []
    engine = start(spoiling_outputs(lambda: spoilt and spoilt.pop(), 0xFF))
    step = settled(jax.jit(lambda x: x + 1), x := jnp.asarray(np.zeros(5, "f4")))
    spoilt.append(True)
    assert np.asarray(step(step(step(x)))).tolist() == [3] * 5
    assert summary(engine) == [("wrong-result", RUN_TWICE)]


@pytest.mark.parametrize("limits", ["cpu", "webgpu", "vulkan"])
def test_patrols_reach_every_trip_from_copies_and_raise_no_alarm(
    start, budget, monkeypatch, limits
):
    def program(x):
        return lax.scan(lambda x, n: (x.at[n].mul(2)[::-1] + 1, x.sum()), x, jnp.arange(3))[1]

    engine, x = start(limits=limits), normal(7)
    step, looked_at = settled(jax.jit(program), x), []
    want, patrol = np.asarray(step(x)), engine.dispatcher._inspector.patrol
    begin, audited = patrol._start, engine.report.counts["kernels audited"]
    (history,) = (x for x in engine.dispatcher._records.histories.values() if x.calls > 1)
    monkeypatch.setattr(patrol, "_start", lambda *x: (looked_at.append(history.cursor), begin(*x)))
    budget.seconds = 1
    while looked_at.count(0) < 2:
        with assert_no_alarm(engine):
            assert np.array_equal(step(x), want)
    assert {*range(7)} <= {*looked_at} and engine.report.counts["kernels audited"] == audited


def test_a_patrol_repairs_a_kernel_that_is_wrong_for_later_data(start, budget):
    prelude = "#undef fabs\n#define fabs(x) ((x) > 100 ? (x) * 1.1f : (x))\n"
    faulty = editing_source(
        lambda text: prelude + text if "void map_" in text and "fabs" in text else text
    )
    engine = start(faulty, host="allow")
    step = settled(jax.jit(jnp.abs), np.float32([1, 2, 3]))
    large = np.float32([1, 200, 3])
    assert step(large).tolist() != [1, 200, 3]
    budget.seconds = 1
    step(large).block_until_ready()  # The budget is looked at when a call is judged.
    step(large)
    assert summary(engine) == [("wrong-result", "the host")]
    assert "Calls 2 to 22 were not fully checked" in engine.report.findings[0].message
    assert step(large).tolist() == [1, 200, 3]


def test_a_patrol_notices_a_passing_fault(start, budget):
    spoilt = []
    engine = start(spoiling_outputs(lambda: spoilt and spoilt.pop()))
    step, budget.seconds = settled(jax.jit(jnp.negative), x := normal(5)), 1
    engine.settle()
    spoilt.append(True)
    step(x)
    assert summary(engine) == [("wrong-result", RUN_TWICE)]


@pytest.mark.parametrize("behind_a_nan", [False, True])
def test_a_patrol_does_not_take_a_lost_launch_for_a_flip(start, budget, behind_a_nan):
    losses = []
    engine = start(losing_launches(lambda: losses and losses.pop()))
    step = settled(jax.jit(jnp.negative), x := normal(5))
    large = np.ones((500, 500), "f4")  # So much work is a batch, and has its own reading.
    root = settled(jax.jit(lambda x: jnp.sqrt(x @ x.T * x[0, 0])), large)
    engine.settle()
    if behind_a_nan:
        root(-large)
    budget.seconds = 1
    losses.append(True)
    assert np.array_equal(step(x), -x)
    assert summary(engine) == [("race", RUN_AGAIN)] + [("non-finite", "none")] * behind_a_nan


def test_a_branch_not_taken_costs_nothing_and_is_audited_when_it_is(start, monkeypatch):
    engine, x = start(), normal(300, 300)
    step = jax.jit(lambda n: lax.cond(n > 0, jnp.negative, jnp.transpose, x))
    settled(step, 1)
    audited = engine.report.counts["kernels audited"]
    with monkeypatch.context() as patch:
        patch.setattr(Execution, "one_by_one", None)
        with assert_no_alarm(engine):
            assert np.array_equal(step(1), -x)
    assert np.array_equal(step(0), x.T) and engine.report.counts["kernels audited"] == audited + 1


def test_a_loop_that_tests_its_data_seldom_waits(start, monkeypatch):
    def collatz(n):
        def step(state):
            n, steps = state
            return lax.cond(n % 2 == 0, lambda: n // 2, lambda: 3 * n + 1), steps + 1

        return lax.while_loop(lambda state: state[0] != 1, step, (n, 0))[1]

    start()
    steps, waits, wait = settled(jax.jit(collatz), 6), [], Execution._decision
    assert [steps(n) for n in (1, 2, 3, 7, 27)] == [0, 1, 7, 16, 111]
    monkeypatch.setattr(Execution, "_decision", lambda *x: waits.append(x) or wait(*x))
    assert steps(77_031) == 350 and len(waits) < 20


def test_a_loop_that_has_lost_its_first_state_ends_and_is_run_again(start):
    losses = []
    engine = start(losing_launches(lambda: losses and losses.pop()))

    def count(ends):
        return lax.while_loop(lambda n: n != ends[1], lambda n: n + 2, ends[0])

    # It leaves odd numbers behind, and the next call's are even.
    step = settled(jax.jit(count), (101, 107))
    losses.append(True)
    assert step((200, 206)) == 206 and summary(engine) == [("race", RUN_AGAIN)]


def test_damaged_downloads_of_scratch_are_not_blamed_on_a_kernel(start):
    engine, x = start(damaging_downloads(50_000)), normal(150, 2)
    got = jax.jit(lambda x: (x @ x.T) @ x)(x)
    np.testing.assert_allclose(got, (x @ x.T) @ x, rtol=1e-3, atol=1e-3)
    assert summary(engine) == [("transfer", "copies in small pieces")]


@pytest.mark.parametrize("limit", [100, 200, 1e9])
def test_a_first_audit_skips_repeats_of_a_kernel_until_one_is_wrong(start, monkeypatch, limit):
    def doubling(x):
        for _ in range(14):
            x = jnp.abs(x @ w)
        return x

    prelude = f"#undef fabs\n#define fabs(x) ((x) > {limit:.1f}f ? (x) * 1.1f : (x))\n"
    faulty = limit < 2**14
    monkeypatch.setattr(audit, "REPEATED_BYTES", 4 * audit.LEAST_BYTES_PER_TRIAL)
    engine = start(editing_source(lambda text: prelude + text), host="allow")
    w = np.full((32, 32), 1 / 16, "f4")
    assert (np.asarray(jax.jit(doubling)(np.ones((32, 32), "f4"))) == 2**14).all()
    assert summary(engine) == [("wrong-result", "the host")] * len(engine.report.findings)
    assert bool(engine.report.findings) == faulty
    assert faulty or engine.report.counts["kernels audited"] < 8


def test_patrols_reach_each_of_several_programs_that_take_turns(start, budget, monkeypatch):
    engine, x, patrolled = start(), normal(5), set()
    steps = [settled(jax.jit(f), x) for f in (jnp.negative, jnp.abs, jnp.square, jnp.floor)]
    monkeypatch.setattr(
        engine.dispatcher._inspector.patrol,
        "accompany",
        lambda execution, history: (
            patrolled.add(execution.executable),
            setattr(budget, "seconds", 0),
            execution.run(),
        ),
    )
    for turn in range(40):
        budget.seconds = budget.seconds or turn % 4 == 3
        jax.block_until_ready([step(x) for step in steps])
    assert len(patrolled) == len(steps)
