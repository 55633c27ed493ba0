"""Names the kernel under audit, so that the run after a crash knows what to avoid.

Each process holds a lock beside its journal. A journal whose lock is free has lost its writer. That
alone proves nothing, for the writer may have been killed. So while a kernel runs, Python's fault handler
is pointed at the journal too, and only a crash makes it write.
"""

import contextlib
import faulthandler
import os
import uuid
from collections.abc import Iterator
from pathlib import Path

import filelock

from gingham.base.files import make_folder


class Journal:
    def __init__(self, folder: Path) -> None:
        self.suspects: set[str] = set()
        self._file: int | None = None
        self._path = folder / f"{uuid.uuid4().hex}.journal"
        self._lock = _lock_of(self._path)
        with contextlib.suppress(OSError):
            make_folder(folder)
            for path in folder.glob("*.journal"):
                with contextlib.suppress(OSError), _lock_of(path):
                    text = path.read_text(errors="replace")
                    self.suspects.update(text.split()[:1] if "fatal" in text.lower() else [])
                    _remove(path)
            self._lock.acquire()
            self._file = os.open(self._path, os.O_WRONLY | os.O_CREAT, 0o666)

    @contextlib.contextmanager
    def running(self, key: str) -> Iterator[None]:
        # A handler that the user has set up could not be put back.
        if self._file is None or faulthandler.is_enabled():
            yield
            return
        with contextlib.suppress(OSError):
            os.lseek(self._file, 0, os.SEEK_SET)
            os.write(self._file, f"{key}\n".encode())
        try:
            faulthandler.enable(self._file, all_threads=False)
            yield
        finally:
            faulthandler.disable()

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
