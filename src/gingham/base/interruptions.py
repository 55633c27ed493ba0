"""Tells what stops a program from outside, such as Ctrl-C, from an error in the code that was running."""

import functools
import signal
import sys
import traceback
from types import FrameType


def is_interruption(error: BaseException) -> bool:
    """A signal's handler may raise anything, in whatever code the signal finds running."""
    # A look at the catcher's variables would keep the error, and with it all its callers' arrays.
    inner = error.__traceback__ and error.__traceback__.tb_next
    frames = (frame for frame, _ in traceback.walk_tb(inner))
    return not isinstance(error, Exception) or any(map(_handles_a_signal, frames))


def is_quitting() -> bool:
    """Ctrl-C has ended the main thread, and there is no prompt to return to."""
    ending = getattr(sys, "last_value", None)
    return isinstance(ending, KeyboardInterrupt) and not hasattr(sys, "ps1")


def _handles_a_signal(frame: FrameType) -> bool:
    """It was given the frame that it interrupted. Some handlers delete that, and some retire."""
    code, names = frame.f_code, frame.f_locals
    given = [names.get(name) for name in code.co_varnames[: code.co_argcount + 1]]
    given += [x for packed in given if isinstance(packed, tuple) for x in packed]
    return (frame.f_back is not None and any(x is frame.f_back for x in given)) or any(
        code is _code_of(signal.getsignal(number)) for number in signal.valid_signals()
    )


def _code_of(handler: object) -> object:
    function = handler.func if isinstance(handler, functools.partial) else handler
    return getattr(function, "__code__", None)
