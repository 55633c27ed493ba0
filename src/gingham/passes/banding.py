"""Finds the terms that a mask leaves to each block of rows, so that attention's kernels can skip the others.

A causal mask leaves half of them, and a sliding window far fewer. The mask may be any array, so the band is
computed on the device, once for all the heads and layers that share the mask.

A masked score is some very negative number, and its weight is usually zero. But in a row that is wholly
masked, all weights are equal. So a second test, of one weight for each query, says whether the masked ones are
zero, and a batch where they are not has no band. That test takes zero times anything for zero: a value that is
not finite may go unnoticed at a masked position.
"""

import dataclasses
import functools
import operator

from gingham.base.dtypes import is_float
from gingham.base.target import ceil_div
from gingham.graph.access import footprint, weight_nodes
from gingham.graph.index import Index, Var, flatten
from gingham.graph.lowering.reductions import reduce_with
from gingham.graph.nodes import BAND_STEP, Attention, Elementwise, Node, Reduce, Scores, ancestors
from gingham.graph.sizes import divisors, typical
from gingham.graph.tensor import Tensor, apply, coordinates, iota, where
from gingham.passes.weights import Space, Weights

SELECT = Elementwise("select")
ZERO_WITH = {
    **dict.fromkeys(("convert", "negate", "divide"), (all, slice(1))),
    **dict.fromkeys(("add", "subtract"), (all, slice(2))),
    "multiply": (any, slice(2)),
    "select": (all, slice(1, 3)),
}
"""The operands of which all, or any, make an operation's result zero."""


