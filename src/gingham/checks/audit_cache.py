"""The built-ins, kernels and programs that have passed a full audit on this device and driver."""

import json
from collections.abc import Sequence

from gingham import __version__
from gingham.base.files import Cache, digest
from gingham.runtime.device import Device
from gingham.runtime.executable import Executable


class AuditCache:
    """A built-in goes by its name, and a kernel by its source. Each release audits afresh."""

    def __init__(self, device: Device) -> None:
        self._cache = Cache(device.repairs.folder / "passed", device.quota)
        self._known: set[str] = set()
        self.cases: set[str] = set()
        """Of this run. Each is a general kernel, with sizes at which it has passed."""

    def __contains__(self, text: str) -> bool:
        key = digest(__version__, text)
        if key not in self._known and self._cache.get(key) is not None:
            self._known.add(key)
        return key in self._known

    def add(self, text: str) -> None:
        if text not in self:
            self._known.add(key := digest(__version__, text))
            self._cache.put(key, b"")

    def add_program(self, executable: Executable, call: int, sizes: Sequence[int]) -> None:
        """It has passed its checks up to that call, but for the launches that none has reached."""
        self._cache.put(
            _key(executable), json.dumps([call, sorted(executable.unaudited), *sizes]).encode()
        )

    def recall(self, executable: Executable) -> list[int]:
        """Up to which call, and which sizes, it has passed with these very kernels, which count as audited."""
        if (stored := self._cache.get(_key(executable))) is None:
            return [0]
        call, unaudited, *sizes = json.loads(stored)
        executable.unaudited.clear()
        executable.unaudited.update(unaudited)
        return [call, *sizes]


def _key(executable: Executable) -> str:
    sources = [x and x.source for x in dict.fromkeys(executable.kernels)]
    return digest(__version__, executable.program.key, executable.device.sync, *sources)
