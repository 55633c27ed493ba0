"""The different kernels that can be made from one fragment."""

import enum
from dataclasses import dataclass

from gingham.base.target import Target, power_of_two_below
from gingham.graph.nodes import NARROW_FACTORS
from gingham.passes.matrix_tiles import MatrixTile
from gingham.passes.tiles import Tile


class Workaround(enum.Enum):
    """Another way to compute the same, for a driver that gets the usual one wrong. The value is what
    users are told."""

    SPARE_GROUP = "a spare group"
    OTHER_SCHEDULE = "another schedule"
    NO_BARRIERS = "no barriers"
    NO_VECTORS = "no vectors"
    NO_OPTIMISATION = "no optimisation"
    NO_MATRIX_UNITS = "no matrix units"
    NO_FLOAT16 = "own float16 conversions"
    UNEDITED = "the generated source"
    HOST = "the host"

    # Gingham's own version of a built-in. Users know those by their C names.
    OWN_SQRT = "own sqrt"
    OWN_RSQRT = "own rsqrt"
    OWN_EXPONENTIAL = "own exp"
    OWN_EXPONENTIAL_MINUS_ONE = "own expm1"
    OWN_LOG = "own log"
    OWN_LOG_PLUS_ONE = "own log1p"
    OWN_TANH = "own tanh"
    OWN_POWER = "own pow"
    OWN_SINE = "own sin"
    OWN_COSINE = "own cos"
    OWN_TAN = "own tan"
    OWN_ATAN2 = "own atan2"
    OWN_CBRT = "own cbrt"
    OWN_REMAINDER = "own fmod"
    OWN_FMA = "own fma"

    def __str__(self) -> str:
        return self.value


OWN_BUILT_IN = {x.name[4:].lower(): x for x in Workaround if x.name.startswith("OWN_")}
"""By the name of the elementwise operation."""
MATRIX_UNITS = {f"{x.name} matrices": x for x in NARROW_FACTORS}
FLOAT16 = "float16 conversions"
WITHOUT = {
    **OWN_BUILT_IN,
    **dict.fromkeys(MATRIX_UNITS, Workaround.NO_MATRIX_UNITS),
    FLOAT16: Workaround.NO_FLOAT16,
}
"""For each thing that a driver offers and a probe tries, how to do without it."""


@dataclass(frozen=True)
class Variant:
    workarounds: frozenset[Workaround] = frozenset()
    tile: Tile | MatrixTile | None = None
    """The tuner's choice, in place of the default."""
    generic: bool = False
    """It takes its sizes from a table, and so serves others too."""

    def __contains__(self, workaround: Workaround) -> bool:
        return workaround in self.workarounds

    def __str__(self) -> str:
        names = sorted(x.name.lower() for x in self.workarounds)
        return ", ".join(
            [*names, *([str(self.tile)] if self.tile else []), *["generic"] * self.generic]
        )

    def lanes(self, target: Target, itemsize: int) -> int:
        """In the widest vector of such elements."""
        if Workaround.NO_VECTORS in self:
            return 1
        return max(target.vector_lanes * 4 // max(itemsize, 4), 1)

    def team(self, target: Target, wanted: int) -> int:
        """Items for a group that works in local memory. One item alone needs no barriers."""
        if not target.gpu or Workaround.NO_BARRIERS in self:
            return 1
        wanted //= 4 if Workaround.OTHER_SCHEDULE in self else 1
        return power_of_two_below(min(wanted, target.group_size))

    @property
    def own(self) -> set[str]:
        return {name for name, workaround in OWN_BUILT_IN.items() if workaround in self}
