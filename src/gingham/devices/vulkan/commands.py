"""A command buffer, whose commands run one after another unless told otherwise.

Vulkan lets commands overlap unless a barrier parts them. Here the barrier precedes each, so that Ctrl-C can
cut a recording short anywhere and leave it sound.
"""

from gingham.devices.native import lib
from gingham.devices.vulkan.api import NULL, ffi, new
from gingham.devices.vulkan.context import Context
from gingham.devices.vulkan.memory import MemoryBlock, VulkanBuffer

KERNELS, COPIES, HOST, BOTTOM = 0x800, 0x1000, 0x4000, 0x2000
"""Stages of the pipeline."""
WRITES = {KERNELS: 0x40, COPIES: 0x1000, KERNELS | COPIES: 0x1040}
ACCESSES = {KERNELS: 0x60, COPIES: 0x1800, HOST: 0x6000}
BARRIERS = {
    (after, before): new("MemoryBarrier", srcAccessMask=written, dstAccessMask=accessed)
    for after, written in WRITES.items()
    for before, accessed in ACCESSES.items()
}
ONCE = new("CommandBufferBeginInfo", flags=1)
AGAIN = new("CommandBufferBeginInfo", flags=4, pInheritanceInfo=new("CommandBufferInheritanceInfo"))
"""For a recording that others run, several of them at once."""
LARGEST_UPDATE, FILL_WINDOW = 1 << 16, 1 << 30


class Commands:
    def __init__(self, context: Context, family: int, secondary: bool = False) -> None:
        self.context, self._vk, self._begin = context, context.vk, AGAIN if secondary else ONCE
        self._pool = context.create(self, "CommandPool", queueFamilyIndex=family)
        info = new(
            "CommandBufferAllocateInfo",
            commandPool=self._pool,
            level=secondary,
            commandBufferCount=1,
        )
        context.call("vkAllocateCommandBuffers", context.handle, info, made := ffi.new("Handle *"))
        self.handle: int = made[0]
        self._any = KERNELS | COPIES if family == context.for_kernels[0] else COPIES
        self._last = self._any
        """What may have run just before."""

    def begin(self) -> None:
        self.context.call("vkResetCommandPool", self.context.handle, self._pool, 0)
        self.context.call("vkBeginCommandBuffer", self.handle, self._begin)
        self._last = self._any

    def end(self) -> None:
        if self._begin is ONCE:
            self._last = self._any
            self._barrier(HOST)
        self.context.call("vkEndCommandBuffer", self.handle)

    def _barrier(self, stage: int) -> None:
        last, self._last = self._last, self._any
        barrier = BARRIERS[last, stage]
        self._vk.vkCmdPipelineBarrier(self.handle, last, stage, 0, 1, barrier, 0, NULL, 0, NULL)

    def dispatch(
        self, pipeline: int, layout: int, table: int, first: int, count: int, waits: bool = True
    ) -> None:
        last, self._last = self._last, self._any
        barrier = BARRIERS[last, KERNELS] if waits else NULL
        lib.record_dispatch(self.handle, last, barrier, pipeline, layout, table, first, count)
        self._last = KERNELS

    def run(self, recording: int) -> None:
        """It begins with a barrier of its own."""
        self._last = self._any
        self._vk.vkCmdExecuteCommands(self.handle, 1, [recording])

    def copy(
        self, source: MemoryBlock, start: int, target: MemoryBlock, place: int, size: int
    ) -> None:
        self._barrier(COPIES)
        self._vk.vkCmdCopyBuffer(
            self.handle, source.handle, target.handle, 1, [[start, place, size]]
        )

    def fill(self, buffer: VulkanBuffer, word: int, start: int, stop: int) -> None:
        """Whole words only."""
        self._barrier(COPIES)
        for at in range(start, stop, FILL_WINDOW):
            size = min(stop - at, FILL_WINDOW)
            self._vk.vkCmdFillBuffer(
                self.handle, buffer.block.handle, buffer.offset + at, size, word
            )

    def update(self, buffer: VulkanBuffer, data: bytes) -> None:
        """The bytes travel in the command buffer."""
        self._barrier(COPIES)
        for at in range(0, len(data), LARGEST_UPDATE):
            piece, block = data[at : at + LARGEST_UPDATE], buffer.block.handle
            self._vk.vkCmdUpdateBuffer(self.handle, block, buffer.offset + at, len(piece), piece)

    def reset_stamps(self, stamps: int, count: int) -> None:
        self._vk.vkCmdResetQueryPool(self.handle, stamps, 0, count)

    def stamp(self, stamps: int, number: int) -> None:
        """Notes the time at which all before it has ended."""
        self._vk.vkCmdWriteTimestamp(self.handle, BOTTOM, stamps, number)
