"""Adds the device to torch."""

import warnings
from collections.abc import Callable
from typing import Any

import torch
import wrapt

from gingham.base.messages import say
from gingham.frontends.pytorch import (
    aliases,
    attention,
    autocast,
    bags,
    device_module,
    dispatch,
    distributed,
    encoders,
    gradients,
    optimizers,
    own_operators,
    private,
    recurrent,
    saving,
    serialization,
    sharing,
    signals,
    sparse,
)

COMPOSITES: dict[str, Callable[..., Any]] = recurrent.KERNELS | {
    "scaled_dot_product_attention": attention.scaled_dot_product_attention,
    "embedding_bag.padding_idx": bags.embedding_bag,
    # Or `Module.to` would make new parameters, and so untie shared weights.
    private.MAY_SWAP_DATA: lambda a, b: a.layout == b.layout,
}
"""Operators that torch would take apart in a way that suits gingham badly."""
_libraries: list[torch.library.Library] = []
"""Their kernels last as long as they do."""


def install() -> None:
    if private.is_device_taken():
        return say("another package has taken torch's place for a device, so torch is left alone.")
    private.register_device(device_module)
    aten, everything, c10d = (torch.library.Library(x, "IMPL") for x in ("aten", "_", "c10d"))
    _libraries.extend([aten, everything, c10d])
    with warnings.catch_warnings(action="ignore"):  # Of kernels that replace torch's.
        dispatch.register(aten, everything)
        sparse.register(aten)
        distributed.register(c10d)
    for name in own_operators.NAMES:
        own_operators.library.impl(name, dispatch.kernel_for(name), private.KEY)
    for name, kernel in COMPOSITES.items():
        for key in (private.KEY, private.AUTOGRAD_KEY):
            aten.impl(name, kernel, key)
    for name, kernel in recurrent.KERNELS.items():
        aten.impl(name, kernel, private.VMAP_KEY)
    autocast.register(aten, everything)
    aliases.install()
    serialization.install()
    saving.install()
    sharing.install()
    encoders.install()
    device_module.stand_in()
    aliases.replace(torch, "compile", _compile)
    signals.install()
    gradients.install()
    wrapt.register_post_import_hook(_adapt_kernels, "kernels")
    # A thread of autograd's own would gain nothing, and has no stack of the user's.
    torch.autograd.set_multithreading_enabled(False)
    optimizers.install()


def _adapt_kernels(module: object) -> None:
    if hasattr(module, "kernelize"):  # A script may have a module of that name.
        aliases.replace(module, "kernelize", _kernelize)


def _kernelize(original: Callable[..., Any], model: Any, *arguments: Any, **options: Any) -> Any:
    """Hugging Face's package swaps layers for a vendor's kernels, none of which runs here."""
    is_ours = aliases.kind_of(options.get("device")) == private.NAME
    return model if is_ours else original(model, *arguments, **options)


def _compile(original: Callable[..., Any], model: Any = None, **options: Any) -> Any:
    """A step is one program already. The model is still wrapped, which its checkpoint's keys show."""
    torch.compiler.set_stance("force_eager")
    return original(model, backend="eager")
