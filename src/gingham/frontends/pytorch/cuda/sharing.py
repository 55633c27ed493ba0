"""Tensors that are sent to another process, which cannot share the device's memory.

A queue pickles in a thread of its own, where an error would only be printed while the reader waited for ever.
So there the error is sent in the tensor's place, and the reader raises it.
"""

import threading
from collections.abc import Callable
from multiprocessing.reduction import ForkingPickler
from typing import Any

import torch
from torch.multiprocessing.reductions import reduce_storage, reduce_tensor
from torch.utils.data import get_worker_info

from gingham.base.errors import GinghamError, UnsupportedError
from gingham.frontends.pytorch import private
from gingham.frontends.pytorch.private import Tensor, replace
from gingham.frontends.pytorch.storage import DEVICE, is_ours

UNSHARED = "Processes cannot share a tensor on the device. Send x.cpu() instead."
IN_A_LOADER = "Keep a DataLoader's tensors on the CPU, or give it num_workers=0."


def _reduce_tensor(x: Tensor) -> Any:
    if not is_ours(x):
        return reduce_tensor(x)
    if get_worker_info() is None:
        return _refusal()
    try:
        return _to_device, (x.detach().cpu(),)  # Nobody needs to share a batch.
    except Exception as error:
        return _raise, (GinghamError(f"{error} {IN_A_LOADER}"),)


def _reduce_storage(storage: Any) -> Any:
    return _refusal() if storage.device.type == private.NAME else reduce_storage(storage)


def _refusal() -> Any:
    if threading.current_thread().name != "QueueFeederThread":
        raise _unshared()
    return _raise, (_unshared(),)


def _unshared() -> Exception:
    return UnsupportedError(f"{UNSHARED} {IN_A_LOADER}" if get_worker_info() else UNSHARED)


def _raise(error: Exception) -> None:
    raise error


def _to_device(x: Tensor) -> Tensor:
    return x.to(DEVICE)


def _refuse(original: Callable[..., Any], storage: Any, *arguments: Any) -> Any:
    if storage.device.type == private.NAME:
        raise _unshared()
    return original(storage, *arguments)


def install() -> None:
    for kind in (Tensor, torch.nn.Parameter):
        ForkingPickler.register(kind, _reduce_tensor)
    ForkingPickler.register(torch.UntypedStorage, _reduce_storage)
    for name in private.STORAGE_SHARING:
        replace(torch.UntypedStorage, name, _refuse)
