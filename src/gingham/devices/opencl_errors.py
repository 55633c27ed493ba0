"""Turns pyopencl's errors into gingham's."""

import functools
from collections.abc import Callable
from typing import Any, ParamSpec, TypeVar

import pyopencl

from gingham.base.errors import DeviceError

cl: Any = pyopencl
P = ParamSpec("P")
T = TypeVar("T")


def _failure(text: str, lacks_memory: bool) -> Exception:
    if lacks_memory:
        return MemoryError(text)
    return DeviceError(
        f"The OpenCL driver failed: {text}. If this happens again, update the driver, "
        "or choose another device with GINGHAM_DEVICE."
    )


def failed(action: str, status: int) -> Exception:
    text = f"{action} failed: {cl.status_code.to_string(status, '<status %d>')}"
    return _failure(text, status == cl.status_code.MEM_OBJECT_ALLOCATION_FAILURE)


def translated(method: Callable[P, T]) -> Callable[P, T]:
    @functools.wraps(method)
    def translating(*arguments: P.args, **options: P.kwargs) -> T:
        try:
            return method(*arguments, **options)
        except cl.Error as error:
            raise _failure(str(error), isinstance(error, cl.MemoryError)) from None

    return translating
