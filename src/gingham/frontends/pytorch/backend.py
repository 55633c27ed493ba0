"""Adds the device to torch."""

import warnings
from collections.abc import Callable
from typing import Any

import torch

from gingham.base.messages import say
from gingham.frontends.pytorch import private
from gingham.frontends.pytorch.cuda import (
    aliases,
    autocast,
    compilers,
    device_module,
    distributed,
    encoders,
    serialization,
    sharing,
)
from gingham.frontends.pytorch.operators import (
    attention,
    bags,
    dispatch,
    own,
    recurrent,
    sparse,
    updates,
)
from gingham.frontends.pytorch.recording import gradients, optimizers, saving, signals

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
    for name in own.NAMES:
        own.library.impl(name, dispatch.kernel_for(name), private.KEY)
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
    compilers.install()
    signals.install()
    gradients.install()
    optimizers.install()
    updates.install()
