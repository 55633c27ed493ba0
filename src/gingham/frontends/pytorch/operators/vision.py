"""Torchvision's operators for detection, in torch's own. Any mistake is left to the CPU, which names it.

Suppression is greedy, and looks serial. But its result is the only set in which a box is kept exactly if no
kept box of a higher score overlaps it. Applying that rule to all boxes at once, again and again, arrives there
in a few rounds (Zheng et al., 2020, "Cluster-NMS").

A region's cell is the mean of a grid of bilinear samples. That is a weighted sum of pixels, and so a gather.
Its gradient is a scatter with the same weights.
"""

from collections.abc import Callable
from typing import Any

import torch

from gingham.frontends.pytorch.private import Tensor
from gingham.frontends.pytorch.recording.recorder import recorder
from gingham.frontends.pytorch.storage import is_ours

BOXES_AT_ONCE, ROUNDS_AT_ONCE = 1 << 14, 8


def _wide(x: Tensor) -> Tensor:
    return x.to(torch.promote_types(x.dtype, torch.float32))


def _overlaps(a: Tensor, b: Tensor, threshold: float) -> Tensor:
    """For each pair, whether their intersection is more than this share of their union."""
    (left, top, right, bottom), others = a[:, None].unbind(-1), b.unbind(-1)
    width = (right.minimum(others[2]) - left.maximum(others[0])).clamp_min(0)
    common = width * (bottom.minimum(others[3]) - top.maximum(others[1])).clamp_min(0)
    areas = (right - left) * (bottom - top) + (others[2] - others[0]) * (others[3] - others[1])
    return common / (areas - common) > threshold


def _survivors(boxes: Tensor, is_free: Tensor, threshold: float) -> Tensor:
    """On the CPU. The boxes are in the order of their scores."""
    beaten_by, kept = _overlaps(boxes, boxes, threshold).tril(-1), is_free.clone()
    while True:
        for _ in range(ROUNDS_AT_ONCE):
            before, kept = kept, is_free & ~(beaten_by & kept).any(1)
        if torch.equal(*(both := torch.stack([before, kept]).cpu())):
            return both[0]


def nms(boxes: Tensor, scores: Tensor, threshold: float) -> Any:
    is_usual = boxes.shape == (*scores.shape, 4) and scores.dim() == 1 and boxes.is_floating_point()
    if not (is_usual and is_ours(boxes) and is_ours(scores)):
        return NotImplemented
    order = scores.detach().argsort(descending=True, stable=True)
    boxes, kept = _wide(boxes.detach())[order], torch.empty(0, dtype=torch.int64, device="cpu")
    for start in range(0, len(boxes), BOXES_AT_ONCE):
        block = boxes[start : start + BOXES_AT_ONCE]
        is_free = ~_overlaps(block, boxes[kept], threshold).any(1)
        kept = torch.cat([kept, _survivors(block, is_free, threshold).nonzero()[:, 0] + start])
    return order[kept]


def _along(
    ends: Tensor, cells: int, extent: int, samples: int, is_aligned: bool
) -> tuple[Tensor, Tensor]:
    """The pixels and their weights along one axis, as [region, cell, tap]."""
    start, end = ends[..., None, None].unbind(1)
    step = ((end - start) if is_aligned else (end - start).clamp_min(1)) / cells
    count = step.ceil() if samples <= 0 else torch.full_like(step, samples)
    most = samples if samples > 0 else max(int(count.max()), 1)
    cell, nth = (torch.arange(n, device=ends.device) for n in (cells, most))
    place = start + cell[:, None] * step + (nth + 0.5) * step / count.clamp_min(1)
    share = ((place >= -1) & (place <= extent) & (nth < count)) / count.clamp_min(1)
    place = place.nan_to_num().clamp(0, extent - 1)
    beyond = place - (low := place.floor())
    pixels = torch.cat([low, (low + 1).clamp_max(extent - 1)], -1).int()
    return pixels, torch.cat([share * (1 - beyond), share * beyond], -1)


def _taps(
    regions: Tensor, scale: float, cells: tuple[int, int], image: tuple[int, int], *sampling: Any
) -> tuple[Tensor, Tensor]:
    """The rows of an image with its channels last, and their weights, as [region, *cells, tap]."""
    regions = _wide(regions.detach())
    corners = regions[:, 1:] * scale - 0.5 * sampling[1]
    (ys, down), (xs, across) = (
        _along(corners[:, 1 - n :: 2], cells[n], image[n], *sampling) for n in (0, 1)
    )
    lines = regions[:, :1, None].int() * image[0] + ys
    rows = lines[:, :, None, :, None] * image[1] + xs[:, None, :, None]
    return rows.flatten(3), (down[:, :, None, :, None] * across[:, None, :, None]).flatten(3)


def roi_align(
    x: Tensor, regions: Tensor, scale: float, height: int, width: int, *sampling: Any
) -> Any:
    if not (
        x.dim() == 4 and regions.shape[1:] == (5,) and is_ours(x) and is_ours(regions) and x.numel()
    ):
        return NotImplemented
    if not len(regions):
        return x.new_zeros(0, x.shape[1], height, width)
    rows, weights = _taps(regions, scale, (height, width), x.shape[2:], *sampling)
    pixels = x.detach().movedim(1, -1).flatten(0, 2)
    values = _wide(pixels[rows]).where(weights[..., None] != 0, 0)
    return (values * weights[..., None]).sum(3).movedim(-1, 1).to(x.dtype).contiguous()


def roi_align_backward(*arguments: Any) -> Tensor:
    result = _scattered(*arguments)
    recorder.after_counted_work()
    return result


def _scattered(g: Tensor, regions: Tensor, scale: float, *rest: Any) -> Tensor:
    cells, (batch, channels, *image), sampling = rest[:2], rest[2:6], rest[6:]
    total = _wide(g.new_zeros(batch * image[0] * image[1], channels))
    if len(regions):
        rows, weights = _taps(regions, scale, cells, (image[0], image[1]), *sampling)
        shares = g.detach().movedim(1, -1)[..., None, :] * weights[..., None]
        total.index_add_(0, rows.flatten(), shares.reshape(-1, channels))
    return total.view(batch, *image, channels).movedim(-1, 1).to(g.dtype).contiguous()


KERNELS: dict[str, Callable[..., Any]] = {
    "torchvision::nms": nms,
    "torchvision::roi_align": roi_align,
    "torchvision::_roi_align_backward": roi_align_backward,
}
