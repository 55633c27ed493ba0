"""The conditions under which gingham uses torch's CPU for its own ends."""

import contextlib
import warnings
from collections.abc import Iterator
from typing import Any

import torch
from threadpoolctl import ThreadpoolController

from gingham.frontends.pytorch import private

_openmp = ThreadpoolController().select(user_api="openmp")


@contextlib.contextmanager
def unseen() -> Iterator[None]:
    with private.without_any_autocast(), private.without_modes():
        yield


@contextlib.contextmanager
def undisturbed() -> Iterator[None]:
    """Not for every step, since it has Python show the script's own warnings again."""
    with unseen(), warnings.catch_warnings(action="ignore"):
        yield


def on_one_thread() -> Any:
    """For small work. Torch's threads wait for each other, so one busy core stalls them for milliseconds."""
    torch.get_num_threads()  # A thread's first use of torch sets its count.
    return _openmp.limit(limits=1)
