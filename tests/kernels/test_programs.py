"""Whole programs against JAX's CPU, under each kind of schedule."""

import jax.numpy as jnp
import pytest

from tests.helpers.cases import CASES
from tests.helpers.harness import SMALL_GPU, assert_agrees, normal, slow, using_engine


@pytest.mark.parametrize("name", CASES)
def test_agrees_with_the_cpu(engine, name):
    assert_agrees(engine, *CASES[name])


@pytest.mark.slow
@pytest.mark.parametrize("share", range(4))
def test_the_schedules_for_scarce_registers(share):
    with using_engine("RX 580") as engine:
        for name in list(CASES)[share::4]:
            assert_agrees(engine, *CASES[name])


@pytest.mark.parametrize(
    ("limits", "names"),
    [("webgpu", ["dynamic slices"]), *(slow(x, CASES) for x in ("cpu", "gpu", "vulkan", "webgpu"))],
)
def test_the_64_bit_indices_of_huge_arrays(limits, names, tmp_path, monkeypatch):
    monkeypatch.setattr("gingham.kernels.generate.LARGEST_32_BIT", 0)
    monkeypatch.setattr("gingham.kernels.scans.LARGEST_32_BIT", 0)
    with using_engine(limits, check="twice", cache_dir=tmp_path) as engine:
        for name in names:
            assert_agrees(engine, *CASES[name])


def test_small_limits_are_respected():
    with using_engine(SMALL_GPU) as engine:
        assert_agrees(engine, *CASES["matmul, aligned"])
        assert_agrees(
            engine,
            lambda *xs: (sum(xs), jnp.concatenate(xs)),
            *(normal(5, seed=n) for n in range(70)),
        )
        kernels = list(engine.device.kernel_cache._kernels.values())
        assert kernels
        for entry in (kernel.entry for kernel in kernels):
            assert entry.group_size <= 64 and entry.inputs + entry.outputs + entry.status <= 24


@pytest.mark.slow
def test_the_host_can_run_every_program():
    with using_engine("cpu", device="host", host="allow") as engine:
        for case in CASES.values():
            assert_agrees(engine, *case)
