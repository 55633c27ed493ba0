"""Files that other processes read at any moment, and that a kill must not leave half written."""

import contextlib
import functools
import hashlib
import os
import uuid
from pathlib import Path

from gingham.base.target import ceil_div

LIMIT = 2 << 30
DISPENSABLE = ("binaries/*/*", "programs/*", "repairs/*/passed/*")
"""The parts of the cache folder that count towards the limit. Repairs and tunings are never dropped."""
BLOCK = 4096
"""What a file may take on disk beyond its content."""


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


@functools.cache
def source_digest() -> str:
    """Changes with any of gingham's code, and so with whatever that code makes."""
    files = sorted(Path(__file__).parents[1].rglob("*.py"))
    return hashlib.sha256(b"".join(map(Path.read_bytes, files))).hexdigest()


class Quota:
    """Keeps what can be made again within a size, by deleting the files that were used longest ago.

    Listing a full cache takes seconds. So that is done only after all processes together have written
    an eighth of the limit, which they count by appending a byte to a tally for each block.
    """

    def __init__(self, root: Path) -> None:
        self.root, self._tally = root, root / "tally"

    def admits(self, size: int) -> bool:
        """Makes room for a file of that size, unless it would crowd out too much."""
        if size > LIMIT // 8:
            return False
        blocks = 1 + ceil_div(size, BLOCK)
        if not self._tally.exists() or (self._tally.stat().st_size + blocks) * BLOCK > LIMIT // 8:
            self.root.mkdir(parents=True, exist_ok=True)
            self._tally.write_bytes(b"")
            self._shrink_to(LIMIT - LIMIT // 8 - BLOCK)
        with self._tally.open("ab") as tally:
            tally.write(bytes(blocks))
        return True

    def _shrink_to(self, size: int) -> None:
        files = []
        for path in (x for pattern in DISPENSABLE for x in self.root.glob(pattern)):
            with contextlib.suppress(OSError):  # Another process may be doing the same.
                files.append(((found := path.stat()).st_mtime, found.st_size + BLOCK, path))
        for _, taken, path in sorted(files, reverse=True):
            if (size := size - taken) < 0:
                with contextlib.suppress(OSError):
                    path.unlink()


class Cache:
    """Checksummed entries in a folder. A damaged or unwritable entry is just a miss."""

    def __init__(self, folder: Path, quota: Quota | None = None) -> None:
        self.folder, self._quota = folder, quota

    def get(self, key: str) -> bytes | None:
        try:
            stored = (self.folder / key).read_bytes()
        except OSError:
            return None
        with contextlib.suppress(OSError):
            os.utime(self.folder / key)
        content = stored[32:]
        return content if stored[:32] == self._checksum(key, content) else None

    def put(self, key: str, content: bytes) -> None:
        with contextlib.suppress(OSError):
            if self._quota is None or self._quota.admits(len(content)):
                replace_file(self.folder / key, self._checksum(key, content) + content)

    @staticmethod
    def _checksum(key: str, content: bytes) -> bytes:
        return hashlib.sha256(key.encode() + content).digest()
