import json
import os
import re

import pytest

from gingham.cli.advice import advice
from tests.helpers.harness import OPTIMISED, PROJECT, gingham, run_python

SCRIPT = """
import sys, jax, numpy, neighbour
x = numpy.ones((64, 64), "float32")
for _ in range(40):
    y = jax.jit(jax.numpy.matmul)(x, x)
print(sys.argv[1:], __name__, y.devices().pop().platform, y[0, 0])
sys.exit(7)
"""


def test_a_script_keeps_its_arguments_imports_and_exit_code_and_is_profiled(tmp_path):
    (tmp_path / "code").mkdir()
    (tmp_path / "code/neighbour.py").touch()
    (tmp_path / "code/script.py").write_text(SCRIPT)
    outcome = gingham(
        tmp_path, "run", "--profile", "code/script.py", "--help", "-x", "--tune", "a b"
    )
    assert (outcome.status, outcome.stdout) == (
        7,
        "['--help', '-x', '--tune', 'a b'] __main__ gingham 64.0\n",
    )
    assert "GFLOP/s" in outcome.stderr and "dot_general" in outcome.stderr
    for line in ("ran on ", "on the host: no operation", "checked: ", "repaired: nothing"):
        assert f"gingham: {line}" in outcome.stderr
    assert re.search(
        r"% of the work verified by running it twice \(\d+ of 4\d calls", outcome.stderr
    )
    events = json.loads((tmp_path / "gingham-trace.json").read_text())["traceEvents"]
    assert any(event["name"] == "dot_general" and event["dur"] > 0 for event in events)


def test_a_module_runs_as_python_runs_it(tmp_path):
    (tmp_path / "package").mkdir()
    (tmp_path / "package/neighbour.py").touch()
    (tmp_path / "package/__main__.py").write_text(
        "import sys; from . import neighbour\n"
        "print(sys.argv, sys.path[0], __name__, __spec__.name, sys.modules['__main__'].__file__)"
    )
    arguments = "-m", "package", "-m", "--help"
    assert (
        gingham(tmp_path, "run", *arguments).stdout == run_python(tmp_path, *arguments).stdout != ""
    )


def test_a_script_keeps_its_traceback(tmp_path):
    (tmp_path / "script.py").write_text("1 / 0")
    outcome = gingham(tmp_path, "run", "script.py")
    assert outcome.status == 1 and re.findall(r'File "(.*)"', outcome.stderr) == ["script.py"]
    assert outcome.findings == []


@pytest.mark.parametrize(
    ("arguments", "variables", "cause"),
    [
        ("run missing.py", {}, "missing.py"),
        ("run -m missing.train", {}, "No module named"),
        ("compare .", {}, "no script"),
        ("demo", {"GINGHAM_HOST": "maybe"}, "GINGHAM_HOST"),
        ("run script.py", {"GINGHAM_DEVICE": "voodoo"}, "'voodoo' matches no device"),
        ("doctor", {"GINGHAM_CHEK": "on"}, "Did you mean"),
        ("devices --use voodoo", {}, "'voodoo' matches no device"),
        ("cache --clear everything", {}, "no part"),
        ("report short.json", {}, "cut short"),
        ("report foreign.json", {}, "not a report"),
        ("bundle absent.json", {}, "Cannot read"),
    ],
)
def test_bad_input_gives_one_line(tmp_path, arguments, variables, cause):
    (tmp_path / "script.py").write_text("import jax; jax.devices()")
    (tmp_path / "short.json").write_text('{"version": 1, "findi')
    (tmp_path / "foreign.json").write_text('{"version": 1, "findings": [3], "devices": []}')
    outcome = gingham(tmp_path, *arguments.split(), **variables)
    assert outcome.status == 2 and cause in outcome.stderr and outcome.stderr.count("\n") == 1


