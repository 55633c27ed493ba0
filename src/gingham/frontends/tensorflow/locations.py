"""Tells where an operation came from in TensorFlow's terms: its type, its scope and the user's line."""

import functools
import re
from collections.abc import Sequence
from dataclasses import dataclass

from gingham.frontends.tensorflow.private import Operation
from gingham.frontends.tensorflow.replay import SCOPE
from gingham.graph.location import Frame, Location


@dataclass(frozen=True, eq=False)
class TensorFlowLocation(Location):
    originals: Sequence[Operation] = ()

    @functools.cached_property
    def _original(self) -> Operation | None:
        """The innermost scope that the replay opened says which it is."""
        numbers = re.findall(rf"{SCOPE}(\d+)", self._text)
        if not numbers and isinstance(self.caller, TensorFlowLocation):
            return self.caller._original
        return self.originals[max(map(int, numbers))] if numbers else None

    @property
    def frames(self) -> list[Frame]:
        stack = (self._original and self._original.traceback) or []  # A loaded graph has none.
        own = [Frame(x.name, x.filename, x.lineno) for x in stack]
        return own[::-1] + (self.caller.frames if self.caller else [])

    @property
    def scopes(self) -> list[str]:
        return self._original.name.split("/") if self._original else []

    def __str__(self) -> str:
        if self._original is None:
            return super().__str__()
        place = f" at {self.source}" if self.source else ""
        return f'{self.op} of TensorFlow\'s {self._original.type} "{self.layer}"{place}'
