"""Shares builds among worker processes, which are started as they are needed.

Only the pool's threads talk to workers. On the main thread, Ctrl-C could come between an order and its
answer, which the next order would then take for its own.
"""

import contextlib
import functools
import os
import queue
from multiprocessing.pool import AsyncResult, ThreadPool

import psutil

from gingham.base.interruptions import is_interruption
from gingham.devices.driver import DeviceInfo
from gingham.runtime.worker import CrashError, NoDeviceError, Order, Worker

MOST_WORKERS = 8
MEMORY_PER_WORKER = 1 << 30
"""On the host, for the driver's compiler, and on the device, which each opens."""


def affordable_workers(info: DeviceInfo) -> int:
    memory = min(info.target.memory_bytes, psutil.virtual_memory().available)
    return max(min(os.cpu_count() or 1, MOST_WORKERS, round(memory / MEMORY_PER_WORKER)), 1)


class BuildPool:
    def __init__(self, info: DeviceInfo, timeout: float) -> None:
        self._info, self._timeout = info, timeout
        self._idle: queue.SimpleQueue[Worker] = queue.SimpleQueue()
        self._workers: list[Worker] = []

    def start(self, order: Order) -> "AsyncResult[bytes]":
        return self._threads.apply_async(self._build, [order])

    def build(self, order: Order) -> bytes:
        try:
            return self.start(order).get()
        except BaseException as error:
            if is_interruption(error):
                self.close()
            raise

    def _build(self, order: Order) -> bytes:
        """One crash proves nothing: PoCL has them when two processes build the same source."""
        idle = self._idle
        try:
            return self._build_once(order)
        except CrashError:
            if idle is not self._idle:  # `close` has killed it.
                raise
            return self._build_once(order)
        except NoDeviceError:  # A small card may have room only for those that are there.
            while idle is self._idle and any(x.alive for x in self._workers):
                with contextlib.suppress(queue.Empty):
                    return self._build_once(order, idle.get(timeout=0.2))
            raise

    def _build_once(self, order: Order, worker: Worker | None = None) -> bytes:
        try:
            worker = worker or self._idle.get_nowait()
        except queue.Empty:
            self._workers.append(worker := Worker(self._info))
        try:
            return worker.build(order, self._timeout)
        finally:
            if worker.alive:
                self._idle.put(worker)

    @functools.cached_property
    def _threads(self) -> ThreadPool:
        """Unlike an executor, this still takes work at exit, when the last call may need a repair."""
        return ThreadPool(affordable_workers(self._info))

    def dismiss_all_but_one(self) -> None:
        while self._idle.qsize() > 1:
            self._idle.get().close()
        self._workers = [worker for worker in self._workers if worker.alive]

    def close(self) -> None:
        """Gives up what is under way. A later build starts afresh."""
        if threads := self.__dict__.pop("_threads", None):
            threads.terminate()
        self._idle = queue.SimpleQueue()
        while self._workers:
            self._workers.pop().process.kill()
