"""Rewrites the weights of one sum as elementwise work in that sum's own order, on scores of its own.

Between a product and a sum over its softmax lie transposes, broadcasts and arithmetic. Here the views are
pushed down through the arithmetic, to the arrays that it reads. The product becomes `Scores`, which is
possible if one of its operands follows the sum's rows, and the other its terms.
"""

import math
from collections.abc import Callable, Mapping
from typing import NamedTuple

from gingham.graph.access import elementwise_cone
from gingham.graph.index import Index, Var, flatten, unflatten
from gingham.graph.nodes import Contract, Elementwise, Iota, Node, Scores, element, view


class Space(NamedTuple):
    """The weights of a sum."""

    batch: Var
    row: Var
    term: Var

    @classmethod
    def of(cls, batch: int, rows: int, terms: int) -> "Space":
        return cls(*map(Var, cls._fields, (batch, rows, terms)))

    @property
    def shape(self) -> tuple[int, ...]:
        return tuple(axis.extent for axis in self)

    @property
    def position(self) -> Index:
        return flatten([axis.index for axis in self], self.shape)

    def address(self, index: Index, *inner: Var) -> tuple[Index, int]:
        """For a node with one element at each point of these axes: the index as its address, and its size."""
        axes = inner or self
        shape = [axis.extent for axis in axes]
        coordinates = unflatten(element(math.prod(shape)).index, shape)
        return index.substitute(dict(zip(axes, coordinates, strict=True))), math.prod(shape)

    def spans(self, position: Index) -> bool:
        """An array that is read here may be as large as the scores."""
        return {self.row, self.term} <= position.variables


class TangledError(Exception):
    """A product's operands do not follow the rows and the terms."""


class Weights:
    def __init__(
        self,
        space: Space,
        is_inlined: Callable[[Node, Index], bool],
        new: Mapping[Node, Node],
        widens: bool = False,
    ) -> None:
        """`is_inlined` picks the elementwise nodes and the products to copy. Others are read from `new`.

        If it `widens` their factors, the products keep off matrix units.
        """
        self.space, self.is_inlined, self.new, self.widens = space, is_inlined, new, widens
        self._copies: dict[tuple[Node, Index], Node] = {}

    def at(self, node: Node, position: Index) -> Node:
        """A node of the space's size, or of one element, which holds `node` at `position`."""

        def is_settled(x: Node) -> bool:
            return x.size == 1 or (x, position) in self._copies or not self.is_inlined(x, position)

        for inner in [*elementwise_cone(node, is_settled), node]:
            if (inner, position) not in self._copies:
                self._copies[inner, position] = self._copy(inner, position)
        return self._copies[node, position]

    def _copy(self, node: Node, position: Index) -> Node:
        size = math.prod(self.space.shape)
        if node.size == 1:
            return self.new.get(node, node)
        if (address := node.plain_address) is not None:
            return self.at(node.operands[0], node.at(address, position))
        if isinstance(node.op, Iota):
            op = Iota(self.space.address(node.at(node.op.value, position))[0])
            return Node(op, [], node.dtype, size, node.location)
        if isinstance(node.op, Elementwise) and self.is_inlined(node, position):
            operands = [self.at(x, position) for x in node.operands]
            return Node(node.op, operands, node.dtype, size, node.location)
        if isinstance(node.op, Contract) and self.is_inlined(node, position):
            return self._scores(node, node.op, position)
        return view(self.new.get(node, node), *self.space.address(position), node.location)

    def _scores(self, node: Node, op: Contract, position: Index) -> Node:
        space, depth = self.space, Var("depth", op.length)
        batch, row, column = unflatten(position, (op.batch, op.rows, op.columns))
        lines = batch * op.rows + row, batch * op.columns + column
        sides = sorted(
            zip(node.operands, lines, strict=True), key=lambda x: space.term in x[1].variables
        )
        if space.term in sides[0][1].variables or space.row in sides[1][1].variables:
            raise TangledError
        operands = []
        for (old, line), axis in zip(sides, (space.row, space.term), strict=True):
            address, size = space.address(line * op.length + depth.index, space.batch, axis, depth)
            new = view(self.new.get(old, old), address, size, old.location)
            if self.widens and new.dtype != node.dtype:
                new = Node(Elementwise("convert"), [new], node.dtype, size, old.location)
            operands.append(new)
        scores = Scores(op.length, *space.shape)
        return Node(scores, operands, node.dtype, math.prod(space.shape), node.location)
