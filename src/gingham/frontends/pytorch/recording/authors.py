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
class Authorship:
    """Each backward pass has one of its own."""

    author: Author
    is_backward: bool = False


class _Current(threading.local):
    def __init__(self) -> None:
        self.authorship = Authorship(Author())


current = _Current()


@contextlib.contextmanager
def writing_as(authorship: Authorship) -> Iterator[None]:
    before = current.authorship
    try:
        current.authorship = authorship
        yield
    finally:
        current.authorship = before


def recording() -> Authorship:
    """For an operation that is being recorded now."""
    (by := current.authorship).author.has_recorded = True
    return by
