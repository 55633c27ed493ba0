"""Where a shortcut of gingham's could give another answer than torch, and the comparison that looks for one."""

import copy
import io
import math
import pickle

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torch import func, nn, optim
from torch.autograd import forward_ad
from torch.autograd.functional import jacobian
from torch.nn.attention import SDPBackend, sdpa_kernel

from gingham.cli.script import summary
from gingham.frontends.pytorch import private
from gingham.frontends.pytorch.comparing import comparison, replay, samples
from gingham.frontends.pytorch.compiling import planner, programs
from gingham.frontends.pytorch.compiling.signatures import operator_named
from gingham.frontends.pytorch.rules.table import RULES
from gingham.runtime.report import OPERATIONS_COMPARED, PROGRAMS_UNFUSED
from tests.helpers.torch_harness import assert_agrees, using_torch, with_gradients

attend = F.scaled_dot_product_attention


@pytest.fixture(scope="module")
def engine():
    with using_torch() as engine:
        yield engine


# Derivatives


class SelfAttention(nn.Linear):
    def forward(self, x):
        y = super().forward(x)[None]
        return attend(y, y, y * 2, torch.ones(2, 2, dtype=bool, device=x.device).tril(-1))


def penalty(f, x, weights):
    (slope,) = torch.autograd.grad(f(x.requires_grad_()).square().sum(), x, create_graph=True)
    return torch.autograd.grad(slope.square().sum(), [x, *weights])


def tangent(f, x, _):
    with forward_ad.dual_level():
        return forward_ad.unpack_dual(f(forward_ad.make_dual(x, x.sin()))).tangent


def each(f, x, _):
    """The CPU has no vmap for a recurrent layer."""
    xs, slope = torch.stack([x, x * 2]), func.grad(lambda y: f(y).square().sum())
    return torch.stack([*map(slope, xs)]) if x.is_cpu else func.vmap(slope)(xs)


TRANSFORMS = {
    "second": penalty,
    "forward": tangent,
    "vmap": each,
    "batched": lambda f, x, _: jacobian(f, x, vectorize=not x.is_cpu),
}


@pytest.mark.parametrize("transform", TRANSFORMS)
@pytest.mark.parametrize("layer", [nn.LSTM, nn.GRU, nn.RNN, SelfAttention])
def test_beyond_a_first_derivative(engine, layer, transform):
    def run(device):
        module, x = layer(2, 2).to(device, torch.float64), torch.randn(3, 2, 2).double().to(device)
        with sdpa_kernel([SDPBackend.MATH] + [SDPBackend.FLASH_ATTENTION] * (device != "cpu")):
            return TRANSFORMS[transform](lambda y: module(y)[0], x, module.parameters())

    assert_agrees(engine, run, 1e-10)


@pytest.mark.parametrize(
    "order", [(0, 1, 2), (1, 0, 2), (0, 1, 2, 3), (0, 2, 1, 3), (2, 0, 1, 3), (0, 1, 3, 2)]
)
def test_attention_has_torchs_strides(engine, order):
    def run(device):
        x = torch.randn((2, 3, 4, 5)[: len(order)]).to(device).permute(order)
        return [(y, y.stride()) for y in (attend(x, x, x), attend(x, x, x[..., :2]))]

    assert_agrees(engine, run)


def test_what_torchs_attention_does_not_save_may_be_edited(engine):
    def run(device):
        x, mask = torch.randn(2, 3, 4).to(device).requires_grad_(), torch.ones(3, 3).to(device) > 0
        flat, heads = attend(q := x * 2, q, x, mask), attend(x[None], x[None], x[None], mask)
        mask[:, 1], q[0] = False, 0
        (flat.relu_() + heads).square().sum().backward()
        return x.grad

    assert_agrees(engine, run)


@pytest.mark.parametrize("lengths", [[3, 1], [3, -1]])
def test_an_encoder_in_evaluation_gives_torchs_values_where_it_is_padded(engine, lengths):
    @torch.no_grad()
    def run(device):
        layer, norm = nn.TransformerEncoderLayer(4, 2, 8, batch_first=True), nn.LayerNorm(4)
        norm.bias.normal_()
        padding = torch.stack([torch.arange(3) * np.sign(n) >= n + (n < 0) for n in lengths])
        encoder = nn.TransformerEncoder(layer, 1, norm).eval().to(device)
        return encoder(torch.randn(2, 3, 4).to(device), src_key_padding_mask=padding.to(device))

    assert_agrees(engine, run)


# Optimizers

FORMS = [
    (optim.Adam, {}),
    (optim.AdamW, {"fused": True}),
    (optim.SGD, {"momentum": 0.9}),
    (optim.SGD, {"momentum": 0.9, "fused": True}),
    (optim.RMSprop, {"momentum": 0.9}),
]


def stepped(optimizer, times=2):
    for weight in optimizer.param_groups[0]["params"] * times:
        weight.grad = torch.empty_like(weight).copy_(torch.randn(weight.shape))
        optimizer.step()
    return optimizer.param_groups[0]["params"]


