"""Each kind of fault: the numbers stay right, and the report says why.

Most are put into the driver within this process. Those that kill a process, or that must get past the
launch loop in C, come from a layer below OpenCL.
"""

import functools
import itertools

import jax
import numpy as np
import pytest

from tests.helpers.faults import BAD_FABS, GPU, SQRT, redefined, scaled
from tests.helpers.faulty_driver import (
    damaging_downloads,
    damaging_uploads,
    editing_source,
    losing_launches,
    losing_the_last_group,
)
from tests.helpers.harness import PROGRAMS, run_python, using_engine
from tests.programs import train

STEPS = 10


@pytest.fixture
def run(layer, tmp_path):
    def training(*faults, **variables):
        merged = {name: value for fault in faults for name, value in fault.items()}
        merged["FAULT_PRELUDE"] = "".join(fault.get("FAULT_PRELUDE", "") for fault in faults) + "\n"
        settings = {"OPENCL_LAYERS": str(layer), "GINGHAM_HOST": "never"}
        return run_python(tmp_path, PROGRAMS / "train.py", STEPS, **merged, **settings, **variables)

    return training


@pytest.fixture
def trained(tmp_path):
    """The losses or the error, and the report."""

    def training(*faults, limits="cpu", steps=STEPS, **changes):
        with using_engine(limits, *faults, generic=True, cache_dir=tmp_path, **changes) as engine:
            try:
                with jax.default_device(jax.devices("gingham")[0]):
                    return train.losses(steps), engine.report
            except (
                jax.errors.JaxRuntimeError,
                ValueError,
            ) as error:  # The latter from jit's fast path.
                return str(error), engine.report

    return training


def in_source(fault):
    """A batch of kernels has it many times, and must define its helpers once."""
    prelude = f"#ifndef FAULTY\n#define FAULTY\n{fault['FAULT_PRELUDE']}#endif\n"
    return editing_source(lambda text: prelude + text)


def losing_after(first, every):
    launches = itertools.count(1)
    return losing_launches(lambda: (n := next(launches)) > first and n % every == 0)


@functools.cache
def on_cpu(steps):
    return train.losses(steps)


def assert_right(losses, steps=STEPS):
    assert not isinstance(losses, str), losses
    np.testing.assert_allclose(losses, on_cpu(steps), rtol=2e-5)


def summary(findings):
    findings = [x if isinstance(x, dict) else vars(x) for x in findings]
    return {(x["kind"], x["repair"]) for x in findings if x["blame"] == "device"}


FAULTS = {
    "healthy": ("cpu", [], set()),
    "tail": ("gpu", [losing_the_last_group], {("wrong-result", "a spare group")}),
    "tail on WebGPU": ("webgpu", [losing_the_last_group], {("wrong-result", "a spare group")}),
    "no barrier": ("gpu", [in_source(redefined("barrier", " (void)"))], {("wrong-result", "no barriers")}),
    "large uploads": ("cpu", [damaging_uploads(50_000)], {("transfer", "copies in small pieces")}),
    "most uploads": ("cpu", [damaging_uploads(9000)], {("transfer", "copies by mapping")}),
    "downloads": ("cpu", [damaging_downloads(50_000)], {("transfer", "copies in small pieces")}),
    "no build": ("cpu", [in_source(redefined("exp", "(x) does_not_compile"))], {("build-failure", "own exp")}),
    "built-in wrong out of sight": (
        "cpu", [in_source(scaled("tanh", 0.99, when="fabs(x) > 40"))], {("wrong-result", "own tanh")},
    ),
}  # fmt: skip


@pytest.mark.parametrize("name", FAULTS)
def test_is_repaired_on_the_device(trained, capsys, name):
    limits, faults, expected = FAULTS[name]
    losses, report = trained(*faults, limits=limits)
    assert_right(losses)
    assert summary(report.findings) == expected
    said = capsys.readouterr().err
    assert said.count("gingham: ") - said.count("gingham: compiling") == len(expected)


def test_several_faults_at_once_below_opencl(run):
    faults = {"FAULT_RACE_EVERY": "23"}, {"FAULT_CRASH_ON": " tanh("}, SQRT, scaled("exp", 0.996)
    outcome = run(*faults)
    assert_right(outcome.numbers)
    assert summary(outcome.findings) == {
        ("race", "running it again"),
        ("race", "waiting after every launch"),
        ("build-failure", "own tanh"),
        ("wrong-result", "own sqrt"),
        ("wrong-result", "own exp"),
    }


@pytest.mark.slow
def test_a_hanging_compiler_is_given_up_on(run):
    outcome = run({"FAULT_HANG_ON": " tanh("}, GINGHAM_BUILD_TIMEOUT="15")
    assert_right(outcome.numbers)
    assert summary(outcome.findings) == {("build-failure", "own tanh")}
    assert "no answer in 15 s" in outcome.stderr


def test_a_finding_names_its_place_and_is_remembered_for_that_driver(trained, run, tmp_path):
    harmed, _ = trained(in_source(SQRT), check="off")
    assert not np.allclose(harmed, on_cpu(STEPS), rtol=2e-5)

    losses, report = trained(in_source(SQRT))
    assert_right(losses)
    (finding,) = report.findings
    lines = (PROGRAMS / "train.py").read_text().splitlines()
    line = next(n for n, text in enumerate(lines, 1) if "The square root" in text)
    assert (finding.ops[0], finding.layer, finding.repair) == ("sqrt", "optimizer", "own sqrt")
    assert finding.source.endswith(f"train.py:{line}")
    assert all(
        x in finding.message for x in finding.details["expected"] + finding.details["actual"]
    )

    losses, report = trained(in_source(SQRT), check="off")
    assert_right(losses)
    assert report.devices[0]["remembered"] == ["own sqrt"]

    updated = run({"FAULT_NEW_DRIVER": "1"}, GINGHAM_CACHE_DIR=str(tmp_path))
    assert (updated.findings, updated.report["devices"][0]["remembered"]) == ([], [])


def test_launches_lost_late_in_a_run_are_made_up_for(trained):
    losses, report = trained(losing_after(500, 11), steps=150)
    assert_right(losses, 150)
    assert ("race", "confirming every launch") in summary(report.findings)


def test_a_device_that_stops_working_is_an_error(trained):
    error, report = trained(losing_after(500, 1), steps=150)
    assert "last known to be good" in error
    assert "none" in {repair for _, repair in summary(report.findings)}


def test_the_host_is_the_last_resort_and_can_be_refused(trained):
    error, report = trained(in_source(BAD_FABS))
    assert "GINGHAM_HOST=allow" in error and summary(report.findings) == {("wrong-result", "none")}

    losses, allowed = trained(in_source(BAD_FABS), host="allow")
    assert_right(losses)
    assert summary(allowed.findings) == {("wrong-result", "the host")}

    losses, unchecked = trained(in_source(BAD_FABS), host="allow", check="off")
    assert_right(losses)
    assert allowed.on_host == unchecked.on_host != set()


def test_the_run_after_a_crash_avoids_the_kernel_and_a_kill_leaves_no_mark(run):
    for signal in (15, 9, 11):
        ended = run({"FAULT_SIGNAL_AT_LAUNCH": str(signal)}, GPU)
        assert ended.status == -signal and not ended.findings
    outcome = run(GPU)
    assert_right(outcome.numbers)
    assert summary(outcome.findings) == {("build-failure", "the plainest kernel")}


def test_serialize_hides_a_race(run):
    assert_right(run({"FAULT_RACE_EVERY": "3"}, GINGHAM_CHECK="off", GINGHAM_SERIALIZE="1").numbers)
