"""Torchvision's operators for detection. Any mistake is left to the CPU, which names it.

Suppression is greedy, and looks serial. But its result is the only set in which a box is kept exactly if no
kept box of a higher score overlaps it. Applying that rule to all boxes at once, again and again, arrives there
in a few rounds (Zheng et al., 2020, "Cluster-NMS").
"""

from collections.abc import Callable, Sequence
from typing import Any

import torch

from gingham.frontends.pytorch import private
from gingham.frontends.pytorch.operators.own import define, operators
from gingham.frontends.pytorch.private import Tensor
from gingham.frontends.pytorch.recording.recorder import recorder
from gingham.frontends.pytorch.storage import is_ours

BOXES_AT_ONCE, ROUNDS_AT_ONCE = 1 << 14, 8
SAMPLING = "float scale, int height, int width, int samples, bool is_aligned, int most"
ROI_BACKWARD, ROUNDING = "torchvision::_roi_align_backward", 1e-4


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
        is_free = block.new_ones(len(block), dtype=torch.bool)
        if start:
            is_free = ~_overlaps(block, boxes[kept], threshold).any(1)
        kept = torch.cat([kept, _survivors(block, is_free, threshold).nonzero()[:, 0] + start])
    return order[kept]


def _harmless(regions: Tensor, scale: float, batch: int) -> Tensor:
    """Torchvision takes their numbers on trust. One that is not finite goes off the image."""
    regions = _wide(regions).where(regions.isfinite().all(1, True), -4 / scale)
    return torch.cat([regions[:, :1].clamp(0, batch - 1), regions[:, 1:]], 1)


@define(
    f"(Tensor x, Tensor regions, {SAMPLING}) -> Tensor",
    lambda x, regions, _, *cells: x.new_empty(len(regions), x.shape[1], *cells[:2]),
)
def roi_align(x: Tensor, regions: Tensor, scale: float, *rest: Any) -> Tensor:
    regions = _harmless(regions, scale, len(x)).to(_wide(x).dtype)
    return torch.ops.torchvision.roi_align(_wide(x), regions, scale, *rest[:-1]).to(x.dtype)


@define(
    f"(Tensor g, Tensor regions, int[] image, {SAMPLING}) -> Tensor",
    lambda g, _, image, *rest: g.new_empty(image),
)
def roi_align_backward(
    g: Tensor, regions: Tensor, image: Sequence[int], scale: float, *rest: Any
) -> Tensor:
    if g.shape != (len(regions), image[1], *rest[:2]):
        raise RuntimeError("The gradient has another shape than the regions' cells.")
    regions = _harmless(regions, scale, image[0]).to(_wide(g).dtype)
    theirs = private.overload_named(ROI_BACKWARD)
    return theirs(_wide(g), regions, scale, *rest[:2], *image, *rest[2:-1]).to(g.dtype)


def _most_samples(regions: Tensor, scale: float, height: int, width: int, samples: int) -> int:
    if samples > 0:
        return samples
    sides = (_wide(regions[:, 3:]) - _wide(regions[:, 1:3])).nan_to_num(0, 0, 0).amax(0).tolist()
    return 1 + int(max(sides[0] / width, sides[1] / height, 0) * scale * (1 + ROUNDING))


def _aligned(x: Tensor, regions: Tensor, scale: float, *rest: Any) -> Any:
    is_usual = x.dim() == 4 and regions.shape[1:] == (5,) and x.numel() and scale > 0
    if not (is_usual and is_ours(x) and is_ours(regions)):
        return NotImplemented
    if not len(regions):
        return x.new_zeros(0, x.shape[1], *rest[:2])
    return operators.roi_align(x, regions, scale, *rest, _most_samples(regions, scale, *rest[:3]))


def _scattered(g: Tensor, regions: Tensor, scale: float, *rest: Any) -> Tensor:
    image, sampling = rest[2:6], (scale, *rest[:2], *rest[6:])
    if len(regions):
        most = _most_samples(regions, scale, rest[0], rest[1], rest[6])
        result = operators.roi_align_backward(g, regions, image, *sampling, most)
    else:
        result = g.new_zeros(image)
    recorder.after_counted_work()
    return result


KERNELS: dict[str, Callable[..., Any]] = {
    "torchvision::nms": nms,
    "torchvision::roi_align": _aligned,
    ROI_BACKWARD: _scattered,
}
