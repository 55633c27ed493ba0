"""The compiled part of the drivers. It links to none of them, and is given their functions."""

import ctypes
import importlib
from typing import Any

_module = importlib.import_module("gingham.devices._launch_loop")
ffi, lib = _module.ffi, _module.lib


def supply(functions: Any, library: str) -> None:
    """Fills each field of a structure with the library's function of that name."""
    loaded = ctypes.CDLL(library)
    for name, field in ffi.typeof(functions).fields:
        address = ctypes.cast(loaded[name], ctypes.c_void_p).value
        setattr(functions, name, ffi.cast(field.type, address))
