"""Keeps Ctrl-C, or an error in a backward hook, from aborting the process.

Torch asks the device for its type in code that must not fail. It looks up a method, lets signals' handlers
run, and calls the method. Two things would fail there:

- A pending error, while torch unwinds one. It is put aside, and raised once the backward pass has returned.
- A handler that raises. Between the lookup and the call, its signal is only noted, and then sent again.

A Python function would itself run handlers, so both steps are in C.
"""

import ctypes
import functools
from collections.abc import Callable
from typing import Any

from gingham.frontends.pytorch import native
from gingham.frontends.pytorch.native import ffi, lib


def method_giving(answer: object) -> property:
    # Torch would take a bare built-in for its own method.
    native.supply(device_type=answer, answer=functools.partial(native.function("answer_type")))
    return property(native.function("look_up_type"))


def defers(number: int) -> bool:
    """Notes the signal, if torch is between the lookup and the call."""
    if lib.askers:
        lib.deferred[0] = lib.deferred[number] = b"\1"
    return bool(lib.askers)


def raising_it(backward: Callable[..., Any], *arguments: Any, **options: Any) -> Any:
    try:
        return backward(*arguments, **options)
    except Exception:
        if not lib.put_aside[0]:
            raise
    error = [ctypes.c_void_p(int(ffi.cast("uintptr_t", x))) for x in lib.put_aside]
    lib.put_aside[0] = ffi.NULL
    ctypes.pythonapi.PyErr_Restore(*error)
