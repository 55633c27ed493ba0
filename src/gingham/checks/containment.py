"""A bug in a check is gingham's own. It costs one notice, and never a result or the run."""

import traceback
from collections.abc import Callable
from pathlib import Path
from typing import TypeVar

from gingham.base.errors import DeviceFullError, GinghamError
from gingham.base.interruptions import is_interruption
from gingham.base.messages import say
from gingham.runtime.executor import LostLaunchError
from gingham.runtime.report import FAILED_CHECKS, Report

T = TypeVar("T")


def is_a_bug(error: Exception) -> bool:
    """All but what checks and drivers raise on purpose, and what a signal's handler raises."""
    is_meant = isinstance(error, GinghamError | LostLaunchError | DeviceFullError)
    return not (is_meant or is_interruption(error))


def note_failed_check(error: Exception, report: Report) -> None:
    report.counts[FAILED_CHECKS] += 1
    if report.counts[FAILED_CHECKS] == 1:
        place = traceback.extract_tb(error.__traceback__)[-1]
        gist = f"{type(error).__name__}: {error}".splitlines()[0][:200]
        say(
            f"a check could not be made ({gist}, at {Path(place.filename).name}:{place.lineno}). "
            "The run goes on without it, and its results are unaffected. Please report this."
        )


def contained(check: Callable[[], T], report: Report) -> T | None:
    """None if it breaks. For checks that leave nothing to undo."""
    try:
        return check()
    except Exception as error:
        if not is_a_bug(error):
            raise
        note_failed_check(error, report)
        return None
