"""Python's collector of cycles, which walks all of torch and its libraries whenever many objects are new."""

import contextlib
import gc
from collections.abc import Iterator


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
