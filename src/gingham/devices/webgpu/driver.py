"""Builds WGSL kernels, and records their launches into as few command buffers as is safe."""

from __future__ import annotations

import functools
import json
import time
import weakref
from collections.abc import Sequence
from dataclasses import dataclass
from multiprocessing.pool import AsyncResult, ThreadPool
from typing import TYPE_CHECKING, Any

import numpy as np

from gingham.base.dtypes import U8, U32, U64, Array
from gingham.base.errors import DeviceError
from gingham.base.threads import THREADS
from gingham.devices import watchdog, wgsl
from gingham.devices.driver import (
    BuildError,
    DeviceInfo,
    Fence,
    KernelBinding,
    KernelDriver,
    Kind,
    Start,
)
from gingham.devices.webgpu.aborts import call_witness
from gingham.devices.webgpu.adapters import ffi, lib
from gingham.devices.webgpu.copies import WebGPUCopies
from gingham.devices.webgpu.session import (
    COPY_FROM,
    COPY_TO,
    QUERY_RESOLVE,
    STORAGE,
    UNIFORM,
    Session,
    WebGPUBuffer,
)

if TYPE_CHECKING:
    from gingham.kernels.ir import Kernel

MOST_GROUPS = 65535
COMPUTE_STAGE, BOUNDS_CHECKS = 4, 1


@dataclass(frozen=True, eq=False)
class _Pipeline:
    handle: Any
    layout: Any
    bindings: list[wgsl.Binding]


@dataclass(frozen=True)
class _ShaderProgram:
    sources: Sequence[str]
    pipelines: dict[str, AsyncResult[_Pipeline]]


@dataclass(frozen=True)
class _WebGPUSubmission:
    session: Session
    number: int

    def wait(self) -> None:
        self.session.wait(self.number)


