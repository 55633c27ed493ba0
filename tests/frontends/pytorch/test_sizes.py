"""Sizes that change from step to step."""

import functools
import gc
import random
import re
import warnings
import weakref

import pytest
import torch
import torch.nn.functional as F
from torch.nn.utils import rnn

from gingham.base.garbage import uncollected
from gingham.checks import inspector
from gingham.frontends.pytorch.compiling import planner, predictions
from gingham.graph.sizes import ALWAYS_SERVED
from tests.helpers.faulty_driver import editing_source
from tests.helpers.harness import assert_no_alarm, slow
from tests.helpers.sized_cases import CASES, weights, with_gradient
from tests.helpers.torch_harness import HOST, assert_agrees, using_torch

TEACHING = [(11, 18), (14, 23), (21, 10), (30, 13)]
EDGES = [2, 3, 5, 13, 15, 16, 17, 31, 32, 33, 63, 64, 65]


def check(engine, function, sizes, dtype=torch.float32, tolerance=2e-3):
    """Gives how many programs each size has needed."""
    counts = []
    for n, m in sizes:
        x, before = torch.randn(3, n, m, 8).to(dtype), len(engine.loaded)
        with assert_no_alarm(engine):
            got = [y.cpu() for y in with_gradient(function, x.cuda())]
        want = list(with_gradient(function, x))
        torch.testing.assert_close(got, want, rtol=tolerance, atol=tolerance)
        counts.append(len(engine.loaded) - before)
    return counts


@pytest.mark.parametrize("limits", [slow(x) for x in ("cpu", "gpu", "vulkan", "plain webgpu")])
@pytest.mark.parametrize("name", CASES)
def test_each_kind_of_operation_serves_new_sizes(name, limits):
    chance = random.Random(name)
    torch.manual_seed(0)
    with using_torch(limits, host="never") as engine:
        edges = [*(chance.sample(EDGES, 2) for _ in range(3)), (1, 12), (13, 1)]
        counts = check(engine, CASES[name], [*TEACHING, (19, 22), (29, 16), (23, 12), *edges])
    assert not any(counts[len(TEACHING) : -len(edges)])


@pytest.mark.slow
@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
@pytest.mark.parametrize("name", ["products", "attention", "causal attention", "strided"])
def test_matrix_units_serve_new_sizes(name, dtype):
    torch.manual_seed(0)
    with using_torch("emulated units", host="never") as engine:
        sizes = [(40, 70), (51, 90), (75, 47), (64, 64), (65, 63), (47, 81)]
        counts = check(engine, CASES[name], sizes, dtype, 64 * torch.finfo(dtype).eps)
    assert not counts[-1]


LINKS = [
    lambda x: (x * x[:, :1] + 1).tanh(),
    lambda x: x - x.mean(2, keepdim=True),
    lambda x: x.softmax(1),
    lambda x: x.transpose(1, 2),
    lambda x: torch.cat([x, x[:, :1] * 2], 1),
    lambda x: x[:, :, 1:],
    lambda x: x[:, ::2],
    lambda x: x.flip(1).cumsum(2) / 4,
    lambda x: F.pad(x, (0, 0, 1, 2)),
    lambda x: (x @ x.mT / 8).softmax(-1) @ x,
    lambda x: x.reshape(3, 1, -1, 8).repeat(1, 2, 1, 1),
    lambda x: F.layer_norm(x + weights(x, 8), [8]),
]
AWKWARD = [0, 1, 2, 3, 7, 13, 15, 16, 17, 31, 32, 33, 64, 67]


@pytest.mark.parametrize(
    ("limits", "seed"),
    [(HOST, 0), ("gpu", 1), *(slow(x, n) for n in range(2, 14) for x in ("cpu", "gpu", "vulkan"))],
    ids=str,
)
def test_random_chains_are_right_at_awkward_sizes(limits, seed):
    chance = random.Random(seed)
    torch.manual_seed(seed)
    links = chance.sample(LINKS, 2 if seed < 2 else 5)
    sizes = [*TEACHING[:2], *(chance.sample(AWKWARD, 2) for _ in range(4 if seed < 2 else 10))]
    with using_torch(limits, host="never") as engine:
        check(engine, lambda x: functools.reduce(lambda y, f: f(y), links, x), sizes)


