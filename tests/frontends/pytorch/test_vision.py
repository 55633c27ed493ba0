"""Torchvision's operators, against their definitions."""

import math

import pytest
import torch
import torch.nn.functional as F

from gingham.frontends.pytorch import private
from gingham.frontends.pytorch.operators import vision
from tests.helpers.torch_harness import using_torch


def greedy(boxes, scores, threshold):
    def overlap(a, b):
        common = (a[2:].minimum(b[2:]) - a[:2].maximum(b[:2])).clamp_min(0).prod()
        return common / ((a[2:] - a[:2]).prod() + (b[2:] - b[:2]).prod() - common)

    kept = []
    for n in scores.argsort(descending=True, stable=True).tolist():
        kept += [n] * all(overlap(boxes[n], boxes[k]) <= threshold for k in kept)
    return kept


@pytest.mark.parametrize("count", [0, 1, 40])
def test_suppression_is_greedy(count, monkeypatch):
    monkeypatch.setattr(vision, "BOXES_AT_ONCE", 32)
    torch.manual_seed(0)
    corners, scores = torch.rand(count, 2) * 12, torch.rand(count)
    boxes = torch.cat([corners, corners + 4 + torch.rand(count, 2)], 1)
    with using_torch(check="off", host="never"):
        assert vision.nms(boxes.cuda(), scores.cuda(), 0.3).tolist() == greedy(boxes, scores, 0.3)


def pooled(x, regions, scale, height, width, samples, is_aligned):
    def one(owner, left, top, right, bottom):
        def places(start, end, cells, extent):
            length = (end - start) * scale if is_aligned else max((end - start) * scale, 1)
            count = cells * (samples if samples > 0 else math.ceil(length / cells))
            found = start * scale - is_aligned / 2 + (torch.arange(count) + 0.5) * length / count
            return (found * 2 / (extent - 1) - 1).where((found >= -1) & (found <= extent), math.nan)

        axes = places(left, right, width, x.shape[3]), places(top, bottom, height, x.shape[2])
        grid = torch.stack(torch.meshgrid(*axes, indexing="xy"), -1)[None].to(x.dtype)
        values = F.grid_sample(x[None, int(owner)], grid.nan_to_num(), "bilinear", "border", True)
        return F.adaptive_avg_pool2d(values * ~grid.isnan().any(-1), (height, width))

    return torch.cat([one(*region) for region in regions.tolist()])


def spread(g, regions, scale, height, width, *rest):
    with private.with_autograd(), torch.enable_grad():
        x = g.new_zeros(rest[:4], requires_grad=True)
        return torch.autograd.grad(pooled(x, regions, scale, height, width, *rest[4:]), x, g)[0]


@pytest.fixture(scope="module")
def torchvision():
    """Its two operators, from their definitions."""
    library, cells = torch.library.Library("torchvision", "FRAGMENT"), "int h, int w"
    for name, sizes, kernel in (
        ("roi_align", cells, pooled),
        ("_roi_align_backward", f"{cells}, int n, int c, int y, int x", spread),
    ):
        library.define(f"{name}(Tensor a, Tensor b, float s, {sizes}, int k, bool d) -> Tensor")
        library.impl(name, kernel, "CPU")
    yield torch.ops.torchvision


@pytest.mark.parametrize("sampling", [(2, True), (0, False)])
def test_a_region_is_the_mean_of_bilinear_samples(torchvision, sampling):
    torch.manual_seed(0)
    with using_torch(check="off", host="never"):
        for count, width in (3, 10), (5, 13), (4, 7):
            x, g = torch.randn(2, 3, 12, width), torch.randn(count, 3, 3, 2)
            corners = torch.rand(count, 2) * 20 - 4
            owners, sides = torch.randint(2, (count, 1)), torch.rand(count, 2) * 15 + 0.1
            regions = torch.cat([owners, corners, corners + sides], 1)
            for operator, first, sizes in (
                (torchvision.roi_align, x, ()),
                (torchvision._roi_align_backward, g, x.shape),
            ):
                got = operator(first.cuda(), regions.cuda(), 0.5, 3, 2, *sizes, *sampling).cpu()
                want = operator(first, regions, 0.5, 3, 2, *sizes, *sampling)
                torch.testing.assert_close(got, want)
