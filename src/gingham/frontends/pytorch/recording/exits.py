"""Makes an error that is found only at exit fail the process."""

import atexit
import functools
import sys
import traceback
from collections.abc import Callable

import wrapt

from gingham.engine import local


class _Unflushable(wrapt.ObjectProxy):  # type: ignore[misc]
    """Python ends with status 120 if it cannot flush stderr. `os._exit` would lose what open files hold."""

    def flush(self) -> None:
        self.__wrapped__.flush()
        if sys.is_finalizing():
            raise OSError


@functools.cache
def run_last(action: Callable[[], None]) -> None:
    def run() -> None:
        try:
            action()
        except Exception:
            traceback.print_exc()
            sys.stderr = _Unflushable(sys.stderr)

    local.engine()  # Opened first, it closes last.
    atexit.register(run)
