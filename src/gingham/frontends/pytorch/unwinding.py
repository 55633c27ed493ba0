"""Keeps an error in a backward hook, or in a custom function's gradient, from aborting the process.

While torch unwinds such an error, it asks the device for its type, in code that must not fail. The device
answers in Python, where the error is still pending, and so any call fails. Here the error is put aside
instead, and raised again once the backward pass has returned.
"""

from collections.abc import Callable
from typing import Any

_put_aside: list[BaseException] = []


def clear_pending_error() -> None:
    try:
        int(*())  # A call that Python does not optimise notices one.
    except SystemError as error:
        _put_aside.append(error.__cause__ or error)


def raising_it(backward: Callable[..., Any], *arguments: Any, **options: Any) -> Any:
    try:
        return backward(*arguments, **options)
    except Exception:
        if _put_aside:
            raise _put_aside.pop() from None
        raise
