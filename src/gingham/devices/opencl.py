"""The OpenCL 1.2 binding."""

from __future__ import annotations

import contextlib
import functools
import os
import threading
import warnings
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from typing import TYPE_CHECKING, Any, cast

import numpy as np

from gingham.base.errors import DeviceError
from gingham.base.target import Target
from gingham.base.threads import in_shares
from gingham.devices import watchdog
from gingham.devices.driver import (
    Buffer,
    BuildError,
    DeviceInfo,
    Fence,
    KernelBinding,
    KernelDriver,
    Kind,
    Replay,
    Start,
)
from gingham.devices.families import APPLE
from gingham.devices.opencl_errors import cl, translated
from gingham.devices.opencl_launcher import Launcher, OpenCLKernel, Stretch

if TYPE_CHECKING:
    from gingham.base.dtypes import Array
    from gingham.kernels.ir import Kernel

# Kernels state their group size, so PoCL would only compile each one twice.
os.environ.setdefault("POCL_WORK_GROUP_SPECIALIZATION", "0")
# Mesa's Rusticl lists no card unless it is asked to.
os.environ.setdefault("RUSTICL_ENABLE", "radeonsi")

STAGED_FROM, STAGING_BYTES = 2 << 20, 32 << 20
FILL_WINDOW = 1 << 30
"""NVIDIA's driver faults on a fill that reaches 2 GiB into a buffer."""


def _devices() -> list[Any]:
    found = []
    with contextlib.suppress(cl.Error):  # With no driver installed, this is an error.
        for platform in cl.get_platforms():
            with contextlib.suppress(cl.Error):
                found += [d for d in platform.get_devices() if d.available and d.compiler_available]
    return found


def list_devices() -> list[DeviceInfo]:
    """A driver that is registered twice lists its devices twice."""
    devices = _devices()
    return [_describe(n, device, device in devices[:n]) for n, device in enumerate(devices)]


def _describe(number: int, device: Any, again: bool) -> DeviceInfo:
    gpu = bool(device.type & (cl.device_type.GPU | cl.device_type.ACCELERATOR))
    target = Target(
        gpu=gpu,
        units=device.max_compute_units,
        group_size=min(device.max_work_group_size, device.max_work_item_sizes[0]),
        local_bytes=device.local_mem_size,
        emulated_barriers=device.local_mem_type != cl.device_local_mem_type.LOCAL,
        arguments=device.max_parameter_size // (device.address_bits // 8),
        vector_lanes=4 if gpu else min(max(device.native_vector_width_float, 4), 16),
        float64="cl_khr_fp64" in device.extensions,
        buffer_bytes=device.max_mem_alloc_size,
        memory_bytes=device.global_mem_size,
    )
    # A card with its own memory beats a built-in one, which often lists more compute units.
    kind = Kind.CPU if not gpu else Kind.INTEGRATED if device.host_unified_memory else Kind.DISCRETE
    name, driver = device.name.strip(), device.driver_version.strip()
    strength = device.max_compute_units * device.max_clock_frequency
    vendor = APPLE if device.vendor.startswith("Apple") else device.vendor_id
    route = device.platform.name + " again" * again
    return DeviceInfo("opencl", number, name, driver, target, strength, kind, vendor, route)


