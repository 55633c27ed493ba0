"""Flipped and stuck bits, and trouble that passes. None of them may harm a result or leave a mark."""

import contextlib
import json
import random
import signal
import sys
import threading

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

from gingham.base.errors import DeviceFullError, DeviceLostError
from gingham.checks import scrubber, twins
from gingham.checks.budget import Budget
from gingham.checks.policy import FIRST_TWIN
from gingham.checks.reliability import OTHER_MEMORY, RUN_TWICE
from gingham.checks.transfers import MOST_ALIKE
from gingham.devices import waiting
from gingham.devices.driver import BuildError
from gingham.devices.opencl_errors import cl
from gingham.devices.opencl_launcher import ffi, lib
from gingham.diagnosis import stress
from gingham.kernels.ir import DIFFERENCE
from gingham.kernels.scans import CHUNK, ScanKind
from gingham.kernels.variant import Workaround
from gingham.runtime import hangs, repairs
from gingham.runtime.memory import capacity_for
from gingham.runtime.scan import Scan
from gingham.runtime.worker_pool import WorkerPool
from tests.campaigns.troubles import TROUBLES, live_through
from tests.helpers.faulty_driver import StuckBit, around_launches, editing_source, flipping
from tests.helpers.harness import PAST_EARLY_CHECKS, assert_no_alarm, slow, using_engine

START = np.arange(1, 1 << 20, 1 << 14, dtype=np.uint32).reshape(8, 8)


@pytest.fixture
def start(tmp_path, monkeypatch):
    """The engine has no patrols, and is seen to store no repair."""
    monkeypatch.setattr(Budget, "seconds", 0)
    with contextlib.ExitStack() as stack:
        stack.enter_context(jax.default_device(jax.devices("gingham")[0]))
        yield lambda *faults, limits="cpu", **changes: stack.enter_context(
            using_engine(limits, *faults, cache_dir=tmp_path, **changes)
        )
    assert not list(tmp_path.glob("repairs/*/repairs.json"))


def mix(x):
    """Two kernels, with scratch between them. No damage is ever forgotten."""
    return x * 3 + (x @ x) * 2 + 1 + ((x @ x) @ x) * 4


def train(step, steps, x=START):
    for _ in range(steps):
        x = step(x)
    return x


def repairs_of(engine):
    engine.settle()
    return {x.repair for x in engine.report.findings}


SMALL_WINDOWS = {"device": "webgpu", "arguments": 8, "dialect": {"binding_bytes": 1 << 16}}


@pytest.mark.parametrize(
    "limits", ["cpu", "gpu", SMALL_WINDOWS, "vulkan"], ids=["cpu", "gpu", "webgpu", "vulkan"]
)
def test_a_comparison_sees_any_one_bit_and_nothing_beyond_the_end(start, monkeypatch, limits):
    if limits == "gpu":  # The larger arrays then get 64-bit indices.
        monkeypatch.setattr("gingham.kernels.scans.LARGEST_32_BIT", CHUNK)
    device, rng = start(limits=limits).device, np.random.default_rng(0)
    sizes = [0, 1, 7, 4 * CHUNK, 4 * CHUNK + 3, 100_001, *rng.integers(1, 3000, 14).tolist()]
    scan = Scan(device, ScanKind.COMPARE, sizes)
    sides = [[rng.integers(256, size=n + 8, dtype=np.uint8) for n in sizes] for _ in range(2)]
    for size, first, second in zip(sizes, *sides, strict=True):
        second[:size] = first[:size]
    held = [device.upload(x) for side in sides for x in side]

    def alarm():
        scan.queue([x.buffer for x in held])
        reading = device.status.collect()
        assert not reading.lost
        return reading.peak

    assert alarm() == 0
    for number, size in list(enumerate(sizes))[1:]:
        for place in (0, size - 1, rng.integers(size)):
            (damaged := sides[0][number].copy())[place] ^= 1 << rng.integers(8)
            device.copier.write(held[number].buffer, damaged)
            assert alarm() == DIFFERENCE, (size, place)
        device.copier.write(held[number].buffer, sides[0][number])


