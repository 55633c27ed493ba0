"""Python's collector of cycles, which walks all of torch and its libraries whenever many objects are new."""

import contextlib
import functools
import gc
from collections.abc import Iterator

MORE_OBJECTS = 10


@functools.cache
def collect_as_seldom_as_torch() -> None:
    """It goes by the count of new objects, and recording a step makes many where CUDA makes one."""
    youngest, *older = gc.get_threshold()
    gc.set_threshold(min(youngest * MORE_OBJECTS, 2**31 - 1), *older)


@contextlib.contextmanager
def uncollected() -> Iterator[None]:
    """For work that makes millions of small objects, and leaves no large one in a cycle."""
    was_enabled = gc.isenabled()
    try:
        gc.disable()
        yield
    finally:
        if was_enabled:
            gc.enable()
