"""Statistics, and batch normalisation with its gradients.

Everything that there is one of for each feature comes and goes with an extent of 1 on the `axes` that are
summed.
"""

import math
from collections.abc import Sequence

from gingham.base.target import ceil_div
from gingham.graph.lowering.reductions import average, total
from gingham.graph.sizes import is_symbolic
from gingham.graph.tensor import Tensor, apply, coordinates


def moments(x: Tensor, axes: Sequence[int]) -> tuple[Tensor, Tensor]:
    """The mean and the variance, from two passes."""
    centred = x - (mean := average(x, axes))
    return mean, average(centred * centred, axes)


def moments_in_one_pass(x: Tensor, axes: Sequence[int]) -> tuple[Tensor, Tensor]:
    """Squares are taken about a rough mean, so that little cancels even where the mean is large."""
    steps = [_step_of_sample(n) if a in axes else (n, 1) for a, n in enumerate(x.shape)]
    shape = tuple(count for count, _ in steps)
    few = x.read_at(
        shape, [at * step for at, (_, step) in zip(coordinates(shape), steps, strict=True)]
    )
    near = x - (rough := average(few, axes))
    shift = average(near, axes)
    return rough + shift, apply("maximum", average(near * near, axes) - shift * shift, 0)


def _step_of_sample(extent: int) -> tuple[int, int]:
    """How many elements to take along an axis, and how far apart."""
    if is_symbolic(extent):
        return 4, extent // 4
    return ceil_div(extent, step := ceil_div(extent, 4)), step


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