@pytest.mark.parametrize("limits", ["cpu", "webgpu", slow("vulkan")])
def test_a_healthy_device_passes_twice_whatever_the_program(start, limits):
    def program(x):
        jax.debug.callback(seen.append, x[0, 0])
        y = lax.while_loop(lambda y: y[0, 1] % 7 != 0, lambda y: y[::-1] + 1, x)
        return lax.cond(y[0, 0] % 2 == 0, mix, jnp.transpose, y)

    engine, seen = start(limits=limits, check="twice"), []
    with assert_no_alarm(engine):
        got = train(jax.jit(program), 5)
        odd = jax.jit(lambda x: (x > 3, x[:3].astype("i1"), x[:0], x, jnp.ones(2)))(np.arange(7))
    assert len(seen) == 5 and odd[1].tolist() == [0, 1, 2] and engine.report.verified == 1
    with jax.default_device(jax.devices("cpu")[0]):
        assert np.array_equal(got, train(jax.jit(program), 5))


@pytest.mark.parametrize("rate", [0.01, 0.2])
def test_flips_do_no_harm_when_calls_run_twice(start, rate):
    chance = random.Random(0)
    engine = start(flipping(lambda: is_armed and chance.random() < rate), check="twice")
    is_armed = False
    x = train(step := jax.jit(mix), 17)
    is_armed = True
    assert np.array_equal(train(step, 60, x), train(mix, 77))
    assert repairs_of(engine) == {RUN_TWICE} and engine.report.verified == 1


def test_a_callback_gets_only_what_two_runs_agree_on(start):
    hits, seen = [], []
    engine = start(flipping(lambda: hits and hits.pop()), check="twice")
    step = jax.jit(lambda x: jax.debug.callback(seen.append, x + 2) or x + 1)
    x = step(np.uint32([0]))
    hits.append(True)
    assert step(x).tolist() == [2] and [x[0] for x in seen] == [2, 3]
    assert repairs_of(engine) == {RUN_TWICE}


def test_the_first_difference_turns_twice_on_and_names_the_calls_before(start):
    hits = []
    engine = start(flipping(lambda: hits and hits.pop()))
    x = train(step := jax.jit(mix), 30).block_until_ready()
    engine.dispatcher._twins.countdown = 1
    hits.append(True)
    x = train(step, 10, x).block_until_ready()
    (finding,) = engine.report.findings
    assert " to 30 were not fully checked" in finding.message
    assert "From now on every call runs twice" in finding.message
    hits.append(True)
    assert np.array_equal(train(step, 10, x), train(mix, 50))
    assert 20 / 50 < engine.report.verified < 30 / 50


def test_on_runs_few_calls_twice_and_says_what_share(start, tmp_path):
    engine = start(report=tmp_path / "report.json")
    with assert_no_alarm(engine):
        assert np.array_equal(train(jax.jit(mix), 3000), train(mix, 3000))
    engine.report.write()
    assert 0.003 < json.loads((tmp_path / "report.json").read_text())["verified"] < 0.012


@pytest.mark.parametrize("launch", range(5))
def test_a_flip_in_a_first_call_is_not_blamed_on_the_driver(start, launch):
    hits = [True] + [False] * launch
    engine = start(flipping(lambda: hits and hits.pop()))
    assert np.array_equal(jax.jit(mix)(START), mix(START)) and not hits
    assert repairs_of(engine) == {RUN_TWICE}


def program_of(engine):
    return next(x for x in engine._executables if x.name == "jit_mix")


def next_buffer(engine, size):
    return engine.device.pool.take(capacity_for(size)).buffer


