"""The doctor, the comparison, bundles and the report's page, on healthy and on faulty drivers."""

import json
import shutil
import subprocess
import sys

import jax
import numpy as np
import pytest
from playwright.sync_api import sync_playwright
from typer.testing import CliRunner

from gingham.base.settings import read_settings
from gingham.cli.main import app
from gingham.devices.discovery import chosen
from gingham.diagnosis import bundle, doctor, reproducers
from gingham.diagnosis.examination import EXERCISES, REPRODUCERS
from tests.helpers.faults import GPU, SQRT
from tests.helpers.harness import PROGRAMS, gingham, needs, run_python, slow, using_engine

TRAIN = PROGRAMS / "train.py"
NASTY = "</script><b>*/"
SCRIPT = f"""
import jax, numpy as np

@jax.jit
def step(x):
    with jax.named_scope({NASTY!r}):
        return jax.numpy.sqrt(x) + 1  # Here.

step(np.full(99, 1234.5, "f4") + np.arange(99, dtype="f4"))
"""


@pytest.fixture
def examine(layer, monkeypatch, tmp_path):
    def diagnosis(areas, fault, timeout=200):
        monkeypatch.setattr(doctor, "EXAMINED", areas)
        for name, value in {"OPENCL_LAYERS": str(layer), **fault}.items():
            monkeypatch.setenv(name, value)
        settings = read_settings({"GINGHAM_CACHE_DIR": str(tmp_path), "GINGHAM_DEVICE": "opencl"})
        return doctor.diagnose(chosen(settings)[0], settings, timeout, lambda *_: None)

    return diagnosis


def faulty(diagnosis):
    return [area for area, problems in diagnosis.problems.items() if problems]


@pytest.mark.parametrize(
    "areas", [("launches", "barriers", "loops", "copies"), slow(doctor.EXAMINED)]
)
def test_the_doctor_passes_a_healthy_device(monkeypatch, areas):
    monkeypatch.setattr(doctor, "EXAMINED", areas)
    outcome = CliRunner().invoke(app, ["doctor", "--json"])
    (result,) = json.loads(outcome.stdout)["results"]
    assert (outcome.exit_code, result["repairs_stored"]) == (0, []), result
    assert list(result["areas"]) == list(doctor.AREAS)
    assert bool(result["speed"]) == (doctor.SPEED in areas)


def test_the_doctor_ends_with_a_block_that_names_no_path(monkeypatch, tmp_path):
    found = doctor.Diagnosis(repairs=["own sqrt"])
    found.problems["compiler"].append(f"cannot open {tmp_path}/kernel.cl")
    monkeypatch.setattr("gingham.cli.devices.diagnose", lambda *_: found)
    before, block, after = CliRunner().invoke(app, ["doctor"]).stdout.split("```")
    assert str(tmp_path) in before and str(tmp_path) not in block and not after.strip()
    assert all(x in block for x in (f"jax {jax.__version__}", "FAULTS compiler", "own sqrt"))


def test_every_area_has_a_test_whose_answer_is_finite():
    assert {*EXERCISES, *REPRODUCERS, doctor.SPEED, doctor.LOAD, doctor.MEMORY} == set(
        doctor.EXAMINED
    )
    for name, exercise in EXERCISES.items():
        assert all(np.isfinite(x).all() for x in jax.tree.leaves(exercise())), name


def test_the_doctor_names_each_area_and_stores_its_repairs(examine, tmp_path):
    found = examine(("copies", "Adam training"), SQRT | {"FAULT_UPLOAD_FROM": "50000"})
    assert faulty(found) == ["copies", "built-ins"]
    listed = json.loads(
        gingham(tmp_path, "devices", "--json", GINGHAM_CACHE_DIR=str(tmp_path)).stdout
    )
    assert (
        listed["devices"][0]["repairs"] == found.repairs == ["own sqrt", "copies in small pieces"]
    )


def test_a_full_device_is_not_called_faulty(examine):
    areas = ["launches", "random numbers", doctor.MEMORY]
    found = examine(areas, {"FAULT_FULL": "1"})
    assert not faulty(found) and [found.verdict(x) for x in areas] == [None] * 3


def test_a_crash_or_a_hang_is_a_result(examine):
    fault = {"FAULT_SIGNAL_AT_LAUNCH": "9", "FAULT_HANG_ON": "barrier("}
    found = examine(("launches", "barriers", "loops"), fault, timeout=12)
    assert faulty(found) == ["launches", "barriers"]
    assert (
        "crashed" in found.problems["launches"][0] and "no answer" in found.problems["barriers"][0]
    )


def test_compare_finds_the_step_and_the_layer(layer, tmp_path):
    healthy = gingham(tmp_path, "compare", TRAIN, 5)
    assert healthy.status == 0 and "agree on 5 calls" in healthy.stdout, healthy.stderr
    variables = {"OPENCL_LAYERS": str(layer), "FAULT_NEW_DRIVER": "1", **SQRT}
    outcome = gingham(tmp_path, "compare", "--json", TRAIN, 5, **variables)
    parting = json.loads(outcome.stdout)["parting"]
    assert (outcome.status, parting["step"], parting["layer"]) == (1, 1, "optimizer")