@pytest.mark.parametrize(("kind", "options"), FORMS, ids=str)
def test_an_optimizer_resumes_with_other_strides(engine, kind, options):
    def run(device):
        own, weight = (
            options | {"fused": None} if device == "cpu" and "fused" in options else options,
            nn.Parameter(torch.randn(2, 3, 2, 2).to(device)),
        )
        stepped(optimizer := kind([weight], 0.1, **own))
        weight.data = weight.data.contiguous(memory_format=torch.channels_last)
        return stepped(optimizer)

    assert_agrees(engine, run)


@pytest.mark.filterwarnings("ignore:.*duplicate")
@pytest.mark.parametrize(("kind", "options"), FORMS, ids=str)
def test_a_weight_that_is_listed_twice(engine, kind, options):
    def run(device):
        return stepped(kind([nn.Parameter(torch.randn(3).to(device))] * 2, 0.1, **options))

    assert_agrees(engine, run)


@pytest.mark.parametrize(("kind", "options"), [*FORMS, (optim.Adagrad, {"fused": True})], ids=str)
def test_state_of_another_shape_and_a_stale_graph_raise(kind, options):
    with using_torch(host="allow"):
        weight = nn.Parameter(torch.ones(3).cuda())
        loss = weight.square().sum()
        stepped(optimizer := kind([weight], 0.1, **options), 1)
        with pytest.raises(RuntimeError, match="inplace"):
            loss.backward()
        weight.data = torch.ones(300).cuda()
        with pytest.raises(RuntimeError, match="size"):
            stepped(optimizer)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_adam_with_a_beta_near_one_or_in_half_precision(engine, dtype):
    def run(device):
        weight = nn.Parameter(torch.ones(9).to(device, dtype))
        return stepped(optim.AdamW([weight], 0.003, (0.9, 1 - 1e-8), weight_decay=0.5), 4)

    assert_agrees(engine, run, 1e-6)


def test_lists_that_share_tensors_are_gone_through_in_turn(engine):
    def run(device):
        a, b = torch.randn(2, 3).to(device)
        torch._foreach_mul_([a, a], 0.5)
        torch._foreach_add_([a, b], [b, a])
        return a, b

    assert_agrees(engine, run)


# Smaller things

SCALARS = {
    "infinite": (torch.int64, lambda x, n: x.masked_fill(x == 0, n), 1.0, -math.inf),
    "wide": (torch.int32, torch.Tensor.fill_, 1, 1 << 40),
    "half": (torch.float16, lambda x, n: x.masked_fill(x == 0, n), -math.inf, -1e9),
    "single": (torch.float32, torch.Tensor.fill_, 1.0, 1e300),
    "zero": (torch.int64, torch.floor_divide, 2, 0),
    "root": (torch.int64, torch.pow, 5, -5),
}


@pytest.mark.parametrize("size", [2, 1 << 17])
@pytest.mark.parametrize("name", SCALARS)
def test_a_scalar_that_torch_refuses_raises_after_one_that_it_takes(engine, name, size):
    dtype, function, good, bad = SCALARS[name]
    for device in ("cpu", "cuda"):
        function(x := torch.zeros(size, dtype=dtype, device=device), good)
        with pytest.raises(RuntimeError):
            function(x, bad)


def test_a_tensor_that_grows_keeps_its_aliases(engine):
    def run(device):
        x = torch.arange(4.0).to(device)
        alias = x[1:]
        x.resize_(6)[4:] = 7
        x.resize_(9)[6:] = 8
        alias *= 2
        return x.add_(1), alias

    assert_agrees(engine, run)


def test_bytes_survive_a_write_through_a_view_of_booleans(engine):
    def run(device):
        x, y = torch.tensor([0, 5, 200, 1], dtype=torch.uint8).to(device), torch.randn(3).to(device)
        x.view(torch.bool)[:1].logical_not_()
        y.view(torch.bool)[:4].zero_()
        return x, y

    assert_agrees(engine, run)


def test_a_generator_is_copied_whole_and_draws_as_the_global_one(engine):
    own = torch.Generator("cuda").manual_seed(7)
    copies = own, copy.deepcopy(own), own.clone_state(), pickle.loads(pickle.dumps(own))
    torch.manual_seed(7)
    drawn = torch.randn(4, device="cuda")
    for x in copies:
        assert x.initial_seed() == 7 and drawn.equal(torch.randn(4, device=x.device, generator=x))


def test_a_map_location_that_declines_leaves_each_tensor_where_it_was(engine):
    torch.save([torch.ones(2).cuda(), torch.ones(2)], file := io.BytesIO())
    for choose, kinds in ((lambda *_: None, [True, False]), (lambda x, _: x, [False, False])):
        assert [x.is_cuda for x in torch.load(io.BytesIO(file.getvalue()), choose)] == kinds
    torch.save(torch.ones(2).cuda(), file := io.BytesIO(), _use_new_zipfile_serialization=False)
    assert torch.load(io.BytesIO(file.getvalue()), lambda *_: None).tolist() == [1, 1]


