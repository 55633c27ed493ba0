"""A program's fragments and locations, which a call that runs freely never needs.

Fragments are kept pickled, and decoded one at a time. Launches of one kernel share one pickle, and
differ only in the list that gives each of its nodes a location.
"""

from __future__ import annotations

import dataclasses
import functools
import io
import pickle
import zlib
from collections.abc import Callable, Sequence
from typing import Any

from gingham.graph.fragment import Fragment
from gingham.graph.location import Argument, Frame, Location, PicklerWithoutLocations
from gingham.graph.sizes import value_of


class SideTable:
    _sizes: Sequence[int] = ()

    def __init__(
        self,
        fragments: Sequence[Fragment],
        parameters: Sequence[Location | None],
        largest: Location | None,
    ) -> None:
        """There is a fragment for each launch."""
        numbers: dict[Location | None, int] = {}

        def number(location: Location | None) -> int:
            return numbers.setdefault(location, len(numbers))

        self._fragments = {key: _pickled(x) for key, x in {x.key: x for x in fragments}.items()}
        self._places = [[number(node.location) for node in x.nodes] for x in fragments]
        self._parameters, self._largest = list(map(number, parameters)), number(largest)
        self._locations: list[Location | None] | bytes = list(numbers)
        self.stack: tuple[Frame, ...] = ()
        """Python's stack when the program was compiled, for locations that were stored without it."""

    def __getstate__(self) -> dict[str, Any]:
        locations = self._locations
        if isinstance(locations, list):
            locations = zlib.compress(pickle.dumps(locations), 1)
        return vars(self) | {"_locations": locations, "stack": ()}

    @property
    def _decoded(self) -> list[Location | None]:
        found = self._locations
        return found if isinstance(found, list) else _unpickled(found, self.stack)

    def relocated(self, change: Callable[[Location], Location]) -> SideTable:
        other = object.__new__(SideTable)
        vars(other).update(vars(self), _locations=[x and change(x) for x in self._decoded])
        return other

    def at(self, sizes: Sequence[int]) -> SideTable:
        other = object.__new__(SideTable)
        vars(other).update(vars(self), _sizes=sizes)
        return other

    def fragment(self, key: str, launch: int) -> Fragment:
        fragment: Fragment = pickle.loads(zlib.decompress(self._fragments[key]))
        locations = self._decoded
        for node, number in zip(fragment.nodes, self._places[launch], strict=True):
            node.location = locations[number]
        return fragment

    def parameter(self, number: int) -> Location | None:
        found = self._decoded[self._parameters[number]]
        if self._sizes and isinstance(found, Argument):
            return dataclasses.replace(
                found, shape=tuple(value_of(n, self._sizes) for n in found.shape)
            )
        return found

    @property
    def largest(self) -> Location | None:
        return self._decoded[self._largest]


def _pickled(fragment: Fragment) -> bytes:
    PicklerWithoutLocations(file := io.BytesIO()).dump(fragment)
    return zlib.compress(file.getvalue(), 1)


@functools.lru_cache(maxsize=4)
def _unpickled(locations: bytes, stack: tuple[Frame, ...]) -> list[Location | None]:
    found: list[Location | None] = pickle.loads(zlib.decompress(locations))
    for location in filter(None, found):
        while location.caller:
            location = location.caller
        vars(location)["stack"] = stack
    return found
