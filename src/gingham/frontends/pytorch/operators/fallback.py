"""Runs an operation on torch's CPU, between copies of its operands and of its results."""

from collections.abc import Mapping, Sequence
from typing import Any

import torch

from gingham.frontends import notices
from gingham.frontends.pytorch import private
from gingham.frontends.pytorch.compiling.signatures import Operator, operator_named
from gingham.frontends.pytorch.operators import transfers, vision
from gingham.frontends.pytorch.operators.random import generator
from gingham.frontends.pytorch.private import Tensor
from gingham.frontends.pytorch.recording.recorder import recorder
from gingham.frontends.pytorch.recording.signals import holding
from gingham.frontends.pytorch.storage import DEVICE, is_ours

NO_KERNEL = "gingham has no kernel for it"
SECRET_WRITES = {
    "native_batch_norm": slice(3, 5),
    "batch_norm_update_stats": slice(1, 3),
    "fused_adam_": slice(1, 2),
}
"""Their schemas do not say that they update the running statistics, or unscale the gradients."""


@holding
def run_on_cpu(
    operator: Operator, arguments: Sequence[Any], options: Mapping[str, Any], why: str
) -> Any:
    copies: dict[int, Tensor] = {}

    def to_host(x: Any) -> Any:
        if isinstance(x, torch.device) and x.type == private.NAME:
            return torch.device("cpu")
        if is_ours(x) and id(x) not in copies:
            copies[id(x)] = x.detach().cpu() if x.is_sparse else transfers.to_host(x)
        return copies.get(id(x), x)

    given, named = private.tree_map(to_host, (list(arguments), dict(options)))
    for argument in operator.arguments[len(given) :]:
        if "Generator" in argument.kind and named.get(argument.name) is None:
            named[argument.name] = generator
    with private.without_any_autocast():
        result = operator.overload(*given, **named)
    # Only now, since the obstacle may be a mistake that torch has named.
    announce(f"torch's {operator.name}", why)
    written = [*operator.written(arguments, options)]
    written += private.tree_leaves(arguments[SECRET_WRITES.get(operator.name, slice(0))])
    originals = {id(to_host(x)): x for x in written if x is not None}
    for target in filter(is_ours, originals.values()):
        if (copy := copies[id(target)]).is_sparse:
            target.copy_(copy)
            continue
        if target.shape != copy.shape:
            target.resize_(copy.shape)
        transfers.overwrite(target, copy)

    def to_device(x: Any) -> Any:
        if not isinstance(x, torch.Tensor) or id(x) in originals:
            return originals.get(id(x), x)
        if x.is_sparse:
            return x.to(DEVICE)
        return transfers.to_device(x) if x.layout == torch.strided and not x.is_quantized else x

    return private.tree_map(to_device, result)


def run_unknown(overload: Any, *arguments: Any, **options: Any) -> Any:
    """Another library's operator, or one on sparse or quantised tensors."""
    if (kernel := vision.KERNELS.get(overload.name())) and not options:
        with private.without_any_autocast():
            if (result := kernel(*arguments)) is not NotImplemented:
                return result
    return run_on_cpu(operator_named(overload.name()), arguments, options, NO_KERNEL)


def announce(what: str, why: str) -> None:
    place = recorder.sites.here()
    notices.stays_on_cpu("torch", what, why, f" at {place}" * bool(place.source))
