"""A forked child has a copy of its parent's drivers, but none of their threads, and would hang."""

import os

from gingham.base.errors import GinghamError

USE_SPAWN = (
    "This process was forked after its parent had loaded the device's driver, and cannot use it. "
    'Start workers with multiprocessing.get_context("spawn"), or keep them to NumPy.'
)
_is_claimed = _is_forked = False


def _note_fork() -> None:
    global _is_forked
    _is_forked = _is_claimed


if hasattr(os, "register_at_fork"):  # Windows has no fork.
    os.register_at_fork(after_in_child=_note_fork)


def is_forked() -> bool:
    return _is_forked


def claim_drivers() -> None:
    """Call it before any use of one."""
    global _is_claimed
    if _is_forked:
        raise GinghamError(USE_SPAWN)
    _is_claimed = True
