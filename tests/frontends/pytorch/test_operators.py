"""Torch's operators and layers on the device, against torch's CPU."""

import functools
import math
import random

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from scipy import special, stats
from torch import nn

from gingham.frontends.pytorch.rules import resampling
from tests.helpers.harness import slow
from tests.helpers.torch_harness import (
    HOST,
    assert_agrees,
    random_view,
    using_torch,
    with_gradients,
)


@pytest.fixture(scope="module", params=[HOST, slow("gpu"), slow("plain webgpu")], ids=str)
def engine(request):
    with using_torch(request.param) as engine:
        yield engine


def attention(**options):
    return lambda: lambda *operands: F.scaled_dot_product_attention(*operands, **options)


def packed(layer):
    class Packed(nn.Sequential):
        def forward(self, x):
            rows = nn.utils.rnn.pack_padded_sequence(x, [2, 5, 3], enforce_sorted=False)
            output, state = self[0](rows)
            return nn.utils.rnn.pad_packed_sequence(output)[0], state

    return lambda: Packed(layer())


IMAGE, STEPS, HEADS = (2, 4, 9, 7), (5, 3, 4), (2, 4, 5, 3)
LABELS = torch.tensor([2, -100, 0, 4])
ROWS, OFFSETS = torch.tensor([1, 4, 3, 0, 0, 2]), torch.tensor([0, 3, 3, 6])
BLIND_ROW = torch.ones(5, 5, dtype=torch.bool).tril(-1)
LAYERS = {
    "conv": (lambda: nn.Conv2d(4, 6, (3, 2), 2, (1, 0), groups=2), IMAGE),
    "depthwise": (lambda: nn.Conv2d(4, 4, 3, 2, 2, dilation=2, groups=4), IMAGE),
    "transposed": (lambda: nn.ConvTranspose2d(4, 6, 3, 2, 1, 1, groups=2), IMAGE),
    "conv1d": (lambda: nn.Conv1d(3, 2, 3, padding=1, padding_mode="reflect"), STEPS),
    "residual": (
        lambda: nn.Sequential(nn.Conv2d(4, 5, 1), nn.BatchNorm2d(5), nn.ReLU(True)),
        IMAGE,
    ),
    "frozen norm": (lambda: nn.BatchNorm2d(4).eval(), IMAGE),
    "group norm": (lambda: nn.GroupNorm(2, 4), IMAGE),
    "max pool": (lambda: nn.MaxPool2d(3, 2, 1, dilation=2, ceil_mode=True), IMAGE),
    "average pool": (lambda: nn.AvgPool2d(3, 2, 1, ceil_mode=True, count_include_pad=False), IMAGE),
    "adaptive": (
        lambda: nn.Sequential(nn.AdaptiveAvgPool2d((5, 4)), nn.AdaptiveMaxPool2d(3)),
        IMAGE,
    ),
    "bilinear": (lambda: nn.Upsample(scale_factor=1.7, mode="bilinear"), IMAGE),
    "antialiased": (
        lambda: lambda x: F.interpolate(x, (4, 3), mode="bicubic", antialias=True),
        IMAGE,
    ),
    "grid sample": (lambda: lambda *x: F.grid_sample(*x, align_corners=False), IMAGE, (2, 3, 3, 2)),
    "embedding": (lambda: nn.Embedding(5, 3, padding_idx=1), torch.tensor([[1, 4, 4], [0, 4, 2]])),
    "mean bag": (lambda: nn.EmbeddingBag(5, 3, padding_idx=-1), ROWS, OFFSETS),
    "max bag": (lambda: nn.EmbeddingBag(5, 3, mode="max", _weight=torch.eye(5, 3)), ROWS, OFFSETS),
    "weighted bag": (
        lambda: nn.EmbeddingBag(5, 3, mode="sum", include_last_offset=True),
        *(ROWS, OFFSETS, (6,)),
    ),
    "cross entropy": (
        lambda: nn.CrossEntropyLoss(torch.rand(5), label_smoothing=0.1),
        (4, 5),
        LABELS,
    ),
    "encoder": (lambda: nn.TransformerEncoderLayer(4, 2, 8, 0.0, "gelu"), STEPS),
    "causal": (attention(is_causal=True), HEADS, HEADS, HEADS),
    "grouped": (attention(enable_gqa=True, scale=0.3), HEADS, (2, 2, 6, 3), (2, 2, 6, 3)),
    "masked": (attention(), HEADS, HEADS, HEADS, BLIND_ROW),
    "biased": (attention(), HEADS, HEADS, HEADS, (4, 5, 5)),
    "lstm": (lambda: nn.LSTM(4, 3, 2, batch_first=True, bidirectional=True), STEPS),
    "projected": (lambda: nn.LSTM(4, 3, proj_size=2), STEPS),
    "packed gru": (packed(lambda: nn.GRU(4, 3, bidirectional=True)), STEPS),
    "packed lstm": (packed(lambda: nn.LSTM(4, 3, bias=False)), STEPS),
    "rnn": (lambda: nn.RNN(4, 3, 2, nonlinearity="relu"), STEPS),
    "cells": (lambda: nn.GRUCell(4, 3), (2, 4)),
    "solve": (
        lambda: lambda a, b: (torch.linalg.solve(a, b), torch.linalg.slogdet(a)[1]),
        (3, 3),
        (3, 2),
    ),
    "spectrum": (lambda: lambda x: torch.fft.irfft(torch.fft.rfft(x) * 2).abs(), (2, 6)),
    "sorted": (lambda: lambda x: (x.topk(2)[0], x.cumsum(1), x.median(0)[0], x[x > 0]), (3, 5)),
}


