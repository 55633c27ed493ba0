"""A kernel's source, how it is launched, and what the driver has made of it."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from gingham.kernels.variant import Variant, Workaround
from gingham.runtime.building import Entry, Order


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

    @property
    def is_optimised(self) -> bool:
        return Workaround.NO_OPTIMISATION not in self.variant


def order_for(batch: Sequence[CompiledKernel]) -> Order:
    """Several generic kernels may be one and the same."""
    sources = list(dict.fromkeys(kernel.source for kernel in batch))
    return Order(sources, batch[0].is_optimised, [kernel.entry for kernel in batch])
