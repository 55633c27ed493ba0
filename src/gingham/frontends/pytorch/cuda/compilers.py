"""Declines other compilers and vendors' kernels, none of which runs here."""

from collections.abc import Callable
from typing import Any

import torch
import wrapt

from gingham.frontends.pytorch import private
from gingham.frontends.pytorch.cuda.aliases import kind_of


def _compile(original: Callable[..., Any], model: Any = None, **options: Any) -> Any:
    """A step is one program already. The model is still wrapped, which its checkpoint's keys show."""
    torch.compiler.set_stance("force_eager")
    return original(model, backend="eager")


def _kernelize(original: Callable[..., Any], model: Any, *arguments: Any, **options: Any) -> Any:
    """Hugging Face's package swaps layers for a vendor's kernels."""
    is_ours = kind_of(options.get("device")) == private.NAME
    return model if is_ours else original(model, *arguments, **options)


def _adapt_kernels(module: object) -> None:
    if hasattr(module, "kernelize"):  # A script may have a module of that name.
        private.replace(module, "kernelize", _kernelize)


def install() -> None:
    private.replace(torch, "compile", _compile)
    wrapt.register_post_import_hook(_adapt_kernels, "kernels")
