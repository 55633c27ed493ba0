"""GPU kernels under Oclgrind, which sees the races and stray accesses that a CPU driver hides."""

import subprocess
import sys

import pytest

from tests.helpers.harness import PROJECT, needs, slow

pytestmark = needs("oclgrind")

SCRIPT = """
from tests.helpers.cases import CASES
from tests.helpers.harness import assert_agrees, using_engine

with using_engine("gpu", device="oclgrind") as engine:
    assert not engine.device.info.target.emulated_barriers  # So packed sums are tried too.
    for name in sorted(CASES)[{share}::{shares}]:
        assert_agrees(engine, *CASES[name])
    assert engine.report.counts["kernels audited"]
"""
SCANS = """
import tests, jax, numpy as np
from tests.helpers.harness import assert_no_alarm, on, using_engine
from gingham.kernels.scans import ScanKind
from gingham.runtime.scan import Scan

with using_engine("gpu", device="oclgrind", check="twice") as engine, assert_no_alarm(engine):
    on("gingham", lambda x: (x > 0, x[:5], -x), np.ones(9001, "f4"))
    held = [engine.upload(np.zeros(size, "u4")) for size in (9001, 7, 5)]
    Scan(engine.device, ScanKind.PATTERN, [36_004, 28]).queue([x.buffer for x in held])
    assert not engine.device.status.collect().lost
"""
UNITS = """
import tests, jax, numpy as np
from gingham.checks.inspector import Inspector
from tests.helpers.harness import TARGETS, assert_agrees, using_engine, whole

Inspector.probe = lambda *_: None  # It would take a minute here.
with using_engine(TARGETS["emulated units"] | {"local_bytes": 32 << 10}, device="oclgrind") as engine:
    for rows, length in ((16, 72), (9, 35)):
        operands = whole(rows, length, dtype="f2"), whole(length, rows, dtype="f2")
        assert_agrees(engine, jax.numpy.matmul, *operands, tolerance=0)
"""
ATTENTION = """
import tests, jax
from tests.helpers.cases import with_gradients
from gingham.checks.inspector import Inspector
from gingham.passes import attention
from tests.helpers.harness import TARGETS, assert_agrees, normal, using_engine

Inspector.probe = lambda *_: None
attention.SHORTEST = attention.LONG = attention.LONG_FOR_EACH_TERM = attention.LEAST_BYTES_ON_UNITS = 0
causal = with_gradients(lambda *x: jax.nn.dot_product_attention(*x, is_causal=True))
with using_engine(TARGETS["emulated units"] | {{"local_bytes": 32 << 10}}, device="oclgrind") as engine:
    operands = (normal(1, {length}, 1, 6, seed=n).astype(jax.numpy.{dtype}) for n in range(3))
    assert_agrees(engine, causal, *operands, tolerance=2e-2)
"""
RACY = """
import numpy as np
from gingham.devices import discovery
from gingham.devices.driver import KernelBinding

driver = discovery.open_driver(discovery.choose(discovery.list_devices(), "oclgrind"))
program = driver.compile(["kernel void racy(global int *x) { x[0] = get_global_id(0); }"], True)
buffer = driver.allocate(4)
driver.bind(KernelBinding(program, "racy", 1, 2, {0: buffer}, {}))([])
driver.finish()
"""


def complaints(script, monkeypatch, tmp_path):
    monkeypatch.setenv("GINGHAM_CACHE_DIR", str(tmp_path))
    # Oclgrind lacks some of the vector instructions that its own optimiser makes.
    command = [
        "oclgrind",
        "--data-races",
        "--build-options",
        "-cl-opt-disable",
        sys.executable,
        "-c",
        script,
    ]
    done = subprocess.run(command, capture_output=True, text=True, cwd=PROJECT)
    assert done.returncode == 0, done.stderr[-3000:]
    return [
        line
        for line in done.stderr.splitlines()
        if line.strip() and not line.startswith("gingham:")
    ]


@pytest.mark.parametrize("share", [0, *map(slow, range(1, 10))])
def test_kernels_are_clean(share, monkeypatch, tmp_path):
    assert complaints(SCRIPT.format(share=share, shares=10), monkeypatch, tmp_path)[:30] == []


@pytest.mark.slow
@pytest.mark.parametrize(
    "script",
    [
        SCANS,
        UNITS,
        ATTENTION.format(length=70, dtype="float32"),
        ATTENTION.format(length=37, dtype="bfloat16"),
    ],
    ids=["scans", "matrix units", "attention", "attention on units"],
)
def test_special_kernels_are_clean(script, monkeypatch, tmp_path):
    assert complaints(script, monkeypatch, tmp_path)[:30] == []


def test_oclgrind_is_listening(monkeypatch, tmp_path):
    assert any("data race" in line for line in complaints(RACY, monkeypatch, tmp_path))
