"""Training loops of torch's on the device: their numbers, their programs, and their findings."""

import copy
import io
import math
import pickle
import threading
import warnings
import zipfile
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
import torch.nn.functional as F
from torch import nn, optim
from torch.utils.checkpoint import checkpoint
from torch.utils.data import DataLoader, TensorDataset
from torch.utils.flop_counter import FlopCounterMode

from gingham.base.errors import GinghamError
from gingham.frontends.pytorch.compiling import planner
from gingham.frontends.pytorch.compiling.signatures import operator_named
from gingham.frontends.pytorch.recording.recorder import recorder
from gingham.frontends.pytorch.rules.table import RULES
from gingham.runtime.executor import Execution
from tests.helpers.harness import PAST_EARLY_CHECKS, slow
from tests.helpers.torch_harness import assert_agrees, results_on, using_torch


@pytest.fixture
def engine():
    with using_torch() as engine:
        yield engine


def network(device):
    return nn.Sequential(nn.Linear(4, 6), nn.Tanh(), nn.Linear(6, 3)).to(device)


def batch(device, size=5):
    return torch.randn(size, 4).to(device), torch.randint(3, (size,)).to(device)


def calls(engine):
    torch.cuda.synchronize()
    return engine.report.counts["calls"]


OPTIMIZERS = [
    *((x, {}) for x in "ASGD Adadelta Adafactor Adagrad Adamax NAdam RAdam Rprop Muon".split()),
    ("LBFGS", {"max_iter": 2}),
    ("RMSprop", {"centered": True, "momentum": 0.5}),
    ("Adam", {"foreach": False, "amsgrad": True}),
    ("Adam", {"fused": True, "amsgrad": True, "weight_decay": 0.1, "maximize": True}),
    ("Adam", {"foreach": True, "weight_decay": 0.1}),
    ("Adam", {"amsgrad": True, "weight_decay": 0.1, "betas": (0.0, 0.5)}),
    ("AdamW", {"fused": True}),
    ("AdamW", {"capturable": True}),
    ("SGD", {"fused": True, "momentum": 0.9, "nesterov": True, "weight_decay": 0.1}),
]


@pytest.mark.parametrize(("name", "options"), OPTIMIZERS, ids=str)
def test_an_optimizer(engine, name, options):
    def run(device):
        model, (x, y) = network(device), batch(device)
        own = {k: v for k, v in options.items() if (k, device) != ("capturable", "cpu")}
        weights = [model[0].weight] if name == "Muon" else list(model.parameters())
        optimizer = getattr(optim, name)(weights, lr=0.05, **own)

        def closure():
            optimizer.zero_grad()
            (loss := F.cross_entropy(model(x), y)).backward()
            nn.utils.clip_grad_norm_(weights, math.inf if name == "LBFGS" else 0.5)
            return loss

        return [optimizer.step(closure).item() for _ in range(3)], weights

    assert_agrees(engine, run, 5e-3 if name == "Muon" else 1e-4)  # Muon works in bfloat16.


def test_a_sparse_tensor_meets_a_dense_one_on_the_device(engine):
    def run(device):
        table = nn.Embedding(5, 2, sparse=True).to(device)
        edges = torch.sparse_coo_tensor([[0, 2, 2, 0], [1, 0, 2, 1]], torch.randn(4), (4, 3))
        edges, rows = edges.to(device), table(torch.tensor([1, 3, 3], device=device))
        loss = (edges @ rows).sin() + torch.addmm(rows[0], edges, rows, beta=2, alpha=3)
        loss.sum().backward()
        optim.SGD(table.parameters(), 0.1).step()
        return loss, table.weight, table.weight.sparse_mask(table.weight.grad).to_dense()

    assert_agrees(engine, run)


def test_sparse_gradients_stay_on_the_device_and_the_cpu_does_their_arithmetic():
    def run(device):
        table = nn.Embedding(5, 2, sparse=True).to(device)
        optimizer = optim.SparseAdam(table.parameters(), 0.1)
        for rows in ([1, 3, 3], [0, 1]):
            table(torch.tensor(rows, device=device)).square().sum().backward()
            optimizer.step()
        matrices = torch.eye(5).to_sparse(), torch.eye(5).to_sparse_csr()
        return [x.to(device) @ table.weight for x in matrices]

    with using_torch(host="allow") as engine:
        assert_agrees(engine, run)


