"""Holds a signal's handler back while gingham's bookkeeping is half done.

Python runs a handler between any two bytecodes. Torch's own kernels are C++, so a handler there always finds
whole tensors, and may read or save them. Ours are Python. So a signal that finds a `holding` function on the
stack is only noted, and is sent again as that function returns.

Ctrl-C must not wait for a compiler or a device. Python's own handler for it computes nothing, so it may run
in the parts that are marked `interruptible`. A script's own handler does so at the second Ctrl-C.
"""

import _signal  # type: ignore[import-not-found]
import _thread
import contextlib
import functools
import signal
import traceback
from collections.abc import Callable, Iterator
from itertools import repeat, takewhile
from types import CodeType, FrameType
from typing import Any, ParamSpec, TypeVar

from gingham.frontends.pytorch import unwinding
from gingham.frontends.pytorch.recording import authors

P = ParamSpec("P")
T = TypeVar("T")
EVENT_LOOPS = "asyncio.unix_events", "uvloop.loop"
"""Their handlers do nothing. They read signals from a pipe, and would hear one twice that was sent again."""
_noted: list[Any] = []


def _resending() -> Iterator[None]:
    """Built-in iterators run no handler, so the signals wait for whatever frame comes next."""
    return map(_thread.interrupt_main, map(list.pop, takewhile(bool, repeat(_noted))))


def holding(function: Callable[P, T]) -> Callable[P, T]:
    @functools.wraps(function)
    def held(*arguments: P.args, **options: P.kwargs) -> T:
        try:
            return function(*arguments, **options)
        finally:
            if _noted:
                _ = [*_resending()]

    return held


def interruptible(function: Callable[P, T]) -> Callable[P, T]:
    @functools.wraps(function)
    def exposed(*arguments: P.args, **options: P.kwargs) -> T:
        if _noted:
            list(_resending())
        return function(*arguments, **options)

    return exposed


_HOLDING, _INTERRUPTIBLE = holding(id).__code__, interruptible(id).__code__


def _marks(frame: FrameType | None) -> list[CodeType]:
    """Innermost first."""
    codes = (x.f_code for x, _ in traceback.walk_stack(frame)) if frame else ()
    return [x for x in codes if x is _HOLDING or x is _INTERRUPTIBLE]


def is_holding(frame: FrameType | None) -> bool:
    return _HOLDING in _marks(frame)


class _Patient:
    def __init__(self, handler: Callable[..., Any]) -> None:
        self.handler = handler

    def __call__(self, number: int, frame: FrameType | None) -> Any:
        if unwinding.defers(number):
            return None
        is_urgent = self.handler is signal.default_int_handler or (
            number == signal.SIGINT and number in _noted
        )
        marks = _marks(frame)
        if _HOLDING in marks and not (is_urgent and marks[0] is _INTERRUPTIBLE):
            return None if number in _noted else _noted.append(number)
        with authors.writing_as(authors.Authorship(authors.Author())):
            return self.handler(number, frame)


def install() -> None:
    """For today's handlers and later ones. Whoever asks for a handler gets the plain one."""
    put, get = _signal.signal, _signal.getsignal

    def patient(handler: Any) -> Any:
        waits = callable(handler) and getattr(handler, "__module__", "") not in EVENT_LOOPS
        return _Patient(handler) if waits else handler

    def plain(handler: Any) -> Any:
        return handler.handler if isinstance(handler, _Patient) else handler

    _signal.signal = lambda n, handler: plain(put(n, patient(handler)))
    _signal.getsignal = lambda n: plain(get(n))
    with contextlib.suppress(ValueError):  # Only the main thread may set one.
        for number in filter(lambda n: callable(get(n)), range(1, _signal.NSIG)):
            _signal.signal(number, get(number))
