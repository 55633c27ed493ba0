"""The workarounds that one device and driver need, kept for the next run.

A fault may end without a new driver version, or may have been something else. So repairs that cost much
speed are dropped a week after the last fault was found. The checks then start afresh, and find it again
if it is still there. Only those against a crash stay, since trying without them would end a run.
"""

import contextlib
import enum
import json
import shutil
import time
from collections.abc import Iterable
from pathlib import Path

import filelock

from gingham.base.files import digest, make_folder, replace_file
from gingham.devices.driver import DeviceInfo
from gingham.kernels.variant import Workaround

FORMAT_VERSION = 2
"""Version 1 had each workaround's wording where this has its name."""
RETRY_AFTER = 7 * 24 * 3600
COSTLY = {
    Workaround.HOST,
    Workaround.NO_OPTIMISATION,
    Workaround.NO_VECTORS,
    Workaround.NO_BARRIERS,
    Workaround.NO_MATRIX_UNITS,
}
FOLDER_SALT = "0.1.0"
"""In every folder's name. It stays, since a driver's faults outlast an upgrade of gingham."""
HOW_TO_FORGET = "`gingham cache --clear repairs` forgets all repairs."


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


def folder_for(cache_dir: Path, info: DeviceInfo) -> Path:
    return cache_dir / "repairs" / digest(info.api, info.name, info.driver, FOLDER_SALT)


class Repairs:
    def __init__(self, cache_dir: Path, info: DeviceInfo) -> None:
        self.info = info
        self.folder = folder_for(cache_dir, info)
        self.path = self.folder / "repairs.json"
        self.everywhere: set[Workaround] = set()
        self.kernels: dict[str, set[Workaround]] = {}
        """By fragment key."""
        self.provisional: dict[str, set[Workaround]] = {}
        """As `kernels`, for faults that may not last. These are never stored."""
        self.unedited: set[str] = set()
        """The keys of fragments whose edited kernel is wrong. These last only for this run."""
        self.sync, self.copies = SyncMode.FREE, CopyMethod.WHOLE
        self.crashed: set[str] = set()
        """The keys of fragments whose kernels have ended a process."""
        self.revision, self._found = 0, 0.0
        """The latter is when the last fault was found, if that is on record."""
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
            self.crashed.update(map(str, stored.get("crashed", ())))
            self._found = max(self._found, float(stored.get("found", 0)))

    def drop_stale(self) -> list[str]:
        """Returns what has been dropped."""
        lapsing = {key: x for key, x in self.kernels.items() if key not in self.crashed}
        if not (self.sync or self.copies or COSTLY & self.everywhere.union(*lapsing.values())):
            return []
        if not self._found:
            self.save()
        if time.time() < self._found + RETRY_AFTER:
            return []
        before, self.sync, self.copies = self.summary(), SyncMode.FREE, CopyMethod.WHOLE
        self.everywhere -= COSTLY
        for key in (key for key, x in lapsing.items() if x & COSTLY):
            del self.kernels[key]
        # A kernel that passed its audit may have failed later.
        shutil.rmtree(self.folder / "passed", ignore_errors=True)
        self.save(merge=False)
        return [x for x in before if x not in self.summary()]

    def drop_edit(self, key: str) -> None:
        self.unedited.add(key)
        self.revision += 1

    def add_provisional(self, key: str, workarounds: Iterable[Workaround]) -> None:
        self.provisional.setdefault(key, set()).update(workarounds)
        self.revision += 1

    def adopt(self, other: "Repairs") -> None:
        self._merge_stored(other.path)
        self.save()

    def save(self, merge: bool = True) -> None:
        self.revision, self._found = self.revision + 1, time.time()
        with contextlib.suppress(OSError):
            make_folder(self.folder)
        with (
            contextlib.suppress(OSError),
            filelock.FileLock(self.folder / "repairs.lock", timeout=5),
        ):
            if merge:
                self._merge_stored(self.path)
            content = {
                "version": FORMAT_VERSION,
                "device": {x: getattr(self.info, x) for x in ("api", "name", "driver")},
                "pace": _name(self.sync),
                "copies": _name(self.copies),
                "everywhere": sorted(map(_name, self.everywhere)),
                "kernels": {key: sorted(map(_name, x)) for key, x in self.kernels.items()},
                "crashed": sorted(self.crashed),
                "found": self._found,
            }
            replace_file(self.path, json.dumps(content, indent=1).encode())


def _name(member: enum.Enum) -> str:
    return member.name.lower()
