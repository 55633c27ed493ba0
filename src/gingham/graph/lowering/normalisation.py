"""Statistics, and batch normalisation with its gradients.

Everything that there is one of for each feature comes and goes with an extent of 1 on the `axes` that are
summed.
"""

import math
from collections.abc import Sequence

from gingham.graph.lowering.reductions import average, total
from gingham.graph.tensor import Tensor, apply


def moments(x: Tensor, axes: Sequence[int]) -> tuple[Tensor, Tensor]:
    """The mean and the variance, from two passes."""
    centred = x - (mean := average(x, axes))
    return mean, average(centred * centred, axes)


def moments_in_one_pass(x: Tensor, axes: Sequence[int]) -> tuple[Tensor, Tensor]:
    """Squares are taken about a rough mean, so that little cancels even where the mean is large."""
    ranges = (range(n)[:: math.ceil(n / 4) if a in axes else 1] for a, n in enumerate(x.shape))
    near = x - (rough := average(x.slice(*ranges), axes))
    shift = average(near, axes)
    return rough + shift, apply("maximum", average(near * near, axes) - shift * shift, 0)


def affine(x: Tensor, scale: Tensor | None, offset: Tensor | None, shape: Sequence[int]) -> Tensor:
    x = x if scale is None else x * scale.astype(x.dtype).reshape(*shape)
    return x if offset is None else x + offset.astype(x.dtype).reshape(*shape)


def batch_norm(
    x: Tensor, mean: Tensor, inverse: Tensor, scale: Tensor | None, offset: Tensor | None
) -> Tensor:
    """`inverse` is that of the deviation."""
    return affine((x - mean) * affine(inverse, scale, None, mean.shape), None, offset, mean.shape)


def batch_norm_gradients(
    g: Tensor,
    x: Tensor,
    mean: Tensor,
    inverse: Tensor,
    scale: Tensor | None,
    axes: Sequence[int],
    is_training: bool = True,
) -> list[Tensor]:
    """For x, the scale and the offset. In training, the statistics depend on x too."""
    centred, count = x - mean, math.prod(x.extents(axes))
    for_offset, for_scale = total(g, axes), total(g * centred, axes) * inverse
    if is_training:
        g = g - for_offset / count - centred * (for_scale * inverse / count)
    return [g * affine(inverse, scale, None, mean.shape), for_scale, for_offset]
