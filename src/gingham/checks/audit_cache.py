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

    def add_program(self, executable: Executable, call: int) -> None:
        """It has passed its checks up to that call, but for the launches that none has reached."""
        self._cache.put(_key(executable), json.dumps([call, sorted(executable.unaudited)]).encode())

    def recall(self, executable: Executable) -> int:
        """Up to which call it has passed with these very kernels, which then count as audited."""
        if (stored := self._cache.get(_key(executable))) is None:
            return 0
        call, unaudited = json.loads(stored)
        executable.unaudited = set(unaudited)
        return int(call)


def _key(executable: Executable) -> str:
    sources = [x and x.source for x in dict.fromkeys(executable.kernels)]
    return digest(executable.program.key, executable.device.sync, *sources)
