"""Spreads work on large arrays over the host's cores. NumPy and the drivers release the GIL for it."""

import functools
import os
import threading
from collections.abc import Callable, Collection
from multiprocessing.pool import ThreadPool
from typing import TypeVar

S = TypeVar("S")
T = TypeVar("T")
THREADS = min(os.cpu_count() or 1, 8)
SMALLEST_SHARE, PIECE = 1 << 20, 120 << 10
_this_thread = threading.local()


class LastingPool(ThreadPool):
    """Serves until the process ends, since the last checks run at exit."""

    def __del__(self) -> None:
        """The inherited one prints an error once Python has begun to take its modules apart."""


@functools.cache
def _pool() -> ThreadPool:
    return LastingPool(THREADS)


def work_alone() -> None:
    """For a thread in the background, whose shares would hold up those of the program's own copies."""
    _this_thread.is_alone = True


def in_shares(function: Callable[[slice], T], size: int) -> list[T]:
    """The function's results on consecutive slices that together cover `size` elements."""
    count = min(THREADS, size // SMALLEST_SHARE)
    if count <= 1 or hasattr(_this_thread, "is_alone"):
        return [function(slice(0, size))]
    step = (-(-size // count) + 63) & ~63
    shares = [slice(start, min(start + step, size)) for start in range(0, size, step)]
    return in_threads(function, shares)


def in_threads(function: Callable[[S], T], items: Collection[S]) -> list[T]:
    if len(items) <= 1:
        return list(map(function, items))
    pending = _pool().map_async(function, items)
    try:
        return pending.get()
    finally:
        pending.wait()  # Even after Ctrl-C, no thread may go on writing once this has returned.


def in_pieces(function: Callable[[slice], T], size: int) -> list[T]:
    """As `in_shares`, on slices so short that temporary arrays stay in the cache and need no fresh pages."""

    def each(share: slice) -> list[T]:
        starts = range(share.start, max(share.stop, 1), PIECE)
        return [function(slice(start, min(start + PIECE, share.stop))) for start in starts]

    return [x for results in in_shares(each, size) for x in results]
