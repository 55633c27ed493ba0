"""What the renderers share."""

from typing import NamedTuple

from gingham.kernels import ir

CARRYING = ("add", "subtract", "multiply", "divide", "modulo", "negate")
"""NVIDIA's Vulkan compiler is off by one where it joins these in 64 bits, so each result is hidden."""


class Spelling(NamedTuple):
    source: str
    ulps: float = 0
    """The error that the API allows."""
    vectors: bool = True


def whole_vector(access: ir.Load | ir.Store) -> int:
    """Its lanes if it is aligned to them, and otherwise 1."""
    lanes = (access.result if isinstance(access, ir.Load) else access.value).lanes
    return lanes if access.address.is_multiple_of(lanes) else 1
