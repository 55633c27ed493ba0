"""How commands show their results. Names and paths in them are text, never markup."""

import json
from collections.abc import Iterable, Sequence
from pathlib import Path

from rich.console import Console
from rich.table import Table
from rich.text import Text

from gingham.base.errors import GinghamError
from gingham.base.files import replace_file
from gingham.base.messages import printable

FOUND, USAGE_ERROR = 1, 2
"""Exit codes. The first means that a command did its work, and the result is bad."""


def _console() -> Console:
    console = Console(highlight=False, markup=False, emoji=False)
    console.width = console.width if console.is_terminal else 1000
    return console


def _encodable(text: str) -> str:
    """On Windows, a pipe takes only the characters of one code page."""
    encoding = _console().encoding
    return text.encode(encoding, "backslashreplace").decode(encoding)


def line(text: str = "", style: str = "") -> None:
    _console().print(Text(_encodable(printable(text)), style), soft_wrap=True)


def table(headings: Sequence[str], rows: Iterable[Sequence[object]]) -> None:
    made = Table(*headings, box=None, pad_edge=False)
    for row in rows:
        made.add_row(*(x if isinstance(x, Text) else Text(printable(str(x))) for x in row))
    with (console := _console()).capture() as captured:
        console.print(made)
    print(*(text.rstrip() for text in _encodable(captured.get()).splitlines()), sep="\n")


def as_json(result: object) -> None:
    print(json.dumps(result, indent=1), flush=True)


def write_file(path: Path, text: str, given: Path | None) -> None:
    """Never over the file that the command was `given`."""
    if given and path.resolve() == given.resolve():
        raise GinghamError(f"That would overwrite {given}. Name another file with --output.")
    try:
        replace_file(path, text.encode(errors="replace"))
    except OSError as error:
        raise GinghamError(
            f"Cannot write {path}: {error.strerror}. Name another file with --output."
        ) from None
