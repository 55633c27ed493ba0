"""Saving, loading and copying storages. Torch's own code for these would follow their addresses.

A checkpoint says that its tensors are on the CPU, so that it opens anywhere. Each also has a flag in its
metadata, which plain torch ignores, and by which gingham puts it back on the device.
"""

import contextvars
import functools
from collections.abc import Callable
from copy import deepcopy
from typing import Any

import torch

from gingham.frontends.pytorch import private
from gingham.frontends.pytorch.cuda.aliases import resolved
from gingham.frontends.pytorch.operators import transfers
from gingham.frontends.pytorch.private import Tensor, replace
from gingham.frontends.pytorch.storage import DEVICE, is_ours, new_storage

FLAG = "gingham, version 1"
PRIORITY = 5
"""Before all of torch's own."""
Test = Callable[[Any], bool]
_returns_to_device = contextvars.ContextVar[Test]("returns_to_device", default=lambda _: True)
"""Of a flagged tensor's storage."""


def _is_ours(storage: Any) -> bool:
    return bool(storage.device.type == private.NAME)


def _on_device(storage: Any) -> Any:
    return new_storage(storage.nbytes()).copy_(storage)


def _new(original: Callable[..., Any], kind: type, *arguments: Any, **options: Any) -> Any:
    if resolved(options.get("device")) is not DEVICE:
        return original(kind, *arguments, **options)
    (given,) = arguments or [0]
    return new_storage(given) if isinstance(given, int) else _on_device(original(kind, given))


def _through_host(original: Callable[..., Any], storage: Any, *arguments: Any) -> Any:
    if not _is_ours(storage):
        return original(storage, *arguments)
    original(copy := storage.cpu(), *arguments)
    return storage.copy_(copy)


def _with_flag(original: Callable[..., Any], x: Tensor) -> Any:
    return original(x) | {FLAG: True} if is_ours(x) else original(x)


def _obey_flag(original: Callable[..., Any], x: Tensor, metadata: dict[str, bool]) -> None:
    storage = x.untyped_storage()
    if metadata.get(FLAG) and x.is_cpu and _returns_to_device.get()(storage):
        if not hasattr(storage, "on_device"):  # Tensors that shared a storage do so again.
            storage.on_device = _on_device(storage)
        x.data = private.tensor_over(
            storage.on_device, x.dtype, x.storage_offset(), x.shape, x.stride()
        )
    original(x, {key: value for key, value in metadata.items() if key != FLAG})


def _is_unmapped(storage: Any) -> bool:
    return bool(getattr(storage, "is_unmapped", False))


def _load_with(test: Test, load: Callable[..., Any], *arguments: Any, **options: Any) -> Any:
    token = _returns_to_device.set(test)
    try:
        return load(*arguments, **options)
    finally:
        _returns_to_device.reset(token)


def _load(
    original: Callable[..., Any], f: Any, map_location: Any = None, *rest: Any, **options: Any
) -> Any:
    """A `map_location` decides by itself, unless it declines. One that is a table speaks of CUDA."""

    def noting(storage: Any, place: str) -> Any:
        chosen = map_location(storage, place)
        storage.is_unmapped = chosen is None
        return chosen

    if callable(map_location):
        return _load_with(_is_unmapped, original, f, noting, *rest, **options)
    target = map_location.get("cuda:0", DEVICE) if isinstance(map_location, dict) else map_location
    returns = target is None or resolved(target) is DEVICE
    return _load_with(lambda _: returns, original, f, map_location, *rest, **options)


def _load_script(
    original: Callable[..., Any], f: Any, map_location: Any = None, *rest: Any, **options: Any
) -> Any:
    if resolved(map_location) is DEVICE:
        return original(f, "cpu", *rest, **options).to(DEVICE)
    return original(f, map_location, *rest, **options)


def _save_script(original: Callable[..., Any], module: Any, *arguments: Any, **options: Any) -> Any:
    """TorchScript would write the device's name, which plain torch cannot read."""
    if any(map(is_ours, (*module.parameters(), *module.buffers()))):
        trained = [x.requires_grad for x in module.parameters()]
        with torch.no_grad():  # Or the copy's weights would not be leaves.
            module = deepcopy(module).cpu()
        for weight, is_trained in zip(module.parameters(), trained, strict=True):
            weight.requires_grad_(is_trained)
    return original(module, *arguments, **options)


def install() -> None:
    torch.serialization.register_package(
        PRIORITY,
        lambda storage: "cpu" if _is_ours(storage) else None,
        lambda storage, place: _on_device(storage) if resolved(place) is DEVICE else None,
    )
    kind = torch.UntypedStorage
    replace(kind, "__new__", _new)
    replace(kind, "new", lambda original, x: new_storage(0) if _is_ours(x) else original(x))
    for name in private.STORAGE_EDITS:
        replace(kind, name, _through_host)
    replace(private.utilities, "get_tensor_metadata", _with_flag)
    replace(private.utilities, "set_tensor_metadata", _obey_flag)
    replace(torch, "load", _load)
    if hasattr(torch.jit, "load"):  # Newer releases have dropped it.
        replace(torch.jit, "load", _load_script)
        for kind in (torch.jit.ScriptModule, torch.jit.RecursiveScriptModule):
            replace(kind, "save", _save_script)
            replace(kind, "save_to_buffer", _save_script)
    # The old format has its values only once every tensor has been made.
    replace(
        torch.serialization, private.LEGACY_LOAD, functools.partial(_load_with, lambda _: False)
    )
    private.print_from(lambda x: transfers.to_host(x) if is_ours(x) else x)
