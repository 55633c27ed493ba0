"""A process that has the device open, and calls the functions that it is sent.

The driver's compiler runs there, where a crash or a hang harms nothing. So does work that the GIL would
otherwise keep on one core.
"""

import contextlib
import math
import pickle
import subprocess
import threading
from collections.abc import Callable, Sequence
from typing import Any

from gingham.base.errors import DeviceError
from gingham.base.processes import own_module
from gingham.devices.driver import BuildError, DeviceInfo
from gingham.graph.location import PicklerWithoutLocations

PIPE_BYTES = 1 << 20
KEEPING_PAGES = {"MALLOC_MMAP_THRESHOLD_": str(32 << 20), "MALLOC_TRIM_THRESHOLD_": str(128 << 20)}
"""Or glibc would give each large array fresh pages, which costs more than the reference's work on it."""


class CrashError(BuildError):
    """The build process died."""


class NoDeviceError(DeviceError):
    """A build process could not open the device."""


class Worker:
    def __init__(self, info: DeviceInfo) -> None:
        command, variables = own_module("gingham.runtime.worker_main")
        self.process = subprocess.Popen(
            command,
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=subprocess.DEVNULL,
            env=KEEPING_PAGES | variables,
            pipesize=PIPE_BYTES,
        )
        self._ready = False
        self._send(info)

    @property
    def alive(self) -> bool:
        return self.process.poll() is None

    def _send(self, message: object) -> None:
        assert self.process.stdin
        with contextlib.suppress(OSError):  # A dead worker shows when its answer is awaited.
            PicklerWithoutLocations(self.process.stdin, pickle.HIGHEST_PROTOCOL).dump(message)
            self.process.stdin.flush()

    def call(self, function: Callable[..., Any], arguments: Sequence[Any], timeout: float) -> Any:
        """The function takes the worker's driver first. Any failure is a BuildError."""
        assert self.process.stdout
        expired = threading.Event()

        def expire() -> None:
            expired.set()
            self.process.kill()

        timer = threading.Timer(min(timeout, threading.TIMEOUT_MAX), expire)
        timer.daemon = True
        try:
            if not self._ready:
                self._ready = pickle.load(self.process.stdout)
            timer.start()
            self._send((function, arguments))
            answer = pickle.load(self.process.stdout)
        except (EOFError, pickle.UnpicklingError):
            status = self.close()
            if not self._ready:
                raise NoDeviceError(
                    f"Gingham's build process could not open the device (exit status {status}). "
                    "Check that it has memory free, and lets two processes use it at once."
                ) from None
            if expired.is_set():
                raise BuildError(
                    f"the driver's compiler gave no answer in {math.ceil(timeout)} s"
                ) from None
            raise CrashError(f"the driver's compiler crashed (exit status {status})") from None
        finally:
            timer.cancel()
        if isinstance(answer, str):
            raise BuildError(answer)
        return answer

    def close(self) -> int:
        self.process.kill()
        for pipe in (self.process.stdin, self.process.stdout):
            with contextlib.suppress(OSError):
                assert pipe
                pipe.close()
        return self.process.wait()
