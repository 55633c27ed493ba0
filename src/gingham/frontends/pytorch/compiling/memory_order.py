"""Lets elementwise work follow the order in which its operands lie in memory.

Torch's images have their channels first, and a convolution is fastest with them last. So its rule returns
a transposing view. If the normalisation and the ReLU after it worked in torch's order, each would move
every element. Instead the view is pushed through them,

    f(view(x), y)  becomes  view(f(x, inverse view(y)))

until the next convolution's own view cancels it. Only a program's results are put in torch's order.
"""

from collections import Counter

from gingham.graph.index import Index, invert
from gingham.graph.nodes import Elementwise, Iota, Node, element, view


class MemoryOrder:
    def __init__(self) -> None:
        self._indifferent: set[Node] = set()
        """Work on broadcasts, slices and positions alone, which is as quick in any order."""

    def rebuilt(self, node: Node, operands: list[Node]) -> Node:
        if (address := node.plain_address) is not None:
            return _view(operands[0], address, node)
        if isinstance(node.op, Elementwise) and node.size not in (0, 1):
            votes = Counter(filter(None, map(self._order, operands)))
            straight = element(node.size).index
            order = max(votes, key=lambda x: (votes[x], x == straight), default=straight)
            if order != straight and (inverse := invert(order, element(node.size))):
                turned = (_turned(x, order, inverse, node) for x in operands)
                return view(node.changed(operands=turned), order, node.size, node.location)
            if not votes:
                self._indifferent.add(node := node.changed(operands=operands))
                return node
        return node.changed(operands=operands)

    def _order(self, node: Node) -> Index | None:
        address = node.plain_address
        source = node if address is None else node.operands[0]
        if node.size == 1 or source in self._indifferent or isinstance(source.op, Iota):
            return None
        if address is None:
            return element(node.size).index
        permutes = source.size == node.size and invert(address, element(node.size))
        return address if permutes else None


def _turned(operand: Node, order: Index, inverse: Index, like: Node) -> Node:
    if operand.size == 1:
        return operand
    if operand.plain_address == order and operand.operands[0].size == operand.size:
        return operand.operands[0]
    return _view(operand, inverse, like)


def _view(source: Node, address: Index, like: Node) -> Node:
    if (inner := source.plain_address) is not None:
        source, address = source.operands[0], source.at(inner, address)
    return view(source, address, like.size, like.location)
