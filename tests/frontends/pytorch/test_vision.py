"""Torchvision's operators, against their definitions."""

import pytest
import torch
import torch.nn.functional as F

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


def test_a_region_is_the_mean_of_bilinear_samples():
    torch.manual_seed(0)
    x, g = torch.randn(2, 3, 12, 10, requires_grad=True), torch.randn(1, 3, 3, 3)
    region, steps = torch.tensor([[1, 2.0, 4.6, 15.2, 19.0]]), (torch.arange(6) + 0.5) / 6
    left, top, right, bottom = region[0, 1:] / 2
    xs, ys = (left + steps * (right - left)) / 5 - 1, (top + steps * (bottom - top)) / 6 - 1
    grid = torch.stack(torch.meshgrid(xs, ys, indexing="xy"), -1)[None]
    (want := F.avg_pool2d(F.grid_sample(x[1:], grid, align_corners=False), 2)).backward(g)
    with using_torch(check="off", host="never"):
        got = vision.roi_align(x.cuda(), region.cuda(), 0.5, 3, 3, 2, True)
        back = vision.roi_align_backward(g.cuda(), region.cuda(), 0.5, 3, 3, *x.shape, 2, True)
        torch.testing.assert_close([got.cpu(), back.cpu()], [want, x.grad])
