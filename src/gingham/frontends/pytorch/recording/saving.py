"""Keeps gingham's errors away from a file that is half written.

Opening a file for writing empties it. Eager torch has raised every error by then, so the tape runs first. A
device can still fail while it is read, so `torch.save` writes a draft, which then takes the old file's place.
"""

import builtins
import functools
import io
import os
import shutil
import tempfile
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch

from gingham.engine import local
from gingham.frontends.pytorch.private import replace
from gingham.frontends.pytorch.recording.recorder import recorder


class _Open:
    """Like the built-in, and unlike a function, it does not become a method in a class."""

    def __init__(self, original: Callable[..., Any]) -> None:
        self._original = original
        functools.update_wrapper(self, original)

    def __call__(self, file: Any, mode: Any = "r", *rest: Any, **options: Any) -> Any:
        if isinstance(mode, str) and mode.strip("rbt"):
            recorder.before_writing(empties_a_file="w" in mode)
        return self._original(file, mode, *rest, **options)

    def __reduce__(self) -> str:
        return "open"


def _save(original: Callable[..., None], obj: Any, f: Any, *arguments: Any, **options: Any) -> None:
    recorder.before_writing(empties_a_file=False)
    path = Path(os.path.realpath(f)) if isinstance(f, str | os.PathLike) else None
    if not (local.opened and path and _is_replaceable(path)):
        return original(obj, f, *arguments, **options)
    with tempfile.TemporaryDirectory(".draft", ".", path.parent) as folder:
        draft = Path(folder, Path(f).name)  # The archive has its file's name inside it.
        original(obj, draft, *arguments, **options)
        if path.exists():
            shutil.copymode(path, draft)
        shutil.move(draft, path)


def _is_replaceable(path: Path) -> bool:
    """Otherwise torch writes to the pipe, or names the mistake."""
    is_plain = not path.exists() or (path.is_file() and os.access(path, os.W_OK))
    return is_plain and path.parent.is_dir() and os.access(path.parent, os.W_OK)


def install() -> None:
    vars(builtins)["open"] = vars(io)["open"] = _Open(io.open)
    replace(torch, "save", _save)
    torch.serialization.save = torch.save