class WebGPU(KernelDriver):
    suffix = ".wgsl"
    ulps = wgsl.ULPS

    def __init__(self, info: DeviceInfo, timed: bool = False) -> None:
        self.info, self.timed, self.session = info, timed, Session(info, timed, self.waiter)
        self._copies = WebGPUCopies(self.session)
        self._builders = ThreadPool(THREADS)
        weakref.finalize(self, self._builders.close)
        self._built: weakref.WeakValueDictionary[tuple[str, bool], AsyncResult[_Pipeline]] = (
            weakref.WeakValueDictionary()
        )
        self._uniform_layout = self._layout([lib.WGPUBufferBindingType_Uniform])
        self._first_group = functools.cache(self._uniform)
        self._work = 0.0

    def guard(self) -> None:
        call_witness(self.info.name)

    def allocate(self, size: int) -> WebGPUBuffer:
        return self.session.buffer(size, STORAGE | COPY_FROM | COPY_TO)

    def host_memory(self, size: int) -> Array:
        return np.empty(size, U8)

    def write(
        self, buffer: WebGPUBuffer, data: Array, offset: int = 0, mapped: bool = False
    ) -> None:
        self._copies.write(buffer, data, offset, mapped)

    def read(
        self, buffer: WebGPUBuffer, data: Array, offset: int = 0, mapped: bool = False
    ) -> None:
        self._copies.read(buffer, data, offset)

    def read_later(self, buffer: WebGPUBuffer, data: Array) -> Fence:
        self._work = 0
        return self._copies.read_later(buffer, data)

    def copy(self, source: WebGPUBuffer, target: WebGPUBuffer, size: int) -> None:
        self._copies.copy(source, target, size)

    def fill(self, buffer: WebGPUBuffer, byte: int, offset: int, size: int) -> None:
        self._copies.fill(buffer, byte, offset, size)

    def fence(self) -> Fence:
        self._work = 0
        return _WebGPUSubmission(self.session, self.session.flush())

    def finish(self) -> None:
        self.fence().wait()

    # Building

    def render(self, kernel: Kernel, name: str) -> str:
        return wgsl.render(kernel, name, unroll=self.info.kind != Kind.CPU)

    def compile(self, sources: Sequence[str], optimise: bool) -> _ShaderProgram:
        program = self.load(json.dumps(sources).encode(), optimise)
        for pipeline in program.pipelines.values():
            pipeline.get()
        return program

    def binary(self, program: _ShaderProgram) -> bytes:
        """WebGPU has no binaries. Drivers keep caches of their own."""
        return json.dumps(program.sources).encode()

    def load(self, binary: bytes, optimise: bool) -> _ShaderProgram:
        program = _ShaderProgram(json.loads(binary), {})
        for source in program.sources:
            name, bindings = wgsl.interface(source)
            if (pipeline := self._built.get((source, optimise))) is None:
                pipeline = self._builders.apply_async(
                    self._build, (source, name, bindings, optimise)
                )
            program.pipelines[name] = self._built[source, optimise] = pipeline
        return program

    def _build(
        self, source: str, name: str, bindings: list[wgsl.Binding], optimise: bool
    ) -> _Pipeline:
        """Kernels clamp their own indices. WGSL's checks would stop a driver from joining loads."""
        device, texts = self.session.device, [ffi.new("char[]", x.encode()) for x in (source, name)]
        code, entry = ((text, len(text) - 1) for text in texts)
        chained = ffi.new(
            "WGPUShaderSourceWGSL *", [(ffi.NULL, lib.WGPUSType_ShaderSourceWGSL), code]
        )
        descriptor = ffi.new("WGPUShaderModuleDescriptor *", [ffi.addressof(chained.chain)])
        module = ffi.gc(
            lib.wgpuDeviceCreateShaderModuleTrusted(
                device, descriptor, 0 if optimise else BOUNDS_CHECKS
            ),
            lib.wgpuShaderModuleRelease,
        )
        self.session.check(BuildError)
        kinds = (lib.WGPUBufferBindingType_ReadOnlyStorage, lib.WGPUBufferBindingType_Storage)
        layout = self._layout([kinds[binding.writable] for binding in bindings])
        both = ffi.new("WGPUBindGroupLayout[]", [self._uniform_layout, layout])
        descriptor = ffi.new(
            "WGPUPipelineLayoutDescriptor *", {"bindGroupLayoutCount": 2, "bindGroupLayouts": both}
        )
        whole = ffi.gc(
            lib.wgpuDeviceCreatePipelineLayout(device, descriptor), lib.wgpuPipelineLayoutRelease
        )
        descriptor = ffi.new(
            "WGPUComputePipelineDescriptor *",
            {"layout": whole, "compute": {"module": module, "entryPoint": entry}},
        )
        handle = ffi.gc(
            lib.wgpuDeviceCreateComputePipeline(device, descriptor), lib.wgpuComputePipelineRelease
        )
        self.session.check(BuildError)
        return _Pipeline(handle, layout, bindings)

    def _layout(self, kinds: Sequence[int]) -> Any:
        entries = ffi.new(
            "WGPUBindGroupLayoutEntry[]",
            [
                {"binding": n, "visibility": COMPUTE_STAGE, "buffer": {"type": x}}
                for n, x in enumerate(kinds)
            ],
        )
        descriptor = ffi.new(
            "WGPUBindGroupLayoutDescriptor *", {"entryCount": len(kinds), "entries": entries}
        )
        layout = lib.wgpuDeviceCreateBindGroupLayout(self.session.device, descriptor)
        return ffi.gc(layout, lib.wgpuBindGroupLayoutRelease)

    # Launching

    def _uniform(self, value: int) -> Any:
        self.write(
            buffer := self.session.buffer(16, UNIFORM | COPY_TO), np.array([value], U32).view(U8)
        )
        group = _BindGroup(self.session, self._uniform_layout, [0], 16)
        group.set(0, buffer)
        return ffi.gc(group.create(), lib.wgpuBindGroupRelease)

    def bind(self, kernel: KernelBinding) -> Start:
        program, name, groups, _, fixed, moving, work = kernel
        try:
            pipeline = program.pipelines[name].get()
        except (BuildError, KeyError) as error:
            raise DeviceError(f"The WebGPU driver refused the kernel {name}: {error}") from None
        session, most_work = self.session, watchdog.most_work(self.info, counted_units=False)
        reach = self.info.target.dialect.binding_bytes
        group = _BindGroup(
            session, pipeline.layout, [x.window * reach for x in pipeline.bindings], reach
        )
        places = [
            (n, moving[x.argument]) for n, x in enumerate(pipeline.bindings) if x.argument in moving
        ]
        for number, binding in enumerate(pipeline.bindings):
            if binding.argument in fixed:
                group.set(number, fixed[binding.argument])
        constant = None if places else ffi.gc(group.create(), lib.wgpuBindGroupRelease)
        pieces = watchdog.dispatches(groups, work, most_work, MOST_GROUPS)
        dispatches = [(self._first_group(x.first), x.groups, x.work) for x in pieces]

        def start(table: Sequence[WebGPUBuffer]) -> None:
            for number, place in places:
                group.set(number, table[place])
            bound = constant or group.create()
            with session.lock:
                for first, count, share in dispatches:
                    commands = session.compute_pass()
                    lib.wgpuComputePassEncoderSetPipeline(commands, pipeline.handle)
                    lib.wgpuComputePassEncoderSetBindGroup(commands, 0, first, 0, ffi.NULL)
                    lib.wgpuComputePassEncoderSetBindGroup(commands, 1, bound, 0, ffi.NULL)
                    lib.wgpuComputePassEncoderDispatchWorkgroups(commands, count, 1, 1)
                    self._work += share
                    if self._work >= most_work:
                        self.fence()
            if places:
                lib.wgpuBindGroupRelease(bound)

        return functools.partial(self._timed, start) if self.timed else start

    def _timed(self, start: Start, table: Sequence[WebGPUBuffer]) -> Any:
        """Without timestamps the host's clock must do, which adds the time of a round trip."""
        session = self.session
        if not session.timestamps:
            self.finish()
            began = time.perf_counter()
            start(table)
            self.finish()
            return began, time.perf_counter()
        descriptor = ffi.new(
            "WGPUQuerySetDescriptor *", {"type": lib.WGPUQueryType_Timestamp, "count": 2}
        )
        stamps = ffi.gc(
            lib.wgpuDeviceCreateQuerySet(session.device, descriptor), lib.wgpuQuerySetRelease
        )
        writes = [
            ffi.new("WGPUPassTimestampWrites *", [ffi.NULL, stamps, n, 0xFFFFFFFF]) for n in (0, 1)
        ]
        before, after = (
            ffi.new("WGPUComputePassDescriptor *", {"timestampWrites": x}) for x in writes
        )
        with session.lock:
            session.compute_pass(before)
            start(table)
            session.compute_pass(after)
        return stamps

    def interval(self, started: Any) -> tuple[float, float]:
        if isinstance(started, tuple):
            return started
        session, ticks = self.session, np.empty(2, U64)
        resolved = session.buffer(ticks.nbytes, QUERY_RESOLVE | COPY_FROM)
        with session.lock:
            lib.wgpuCommandEncoderResolveQuerySet(
                session.encoder(), started, 0, 2, resolved.handle, 0
            )
        self.read_later(resolved, ticks.view(U8)).wait()
        begin, end = (ticks * (1e-9 * lib.wgpuQueueGetTimestampPeriod(session.queue))).tolist()
        return begin, end


class _BindGroup:
    """A description that is filled in once, and then changed only where buffers move."""

    def __init__(self, session: Session, layout: Any, offsets: Sequence[int], reach: int) -> None:
        self.session, self.offsets, self.reach = session, offsets, reach
        self._array = ffi.new(
            "WGPUBindGroupEntry[]", [{"binding": n, "offset": x} for n, x in enumerate(offsets)]
        )
        self._entries = list(self._array)
        fields = {"layout": layout, "entryCount": len(offsets), "entries": self._array}
        self._descriptor = ffi.new("WGPUBindGroupDescriptor *", fields)

    def set(self, number: int, buffer: WebGPUBuffer) -> None:
        entry = self._entries[number]
        entry.buffer = buffer.handle
        entry.size = min(buffer.size - self.offsets[number], self.reach)

    def create(self) -> Any:
        return lib.wgpuDeviceCreateBindGroup(self.session.device, self._descriptor)
