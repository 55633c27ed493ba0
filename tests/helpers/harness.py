"""Runs a function on gingham and on JAX's CPU. Every graph is verified before and after each pass."""

import collections
import contextlib
import dataclasses
import json
import os
import shutil
import subprocess
import sys
from pathlib import Path

import jax
import numpy as np
import pytest

from gingham.base.settings import read_settings
from gingham.base.target import MatrixUnit
from gingham.devices import discovery
from gingham.devices.families import GCN
from gingham.devices.spirv.assembler import assemble
from gingham.engine import local
from gingham.engine.engine import Engine
from gingham.frontends.stablehlo.importer import import_module
from gingham.kernels import generate
from gingham.passes.pipeline import PASSES
from gingham.runtime.report import FAILED_CHECKS, Report
from tests.helpers.emulated_units import legalise_with_units
from tests.helpers.faulty_driver import editing_source
from tests.helpers.verifier import verify

PROJECT = Path(__file__).parents[2]
PROGRAMS = PROJECT / "tests/programs"
OPTIMISED = {"POCL_EXTRA_BUILD_FLAGS": ""}
"""`make test` turns PoCL's optimiser off, which is slower for a test that really trains."""
PAST_EARLY_CHECKS = 19
TARGETS = {
    "cpu": {},
    "gpu": {
        "gpu": True,
        "units": 36,
        "group_size": 256,
        "local_bytes": 32 << 10,
        "vector_lanes": 4,
    },
    "webgpu": {"device": "webgpu"},
    # WebGPU's default limits, and none of its optional features.
    "plain webgpu": {
        "device": "webgpu",
        "group_size": 256,
        "local_bytes": 16 << 10,
        "arguments": 8,
        "float64": False,
        "buffer_bytes": 256 << 20,
        "dialect": {"int64": False, "binding_bytes": 128 << 20},
    },
    "vulkan": {"device": "vulkan"},
    # The least that Vulkan 1.2 promises.
    "plain vulkan": {
        "device": "vulkan",
        "group_size": 128,
        "local_bytes": 16 << 10,
        "float64": False,
        "dialect": {"int64": False, "narrow_storage": False},
    },
}
# The shapes of NVIDIA's and AMD's matrix units, on a driver that has none.
TARGETS["emulated units"] = {
    **TARGETS["gpu"],
    "units": 2,
    "local_bytes": 48 << 10,
    "dialect": {
        "matrix_units": (
            MatrixUnit("float16", 16, 16, 16, 32),
            MatrixUnit("bfloat16", 16, 16, 16, 32),
            MatrixUnit("int8", 16, 16, 32, 32),
        )
    },
}
TARGETS["RX 580"] = {**TARGETS["gpu"], "unit": GCN}
SMALL_GPU = {
    **TARGETS["gpu"],
    "units": 4,
    "group_size": 64,
    "local_bytes": 16 << 10,
    "arguments": 24,
}


def verified(rewrite):
    def run(graph, target):
        verify(graph)
        verify(graph := rewrite(graph, target))
        return graph

    return run


PASSES.update({name: verified(rewrite) for name, rewrite in PASSES.items()})
generate.legalise = legalise_with_units


def graph_of(function, *arguments):
    return import_module(jax.jit(function).lower(*arguments).compiler_ir()).graph


def slow(*values):
    return pytest.param(*values, marks=pytest.mark.slow)


def needs(program):
    return pytest.mark.skipif(not shutil.which(program), reason=f"{program} is not installed")


def every_pair(values, dtype):
    with np.errstate(all="ignore"):
        values = np.array(values, dtype)
    return np.repeat(values, len(values)), np.tile(values, len(values))


def noting(sources):
    """In a fault's place: collects what the driver renders."""
    return editing_source(lambda source: sources.append(source) or source)


def validate(source, validator="spirv-val"):
    command = [validator, "--target-env", "vulkan1.2", "-"]
    subprocess.run(command, input=assemble(source).code, check=True)


def require(api):
    if not discovery.list_devices([api]):
        pytest.skip(f"there is no {api} device")


SPARE_WORKERS = collections.defaultdict(list)


@contextlib.contextmanager
def lending_workers(cache):
    """Starting a build process takes longer than most tests' builds, so engines hand theirs on."""
    if cache is None:
        yield
        return
    info, pool = cache.driver.info, cache.workers
    variables = frozenset(x for x in os.environ.items() if x[0].startswith(("OPENCL_", "FAULT_")))
    spare = SPARE_WORKERS[info.label if info.api == "opencl" else info, variables]
    while spare:
        pool._workers.append(spare[-1])
        pool._idle.put(spare.pop())
    pool._put_off_dismissal = pool.muster = lambda: None  # Faults and limits stay in this process.
    yield
    while not pool._idle.empty():
        pool._workers.remove(worker := pool._idle.get())
        spare.append(worker)


