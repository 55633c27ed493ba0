"""Loads gingham's C libraries. They link to neither Python nor a driver, and are given their functions."""

import ctypes
import importlib
import sys
from pathlib import Path
from typing import Any

SUFFIX = {"win32": ".dll", "darwin": ".dylib"}.get(sys.platform, ".so")


def load(name: str) -> tuple[Any, Any]:
    """cffi's `ffi` and `lib`. It is never unloaded, since JAX calls it while Python exits."""
    module = importlib.import_module(f"{name}_api")
    path = Path(str(module.__file__)).with_name(name.rpartition(".")[2] + SUFFIX)
    ffi = module.ffi
    lib = ffi.dlopen(ffi.cast("void *", ctypes.CDLL(str(path))._handle))
    supply(ffi, lib.py, ctypes.pythonapi)
    return ffi, lib


def supply(ffi: Any, functions: Any, library: ctypes.CDLL) -> None:
    """Fills each field of a structure with the library's function of that name."""
    for name, field in ffi.typeof(functions).fields:
        address = ctypes.cast(library[name], ctypes.c_void_p).value
        setattr(functions, name, ffi.cast(field.type, address))
