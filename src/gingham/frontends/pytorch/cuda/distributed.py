"""Several processes. Torch's own gloo carries each collective, between copies on the host."""

import os
from collections.abc import Callable
from typing import Any

import torch

from gingham.engine import local
from gingham.frontends.pytorch import private
from gingham.frontends.pytorch.operators import transfers
from gingham.frontends.pytorch.private import Tensor, replace
from gingham.frontends.pytorch.storage import DEVICE, is_ours


def take_turn(rank: int) -> None:
    """The processes of one machine spread over its cards, or over those that GINGHAM_DEVICE lists."""
    if rank > 0 and not local.opened:
        local.job.take_turn(rank)
        if len(named := os.environ.get("GINGHAM_DEVICE", "").split(",")) > 1:
            os.environ["GINGHAM_DEVICE"] = named[rank % len(named)]


def _collective(name: str) -> Callable[..., Any]:
    def kernel(*arguments: Any, **options: Any) -> Any:
        pairs: list[tuple[Tensor, Tensor]] = []

        def to_host(x: Any) -> Any:
            if is_ours(x):
                pairs.append((x, x := transfers.to_host(x)))
            return x

        result = private.overload_named(name)(*private.tree_map(to_host, arguments), **options)
        if (work := result[-1] if isinstance(result, tuple) else result) is not None:
            private.wait_for(work)
        for original, copy in pairs if name not in ("c10d::send", "c10d::barrier") else ():
            transfers.overwrite(original, copy)
        return result

    return kernel


def _with_gloo(original: Callable[..., Any], *arguments: Any, **options: Any) -> Any:
    def renamed(x: Any) -> Any:
        return "gloo" if isinstance(x, str) and "nccl" in x.lower() and "//" not in x else x

    options.pop("device_id", None)
    if original.__name__ == "init_process_group":
        backend = (arguments[0] if arguments else options.pop("backend", None)) or "gloo"
        arguments = backend, *arguments[1:]
    return original(*map(renamed, arguments), **{key: renamed(x) for key, x in options.items()})


def _on_one_device(
    original: Callable[..., None], wrapper: Any, module: Any, *arguments: Any, **options: Any
) -> None:
    """With `device_ids`, torch would move the inputs on a stream of CUDA's."""
    if not any(map(is_ours, module.parameters())):
        return original(wrapper, module, *arguments, **options)
    options.pop("output_device", None)
    moves_inputs = options.pop("device_ids", None) or any(arguments[:1])
    original(wrapper, module, None, None, *arguments[2:], **options)
    private.count_unused_on_host(wrapper)
    if moves_inputs:
        wrapper.register_forward_pre_hook(_move_inputs, with_kwargs=True)


def _move_inputs(_: object, *inputs: Any) -> Any:
    return private.tree_map(lambda x: x.to(DEVICE) if isinstance(x, torch.Tensor) else x, inputs)


def _data_parallel(
    _: Any,
    wrapper: Any,
    module: Any,
    device_ids: Any = None,
    output_device: Any = None,
    dim: int = 0,
) -> None:
    """With no devices to spread over, it only calls its module."""
    torch.nn.Module.__init__(wrapper)
    wrapper.module, wrapper.device_ids, wrapper.dim = module.to(DEVICE), [], dim
    wrapper.register_forward_pre_hook(_move_inputs, with_kwargs=True)


def register(c10d: torch.library.Library) -> None:
    replace(torch.nn.DataParallel, "__init__", _data_parallel)
    if not torch.distributed.is_available():
        return
    take_turn(int(os.environ.get("LOCAL_RANK", 0)))
    for name in private.collectives():
        c10d.impl(name, _collective(name), private.KEY)
    for name in ("init_process_group", "new_group"):
        replace(torch.distributed, name, _with_gloo)
    replace(torch.nn.parallel.DistributedDataParallel, "__init__", _on_one_device)
