"""An open WebGPU device: its one queue, the commands being recorded for it, and its errors."""

import threading
import time
import weakref
from collections.abc import Callable
from types import TracebackType
from typing import Any

from gingham.base.errors import DeviceError, DeviceFullError, DeviceLostError
from gingham.base.threads import LastingPool
from gingham.devices.driver import DeviceInfo, Kind
from gingham.devices.waiting import SLICE, Waiter
from gingham.devices.webgpu.aborts import explaining_aborts
from gingham.devices.webgpu.adapters import adapters, ffi, lib, limits_of, text_of

MAP_READ, MAP_WRITE, COPY_FROM, COPY_TO, UNIFORM, STORAGE, QUERY_RESOLVE = 1, 2, 4, 8, 64, 128, 512
WATCHERS = 4
"""Threads that wait in the driver for others."""
SPIN = 0.002
"""Seconds of asking before a wait. On Metal, wgpu sleeps a millisecond at a time."""
DEADLINE, STRIDE = 20.0, 16
"""On Metal, the seconds that so many submissions may take. macOS has long ended a slower one, and wgpu
does not notice."""


class WebGPUBuffer:
    __slots__ = ("handle", "size")

    def __init__(self, handle: Any, size: int) -> None:
        self.handle, self.size = ffi.gc(handle, lib.wgpuBufferRelease), size


