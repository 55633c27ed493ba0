"""What the renderers share."""

from collections.abc import Callable
from typing import NamedTuple

from gingham.graph.index import Atom, Index
from gingham.kernels import ir

CARRYING = ("add", "subtract", "multiply", "divide", "modulo", "negate")
"""NVIDIA's Vulkan compiler is off by one where it joins these in 64 bits, so each result is hidden."""


class Spelling(NamedTuple):
    source: str
    ulps: float = 0
    """The error that the API allows."""
    vectors: bool = True


def linear_sum(index: Index, spell: Callable[[Atom], str], suffix: str) -> str:
    """`suffix` gives a number the index's type."""
    parts = [
        f"{'-' if factor < 0 else '+'} {spell(atom)}{f' * {abs(factor)}{suffix}' * (abs(factor) != 1)}"
        for atom, factor in index.terms.items()
    ]
    if index.offset or not parts:
        parts.append(f"{'-' if index.offset < 0 else '+'} {abs(index.offset)}{suffix}")
    return " ".join(parts).removeprefix("+ ")


def whole_vector(access: ir.Load | ir.Store) -> int:
    """Its lanes if it is aligned to them, and otherwise 1."""
    lanes = (access.result if isinstance(access, ir.Load) else access.value).lanes
    return lanes if access.address.is_multiple_of(lanes) else 1
