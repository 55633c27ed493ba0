"""Copies between the host and the device, beside the queued work.

Where the host can map the buffer, a copy is NumPy's, except that a card's own memory is slow to read.
Otherwise the card's copy engine moves the bytes to or from pinned memory, through which other arrays pass
a piece at a time. An upload returns once its last piece is in pinned memory, so whatever next touches the
device's memory must first `land` it.
"""

import functools
import threading

from gingham.base.dtypes import Array
from gingham.base.interruptions import is_interruption
from gingham.base.threads import in_shares
from gingham.devices.vulkan.commands import Commands
from gingham.devices.vulkan.memory import Heap, MemoryBlock, VulkanBuffer
from gingham.devices.vulkan.timeline import Timeline

PIECE, MOST_BYTES_READ = 16 << 20, 1024
"""The host reads so much of uncached memory in less time than it takes to submit a copy."""


class VulkanCopies:
    """In one direction."""

    def __init__(self, timeline: Timeline, pinned: Heap, uploads: bool) -> None:
        self._timeline, self._pinned, self._uploads = timeline, pinned, uploads
        self._lock, self._number, self._is_unsure = threading.Lock(), 0, False
        self._commands = Commands(timeline.context, timeline.family)
        self._under_way: dict[int, VulkanBuffer] = {}
        """By its submission's number, the buffer that a copy keeps alive."""

    @functools.cached_property
    def _staging(self) -> tuple[VulkanBuffer, Array]:
        return (buffer := self._pinned.allocate(PIECE)), buffer.mapped()

    def land(self) -> None:
        """Waits for the copies that have been submitted. Any thread may call."""
        for number in list(self._under_way):
            self._timeline.wait(number)
            self._under_way.pop(number, None)

    def move(self, buffer: VulkanBuffer, data: Array, offset: int, staged: bool) -> None:
        is_quick = self._uploads or buffer.block.is_cached or data.size <= MOST_BYTES_READ
        if buffer.block.pointer and is_quick and not staged:
            if any(x is buffer for x in list(self._under_way.values())):
                self.land()
            return self._move_on_host(buffer.mapped()[offset : offset + data.size], data)
        with self._lock:
            if self._is_unsure:
                self._await_stray_copy()
            if place := self._pinned.locate(data):
                self.land()
                return self._move_on_device(buffer, offset, *place, data.size, wait=True)
            staging, view = self._staging
            for start in range(0, data.size, PIECE):
                piece, place = data[start : start + PIECE], (staging.block, staging.offset)
                self.land()
                if self._uploads:
                    self._move_on_host(view[: piece.size], piece)
                self._move_on_device(buffer, offset + start, *place, piece.size, not self._uploads)
                if not self._uploads:
                    self._move_on_host(view[: piece.size], piece)

    def _move_on_host(self, mapped: Array, data: Array) -> None:
        target, source = (mapped, data) if self._uploads else (data, mapped)
        in_shares(lambda share: target.__setitem__(share, source[share]), data.size)

    def _move_on_device(
        self, buffer: VulkanBuffer, offset: int, host: MemoryBlock, at: int, size: int, wait: bool
    ) -> None:
        ends = [(host, at), (buffer.block, buffer.offset + offset)]
        source, target = ends if self._uploads else ends[::-1]
        self._commands.begin()
        self._commands.copy(*source, *target, size)
        try:
            self._submit(None if wait else buffer)
        except BaseException as error:
            if is_interruption(error):  # The caller is about to give up both ends.
                self._await_stray_copy()
            raise

    def _submit(self, left_running: VulkanBuffer | None = None) -> None:
        self._is_unsure = True
        self._number += 1
        self._timeline.submit(self._commands, self._number)
        if left_running:
            self._under_way[self._number] = left_running
        else:
            self._timeline.wait(self._number)
        self._is_unsure = False

    def _await_stray_copy(self) -> None:
        """One may have been submitted, and its command buffer may be in use."""
        stray = self._commands
        self._commands = Commands(self._timeline.context, self._timeline.family)
        self._commands.begin()
        self._submit()
        del stray