def banded(node: Node, space: Space) -> Node:
    """The sum with a band, if it can have one."""
    op, (weights, *others) = node.op, node.operands
    assert isinstance(op, Attention)
    name = op.combiner.monoid if isinstance(op, Reduce) else "add"
    if name not in ("add", "maximum") or not is_float(weights.dtype):
        return node
    if not (masked := _Masked.find(node, space)):
        return node
    first, stop = masked.band()
    if name == "maximum":
        if weights not in masked.values or space.term in masked.variables(weights):
            return node
        first, stop = first - 1, stop + 1  # One masked term stands for all.
    elif (tests := masked.zero_tests(weights)) is None:
        return node
    elif tests:
        holds = functools.reduce(operator.and_, tests).reshape(space.batch.extent, 1)
        first, stop = where(holds, first, 0), where(holds, stop, space.term.extent)
    first, stop = first & -BAND_STEP, (stop + (BAND_STEP - 1)) & -BAND_STEP
    batch, row, _ = coordinates(space.shape)
    first, stop = (x.read_at(space.shape, [batch, row // BAND_STEP]) for x in (first, stop))
    terms, nothing = iota(space.shape, 2), 0.0 if name == "add" else -float("inf")
    kept = where((first <= terms) & (terms < stop), Tensor(weights, space.shape), nothing).node
    for made in ancestors([kept], lambda x: x.location is not None):
        made.location = node.location
    return node.changed(dataclasses.replace(op, banded=True), [kept, *others])


class _Masked:
    """The weights' nodes, as they are wherever `mask` has the value `hides`."""

    def __init__(self, nodes: list[Node], space: Space, mask: Node, hides: bool) -> None:
        self.space, self.mask, self.hides = space, mask, hides
        self.values: dict[Node, Node] = {}
        """Those that then need no scores."""
        for node in nodes:
            if branch := self._branch(node):
                if branch in self.values:
                    self.values[node] = self.values[branch]
            elif isinstance(node.op, Elementwise):
                if all(x in self.values for x in node.operands):
                    self.values[node] = node.changed(
                        operands=[self.values[x] for x in node.operands]
                    )
            elif not isinstance(node.op, Scores):
                self.values[node] = node

    @classmethod
    def find(cls, total: Node, space: Space) -> "_Masked | None":
        """The mask is the first `select` between a score and a constant. Dropout's comes after the softmax."""
        nodes, scored = sorted(weight_nodes(total), key=lambda x: x.serial), set[Node]()
        powers = [x for x in nodes if x.op == Elementwise("exponential")]
        early = set(ancestors(powers, lambda x: not isinstance(x.op, Elementwise)) or nodes)
        for node in nodes:
            if node.op == SELECT and node in early and node.operands[0] not in scored:
                mask, *branches = node.operands
                if (
                    not scored.isdisjoint(branches)
                    and min(typical(x.size) for x in branches) == 1 != mask.size
                ):
                    return cls(nodes, space, mask, branches[1] in scored)
            if isinstance(node.op, Scores) or not scored.isdisjoint(node.operands):
                scored.add(node)
        return None

    def _branch(self, node: Node) -> Node | None:
        is_masking = node.op == SELECT and node.operands[0] is self.mask
        return node.operands[1 if self.hides else 2] if is_masking else None

    def variables(self, node: Node, position: Index | None = None) -> set[Var]:
        value = self.values[node]
        found = footprint([(value, value.aligned(position or self.space.position))])
        return {variable for index in found.indices for variable in index.variables}

    def _sample(self, node: Node, smaller: Space, heads: int = 1) -> Tensor:
        """At the first of each so many batches, and at the first row or term if only one is wanted."""

        def is_inlined(x: Node, _: Index) -> bool:
            return x.size == self.mask.size and isinstance(x.op, Elementwise)

        batch, row, term = (axis.index for axis in smaller)
        position = flatten([batch * heads, row, term], self.space.shape)
        copy = Weights(smaller, is_inlined, {}).at(self.values[node], position)
        return Tensor(copy, smaller.shape if copy.size != 1 else ()).broadcast(smaller.shape)

    def zero_tests(self, node: Node) -> list[Tensor] | None:
        """Truths for each batch, which together say that it is zero. None if there are no such."""
        batch, row, term = self.space
        if node in self.values and not {row, term} <= (used := self.variables(node)):
            smaller = Space.of(batch.extent, *(x.extent if x in used else 1 for x in (row, term)))
            return [reduce_with("and", self._sample(node, smaller).eq(0), [1, 2])]
        if branch := self._branch(node):
            return self.zero_tests(branch)
        if not isinstance(node.op, Elementwise) or node.op.name not in ZERO_WITH:
            return None
        needs, which = ZERO_WITH[node.op.name]
        operands = node.operands[which]
        if needs is any:  # Only a factor that the mask has touched is likely to be zero.
            tests = (
                self.zero_tests(x)
                for x in operands
                if self.mask in ancestors([x], self._is_outside)
            )
            return next((x for x in tests if x is not None), None)
        each = [self.zero_tests(x) for x in operands]
        return None if None in each else [test for tests in each if tests for test in tests]

    def _is_outside(self, node: Node) -> bool:
        return node is not self.mask and not isinstance(node.op, Elementwise)

    def band(self) -> tuple[Tensor, Tensor]:
        """For each batch and each block of rows, the first term that it shows, and one past the last."""
        batches, rows, terms = self.space.shape
        heads = next(filter(self._is_shared_by, divisors(batches)))
        smaller = Space.of(batches // heads, rows, terms)
        shows = self._sample(self.mask, smaller, heads).ne(self.hides)
        places = iota(smaller.shape, 2)
        masks, blocks = batches // heads, ceil_div(rows, BAND_STEP)

        def bound(name: str, value: Tensor, nothing: int) -> Tensor:
            by_row = reduce_with(name, where(shows, value, nothing), [2])
            padded = by_row.pad_axis(1, 0, -rows % BAND_STEP, nothing)
            by_block = reduce_with(name, padded.reshape(masks, blocks, BAND_STEP), [2])
            return by_block.broadcast((masks, heads, blocks), [0, 2]).reshape(batches, blocks)

        first, stop = bound("minimum", places, terms), bound("maximum", places + 1, 0)
        return apply("minimum", first, stop), stop

    def _is_shared_by(self, heads: int) -> bool:
        head, other = Var("head", heads), Var("other", self.space.batch.extent // heads)
        position = self.space.position.substitute(
            {self.space.batch: other.index * heads + head.index}
        )
        return head not in self.variables(self.mask, position)
