"""The built-ins, kernels and programs that have passed a full audit on this device and driver."""

import json
from pathlib import Path

from gingham.base.files import Cache, Quota, digest
from gingham.runtime.executable import Executable


class AuditCache:
    """A built-in goes by its name, and a kernel by its source."""

    def __init__(self, folder: Path, quota: Quota) -> None:
        self._cache = Cache(folder / "passed", quota)
        self._known: set[str] = set()

    def __contains__(self, text: str) -> bool:
        if (key := digest(text)) not in self._known and self._cache.get(key) is not None:
            self._known.add(key)
        return key in self._known

    def add(self, text: str) -> None:
        if text not in self:
            self._known.add(digest(text))
            self._cache.put(digest(text), b"")

    def add_program(self, executable: Executable) -> None:
        """With the launches that the audit did not reach, as in a branch not taken."""
        self._cache.put(_key(executable), json.dumps(sorted(executable.unaudited)).encode())

    def left_to_audit(self, executable: Executable) -> set[int] | None:
        """None if the program has not passed with these very kernels."""
        stored = self._cache.get(_key(executable))
        return None if stored is None else set(json.loads(stored))


def _key(executable: Executable) -> str:
    sources = [x and x.source for x in dict.fromkeys(executable.kernels)]
    return digest(executable.program.key, executable.device.sync, *sources)