PLACES = {
    "a result": lambda engine: next_buffer(engine, START.nbytes),
    "scratch": lambda engine: program_of(engine).scratch[0].buffer,
    "the twin": lambda engine: (
        engine.dispatcher._twins._twins[program_of(engine)].buffers[0].buffer
    ),
}


@pytest.mark.parametrize("shows_to_the_host", [True, False])
@pytest.mark.parametrize("place", PLACES)
def test_a_stuck_bit_is_blamed_on_memory_and_avoided(start, place, shows_to_the_host):
    engine = start(stuck := StuckBit(not shows_to_the_host), check="twice")
    x = train(step := jax.jit(mix), 17).block_until_ready()
    stuck.buffer = PLACES[place](engine)
    x = train(lambda x: step(step(step(x))).block_until_ready(), 20, x)
    assert np.array_equal(x, train(mix, 77))
    found = [x.message for x in engine.report.findings if x.repair == OTHER_MEMORY]
    assert found and (
        not shows_to_the_host or ("address 0x4 " in found[0] and "bit 22" in found[0])
    )
    known = len(engine.report.findings)
    assert np.array_equal(train(step, 40), train(mix, 40)) and len(engine.report.findings) == known


def test_a_large_programs_twin_takes_no_scratch_and_a_scrub_covers_that(start, monkeypatch):
    monkeypatch.setattr(twins, "SMALL_PROGRAM", START.nbytes)
    monkeypatch.setattr(scrubber, "FIRST_SWEEP", 60)
    engine = start(stuck := StuckBit())
    train(step := jax.jit(mix), 30).block_until_ready()
    twin = engine.dispatcher._twins._twins[executable := program_of(engine)]
    assert executable.scratch and len(twin.buffers) == len(executable.program.fresh)
    stuck.buffer = PLACES["scratch"](engine)
    train(lambda x: step(x).block_until_ready(), 60)
    assert OTHER_MEMORY in repairs_of(engine)
    assert np.array_equal(train(step, 10), train(mix, 10))


def test_a_twin_with_large_results_borrows_them_from_the_call_before(start, monkeypatch):
    monkeypatch.setattr(twins, "SMALL_PROGRAM", 0)
    monkeypatch.setattr(twins, "LARGE_BATCH", 0)
    engine, step = start(), jax.jit(mix)
    x = train(step, FIRST_TWIN)
    (buffer,) = (y.buffer for y in engine.dispatcher._twins._twins[program_of(engine)].buffers)
    assert np.array_equal(step(x), train(mix, FIRST_TWIN + 1)) and engine.report.verified
    in_use = (y.buffer for y in engine.device.pool._scratch[twins.Lane.TWIN])
    assert not any(y is buffer for y in in_use)


def test_each_sweep_tests_scratch_once(start, monkeypatch):
    monkeypatch.setattr(scrubber, "FIRST_SWEEP", 30)
    monkeypatch.setattr(scrubber, "CALLS_PER_SWEEP", 20)
    engine, scrub, tested = start(), scrubber.Scrubber.scrub, []

    def noting(self, execution):
        scrub(self, execution)
        tested.append(execution.executable.scratch[0] in execution.call.scrubbed)

    monkeypatch.setattr(scrubber.Scrubber, "scrub", noting)
    step = jax.jit(mix)
    train(lambda x: step(x).block_until_ready(), 60)
    assert tested == [True, *[True, False, False] * 2] and not engine.report.findings


def test_a_twin_that_shared_scratch_gets_its_own_after_a_fault(start, monkeypatch):
    monkeypatch.setattr(twins, "SMALL_PROGRAM", START.nbytes)
    hits = []
    engine = start(stuck := StuckBit(), flipping(lambda: hits and hits.pop()))
    x = train(step := jax.jit(mix), 30).block_until_ready()
    engine.dispatcher._twins.countdown = 1
    hits.append(True)
    x = train(step, 10, x).block_until_ready()
    stuck.buffer = PLACES["scratch"](engine)
    assert np.array_equal(train(step, 10, x), train(mix, 50))
    assert repairs_of(engine) == {RUN_TWICE, OTHER_MEMORY}


