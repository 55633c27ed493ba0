"""A forked child has a copy of its parent's drivers, but none of their threads, and would hang."""

import os

from gingham.base.errors import GinghamError

USE_SPAWN = (
    "This process was forked after its parent had loaded the device's driver, and cannot use it. "
    'Start workers with multiprocessing.get_context("spawn"), or keep them to NumPy.'
)
_owner: int | None = None
"""The process that first loaded a driver."""


def is_forked() -> bool:
    return _owner not in (None, os.getpid())


def claim_drivers() -> None:
    """Call it before any use of one."""
    global _owner
    if is_forked():
        raise GinghamError(USE_SPAWN)
    _owner = _owner or os.getpid()
