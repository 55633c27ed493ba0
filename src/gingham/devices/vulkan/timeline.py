"""A queue with a counter, which each submission raises to its own number as it ends."""

import functools
import threading
import time
from typing import Any, NamedTuple

from gingham.devices.driver import Kind
from gingham.devices.vulkan.api import ffi, loader, new
from gingham.devices.vulkan.commands import Commands
from gingham.devices.vulkan.context import Context, Place
from gingham.devices.waiting import SLICE, Waiter

TIMELINE = 1
SPIN = 0.005
"""Seconds of polling before a wait. A thread that sleeps in a card's driver wakes up to 0.5 ms late."""


class Timeline:
    """One thread at a time may submit, and any may wait."""

    def __init__(
        self, context: Context, place: Place, waiter: Waiter, lock: threading.Lock
    ) -> None:
        """Timelines of one queue share its `lock`."""
        self.context, self.family, self._waiter, self._lock = context, place[0], waiter, lock
        context.vk.vkGetDeviceQueue(context.handle, *place, queue := ffi.new("Handle *"))
        kind = new("SemaphoreTypeCreateInfo", semaphoreType=TIMELINE)
        self._queue, self._semaphore = queue[0], context.create(context, "Semaphore", pNext=kind)
        self._number, self._commands, self._submitted = (ffi.new("u64 *") for _ in range(3))
        self._submission = new(
            "SubmitInfo",
            pNext=new(
                "TimelineSemaphoreSubmitInfo",
                signalSemaphoreValueCount=1,
                pSignalSemaphoreValues=self._number,
            ),
            commandBufferCount=1,
            pCommandBuffers=self._commands,
            signalSemaphoreCount=1,
            pSignalSemaphores=ffi.new("Handle *", self._semaphore),
        )
        self._spin = SPIN * (context.card.kind == Kind.DISCRETE)
        self._reached = 0
        """Spares a second wait its call to the driver, during which another thread would take the GIL."""
        is_idle = functools.partial(_is_idle, context.handle, self._semaphore, self._submitted)
        context.remains.idle_tests.append(is_idle)

    @property
    def submitted(self) -> int:
        return int(self._submitted[0])

    def submit(self, commands: Commands, number: int) -> None:
        """Numbers must rise, and may skip."""
        commands.end()
        self._number[0], self._commands[0] = number, commands.handle
        with self._lock:
            self.context.call("vkQueueSubmit", self._queue, 1, self._submission, 0)
        self._submitted[0] = number

    def completed(self) -> int:
        context, value = self.context, ffi.new("u64 *")
        context.call("vkGetSemaphoreCounterValue", context.handle, self._semaphore, value)
        return int(value[0])

    def wait(self, number: int) -> None:
        deadline = time.perf_counter() + self._spin
        while self._reached < number and time.perf_counter() < deadline:
            self._reached = max(self._reached, self.completed())
        if self._reached < number and self.completed() < number:
            info = new(
                "SemaphoreWaitInfo",
                semaphoreCount=1,
                pSemaphores=ffi.new("Handle *", self._semaphore),
                pValues=ffi.new("u64 *", number),
            )
            arguments = "vkWaitSemaphores", self.context.handle, info, int(SLICE * 1e9)
            self._waiter.until(lambda: not self.context.call(*arguments))
        self._reached = max(self._reached, number)


class Submission(NamedTuple):
    timeline: Timeline
    number: int

    def wait(self) -> None:
        self.timeline.wait(self.number)


def _is_idle(device: int, semaphore: int, submitted: Any) -> bool:
    failed = loader().vkGetSemaphoreCounterValue(device, semaphore, value := ffi.new("u64 *"))
    return not failed and value[0] >= submitted[0]
