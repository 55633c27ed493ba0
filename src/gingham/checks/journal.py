"""Names the kernel under audit, so that the run after a crash knows what to avoid.

Each process holds a lock beside its journal. A journal whose lock is free has lost its writer.
"""

import contextlib
import os
import uuid
from collections.abc import Iterator
from pathlib import Path

import filelock


class Journal:
    def __init__(self, folder: Path) -> None:
        self.suspects: set[str] = set()
        self._file: int | None = None
        self._path = folder / f"{uuid.uuid4().hex}.journal"
        self._lock = _lock_of(self._path)
        with contextlib.suppress(OSError):
            for path in folder.glob("*.journal"):
                with contextlib.suppress(OSError), _lock_of(path):
                    self.suspects.update(path.read_text(errors="replace").split())
                    _remove(path)
            self._lock.acquire()
            self._file = os.open(self._path, os.O_WRONLY | os.O_CREAT, 0o666)

    @contextlib.contextmanager
    def running(self, key: str) -> Iterator[None]:
        self._write(key)
        try:
            yield
        finally:
            self._write(" " * len(key))

    def _write(self, text: str) -> None:
        if self._file is not None:
            with contextlib.suppress(OSError):
                os.lseek(self._file, 0, os.SEEK_SET)
                os.write(self._file, text.encode())

    def close(self) -> None:
        if self._file is not None:
            os.close(self._file)
            self._file = None
            self._lock.release()
            with contextlib.suppress(OSError):
                _remove(self._path)


def _lock_of(journal: Path) -> filelock.BaseFileLock:
    return filelock.FileLock(journal.with_suffix(".lock"), timeout=0, thread_local=False)


def _remove(journal: Path) -> None:
    journal.unlink()
    journal.with_suffix(".lock").unlink(missing_ok=True)
