"""Vulkan: its memory, its recordings, its faults, and its place among the APIs."""

import dataclasses
import gc
import itertools
import random
import re
import subprocess
from pathlib import Path
from types import SimpleNamespace

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

from gingham.base.errors import DeviceFullError
from gingham.devices import discovery, watchdog
from gingham.devices.driver import BuildError, Kind
from gingham.devices.spirv.assembler import assemble
from gingham.devices.vulkan import api, cards, copies
from gingham.devices.vulkan.context import _choose_queues
from gingham.devices.vulkan.memory import Gaps
from tests.campaigns.random_graphs import several
from tests.helpers.cases import CASES
from tests.helpers.faulty_driver import editing_source
from tests.helpers.harness import (
    TARGETS,
    assert_agrees,
    needs,
    normal,
    noting,
    on,
    require,
    run_python,
    slow,
    using_engine,
    validate,
    whole,
)
from tests.programs import train

VALIDATION = Path("/usr/share/vulkan/explicit_layer.d/VkLayer_khronos_validation.json")


@pytest.fixture(scope="module")
def engine():
    with using_engine("vulkan") as engine:
        yield engine


def open_driver(kind=Kind.CPU):
    require("vulkan")
    info = discovery.list_devices(["vulkan"])[0]
    return discovery.open_driver(dataclasses.replace(info, kind=kind))


@needs("spirv-val")
@pytest.mark.parametrize("quarter", [0, *map(slow, (1, 2, 3))])
def test_valid_kernels_agree_with_the_cpu(quarter, tmp_path):
    """Every case on one of the two, and one that needs 64-bit integers on both."""
    limits, sources = ["vulkan", "plain vulkan"][quarter % 2], []
    with using_engine(limits, noting(sources), cache_dir=tmp_path) as engine:
        for name in {*list(CASES)[quarter::4], "Philox"}:
            print(name)
            assert_agrees(engine, *CASES[name])
    assert len(sources) > 20
    for source in sources:
        validate(source)


@needs("spirv-as")
def test_the_assembler_agrees_with_that_of_khronos(tmp_path):
    def disassembled(code):
        """It numbers the ids anew, in the order in which they come."""
        text = subprocess.check_output(["spirv-dis", "--no-header", "--raw-id", "-"], input=code)
        return subprocess.check_output(khronos, input=text)

    khronos, sources = ["spirv-as", "--target-env", "spv1.5", "-o", "-", "-"], []
    with using_engine("vulkan", noting(sources), cache_dir=tmp_path) as engine:
        assert_agrees(engine, lambda x: (jnp.tanh(x @ x.T * -1e-3), x.argmax()), normal(40, 30))
    for source in sources:
        assert disassembled(assemble(source).code) == subprocess.check_output(
            khronos, input=source.encode()
        )


@pytest.mark.parametrize(
    ("text", "problem"),
    [
        ("OpCapability Shader\r\n%a = OpTypo", "line 2.*'Typo' is not known"),
        ("%f = OpTypeFloat 32 ; why\n%one = OpConstant %f one", "line 2.*float"),
        ("OpBranch %nowhere", "%nowhere is used, and never defined"),
    ],
)
def test_the_assembler_says_what_is_wrong(text, problem):
    with pytest.raises(BuildError, match=problem):
        assemble(text)


def test_random_programs(engine):
    assert_agrees(engine, *several(range(3100, 3105)), tolerance=0)


@pytest.mark.parametrize("trips", [1, 8, 9])
def test_a_recorded_loop_serves_other_buffers(engine, trips):
    def function(x, w):
        return lax.fori_loop(0, trips, lambda n, s: (s[1] @ w % 7, s[0].T + n), (x, -x))

    jitted, w = jax.jit(function), whole(6, 6)
    with jax.default_device(jax.devices("gingham")[0]):
        results = [jitted(whole(6, 6) + n, w) for n in range(25)]
    for n, result in enumerate(results):
        np.testing.assert_array_equal(result, on("cpu", function, whole(6, 6) + n, w))
    assert engine.report.findings == []


def test_long_work_is_cut_into_submissions(monkeypatch):
    monkeypatch.setitem(watchdog.MOST_WORK, Kind.CPU, 1e5)
    with using_engine("vulkan") as engine:
        step = jax.jit(lambda x: lax.fori_loop(0, 9, lambda _, x: x @ x % 5, x))
        timeline = engine.device.driver._stream.timeline
        assert_agrees(engine, step, x := whole(128, 128))
        before = timeline.submitted
        assert_agrees(engine, step, x)
        assert timeline.submitted - before >= 9 * 4