@pytest.mark.parametrize("name", ["products", *map(slow, ["linear", "softmax", "attention"])])
def test_a_size_of_one_needs_no_program_of_its_own(name):
    torch.manual_seed(0)
    with using_torch("gpu", host="never") as engine:
        counts = check(engine, CASES[name], [*TEACHING[:2], (1, 12), (13, 1), (1, 1), (1, 7)])
    assert not any(counts[2:])


def test_one_row_is_assigned_by_the_program_for_several():
    def assigned(x, rows):
        x[rows] = x[rows - 1] * 2
        return x.cpu()

    with using_torch(host="never") as engine:
        for count in (3, 5, 1, 4, 1):
            x, rows = torch.randn(9, 4), torch.randperm(9)[:count]
            torch.testing.assert_close(assigned(x.cuda(), rows.cuda()), assigned(x, rows))
    assert len(engine.loaded) == 2


@pytest.mark.parametrize("ceil_mode", [False, True])
@pytest.mark.parametrize(
    ("window", "stride", "padding"), [(2, 2, 0), (3, 2, 1), (5, 3, 2), (2, 7, 1)]
)
def test_a_stride_is_planned_at_new_sizes_without_a_rehearsal(
    window, stride, padding, ceil_mode, monkeypatch
):
    def check_shapes(sizes):
        for size in sizes:
            x = torch.ones(1, 2, *size)
            inputs = x.cuda().requires_grad_(), x
            got, want = (F.avg_pool2d(y, window, stride, padding, ceil_mode) for y in inputs)
            assert got.shape == want.shape
            assert torch.autograd.grad(got, inputs[0], got)[0].cpu().shape == x.shape

    with using_torch(check="off"):
        check_shapes([(61, 90), (83, 131), (100, 75), (127, 58)])
        for module in () if ceil_mode else (planner, predictions):  # Its rule asks for remainders.
            monkeypatch.setattr(module, "rehearse", None)
        check_shapes((n, 300 - 2 * n) for n in range(62, 78))


@pytest.mark.parametrize("stride", [9, 16, 32])
def test_a_long_stride_is_not_taken_for_a_shorter_one(stride):
    edge = 4 * stride
    with using_torch(check="off"):
        for n in (edge - 1, edge + 6, *range(edge, edge + 6)):
            x = torch.randn(1, 1, 3, n)
            got, want = (F.avg_pool2d(y, (1, stride)) for y in (x.cuda(), x))
            torch.testing.assert_close(got.cpu(), want)


def test_a_size_past_the_range_gets_another_program():
    with using_torch("cpu", host="never") as engine:
        for n in (5, 7, 2, ALWAYS_SERVED, ALWAYS_SERVED + 1):
            x, before = torch.randint(1, 10, [n]).float(), len(engine.loaded)
            assert x.cuda().square().sum().item() == x.square().sum().item()
            assert (len(engine.loaded) > before) == (n not in (2, ALWAYS_SERVED))


def wrong_cosine(condition):
    def edit(text):
        table = re.search(r"vz\d+ = (in\d+)\[0\]", text)
        return text.replace("= cos(", f"= {table[1]}[0] {condition} ? 2 : cos(") if table else text

    return editing_source(edit)


@pytest.mark.parametrize(
    "condition", ["% 16 == 0", *map(slow, ["% 16 == 15", "% 4 == 2", "< 8"]), "> 200", "== 1"]
)
def test_a_kernel_that_is_wrong_only_at_some_sizes_is_repaired(condition, tmp_path):
    with using_torch("cpu", wrong_cosine(condition), cache_dir=tmp_path, host="never") as engine:
        for n in (37, 45, 51, 53, 41, 48, 47, 128, 50, 5, 1, 301):
            x = torch.randn(n)
            torch.testing.assert_close(x.cuda().cos().cpu(), x.cos())
    assert [(x.blame, x.repair) for x in engine.report.findings] == [("device", "own cos")]


@pytest.mark.slow
@pytest.mark.parametrize("mode", ["twice", "strict"])
def test_changing_sizes_give_the_same_bits_in_each_mode(mode):
    def run(**settings):
        torch.manual_seed(0)
        with using_torch("gpu", host="never", **settings) as engine, assert_no_alarm(engine):
            inputs = [torch.randn(3, n, m, 8).cuda() for n, m in TEACHING * 2]
            return [[y.cpu() for y in with_gradient(CASES["gathered"], x)] for x in inputs]

    torch.testing.assert_close(run(check=mode), run(), rtol=0, atol=0)


