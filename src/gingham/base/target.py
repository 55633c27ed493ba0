"""All that the compiler knows about a device: plain limits, and no vendor names."""

from dataclasses import astuple, dataclass, field, replace
from typing import NamedTuple

UNKNOWN_MEMORY = 1 << 50
LARGEST_32_BIT = 2**31 - 2**24
"""The largest index that a kernel keeps in 32 bits. It leaves room for items beyond an array's end."""
FAR = 1 << 31
"""Vulkan's drivers may compute an offset within an array in 32 bits, so from this size on the kernel
does it. One without 64-bit integers cannot, and gets no larger buffer."""


class MatrixUnit(NamedTuple):
    """Hardware with which a subgroup multiplies rows x depth factors by depth x columns others."""

    factors: str
    """The name of their type. The totals are 32 bits wide."""
    rows: int
    columns: int
    depth: int
    items: int
    """In the subgroup."""

    @property
    def held(self) -> int:
        """Elements of a total, by each item."""
        return self.rows * self.columns // self.items


class ComputeUnit(NamedTuple):
    """What the groups that run side by side on one compute unit have between them."""

    lanes: int = 128
    """Products of float32 in a cycle."""
    registers: int = 65_536
    item_registers: int = 256
    """With more, an item spills some to memory, or crowds out too many others."""
    local_bytes: int = UNKNOWN_MEMORY
    busy_items: int = 384
    """So many keep its lanes busy."""
    least_items: int = 0
    """A tile that leaves room for fewer is not used."""
    unrolled_terms: int = 128
    """Of a product. A compiler may load the factors of them all before it multiplies any."""
    matrix_products: int = 2048
    """Of its matrix units in a cycle."""
    splits_float32: bool = False
    """Those do three products of halves in well under the time of one of float32."""

    @property
    def is_tight(self) -> bool:
        """Registers are too scarce to leave unrolling, or the company of other groups, to chance."""
        return self.least_items > 0


@dataclass(frozen=True)
class Dialect:
    """What kernels may rely on. By default that is all of OpenCL C; `legalise` makes up for less."""

    ieee: bool = True
    """The compiler respects NaN, infinity and each operation's rounding."""
    float_controls: bool = False
    """It does so if a kernel asks. Quotients and roots stay loose."""
    sinks_branches: bool = False
    """It may move a branch of loads down to their first use, and so undo a prefetch."""
    int64: bool = True
    narrow_storage: bool = True
    lacking: frozenset[str] = frozenset()
    """Built-ins that are missing or too loose. Gingham has its own."""
    binding_bytes: int = UNKNOWN_MEMORY
    """How much of a buffer one argument can reach."""
    float16: bool = False
    """It converts to and from float16, to the nearest and with denormals."""
    subgroup: int = 0
    """Items that run in lockstep and can exchange registers, if kernels can tell."""
    matrix_units: tuple[MatrixUnit, ...] = ()
    """At most one for each type."""
    opens_matrices: bool = False
    """Kernels can tell which item holds which element of a total, and make factors of one."""

    @property
    def key(self) -> str:
        """Unlike the repr of a set, this is the same in every process."""
        return str(astuple(replace(self, lacking=frozenset())) + tuple(sorted(self.lacking)))

    def unit_for(self, factors: str) -> MatrixUnit | None:
        return next((x for x in self.matrix_units if x.factors == factors), None)

    def bindings_for(self, size: int) -> int:
        return max(ceil_div(size, self.binding_bytes), 1)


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
    dialect: Dialect = field(default=Dialect(), repr=False)  # The repr names stored tunings.
    unit: ComputeUnit = field(default=ComputeUnit(), repr=False)

    @property
    def key(self) -> str:
        return f"{self} {self.dialect.key} {tuple(self.unit)}"


def ceil_div(dividend: int, divisor: int) -> int:
    return -(-dividend // divisor)


def power_of_two_above(n: int) -> int:
    """The least power of two that is at least n."""
    return 1 << max(n - 1, 0).bit_length()


def power_of_two_below(n: int) -> int:
    """The greatest power of two that is at most n, and at least 1."""
    return 1 << max(n.bit_length() - 1, 0)
