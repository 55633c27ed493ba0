"""The driver's compiler runs in a process of its own, where a crash or a hang harms nothing."""

import contextlib
import math
import os
import pickle
import signal
import subprocess
import sys
import threading
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from gingham.base.errors import DeviceError
from gingham.base.processes import own_module
from gingham.devices.discovery import open_driver
from gingham.devices.driver import Buffer, BuildError, DeviceInfo, KernelBinding, KernelDriver
from gingham.runtime.memory import capacity_for

LARGEST_TRIAL = 16 << 20


class CrashError(BuildError):
    """The build process died."""


class NoDeviceError(DeviceError):
    """A build process could not open the device."""


class Entry(NamedTuple):
    """What it takes to launch one group of a kernel on blank buffers."""

    name: str
    group_size: int
    inputs: int
    outputs: int
    status: bool
    largest: int
    constants: tuple[int, ...] = ()


class Order(NamedTuple):
    """Kernels that are built as one binary."""

    sources: Sequence[str]
    optimise: bool
    entries: Sequence[Entry]


class Worker:
    def __init__(self, info: DeviceInfo) -> None:
        command, variables = own_module("gingham.runtime.worker")
        self.process = subprocess.Popen(
            command,
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=subprocess.DEVNULL,
            env=variables,
        )
        self._ready = False
        self._send(info)

    @property
    def alive(self) -> bool:
        return self.process.poll() is None

    def _send(self, message: object) -> None:
        assert self.process.stdin
        with contextlib.suppress(OSError):  # A dead worker shows when its answer is awaited.
            pickle.dump(message, self.process.stdin)
            self.process.stdin.flush()

    def build(self, order: Order, timeout: float) -> bytes:
        """The binary, or a BuildError."""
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
            self._send((order.sources, order.optimise, list(map(tuple, order.entries))))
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
        return bytes(answer)

    def close(self) -> int:
        self.process.kill()
        for pipe in (self.process.stdin, self.process.stdout):
            with contextlib.suppress(OSError):
                assert pipe
                pipe.close()
        return self.process.wait()


def _try_out(driver: KernelDriver, program: object, entries: Sequence[Entry]) -> None:
    """Some drivers compile only at the first launch, and crash there."""

    def blank(size: int) -> Buffer:
        driver.fill(buffer := driver.allocate(capacity_for(size)), 0, 0, capacity_for(size))
        return buffer

    for entry in (entry for entry in entries if entry.largest <= LARGEST_TRIAL):
        zeros, *written = (blank(entry.largest) for _ in range(1 + entry.outputs))
        written += [blank(4 * len(entry.constants))] * bool(entry.constants)
        if entry.constants:
            driver.finish()
            driver.write(written[-1], np.array(entry.constants, np.uint32).view(np.uint8))
        arguments = dict(enumerate([zeros] * entry.inputs + written + [blank(0)] * entry.status))
        driver.bind(KernelBinding(program, entry.name, 1, entry.group_size, arguments, {}))([])
        driver.finish()


def serve() -> None:
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    answers = os.fdopen(os.dup(1), "wb")
    os.dup2(2, 1)  # Drivers print.
    driver = open_driver(pickle.load(sys.stdin.buffer))
    assert isinstance(driver, KernelDriver)
    answer: object = True
    while True:
        pickle.dump(answer, answers)
        answers.flush()
        sources, optimise, entries = pickle.load(sys.stdin.buffer)
        try:
            program = driver.compile(sources, optimise)
            answer = driver.binary(program)
            with contextlib.suppress(BuildError):  # Loading a bad binary can crash, too.
                program = driver.load(answer, optimise)
            with contextlib.suppress(MemoryError):
                _try_out(driver, program, [Entry(*entry) for entry in entries])
        except (BuildError, DeviceError) as error:
            answer = str(error)


if __name__ == "__main__":
    serve()
