"""WebGPU: what WGSL lacks, its limits, its faults, and the choice among APIs."""

import dataclasses
import gc
import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from gingham.base.errors import SettingError
from gingham.base.settings import Settings
from gingham.base.target import Target
from gingham.devices import discovery, wgsl
from gingham.devices.driver import DeviceInfo, Kind
from gingham.devices.webgpu.adapters import lib
from tests.campaigns.random_graphs import several
from tests.helpers.cases import CASES
from tests.helpers.harness import (
    TARGETS,
    assert_agrees,
    normal,
    on,
    slow,
    using_engine,
    whole,
)
from tests.programs import train

PLAIN = TARGETS["plain webgpu"]


@pytest.fixture(scope="module", params=["webgpu", "plain webgpu"])
def engine(request):
    with using_engine(request.param) as engine:
        yield engine


@pytest.mark.parametrize("half", [slow(0), 1])
def test_agrees_with_the_cpu(half):
    """Every case on one of the two, and those that need 64-bit integers on both."""
    with using_engine(["webgpu", "plain webgpu"][half]) as engine:
        for name in {*list(CASES)[half::2], "Philox", "Threefry"}:
            print(name)
            assert_agrees(engine, *CASES[name])


def test_random_programs(engine):
    assert_agrees(engine, *several(range(3000, 3005)), tolerance=0)


def test_training(engine):
    with jax.default_device(jax.devices("gingham")[0]):
        losses = train.losses(10)
    np.testing.assert_allclose(losses, train.losses(10), rtol=2e-5)
    assert engine.report.findings == []


def test_more_operands_than_bindings(engine):
    operands = [normal(5, seed=n) for n in range(40)]
    assert_agrees(engine, lambda *xs: (sum(xs), jnp.concatenate(xs)), *operands)


def test_arrays_larger_than_a_binding():
    def function(x, bytes_, rows):
        return x.T + 1, x.sum(0), x[rows], bytes_[::-1], x.at[rows].add(1.0)

    with using_engine(PLAIN | {"dialect": {"int64": False, "binding_bytes": 1 << 14}}) as engine:
        rows = np.array([0, 69, 33, 69])
        assert_agrees(engine, function, whole(70, 99), whole(20_001, dtype=np.int8), rows)


def test_more_groups_than_a_dispatch_takes():
    with using_engine(PLAIN | {"group_size": 4}) as engine:
        assert_agrees(engine, lambda x: x[::-1] + 1, whole((1 << 21) + 1))
        assert max(x.groups for x in engine.device.kernel_cache._kernels.values()) > 65_535


def test_a_fault_in_wgsl_is_repaired(monkeypatch, tmp_path):
    healthy = wgsl.render

    def faulty(*arguments, **options):
        return re.sub(r"= (sqrt\(.*\));", r"= \1 * 1.004;", healthy(*arguments, **options))

    monkeypatch.setattr(wgsl, "render", faulty)
    with (
        using_engine("webgpu", cache_dir=tmp_path) as engine,
        jax.default_device(jax.devices("gingham")[0]),
    ):
        losses = train.losses(10)
    np.testing.assert_allclose(losses, train.losses(10), rtol=2e-5)
    assert [(x.kind, x.repair) for x in engine.report.findings] == [("wrong-result", "own sqrt")]


def test_a_lost_device_is_a_clear_error():
    with using_engine("webgpu") as engine:
        on("gingham", jnp.negative, normal(5))
        session = engine.device.driver.session
        lib.wgpuDeviceDestroy(session.device)
        with pytest.raises(jax.errors.JaxRuntimeError, match=r"was lost.*checkpoint"):
            on("gingham", jnp.negative, normal(5))


def test_a_buffer_outlives_the_cycle_that_held_it(engine):
    cycle = [engine.upload(normal(77))]
    cycle.append(cycle)
    del cycle
    gc.collect()
    assert_agrees(engine, jnp.negative, normal(77))


def test_kernels_can_be_timed_and_tuned(tmp_path):
    with using_engine("webgpu", cache_dir=tmp_path, tune=60.0) as engine:
        assert_agrees(engine, jnp.matmul, normal(70, 40), normal(40, 50))
        assert len(engine.loader.tiles) == 1


def card(api, number, name, route, kind=Kind.DISCRETE, vendor=0x1002):
    return DeviceInfo(api, number, name, "1", Target(), 0, kind, vendor, route)


POCL = card("opencl", 0, "Some CPU", "PoCL", Kind.CPU, 1)
OPENCL = card("opencl", 1, "gfx803", "AMD")
VULKAN = card("webgpu", 0, "Radeon RX 580", "Vulkan")


def test_any_gpu_beats_a_cpu_and_metal_beats_opencl():
    built_in = card("webgpu", 1, "Iris", "Vulkan", Kind.INTEGRATED, 0x8086)
    metal = dataclasses.replace(VULKAN, route="Metal")
    assert discovery.choose([POCL, built_in], "") == built_in
    assert discovery.choose([POCL, built_in, VULKAN, OPENCL], "") == OPENCL
    assert discovery.choose([OPENCL, metal], "") == metal


@pytest.mark.parametrize(
    ("settings", "expected"),
    [
        ({}, "vulkan:1"),
        ({"device": "rx 580"}, "vulkan:1"),
        ({"device": "cpu"}, "opencl:0"),
        ({"dump": "kernels"}, "opencl:1"),
        ({"load": "kernels", "device": "rx 580"}, "webgpu:0"),
        ({"dump": "kernels", "device": "vulkan"}, "vulkan:1"),
    ],
)
def test_vulkan_is_the_default_for_a_gpu_unless_kernels_are_to_be_edited(
    monkeypatch, settings, expected
):
    lavapipe = card("vulkan", 0, "Some CPU", "llvmpipe", Kind.CPU, 1)
    devices = [POCL, OPENCL, VULKAN, lavapipe, card("vulkan", 1, "Radeon RX 580", "radv")]
    monkeypatch.setattr(
        discovery, "list_devices", lambda apis: [x for x in devices if x.api in apis]
    )
    assert [x.label for x in discovery.chosen(Settings(**settings))] == [expected]


def test_one_card_is_not_counted_twice():
    direct3d = card("webgpu", 1, "Radeon RX 580", "Direct3D 12")
    second = card("webgpu", 2, "Radeon RX 580", "Vulkan")
    assert discovery.distinct_cards([OPENCL, VULKAN, direct3d]) == [OPENCL]
    assert discovery.distinct_cards([OPENCL, VULKAN, second]) == [OPENCL, second]
    with pytest.raises(SettingError, match="more cards than there are"):
        discovery.choose_all([OPENCL, VULKAN], "opencl, webgpu")
