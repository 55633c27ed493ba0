"""Files that other processes read at any moment, and that a kill must not leave half written."""

import contextlib
import functools
import hashlib
import os
import stat
import sys
import uuid
from pathlib import Path

from gingham.base.messages import say_once
from gingham.base.target import ceil_div

LIMIT = 2 << 30
DISPENSABLE = ("binaries/*/*", "programs/*", "repairs/*/passed/*")
"""The parts of the cache folder that count towards the limit. Repairs and tunings are never dropped."""
BLOCK = 4096
"""What a file may take on disk beyond its content."""


def digest(*parts: object) -> str:
    return hashlib.sha256("\0".join(map(str, parts)).encode(errors="replace")).hexdigest()[:32]


def make_folder(path: Path) -> None:
    """No other user can write to it, whatever the umask."""
    if not path.is_dir() and path != path.parent:
        make_folder(path.parent)
        path.mkdir(0o755, exist_ok=True)


def replace_file(path: Path, content: bytes) -> None:
    make_folder(path.parent)
    draft = path.with_name(f".{uuid.uuid4().hex}.draft")
    try:
        draft.touch(0o644)
        draft.write_bytes(content)
        os.replace(draft, path)
    finally:
        draft.unlink(missing_ok=True)


def is_private(path: Path) -> bool:
    """Nobody but this user and root can write to it. Windows does not say so in a file's mode."""
    if sys.platform == "win32":
        return True
    found = path.stat()
    is_shared = found.st_mode & stat.S_IWGRP and found.st_gid != _own_group()
    return found.st_uid in (0, os.geteuid()) and not (is_shared or found.st_mode & stat.S_IWOTH)


@functools.cache
def _own_group() -> int | None:
    """Many systems give each user a group with no other member, and let it write to new files."""
    import grp
    import pwd

    with contextlib.suppress(KeyError):
        group, user = grp.getgrgid(os.getegid()), pwd.getpwuid(os.geteuid())
        if user.pw_uid and group.gr_name == user.pw_name and {*group.gr_mem} <= {user.pw_name}:
            return group.gr_gid
    return None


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
            make_folder(self.root)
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
    """Checksummed entries in a folder. A damaged or unwritable entry is just a miss.

    Those under a quota are code, or vouch for code. They are not read from where another user can write.
    """

    def __init__(self, folder: Path, quota: Quota | None = None) -> None:
        self.folder, self._quota = folder, quota

    def get(self, key: str) -> bytes | None:
        try:
            if not self._is_trusted(self.folder / key):
                return None
            stored = (self.folder / key).read_bytes()
        except OSError:
            return None
        with contextlib.suppress(OSError):
            os.utime(self.folder / key)
        content = stored[32:]
        return content if stored[:32] == self._checksum(key, content) else None

    def _is_trusted(self, path: Path) -> bool:
        if self._quota is None:
            return True
        root = self._quota.root
        if all(is_private(root / x) for x in (*path.relative_to(root).parents[::-1], path)):
            return True
        say_once(
            f"other users can write to {root}, so its programs and kernels are made afresh. Run "
            "`chmod -R go-w` on it, or set GINGHAM_CACHE_DIR to a folder of your own."
        )
        return False

    def put(self, key: str, content: bytes) -> None:
        with contextlib.suppress(OSError):
            if self._quota is None or self._quota.admits(len(content)):
                replace_file(self.folder / key, self._checksum(key, content) + content)

    @staticmethod
    def _checksum(key: str, content: bytes) -> bytes:
        return hashlib.sha256(key.encode() + content).digest()
