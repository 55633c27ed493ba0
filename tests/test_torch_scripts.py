"""Scripts of torch's under gingham's commands, each in a process of its own."""

import json
from pathlib import Path

import numpy as np
import pytest
from faults import SQRT
from harness import OPTIMISED, gingham, require, run_python, slow

TRAINING = Path(__file__).with_name("train_torch.py")
EXAMPLE = Path(__file__).parents[1] / "examples/pytorch_cnn.py"
NO_GPU = {"CUDA_VISIBLE_DEVICES": ""}


@pytest.fixture(scope="module")
def expected(tmp_path_factory):
    return run_python(tmp_path_factory.mktemp("cpu"), TRAINING, **NO_GPU).numbers


def script(folder, text):
    (path := folder / "script.py").write_text(text)
    return path


@pytest.mark.parametrize("device", ["opencl", slow("vulkan"), slow("webgpu")])
def test_a_script_trains_and_its_checkpoint_opens_in_plain_torch(tmp_path, expected, device):
    require(device)
    outcome = gingham(
        tmp_path, "run", TRAINING, "model.pt", GINGHAM_DEVICE=device, GINGHAM_HOST="never"
    )
    np.testing.assert_allclose(outcome.numbers, expected, 1e-4)
    assert outcome.findings == [] and outcome.report["counts"]["programs compared with torch"]
    code = "import torch; print(torch.load('model.pt')['head.bias'].numpy().tolist())"
    assert run_python(tmp_path, "-c", code, **NO_GPU).numbers.shape == (9,)


@pytest.mark.parametrize("device", ["host", slow("opencl")])
def test_the_example_learns(tmp_path, device):
    outcome = gingham(tmp_path, "run", EXAMPLE, "1", GINGHAM_DEVICE=device, **OPTIMISED)
    assert float(outcome.stdout.split()[-1].rstrip("%")) > 70, outcome.stderr
    assert outcome.findings == [] and outcome.report["counts"]["calls"] >= 23


@pytest.mark.slow
def test_two_processes_train_to_the_losses_of_one(tmp_path, expected):
    torchrun = "-m", "torch.distributed.run", "--standalone", "--nproc-per-node", "2"
    outcome = gingham(tmp_path, "run", *torchrun, TRAINING, GINGHAM_HOST="never")
    np.testing.assert_allclose(outcome.numbers, expected, 1e-4)
    assert json.loads((tmp_path / "report.1.json").read_text())["counts"]["calls"]


@pytest.mark.slow
def test_a_faulty_driver_is_repaired_and_bundled(tmp_path, expected, layer):
    faulty = SQRT | {"OPENCL_LAYERS": str(layer)}
    outcome = gingham(tmp_path, "run", TRAINING, **faulty)
    np.testing.assert_allclose(outcome.numbers, expected, 1e-4)
    assert outcome.findings[0]["blame"] == "device" and "sqrt" in outcome.findings[0]["ops"]
    assert gingham(tmp_path, "bundle", TRAINING, **faulty).status == 0


@pytest.mark.slow
def test_compare_and_the_profiler(tmp_path):
    verdict = json.loads(gingham(tmp_path, "compare", "--json", TRAINING).stdout)
    assert verdict["agree"] and sum(verdict["calls"].values()) >= 5
    assert "gru" in gingham(tmp_path, "run", "--profile", TRAINING).stderr


@pytest.mark.slow
def test_a_signal_at_any_moment_leaves_the_script_running(tmp_path):
    text = """if True:
        import random, signal, torch
        model = torch.nn.Sequential(*(torch.nn.Linear(2, 2) for _ in range(9))).cuda()
        signal.signal(signal.SIGALRM, signal.default_int_handler)
        for _ in range(200):
            try:
                model.zero_grad()
                model(x := torch.ones(2, device="cuda")).sum().backward()
                signal.setitimer(signal.ITIMER_REAL, random.uniform(1e-5, 2e-3))
                while True:
                    model.zero_grad()
                    model(x).sum().backward()
            except KeyboardInterrupt:
                pass
        print([(x.sum() + model(x).sum() * 0).item()])
    """
    outcome = gingham(tmp_path, "run", script(tmp_path, text), GINGHAM_DEVICE="host")
    assert outcome.numbers == [2]


def test_a_bad_index_that_is_never_read_fails_the_script(tmp_path):
    text = "import torch\ntorch.ones(3).cuda()[torch.tensor([5]).cuda()]"
    outcome = gingham(tmp_path, "run", script(tmp_path, text), GINGHAM_DEVICE="host")
    assert outcome.status == 1 and "script.py:2)" in outcome.stderr


def test_torch_is_left_alone_if_asked_and_never_loaded_unasked(tmp_path):
    text = "import sys\nassert 'torch' not in sys.modules\nimport torch\nprint(hasattr(torch, 'gingham'))"
    assert gingham(tmp_path, "run", script(tmp_path, text), GINGHAM_TORCH="off").stdout == "False\n"
