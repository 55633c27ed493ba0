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
from typing import Any, NamedTuple

import torch

from gingham.frontends.pytorch import private
from gingham.frontends.pytorch.compiling.locations import Place
from gingham.frontends.pytorch.compiling.plans import Plan
from gingham.graph.location import Frame, is_framework

MOST_SITES, MOST_NODES, NODES_SEARCHED = 100_000, 1 << 16, 8
_place = functools.lru_cache(MOST_SITES)(Place)


class Repeat(NamedTuple):
    """In one piece, since another thread may change its site while a call is compared with it."""

    facts: bytes
    plan: Plan
    numbers: list[Any]


class Site:
    """An operation, after a certain run of earlier ones."""

    __slots__ = ("depth", "following", "heads", "lap", "place", "repeat")

    def __init__(self, operator: object, place: Place, parent: Site | None) -> None:
        self.place = place
        self.following: dict[object, Site] = {}
        self.repeat: Repeat | None = None
        """See `repeats`."""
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
        self.nodes: list[Any] = [None] * (2 * MOST_NODES)
        """A ring of pairs: how many nodes autograd had made, and the site that came next."""
        self._names: weakref.WeakKeyDictionary[torch.nn.Module, dict[int, str]] = (
            weakref.WeakKeyDictionary()
        )

    def after(self, parent: Site | None, operator: object) -> Site:
        return (parent and parent.following.get(operator)) or self._grow(parent, operator)

    def forget(self) -> None:
        self._roots, self._calls, self._count = {}, {}, 0

    def _grow(self, parent: Site | None, operator: object) -> Site:
        place = self.here()
        if parent is None and (root := self._roots.get((operator, place))):
            return root
        if self._count == MOST_SITES:
            self.forget()
        site, self._count = Site(operator, place, parent), self._count + 1
        if parent:
            parent.following[operator] = site
        else:
            self._roots[operator, place] = site
        return site

    def here(self) -> Place:
        if (node := private.running_backward_node()) is not None and not torch.is_grad_enabled():
            count = private.sequence_number_of(node) + 1
            # A view's node has no operation of its own, and takes its neighbour's place.
            for near in sorted(range(-NODES_SEARCHED, NODES_SEARCHED), key=abs):
                if self.nodes[at := 2 * ((count + near) % MOST_NODES)] == count + near:
                    forward = self.nodes[at + 1].place
                    return _place(forward.layer, forward.source, forward.stack, node.name())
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
                named = {id(x): name for name, x in root.named_modules()}
                strangers = dict.fromkeys([*self._names.get(root, ()), id(inner)][-MOST_SITES:], "")
                self._names[root] = strangers | named
            if name := self._names[root].get(id(inner)):
                return name
        return type(inner).__name__


def _call_in(frame: FrameType) -> int:
    """By its line and column, since Python makes a call from another instruction once it is warm."""
    positions = itertools.islice(frame.f_code.co_positions(), frame.f_lasti // 2, None)
    return hash((id(frame.f_code), next(positions)))
