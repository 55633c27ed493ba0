"""Each kind of fault, injected below gingham: the numbers stay right, and the report says why."""

import functools
from pathlib import Path

import numpy as np
import pytest
import train
from faults import BAD_FABS, GPU, SQRT, redefined, scaled
from harness import run_python

HERE = Path(__file__).parent
STEPS = 10


@pytest.fixture
def run(layer, tmp_path):
    def training(*faults, steps=STEPS, host="never", **variables):
        merged = {name: value for fault in faults for name, value in fault.items()}
        merged["FAULT_PRELUDE"] = "".join(fault.get("FAULT_PRELUDE", "") for fault in faults) + "\n"
        settings = {"OPENCL_LAYERS": str(layer), "GINGHAM_HOST": host}
        return run_python(tmp_path, HERE / "train.py", steps, **merged, **settings, **variables)

    return training


@functools.cache
def on_cpu(steps):
    return train.losses(steps)


def assert_right(outcome, steps=STEPS):
    np.testing.assert_allclose(outcome.numbers, on_cpu(steps), rtol=2e-5)


def summary(outcome):
    return {(x["kind"], x["repair"]) for x in outcome.findings if x["blame"] == "device"}


@pytest.mark.parametrize(
    ("faults", "expected"),
    [
        ([], set()),
        ([{"FAULT_TAIL": "1"}, GPU], {("wrong-result", "a spare group")}),
        ([redefined("barrier", " (void)"), GPU], {("wrong-result", "no barriers")}),
        ([{"FAULT_RACE_EVERY": "23"}], {("race", "waiting after every launch")}),
        ([{"FAULT_UPLOAD_FROM": "50000"}], {("transfer", "copies in small pieces")}),
        ([{"FAULT_UPLOAD_FROM": "9000"}], {("transfer", "copies by mapping")}),
        ([{"FAULT_DOWNLOAD_FROM": "50000"}], {("transfer", "copies in small pieces")}),
        ([redefined("exp", "(x) does_not_compile")], {("build-failure", "own exp")}),
        ([{"FAULT_CRASH_ON": " tanh("}], {("build-failure", "own tanh")}),
        ([scaled("tanh", 0.99, when="fabs(x) > 40")], {("wrong-result", "own tanh")}),
        (
            [SQRT, scaled("exp", 0.996), {"FAULT_RACE_EVERY": "23"}],
            {("wrong-result", "own sqrt"), ("wrong-result", "own exp"), ("race", "waiting after every launch")},
        ),
    ],
    ids=["healthy", "tail", "no barrier", "race", "large uploads", "most uploads", "downloads", "no build",
         "compiler crash", "built-in wrong out of sight", "several at once"],
)  # fmt: skip
def test_is_repaired_on_the_device(run, faults, expected):
    outcome = run(*faults)
    assert_right(outcome)
    assert summary(outcome) == expected
    assert outcome.stderr.count("gingham: ") == len(expected)


def test_a_hanging_compiler_is_given_up_on(run):
    outcome = run({"FAULT_HANG_ON": " tanh("}, GINGHAM_BUILD_TIMEOUT="15")
    assert_right(outcome)
    assert summary(outcome) == {("build-failure", "own tanh")}
    assert "no answer in 15 s" in outcome.stderr


def test_a_finding_names_its_place_and_is_remembered_for_that_driver(run):
    harmed = run(SQRT, GINGHAM_CHECK="off")
    assert not np.allclose(harmed.numbers, on_cpu(STEPS), rtol=2e-5)

    first = run(SQRT)
    assert_right(first)
    (finding,) = first.findings
    line = next(
        n
        for n, text in enumerate((HERE / "train.py").read_text().splitlines(), 1)
        if "The square root" in text
    )
    assert (finding["ops"][0], finding["layer"], finding["repair"]) == (
        "sqrt",
        "optimizer",
        "own sqrt",
    )
    assert finding["source"].endswith(f"train.py:{line}")
    assert all(
        value in first.stderr
        for value in finding["details"]["expected"] + finding["details"]["actual"]
    )

    second = run(SQRT, GINGHAM_CHECK="off")
    assert_right(second)
    assert second.report["devices"][0]["remembered"] == ["own sqrt"]

    updated = run({"FAULT_NEW_DRIVER": "1"})
    assert (updated.findings, updated.report["devices"][0]["remembered"]) == ([], [])


def test_launches_lost_late_in_a_run_are_made_up_for(run):
    outcome = run({"FAULT_LOSE_AFTER": "500", "FAULT_LOSE_EVERY": "11"}, steps=150)
    assert_right(outcome, 150)
    assert ("race", "confirming every launch") in summary(outcome)


def test_a_device_that_stops_working_is_an_error(run):
    outcome = run({"FAULT_LOSE_AFTER": "500", "FAULT_LOSE_EVERY": "1"}, steps=150)
    assert outcome.status == 1 and "last known to be good" in outcome.stderr
    assert "none" in {repair for _, repair in summary(outcome)}


def test_the_host_is_the_last_resort_and_can_be_refused(run):
    refused = run(BAD_FABS)
    assert refused.status == 1 and "GINGHAM_HOST=allow" in refused.stderr
    assert summary(refused) == {("wrong-result", "none")}

    allowed = run(BAD_FABS, host="allow")
    assert_right(allowed)
    assert summary(allowed) == {("wrong-result", "the host")}

    unchecked = run(BAD_FABS, host="allow", GINGHAM_CHECK="off")
    assert_right(unchecked)
    assert allowed.report["on_host"] == unchecked.report["on_host"] != []


def test_the_run_after_a_crash_avoids_the_kernel(run):
    assert run({"FAULT_CRASH_AT_LAUNCH": "1"}, GPU).status == -9
    outcome = run(GPU)
    assert_right(outcome)
    assert summary(outcome) == {("build-failure", "the plainest kernel")}


def test_serialize_hides_a_race(run):
    assert_right(run({"FAULT_RACE_EVERY": "3"}, GINGHAM_CHECK="off", GINGHAM_SERIALIZE="1"))
