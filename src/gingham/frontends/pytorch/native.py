"""The functions of `native.c`, as built-ins. They use only Python's stable interface, and none of torch's C++.

new_tensor(layout)            A tensor with a cell of its own
add(tape, plan, cells, ...)   The body of `Tape.add`
describe(name, arguments, ...) A call's facts as bytes, or None. It adds to a list of cells.
repeat, repeat_view           Stand in front of a kernel. See `recording/repeats.py`.
look_up_type, answer_type     See `unwinding.py`
"""

import ctypes
import sys
from collections.abc import Callable
from typing import Any

import torch

from gingham.base.native import load

ffi, lib = load("gingham.frontends.pytorch._native")
_kept: list[object] = []
_built_in = ctypes.PYFUNCTYPE(ctypes.py_object, ctypes.c_size_t, ctypes.py_object, ctypes.c_void_p)(
    ("PyCFunction_NewEx", ctypes.pythonapi)
)
_methods = {
    ffi.string(x.name).decode(): int(ffi.cast("uintptr_t", lib.methods + n))
    for n, x in enumerate(lib.methods)
}


def function(name: str, context: object = None) -> Callable[..., Any]:
    made: Callable[..., Any] = _built_in(_methods[name], context, None)
    return made


def _fill(structure: Any, values: dict[str, object]) -> None:
    _kept.append(values)
    for field, value in values.items():
        setattr(structure, field, ffi.cast("Object", id(value)))


def supply(**values: object) -> None:
    _fill(lib.given, values)


_fill(lib.name, {x: sys.intern(x) for x, _ in ffi.typeof(lib.name).fields})
supply(none=None, no=False, yes=True, list=list, tuple=tuple, real=float, whole=int)
supply(exception=Exception, tensor=torch.Tensor)
supply(
    known_by_hash={
        type(None),
        bool,
        str,
        torch.dtype,
        torch.device,
        torch.layout,
        torch.memory_format,
    }
)
_pointer_in = ctypes.PYFUNCTYPE(ctypes.c_void_p, ctypes.py_object, ctypes.c_char_p)(
    ("PyCapsule_GetPointer", ctypes.pythonapi)
)
lib.exchange = ffi.cast(
    "Exchange *", _pointer_in(torch.Tensor.__dlpack_c_exchange_api__, b"dlpack_exchange_api")
)
