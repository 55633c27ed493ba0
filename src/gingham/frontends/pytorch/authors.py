"""Who has recorded an operation, and so must hear of its failure.

All threads share one tape, and whichever runs it finds the failures of all. Each is raised only to its author.
"""

import contextlib
import threading
from collections.abc import Iterator
from dataclasses import dataclass


@dataclass(eq=False)
class Author:
    """A thread, or one run of a signal's handler."""

    has_recorded: bool = False


@dataclass(eq=False, frozen=True)
class Origin:
    """Each backward pass has one of its own."""

    author: Author
    is_backward: bool = False


class _Current(threading.local):
    def __init__(self) -> None:
        self.origin = Origin(Author())


current = _Current()


@contextlib.contextmanager
def writing_as(origin: Origin) -> Iterator[None]:
    before = current.origin
    try:
        current.origin = origin
        yield
    finally:
        current.origin = before
