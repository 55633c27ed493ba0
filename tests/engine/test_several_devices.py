"""Several devices in one process, and several processes."""

import functools
import json
import random
import socket
import sys

import numpy as np
import pytest

from gingham.base.dtypes import F32
from gingham.graph.lowering import collectives
from gingham.graph.nodes import Exchange, Graph, Node, Parameter
from gingham.graph.tensor import Tensor
from gingham.passes.stages import Communication, cut_into_stages
from tests.helpers.faults import SQRT
from tests.helpers.harness import PROGRAMS, needs, require, run_python
from tests.programs import sharded


def test_sharded_programs_agree_with_the_cpu_on_devices_of_different_makes(tmp_path):
    require("vulkan")
    devices = "opencl:0,webgpu:0,vulkan:0,host"
    outcome = run_python(tmp_path, PROGRAMS / "sharded.py", GINGHAM_DEVICE=devices)
    assert outcome.stdout.split() == list(sharded.CASES), outcome.stderr
    assert outcome.findings == []
    assert {x["api"] for x in outcome.report["devices"]} == {"opencl", "webgpu", "vulkan", "host"}


@pytest.mark.parametrize("seed", range(5))
def test_gradients_travel_together(seed):
    """As in backpropagation through layers that each need a sum over the whole batch."""

    def total(x):
        return collectives.all_reduce([x], [[0, 1]], lambda a, b: [a + b])[0]

    layers = random.Random(seed).randint(2, 30)
    x = start = Tensor(Node(Parameter(0), (), F32, 6), (6,))
    gradients = []
    for _ in range(layers):
        gradients.append(total(x * x).node)
        x = x - total(x)
    stages = cut_into_stages(Graph([start.node], gradients)).stages
    exchanges = [x for stage in stages if isinstance(stage, Communication) for x in stage.nodes]
    assert all(isinstance(x.op, Exchange) for x in exchanges)
    assert [x.operands[0].size for x in exchanges] == [6] * (layers - 1) + [6 * layers]


DRIFTING = """
import sys, jax, numpy as np
from jax.sharding import Mesh, NamedSharding, PartitionSpec as P
from gingham.engine import local

mesh = Mesh(np.array(jax.devices()), "i")
weights = jax.device_put(np.ones(4, "f4"), NamedSharding(mesh, P()))
rows = jax.device_put(np.ones((6, 4), "f4"), NamedSharding(mesh, P("i")))
step = jax.jit(lambda weights, rows: weights + rows.mean(0))
engine = local.engine(0)
healthy = engine.call

def slip(executable, arguments):
    results = healthy(executable, arguments)
    if len(arguments) > 1:
        engine.call = healthy
        return [engine.upload(np.full(4, 99, "f4"))]
    return results

for call in range(1, 9):
    if call == int(sys.argv[1]):
        engine.call = slip
    weights = step(weights, rows)
print([shard.data.tolist()[0] for shard in weights.addressable_shards])
"""


@pytest.mark.parametrize(
    ("devices", "call", "reason"),
    [(3, 6, "it is outvoted"), (2, 8, "change under audit"), (2, 6, "Nothing shows which")],
)
def test_a_replica_that_goes_wrong_is_named(tmp_path, devices, call, reason):
    chosen = ",".join(["host", *["opencl:0"] * (devices - 1)])
    outcome = run_python(tmp_path, "-c", DRIFTING, call, GINGHAM_DEVICE=chosen)
    (finding,) = outcome.findings
    assert reason in finding["message"] and "agreed after call 4" in finding["message"]
    assert len(set(outcome.numbers)) == 1
    if "Nothing" not in reason:
        assert (finding["device"], outcome.numbers[0]) == ("host:0", 9)


def two_processes(folder, *arguments, second=(), **variables):
    """`second` holds variables for process 1 alone."""
    with socket.socket() as free:
        free.bind(("127.0.0.1", 0))
        program = [PROGRAMS / "train_cnn.py", f"127.0.0.1:{free.getsockname()[1]}", *arguments]
    launcher = ["mpirun", "--allow-run-as-root", "--oversubscribe", "--bind-to", "none"]
    launcher += ["-n", "1", sys.executable, *program, ":", "-n", "1", "env", *second]
    return run_python(folder, *program, launcher=launcher, GINGHAM_HOST="never", **variables)


@needs("mpirun")
@pytest.mark.slow
def test_two_processes(tmp_path, layer):
    """One story, so that the kernels are built once."""
    single = run_python(tmp_path, PROGRAMS / "train_cnn.py", JAX_PLATFORMS="cpu").numbers
    faulty = {"OPENCL_LAYERS": layer, "FAULT_NEW_DRIVER": 1, **SQRT}
    job = functools.partial(two_processes, tmp_path, second=[f"{k}={x}" for k, x in faulty.items()])

    whole = job()
    np.testing.assert_allclose(whole.numbers, single, rtol=1e-4)
    (finding,) = json.loads((tmp_path / "report.1.json").read_text())["findings"]
    assert (finding["device"], finding["repair"]) == ("process 1, opencl:0", "own sqrt")
    assert whole.findings == []

    killed = job("kill")
    assert killed.status != 0 and killed.stdout == ""
    np.testing.assert_allclose(job().numbers, single[2:], rtol=1e-4)


@pytest.mark.slow
@needs("mpirun")
def test_a_process_that_leaves_early_is_an_error_in_the_others(tmp_path):
    outcome = two_processes(tmp_path, "leave")
    assert outcome.status != 0 and "Process 1 has left the job" in outcome.stderr
