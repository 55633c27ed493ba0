"""Everything gingham tells a running program's user goes to stderr, through here."""

import functools
import math
import sys


def say(text: str) -> None:
    print(f"gingham: {printable(text)}", file=sys.stderr, flush=True)


@functools.cache
def say_once(text: str) -> None:
    say(text)


def printable(text: str) -> str:
    """Layer names and paths are the user's text, and must not steer the terminal."""
    return "".join(c if c.isprintable() or c == "\n" else repr(c)[1:-1] for c in text)


def amount(size: float) -> str:
    """A number of bytes, as people read it."""
    power = min(max(int(size).bit_length() - 1, 0) // 10, 5)
    return f"{size / 1024**power:.4g} {('bytes', 'KiB', 'MiB', 'GiB', 'TiB', 'PiB')[power]}"


def percentage(share: float) -> str:
    """Rounded down, so that 100% means all."""
    return f"{math.floor(share * 10_000) / 100:g}%"
