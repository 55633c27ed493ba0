"""Moves bytes. WebGPU copies only whole words, and the host sees only buffers made for mapping."""

import threading
from collections import defaultdict, deque
from typing import Any

import numpy as np

from gingham.base.dtypes import U8, Array
from gingham.base.errors import DeviceError
from gingham.base.target import power_of_two_above
from gingham.base.threads import in_shares
from gingham.devices.webgpu.adapters import ffi, lib
from gingham.devices.webgpu.session import (
    COPY_FROM,
    COPY_TO,
    MAP_READ,
    MAP_WRITE,
    Session,
    WebGPUBuffer,
)

STAGED_FROM, STAGING_BYTES, PATTERN_BYTES = 1 << 20, 32 << 20, 4 << 20
MOST_SPARES = 3


def _whole_words(size: int) -> int:
    return (size + 3) & ~3


class _MappedBuffer:
    """A buffer that belongs to the host while it is mapped, and to the device otherwise."""

    def __init__(self, session: Session, size: int, mode: int) -> None:
        self.session, self.mode = session, mode
        usage = mode | (COPY_TO if mode == MAP_READ else COPY_FROM)
        self.buffer = session.buffer(size, usage, mapped=mode == MAP_WRITE)
        self.submission, self.status = 0, lib.WGPUMapAsyncStatus_Success
        self._callback = session.callback("WGPUBufferMapCallback", self._on_mapped)

    def _on_mapped(self, status: int, *_: Any) -> None:
        self.status = status

    def map_after(self, submission: int) -> None:
        self.submission, self.status = submission, None
        info = (ffi.NULL, lib.WGPUCallbackMode_AllowSpontaneous, self._callback, ffi.NULL, ffi.NULL)
        lib.wgpuBufferMapAsync(self.buffer.handle, self.mode, 0, self.buffer.size, info)

    def transfer(self, data: Array) -> None:
        """Waits for the mapping, and copies to or from it."""
        while self.status is None:
            self.session.wait(self.submission)
        if self.status != lib.WGPUMapAsyncStatus_Success:
            raise DeviceError(f"{self.session.name} could not map a buffer. Restart the program.")
        address = lib.wgpuBufferGetMappedRange(self.buffer.handle, 0, self.buffer.size)
        mapped = np.frombuffer(ffi.buffer(address, data.size), U8)
        target, source = (data, mapped) if self.mode == MAP_READ else (mapped, data)
        in_shares(lambda share: np.copyto(target[share], source[share]), data.size)

    def unmap(self) -> None:
        lib.wgpuBufferUnmap(self.buffer.handle)


class PendingRead:
    """A copy to the host that has been queued."""

    def __init__(self, staging: _MappedBuffer, data: Array, spares: deque[_MappedBuffer]) -> None:
        self._staging: _MappedBuffer | None = staging
        self._data, self._spares, self._lock = data, spares, threading.Lock()

    def wait(self) -> None:
        with self._lock:
            if staging := self._staging:
                staging.transfer(self._data)
                self._staging = None  # First, since a wait that is interrupted is made again.
                staging.unmap()
                self._spares.append(staging)


class WebGPUCopies:
    def __init__(self, session: Session) -> None:
        self.session = session
        self._spares: dict[tuple[int, int], deque[_MappedBuffer]] = defaultdict(deque)
        self._patterns: dict[int, WebGPUBuffer] = {}
        self._made: list[_MappedBuffer] = []
        """wgpu may call back into any of these, even after its reading was abandoned."""

    def _staging(self, size: int, mode: int) -> tuple[_MappedBuffer, deque[_MappedBuffer]]:
        size = max(power_of_two_above(size), 256)
        spares = self._spares[size, mode]
        with self.session.lock:
            if spares and (spares[0].status is not None or len(spares) >= MOST_SPARES):
                return spares.popleft(), spares
        self._made.append(staging := _MappedBuffer(self.session, size, mode))
        return staging, spares

    def write(self, buffer: WebGPUBuffer, data: Array, offset: int, mapped: bool) -> None:
        """Up to three bytes after the data are overwritten too. Every buffer has that room."""
        session = self.session
        if data.size < STAGED_FROM and not mapped:
            words = np.resize(data, _whole_words(data.size)) if data.size % 4 else data
            session.check()
            lib.wgpuQueueWriteBuffer(
                session.queue, buffer.handle, offset, ffi.from_buffer(words), words.size
            )
            return session.check()
        for start in range(0, data.size, STAGING_BYTES):
            piece = data[start : start + STAGING_BYTES]
            staging, spares = self._staging(piece.size, MAP_WRITE)
            staging.transfer(piece)
            staging.unmap()
            _copy(
                encoder := session.new_encoder(),
                staging.buffer,
                0,
                buffer,
                offset + start,
                piece.size,
            )
            staging.map_after(session.submit(encoder))
            spares.append(staging)

    def read(self, buffer: WebGPUBuffer, data: Array, offset: int) -> None:
        for start in range(0, data.size, STAGING_BYTES):
            piece = data[start : start + STAGING_BYTES]
            staging, spares = self._staging(piece.size, MAP_READ)
            encoder = self.session.new_encoder()
            _copy(encoder, buffer, offset + start, staging.buffer, 0, piece.size)
            staging.map_after(self.session.submit(encoder))
            PendingRead(staging, piece, spares).wait()

    def read_later(self, buffer: WebGPUBuffer, data: Array) -> PendingRead:
        staging, spares = self._staging(data.size, MAP_READ)
        with self.session.lock:
            _copy(self.session.encoder(), buffer, 0, staging.buffer, 0, data.size)
            staging.map_after(self.session.flush())
        return PendingRead(staging, data, spares)

    def copy(self, source: WebGPUBuffer, target: WebGPUBuffer, size: int) -> None:
        with self.session.lock:
            _copy(self.session.encoder(), source, 0, target, 0, size)

    def fill(self, buffer: WebGPUBuffer, byte: int, offset: int, size: int) -> None:
        session = self.session
        if kept := offset % 4:
            session.flush()
            self.read(buffer, word := np.empty(4, U8), offset - kept)
            word[kept:] = byte
            self.write(buffer, word, offset - kept, mapped=False)
        if byte not in self._patterns:
            self._patterns[byte] = session.buffer(PATTERN_BYTES, COPY_FROM | COPY_TO)
            self.write(self._patterns[byte], np.full(PATTERN_BYTES, byte, U8), 0, mapped=False)
        with session.lock:
            for start in range(_whole_words(offset), offset + size, PATTERN_BYTES):
                amount = min(offset + size - start, PATTERN_BYTES)
                _copy(session.encoder(), self._patterns[byte], 0, buffer, start, amount)


def _copy(
    encoder: Any, source: WebGPUBuffer, start: int, target: WebGPUBuffer, offset: int, size: int
) -> None:
    lib.wgpuCommandEncoderCopyBufferToBuffer(
        encoder, source.handle, start, target.handle, offset, _whole_words(size)
    )
