"""Corrections to torch's meta device, where its results are laid out otherwise than the CPU's.

Only a small operation is rehearsed on both. Without these, its layout would change as it grows.
"""

from collections.abc import Callable
from typing import Any

import torch

from gingham.frontends.pytorch import private
from gingham.frontends.pytorch.private import Tensor

aten = torch.ops.aten


def _convolution(x: Tensor, weight: Tensor, *rest: Any) -> Tensor:
    """Channels go last if they do in either operand."""
    formats = {private.memory_format_of(y) for y in (x, weight)} - {torch.contiguous_format}
    result = aten.convolution.default(x, weight, *rest)
    return torch.empty_like(result, memory_format=formats.pop()) if formats else result


def _batch_norm(*arguments: Any) -> tuple[Tensor, ...]:
    """Only training saves statistics."""
    result, *saved = aten.native_batch_norm.default(*arguments)
    *_, is_training, _, _ = arguments
    return result, *(x if is_training else x.new_empty(0) for x in saved)


CORRECTED: dict[str, Callable[..., Any]] = {
    "convolution": _convolution,
    "native_batch_norm": _batch_norm,
}
