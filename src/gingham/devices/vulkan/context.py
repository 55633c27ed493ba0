"""A logical device, and the lives of the objects made on it.

Vulkan counts no references: whatever queued work uses must outlive that work. So when Python drops an
object, it only joins a list, with the number of the latest submission that may use it. Later calls destroy
what the device has left behind. No finaliser but the device's own calls the driver.
"""

import functools
import itertools
import threading
import weakref
from collections import deque
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

from gingham.base.forks import is_forked
from gingham.devices.vulkan.api import NULL, check, ffi, loader, new
from gingham.devices.vulkan.cards import BUDGET, COMPUTE_QUEUE, CORE, FEATURES, Card, feature_chain

GRAPHICS_QUEUE, TRANSFER_QUEUE = 1, 4
Place = tuple[int, int]
"""A queue's family, and its number there."""


@dataclass
class Remains:
    """What outlasts the context, to destroy the device."""

    releases: dict[int, Callable[[], object]] = field(default_factory=dict)
    dropped: deque[tuple[int, int]] = field(default_factory=deque)
    """A submission's number, and a key of `releases`."""
    latest: int = 0
    """The number of the last submission of kernels, or of the one that is being recorded."""
    idle_tests: list[Callable[[], bool]] = field(default_factory=list)

    def drop(self, key: int) -> None:
        self.dropped.append((self.latest, key))

    def close(self, device: int) -> None:
        """A device that is still at work is left to the end of the process."""
        if not is_forked() and all(is_idle() for is_idle in self.idle_tests):
            while self.releases:
                self.releases.popitem()[1]()
            loader().vkDestroyDevice(device, NULL)


class Context:
    def __init__(self, card: Card) -> None:
        self.card, self.vk, self.remains = card, loader(), Remains()
        self.lock, self._keys = threading.RLock(), itertools.count()
        self.for_kernels, self.for_copies = _choose_queues(card)
        self.families = {family: 1 + n for family, n in (self.for_kernels, self.for_copies)}
        """With the count of queues in each."""
        self.handle = self._open()
        weakref.finalize(self, self.remains.close, self.handle).atexit = False

    def _open(self) -> int:
        card, priorities = self.card, ffi.new("float[]", [1, 1])
        queues = [
            new(
                "DeviceQueueCreateInfo",
                queueFamilyIndex=x,
                queueCount=n,
                pQueuePriorities=priorities,
            )
            for x, n in self.families.items()
        ]
        wanted = {BUDGET, *(FEATURES[x].extension for x in card.features)} & card.extensions
        names = [ffi.new("char[]", x.encode()) for x in sorted(wanted)]
        features = feature_chain(card.features, True)
        info = new(
            "DeviceCreateInfo",
            pNext=features[CORE],
            queueCreateInfoCount=len(queues),
            pQueueCreateInfos=ffi.new("DeviceQueueCreateInfo[]", [x[0] for x in queues]),
            enabledExtensionCount=len(names),
            ppEnabledExtensionNames=ffi.new("char *[]", names),
        )
        self.call("vkCreateDevice", card.handle, info, NULL, made := ffi.new("Handle *"))
        return int(made[0])

    def call(self, function: str, *arguments: Any) -> int:
        return check(getattr(self.vk, function)(*arguments), self.card.name, function)

    def create(self, owner: object, kind: str, **fields: Any) -> int:
        """An object of Vulkan's that lasts as long as its owner."""
        info, made = new(f"{kind}CreateInfo", **fields), ffi.new("Handle *")
        self.call(f"vkCreate{kind}", self.handle, info, NULL, made)
        return self.own(owner, f"vkDestroy{kind}", made[0])

    def own(self, owner: object, destroy: str, handle: int) -> int:
        self.after(owner, functools.partial(getattr(self.vk, destroy), self.handle, handle, NULL))
        return handle

    def after(self, owner: object, release: Callable[[], object]) -> None:
        """`release` must not refer to the owner or the context."""
        self.remains.releases[key := next(self._keys)] = release
        weakref.finalize(owner, self.remains.drop, key).atexit = False

    def sweep(self, completed: int) -> None:
        dropped = self.remains.dropped
        with self.lock:
            while dropped and dropped[0][0] <= completed:
                self.remains.releases.pop(dropped.popleft()[1])()


def _choose_queues(card: Card) -> tuple[Place, Place]:
    """One for kernels and one for copies, which are the same only if the device has no other.

    On a queue that can also draw, NVIDIA's groups get a fraction of a compute unit's local memory, so
    that few are resident and products take up to twice as long.
    """
    flags = [
        x.queueFlags & (GRAPHICS_QUEUE | COMPUTE_QUEUE | TRANSFER_QUEUE) for x in card.families
    ]
    computing = (n for n, x in enumerate(flags) if x & COMPUTE_QUEUE)
    main = min(computing, key=lambda n: flags[n] & GRAPHICS_QUEUE)
    if TRANSFER_QUEUE in flags:
        return (main, 0), (flags.index(TRANSFER_QUEUE), 0)
    if other := [n for n, x in enumerate(flags) if x and n != main]:
        return (main, 0), (other[0], 0)
    return (main, 0), (main, min(card.families[main].queueCount - 1, 1))
