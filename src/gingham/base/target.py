"""All that the compiler knows about a device: plain limits, and no vendor names."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Target:
    gpu: bool = True
    units: int = 32
    """Compute units: groups that run at once, at the least."""
    group_size: int = 256
    local_bytes: int = 32 << 10
    emulated_barriers: bool = False
    """The driver runs a group's items in loops, and may get barriers inside branches wrong."""
    arguments: int = 128
    vector_lanes: int = 4
    """float32 values in the widest vector worth using."""
    float64: bool = True
    buffer_bytes: int = 1 << 30
    memory_bytes: int = 4 << 30


def ceil_div(dividend: int, divisor: int) -> int:
    return -(-dividend // divisor)


def power_of_two_above(n: int) -> int:
    """The least power of two that is at least n."""
    return 1 << max(n - 1, 0).bit_length()


def power_of_two_below(n: int) -> int:
    """The greatest power of two that is at most n, and at least 1."""
    return 1 << max(n.bit_length() - 1, 0)