class OpenCL(KernelDriver):
    suffix = ".cl"

    @translated
    def __init__(self, info: DeviceInfo, timed: bool = False) -> None:
        self.info, self.device = info, _devices()[info.number]
        self.context = cl.Context([self.device])
        properties = cl.command_queue_properties.PROFILING_ENABLE if timed else 0
        self.queue = cl.CommandQueue(self.context, properties=properties)
        self.launcher = Launcher(self.queue, self.waiter, spins=info.kind != Kind.CPU)
        self.uploads, self.downloads = cl.CommandQueue(self.context), cl.CommandQueue(self.context)
        self.timed, self._unified = timed, bool(self.device.host_unified_memory)
        self._staging: Array | None = None
        self._staging_lock = threading.Lock()

    @translated
    def allocate(self, size: int) -> Buffer:
        self.launcher.has_new_buffers = True
        return cl.Buffer(self.context, cl.mem_flags.READ_WRITE, size)

    @translated
    def host_memory(self, size: int) -> Array:
        if self._unified:
            return np.empty(size, np.uint8)
        pinned = cl.Buffer(self.context, cl.mem_flags.ALLOC_HOST_PTR, size)
        flags = cl.map_flags.READ | cl.map_flags.WRITE
        return np.asarray(cl.enqueue_map_buffer(self.uploads, pinned, flags, 0, size, np.uint8)[0])

    @contextlib.contextmanager
    def _mapping(
        self, queue: Any, buffer: Buffer, flags: int, offset: int, size: int
    ) -> Iterator[Array]:
        mapped, _ = cl.enqueue_map_buffer(queue, buffer, flags, offset, size, np.uint8)
        try:
            yield mapped
        finally:
            mapped.base.release(queue).wait()

    @translated
    def write(self, buffer: Buffer, data: Array, offset: int = 0, mapped: bool = False) -> None:
        self.launcher.recover()
        if mapped:
            with self._mapping(
                self.uploads, buffer, cl.map_flags.WRITE, offset, data.size
            ) as target:
                target[:] = data
        elif data.size < STAGED_FROM or self._unified:
            cl.enqueue_copy(self.uploads, buffer, data, dst_offset=offset, is_blocking=False).wait()
        else:
            with self._staging_lock:
                for start in range(0, data.size, STAGING_BYTES):
                    self._write_staged(buffer, data[start : start + STAGING_BYTES], offset + start)

    def _write_staged(self, buffer: Buffer, data: Array, offset: int) -> None:
        """Drivers stage ordinary memory too, but on one thread."""
        if self._staging is None:
            self._staging = self.host_memory(STAGING_BYTES)
        staging = self._staging

        def send(share: slice) -> None:
            staging[share] = data[share]
            cl.enqueue_copy(
                self.uploads,
                buffer,
                staging[share],
                dst_offset=offset + share.start,
                is_blocking=False,
            ).wait()

        in_shares(send, data.size)

    @translated
    def read(self, buffer: Buffer, data: Array, offset: int = 0, mapped: bool = False) -> None:
        if mapped:
            with self._mapping(
                self.downloads, buffer, cl.map_flags.READ, offset, data.size
            ) as source:
                data[:] = source
        else:
            cl.enqueue_copy(self.downloads, data, buffer, src_offset=offset)

    @translated
    def read_later(self, buffer: Buffer, data: Array) -> Fence:
        return self.launcher.fence(buffer, data)

    @translated
    def copy(self, source: Buffer, target: Buffer, size: int) -> None:
        self.launcher.drain()
        if size:
            cl.enqueue_copy(self.queue, target, source, byte_count=size)

    @translated
    def fill(self, buffer: Buffer, byte: int, offset: int, size: int) -> None:
        self.launcher.drain()
        for base in range(offset - offset % FILL_WINDOW, offset + size, FILL_WINDOW):
            start, stop = max(offset - base, 0), min(offset + size - base, FILL_WINDOW)
            window = buffer.get_sub_region(base, stop) if base else buffer
            cl.enqueue_fill_buffer(self.queue, window, np.uint8(byte), start, stop - start)

    @translated
    def fence(self) -> Fence:
        return self.launcher.fence()

    @translated
    def finish(self) -> None:
        self.launcher.drain()
        self.launcher.wait_for_driver()

    # A build process needs no renderer, whose element types would double its start-up time.

    @property
    def ulps(self) -> Mapping[str, float]:
        from gingham.devices.opencl_c import ULPS

        return ULPS

    def render(self, kernel: Kernel, name: str) -> str:
        from gingham.devices.opencl_c import render

        return render(kernel, name)

    def compile(self, sources: Sequence[str], optimise: bool) -> Any:
        # pyopencl's own Program would add a second cache, which knows nothing of repairs.
        return self._build(lambda: cl._cl._Program(self.context, "\n".join(sources)), optimise)

    def load(self, binary: bytes, optimise: bool) -> Any:
        return self._build(lambda: cl._cl._Program(self.context, [self.device], [binary]), optimise)

    def _build(self, create: Callable[[], Any], optimise: bool) -> Any:
        options = [] if optimise else ["-cl-opt-disable"]
        if self.device.single_fp_config & cl.device_fp_config.CORRECTLY_ROUNDED_DIVIDE_SQRT:
            options.append("-cl-fp32-correctly-rounded-divide-sqrt")
        try:
            with warnings.catch_warnings():
                warnings.simplefilter("ignore", cl.CompilerWarning)
                program = create()
                program.build(" ".join(options).encode())
        except cl.Error as error:
            raise BuildError(str(error)) from None
        return program

    def binary(self, program: Any) -> bytes:
        return bytes(program.get_info(cl.program_info.BINARIES)[0])

    @translated
    def bind(self, binding: KernelBinding) -> Start:
        has_watchdog = self.info.kind != Kind.CPU
        share = binding.work / watchdog.most_work(self.info, counted_units=True) * has_watchdog
        dispatches = watchdog.dispatches(binding.groups, share, 1, binding.groups)
        return _Start(self, OpenCLKernel(binding, dispatches))

    def can_split(self, source: str) -> bool:
        return "get_global_offset" in source

    def prepare(
        self,
        starts: Sequence[Start],
        swaps: Sequence[tuple[int, int]],
        overlapping: Collection[int] = (),
    ) -> Replay:
        stretch = Stretch([cast(_Start, x).bound for x in starts], swaps)
        return functools.partial(self.launcher.replay, stretch)

    @translated
    def interval(self, started: Any) -> tuple[float, float]:
        return started[0].profile.start * 1e-9, started[-1].profile.end * 1e-9


class _Start:
    def __init__(self, driver: OpenCL, bound: OpenCLKernel) -> None:
        self.driver, self.bound = driver, bound

    @functools.cached_property
    def _alone(self) -> Stretch:
        return Stretch([self.bound], ())

    @functools.cached_property
    def _kernel(self) -> Any:
        return cl.Kernel.from_int_ptr(self.bound.handle)

    @translated
    def __call__(self, table: Sequence[Buffer]) -> Any:
        try:
            return self._launch(table)
        except MemoryError:
            if self.bound.exceeds(self.driver.device):
                raise DeviceError("A group of this kernel is too large for the device.") from None
            raise

    @translated
    def _launch(self, table: Sequence[Buffer]) -> Any:
        """pyopencl asks for an event with every launch, which may cost more than the launch."""
        driver, bound = self.driver, self.bound
        if not driver.timed:
            return driver.launcher.replay(self._alone, table, 1)
        driver.launcher.drain()
        bound.set_arguments({number: table[place] for number, place in bound.moving.items()})
        size = bound.group_size
        return [
            cl.enqueue_nd_range_kernel(
                driver.queue, self._kernel, [n * size], [size], [first * size]
            )
            for first, n, _ in bound.dispatches
        ]