def test_a_steady_step_compiles_nothing_whatever_its_scalars(engine):
    def run(device):
        model, (x, y) = network(device), batch(device, 64)
        optimizer = optim.AdamW(model.parameters())
        scheduler, losses = optim.lr_scheduler.OneCycleLR(optimizer, 0.1, total_steps=12), []
        for step in range(12):
            rows = slice(4 * step, 4 * step + 4)
            optimizer.zero_grad()
            scores = model(x[rows]) + torch.arange(step + 1, step + 4, device=device) % 2
            (loss := F.cross_entropy(scores, y[rows]) * (step / 8) + step).backward()
            optimizer.step()
            scheduler.step()
            losses.append(loss.item())
            counts.append((len(engine.loaded), calls(engine)))
        return losses

    counts = []
    assert_agrees(engine, run)
    assert counts[11] == (counts[3][0], counts[3][1] + 2 * 8)


@pytest.mark.parametrize("loses", [False, True])
def test_a_loss_is_read_before_its_step_ends_unless_a_launch_was_lost(monkeypatch, tmp_path, loses):
    def run(device):
        model, losses = network(device), []
        optimizer = optim.SGD(model.parameters(), 0.1)
        for _ in range(PAST_EARLY_CHECKS + 8):
            x, y = batch(device)
            optimizer.zero_grad()
            (loss := F.cross_entropy(model(x), y)).backward()
            optimizer.step()
            losses.append(loss.item())
            is_running.append(bool(engine.dispatcher._in_flight.batches))
            if loses and any(is_running) and device == "cuda":
                monkeypatch.setattr(Execution, "run_steps", lose_the_first_part)
        return losses, model.state_dict()

    def lose_the_first_part(execution, start, stop):
        if start:
            return run_steps(execution, start, stop)
        execution.device.status.expect(execution.program, 0, stop)

    monkeypatch.setattr("gingham.runtime.program.LEAST_OVERLAP", 0)
    monkeypatch.setattr("gingham.passes.packing.FEW_KERNELS", 0)
    monkeypatch.setattr("gingham.checks.budget.Budget.seconds", 0)  # A patrol's call is read whole.
    is_running, run_steps = [], Execution.run_steps
    with using_torch("cpu", cache_dir=tmp_path) as engine:
        torch.testing.assert_close(results_on("cuda", run), results_on("cpu", run))
    assert any(is_running) and bool(engine.report.findings) == loses


def test_adams_first_step_is_the_same_program_as_its_second(engine):
    model, (x, y) = network("cuda"), batch("cuda")
    optimizer = optim.Adam(model.parameters())
    for _ in range(2):
        optimizer.zero_grad()
        F.cross_entropy(model(x), y).backward()
        optimizer.step()
    assert (len(engine.loaded), calls(engine)) == (2, 4)


def test_a_loop_that_reads_nothing_repeats_one_program(engine):
    model = nn.Sequential(*(nn.Tanh() for _ in range(70)))
    total = sum(model(torch.ones(3).cuda()) for _ in range(9))
    torch.testing.assert_close(total.cpu(), 9 * model(torch.ones(3)))
    assert len(engine.loaded) <= 3 and calls(engine) == 9


@pytest.mark.parametrize("fused", [False, True])
def test_an_overflow_that_the_scaler_catches_is_no_finding(engine, fused):
    model, (x, y) = network("cuda"), batch("cuda")
    optimizer, scaler, losses = (
        optim.Adam(model.parameters(), 0.1, fused=fused),
        torch.GradScaler(init_scale=2.0**21),
        [],
    )
    for _ in range(8):
        optimizer.zero_grad()
        with torch.autocast("cuda"):
            loss = F.cross_entropy(scores := model(x), y)
        scaler.scale(loss).backward()
        losses.append(loss.item())
        scaler.unscale_(optimizer)
        nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        scaler.step(optimizer)
        scaler.update()
    assert (scores.dtype, loss.dtype) == (torch.float16, torch.float32)
    assert scaler.get_scale() < 2**21 and losses[0] == losses[1] > losses[-1]
    torch.cuda.synchronize()
    assert engine.report.findings == []
    fragments = (x.fragment(launch) for x in engine.loaded for launch in x.launches)
    assert "float64" not in {node.dtype.name for x in fragments for node in x.nodes}


class Root(nn.Module):
    def forward(self, x):
        return x.sqrt()


@pytest.mark.parametrize(
    ("value", "op", "said"), [(-1, "sqrt", "sqrt in"), (0, "div", "SqrtBackward")]
)
def test_a_finding_names_the_module_the_operation_and_the_line(engine, value, op, said):
    model = nn.Sequential(nn.Identity(), nn.Sequential(nn.Identity(), Root()))
    x = torch.full((3,), float(value), device="cuda", requires_grad=True)
    (model(x * 2) * 3).sum().backward()
    assert not math.isfinite(x.grad[0].item())
    (finding,) = engine.report.findings
    assert (finding.blame, finding.ops[0], finding.layer) == ("model", op, "1.1")
    assert finding.source == f"{__file__}:{Root.forward.__code__.co_firstlineno + 1}"
    assert said in finding.message