@pytest.mark.slow
def test_memory_stays_bounded_over_thousands_of_shapes(monkeypatch):
    def hold_after(count):
        for _ in range(count):
            x = torch.ones(chance.randint(50, 500), chance.randint(50, 500))
            assert (x.cuda() * 2).sum().item() == 2 * x.numel()
        gc.collect()
        return len(gc.get_objects()), engine.device.pool.reserved, len(engine.loaded)

    monkeypatch.setattr("gingham.frontends.pytorch.compiling.planner.MOST_PLANS", 64)
    chance = random.Random(0)
    with using_torch("cpu", host="never") as engine:
        early, late = hold_after(1000), hold_after(3000)
    assert late[0] - early[0] < 20_000 and late[1] < 64 << 20 and late[2] <= 4


NUMBERS = {
    "roll": lambda x, n: x.roll(n, 1),
    "diagonal": lambda x, n: x.triu(n),
    "delta": lambda x, n: F.huber_loss(x, x * 3, delta=n / 4),
    "scale": lambda x, n: F.scaled_dot_product_attention(*[x[None, None]] * 3, scale=1 / n),
    "eps": lambda x, n: F.layer_norm(x, [16], eps=n / 100),
}


@pytest.mark.parametrize("name", NUMBERS)
def test_a_number_that_changes_recompiles_once_at_most(name):
    x = torch.randn(16, 16)
    with using_torch(host="never") as engine:
        for n in (4, 2, 0, 3, 5, 6) if name == "diagonal" else range(2, 7):
            torch.testing.assert_close(NUMBERS[name](x.cuda(), n).cpu(), NUMBERS[name](x, n))
    assert len(engine.loaded) <= 2


def test_an_inner_loop_does_not_earn_a_program_for_each_batch():
    with using_torch(check="off") as engine:
        for n in range(5, 15):
            x = torch.ones(n).cuda()
            assert [(x * 2).sum().item() for _ in range(6)] == [2 * n] * 6
    assert len(engine.loaded) <= 3


@pytest.mark.parametrize(
    "total", [slow(sum), lambda steps: torch.cat(steps).sum()], ids=["sum", "cat"]
)
def test_episodes_of_any_length_take_the_same_programs(total):
    def gradient(device, length):
        w = torch.ones(3).to(device).requires_grad_()
        steps = [(w * (n + 0.5)).sin().sum(0, keepdim=True) for n in range(length)]
        total(steps).backward()
        return w.grad.cpu()

    with using_torch(check="off") as engine:
        for length in (12, 31, 21, 45, 26, 35, 18, 41, 0, *range(10, 80, 7)):
            if length:
                torch.testing.assert_close(gradient("cuda", length), gradient("cpu", length))
            else:
                engine.loaded.clear()
    assert len(engine.loaded) <= 2


@pytest.mark.parametrize("how", ["sum", "mean", "amax"])
@pytest.mark.parametrize(("dim", "places"), [(0, (7, 1, 1)), (1, (3, 7, 1)), (2, (1, 1, 7))])
def test_a_scatter_with_an_expanded_index_moves_whole_rows(dim, places, how):
    def run(device):
        x, shape = torch.randn(3, 5, 4), [7 if a == dim else n for a, n in enumerate((3, 5, 4))]
        index = torch.randint(x.shape[dim], places).to(device).expand(shape)
        updates = torch.randn(shape).to(device)
        return x.to(device).scatter_reduce(dim, index, updates, how, include_self=False)

    with using_torch(host="never", check="off") as engine:
        assert_agrees(engine, run)


def test_a_mask_in_a_result_costs_no_audit_and_an_overflow_is_still_explained():
    def masked(x):
        return (x.sum(1) @ x).exp().masked_fill(x[0] > 0, -torch.inf).cpu()

    with using_torch("cpu", host="never") as engine:
        counts, x = engine.report.counts, torch.tensor([[1.0, -1, -2]] * 3)
        assert torch.equal(masked(x.cuda()).isinf(), masked(x).isinf())
        assert counts["calls replayed"] == 1 and not engine.report.findings
        (x.cuda() * -100).exp().cpu()
    assert [x.blame for x in engine.report.findings] == ["model"]