def test_more_groups_than_a_dispatch_takes():
    with using_engine(TARGETS["vulkan"] | {"group_size": 4}) as engine:
        assert_agrees(engine, lambda x: x[::-1] + 1, whole((1 << 21) + 1))
        assert max(x.groups for x in engine.device.kernel_cache._kernels.values()) > 65_535


@pytest.mark.parametrize(
    ("families", "places"),
    [
        ([(15, 16), (12, 2), (14, 8)], ((2, 0), (1, 0))),
        ([(15, 1), (14, 4)], ((1, 0), (0, 0))),
        ([(15, 2)], ((0, 0), (0, 1))),
    ],
)
def test_kernels_keep_off_a_queue_that_draws(families, places):
    families = [SimpleNamespace(queueFlags=flags, queueCount=count) for flags, count in families]
    assert _choose_queues(SimpleNamespace(families=families)) == places


def test_gaps_never_overlap_and_join_again():
    generator, gaps, taken = random.Random(0), Gaps(1000), []
    for _ in range(2000):
        if taken and generator.random() < 0.45:
            gaps.give(*taken.pop(generator.randrange(len(taken))))
        elif (start := gaps.take(size := generator.randint(1, 90))) is not None:
            assert start + size <= 1000 and all(start >= b or start + size <= a for a, b in taken)
            taken.append((start, start + size))
    for piece in taken:
        gaps.give(*piece)
    assert gaps.take(1000) == 0


@pytest.mark.parametrize(
    ("types", "expected"),
    [
        ([(0, 1), (1, 0), (7, 0)], True),
        ([(1, 0), (6, 1), (7, 2)], False),
        ([(1, 0), (6, 1)], False),
    ],
)
def test_only_a_resizable_bar_takes_arrays(types, expected):
    memory = api.new(
        "PhysicalDeviceMemoryProperties2",
        memoryTypeCount=len(types),
        memoryTypes=types,
        memoryHeaps=[(8 << 30, 1), (32 << 30, 0), (256 << 20, 1)],
    )
    assert cards.Card.maps_all_memory.fget(SimpleNamespace(memory=lambda: memory)) == expected