def test_a_scrub_finds_a_stuck_bit_that_changes_no_result(start, monkeypatch):
    monkeypatch.setattr(scrubber, "FIRST_SWEEP", 30)
    monkeypatch.setattr(scrubber, "CALLS_PER_SWEEP", 10)
    engine, x = start(stuck := StuckBit()), jnp.asarray(START | 1 << 22)
    train(step := jax.jit(lambda x: x[::-1]), PAST_EARLY_CHECKS, x).block_until_ready()
    stuck.buffer = next_buffer(engine, START.nbytes)
    y = train(lambda x: step(x).block_until_ready(), 200, x)
    assert np.array_equal(y, x) and repairs_of(engine) == {OTHER_MEMORY}


@pytest.mark.parametrize("met_by", ["an upload", "an audit"])
def test_a_stuck_bit_is_not_blamed_on_a_copy_or_a_kernel(start, met_by):
    engine = start(stuck := StuckBit())
    x = START if met_by == "an upload" else jnp.asarray(START)
    stuck.buffer = next_buffer(engine, START.nbytes)
    assert np.array_equal(jax.jit(jnp.transpose)(x), START.T)
    assert repairs_of(engine) == {OTHER_MEMORY}


def test_ever_new_sizes_of_copy_are_checked_by_their_kind(start):
    def fault(driver):
        def write(buffer, data, *rest):
            healthy(buffer, data ^ bool(data.size == 3 << 12 and hits and hits.pop()), *rest)

        healthy, driver.write = driver.write, write

    hits, engine = [True], start(fault)
    for size in range((2 << 12) + 1, 3 << 12, 2):
        engine.upload(np.zeros(size, np.uint8))
    assert engine.report.counts["copies checked"] == MOST_ALIKE
    zeros = np.zeros(3 << 12, np.uint8)
    assert not engine.fetch(engine.upload(zeros), zeros.dtype, zeros.size).any() and not hits


def test_a_copy_that_is_damaged_once_is_made_again(start):
    def fault(driver):
        def read(buffer, data, *rest):
            healthy(buffer, data, *rest)
            data[-1:] ^= bool(hits and hits.pop())

        healthy, driver.read = driver.read, read

    hits, engine = [], start(fault, check="twice")
    step = jax.jit(jnp.transpose)
    assert np.array_equal(step(START), START.T)
    x = step(START).block_until_ready()
    hits.append(True)
    assert np.array_equal(x, START.T) and repairs_of(engine) == {RUN_TWICE}


@pytest.mark.parametrize("check", ["on", "twice"])
def test_without_room_for_a_twin_on_goes_on_and_twice_says_why(start, check):
    engine = start(limits={"memory_bytes": 3_600_000}, check=check)
    step, x = jax.jit(jnp.negative), jnp.asarray(np.ones(1 << 18, "f4"))
    first = step(x)
    if check == "twice":
        with pytest.raises((jax.errors.JaxRuntimeError, ValueError), match="GINGHAM_CHECK=twice"):
            step(first)
        return
    engine.dispatcher._twins.forget()
    with assert_no_alarm(engine):
        for _ in range(20):
            engine.dispatcher._twins.countdown = 0
            step(first).block_until_ready()
    assert (np.asarray(step(first)) == 1).all()


def test_a_twin_that_breaks_costs_one_notice(start, monkeypatch, capsys):
    engine, step = start(), jax.jit(mix)
    monkeypatch.setattr(Scan, "queue", None)
    assert np.array_equal(train(step, 1000), train(mix, 1000)) and not repairs_of(engine)
    assert capsys.readouterr().err.count("a check could not be made") == 1


