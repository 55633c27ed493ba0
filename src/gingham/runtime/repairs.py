"""The workarounds that one device and driver need, kept for the next run."""

import contextlib
import enum
import json
from pathlib import Path

import filelock

from gingham import __version__
from gingham.base.files import digest, replace_file
from gingham.devices.driver import DeviceInfo
from gingham.kernels.variant import Workaround

FORMAT_VERSION = 2
"""Version 1 had each workaround's wording where this has its name."""


class SyncMode(enum.IntEnum):
    FREE = 0
    SERIAL = 1
    """Waits after every launch."""
    CONFIRMED = 2
    """Also checks that each launch ran, and repeats it if not."""


class CopyMethod(enum.IntEnum):
    WHOLE = 0
    PIECES = 1
    MAPPED = 2


SYNC_REPAIRS = {
    SyncMode.SERIAL: "waiting after every launch",
    SyncMode.CONFIRMED: "confirming every launch",
}
COPY_REPAIRS = {CopyMethod.PIECES: "copies in small pieces", CopyMethod.MAPPED: "copies by mapping"}


class Repairs:
    def __init__(self, cache_dir: Path, info: DeviceInfo) -> None:
        self.info = info
        self.folder = cache_dir / "repairs" / digest(info.api, info.name, info.driver, __version__)
        self.path = self.folder / "repairs.json"
        self.everywhere: set[Workaround] = set()
        self.kernels: dict[str, set[Workaround]] = {}
        """By fragment key."""
        self.unedited: set[str] = set()
        """The keys of fragments whose edited kernel is wrong. These last only for this run."""
        self.sync, self.copies = SyncMode.FREE, CopyMethod.WHOLE
        self.revision = 0
        self._merge_stored(self.path)

    def summary(self) -> list[str]:
        single = sorted(map(str, set().union(*self.kernels.values()) - self.everywhere))
        device_wide = [
            *sorted(map(str, self.everywhere)),
            SYNC_REPAIRS.get(self.sync),
            COPY_REPAIRS.get(self.copies),
        ]
        return [*filter(None, device_wide), *(f"{name} for some kernels" for name in single)]

    def _merge_stored(self, path: Path) -> None:
        """A file that cannot be read costs only the time to find the faults again."""
        with contextlib.suppress(OSError, ValueError, KeyError, TypeError, AttributeError):
            stored = json.loads(path.read_bytes())
            by_wording, by_name = {str(x): x for x in Workaround}, {_name(x): x for x in Workaround}
            known = {1: by_wording, FORMAT_VERSION: by_name}[stored["version"]]
            self.sync = max(self.sync, SyncMode[stored["pace"].upper()])
            self.copies = max(self.copies, CopyMethod[stored["copies"].upper()])
            self.everywhere.update(known[x] for x in stored["everywhere"])
            for key, workarounds in stored["kernels"].items():
                self.kernels.setdefault(key, set()).update(known[x] for x in workarounds)

    def adopt(self, other: "Repairs") -> None:
        self._merge_stored(other.path)
        self.save()

    def save(self) -> None:
        self.revision += 1
        with (
            contextlib.suppress(OSError),
            filelock.FileLock(self.folder / "repairs.lock", timeout=5),
        ):
            self._merge_stored(self.path)
            content = {
                "version": FORMAT_VERSION,
                "device": {x: getattr(self.info, x) for x in ("api", "name", "driver")},
                "pace": _name(self.sync),
                "copies": _name(self.copies),
                "everywhere": sorted(map(_name, self.everywhere)),
                "kernels": {key: sorted(map(_name, x)) for key, x in self.kernels.items()},
            }
            replace_file(self.path, json.dumps(content, indent=1).encode())


def _name(member: enum.Enum) -> str:
    return member.name.lower()
