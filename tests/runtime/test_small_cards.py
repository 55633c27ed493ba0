"""Gingham keeps within a card's memory by itself, and says what would fit."""

import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from gingham.base.errors import SettingError
from gingham.base.settings import Settings, read_settings
from gingham.base.target import UNKNOWN_MEMORY, Target
from gingham.devices import capacity
from gingham.devices.driver import DeviceInfo, Kind
from gingham.runtime.worker import NoDeviceError, Worker
from tests.helpers.harness import assert_no_alarm, normal, on, slow, using_engine

MIB = 1 << 20


def card(api, memory, kind=Kind.DISCRETE, **more):
    return DeviceInfo(api, 0, "RX 560", "1", Target(memory_bytes=memory), 0, kind, 1, api, **more)


def limit_of(info, **settings):
    limited = capacity.with_limit(info, Settings(**settings))
    assert limited.identity == info.identity
    return limited.target.memory_bytes


def test_every_route_has_a_limit(monkeypatch):
    monkeypatch.setattr(capacity, "list_devices", lambda _: [card("opencl", 2048 * MIB)])
    assert limit_of(card("opencl", 2048 * MIB)) == 1792 * MIB
    assert limit_of(card("webgpu", UNKNOWN_MEMORY)) == 1792 * MIB
    assert limit_of(card("vulkan", 2048 * MIB, has_budget=True)) == 2048 * MIB
    assert limit_of(card("opencl", 2048 * MIB), memory=99 * MIB) == 99 * MIB
    shared = limit_of(card("webgpu", UNKNOWN_MEMORY, Kind.INTEGRATED))
    assert shared < capacity.psutil.virtual_memory().total


def test_a_limit_is_read_as_people_write_it():
    for text in ("1.5GiB", " 1536 mb", "1.5g"):
        assert read_settings({"GINGHAM_MEMORY": text}).memory == 1536 * MIB
    for text in ("2", "-1G", "lots"):
        with pytest.raises(SettingError, match="such as 2GiB"):
            read_settings({"GINGHAM_MEMORY": text})


def predict(weights, x):
    for w in weights:
        x = jnp.tanh(x @ w)
    return x.mean((1, 2))


def step(weights, x):
    gradients = jax.grad(lambda weights: predict(weights, x).sum())(weights)
    return [w - g for w, g in zip(weights, gradients, strict=True)]


@pytest.mark.parametrize(
    ("function", "limits"),
    [
        (step, {"memory_bytes": 12 * MIB}),
        slow(step, {"buffer_bytes": 2 * MIB}),
        slow(predict, {"memory_bytes": 6 * MIB}),
    ],
)
def test_the_batch_that_is_advised_fits_and_thrice_that_does_not(function, limits):
    weights = [normal(4, 64), normal(64, 64), normal(64, 48), normal(48, 10)]

    def attempt(batch):
        return on("gingham", function, weights, normal(batch, 100, 4))

    with using_engine(limits) as engine, assert_no_alarm(engine):
        with pytest.raises(jax.errors.JaxRuntimeError, match="If 250 is your batch size") as caught:
            attempt(250)
        fitting = int(re.search(r"(\d+) should fit", str(caught.value))[1])
        attempt(fitting)
        with pytest.raises(jax.errors.JaxRuntimeError, match="Out of device memory"):
            attempt(3 * fitting)


def test_no_batch_is_advised_when_the_weights_do_not_fit():
    with using_engine({"memory_bytes": 6 * MIB}):
        with pytest.raises(jax.errors.JaxRuntimeError, match="smaller batch will not do"):
            on("gingham", step, [normal(1024, 1024)], normal(8, 1, 1024))


def test_a_build_process_that_finds_no_room_leaves_its_work_to_another(monkeypatch, tmp_path):
    with using_engine("cpu", cache_dir=tmp_path, own_workers=True) as engine:
        on("gingham", jnp.negative, normal(3))
        pool, build = engine.device.kernel_cache.workers, Worker.call
        first, refused = pool._idle.get(), []

        def only_the_first(worker, *arguments):
            if worker is first:
                return build(worker, *arguments)
            refused.append(worker.close()), pool._idle.put(first)
            raise NoDeviceError

        monkeypatch.setattr(Worker, "call", only_the_first)
        assert np.array_equal(on("gingham", jnp.abs, normal(3)), abs(normal(3))) and refused
