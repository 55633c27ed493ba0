"""A kernel's source, how it is launched, and what the driver has made of it."""

from dataclasses import dataclass
from typing import Any

from gingham.kernels.variant import Variant
from gingham.runtime.building import Entry


@dataclass(eq=False)
class CompiledKernel:
    variant: Variant
    entry: Entry
    groups: int
    source: str
    has_barriers: bool
    edited: bool = False
    program: Any = None
    failure: str | None = None
    """Why it does not build. With neither this nor a program, it has not been tried alone yet."""
