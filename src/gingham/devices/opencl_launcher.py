"""Feeds an OpenCL queue from C, and from a thread of its own where that pays.

A driver takes some 10 µs to queue a launch, and a training step has hundreds. So a long stretch is
posted as a job to a thread, while Python prepares the next step. Whatever follows a job must be a job
too, or wait for it. A short stretch is queued at once, since waking the thread costs as much.

A driver may find memory for a buffer only at its first use. The caller should hear of a failure there
while it still has its arguments, so after an allocation all is queued at once, up to the next fence.
If a job fails anyway, it keeps its place. Each later use of the device tries it again, and raises its
error, until the driver takes it: work that was accepted is never dropped.

No caller waits in the driver. A watcher, which is another thread in C, does that for it.
"""

from __future__ import annotations

import contextlib
import ctypes
import itertools
import sys
import threading
import weakref
from collections import deque
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple

from gingham.base.forks import is_forked
from gingham.base.native import supply
from gingham.devices.driver import Buffer, Fence, KernelBinding
from gingham.devices.native import ffi, lib
from gingham.devices.opencl_errors import cl, failed
from gingham.devices.waiting import SLICE, Waiter
from gingham.devices.watchdog import Dispatch

if TYPE_CHECKING:
    from gingham.base.dtypes import Array

POSTED_FROM = 8
"""Launches."""
SPINS = 100_000
"""About a millisecond."""


def _loader() -> ctypes.CDLL:
    """The one that pyopencl uses, which its wheels bring along. Only Windows does not find a
    library's functions through one that links to it."""
    module = Path(cl._cl.__file__)
    if sys.platform != "win32":
        return ctypes.CDLL(str(module))
    return ctypes.CDLL(str(next(module.parents[1].glob("pyopencl.libs/opencl*.dll"), "OpenCL")))


supply(ffi, lib.cl, _loader())
_release_kernel = ffi.cast("int (*)(void *)", lib.cl.clReleaseKernel)
_ALL_JOBS = ffi.new("Job *", {"ticket": sys.maxsize})
_watched: dict[Any, Any] = {}
"""What watchers are using: each job, by its outcome. One whose wait was given up stays for good."""


class OpenCLKernel:
    """A kernel whose fixed arguments are set. For each Kernel of its own, pyopencl would look up a
    Python function in a database, which takes longer than all the rest."""

    def __init__(self, binding: KernelBinding, dispatches: Sequence[Dispatch]) -> None:
        """The work of each dispatch is its share of what may be submitted at once."""
        program, name, _, self.group_size, fixed, self.moving, _ = binding
        self.dispatches, self._alive, status = dispatches, binding, ffi.new("int *")
        handle = lib.cl.clCreateKernel(program.int_ptr, name.encode(), status)
        if status[0]:
            raise failed(f"creating the kernel {name}", status[0])
        self.handle, self._owner = handle, ffi.gc(ffi.cast("void *", handle), _release_kernel)
        self.set_arguments(fixed)

    def exceeds(self, device: Any) -> bool:
        """Whether one group needs more registers or local memory than the device has."""
        ask = cl.Kernel.from_int_ptr(self.handle).get_work_group_info
        about = cl.kernel_work_group_info
        too_many_items = self.group_size > ask(about.WORK_GROUP_SIZE, device)
        return bool(too_many_items or ask(about.LOCAL_MEM_SIZE, device) > device.local_mem_size)

    def set_arguments(self, buffers: Mapping[int, Buffer]) -> None:
        for number, buffer in buffers.items():
            value = ffi.new("uintptr_t[]", [buffer.int_ptr])
            if status := lib.cl.clSetKernelArg(self.handle, number, ffi.sizeof(value), value):
                raise failed("setting a kernel's argument", status)


class Stretch:
    """Launches in the form that `launch_loop.c` takes. Its table has only the places that they use."""

    def __init__(self, launches: Sequence[OpenCLKernel], swaps: Sequence[tuple[int, int]]) -> None:
        used = [*(x.moving.values() for x in launches), *swaps]
        self.places = list(dict.fromkeys(place for places in used for place in places))
        own = {place: number for number, place in enumerate(self.places)}
        moves = [(n, own[place]) for x in launches for n, place in x.moving.items()]
        rows = [
            (x.handle, first * size, groups * size, size, 0 if first else len(x.moving), share)
            for x, size in ((x, x.group_size) for x in launches)
            for first, groups, share in x.dispatches
        ]
        pairs = [(own[first], own[second]) for first, second in swaps]
        arrays = ffi.new("Launch[]", rows), ffi.new("Pair[]", moves), ffi.new("Pair[]", pairs)
        self.native, self.length = ffi.new("Stretch *", (len(rows), len(pairs), *arrays)), len(rows)
        self._alive = launches, arrays


