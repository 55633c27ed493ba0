"""Keeps Ctrl-C, or an error in a backward hook, from aborting the process.

Torch asks the device for its type in code that must not fail. It looks up a method, lets signals' handlers
run, and calls the method. Two things would fail there:

- A pending error, while torch unwinds one. It is put aside, and raised once the backward pass has returned.
- A handler that raises. Between the lookup and the call, its signal is only noted, and then sent again.

A Python function would itself run handlers, so both steps are chains of built-in iterators.
"""

import _thread
import ctypes
import functools
import operator
from collections.abc import Callable, Iterator
from itertools import repeat, starmap
from typing import Any

_Error = ctypes.c_void_p * 3
"""Its type, value and traceback."""
_NONE = bytes(_Error())
_put_aside = {_NONE}
_askers: list[None] = []
_deferred: list[int] = []


def _after(steps: list[Iterator[Any]], result: object) -> Iterator[Any]:
    return map(operator.itemgetter(-1), zip(*steps, repeat(result)))


def method_giving(answer: object) -> property:
    error, nothing = _Error(), repeat(())
    places = [ctypes.byref(error, n * ctypes.sizeof(ctypes.c_void_p)) for n in range(3)]
    fetch = starmap(ctypes.pythonapi.PyErr_Fetch, repeat(places))
    note = map(_put_aside.add, map(bytes, repeat(error)))
    each: Any = functools.partial(map, _thread.interrupt_main)
    resend = map(any, map(each, repeat(_deferred)))
    call = _after(
        [starmap(_askers.pop, nothing), resend, starmap(_deferred.clear, nothing)], answer
    )
    lookup = _after([fetch, note, map(_askers.append, repeat(None))], call.__next__)
    return property(functools.partial(next, lookup))


def defers(number: int) -> bool:
    """Notes the signal, if torch is between the lookup and the call."""
    if _askers:
        _deferred.append(number)
    return bool(_askers)


def raising_it(backward: Callable[..., Any], *arguments: Any, **options: Any) -> Any:
    try:
        return backward(*arguments, **options)
    except Exception:
        if not (pending := _put_aside - {_NONE}):
            raise
    _put_aside.difference_update(pending)
    ctypes.pythonapi.PyErr_Restore(*map(ctypes.c_void_p, _Error.from_buffer_copy(pending.pop())))
