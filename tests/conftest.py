import os
import subprocess
from pathlib import Path

# JAX's CPU gives the independent answer. Tests put arrays on gingham explicitly.
os.environ["JAX_PLATFORMS"] = "cpu,gingham"
os.environ["KERAS_BACKEND"] = "jax"
os.environ.setdefault("GINGHAM_DEVICE", "opencl")
# Each of its programs runs once or twice, on small arrays.
os.environ.setdefault("XLA_FLAGS", "--xla_backend_optimization_level=0")

import pytest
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


LONG = {"test_devices", "test_keras2", "test_oclgrind", "test_tensorflow"}


@pytest.hookimpl(trylast=True)  # After those that are left out have gone.
def pytest_collection_modifyitems(items):
    """Each worker starts with a share of the long tests, so that none is left with one at the end."""
    workers = int(os.environ.get("PYTEST_XDIST_WORKER_COUNT", 1))
    long = [x for x in items if x.path.stem in LONG]
    rest, ordered = [x for x in items if x.path.stem not in LONG], []
    for n in range(workers):
        ordered += long[n::workers]
        count = len(items) * (n + 1) // workers - len(ordered)
        ordered, rest = ordered + rest[: max(count, 0)], rest[max(count, 0) :]
    items[:] = ordered


@pytest.fixture(scope="session", autouse=True)
def cache_dir(tmp_path_factory):
    for name in [name for name in os.environ if name.startswith("GINGHAM_")]:
        if name != "GINGHAM_DEVICE":
            del os.environ[name]
    os.environ["GINGHAM_CACHE_DIR"] = str(tmp_path_factory.mktemp("cache"))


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
    library = tmp_path_factory.mktemp("layer") / "faulty_layer.so"
    source = Path(__file__).with_name("faulty_layer.c")
    subprocess.run(["cc", "-shared", "-fPIC", "-o", library, source], check=True)
    return library
