"""How much of a device's memory gingham may take.

Few drivers refuse in time. Windows and Mesa move buffers to the host, which is many times slower, and
where memory is the host's own, the system swaps or ends the process. So gingham keeps to a limit.
"""

from dataclasses import replace

import psutil

from gingham.base.settings import Settings
from gingham.base.target import UNKNOWN_MEMORY
from gingham.devices.discovery import list_devices, same_cards
from gingham.devices.driver import DeviceInfo, Kind

MOST_HEADROOM = 256 << 20
"""For the desktop and the driver, up to an eighth of a card."""
SHARE_OF_HOST = 2 / 3
"""What Metal recommends."""


def with_limit(info: DeviceInfo, settings: Settings) -> DeviceInfo:
    limit = settings.memory or _usable(info)
    return info.refined(replace(info.target, memory_bytes=limit))


def _usable(info: DeviceInfo) -> int:
    total = info.target.memory_bytes
    if info.kind != Kind.DISCRETE:
        shared = int(psutil.virtual_memory().total * SHARE_OF_HOST)
        return shared if total == UNKNOWN_MEMORY else total
    if total == UNKNOWN_MEMORY:  # Another API may know the card.
        cards = same_cards([info, *list_devices(["vulkan", "opencl"])])
        total = min(x.target.memory_bytes for x in cards if cards[x] == cards[info])
    is_watched = total == UNKNOWN_MEMORY or info.has_budget
    return total if is_watched else total - min(total // 8, MOST_HEADROOM)
