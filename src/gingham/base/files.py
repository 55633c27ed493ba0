"""Files that other processes read at any moment, and that a kill must not leave half written."""

import contextlib
import hashlib
import os
import uuid
from pathlib import Path


def digest(*parts: object) -> str:
    return hashlib.sha256("\0".join(map(str, parts)).encode(errors="replace")).hexdigest()[:32]


def replace_file(path: Path, content: bytes) -> None:
    path.parent.mkdir(parents=True, exist_ok=True)
    draft = path.with_name(f".{uuid.uuid4().hex}.draft")
    try:
        draft.write_bytes(content)
        os.replace(draft, path)
    finally:
        draft.unlink(missing_ok=True)


class Cache:
    """Checksummed entries in a folder. A damaged or unwritable entry is just a miss."""

    def __init__(self, folder: Path) -> None:
        self.folder = folder

    def get(self, key: str) -> bytes | None:
        try:
            stored = (self.folder / key).read_bytes()
        except OSError:
            return None
        content = stored[32:]
        return content if stored[:32] == self._checksum(key, content) else None

    def put(self, key: str, content: bytes) -> None:
        with contextlib.suppress(OSError):
            replace_file(self.folder / key, self._checksum(key, content) + content)

    @staticmethod
    def _checksum(key: str, content: bytes) -> bytes:
        return hashlib.sha256(key.encode() + content).digest()