@pytest.mark.parametrize("name", LAYERS)
def test_a_layer_and_its_gradients(engine, name):
    assert_agrees(engine, with_gradients(*LAYERS[name]), 2e-4)


def test_an_encoder_in_evaluation_stays_on_the_device(engine):
    @torch.no_grad()
    def run(device):
        layer = nn.TransformerEncoderLayer(4, 2, 8, batch_first=True)
        x, is_padding = (
            torch.randn(STEPS).to(device),
            ~BLIND_ROW[1:, :3].repeat(2, 1)[:5].to(device),
        )
        encoder = nn.TransformerEncoder(layer, 2).eval().to(device)
        return encoder(x, src_key_padding_mask=is_padding)[~is_padding]

    assert_agrees(engine, run)


@pytest.mark.parametrize("seed", range(8))
def test_random_writes_through_views_alias_as_on_the_cpu(engine, seed):
    def run(device):
        chance, seen = random.Random(seed), [torch.randn(4, 6, 5).to(device)]

        def change(view, number):
            chance.choice([
                lambda: view.mul_(number),
                lambda: view.add_(view.flip(0)),
                lambda: view.copy_(torch.randn(view.shape[-1:])),
                lambda: view.view(torch.int32).bitwise_xor_(-(2**31)),
                lambda: torch.sin(view.clone(), out=view),
                lambda: seen.append(view.sum().item() * view),
            ])()  # fmt: skip
            seen.append(view)

        for _ in range(12):
            change(random_view(chance.choice(seen), chance), chance.random())
        return seen

    assert_agrees(engine, run)