def test_a_comparison_that_is_blind_verifies_nothing(start, capsys):
    engine = start(
        editing_source(lambda text: text.replace("atomic_max", "atomic_min")), check="twice"
    )
    assert np.array_equal(train(jax.jit(mix), 40), train(mix, 40)) and not repairs_of(engine)
    assert engine.report.verified < 0.2 and "not vouched for" in capsys.readouterr().err


def test_the_doctor_finds_a_stuck_bit_and_errors_under_load(start, monkeypatch):
    monkeypatch.setattr(stress, "BLOCK", 1 << 20)
    monkeypatch.setattr(stress, "LOAD_SIZES", (32,))
    launches = iter(range(sys.maxsize))
    engine = start(stuck := StuckBit(), flipping(lambda: next(launches) == 99))
    assert stress.MemoryTest(engine).run(0, print) == 1 << 20 and not repairs_of(engine)
    stuck.buffer = next_buffer(engine, 99)
    stress.MemoryTest(engine).run(0, print)
    assert repairs_of(engine) == {OTHER_MEMORY}
    stress.run_under_load(engine, 60, lambda _: None)
    assert repairs_of(engine) == {OTHER_MEMORY, RUN_TWICE}


# Trouble that passes


@pytest.mark.parametrize("failures", [1, 2, 3, 1000])
def test_builds_that_fail_for_a_while_leave_no_mark(start, monkeypatch, failures):
    def build_once(self, *work):
        if next(builds) < failures:
            raise BuildError("No space left on device")
        return healthy(self, *work)

    healthy, builds = WorkerPool._call_once, iter(range(sys.maxsize))
    monkeypatch.setattr(WorkerPool, "_call_once", build_once)
    engine = start(host="allow")
    assert np.array_equal(jax.jit(jnp.transpose)(START), START.T)
    assert ["disk is full" in x.message for x in engine.report.findings] == [True] * (failures > 2)


def test_a_launch_refused_in_an_audit_is_a_shortage(start):
    def launch(_, start, __):
        if is_full:
            raise DeviceFullError
        start()

    is_full, engine, step = True, start(around_launches(launch)), jax.jit(mix)
    with pytest.raises(jax.errors.JaxRuntimeError, match="Out of device memory"):
        step(START)
    is_full = False
    with assert_no_alarm(engine):
        assert np.array_equal(step(START), mix(START))
    assert not program_of(engine).unaudited and engine.report.counts["kernels audited"] > 1


@pytest.mark.parametrize(
    ("trouble", "check", "moments"),
    [
        ("refusal", "on", (21, 70, 210)),
        ("shortage", "on", (28, 637)),
        ("flip", "twice", (115, 180)),
        *(slow(x, "twice", range(3, 1200, 97)) for x in TROUBLES if x != "loss"),
        slow("loss", "on", range(3, 250, 23)),
    ],
)
def test_trouble_at_any_moment_harms_no_result(tmp_path, trouble, check, moments):
    for moment in moments:
        live_through(met := TROUBLES[trouble](moment), check, tmp_path)
        assert met.has_begun or moment > 1000


def test_slow_repairs_lapse_but_for_those_against_a_crash(tmp_path, monkeypatch):
    with using_engine("cpu", cache_dir=tmp_path) as engine:
        known = engine.device.repairs
        known.kernels |= {x: {Workaround.HOST} for x in ("wrong", "fatal")}
        known.everywhere |= {Workaround.OWN_SQRT, Workaround.NO_BARRIERS}
        known.sync, known.crashed = repairs.SyncMode.SERIAL, {"fatal"}
        known.save()
    for check, wait in (("on", 1000), ("off", 0), ("on", 0)):
        assert repairs.Repairs(tmp_path, known.info).summary() == known.summary()
        monkeypatch.setattr(repairs, "RETRY_AFTER", wait)
        with using_engine("cpu", cache_dir=tmp_path, check=check):
            pass
    left = repairs.Repairs(tmp_path, known.info)
    assert left.summary() == ["own sqrt", "the host for some kernels"]
    assert list(left.kernels) == ["fatal"]