def test_a_choice_of_device_is_saved_and_used(tmp_path):
    variables = {"XDG_CONFIG_HOME": str(tmp_path), "GINGHAM_DEVICE": ""}

    def defaults(*options):
        listed = json.loads(gingham(tmp_path, "devices", "--json", *options, **variables).stdout)
        return [x["id"] for x in listed["devices"] if x["default"]]

    (tmp_path / "script.py").write_text("import jax; print(jax.devices()[0].device_kind)")
    first = defaults()
    assert defaults("--use", " Host ") == [] != first
    assert gingham(tmp_path, "run", "script.py", **variables).stdout == "NumPy on the host\n"
    assert defaults("--forget") == first


def test_advice_fits_the_system(tmp_path, monkeypatch):
    monkeypatch.setattr("sys.platform", "linux")
    monkeypatch.setattr(
        "platform.freedesktop_os_release", lambda: {"ID": "manjaro", "ID_LIKE": "arch"}
    )
    assert "pacman -S pocl" in advice([], tmp_path)[0]
    (card := tmp_path / "sys/bus/pci/devices/0").mkdir(parents=True)
    (card / "class").write_text("0x030000\n")
    (card / "vendor").write_text("0x1002\n")
    assert "--device /dev/dri" in advice([], tmp_path)[0]
    (tmp_path / "dev/dri").mkdir(parents=True)
    (node := tmp_path / "dev/dri/renderD128").touch()
    assert "pacman -S vulkan-radeon" in advice([], tmp_path)[0]
    monkeypatch.setattr(os, "access", lambda *_: False)
    assert f"usermod -aG {node.group()}" in advice([], tmp_path)[0]


def test_the_cache_is_shown_and_only_its_own_folders_are_cleared(tmp_path):
    for name in ("programs/p", "binaries/a/b", "repairs/c", "mine"):
        (tmp_path / "cache" / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / "cache" / name).write_text("1234")

    def sizes(*options):
        parts = json.loads(gingham(tmp_path, "cache", "--json", *options).stdout)["parts"]
        return [x["bytes"] for x in parts.values()]

    seen = [sizes(), sizes("--clear", "Binaries"), sizes("--clear")]
    assert seen == [[4, 4, 0, 4], [4, 0, 0, 4], [0] * 4]
    assert (tmp_path / "cache/mine").exists()


@pytest.mark.slow
def test_bench_times_both_sides(tmp_path):
    outcome = gingham(
        tmp_path, "bench", "--json", "--seconds", "0", "MNIST_MLP", GINGHAM_DEVICE="host"
    )
    results = json.loads(outcome.stdout)["results"]
    assert [x["task"] for x in results] == ["training", "inference"]
    assert all(x["device_ms"] > 0 < x["cpu_ms"] for x in results)
    assert outcome.report["counts"]["calls"] >= 14


def test_the_callback_logs_counts_and_stops_on_a_finding(cpu_engine):
    import jax
    import keras
    import numpy as np

    from gingham.callbacks import Checks

    with jax.default_device(jax.devices("gingham")[0]):
        model = keras.Sequential(
            [keras.Input((1,)), keras.layers.Dense(1, kernel_initializer="ones")]
        )
        model.compile("sgd", lambda y, guess: keras.ops.log(y) * guess)
        x, y = np.ones((2, 1), "f4"), np.float32([[2], [-1]])
        history = model.fit(x, y, 1, 5, 0, [Checks(stop_on="model")], shuffle=False).history
    assert history["gingham_model_findings"] == [1] and history["gingham_kernels_audited"][0] > 0


def test_the_demo_learns(tmp_path):
    outcome = gingham(tmp_path, "demo", "--epochs", "4", GINGHAM_HOST="never", **OPTIMISED)
    assert outcome.status == 0, outcome.stderr
    assert float(re.search(r"unseen digits: ([\d.]+)%", outcome.stdout)[1]) > 90
    assert outcome.findings == []


def test_the_version_is_the_changelogs_latest(tmp_path):
    latest = re.search(r"^## (\S+)", (PROJECT / "CHANGELOG.md").read_text(), re.MULTILINE)[1]
    assert gingham(tmp_path, "--version").stdout == f"gingham {latest}\n"
