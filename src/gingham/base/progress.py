"""Shows that slow work is going on. Quick work shows nothing."""

import contextlib
import time
from collections.abc import Callable, Iterator

from rich.console import Console
from rich.progress import BarColumn, MofNCompleteColumn, Progress, TextColumn, TimeElapsedColumn

from gingham.base.messages import say_once

PATIENCE = 2.0
WORTH_A_LINE = 100
"""Where stderr is no terminal, so many items get a line."""


@contextlib.contextmanager
def showing(what: str) -> Iterator[Callable[[int, int], None]]:
    """Gives a function to call now and then, with how many items are done and how many there are."""
    started, shown = time.monotonic(), False
    progress = Progress(
        TextColumn(f"gingham: {what}"),
        BarColumn(),
        MofNCompleteColumn(),
        TimeElapsedColumn(),
        console=Console(stderr=True),
        transient=True,
        redirect_stdout=False,
    )
    task = progress.add_task(what)

    def update(done: int, total: int) -> None:
        nonlocal shown
        progress.update(task, completed=done, total=total)
        if not shown and time.monotonic() - started > PATIENCE:
            if progress.console.is_terminal:
                shown = True
                progress.start()
            elif shown := total >= WORTH_A_LINE:
                say_once(f"{what}, which takes a while the first time.")

    try:
        yield update
    finally:
        if progress.live.is_started:
            progress.stop()
