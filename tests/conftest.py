import os
import shutil
import subprocess
from pathlib import Path

# JAX's CPU gives the independent answer. Tests put arrays on gingham explicitly.
os.environ["JAX_PLATFORMS"] = "cpu,gingham"
os.environ["KERAS_BACKEND"] = "jax"
os.environ.setdefault("GINGHAM_DEVICE", "opencl")
# Each of its programs runs once or twice, on small arrays.
os.environ.setdefault("XLA_FLAGS", "--xla_backend_optimization_level=0")
os.environ["PYTHONPATH"] = os.pathsep.join(
    filter(None, [str(Path(__file__).with_name("startup")), os.environ.get("PYTHONPATH")])
)
import pytest
import startup.sitecustomize  # noqa: F401
from harness import using_engine

from gingham.graph.verifier import verify
from gingham.passes.pipeline import PASSES


def verified(rewrite):
    def run(graph, target):
        verify(graph)
        verify(graph := rewrite(graph, target))
        return graph

    return run


PASSES.update({name: verified(rewrite) for name, rewrite in PASSES.items()})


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
    source = Path(__file__).with_name("faulty_layer.c")
    subprocess.run(["cc", "-shared", "-fPIC", "-o", library, source], check=True)
    return library