class Session:
    def __init__(self, info: DeviceInfo, timestamps: bool, waiter: Waiter) -> None:
        """Asks for what `info.target` promises and no more, so that wgpu enforces those limits."""
        self.name, self.lock = info.name, threading.RLock()
        self._waiter, self._watchers = waiter, LastingPool(WATCHERS)
        weakref.finalize(self, self._watchers.close).atexit = False
        self._lost, self._errors = "", threading.local()
        self._spin, self._may_never_end = SPIN * (info.kind != Kind.CPU), info.route == "Metal"
        self._done = 0
        """A submission that is known to have ended."""
        self._recording: Any = None
        self._pass: Any = None
        self._torn = False
        """An interruption has come between a change to the recording and the note of it."""
        adapter, target = adapters()[info.number], info.target
        self.timestamps = timestamps and bool(
            lib.wgpuAdapterHasFeature(adapter, lib.WGPUFeatureName_TimestampQuery)
        )
        wanted = {
            lib.WGPUNativeFeature_ShaderInt64: target.dialect.int64,
            lib.WGPUNativeFeature_ShaderF64: target.float64,
            lib.WGPUFeatureName_TimestampQuery: self.timestamps,
        }
        features = ffi.new("WGPUFeatureName[]", [x for x, used in wanted.items() if used])
        limits = limits_of(adapter)
        limits.maxComputeInvocationsPerWorkgroup = target.group_size
        limits.maxComputeWorkgroupStorageSize = target.local_bytes
        limits.maxStorageBuffersPerShaderStage = target.arguments
        limits.maxStorageBufferBindingSize = target.dialect.binding_bytes
        limits.maxBufferSize = target.buffer_bytes
        self._callbacks = (
            self.callback("WGPUDeviceLostCallback", self._on_loss),
            self.callback("WGPUUncapturedErrorCallback", self._on_error),
        )
        descriptor = ffi.new("WGPUDeviceDescriptor *")
        descriptor.requiredFeatureCount, descriptor.requiredFeatures = len(features), features
        descriptor.requiredLimits = limits
        descriptor.deviceLostCallbackInfo.mode = lib.WGPUCallbackMode_AllowSpontaneous
        descriptor.deviceLostCallbackInfo.callback = self._callbacks[0]
        descriptor.uncapturedErrorCallbackInfo.callback = self._callbacks[1]
        self.device = self._request(adapter, descriptor)
        self.queue = lib.wgpuDeviceGetQueue(self.device)

    def _request(self, adapter: Any, descriptor: Any) -> Any:
        answer: list[Any] = []
        callback = ffi.callback(
            "WGPURequestDeviceCallback",
            lambda _, device, why, *__: answer.extend((device, text_of(why))),
        )
        mode = lib.WGPUCallbackMode_AllowSpontaneous
        lib.wgpuAdapterRequestDevice(
            adapter, descriptor, (ffi.NULL, mode, callback, ffi.NULL, ffi.NULL)
        )
        if not answer[0]:
            raise DeviceError(
                f"Cannot open {self.name}: {_one_line(answer[1])}. Update its driver, or choose "
                "another device with GINGHAM_DEVICE."
            )
        return answer[0]

    # Errors arrive through callbacks, on the thread whose call caused them.

    def callback(self, kind: str, function: Callable[..., None]) -> Any:
        """Ctrl-C during a wait lands in a callback, which cannot raise. The next `check` does."""

        def entry(*arguments: Any) -> None:
            function(*arguments)

        def interrupted(_: type, error: BaseException, trace: TracebackType) -> None:
            self._errors.interruption = error.with_traceback(trace)
            function(*trace.tb_frame.f_locals["arguments"])

        return ffi.callback(kind, entry, onerror=interrupted)

    def _on_loss(self, _device: Any, _reason: int, message: Any, *_: Any) -> None:
        self._lost = text_of(message) or "no reason given"

    def _on_error(self, _device: Any, kind: int, message: Any, *_: Any) -> None:
        vars(self._errors).setdefault("first", (kind, text_of(message)))

    def check(self, failure: type[Exception] | None = None) -> None:
        """Raises what has gone wrong on this thread. `failure` gets wgpu's own text."""
        if interruption := vars(self._errors).pop("interruption", None):
            raise interruption
        kind, text = vars(self._errors).pop("first", (None, ""))
        if self._lost or "device is lost" in text:  # The callback comes only with the next poll.
            raise DeviceLostError.of(self.name)
        if kind == lib.WGPUErrorType_OutOfMemory:
            raise DeviceFullError(text)
        if kind is not None:
            raise (
                failure(text)
                if failure
                else DeviceError(
                    f"The WebGPU driver failed: {_one_line(text)}. If this happens again, update the "
                    "driver, or choose another device with GINGHAM_DEVICE."
                )
            )

    def buffer(self, size: int, usage: int, mapped: bool = False) -> WebGPUBuffer:
        fields = {"usage": usage, "size": size, "mappedAtCreation": mapped}
        made = lib.wgpuDeviceCreateBuffer(self.device, ffi.new("WGPUBufferDescriptor *", fields))
        buffer = WebGPUBuffer(made, size)
        self.check()
        return buffer

    # Recording needs the lock.

    def new_encoder(self) -> Any:
        return lib.wgpuDeviceCreateCommandEncoder(self.device, ffi.NULL)

    def encoder(self) -> Any:
        """Takes the next commands in the queue's order."""
        if self._torn:  # What has not been submitted belongs to the call that was interrupted.
            self._pass = self._recording = None
        self._torn = True
        if self._pass:
            lib.wgpuComputePassEncoderEnd(self._pass)
            lib.wgpuComputePassEncoderRelease(self._pass)
            self._pass = None
        self._recording, self._torn = self._recording or self.new_encoder(), False
        return self._recording

    def compute_pass(self, descriptor: Any = ffi.NULL) -> Any:
        if descriptor or self._torn or not self._pass:
            encoder, self._torn = self.encoder(), True
            self._pass = lib.wgpuCommandEncoderBeginComputePass(encoder, descriptor)
            self._torn = False
        return self._pass

    def flush(self) -> int:
        with self.lock:
            encoder, self._recording = self.encoder(), None
            return self.submit(encoder)

    def submit(self, encoder: Any) -> int:
        """Returns a number to wait for."""
        commands = ffi.new("WGPUCommandBuffer[]", [lib.wgpuCommandEncoderFinish(encoder, ffi.NULL)])
        try:
            self.check()
            with explaining_aborts(self.name):
                submission = int(lib.wgpuQueueSubmitForIndex(self.queue, 1, commands))
            self.check()
            return submission
        finally:
            lib.wgpuCommandBufferRelease(commands[0])
            lib.wgpuCommandEncoderRelease(encoder)

    def poll(self, submission: int | None = None) -> bool:
        """Delivers the mappings that are ready, after waiting for a submission if one is given.
        Returns whether the queue is empty."""
        self.check()
        awaited = ffi.NULL if submission is None else ffi.new("WGPUSubmissionIndex *", submission)
        with explaining_aborts(self.name):
            is_empty = bool(lib.wgpuDevicePoll(self.device, submission is not None, awaited))
        self.check()
        return is_empty

    def wait(self, submission: int) -> None:
        stop = time.perf_counter() + self._spin
        while not self.poll():
            if time.perf_counter() >= stop:
                steps = (
                    range(self._done + STRIDE, submission, STRIDE) if self._may_never_end else ()
                )
                for step in (*steps, submission):
                    self._wait_in_driver(step)
                break
        self._done = max(self._done, submission)

    def _wait_in_driver(self, submission: int) -> None:
        watch = self._watchers.apply_async(self.poll, [submission])
        deadline = time.monotonic() + DEADLINE

        def is_over() -> bool:
            watch.wait(SLICE)
            return watch.ready() or (self._may_never_end and time.monotonic() > deadline)

        self._waiter.until(is_over)
        if not watch.ready():
            self._lost = "its work never ended"
            self.check()
        watch.get()


def _one_line(text: str) -> str:
    return " ".join(text.split()).rstrip(".")
