import os
import shutil
import subprocess

import pytest

from tests.helpers.harness import PROJECT, using_engine


@pytest.fixture(scope="session", autouse=True)
def cache_dir(tmp_path_factory):
    for name in [name for name in os.environ if name.startswith("GINGHAM_")]:
        if name != "GINGHAM_DEVICE":
            del os.environ[name]
    os.environ["GINGHAM_CACHE_DIR"] = str(folder := tmp_path_factory.mktemp("cache"))
    return folder


@pytest.fixture(autouse=True)
def no_shared_repairs(cache_dir):
    """Later tests would start with them, and leave the healthy driver's paths untried."""
    yield
    stored = list(cache_dir.glob("repairs/*/repairs.json"))
    for path in stored:
        path.unlink()
    assert not stored, "It stored a repair. If it means to, give its engine a cache_dir of its own."


@pytest.fixture(scope="module", params=["cpu", "gpu"])
def engine(request):
    """The real driver, under the limits and the schedules of each kind of device."""
    with using_engine(request.param) as engine:
        yield engine


@pytest.fixture(scope="module")
def cpu_engine():
    with using_engine("cpu") as engine:
        yield engine


@pytest.fixture(scope="session")
def layer(tmp_path_factory):
    if not shutil.which("cc"):
        pytest.skip("there is no C compiler")
    library = tmp_path_factory.mktemp("layer") / "faulty_layer.so"
    source = PROJECT / "tests/helpers/faulty_layer.c"
    subprocess.run(["cc", "-shared", "-fPIC", "-o", library, source], check=True)
    return library