@pytest.mark.parametrize("function", [torch.unique, torch.unique_consecutive])
@pytest.mark.parametrize("dim", [None, 0, -2])
@pytest.mark.parametrize("dtype", [torch.int64, torch.float32, torch.bool])
def test_distinct_values_are_found_on_the_device(function, dim, dtype):
    torch.manual_seed(0)
    with using_torch(host="never", check="off"):
        for shape in [(1, 1, 1), (4, 2, 2), *([(2, 19, 2)] if dim else [(19, 2, 1)])]:
            x = torch.randint(-1, 1, shape).to(dtype)
            got, want = (
                function(y, return_inverse=True, return_counts=True, dim=dim) for y in (x.cuda(), x)
            )
            torch.testing.assert_close([y.cpu() for y in got], list(want))


@pytest.mark.parametrize("batch_first", [False, True])
def test_packing_takes_the_same_programs_for_any_lengths(batch_first):
    def repadded(x, lengths):
        packed = rnn.pack_padded_sequence(x, lengths, batch_first, enforce_sorted=False)
        return packed.data, rnn.pad_packed_sequence(packed, batch_first, -2.0, 9)[0]

    torch.manual_seed(0)
    with using_torch(check="off", host="never") as engine:
        for step in range(24):
            if step == 12:
                engine.loaded.clear()
            x, f = (
                torch.randn(9, 9, 2),
                functools.partial(repadded, lengths=torch.randint(1, 10, [9])),
            )
            got, want = ([z.cpu() for z in with_gradient(f, y)] for y in (x.cuda(), x))
            torch.testing.assert_close(got, want)
        with pytest.raises(RuntimeError, match="sorted in decreasing order"):
            rnn.pack_padded_sequence(x.cuda(), range(1, 10))
    assert not engine.loaded


def test_new_sizes_do_not_repeat_the_scripts_warnings():
    with using_torch(check="off"), warnings.catch_warnings(record=True, action="default") as shown:
        for n in (21, 34, 27, 39, 45, 51, 23, 30, 37, 43):
            if n == 23:
                shown.clear()
            warnings.warn("once", stacklevel=1)
            F.avg_pool2d(torch.ones(1, 2, n, 9).cuda(), 2).sum().item()
    assert not shown


def test_an_empty_image_is_normalised_on_the_device():
    with using_torch(host="never") as engine:
        check(engine, lambda x: F.group_norm(x.permute(0, 3, 1, 2), 2), [(0, 5)])


def test_a_size_that_moves_late_leaves_the_other_kernels_as_they_are():
    with using_torch(check="off") as engine:
        for n, m in (20, 9), (27, 9), (23, 5):
            x, y = torch.randn(n), torch.randn(m)
            got = x.cuda().cumsum(0).sin(), y.cuda() @ y.cuda()
            torch.testing.assert_close([z.cpu() for z in got], [x.cumsum(0).sin(), y @ y])
    _, before, after = ({x.kernel.watched for x in program.launches} for program in engine.loaded)
    assert before & after and before != after


def test_larger_scratch_leaves_the_other_idle_buffers_alone(monkeypatch):
    monkeypatch.setattr("gingham.engine.engine.MUCH_SCRATCH", 0)
    with using_torch(check="off") as engine:
        for n in 20, 30, 24, 100:
            x = torch.ones(n, n).cuda()
            idle = engine.device.pool.take(12_345 * 16).buffer
            assert ((x @ x) @ x).sum().item() == n**4
        assert engine.device.pool.take(12_345 * 16).buffer is idle


NEEDING_LENGTH = {
    "kthvalue": lambda x: x.kthvalue(12, 1)[0],
    "gather": lambda x: x.gather(1, (torch.arange(12) % 2).to(x.device).view(1, 1, 12, 1)),
    "topk": lambda x: x.topk(16, 2, largest=False)[0],
}


@pytest.mark.parametrize("name", ["gather", *map(slow, ["kthvalue", "topk"])])
def test_no_audit_tries_a_size_that_is_too_short_for_an_operation(name):
    torch.manual_seed(0)
    with using_torch("gpu", host="never") as engine:
        check(engine, NEEDING_LENGTH[name], [(41, 58), (54, 83)])
    assert engine.loaded[-1].is_general and not engine.loaded[-1].serves([6, 6])