def test_compare_sees_a_mistake_that_the_reference_shares(tmp_path):
    sabotage = (
        "from gingham.frontends.stablehlo.rules import RULES; RULES['tanh'] = RULES['sine']\n"
    )
    (tmp_path / "script.py").write_text(sabotage + TRAIN.read_text())
    outcome = gingham(tmp_path, "compare", "script.py", 5)
    assert outcome.status == 1 and "first part at step 1 of jit_step" in outcome.stdout


def test_compare_allows_for_narrow_roundings_that_the_cpu_skips(tmp_path):
    (tmp_path / "script.py").write_text(
        "import jax, jax.numpy as jnp, numpy as np\n"
        "from gingham.frontends.stablehlo.rules import RULES; RULES['tanh'] = RULES['sine']\n"
        "def right(x): return jnp.dot(x, x, precision='BF16_BF16_F32')\n"
        "def wrong(x): return right(jnp.tanh(x))\n"
        "for f in right, wrong: jax.jit(f)(np.random.default_rng(0).normal(0, 2, (32, 32)))\n"
    )
    assert "first part at step 1 of jit_wrong" in gingham(tmp_path, "compare", "script.py").stdout


def run_alone(path, **variables):
    """Gingham cannot be imported there."""
    command = f"import sys, runpy; sys.modules['gingham'] = None; runpy.run_path({str(path)!r})"
    return run_python(path.parent, "-c", command, **variables)


@pytest.mark.parametrize(
    ("fault", "about"),
    [
        (SQRT, "The built-in sqrt"),
        slow({"FAULT_TAIL": "1", **GPU}, "The negation of"),
        slow({"FAULT_UPLOAD_FROM": "300"}, "512 bytes"),
    ],
    ids=["sqrt", "tail", "upload"],
)
def test_a_bundle_fails_under_its_fault_alone(layer, tmp_path, fault, about):
    size = 9999 if "FAULT_TAIL" in fault else 99
    (tmp_path / "script.py").write_text(SCRIPT.replace("99", str(size)))
    variables = {"OPENCL_LAYERS": str(layer), **fault}
    outcome = gingham(tmp_path, "bundle", "script.py", **variables)
    assert outcome.status == 0 and about in outcome.stdout, outcome.stdout + outcome.stderr
    text = (path := tmp_path / "gingham-bundle.py").read_text()
    assert "1234.5" not in text and NASTY not in text and "script.py" not in text
    assert "FAIL" in run_alone(path, **variables).stdout
    assert run_alone(path).stdout.endswith("PASS\n")


@pytest.mark.parametrize("api", ["webgpu", "vulkan"])
def test_a_bundle_for_another_api_runs(tmp_path, api):
    with using_engine(api) as engine:
        text = bundle.render(reproducers.barrier(engine.device.driver), engine)
    for source, verdict in ((text, "PASS"), (text.replace("(0, 0, 256.0", "(0, 0, 255.0"), "FAIL")):
        (path := tmp_path / "bundle.py").write_text(source)
        assert (
            verdict in subprocess.run([sys.executable, path], capture_output=True, text=True).stdout
        )


@needs("chromium")
def test_the_page_in_a_browser(layer, tmp_path):
    (tmp_path / "script.py").write_text(SCRIPT)
    gingham(tmp_path, "run", tmp_path / "script.py", OPENCL_LAYERS=str(layer), **SQRT)
    shutil.move(tmp_path / "report.json", tmp_path / "kept.json")
    assert gingham(tmp_path, "report", "kept.json").status == 0
    with sync_playwright() as playwright:
        page = playwright.chromium.launch(executable_path=shutil.which("chromium")).new_page()
        requests = []
        page.on("request", lambda request: requests.append(request.url))
        page.goto(url := (tmp_path / "kept.html").as_uri())
        assert page.inner_text("body").startswith("The device went wrong, and gingham repaired it.")
        assert "# Here." in page.inner_text("mark") and requests == [url]
        assert NASTY.rstrip("/") in page.inner_text("section dl") and not page.locator("b").count()
        for shape in ("svg.values circle.wrong", "svg.places rect.wrong"):
            assert page.locator(shape).first.bounding_box()["height"] > 1
        page.click("summary")
        assert "sqrt(" in page.inner_text("pre.kernel")


def test_a_report_of_the_first_release_opens(tmp_path):
    finding = {"kind": "wrong-result", "blame": "device", "ops": ["sqrt"], "layer": "adam"}
    finding |= {"source": "train.py:41", "repair": "own sqrt", "message": "It was wrong."}
    finding["details"] = {
        "elements": [3],
        "expected": ["0.5"],
        "actual": ["nan"],
        "kernel": "map_1",
    }
    device = {"api": "opencl", "name": "gfx803", "driver": "3513.0", "remembered": []}
    report = {
        "version": 1,
        "gingham": "0.1.0",
        "devices": [device],
        "findings": [finding],
        "counts": {},
    }
    (tmp_path / "old.json").write_text(json.dumps(report), encoding="utf-16")
    assert gingham(tmp_path, "report", "old.json").status == 0
    assert "expected 0.5, got nan" in (tmp_path / "old.html").read_text()
