"""Where in the user's program each recorded operation comes from.

Walking Python's stack takes longer than recording an operation. So the operations of all traces form a
trie, and the stack is walked only for a trace's first operation, and where it leaves the trie.

The backward pass has no stack of the user's. Autograd numbers its nodes as the forward pass makes them,
and that number leads back to the place of the forward operation.
"""

from __future__ import annotations

import functools
import itertools
import sys
import weakref
from collections.abc import Sequence
from types import FrameType

import torch

from gingham.frontends.pytorch import private
from gingham.frontends.pytorch.compiling.locations import Place
from gingham.graph.location import Frame, is_framework

MOST_SITES, MOST_NODES, NODES_SEARCHED = 100_000, 1 << 16, 8
_place = functools.lru_cache(MOST_SITES)(Place)


class Site:
    """An operation, after a certain run of earlier ones."""

    __slots__ = ("depth", "following", "heads", "lap", "place")

    def __init__(self, operator: object, place: Place, parent: Site | None) -> None:
        self.place = place
        self.following: dict[object, Site] = {}
        self.depth: int = parent.depth + 1 if parent else 0
        self.heads: dict[tuple[object, Place], int] = parent.heads if parent else {}
        """The trace's first operation, and its first inside a module, with the depth of their last visit."""
        self.lap = self.depth - self.heads.get(own := (operator, place), self.depth)
        """If it is one of those, a loop has come round after so many operations."""
        is_first = not self.heads or (place.layer and not any(x.layer for _, x in self.heads))
        if (is_first or self.lap) and not place.is_optimizer:
            self.heads = self.heads | {own: self.depth}


class Sites:
    def __init__(self) -> None:
        self._roots: dict[tuple[object, Place], Site] = {}
        self._calls: dict[tuple[int, int], int] = {}
        self._count = 0
        self._forward: list[tuple[int, Place] | None] = [None] * MOST_NODES
        self._latest = -1
        self._names: weakref.WeakKeyDictionary[torch.nn.Module, dict[int, str]] = (
            weakref.WeakKeyDictionary()
        )

    def after(self, parent: Site | None, operator: object) -> Site:
        site = parent and parent.following.get(operator)
        if site is None:
            site = self._grow(parent, operator)
        if (number := private.sequence_number() - 1) != self._latest:
            self._forward[number % MOST_NODES], self._latest = (number, site.place), number
        return site

    def _grow(self, parent: Site | None, operator: object) -> Site:
        place = self.here()
        if parent is None and (root := self._roots.get((operator, place))):
            return root
        if (count := self._count + 1) > MOST_SITES:
            self._roots, self._calls, count = {}, {}, 0
        site, self._count = Site(operator, place, parent), count
        if parent:
            parent.following[operator] = site
        else:
            self._roots[operator, place] = site
        return site

    def here(self) -> Place:
        if (node := private.running_backward_node()) is not None and not torch.is_grad_enabled():
            number = private.sequence_number_of(node)
            # A view's node has no operation of its own, and takes its neighbour's place.
            for near in sorted(range(-NODES_SEARCHED, NODES_SEARCHED), key=abs):
                entry = self._forward[(number + near) % MOST_NODES]
                if entry and entry[0] == number + near:
                    return _place(entry[1].layer, entry[1].source, entry[1].stack, node.name())
        lines, modules, optimizer = [], [], ""
        source: tuple[Frame, ...] = ()
        frame: FrameType | None = sys._getframe()
        while frame:
            code = frame.f_code
            if code is private.MODULE_CALL:
                modules.append(frame.f_locals["self"])
            elif not source and not is_framework(code.co_filename):
                source = (Frame(code.co_name, code.co_filename, frame.f_lineno),)
            if code.co_name == "step" and isinstance(
                frame.f_locals.get("self"), torch.optim.Optimizer
            ):
                optimizer = optimizer or type(frame.f_locals["self"]).__name__
            if "gingham" not in frame.f_globals.get("__name__", ""):
                spot = id(code), frame.f_lasti
                lines.append(self._calls.get(spot) or self._calls.setdefault(spot, _call_in(frame)))
            frame = frame.f_back
        layer = self._path(modules) if modules else optimizer
        return _place(layer, source, hash(tuple(lines)), "", bool(optimizer))

    def _path(self, modules: Sequence[torch.nn.Module]) -> str:
        """The innermost one's name in the outermost that has it, or else its class."""
        inner, *outer = modules
        for root in reversed(outer):
            if id(inner) not in self._names.get(root, ()):
                self._names[root] = {id(x): name for name, x in root.named_modules()}
            if name := self._names[root].get(id(inner)):
                return name
        return type(inner).__name__


def _call_in(frame: FrameType) -> int:
    """By its line and column, since Python makes a call from another instruction once it is warm."""
    positions = itertools.islice(frame.f_code.co_positions(), frame.f_lasti // 2, None)
    return hash((id(frame.f_code), next(positions)))