def test_integers_divide_and_promote_as_torch_has_it(engine):
    def run(device):
        a, b = torch.tensor([[7, -7, 7, -7, 0], [2, 2, -2, -2, 3]], device=device)
        small = a.to(torch.uint8)
        return (
            [a // b, a % b, a.fmod(b), a / b, a.div(b, rounding_mode="trunc"), (a * 1.5) // b],
            [small + 255, small * torch.tensor(3), a**2, (a > 0) + (b > 0), a.half() == 7.001],
        )

    assert_agrees(engine, run)


@pytest.mark.parametrize(
    ("name", "exact", "low", "high"),
    [
        ("erf", special.erf, -5, 5),
        ("erfc", special.erfc, -3, 3),
        ("erfinv", special.erfinv, -1, 1),
        ("lgamma", special.gammaln, 3, 1e4),
        ("digamma", special.digamma, 2, 50),
        ("sinh", np.sinh, -89, 89),
        ("asinh", np.arcsinh, -1e30, 1e30),
        ("acos", np.arccos, -1, 1),
    ],
)
def test_special_functions_are_accurate(engine, name, exact, low, high):
    x = torch.linspace(low, high, 1001)
    x = torch.cat([x, x * 1e-6]) if low < 0 else x
    got = getattr(torch, name)(x.cuda()).cpu()
    np.testing.assert_allclose(got, exact(x.double().numpy()), 2e-5 if name == "sinh" else 4e-6)


def test_a_running_log_of_sums_is_rounded_once(engine):
    x = torch.full((3, 70), 1e4)
    x[1, :2], x[1, 50], x[2, 60] = -math.inf, math.inf, math.nan
    exact = x.double().logcumsumexp(1).float()
    torch.testing.assert_close(
        x.cuda().logcumsumexp(1).cpu(), exact, rtol=0, atol=0, equal_nan=True
    )


def test_ties_may_fall_otherwise_than_on_the_cpu(engine):
    scores = (torch.arange(60) % 3).cuda()
    assert scores.topk(4).indices.tolist() == [2, 5, 8, 11] and scores.kthvalue(3)[1].item() == 6


def test_random_numbers_repeat_and_leave_the_cpu_alone(engine):
    def draw():
        torch.manual_seed(3)
        own = torch.Generator("cuda").manual_seed(1)
        state = torch.get_rng_state()
        drawn = [torch.randn(4001, device="cuda"), torch.rand(4001, device="cuda", generator=own)]
        drawn += [
            F.dropout(torch.ones(4001, device="cuda"), 0.25),
            torch.randperm(50, device="cuda"),
        ]
        drawn += [torch.tensor([0, 1.0, 0, 3], device="cuda").multinomial(4001, True)]
        assert torch.equal(state, torch.get_rng_state())
        return [x.cpu() for x in drawn]

    normal, uniform, dropped, order, chosen = first = draw()
    torch.testing.assert_close(draw(), first, rtol=0, atol=0)
    assert min(stats.kstest(normal, "norm").pvalue, stats.kstest(uniform, "uniform").pvalue) > 0.01
    assert abs(dropped.mean() - 1) < 0.03 and abs((dropped == 0).float().mean() - 0.25) < 0.03
    assert sorted(order.tolist()) == list(range(50)) != order.tolist()
    assert set(chosen.tolist()) == {1, 3} and abs((chosen == 3).float().mean() - 0.75) < 0.03
    assert not torch.equal(*(torch.rand(9, device="cuda") for _ in "ab"))


def test_attention_drops_the_same_weights_in_both_passes(engine):
    q, v = torch.randn(2, 6, 4).cuda(), torch.eye(6).expand(2, 6, 6).cuda().requires_grad_()
    weights = F.scaled_dot_product_attention(q, q, v, dropout_p=0.5)
    assert (weights == 0).any()
    weights.sum().backward()
    torch.testing.assert_close(v.grad[..., 0].cpu(), weights.sum(1).detach().cpu())


def index(device, *values):
    return torch.tensor(values, device=device)


MISTAKES = {
    "label": lambda x: F.cross_entropy(x, index(x.device, 0, 3)),
    "embedding": lambda x: F.embedding(index(x.device, -1), x),
    "offsets": lambda x: F.embedding_bag(index(x.device, 0), x, index(x.device, 0, 2)),
    "index": lambda x: x[:, index(x.device, -4)],
    "assignment": lambda x: x.index_put_([index(x.device, 2)], x[0] + 1),
    "gather": lambda x: x.gather(1, index(x.device, [3])),
    "division": lambda x: x.long() // (x.long() - 1),
    "probability": lambda x: F.binary_cross_entropy(x * 2, x),
    "sampling": lambda x: (x * math.nan).multinomial(1),
    "singular": lambda x: torch.linalg.inv(x[:, :2]),
    "shapes": lambda x: x @ x,
    "types": lambda x: x.new_ones(300, 300) @ x.new_ones(300, 300).half(),
    "overlap": lambda x: x[:1].expand(2, 3).add_(1),
    "shifted": lambda x: x.view(-1)[1:].add_(x.view(-1)[:-1]),
    "root": lambda x: [x.long() ** power for power in (5, -5)][1],
    "overflow": lambda x: [x.half().masked_fill(x > 0, value) for value in (-1.0, -1e9)][1],
    "mask": lambda x: x[index(x.device, True, False, True)],
}


@pytest.mark.parametrize("name", MISTAKES)
def test_what_raises_on_the_cpu_raises_here(engine, name):
    with pytest.raises((RuntimeError, IndexError)) as on_cpu:
        MISTAKES[name](torch.ones(2, 3))
    with pytest.raises(on_cpu.type):
        MISTAKES[name](torch.ones(2, 3, device="cuda")).cpu()
    assert torch.ones(2, device="cuda").sum().item() == 2


def test_a_late_error_names_its_line_even_if_its_result_is_dropped(engine):
    nn.Sequential(nn.Embedding(4, 2)).cuda()(index("cuda", 1.0, 3.0).square().long())
    with pytest.raises(IndexError, match=r'index 9 .* size 4 .* layer "0" at .*test_operators'):
        torch.cuda.synchronize()


@pytest.mark.parametrize("groups", [1, 2, 6])
def test_heads_share_keys_without_a_copy_where_no_gradient_is_wanted(groups):
    torch.manual_seed(0)
    given = [torch.randn(2, heads, 5, 4) for heads in (6, groups, groups)]
    attend = functools.partial(F.scaled_dot_product_attention, is_causal=True, enable_gqa=True)
    with using_torch(host="never"):
        torch.testing.assert_close(attend(*(x.cuda() for x in given)).cpu(), attend(*given))


@pytest.mark.parametrize(
    "name",
    "upsample_bilinear2d upsample_bicubic2d _upsample_bicubic2d_aa _adaptive_avg_pool2d".split(),
)
def test_combs_find_the_matrix_that_an_identity_does(name, monkeypatch):
    def followed_by(filler, image, *arguments):
        """Under a scale too small for the size, torch reads past the image, with a weight of 0."""
        memory = torch.cat([image.flatten(), torch.full((1 << 14,), filler)])
        return getattr(torch.ops.aten, name)(memory[: image.numel()].view(image.shape), *arguments)

    monkeypatch.setattr(
        resampling.private, "overload_named", lambda _: functools.partial(followed_by, math.nan)
    )
    draw = random.Random(0)
    for _ in range(100):
        extent, count = (draw.randint(1, draw.choice([9, 300])) for _ in "ab")
        scale = draw.choice([None, (count + draw.random()) / extent, draw.uniform(0.05, 5)])
        arguments = (count, 2), *(() if "avg" in name else (draw.random() < 0.5, scale, None))
        image = torch.eye(extent)[None, :, :, None].expand(-1, -1, -1, 2)
        want = followed_by(0.0, image, *arguments)[0, :, :, 0]
        got = resampling._Axis(name, arguments, (extent, 2), 0, torch.float32, True).matrix()
        torch.testing.assert_close(torch.from_numpy(got.toarray()), want)