# Hangs and resets


@contextlib.contextmanager
def hanging_after(engine, launches):
    """The queue then waits for an event that only this sets."""
    driver, real = engine.device.driver, lib.cl.clEnqueueNDRangeKernel
    event, count = cl.UserEvent(driver.context), iter(range(sys.maxsize))

    @ffi.callback(ffi.typeof(real))
    def enqueue(*arguments):
        if next(count) == launches:
            cl.enqueue_barrier(driver.queue, [event])
        return real(*arguments)

    lib.cl.clEnqueueNDRangeKernel = enqueue
    try:
        yield
    finally:
        lib.cl.clEnqueueNDRangeKernel = real
        event.set_status(cl.command_execution_status.COMPLETE)


@pytest.mark.parametrize("check", ["on", "off"])
def test_a_hang_is_named_and_yields_to_ctrl_c(start, monkeypatch, check):
    def layers(x):
        for name in ("first", "second", "third"):
            with jax.named_scope(name):
                x = x @ x
        return x

    def say(text):
        said.append(text)
        signal.pthread_kill(threading.main_thread().ident, signal.SIGINT)

    monkeypatch.setattr(waiting, "GRACE", 0.1)
    engine, said, x = start(check=check), [], jnp.asarray(np.eye(8, dtype="f4"))
    train(step := jax.jit(layers), PAST_EARLY_CHECKS, x).block_until_ready()
    monkeypatch.setattr(hangs, "PATIENCE", 0.05)
    monkeypatch.setattr(hangs, "say", say)
    before = signal.signal(signal.SIGINT, signal.default_int_handler)
    with hanging_after(engine, 1):
        with pytest.raises(KeyboardInterrupt):
            (y := step(x)).block_until_ready()
        assert engine.device.driver.waiter.is_stuck()
    signal.signal(signal.SIGINT, before)
    assert "kernel" in said[0] and "jit_layers" in said[0] and 'in layer "' in said[0]
    assert np.array_equal(y, x) and not engine.device.driver.waiter.is_stuck()


@pytest.mark.parametrize("overlaps", [False, True])
def test_any_launch_of_a_wave_may_be_the_one_that_hangs(start, monkeypatch, overlaps):
    def layers(x):
        return [jax.named_call(jnp.matmul, name=n)(x, y) for n, y in (("one", x), ("two", x.T))]

    monkeypatch.setattr("gingham.passes.packing.FEW_KERNELS", 0)
    device, step = start().device, jax.jit(layers)
    monkeypatch.setattr(device.driver, "overlaps", overlaps)
    jax.block_until_ready([step(jnp.asarray(np.eye(8, dtype="f4"))) for _ in range(6)])
    text, _ = device.driver.waiter.on_delay._next_launch(device.status.expected - 1)
    assert ('"one"' in text, '"two"' in text) == (overlaps, True)


@pytest.mark.parametrize("calls_before", [0, PAST_EARLY_CHECKS])
def test_a_reset_is_an_error_of_the_device_and_no_shortage(start, monkeypatch, calls_before):
    engine, step, x = start(), jax.jit(mix), jnp.asarray(START)
    step.lower(x).compile(), train(step, calls_before, x), engine.settle()
    with monkeypatch.context() as patch:
        for name in ("clEnqueueNDRangeKernel", "clWaitForEvents"):
            kind = ffi.typeof(getattr(lib.cl, name))
            patch.setattr(lib.cl, name, kept := ffi.callback(kind, lambda *_: -5))
            patch.setattr(engine, name, kept, raising=False)
        with pytest.raises((jax.errors.JaxRuntimeError, ValueError), match="was lost"):
            step(x).block_until_ready()
        with pytest.raises(DeviceLostError):
            engine.device.driver.finish()
    assert not engine.report.findings
