"""`make test-windows`: installs gingham under Wine, and uses it through Vulkan, Direct3D 12 and OpenCL."""

import json
import math
import os
import shutil
import subprocess
import sys
import tarfile
import tempfile
import time
import tomllib
from pathlib import Path

import wine
from debian13 import PROJECT

TRAININGS = (
    (PROJECT / "tests/programs/train.py", "20"),
    (PROJECT / "tests/programs/train_torch.py",),
)
RANDOM = ["tests/passes/test_random_graphs.py", "-k", "gpu", "-m", "not slow"]
TESTS = {
    "vulkan": [
        "tests/engine/test_routes.py",
        "tests/devices/test_systems.py",
        "tests/runtime/test_small_cards.py",
    ],
    "Direct3D 12": RANDOM,
    "opencl": ["tests/devices/test_launcher.py", "tests/runtime/test_caches.py", "-m", "not slow"],
}


def run(title: str, *arguments: str | Path, status: int = 0, **options: object) -> str:
    started = time.monotonic()
    done = subprocess.run(wine.python(*arguments, **options), capture_output=True, cwd=PROJECT)
    said = (done.stdout + done.stderr).decode(errors="replace")
    if done.returncode != status or "Traceback" in said:
        sys.exit(f"{said}\nFAILED, with exit status {done.returncode}: {title}")
    print(f"ok: {title} ({time.monotonic() - started:.0f} s)", flush=True)
    return done.stdout.decode(errors="replace")


def build_from_source(folder: Path) -> None:
    """With pip alone, as a user would, though from packages that were fetched beforehand."""
    project = tomllib.loads((PROJECT / "pyproject.toml").read_text())
    wine.download(*project["build-system"]["requires"])
    with tarfile.open(newest("*.tar.gz")) as archive:
        archive.extractall(folder / "source", filter="data")
    options = "--isolated", "--no-index", "--find-links", f"Z:{wine.WHEELS}", "--no-deps"
    places = "--target", f"Z:{folder}/built", f"Z:{next(folder.glob('source/*'))}"
    run("pip install . with no compiler", "-m", "pip", "install", *options, *places)
    code = "import gingham.devices.native as x, gingham.frontends.pjrt.api; print(x.__file__)"
    assert "built" in run("what it built loads", "-c", code, PYTHONPATH=f"Z:{folder}/built")


def try_route(route: str, folder: Path, expected: dict[tuple, list[float]]) -> None:
    report = folder / "report.json"
    settings = {"GINGHAM_DEVICE": route, "GINGHAM_HOST": "never", "GINGHAM_REPORT": f"Z:{report}"}
    settings["GINGHAM_CACHE_DIR"] = f"Z:{folder}/cache ü"

    def gingham(title: str, *arguments: str | Path) -> str:
        said = run(f"{route}: {title}", "-m", "gingham", *arguments, **settings)
        assert json.loads(report.read_text())["findings"] == [], report.read_text()
        return said

    for command, theirs in expected.items():
        ours = json.loads(gingham(command[0].name, "run", *command))
        pairs = zip(ours, theirs, strict=True)
        assert all(math.isclose(*x, rel_tol=2e-5) for x in pairs), (ours, theirs)
    said = gingham("demo", "demo", "--epochs", "3")
    assert float(said.split("unseen digits: ")[1].split("%")[0]) > 85, said
    assert "Z:" not in gingham("doctor", "doctor", "--timeout", "900").split("```")[1]
    tests = TESTS[route] + ["-p", "no:cacheprovider", "--tb=short"]
    run(f"{route}: tests", "-m", "pytest", "-q", *tests, **settings)


def newest(pattern: str) -> Path:
    return max(PROJECT.glob(f"dist/{pattern}"), key=os.path.getmtime)


if __name__ == "__main__":
    wine.set_up()
    wine.install(newest("*win_amd64.whl"), "pytest", "pip", "torch")
    bare = {"display": False, "WINEDLLOVERRIDES": f"{wine.OVERRIDES};vulkan-1,opencl="}
    advice = run("no driver", "-m", "gingham", "devices", status=1, **bare)
    assert "Install the graphics driver" in advice, advice
    wine.connect_opencl()
    on_cpu = os.environ | {"JAX_PLATFORMS": "cpu", "CUDA_VISIBLE_DEVICES": ""}
    expected = {
        x: json.loads(subprocess.check_output([sys.executable, *x], env=on_cpu)) for x in TRAININGS
    }
    folder = Path(tempfile.mkdtemp(dir="/tmp"))
    for route in sys.argv[1:] or TESTS:
        try_route(route, folder, expected)
    build_from_source(folder)
    shutil.rmtree(folder)