class Launcher:
    """One thread at a time may queue work, and any may wait."""

    def __init__(self, queue: Any, waiter: Waiter, spins: bool) -> None:
        self._handle, self._waiter, self._spins = queue.int_ptr, waiter, SPINS * spins
        self._idle_watchers: list[Any] = []
        self._native = lib.new_launcher(self._handle)
        self._jobs: deque[tuple[Any, ...]] = deque()
        """The latest, each with what it points to."""
        self._has_failed, self._lock = False, threading.Lock()
        self.has_new_buffers = False
        weakref.finalize(self, _close, self._native, self._jobs, queue).atexit = False

    def replay(self, stretch: Stretch, table: Sequence[Buffer], times: int) -> None:
        handles = [table[x].int_ptr for x in stretch.places]
        is_long = stretch.length * times >= POSTED_FROM
        if (is_long or (self._jobs and self._is_busy())) and not self.has_new_buffers:
            own = ffi.new("uintptr_t[]", handles)
            self._post(ffi.new("Job *", (stretch.native, own, times)), stretch, own, tuple(table))
            return
        if self._jobs:
            self.drain()
        if status := lib.replay(self._handle, stretch.native, handles, times):
            raise self._refusal(status)

    def fence(self, buffer: Buffer = None, landing: Array | None = None) -> Fence:
        """Given a buffer, it also copies that one's first bytes to `landing`."""
        self.has_new_buffers, job = False, _new_fence()
        if landing is not None:
            job.buffer, job.size = buffer.int_ptr, landing.nbytes
            job.landing = ffi.from_buffer(landing)
        if self._jobs and self._is_busy():
            self._post(job, buffer, landing)
        elif status := lib.run_fence(self._handle, job):
            raise self._refusal(status)
        return _OpenCLFence(self, job)

    def drain(self) -> None:
        """Returns once the driver has been given all jobs."""
        self.recover()
        self.wait_for(_ALL_JOBS)
        self._is_busy()

    def wait_for_driver(self) -> None:
        """Returns once the driver has done all that it has been given."""
        if status := lib.run_fence(self._handle, marker := _new_fence()):
            raise failed("clFinish", status)
        self.wait_for(marker)

    def recover(self) -> None:
        """Whoever was told of a failure has given up its buffers, which its jobs have yet to write."""
        if self._has_failed:
            self.wait_for(_ALL_JOBS)
            self.wait_for_driver()
            self._has_failed = False

    def wait_for(self, job: Any) -> None:
        if not lib.is_ready(self._native, job, outcome := ffi.new("Outcome *")):
            watcher, spins = self._watcher(), itertools.chain([self._spins], itertools.repeat(0))
            _watched[outcome] = job
            lib.watch(watcher, job, outcome)
            self._waiter.until(lambda: lib.is_over(watcher, next(spins), int(SLICE * 1e6)))
            del _watched[outcome]
            self._idle_watchers.append(watcher)
        if outcome.queueing:
            self._has_failed = True
            raise self._refusal(outcome.queueing)
        if outcome.waiting:
            raise failed("clWaitForEvents", outcome.waiting)

    def _watcher(self) -> Any:
        with contextlib.suppress(IndexError):
            return self._idle_watchers.pop()
        if not (watcher := lib.new_watcher(self._native)):
            raise MemoryError
        return ffi.gc(watcher, lib.close_watcher)

    def _refusal(self, status: int) -> Exception:
        """A device that has been reset refuses launches as a full one does, but cannot be waited for."""
        self.wait_for_driver()
        return failed("a launch", status)

    def _is_busy(self) -> bool:
        with self._lock:
            done = lib.jobs_done(self._native)
            while self._jobs and self._jobs[0][0].ticket <= done:
                self._jobs.popleft()
        return bool(self._jobs)

    def _post(self, job: Any, *alive: object) -> None:
        self.recover()
        self._is_busy()
        self._jobs.append((job, *alive))
        lib.post(self._native, job)


class _OpenCLFence(NamedTuple):
    launcher: Launcher
    job: Any

    def wait(self) -> None:
        if self.job.ticket:
            self.launcher.recover()
        self.launcher.wait_for(self.job)


def _new_fence() -> Any:
    return ffi.gc(ffi.new("Job *"), lib.release_event)


def _close(native: Any, *_in_use_until_then: object) -> None:
    if not is_forked():
        lib.close_launcher(native)
