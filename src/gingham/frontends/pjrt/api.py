"""Builds PJRT's table of functions, and guards the way from JAX's C++ into Python."""

import ctypes
import importlib
import threading
import traceback
from collections.abc import Callable
from types import TracebackType
from typing import Any

import jax

from gingham.base import native
from gingham.base.errors import (
    DeviceFullError,
    GinghamError,
    OutOfMemoryError,
    SettingError,
    UnsupportedError,
)
from gingham.base.interruptions import is_interruption
from gingham.frontends import jax_private
from gingham.frontends.pjrt.functions import MAJOR, MINOR, NAMES

ffi, lib = native.load("gingham.frontends.pjrt._pjrt")

CANCELLED, INVALID_ARGUMENT, RESOURCE_EXHAUSTED, UNIMPLEMENTED, INTERNAL = 1, 3, 8, 12, 13
CODES = {
    SettingError: INVALID_ARGUMENT,
    DeviceFullError: RESOURCE_EXHAUSTED,
    OutOfMemoryError: RESOURCE_EXHAUSTED,
    UnsupportedError: UNIMPLEMENTED,
}

Handler = Callable[[Any], None]
HANDLERS: dict[int, tuple[Any, Handler]] = {}
"""By function number: the type of its argument structure, and what fills that in."""
WAYS_OUT: dict[int, Callable[[Any, BaseException], None]] = {}
"""For the functions that may take long: what fills in the structure after an interruption."""


def serves(name: str, layout: str | None = None) -> Callable[[Handler], Handler]:
    def register(handler: Handler) -> Handler:
        HANDLERS[NAMES.index(name)] = ffi.typeof(f"{layout or name}_Args *"), handler
        return handler

    return register


def when_interrupted(name: str, way_out: Callable[[Any, BaseException], None]) -> None:
    WAYS_OUT[NAMES.index(name)] = way_out


def _error(code: int, text: str) -> Any:
    encoded = text.encode(errors="replace")
    return lib.new_error(code, encoded, len(encoded))


def as_error(error: Exception) -> Any:
    """What JAX is told. An interruption is raised again instead."""
    if is_interruption(error):
        raise error
    if isinstance(error, GinghamError | DeviceFullError):
        codes = (code for kind, code in CODES.items() if isinstance(error, kind))
        return _error(next(codes, INTERNAL), str(error))
    trace = "".join(traceback.format_exception(error))
    return _error(INTERNAL, f"gingham has failed. Please report this:\n{trace}")


def _dispatch(number: int, arguments: Any, interruption: BaseException | None = None) -> Any:
    if number not in HANDLERS:
        return _error(UNIMPLEMENTED, f"gingham does not implement PJRT's {NAMES[number]}.")
    layout, handler = HANDLERS[number]
    try:
        if interruption and number in WAYS_OUT:
            WAYS_OUT[number](ffi.cast(layout, arguments), interruption)
        else:
            handler(ffi.cast(layout, arguments))
    except Exception as error:
        return as_error(error)
    return ffi.NULL


def _on_interruption(_: type, interruption: BaseException, trace: TracebackType | None) -> Any:
    """JAX would turn an error into an exception of its own, which the program's `except` misses.

    So the function succeeds, by its way out or by being done again, and the interruption follows.
    """
    try:
        given = trace.tb_frame.f_locals if trace else {}
        result = _dispatch(given["number"], given["arguments"], interruption)
    except BaseException:
        result = _error(CANCELLED, "Interrupted.")
    if threading.current_thread() is threading.main_thread():
        ctypes.pythonapi.Py_IncRef(ctypes.py_object(interruption.with_traceback(trace)))
        lib.raise_later(ffi.cast("void *", id(interruption)))
    return result


_entry = ffi.callback("Error *(int, void *)", _dispatch, onerror=_on_interruption)
_CAPSULE_NAME = b"pjrt_c_api"


def _make_client() -> Any:
    from gingham.engine import local

    for part in ("client", "buffers", "programs", "inspection"):
        importlib.import_module(f"gingham.frontends.pjrt.{part}")
    asked_for = jax_private.PLATFORM in (jax.config.values["jax_platforms"] or "")
    process, processes = jax_private.place_in_job()
    if processes > 1 and not asked_for:  # Joining MPI would disturb another platform's job.
        raise SettingError("With several processes, choose gingham with JAX_PLATFORMS=gingham.")
    local.start(process, processes)
    if asked_for:  # A bad setting or device name should show at once.
        for device in local.job.own:
            local.engine_of(device)
    jax_private.prepare_lowerings()
    jax_private.allow_compilation_cache()
    jax_private.refuse_to_compile_after_a_fork()
    return jax_private.make_client()


def register() -> None:
    if lib.python_entry:
        return
    lib.python_entry = _entry
    platforms = (jax.config.values["jax_platforms"] or "").split(",")
    if jax_private.PLATFORM in platforms and "cpu" not in platforms:
        # Callbacks and LAPACK run on JAX's CPU.
        jax.config.update("jax_platforms", ",".join([*platforms, "cpu"]))
    api = lib.api
    api.struct_size = ffi.offsetof("Api", "functions", len(NAMES))
    api.version.struct_size = ffi.sizeof("Version")
    api.version.major = MAJOR
    api.version.minor = MINOR
    for number, name in enumerate(NAMES):
        api.functions[number] = lib.native_function(name.encode(), number)
    new_capsule = ctypes.PYFUNCTYPE(
        ctypes.py_object, ctypes.c_void_p, ctypes.c_char_p, ctypes.c_void_p
    )(("PyCapsule_New", ctypes.pythonapi))
    address = int(ffi.cast("uintptr_t", ffi.addressof(lib, "api")))
    jax_private.register_plugin(new_capsule(address, _CAPSULE_NAME, None), _make_client)
