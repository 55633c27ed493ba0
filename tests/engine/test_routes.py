"""A route to a card is chosen by trying it."""

import dataclasses
import os
import time

import jax.numpy as jnp
import numpy as np
import pytest

from gingham.base.settings import Settings
from gingham.base.target import Target
from gingham.devices import discovery
from gingham.devices.driver import DeviceInfo, Kind
from gingham.devices.families import AMD, INTEL
from gingham.engine import routes
from gingham.kernels.variant import Workaround
from gingham.runtime.repairs import RETRY_AFTER
from tests.helpers.harness import gingham, normal, on, require, using_engine
from tests.programs import train


def card(api, number, route, name="Radeon RX 580", kind=Kind.DISCRETE, vendor=AMD):
    return DeviceInfo(api, number, name, route, Target(), 0, kind, vendor, route)


RADV, RUSTICL = card("vulkan", 0, "radv"), card("opencl", 1, "rusticl")
CLOVER = card("opencl", 0, "Clover")
IRIS = card("vulkan", 1, "anv", "Iris", Kind.INTEGRATED, INTEL)


@pytest.fixture
def machine(monkeypatch, tmp_path):
    monkeypatch.setattr(discovery.saved_choice, "read", list)
    devices = [CLOVER, RUSTICL, RADV, IRIS]
    monkeypatch.setattr(
        discovery, "list_devices", lambda apis: [x for x in devices if x.api in apis]
    )
    return Settings(cache_dir=tmp_path)


def test_clover_is_the_last_gpu_route():
    assert discovery.choose([CLOVER, RUSTICL], "") == RUSTICL
    assert discovery.choose([CLOVER, IRIS], "") == IRIS
    assert discovery.choose([CLOVER, RUSTICL], "clover") == CLOVER


@pytest.mark.parametrize(
    ("wanted", "broken", "expected"),
    [
        ("", [], RADV),
        ("", [RADV], RUSTICL),
        ("", [RADV, RUSTICL, CLOVER], IRIS),
        ("", [RADV, RUSTICL, CLOVER, IRIS], RADV),
        ("RX 580", [RADV], RUSTICL),
        ("RX 580", [RADV, RUSTICL, CLOVER], RADV),
        ("vulkan", [RADV], RADV),
        ("vulkan:0", [RADV], RADV),
        ("radv", [RADV], RADV),
    ],
)
def test_the_next_route_is_taken_unless_one_was_named(
    machine, monkeypatch, wanted, broken, expected
):
    monkeypatch.setattr(routes, "_fault", lambda info, _: "fails" * (info in broken))
    settings = dataclasses.replace(machine, device=wanted)
    assert routes.working_route(discovery.chosen(settings)[0], settings, 0) == expected
    # If nothing works, the trouble may be a full disk, and leaves no mark.
    assert routes.known_fault(RADV, settings) == (None if expected == RADV else "fails")


def test_a_route_that_left_much_to_the_host_is_avoided_for_a_week(machine, capsys):
    routes._remember(RUSTICL, machine, "")
    routes.note_host_share(RADV, machine, 0, "jit_step")
    assert "much of jit_step to the host" in capsys.readouterr().err
    assert routes.working_route(RADV, machine, 0) == RUSTICL
    assert "(opencl:1) is used instead" in capsys.readouterr().err
    os.utime(routes._record(RADV, machine), (0, time.time() - RETRY_AFTER - 1))
    assert routes.known_fault(RADV, machine) is None


def test_the_loader_tells_of_a_program_that_is_mostly_on_the_host(tmp_path):
    def function(x):
        return jnp.tanh(x @ x) @ x @ x

    with using_engine("cpu", cache_dir=tmp_path, host="allow") as engine:
        engine.loader._on_host = (told := []).append
        on("gingham", function, x := normal(9, 9))
        assert not told
        engine.loader._remembered = lambda _: {Workaround.HOST}
        on("gingham", lambda x: function(x), x)
    assert told == ["jit__lambda"]


def test_a_driver_that_builds_nothing_gives_way(tmp_path, layer):
    require("vulkan")
    broken = {"OPENCL_LAYERS": str(layer), "FAULT_PRELUDE": "#error\n", "GINGHAM_DEVICE": ""}
    if discovery.chosen(Settings())[0].api != "opencl":
        pytest.skip("the fault is put into OpenCL, which is not this machine's first route")
    outcome = gingham(tmp_path, "run", train.__file__, "5", **broken)
    np.testing.assert_allclose(outcome.numbers, train.losses(5), rtol=2e-5)
    assert "cannot build and run a small test program" in outcome.stderr
    assert outcome.report["devices"][0]["api"] != "opencl"
    assert not (outcome.findings or outcome.report["on_host"])
