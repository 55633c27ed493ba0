"""Gives a fragment the sizes of one call. The reference and the checks then need know nothing of symbols."""

import dataclasses
from collections.abc import Sequence
from typing import Any

from gingham.graph.fragment import Axes, Fragment, Member, Part
from gingham.graph.index import Index, Var
from gingham.graph.nodes import Node, Piece
from gingham.graph.sizes import is_symbolic, value_of


def at_sizes(fragment: Fragment, sizes: Sequence[int]) -> Fragment:
    def bound(x: Any) -> Any:
        if isinstance(x, Index | Var):
            return x.at_sizes(sizes)
        if isinstance(x, Piece):
            return Piece(*map(bound, x))
        if isinstance(x, tuple):
            return tuple(map(bound, x))
        return value_of(x, sizes) if is_symbolic(x) else x

    new: dict[Node, Node] = {}
    for old in dict.fromkeys([*fragment.inputs, *fragment.nodes]):
        op = dataclasses.replace(old.op, **{name: bound(x) for name, x in vars(old.op).items()})
        new[old] = Node(
            op, (new[x] for x in old.operands), old.dtype, bound(old.size), old.location
        )
    parts = (
        Part(
            Axes(*bound(part.axes)),
            tuple(Member(new[x], bound(position)) for x, position in part.members),
            tuple(x._replace(node=new[x.node], position=bound(x.position)) for x in part.outputs),
        )
        for part in fragment.parts
    )
    return Fragment(tuple(new[x] for x in fragment.inputs), tuple(parts), fragment)