def test_a_program_with_strides_is_audited_at_edge_sizes(monkeypatch):
    tried, edges = [], inspector.calls_at_edges
    monkeypatch.setattr(
        inspector, "calls_at_edges", lambda x: (tried.append(y.sizes) or y for y in edges(x))
    )
    with using_torch("cpu", host="never") as engine, assert_no_alarm(engine):
        for n in (97, 140):
            x = torch.randn(1, 1, n)
            got, want = (F.avg_pool1d(F.avg_pool1d(y, 3), 4) for y in (x.cuda(), x))
            torch.testing.assert_close(got.cpu(), want)
    assert len(tried) == 4 and all(12 * a <= 3 * b <= c for a, b, c in tried)


def test_padding_by_nothing_or_by_one_needs_no_program_of_its_own():
    with using_torch(host="never") as engine:
        for step, (n, m) in enumerate([(21, 30), (34, 47), (16, 20), (27, 18), (23, 32), (40, 13)]):
            x = torch.randn(2, n, m)
            pad = functools.partial(F.pad, pad=(0, -m % 4, n % 2, 1))
            got, want = ([z.cpu() for z in with_gradient(pad, y)] for y in (x.cuda(), x))
            torch.testing.assert_close(got, want)
            if step == 2:
                engine.loaded.clear()
    assert not engine.loaded


@pytest.mark.parametrize("extent", [5, 150])
@pytest.mark.parametrize("window", [1, 3])
@pytest.mark.parametrize("last", ["", "x", "w", "xw"])
def test_a_convolution_of_any_size_lays_out_its_result_as_torch_does(extent, window, last):
    given = {"x": torch.ones(2, 4, extent, extent), "w": torch.ones(3, 4, window, window)}
    x, w = (y.to(memory_format=torch.channels_last) if k in last else y for k, y in given.items())
    with using_torch(host="never"):
        assert F.conv2d(x.cuda(), w.cuda()).stride() == F.conv2d(x, w).stride()


def test_evaluating_a_batch_norm_takes_one_program_for_small_and_large_images():
    def normalised(x):
        return F.batch_norm(x.permute(0, 3, 1, 2), weights(x, 8), weights(x, 8) + 1)

    with using_torch(host="never") as engine:
        counts = check(engine, normalised, [(41, 30), (54, 47), (23, 12), (70, 63)])
    assert counts[2:] == [0, 0]


def test_a_failed_rehearsal_keeps_none_of_the_scripts_tensors_alive():
    def inverted():
        x = torch.eye(3).repeat(29, 1, 1).cuda()
        torch.linalg.inv(x)  # Pivots of 0 are tried first, and torch refuses them.
        return weakref.ref(x)

    with using_torch(host="never"), uncollected():
        torch.linalg.inv(torch.eye(4).cuda())
        assert inverted()() is None


def test_a_size_that_must_stay_long_does_not_keep_the_others_from_their_edges(tmp_path):
    fault = wrong_cosine("% 16 == 15")
    with using_torch("cpu", fault, cache_dir=tmp_path, host="never") as engine:
        for n, m in (37, 700), (45, 901):
            x, y = torch.randn(n), torch.randn(m)
            got = x.cuda().cos() + y.cuda()[600]
            torch.testing.assert_close(got.cpu(), x.cos() + y[600])
    assert [(x.blame, x.repair) for x in engine.report.findings] == [("device", "own cos")]


def test_a_kernel_that_outlives_a_wrong_guess_is_not_audited_at_the_same_edges_again(tmp_path):
    def trials_for(n, m):
        before, x, y = engine.report.counts["kernels audited"], torch.randn(n), torch.randn(m)
        torch.testing.assert_close(work(x.cuda(), y.cuda()).cpu(), work(x, y))
        return engine.report.counts["kernels audited"] - before

    def work(x, y):
        return x.softmax(0).cumsum(0).softmax(0).amax() + y.sum()

    with using_torch("cpu", cache_dir=tmp_path, host="never") as engine:
        trials = [trials_for(n, m) for n, m in [(37, 37), (45, 45), (41, 53)]]
    assert [x.is_general for x in engine.loaded[-2:]] == [True, True]
    assert trials[2] < trials[1] / 2
