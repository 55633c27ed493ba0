"""Feeds an OpenCL queue from C, and from a thread of its own where that pays.

A driver takes some 10 µs to queue a launch, and a training step has hundreds. So a long stretch is
posted as a job to a thread, while Python prepares the next step. Whatever follows a job must be a job
too, or wait for it. A short stretch is queued at once, since waking the thread costs as much.

A driver may find memory for a buffer only at its first use. The caller should hear of a failure there
while it still has its arguments, so after an allocation all is queued at once, up to the next fence.
If a job fails anyway, it keeps its place. Each later use of the device tries it again, and raises its
error, until the driver takes it: work that was accepted is never dropped.
"""

from __future__ import annotations

import ctypes
import importlib
import sys
import threading
import weakref
from collections import deque
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any, NamedTuple

from gingham.base.forks import is_forked
from gingham.devices.driver import Buffer, Fence
from gingham.devices.opencl_errors import cl, failed, translated

if TYPE_CHECKING:
    from gingham.base.dtypes import Array

POSTED_FROM = 8
"""Launches."""
ALL = sys.maxsize

_native = importlib.import_module("gingham.devices._launch_loop")
ffi, lib = _native.ffi, _native.lib
# They must be those of the loader that pyopencl uses, which may be a copy of its own.
_loader = ctypes.CDLL("OpenCL" if sys.platform == "win32" else cl._cl.__file__)
for _name, _field in ffi.typeof(lib.cl).fields:
    _address = ctypes.cast(_loader[_name], ctypes.c_void_p).value
    setattr(lib.cl, _name, ffi.cast(_field.type, _address))
_release_kernel = ffi.cast("int (*)(void *)", lib.cl.clReleaseKernel)


class BoundKernel:
    """A kernel whose fixed arguments are set. For each Kernel of its own, pyopencl would look up a
    Python function in a database, which takes longer than all the rest."""

    def __init__(
        self,
        program: Any,
        name: str,
        items: int,
        group_size: int,
        fixed: Mapping[int, Buffer],
        moving: Mapping[int, int],
    ) -> None:
        self.items, self.group_size, self.moving = items, group_size, moving
        self._alive, status = (program, fixed), ffi.new("int *")
        handle = lib.cl.clCreateKernel(program.int_ptr, name.encode(), status)
        if status[0]:
            raise failed(f"creating the kernel {name}", status[0])
        self.handle, self._owner = handle, ffi.gc(ffi.cast("void *", handle), _release_kernel)
        self.set_arguments(fixed)

    def set_arguments(self, buffers: Mapping[int, Buffer]) -> None:
        for number, buffer in buffers.items():
            value = ffi.new("uintptr_t[]", [buffer.int_ptr])
            if status := lib.cl.clSetKernelArg(self.handle, number, ffi.sizeof(value), value):
                raise failed("setting a kernel's argument", status)


class Stretch:
    """Launches in the form that `launch_loop.c` takes. Its table has only the places that they use."""

    def __init__(self, launches: Sequence[BoundKernel], swaps: Sequence[tuple[int, int]]) -> None:
        used = [*(x.moving.values() for x in launches), *swaps]
        self.places = list(dict.fromkeys(place for places in used for place in places))
        own = {place: number for number, place in enumerate(self.places)}
        moves = [(n, own[place]) for x in launches for n, place in x.moving.items()]
        rows = [(x.handle, x.items, x.group_size, len(x.moving)) for x in launches]
        pairs = [(own[first], own[second]) for first, second in swaps]
        arrays = ffi.new("Launch[]", rows), ffi.new("Pair[]", moves), ffi.new("Pair[]", pairs)
        self.native, self.length = ffi.new("Stretch *", (len(rows), len(pairs), *arrays)), len(rows)
        self._alive = launches, arrays


class Launcher:
    """One thread at a time may queue work, and any may wait."""

    def __init__(self, queue: Any) -> None:
        self._queue, self._handle = queue, queue.int_ptr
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
            raise failed("a launch", status)

    def fence(self, buffer: Buffer = None, landing: Array | None = None) -> Fence:
        """Given a buffer, it also copies that one's first bytes to `landing`."""
        self.has_new_buffers, job = False, ffi.gc(ffi.new("Job *"), lib.release_event)
        if landing is not None:
            job.buffer, job.size = buffer.int_ptr, landing.nbytes
            job.landing = ffi.from_buffer(landing)
        if self._jobs and self._is_busy():
            self._post(job, buffer, landing)
        elif status := lib.run_fence(self._handle, job):
            raise failed("a launch", status)
        return _Fence(self, job)

    def drain(self) -> None:
        """Returns once the driver has been given all jobs."""
        self.work_until(ALL)
        self._is_busy()

    def work_until(self, ticket: int) -> None:
        self.recover()
        if status := lib.work_until(self._native, ticket):
            self._has_failed = True
            raise failed("a launch", status)

    def recover(self) -> None:
        """Whoever was told of a failure has given up its buffers, which its jobs have yet to write."""
        if self._has_failed:
            with self._lock:
                if status := lib.work_until(self._native, ALL):
                    raise failed("a launch", status)
                self._queue.finish()
                self._has_failed = False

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


class _Fence(NamedTuple):
    launcher: Launcher
    job: Any

    @translated
    def wait(self) -> None:
        if self.job.ticket:
            self.launcher.work_until(self.job.ticket)
        cl.Event.from_int_ptr(self.job.event).wait()


def _close(native: Any, *_in_use_until_then: object) -> None:
    if not is_forked():
        lib.close_launcher(native)
