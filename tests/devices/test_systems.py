"""What Windows, macOS and other makers' cards do, as far as it can be brought about without them."""

import dataclasses
import re
import sys
import threading
from types import SimpleNamespace

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from gingham.base.dtypes import F32
from gingham.base.errors import DeviceFullError, DeviceLostError
from gingham.base.target import Target
from gingham.devices import discovery, families, watchdog
from gingham.devices.driver import DeviceInfo, Kind
from gingham.devices.families import AMD, APPLE, INTEL, NVIDIA, with_family
from gingham.devices.opencl_errors import cl, failed
from gingham.devices.opencl_launcher import ffi, lib
from gingham.devices.webgpu import session
from gingham.devices.webgpu.adapters import driver_version
from gingham.graph.nodes import Contract
from gingham.passes.tiles import ranked_tiles
from gingham.runtime.worker_pool import affordable_workers
from tests.helpers.harness import (
    assert_agrees,
    normal,
    noting,
    require,
    run_python,
    using_engine,
    whole,
)

GIB = 1 << 30


def card(vendor, name="", api="vulkan", route="", width=0, **limits):
    return DeviceInfo(api, 0, name, "1", Target(**limits), 0, Kind.DISCRETE, vendor, route, width)


def test_conditions_are_joined_as_direct3d_needs_and_quotients_are_exact():
    def function(a, b):
        return (a >= 0) & (-b >= 0) | (a == 7), jnp.pad(a, 1), a / b

    a, b = np.float32([1169, -3, 7, 0, 21] * 4), np.float32([167, -3, 7, -1, -7] * 4)
    with using_engine("webgpu", noting(sources := [])) as engine:
        assert_agrees(engine, function, a, b, tolerance=0)
    conditions = re.findall(r": (?:bool|vec\d<bool>) = (.*);", "".join(sources))
    assert any("&&" in x for x in conditions)
    assert not any(re.search(r" [&|] ", x) for x in conditions)


def test_direct3d_gets_short_kernels(tmp_path):
    def energy(x, kernel):
        layout = "NHWC", "HWIO", "NHWC"
        y = jax.lax.conv_general_dilated(x, kernel, (1, 1), "SAME", dimension_numbers=layout)
        return jnp.square(y).sum()

    def lines(route):
        unit = with_family(card(NVIDIA, route=route)).target.unit
        limits, sources = {"device": "webgpu", "emulated_barriers": False, "unit": unit}, []
        with using_engine(limits, noting(sources), cache_dir=tmp_path / route) as engine:
            assert_agrees(engine, jax.grad(energy, (0, 1)), whole(33, 9, 9, 5), whole(3, 3, 5, 7))
        return max(x.count("\n") for x in sources)

    assert lines("Direct3D 12") < 1500 < lines("Vulkan")  # FXC takes some 5 s for so many.


def test_a_path_outside_the_code_page_is_shown_with_escapes(tmp_path):
    settings = {"PYTHONIOENCODING": "cp1252", "GINGHAM_CACHE_DIR": str(tmp_path / "模型")}
    outcome = run_python(tmp_path, "-m", "gingham", "cache", **settings)
    assert outcome.status == 0 and r"\u6a21\u578b" in outcome.stdout


def test_a_new_direct3d_driver_is_another_driver():
    assert driver_version("Direct3D 12", "31.0.21921.1000", "") == "Direct3D 12 31.0.21921.1000"
    assert driver_version("Vulkan", "radv", "Mesa 25.0") == "Vulkan Mesa 25.0"


ABORTING = """
import ctypes, os, sys
from gingham.devices.webgpu import aborts
aborts.call_witness("The card")
with aborts.explaining_aborts("The card"):
    if sys.argv[1] == "inside":
        end()
end()
"""
FAIL_FAST = "ctypes.windll.kernel32.TerminateProcess(ctypes.c_void_p(-1), aborts.FAIL_FAST)"


@pytest.mark.parametrize("place", ["inside", "outside"])
def test_only_an_abort_within_wgpu_is_put_down_to_a_lost_device(tmp_path, place):
    script = ABORTING.replace("end()", FAIL_FAST if sys.platform == "win32" else "os.abort()")
    outcome = run_python(tmp_path, "-c", script, place)
    assert outcome.status and ("The card was lost" in outcome.stderr) == (place == "inside")