def test_a_wrong_rule_is_caught_by_torchs_cpu(monkeypatch, capsys):
    monkeypatch.setattr(planner, "_plans", {})
    with using_torch(host="allow") as engine:
        monkeypatch.setattr(operator_named("aten::cosh"), "rule", RULES["sinh"])
        for x in torch.randn(2, 5):
            torch.testing.assert_close(x.cuda().cosh().cpu(), x.cosh())
    assert capsys.readouterr().err.count("gingham's translation") == 1
    assert engine.report.findings == []


def test_the_script_does_not_see_the_operations_of_a_comparison(engine):
    def flops(device):
        x = torch.ones(7, 7).to(device)
        with FlopCounterMode(display=False) as counter:
            (x @ x).sum().item()
            optim.SGD([x], 1).step(lambda: setattr(x, "grad", x @ x))
        return counter.get_total_flops()

    assert_agrees(engine, flops)


def test_an_operation_without_a_rule_runs_on_the_cpu_with_one_notice(capsys):
    def run(device):
        x = torch.randn(3, 3).to(device).requires_grad_()
        values = torch.linalg.svdvals(x) + torch.linalg.svdvals(x * 2)
        values.sum().backward()
        return values, x.grad, x.detach().clone()[1].igamma_(values.detach()).isnan()

    with using_torch(host="allow") as engine:
        assert_agrees(engine, run)
    assert capsys.readouterr().err.count("torch's _linalg_svd at ") == 1
    with using_torch(), pytest.raises(GinghamError, match="GINGHAM_HOST=allow"):
        run("cuda")


def test_checkpointing_repeats_its_dropout_and_its_work(engine):
    def gradient(wrap):
        torch.manual_seed(0)
        model = nn.Sequential(network("cuda"), nn.Dropout(), nn.Tanh())
        (loss := wrap(model, batch("cuda")[0]).sum()).backward()
        loss.item()
        return model[0][0].weight.grad.cpu(), engine.loaded[-1].work

    plain, repeated = (
        gradient(nn.Module.__call__),
        gradient(lambda *x: checkpoint(*x, use_reentrant=False)),
    )
    torch.testing.assert_close(plain[0], repeated[0])
    assert repeated[1] > plain[1]


@pytest.mark.parametrize("zipped", [True, False])
def test_checkpoints_keep_their_sharing_and_obey_map_location(engine, zipped):
    x = torch.arange(6.0).cuda()
    torch.save(
        [x, x[2:].view(2, 2), nn.Parameter(x.bfloat16())],
        file := io.BytesIO(),
        _use_new_zipfile_serialization=zipped,
    )
    for place, kind in (
        (None, "gingham" if zipped else "cpu"),
        ("cpu", "cpu"),
        ("cuda:0", "gingham"),
    ):
        whole, part, parameter = torch.load(io.BytesIO(file.getvalue()), place, weights_only=zipped)
        part += 1
        assert whole.tolist() == [0, 1, 3, 4, 5, 6] and parameter.tolist() == x.tolist()
        assert {whole.device.type, parameter.device.type} == {kind}
    for copied in (copy.deepcopy(x), pickle.loads(pickle.dumps(x))):
        assert (copied.add_(1) - x).tolist() == [1] * 6


@pytest.mark.skipif(not hasattr(torch.jit, "load"), reason="this torch has no TorchScript")
@pytest.mark.filterwarnings("ignore:.*torch.jit")
def test_torchscript_is_saved_as_being_on_the_cpu(engine, tmp_path):
    x, path = torch.ones(2), tmp_path / "model.pt"
    model = torch.jit.trace(nn.Linear(2, 2).cuda(), x.cuda())
    model.bias.requires_grad_(False)
    with warnings.catch_warnings(action="error", category=UserWarning):
        torch.jit.save(model, path)
    assert [x.requires_grad for x in torch.jit.load(path).parameters()] == [True, False]
    assert b"gingham:0" not in zipfile.ZipFile(path).read("model/data.pkl")
    torch.testing.assert_close(torch.jit.load(path)(x), model(x.cuda()).cpu())


