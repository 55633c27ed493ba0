"""Shares work among worker processes, which are started as they are needed, and leave when they are idle.

A small program needs only its kernels built. For a large one all the workers are **mustered**: they import the
compiler and the reference, which takes a second, and can then generate and compare kernels too.

Only the pool's threads talk to workers. On the main thread, Ctrl-C could come between an order and its
answer, which the next order would then take for its own.
"""

import contextlib
import functools
import os
import pkgutil
import queue
import threading
import time
from collections.abc import Callable, Hashable, Iterator, Sequence
from multiprocessing.pool import AsyncResult, ThreadPool
from typing import Any, TypeVar

import psutil

from gingham.base.interruptions import is_interruption
from gingham.devices.driver import DeviceInfo
from gingham.runtime.worker import CrashError, NoDeviceError, Worker

T = TypeVar("T")
MOST_WORKERS, FEWEST_MUSTERED = 16, 3
IDLE_SECONDS = 15
MUSTERED_MODULES = "gingham.runtime.rendering", "gingham.checks.screening"
MEMORY_PER_WORKER = 1 << 30
"""On the host, for the driver's compiler, and on the device, which each opens."""


def affordable_workers(info: DeviceInfo) -> int:
    memory = min(info.target.memory_bytes, psutil.virtual_memory().available)
    return max(min(os.cpu_count() or 1, MOST_WORKERS, round(memory / MEMORY_PER_WORKER)), 1)


def _import(_: object) -> None:
    for name in MUSTERED_MODULES:
        pkgutil.resolve_name(name)


class WorkerPool:
    def __init__(self, info: DeviceInfo, timeout: float) -> None:
        self._info, self._timeout = info, timeout
        self._idle: queue.SimpleQueue[Worker] = queue.SimpleQueue()
        self._workers: list[Worker] = []
        self._dismissal: threading.Thread | None = None
        self._last_used, self.is_mustered = 0.0, False
        self._kept: dict[str, Any] = {}
        self.orders: dict[Hashable, Any] = {}
        """Work whose results are wanted later. They are forgotten if it is given up."""

    @functools.cached_property
    def size(self) -> int:
        return affordable_workers(self._info)

    def muster(self) -> None:
        """Unless there are too few cores to gain by it."""
        if not self.is_mustered and self.size >= FEWEST_MUSTERED:
            self.is_mustered = True
            for _ in range(self.size):
                self.start(_import)

    @contextlib.contextmanager
    def lending(self, name: str, make: Callable[[], T]) -> Iterator[T]:
        """Something costly, such as pinned memory, which is kept for as long as the workers are mustered."""
        kept = self._kept
        yield (thing := kept.pop(name, None) or make())
        if self.is_mustered:
            kept[name] = thing

    def start(self, function: Callable[..., T], *arguments: Any) -> "AsyncResult[T]":
        """The function takes the worker's driver first."""
        return self._threads.apply_async(self._call, [function, arguments])

    def run(self, function: Callable[..., T], *arguments: Any) -> T:
        try:
            return self.start(function, *arguments).get()
        except BaseException as error:
            if is_interruption(error):
                self.close()
            raise

    def _call(self, function: Callable[..., Any], arguments: Sequence[Any]) -> Any:
        """One crash proves nothing: PoCL has them when two processes build the same source."""
        idle, once = self._idle, functools.partial(self._call_once, function, arguments)
        try:
            return once()
        except CrashError:
            if idle is not self._idle:  # `close` has killed it.
                raise
            return once()
        except NoDeviceError:  # A small card may have room only for those that are there.
            while idle is self._idle and any(x.alive for x in self._workers):
                with contextlib.suppress(queue.Empty):
                    return once(idle.get(timeout=0.2))
            raise

    def _call_once(
        self, function: Callable[..., Any], arguments: Sequence[Any], worker: Worker | None = None
    ) -> Any:
        try:
            worker = worker or self._idle.get_nowait()
        except queue.Empty:
            self._workers.append(worker := Worker(self._info))
        try:
            return worker.call(function, arguments, self._timeout)
        finally:
            if worker.alive:
                self._idle.put(worker)
            self._put_off_dismissal()

    @functools.cached_property
    def _threads(self) -> ThreadPool:
        """Unlike an executor, this still takes work at exit, when the last call may need a repair."""
        return ThreadPool(self.size)

    def _put_off_dismissal(self) -> None:
        self._last_used = time.monotonic()
        if len(self._workers) > 1 and not self._dismissal:
            self._dismissal = threading.Thread(target=self._dismiss_when_idle, daemon=True)
            self._dismissal.start()

    def _dismiss_when_idle(self) -> None:
        """All but one, since each holds memory on the host and on the device."""
        while (left := self._last_used + IDLE_SECONDS - time.monotonic()) > 0:
            time.sleep(left)
        self.is_mustered, self._dismissal, self._kept = False, None, {}
        with contextlib.suppress(queue.Empty, ValueError):  # Another thread has been quicker.
            while self._idle.qsize() > 1:
                (worker := self._idle.get_nowait()).close()
                self._workers.remove(worker)

    def close(self) -> None:
        """Gives up what is under way. Later work starts afresh."""
        if threads := self.__dict__.pop("_threads", None):
            threads.terminate()
        self._idle, self.is_mustered, self._kept = queue.SimpleQueue(), False, {}
        workers, self._workers, self.orders = self._workers, [], {}
        for worker in workers:
            worker.process.kill()