@pytest.mark.parametrize("memory", ["unified", "mapped", "hidden"])
def test_copies_and_fills_at_any_offset(memory, monkeypatch):
    monkeypatch.setattr(copies, "PIECE", 100)
    monkeypatch.setattr(copies, "MOST_BYTES_READ", 4)
    driver = open_driver(Kind.CPU if memory == "unified" else Kind.DISCRETE)
    generator, driver._largest_near = np.random.default_rng(0), 512 * (memory == "mapped")
    (buffer, other), expected = (driver.allocate(512) for _ in "ab"), np.zeros(512, np.uint8)
    buffer.block.is_cached &= memory == "unified"
    driver.fill(buffer, 0, 0, 512)
    for turn in range(60):
        start = int(generator.integers(512))
        size = int(generator.integers(1, min(513 - start, [6, 400][turn % 2])))
        data = [np.empty(size, np.uint8), driver.host_memory(size)][turn // 2 % 2]
        driver.finish()
        if turn % 3:
            expected[start : start + size] = turn
            driver.fill(buffer, turn, start, size)
        else:
            expected[start : start + size] = data[:] = generator.integers(256, size=size)
            driver.write(buffer, data, start)
        driver.copy(buffer, other, 512)
        driver.read_later(other, landing := driver.host_memory(512)).wait()
        driver.read(other, data, start)
        assert np.array_equal(landing, expected) and np.array_equal(data, expected[start:][:size])


def test_what_follows_an_upload_waits_for_it(monkeypatch):
    """The device is made to put each upload off until someone waits for it."""
    driver, waiting = open_driver(Kind.DISCRETE), []
    timeline = driver._uploads._timeline
    submit, wait = timeline.submit, timeline.wait

    def catch_up(number):
        while waiting:
            submit(*waiting.pop(0))
        wait(number)

    monkeypatch.setattr(timeline, "submit", lambda *submission: waiting.append(submission))
    monkeypatch.setattr(timeline, "wait", catch_up)
    buffer, other, found = driver.allocate(64), driver.allocate(64), np.empty(64, np.uint8)
    for turn, (*ways, copied) in enumerate(itertools.product([False, True], repeat=4)):
        for number, mapped in enumerate(ways[:2]):
            driver.write(buffer, given := np.full(64, 2 * turn + number, np.uint8), mapped=mapped)
            given[:] = 255
        if copied:
            driver.copy(buffer, other, 64)
            driver.finish()
        driver.read(other if copied else buffer, found, mapped=ways[2])
        assert (found == 2 * turn + 1).all()


def test_memory_goes_back_once_the_device_is_done_with_it():
    driver = open_driver()
    driver.fence()
    held = len(driver.context.remains.releases)
    driver.fill(driver.allocate(64 << 20), 1, 0, 64 << 20)
    driver.allocate(8)
    gc.collect()
    assert len(driver.context.remains.dropped) >= 3
    driver.finish()
    driver.finish()
    assert not driver.context.remains.dropped and not driver._heap._living()
    assert len(driver.context.remains.releases) < held + 8


def test_the_budget_is_kept(monkeypatch):
    driver = open_driver()
    monkeypatch.setattr(cards.Card, "room_in", lambda *_: 50 << 20)
    assert driver.allocate(40 << 20)
    with pytest.raises(DeviceFullError):
        driver.allocate(60 << 20)


class Failing:
    """The loader, with a function that gives these results before it works again."""

    def __init__(self, function, results):
        self.function, self.results = function, results

    def __getattr__(self, name):
        if name == self.function and self.results:
            return lambda *_: self.results.pop()
        return getattr(api.loader(), name)


def test_a_lost_device_is_a_clear_error():
    with using_engine("vulkan") as engine:
        on("gingham", jnp.negative, normal(5))
        engine.device.driver.context.vk = Failing("vkQueueSubmit", [api.DEVICE_LOST] * 99)
        with pytest.raises((jax.errors.JaxRuntimeError, ValueError), match=r"was lost.*checkpoint"):
            on("gingham", jnp.negative, normal(5))


@pytest.mark.parametrize("check", ["on", "off"])
def test_a_refused_submission_loses_nothing(check):
    with using_engine("vulkan", check=check) as engine:
        step, x = jax.jit(lambda x: x + 1), jax.device_put(np.zeros(3), jax.devices("gingham")[0])
        for number in range(30):
            x = step(x)
            if number == 25:
                engine.device.driver.context.vk = Failing("vkQueueSubmit", refusals := [-2])
        assert x.tolist() == [30] * 3 and not refusals and engine.report.findings == []


def test_a_fault_in_spirv_is_repaired(tmp_path):
    faulty = editing_source(lambda source: source.replace("%glsl Sqrt", "%glsl Floor"))
    with (
        using_engine("vulkan", faulty, cache_dir=tmp_path) as engine,
        jax.default_device(jax.devices("gingham")[0]),
    ):
        losses = train.losses(10)
    np.testing.assert_allclose(losses, train.losses(10), rtol=2e-5)
    assert [(x.kind, x.repair) for x in engine.report.findings] == [("wrong-result", "own sqrt")]


def test_kernels_can_be_timed_and_tuned(tmp_path):
    with using_engine("vulkan", cache_dir=tmp_path, tune=60.0) as engine:
        assert_agrees(engine, jnp.matmul, normal(70, 40), normal(40, 50))
        assert len(engine.loader.tiles) == 1


def test_a_dumped_kernel_can_be_edited(tmp_path):
    def function(x):
        return x * 3

    with using_engine("vulkan", dump=tmp_path, check="off"):
        on("gingham", function, whole(5))
    (path,) = tmp_path.glob("*.spvasm")
    edited = re.sub(r"(OpConstant %float32) 3.0", r"\1 4.0", path.read_text())
    path.write_bytes(edited.replace("\n", "\r\n").encode("utf-8-sig"))
    with using_engine("vulkan", load=tmp_path, check="off"):
        assert np.array_equal(on("gingham", function, whole(5)), whole(5) * 4)


@pytest.mark.skipif(not VALIDATION.exists(), reason="the validation layer is not installed")
def test_the_validation_layer_finds_nothing_in_training(tmp_path):
    require("vulkan")
    outcome = run_python(
        tmp_path,
        train.__file__,
        10,
        GINGHAM_DEVICE="vulkan",
        VK_INSTANCE_LAYERS="VK_LAYER_KHRONOS_validation",
        VK_LOADER_DEBUG="layer",
    )
    assert "Insert instance layer" in outcome.stderr and "Validation" not in outcome.stdout
    np.testing.assert_allclose(outcome.numbers, train.losses(10), rtol=2e-5)
    assert outcome.findings == []