def test_moving_a_module_keeps_its_parameters_and_their_ties(engine):
    model = nn.Sequential(nn.Linear(3, 3), nn.Linear(3, 3))
    model[1].weight = weight = model[0].weight
    assert (
        model.to("mps")[1].weight is model[0].weight is weight and weight.device.type == "gingham"
    )
    assert model.cpu()[1].weight is weight and weight.is_cpu


def test_the_ways_of_asking_for_a_gpu(engine):
    x = torch.ones(2)
    with torch.device("cuda"):
        implied = torch.ones(2)
    made = [
        implied,
        x.cuda(),
        x.to(0),
        x.to(device="cuda:1"),
        x.pin_memory().to("cuda", non_blocking=True),
    ]
    made += [
        x.new_ones(2, device="cuda"),
        torch.tensor([1.0, 1], device="mps"),
        torch.cuda.FloatTensor(x),
    ]
    made += [
        x.type(torch.cuda.FloatTensor),
        x.type(implied.type()),
        nn.DataParallel(nn.Identity())(x),
    ]
    assert nn.LazyLinear(2).cuda()(implied).is_cuda
    assert all(y.is_cuda and y.device.type == "gingham" and y.tolist() == [1, 1] for y in made)
    assert "[1., 1.], device='gingham:0'" in repr(implied)
    with pytest.raises(RuntimeError, match="same device"):
        implied + x


def test_torch_cuda_answers(engine):
    start, end = (torch.cuda.Event(enable_timing=True) for _ in "ab")
    start.record()
    with torch.cuda.stream(torch.cuda.Stream()), torch.cuda.device(0):
        kept = torch.ones(1000, device="cuda") * 2
    end.record()
    assert (
        torch.cuda.is_available() and torch.cuda.device_count() == 1 and start.elapsed_time(end) > 0
    )
    assert torch.cuda.get_device_properties(0).name == engine.device.info.name
    assert kept.nbytes <= torch.cuda.memory_allocated() <= torch.cuda.max_memory_allocated()
    assert torch.cuda.memory_stats()["active_bytes.all.peak"] >= kept.nbytes
    with pytest.raises(GinghamError, match="Run the step itself"):
        torch.cuda.CUDAGraph()


def test_the_accelerator_has_the_same_random_state(engine):
    random = pytest.importorskip("torch.accelerator.random")
    assert random.get_rng_state().equal(torch.cuda.get_rng_state())


@pytest.mark.parametrize("workers", [0, slow(2)])
def test_a_compiled_model_trains_from_a_data_loader(engine, workers):
    def run(device):
        model = torch.compile(network(device), mode="reduce-overhead")
        optimizer, data = optim.SGD(model.parameters(), 0.1), TensorDataset(*batch("cpu", 12))
        for x, y in DataLoader(data, 4, shuffle=True, num_workers=workers, pin_memory=True):
            F.cross_entropy(model(x.to(device)), y.to(device)).backward()
            optimizer.step()
        return model.state_dict()

    assert_agrees(engine, run)


def test_second_derivatives_and_functorch(engine):
    def run(device):
        model, (x, _) = network(device), batch(device)
        (slope,) = torch.autograd.grad(model(x.requires_grad_()).sum(), x, create_graph=True)
        slope.norm().backward()
        return model[0].weight.grad, torch.vmap(torch.func.grad(lambda y: model(y).sum()))(
            x.detach()
        )

    assert_agrees(engine, run)


def test_an_error_in_the_backward_pass_is_pythons(engine):
    x = torch.ones(2, device="cuda", requires_grad=True)
    (y := x * 2).register_hook(lambda _: 1 / 0)
    with pytest.raises(ZeroDivisionError):
        y.sum().backward()
    assert results_on("cuda", lambda _: y.sum()) == [4]


@pytest.mark.parametrize("in_a_thread", [False, True])
def test_a_backward_pass_stays_on_its_thread_so_that_its_order_repeats(in_a_thread, monkeypatch):
    def train():
        layer = nn.utils.parametrizations.weight_norm(nn.Linear(3, 2)).cuda()
        layer(torch.ones(4, 3).cuda()).sum().backward()
        return threading.get_ident()

    threads, record = set(), recorder.record
    monkeypatch.setattr(
        recorder, "record", lambda *x: threads.add(threading.get_ident()) or record(*x)
    )
    with using_torch(host="never"), ThreadPoolExecutor() as pool:
        assert {pool.submit(train).result() if in_a_thread else train()} == threads


def test_a_line_stays_the_same_place_once_python_has_specialised_its_calls():
    def step(x):
        return sum(y.sin() for y in [x]).cpu()

    with using_torch(host="never") as engine:
        for _ in range(20):
            step(torch.ones(3).cuda())
    assert len(engine.loaded) == 1
