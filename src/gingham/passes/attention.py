"""Keeps attention's scores out of memory, forward and backward, by computing them wherever they are needed.

Attention begins with a product that is far larger than its operands. Elementwise work turns those scores into
weights, and sums make them small again: each row's maximum and total, and the product with the values. Its
gradient adds a second such product and four more sums. Here every one of those sums gets a copy of the work
behind it, down to the products, and a kernel that goes through them tile by tile (`kernels/attention.py`).

So there is no pattern to match. Masks, bias, dropout and grouped heads are just more elementwise work and
views, and so is whatever autodiff has made of them. Every operation is the program's own, and a row that is
wholly masked gives what it would have given. The price is that the products are computed again for each sum.

A **family** is the products and the work on them that are connected. It is rewritten if it has a softmax, if
it is large enough to matter, and if nothing but sums needs it. The gradient of a bias is as large as the
scores, and is computed in the ordinary way.
"""

import dataclasses
import functools
from collections import ChainMap
from collections.abc import Mapping, Sequence

from gingham.base.dtypes import is_float
from gingham.base.target import Target
from gingham.graph.access import elementwise_cone
from gingham.graph.index import Index
from gingham.graph.nodes import (
    Contract,
    ContractScores,
    Copy,
    Elementwise,
    Graph,
    Node,
    Reduce,
    ReduceScores,
    ancestors,
    with_regions,
)
from gingham.graph.sizes import divisors, gcd, is_symbolic, surely_at_most, typical
from gingham.graph.tensor import COMPARISONS, Tensor
from gingham.passes.banding import banded
from gingham.passes.matrix_tiles import DEEPEST_SCORES
from gingham.passes.simplify import simplify
from gingham.passes.storing import cost
from gingham.passes.tiles import typical_product
from gingham.passes.weights import Space, TangledError, Weights

SHORTEST, LINES_PER_TERM = 128, 2
"""The least rows and columns of a product: outright, and for each of its terms."""
FEWEST_ROWS = 16
MOVES = Elementwise("convert"), Elementwise("select")
FEWEST_ARGUMENTS = 16
"""That the device must allow a kernel. Those of the gradient read a dozen arrays."""
LEAST_BYTES_ON_UNITS = 32 << 20
LONG, LONG_FOR_EACH_TERM, SHARE_OF_MEMORY = 2048, 16, 32
"""Without matrix units, storing scores is twice as fast. That ends at this length, or where all of them
take one part in so many of the memory."""
TOO_MUCH_MEMORY = 4
COSTLY_MASK, LARGEST_MASK = 48, 128 << 20
"""A mask that takes so many instructions, as dropout's does, is stored while it is no larger."""


def fuse_attention(graph: Graph, target: Target) -> Graph:
    rewritten = _rewritten(graph, target) if target.arguments >= FEWEST_ARGUMENTS else graph
    return graph if rewritten is graph else simplify(rewritten)


def _rewritten(graph: Graph, target: Target) -> Graph:
    inner = [x for node in graph.nodes for x in node.regions]
    # By identity, since equal graphs may differ in their parameters.
    regions = {id(x): _rewritten(x, target) for x in inner}
    families = [x for x in _families(graph) if any(map(_sums_exponentials, x.readers))]
    is_crowded = sum(x.first.nbytes for x in families) >= target.memory_bytes // SHARE_OF_MEMORY
    families = [x for x in families if x.is_large(target, is_crowded) and x.can_vanish(graph)]
    if not families and all(regions[id(x)] is x for x in inner):
        return graph
    family_of = {reader: family for family in families for reader in family.readers}
    new: dict[Node, Node] = {x: x for x in graph.parameters}
    for node in graph.nodes:
        if family := family_of.get(node):
            new[node] = family.rewritten(node, new)
        elif node not in new:
            op = with_regions(node.op, lambda x: regions[id(x)])
            new[node] = node.changed(op, [new[x] for x in node.operands])
    for family in families:
        if own := [x for x in graph.results if x in family.products]:
            new |= zip(own, family.recomputed(own, new), strict=True)
    return Graph(graph.parameters, [new[x] for x in graph.results])


