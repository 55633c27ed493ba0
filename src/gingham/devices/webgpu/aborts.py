"""Says why the process has ended, when wgpu ends it.

wgpu aborts if it learns of a lost device while submitting or waiting. On Unix that is a signal, delivered on
the thread that called. A handler set through Python's `signal` would run too late, so it is set through C's.
Windows runs no handler at all. There another process waits for this one's end, and reads its last words from
memory that they share.
"""

import contextlib
import ctypes
import mmap
import os
import signal
import subprocess
import sys
import threading
from collections.abc import Iterator

from gingham.base.errors import DeviceLostError
from gingham.base.messages import say

FAIL_FAST, PAGE = 0xC0000409, 1024
WITNESS = """
import _winapi, mmap, sys
page, parent = mmap.mmap(-1, {size}, {tag!r}), _winapi.OpenProcess(_winapi.PROCESS_ALL_ACCESS, False, {pid})
print("ready", flush=True)
_winapi.WaitForSingleObject(parent, _winapi.INFINITE)
if _winapi.GetExitCodeProcess(parent) == {status} and page[0]:
    print(page[1:].rstrip(bytes(1)).decode(errors="replace"), file=sys.stderr)
"""
_at_risk: dict[int, str] = {}
"""For each thread that is in such a call, its device's name."""
_page: mmap.mmap | None = None
"""Whether any thread is, and then the message."""


def call_witness(device: str) -> None:
    global _page
    if sys.platform == "win32" and not _page:
        tag = f"gingham-{os.getpid()}"
        _page = mmap.mmap(-1, PAGE, tag)
        _page.write(f"\0gingham: {DeviceLostError.of(device)}".encode()[:PAGE])
        script = WITNESS.format(size=PAGE, tag=tag, pid=os.getpid(), status=FAIL_FAST)
        witness = subprocess.Popen(
            [sys.executable, "-I", "-S", "-c", script],
            stdin=subprocess.DEVNULL,
            stdout=subprocess.PIPE,
            creationflags=subprocess.CREATE_NEW_PROCESS_GROUP,  # Ctrl-C is not meant for it.
        )
        assert witness.stdout
        with witness.stdout:
            witness.stdout.readline()


_Handler = ctypes.CFUNCTYPE(None, ctypes.c_int)
_set_handler = ctypes.CDLL("ucrtbase" if sys.platform == "win32" else None).signal
_set_handler.argtypes, _set_handler.restype = (ctypes.c_int, ctypes.c_void_p), ctypes.c_void_p


def _on_abort(number: int) -> None:
    if name := _at_risk.get(threading.get_ident()):
        say(str(DeviceLostError.of(name)))
        sys.stdout.flush()
        os._exit(1)
    _set_handler(number, _usual_handler)
    signal.raise_signal(number)


_our_handler = _Handler(_on_abort)
_usual_handler: int | None = None


@contextlib.contextmanager
def explaining_aborts(device: str) -> Iterator[None]:
    global _usual_handler
    ours = ctypes.cast(_our_handler, ctypes.c_void_p).value
    if (previous := _set_handler(signal.SIGABRT, ours)) != ours:
        _usual_handler = previous
    _at_risk[threading.get_ident()] = device
    try:
        if _page:
            _page[0] = True
        yield
    finally:
        del _at_risk[threading.get_ident()]
        if _page:
            _page[0] = bool(_at_risk)
