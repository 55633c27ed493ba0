"""Torch's fast path for transformer encoders, which gingham does not take but whose results it gives.

In evaluation that path leaves out padded positions, and puts zeros in their place before the last norm. A
model that pools over all positions sees the difference.
"""

import contextvars
import inspect
from collections.abc import Callable
from typing import Any

import torch
import wrapt

from gingham.frontends.pytorch.private import Tensor
from gingham.frontends.pytorch.storage import is_ours

_is_on_device = contextvars.ContextVar("is_on_device", default=False)


def _with_blanks(
    original: Callable[..., Tensor], encoder: Any, arguments: Any, options: Any
) -> Tensor:
    result = original(*arguments, **options)
    given = inspect.signature(original).bind(*arguments, **options).arguments
    padding = given.get("src_key_padding_mask")
    if padding is None or given.get("mask") is not None or not _would_skip(encoder, given["src"]):
        return result
    padding = padding != 0
    if getattr(encoder, "mask_check", True):  # Only padding at the ends is left out.
        padding = padding & (padding[:, 1:] >= padding[:, :-1]).all()
    blank = result.new_zeros(result.shape[-1])
    return torch.where(padding[..., None], encoder.norm(blank) if encoder.norm else blank, result)


def _would_skip(encoder: Any, x: Tensor) -> bool:
    first = encoder.layers[0]
    is_trained = torch.is_grad_enabled() and any(y.requires_grad for y in (x, *first.parameters()))
    is_on = torch.backends.mha.get_fastpath_enabled() and getattr(
        encoder, "use_nested_tensor", False
    )
    is_off = first.training or is_trained or torch.is_autocast_enabled()
    return bool(is_on and not is_off and is_ours(x) and x.dim() == 3)


def _without_fast_path(original: Callable[..., Any], _: Any, arguments: Any, options: Any) -> Any:
    token = _is_on_device.set(
        is_ours(arguments[0] if arguments else options.get("src", options.get("query")))
    )
    try:
        return original(*arguments, **options)
    finally:
        _is_on_device.reset(token)


def install() -> None:
    """TorchScript sees through these wrappers."""
    wrap, nn = wrapt.wrap_function_wrapper, torch.nn
    wrap(
        torch.backends.mha,
        "get_fastpath_enabled",
        lambda ask, *_: ask() and not _is_on_device.get(),
    )
    for kind in (nn.MultiheadAttention, nn.TransformerEncoderLayer, nn.TransformerEncoder):
        wrap(kind, "forward", _without_fast_path)
    wrap(nn.TransformerEncoder, "forward", _with_blanks)