@contextlib.contextmanager
def using_engine(limits, *faults, generic=False, own_workers=False, **changes):
    """`limits` names or gives changes to the device's real ones, and `changes` to the settings.

    Each of the `faults`, from `faulty_driver`, is put into the driver. Unless they may be `generic`,
    small programs get the kernels that large ones would. With `own_workers`, a test can see whether
    anything was built.
    """
    jax.devices("gingham")
    settings = dataclasses.replace(read_settings(), **{"host": "never", **changes})
    limits = dict(TARGETS[limits] if isinstance(limits, str) else limits)
    settings = dataclasses.replace(settings, device=limits.pop("device", settings.device))
    if settings.device in ("webgpu", "vulkan"):
        require(settings.device)
    (info,) = discovery.chosen(settings)
    limits["dialect"] = dataclasses.replace(info.target.dialect, **limits.get("dialect", {}))
    info = dataclasses.replace(info, target=dataclasses.replace(info.target, **limits))
    driver = discovery.open_driver(info, timed=bool(settings.tune or settings.profile))
    if info.api == "host":  # It takes no limits by itself.
        driver.info = info
    for fault in faults:
        fault(driver)
    engine = Engine(settings, driver, Report(settings.report))
    jax.clear_caches()
    with pytest.MonkeyPatch.context() as patch:
        patch.setitem(local.opened, 0, engine)
        if not generic:
            patch.setattr("gingham.runtime.loader.MOST_EAGER_LAUNCHES", 0)
        try:
            with lending_workers(None if own_workers else engine.device.kernel_cache):
                yield engine
        finally:
            engine.close()
            jax.clear_caches()


def on(platform, function, *arguments):
    with jax.default_device(jax.devices(platform)[0]):
        return jax.tree.map(np.asarray, jax.jit(function)(*arguments))


@contextlib.contextmanager
def assert_no_alarm(engine):
    report = engine.report
    known, broken = len(report.findings), report.counts[FAILED_CHECKS]
    yield
    engine.settle()
    faults = [x.message for x in report.findings[known:] if x.blame == "device"]
    assert not faults, faults[0]
    assert report.counts[FAILED_CHECKS] == broken, "a check broke"


def assert_agrees(engine, function, *arguments, tolerance=2e-5):
    """Right, and without a repair, which could be hiding a mistake of the compiler's."""
    with assert_no_alarm(engine):
        actual = jax.tree.leaves(on("gingham", function, *arguments))
    expected = jax.tree.leaves(on("cpu", function, *arguments))
    for number, (got, want) in enumerate(zip(actual, expected, strict=True)):
        assert (got.shape, got.dtype) == (want.shape, want.dtype)
        if jax.numpy.issubdtype(want.dtype, jax.numpy.inexact):
            got, want = (
                x.astype(np.result_type(np.float64, np.complex64 if np.iscomplexobj(x) else "f"))
                for x in (got, want)
            )
            scale = np.abs(want[np.isfinite(want)]).max(initial=0)
            np.testing.assert_allclose(
                got, want, tolerance, tolerance * min(scale, 1e3), err_msg=f"result {number}"
            )
        else:
            np.testing.assert_array_equal(got, want, err_msg=f"result {number}")


def normal(*shape, seed=0):
    return np.random.default_rng([seed, *shape]).standard_normal(shape, np.float32)


def whole(*shape, low=-3, high=4, dtype=np.float32):
    """Their sums and products are exact in any order."""
    return np.random.default_rng(shape).integers(low, high, shape).astype(dtype)


@dataclasses.dataclass
class Outcome:
    status: int
    stdout: str
    stderr: str
    report: dict

    @property
    def findings(self):
        return self.report["findings"]

    @property
    def numbers(self):
        assert self.status == 0, self.stderr
        return np.array(json.loads(self.stdout.splitlines()[-1]))


def run_python(folder, *arguments, launcher=(), **variables):
    """A process of its own on gingham, with its cache and report in `folder`."""
    report = Path(folder, "report.json")
    report.unlink(missing_ok=True)
    settings = {
        "JAX_PLATFORMS": "gingham",
        "GINGHAM_CACHE_DIR": f"{folder}/cache",
        "GINGHAM_REPORT": str(report),
    }
    done = subprocess.run(
        list(map(str, [*launcher, sys.executable, *arguments])),
        env=os.environ | settings | variables,
        capture_output=True,
        text=True,
        timeout=600,
        cwd=folder,
    )
    return Outcome(
        done.returncode,
        done.stdout,
        done.stderr,
        json.loads(report.read_text()) if report.exists() else {},
    )


def gingham(folder, *arguments, **variables):
    """The command."""
    return run_python(folder, "-m", "gingham", *arguments, **{"JAX_PLATFORMS": "", **variables})