@dataclasses.dataclass(eq=False)
class _Family:
    products: dict[Node, frozenset[Node]]
    """For each of its nodes, the products that it is made from."""
    readers: list[Node] = dataclasses.field(default_factory=list)
    masks: dict[Node, Node] = dataclasses.field(default_factory=dict)

    @property
    def first(self) -> Node:
        return min(self.products, key=lambda node: node.serial)

    @functools.cached_property
    def compares_scores(self) -> bool:
        """As the gradient of a maximum does. Every kernel must then get the very same scores."""
        tests = list(map(Elementwise, COMPARISONS))
        compared = (set(x.operands) for x in self.products if x.op in tests)
        return any(len(pair) == 2 and not any(x.is_literal for x in pair) for pair in compared)

    @functools.cached_property
    def must_widen(self) -> bool:
        """Matrix units add in an order of their own, so it uses them in all its kernels or in none."""
        products = [x for x in (*self.products, *self.readers) if isinstance(x.op, Contract)]
        return self.compares_scores and len({x.operands[0].dtype for x in products}) > 1

    def is_large(self, target: Target, is_crowded: bool) -> bool:
        """Whether the memory saved is worth the products that are repeated."""
        node = self.first
        assert isinstance(node.op, Contract)
        if node.nbytes >= target.memory_bytes // TOO_MUCH_MEMORY:
            return True
        gradients = sum(isinstance(x.op, Contract) for x in self.readers)
        if gradients > 1 and len(frozenset().union(*self.products.values())) == 1:
            return False  # It is a classifier's softmax.
        op = typical_product(node.op)
        if surely_at_most(node.op.length, DEEPEST_SCORES):
            on_units = target.dialect.unit_for(node.operands[0].dtype.name) and not self.must_widen
            if is_crowded or (on_units and typical(node.nbytes) >= LEAST_BYTES_ON_UNITS):
                return True
        return min(op.rows, op.columns) >= max(LONG, LONG_FOR_EACH_TERM * op.length)

    def can_vanish(self, graph: Graph) -> bool:
        """Sums are all that need it, or else gradients, which are made from two products."""
        needed = [x for x in graph.results if x in self.products]
        needed += (x for y in self.readers if not self._as_sum(y, {}) for x in y.operands)
        stored = [self.products[x] for x in needed if x in self.products]
        return not stored or (min(map(len, stored)) > 1 and not self.compares_scores)

    def rewritten(self, reader: Node, new: dict[Node, Node]) -> Node:
        for mask in self._costly_masks:
            if mask in new and mask not in self.masks:
                self.masks[mask] = mask.changed(Copy(), [new[mask]])
        fused = self._as_sum(reader, ChainMap(self.masks, new))
        return fused or reader.changed(operands=self.recomputed(reader.operands, new))

    def recomputed(self, nodes: Sequence[Node], new: Mapping[Node, Node]) -> list[Node]:
        """In the ordinary way, but only now, so that nothing so large is kept from the forward pass."""
        copies = {**new, **self.masks}
        for node in ancestors(nodes, lambda x: x not in self.products):
            copies[node] = node.changed(operands=[copies[x] for x in node.operands])
        return [copies[x] for x in nodes]

    @functools.cached_property
    def _costly_masks(self) -> list[Node]:
        size = self.first.size
        others = dict.fromkeys(
            x for y in self.products for x in y.operands if x not in self.products
        )
        return [
            node
            for node in others
            if node.size == size
            and typical(node.nbytes) <= LARGEST_MASK
            and sum(map(cost, elementwise_cone(node, lambda x: typical(x.size) < typical(size))))
            > COSTLY_MASK
        ]

    def _as_sum(self, node: Node, new: Mapping[Node, Node]) -> Node | None:
        op, count = node.op, len(node.operands) // 2
        inside = [x in self.products for x in node.operands]
        if isinstance(op, Contract) and inside in ([True, False], [False, True]):
            weights, values = node.operands if inside[0] else node.operands[::-1]
            rows, columns = (op.rows, op.columns) if inside[0] else (op.columns, op.rows)
            fused = node.changed(
                ContractScores(op.length, op.batch, rows, columns), [weights, values]
            )
            if result := self._copied(fused, 1, Space.of(op.batch, rows, op.length), new):
                turned = Tensor(result, (op.batch, rows, columns)).transpose(0, 2, 1).node
                return result if inside[0] else turned
        elif isinstance(op, Reduce) and not op.ordered:
            fused = node.changed(ReduceScores(op.length, op.combiner, op.which))
            for rows in self._possible_rows(node.size):
                space = Space.of(node.size // rows, rows, op.length)
                if result := self._copied(fused, count, space, new):
                    return result
        return None

    def _possible_rows(self, total: int) -> list[int]:
        """A reduction's rows are one run. Which of them share their keys is found by trying."""
        ops = (x.op for x in self.products if isinstance(x.op, Contract))
        lines = dict.fromkeys(gcd(n, total) for op in ops for n in (op.rows, op.columns))
        options = dict.fromkeys(n for x in lines for n in divisors(x))
        wanted = (n for n in options if is_symbolic(n) or n >= FEWEST_ROWS)
        return sorted(wanted, key=typical, reverse=True)

    def _copied(
        self, fused: Node, count: int, space: Space, new: Mapping[Node, Node]
    ) -> Node | None:
        """With new operands, of which the first `count` are weights."""

        def is_inlined(node: Node, position: Index) -> bool:
            is_large = isinstance(node.op, Elementwise) and space.spans(position)
            return node in self.products or (is_large and node not in self.masks)

        copier = Weights(space, is_inlined, new, self.must_widen)
        try:
            weights = [copier.at(x, space.position) for x in fused.operands[:count]]
        except TangledError:
            return None
        others = (new.get(x, x) for x in fused.operands[count:])
        return banded(fused.changed(operands=[*weights, *others]), space)


def _families(graph: Graph) -> list[_Family]:
    family_of: dict[Node, _Family] = {}
    for node in graph.nodes:
        own = list(dict.fromkeys(family_of[x] for x in node.operands if x in family_of))
        keeps_size = isinstance(node.op, Elementwise) or node.plain_address is not None
        if own and keeps_size and node.size == max((x.size for x in node.operands), key=typical):
            family, *others = own
            for other in others:
                family.products |= other.products
                family.readers += other.readers
                family_of |= dict.fromkeys(other.products, family)
            family_of[node] = family
            family.products[node] = frozenset().union(
                *(family.products.get(x, ()) for x in node.operands)
            )
            continue
        for family in own:
            family.readers.append(node)
        if _could_be_scores(node):
            family_of[node] = _Family({node: frozenset([node])})
    return list(dict.fromkeys(family_of.values()))


def _could_be_scores(node: Node) -> bool:
    if type(op := node.op) is not Contract or not is_float(node.dtype):
        return False
    if is_symbolic(op.rows) and is_symbolic(op.columns):
        return True  # However few they typically are, they may come to fill the memory.
    op = typical_product(op)
    return min(op.rows, op.columns) >= max(SHORTEST, LINES_PER_TERM * op.length)


def _sums_exponentials(node: Node) -> bool:
    """Masking may come in between."""
    if not isinstance(node.op, Reduce):
        return False
    moves = ancestors(node.operands[:1], lambda x: x.plain_address is None and x.op not in MOVES)
    return any(x.op == Elementwise("exponential") for y in (node, *moves) for x in y.operands)
