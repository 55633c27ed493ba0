"""`gingham cache`."""

import shutil
from collections.abc import Sequence
from pathlib import Path

from gingham.base.errors import GinghamError
from gingham.base.messages import amount
from gingham.cli import output

PARTS = {
    "programs": "compiled programs",
    "binaries": "built kernels",
    "tuning": "the tuner's choices",
    "repairs": "remembered repairs, and what has passed an audit",
}


def show(folder: Path, clear: Sequence[str], as_json: bool) -> None:
    """Only gingham's own folders are touched, whatever else GINGHAM_CACHE_DIR holds."""
    for part in clear:
        try:
            shutil.rmtree(folder / part)
        except FileNotFoundError:
            continue
        except OSError as error:
            raise GinghamError(
                f"Cannot clear {folder / part}: {error}. Delete it by hand."
            ) from None
    sizes = {
        x: [file.stat().st_size for file in (folder / x).rglob("*") if file.is_file()]
        for x in PARTS
    }
    if as_json:
        parts = {part: {"files": len(x), "bytes": sum(x)} for part, x in sizes.items()}
        return output.as_json({"folder": str(folder), "parts": parts, "cleared": list(clear)})
    output.line(str(folder), "bold")
    rows = ((part, len(x), amount(sum(x)), PARTS[part]) for part, x in sizes.items())
    output.table(("Part", "Files", "Size", "Holds"), rows)
    output.line(
        f"Cleared: {', '.join(clear)}." if clear else "`gingham cache --clear` deletes them."
    )
