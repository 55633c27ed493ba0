"""Gathers queued work into submissions, since making one costs as much as ten launches.

A submission is made when someone needs a fence, or when it holds as much work as a watchdog allows. Each
has a page of memory for its launches' tables. Both are used again once the device is done with them.
"""

from collections import deque
from collections.abc import Callable

from gingham.devices.vulkan.commands import Commands
from gingham.devices.vulkan.memory import FOR_TABLES, Heap, VulkanBuffer
from gingham.devices.vulkan.timeline import Submission, Timeline

PAGE, MOST_UNDER_WAY = 64 << 10, 64


class CommandBatch:
    def __init__(self, commands: Commands, page: VulkanBuffer) -> None:
        self.commands, self.page, self._bytes = commands, page, page.mapped().data
        self.number = self.used = 0
        self.work = 0.0

    def put(self, data: bytes) -> int:
        """Returns where in the page it is."""
        start, self.used = self.used, self.used + (len(data) + 7 & ~7)
        self._bytes[start : start + len(data)] = data
        return start


class CommandStream:
    """Whoever uses it holds the context's lock, except to wait."""

    def __init__(
        self, timeline: Timeline, most_work: float, land_uploads: Callable[[], None]
    ) -> None:
        self.timeline, self.context, self.most_work = timeline, timeline.context, most_work
        self._land_uploads = land_uploads
        self._pages = Heap(self.context, FOR_TABLES, 16 * PAGE)
        self._open: CommandBatch | None = None
        self._under_way: deque[CommandBatch] = deque()

    def batch(self, work: float = 0, room: int = 0) -> CommandBatch:
        """One that takes so much more work, and so many more bytes."""
        batch = self._open
        if batch and (batch.work + work > self.most_work or batch.used + room > PAGE):
            self.flush()
        batch = self._open or self._begin()
        batch.work += work
        return batch

    def _begin(self) -> CommandBatch:
        under_way, remains = self._under_way, self.context.remains
        if len(under_way) >= MOST_UNDER_WAY:
            self.timeline.wait(min(under_way[0].number, self.timeline.submitted))
        self.context.sweep(completed := self.timeline.completed())
        if under_way and under_way[0].number <= completed:
            batch = under_way.popleft()
        else:
            batch = CommandBatch(
                Commands(self.context, self.timeline.family), self._pages.allocate(PAGE)
            )
        batch.commands.begin()
        remains.latest += 1
        batch.number, batch.used, batch.work = remains.latest, 0, 0
        self._open = batch
        return batch

    def flush(self) -> Submission:
        """After an error or Ctrl-C, the open batch may be lost. An empty one then marks the end."""
        self._land_uploads()
        if self._open or self.timeline.submitted < self.context.remains.latest:
            batch = self._open or self._begin()
            self._under_way.append(batch)
            self._open = None
            self.timeline.submit(batch.commands, batch.number)
        return Submission(self.timeline, self.timeline.submitted)
