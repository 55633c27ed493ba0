"""Names the module and the line of an operation, in findings and errors."""

import dataclasses
from collections.abc import Sequence

from gingham.graph.location import Argument, Frame, Location


@dataclasses.dataclass(frozen=True, eq=False)
class Place:
    """There is one object for each, so that thousands can be compared quickly."""

    layer: str
    source: tuple[Frame, ...]
    """The user's innermost line, if there is one."""
    stack: int
    """A hash of all the lines."""
    node: str = ""
    """Autograd's, in the backward pass."""
    is_optimizer: bool = False

    def has_name_of(self, other: "Place") -> bool:
        return (self.layer, self.source, self.node) == (other.layer, other.source, other.node)

    def __str__(self) -> str:
        return "".join(f"{x.file}:{x.line}" for x in self.source)


@dataclasses.dataclass(frozen=True, eq=False)
class ModuleLocation(Location):
    path: str = ""
    node: str = ""

    @property
    def layer(self) -> str:
        return self.path

    def __str__(self) -> str:
        text = super().__str__()
        return text.replace(self.op, f"{self.op} (for {self.node})", 1) if self.node else text


def location_at(op: str, place: Place) -> Location:
    return ModuleLocation(op, stack=place.source, path=place.layer, node=place.node)


def relocated(location: Location, places: Sequence[Place]) -> Location:
    """A compiled program knows only the number of each step, so that it serves any lines."""
    place = places[int(str(location.raw))]
    if not isinstance(location, Argument):
        return location_at(location.op, place)
    name = f"{location.name} of {location.op}" + f' in "{place.layer}"' * bool(place.layer)
    return dataclasses.replace(location, raw="", name=name, stack=place.source)