def test_autocast_casts_for_every_operator_that_cudas_does(engine):
    lacking = [
        x
        for x in torch._C._dispatch_get_all_op_names()
        if x.startswith("aten::") and private.has_kernel(x, "AutocastCUDA")
        if not private.has_kernel(x, private.AUTOCAST_KEY)
    ]
    assert all("cudnn" in x or "_thnn_" in x or "flash" in x for x in lacking), lacking
    with torch.autocast("cuda"):
        x = torch.ones(1, 1, 2, 2).half().cuda()
        assert F.interpolate(x, scale_factor=2, mode="bilinear").dtype == torch.float32


@pytest.mark.parametrize("length", [17, 63, 67, 1000, 1024])
def test_a_transform_in_float64_is_as_exact_as_numpys(engine, length):
    x = np.random.default_rng(0).normal(size=(64, length))
    got, want = torch.fft.fft(torch.tensor(x).cuda()).cpu().numpy(), np.fft.fft(x)
    assert np.linalg.norm(got - want) < 1e-15 * np.linalg.norm(want)


# The comparison with torch's CPU


@pytest.fixture
def comparing(monkeypatch, tmp_path):
    """An engine that has compared nothing yet."""
    monkeypatch.setattr(planner, "_plans", {})
    monkeypatch.setattr(samples, "_passed", set())
    with using_torch(host="allow", cache_dir=tmp_path) as engine:
        yield engine


@pytest.fixture
def large(comparing, monkeypatch):
    """No program can be compared whole."""
    monkeypatch.setattr("gingham.engine.comparison.MOST_BYTES", 0)
    return comparing


def test_a_wrong_rule_is_caught_in_a_program_too_large_to_repeat(large, monkeypatch, capsys):
    monkeypatch.setattr(operator_named("aten::cosh"), "rule", RULES["sinh"])
    for x in torch.randn(2, 300, 300):
        torch.testing.assert_close((x.cuda() * 2).cosh().log().cpu(), (x * 2).cosh().log())
    assert capsys.readouterr().err.count("gingham's translation") == 1
    assert large.report.on_host == {"everything", "torch's cosh"} and large.report.findings == []


def test_made_up_values_alone_convict_nothing(large, monkeypatch):
    monkeypatch.delitem(samples.CONDITIONS, "log_sigmoid_backward")
    for _ in range(2):
        assert_agrees(large, with_gradients(nn.LogSigmoid, (9,)))
    assert large.report.on_host == {"everything"}
    assert large.report.not_compared == {"torch's log_sigmoid_backward"}


def test_each_operation_of_a_large_step_is_compared_or_named(large, monkeypatch):
    layers = nn.Conv2d(3, 32, 3, 2), nn.GroupNorm(16, 32), nn.MaxPool2d(3, 2, 1), nn.Flatten(2)
    model = nn.Sequential(*layers, nn.Linear(196, 20)).cuda()
    y = model(torch.randn(12, 3, 57, 57).cuda())[None]
    F.cross_entropy(attend(y, y, y).mean(-1)[0], torch.arange(12).cuda()).backward()
    optim.Adam(model.parameters()).step()
    operations = sum(x in comparison._sampled for x in planner._plans.values() if x)
    assert large.report.counts[OPERATIONS_COMPARED] == operations > 20
    assert large.report.on_host == {"everything"} and "Not compared: nothing." in " ".join(
        summary()
    )
    monkeypatch.setitem(replay.STABLE, "tan", lambda x: x.view(7, 11))
    y.tan().cpu()
    assert "Not compared: torch's tan." in " ".join(summary())


def test_a_worse_answer_of_the_cpu_replaces_nothing(comparing, monkeypatch):
    """Its kernel mistakes strides, as those of its fused optimizers do."""
    monkeypatch.setitem(replay.STABLE, "tan", lambda x: x.as_strided([4, 4], [4, 1]).tan())
    x = torch.rand(4, 4)
    torch.testing.assert_close(x.cuda().T.tan().cpu(), x.T.tan())
    assert comparing.report.on_host == {"everything"}


def test_a_last_bit_that_decides_a_later_test_is_no_mistranslation(comparing):
    x = torch.linspace(1, 9, 999).cuda()
    (earlier := x.lgamma()).cpu()
    assert earlier.equal(x.lgamma()) and not earlier.cpu().equal(x.cpu().lgamma())
    assert comparing.report.on_host == {"everything"}


def test_a_program_that_is_wrong_only_when_fused_runs_unfused(comparing, monkeypatch, capsys):
    def import_trace(trace, *rest, real=programs.import_trace):
        return real(trace._replace(plans=trace.plans[::-1]), *rest)

    monkeypatch.setattr(programs, "import_trace", import_trace)
    for x in torch.randn(2, 5):
        torch.testing.assert_close(x.cuda().sin().exp().cpu(), x.sin().exp())
    assert capsys.readouterr().err.count("runs unfused") == 1
    assert comparing.report.counts.pop(PROGRAMS_UNFUSED) == 1
