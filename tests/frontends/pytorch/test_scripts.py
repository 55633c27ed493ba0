"""Scripts of torch's under gingham's commands, each in a process of its own."""

import json

import numpy as np
import pytest

from tests.helpers.faults import SQRT
from tests.helpers.harness import OPTIMISED, PROGRAMS, PROJECT, gingham, require, run_python, slow

TRAINING = PROGRAMS / "train_torch.py"
EXAMPLE = PROJECT / "examples/pytorch_cnn.py"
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


@pytest.mark.parametrize("launcher", [("-m", "gingham", "run"), ()])
def test_a_bad_index_that_is_never_read_fails_the_script_and_spares_its_files(tmp_path, launcher):
    text = """if True:
        import sys, torch
        log = open("log", "w")
        log.write("not flushed")
        torch.ones(3).cuda()[torch.ones(1).cuda().mul(5).long()]
        sys.exit(0)
    """
    settings = {"GINGHAM_DEVICE": "host", "GINGHAM_TORCH": "on"}
    outcome = run_python(tmp_path, *launcher, script(tmp_path, text), **settings)
    assert outcome.status and "IndexError" in outcome.stderr and "script.py:5)" in outcome.stderr
    assert (tmp_path / "log").read_text() == "not flushed"


def test_a_loaders_worker_and_a_library_that_would_load_cuda(tmp_path):
    (tmp_path / "bitsandbytes.py").write_text("import torch\nassert not torch.cuda.is_available()")
    text = """if True:
        import bitsandbytes, pytest, torch
        from torch.utils.data import DataLoader
        assert torch.cuda.is_available()
        rows = list(torch.ones(4, 2).cuda())
        for size in (None, 2):
            with pytest.raises(Exception, match="num_workers=0"):
                list(DataLoader(rows, size, num_workers=1, timeout=60))
        (queue := torch.multiprocessing.Queue()).put(rows[0])
        with pytest.raises(Exception, match="cannot share"):
            queue.get(timeout=60)
    """
    outcome = gingham(tmp_path, "run", script(tmp_path, text), GINGHAM_DEVICE="host")
    assert outcome.status == 0, outcome.stderr


@pytest.mark.slow
def test_a_spawned_worker_may_yield_tensors_on_the_device(tmp_path):
    text = """if True:
        import torch
        class Rows(torch.utils.data.Dataset):
            __len__ = lambda self: 2
            __getitem__ = lambda self, n: torch.ones(2).cuda() * n
        if __name__ == "__main__":
            options = {"num_workers": 1, "multiprocessing_context": "spawn", "timeout": 100}
            (batch,) = torch.utils.data.DataLoader(Rows(), 2, **options)
            print([batch.is_cuda + 0, *batch.flatten().tolist()])
    """
    outcome = gingham(tmp_path, "run", script(tmp_path, text), GINGHAM_DEVICE="host")
    assert outcome.numbers.tolist() == [1, 0, 0, 1, 1], outcome.stderr


def test_torch_is_left_alone_if_asked_and_never_loaded_unasked(tmp_path):
    text = "import sys\nassert 'torch' not in sys.modules\nimport torch\nprint(hasattr(torch, 'gingham'))"
    assert gingham(tmp_path, "run", script(tmp_path, text), GINGHAM_TORCH="off").stdout == "False\n"