def test_a_wait_on_metal_has_a_deadline(monkeypatch):
    require("webgpu")
    monkeypatch.setattr(session, "DEADLINE", 0.1)
    metal = dataclasses.replace(discovery.list_devices(["webgpu"])[0], route="Metal")
    driver, ended = discovery.open_driver(metal), threading.Event()
    for _ in range(3 * session.STRIDE):
        driver.fence()
    driver.finish()
    driver.session.poll = lambda submission=None: submission is not None and ended.wait()
    with pytest.raises(DeviceLostError, match="checkpoint"):
        driver.finish()
    ended.set()
    elsewhere = dataclasses.replace(metal, route="Vulkan")
    assert watchdog.most_work(metal, False) <= watchdog.most_work(elsewhere, False) / 4


@pytest.mark.parametrize("is_old", [False, True])
def test_opencl_gives_a_gpu_long_launches_in_parts(monkeypatch, tmp_path, is_old):
    """Unless a kernel was dumped, and edited, before kernels could be launched so."""
    require("opencl")
    monkeypatch.setattr(watchdog, "most_work", lambda *_, **__: 1e6)
    offsets, real = [], lib.cl.clEnqueueNDRangeKernel

    @ffi.callback(ffi.typeof(real))
    def enqueue(*arguments):
        offsets.append(arguments[3][0])
        return real(*arguments)

    def as_a_gpu(driver):
        driver.info, render = dataclasses.replace(driver.info, kind=Kind.DISCRETE), driver.render
        if is_old:
            driver.render = lambda *x: re.sub(r" \+ get_global_offset\(0\) / \d+", "", render(*x))

    monkeypatch.setattr(lib.cl, "clEnqueueNDRangeKernel", enqueue)
    limits = {"device": "opencl", "gpu": True, "units": 36, "group_size": 256}
    with using_engine(limits, as_a_gpu, cache_dir=tmp_path) as engine:
        assert_agrees(engine, lambda a, b: (a @ b)[::-1], whole(200, 90), whole(90, 130))
    assert any(offsets) != is_old


@pytest.mark.parametrize("action", ["clEnqueueNDRangeKernel", "clWaitForEvents"])
def test_intels_word_for_a_full_device_is_understood(action):
    assert isinstance(failed(action, cl.status_code.OUT_OF_HOST_MEMORY), DeviceFullError)


def test_a_reset_that_shows_in_a_copys_event_is_a_lost_device(monkeypatch):
    def wait():
        raise cl.RuntimeError(cl._cl._ErrorRecord("clWaitForEvents", -14, ""))

    with using_engine({"device": "opencl"}), monkeypatch.context() as patch:
        patch.setattr(cl, "enqueue_copy", lambda *_, **__: SimpleNamespace(wait=wait))
        with pytest.raises(jax.errors.JaxRuntimeError, match="was lost"):
            jax.device_put(normal(5), jax.devices("gingham")[0])


@pytest.mark.parametrize(
    ("on_card", "free", "workers"), [(4, 14, 4), (5, 3, 3), (80, 99, 16), (8, 0, 1)]
)
def test_build_processes_are_as_many_as_the_card_and_the_host_hold(
    monkeypatch, on_card, free, workers
):
    monkeypatch.setattr("os.cpu_count", lambda: 16)
    monkeypatch.setattr("psutil.virtual_memory", lambda: SimpleNamespace(available=free * GIB))
    assert affordable_workers(card(AMD, memory_bytes=on_card * GIB)) == workers


@pytest.mark.parametrize(
    ("info", "unit", "units"),
    [
        (card(AMD, "Ellesmere", "opencl", units=36), families.GCN, 36),
        (card(AMD, "gfx1030", "opencl", units=60), families.RDNA, 60),
        (card(AMD, "Radeon RX 6800", width=32, units=60), families.RDNA, 60),
        (card(INTEL, "Iris Xe", "opencl", units=96), families.SUBSLICE, 12),
        (card(APPLE, "Apple M2 Max", "webgpu", units=16), families.APPLE_CORE, 32),
        (card(NVIDIA, "NVIDIA RTX A1000", units=18), Target().unit, 18),
        (card(NVIDIA, "NVIDIA H200", units=132), Target().unit._replace(splits_float32=True), 132),
    ],
)
def test_a_family_has_its_own_figures_and_keeps_its_tunings(info, unit, units):
    refined = with_family(info)
    assert (refined.target.unit, refined.target.units) == (unit, units)
    assert refined.identity == info.identity
    tile = ranked_tiles(Contract(2048, 1, 2048, 2048), F32, refined.target)[0]
    assert tile.registers(F32) <= unit.item_registers
    assert tile.most_resident(F32, unit) * tile.group_size >= unit.least_items
