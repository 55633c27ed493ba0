"""The piece of a graph that one kernel computes, cut out so that it stands alone.

A fragment is the contract between the compiler and the checks: templates turn it into a kernel,
and the reference says what that kernel must produce.
"""

import functools
from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

from gingham.base.dtypes import DType
from gingham.base.files import digest
from gingham.graph.access import elementwise_cone, footprint, weight_nodes, weights_of
from gingham.graph.index import Index, Var, flatten
from gingham.graph.location import Location
from gingham.graph.nodes import (
    Attention,
    Cholesky,
    Contract,
    Elementwise,
    Node,
    Parameter,
    Reduce,
    RowWise,
    Scatter,
    Scores,
    SizeTable,
    Summation,
    Update,
    ancestors,
    describe,
)  # fmt: skip


class Axes(NamedTuple):
    """The points that a part visits. An axis that does not apply has extent 1."""

    split: Var
    batch: Var
    row: Var
    column: Var
    term: Var

    @classmethod
    def of(cls, node: Node) -> "Axes":
        match node.op:
            case Contract() as op:
                extents = (op.splits, op.batch, op.rows, op.columns, op.length)
            case Reduce() as op:
                extents = (op.splits, 1, node.size // op.splits, 1, op.length)
            case RowWise(length):
                extents = (1, 1, node.size // length, 1, length)
            case _:
                extents = (1, 1, points(node), 1, 1)
        return cls(*map(Var, cls._fields, extents))


def in_place(node: Node) -> bool:
    return isinstance(node.op, Update | Scatter)


def written(node: Node) -> Node:
    """What a kernel computes for this node. For one in place, that is only its updates."""
    return node.operands[1 if isinstance(node.op, Update) else 2] if in_place(node) else node


def points(node: Node) -> int:
    return written(node).size


class Member(NamedTuple):
    node: Node
    position: Index
    """The element that is computed at each point of the axes."""


class Output(NamedTuple):
    node: Node
    position: Index
    watched: bool
    """It leaves the program, so the sentinel looks at it, unless the checks are off."""


@dataclass(frozen=True)
class Part:
    axes: Axes
    members: tuple[Member, ...]
    """Operands first. Nodes between members are computed wherever they are read."""
    outputs: tuple[Output, ...]

    @functools.cached_property
    def nodes(self) -> list[Node]:
        return ancestors(output.node for output in self.outputs)

    @functools.cached_property
    def elementwise_inputs(self) -> list[Member]:
        """The arrays and views that its elementwise work reads, and that need no member."""
        members = {node for node, _ in self.members}
        needy = set(members)
        for node in self.nodes:
            if not needy.isdisjoint(node.operands):
                needy.add(node)
        found = (
            Member(x, x.aligned(position))
            for node, position in self.members
            for inner in elementwise_cone(node, (members - {node}).__contains__)
            for x in inner.operands
            if not (x in needy or isinstance(x.op, Elementwise) or x.is_literal)
        )
        return list(dict.fromkeys(found))

    @property
    def contraction(self) -> Node | None:
        first = self.members[0].node
        return first if isinstance(first.op, Contract) else None

    @functools.cached_property
    def scores(self) -> dict[Node, Scores]:
        """Those that its leading sum is over."""
        first = self.members[0].node
        if not isinstance(first.op, Attention):
            return {}
        return {x: x.op for x in weight_nodes(first) if isinstance(x.op, Scores)}

    @property
    def kind(self) -> str:
        """It decides the template, and begins the kernel's name."""
        op = self.members[0].node.op
        if self.scores:
            return "attention"
        if isinstance(op, Contract | RowWise) or (isinstance(op, Scatter) and (op.chunk or 1) > 1):
            return type(op).__name__.lower()
        return "reduce" if self.reductions else "map"

    @property
    def narrow_factors(self) -> DType | None:
        """Their type, if it is a contraction for matrix units."""
        products = [*filter(None, [self.contraction]), *self.scores]
        dtypes = {x.dtype for node in products for x in node.operands}
        return dtypes.pop() if len(dtypes) == 1 and products[0].dtype not in dtypes else None

    @property
    def reaches(self) -> set[int]:
        """The largest numbers in its index arithmetic, which may exceed every array's size."""
        nodes, indices = set(self.nodes), list[Index]()
        if self.scores:  # No weight's own position is ever computed.
            first, op = self.members[0].node, next(iter(self.scores.values()))
            shape = op.batch, op.rows, op.columns
            position = flatten([Var(f"axis{n}", x).index for n, x in enumerate(shape)], shape)
            indices = footprint((x, position) for x in weights_of(first)).indices
            nodes -= {x for x in weight_nodes(first) if not isinstance(x.op, Parameter)}
        indices += (index for node in nodes for index in node.indices)
        return {*(n for x in indices for n in x.reaches), *(node.size for node in nodes)}

    @property
    def reductions(self) -> list[Node]:
        return [node for node, _ in self.members if isinstance(node.op, Reduce)]

    @property
    def chunk(self) -> int:
        """How many terms one result combines."""
        ops = (node.op for node, _ in self.members)
        return next((op.chunk for op in ops if isinstance(op, Summation)), self.axes.term.extent)


@dataclass(frozen=True)
class Fragment:
    inputs: tuple[Node, ...]
    """Parameters. An in-place output shares its buffer with the input that it overwrites."""
    parts: tuple[Part, ...]
    """Independent of each other. Small ones share a kernel to save launches."""
    general: "Fragment | None" = None
    """The one that its kernel is made from, if this is that at one call's sizes."""

    def __reduce__(self) -> tuple[Any, ...]:
        """Nodes come first, operands before their users, so that pickle need not recurse through them."""
        parts = [(x.axes, x.members, x.outputs) for x in self.parts]
        return _unpickled, (self.nodes, self.inputs, parts, self.general)

    @property
    def size_table(self) -> Node | None:
        """The last input, if it has symbolic sizes. It holds the symbols' values."""
        return next((x for x in self.inputs[-1:] if isinstance(x.op, SizeTable)), None)

    @functools.cached_property
    def outputs(self) -> list[Node]:
        return [output.node for part in self.parts for output in part.outputs]

    @functools.cached_property
    def nodes(self) -> list[Node]:
        return ancestors(self.outputs)

    @functools.cached_property
    def arguments(self) -> list[Node]:
        """The kernel's buffers, in order."""
        overwritten = {node.operands[0] for node in self.outputs if in_place(node)}
        return [node for node in self.inputs if node not in overwritten] + self.outputs

    @functools.cached_property
    def key(self) -> str:
        """Equal for fragments that one kernel can serve."""
        return (self.general or self).own_key

    @functools.cached_property
    def own_key(self) -> str:
        """Differs from one size to another."""
        numbers = {node: number for number, node in enumerate(self.nodes)}
        layout = [
            (
                part.axes,
                [(numbers[x.node], x.position) for x in part.members],
                [(numbers[x.node], x.position, x.watched) for x in part.outputs],
            )
            for part in self.parts
        ]
        return digest(describe(self.nodes), layout)

    @functools.cached_property
    def _unwatched(self) -> "Fragment | None":
        if not any(x.watched for part in self.parts for x in part.outputs):
            return None
        parts = (
            replace(part, outputs=tuple(x._replace(watched=False) for x in part.outputs))
            for part in self.parts
        )
        return Fragment(self.inputs, tuple(parts), self.general and self.general.unwatched)

    @property
    def unwatched(self) -> "Fragment":
        """The same without the sentinel, as it runs when the checks are off."""
        return self._unwatched or self

    @functools.cached_property
    def reaches(self) -> set[int]:
        return {n for part in self.parts for n in part.reaches}

    @functools.cached_property
    def arithmetic(self) -> int:
        """The operations in one launch. A multiply-add is two."""
        total = sum(node.size for node in self.nodes if isinstance(node.op, Elementwise))
        for node in self.nodes:
            if isinstance(op := node.op, Contract | Reduce):
                total += node.size // op.splits * op.length * (1 + isinstance(op, Contract))
            elif isinstance(op, Scores):
                total += 2 * node.size * op.length
        return total

    @functools.cached_property
    def traffic(self) -> int:
        """The fewest bytes that one launch must move."""
        return sum(points(node) * node.dtype.itemsize for node in self.arguments)

    def operations(self) -> Iterator[tuple[str, Node]]:
        """The name of each elementwise operation, combiners included, and the node it serves."""
        for node in self.nodes:
            inner = node.op.combiner.nodes if isinstance(node.op, Reduce | Scatter) else [node]
            yield from ((x.op.name, node) for x in inner if isinstance(x.op, Elementwise))
            if isinstance(node.op, Cholesky):
                yield "sqrt", node

    def locations(self) -> list[Location]:
        """Of the nodes that compute something, sums first. A kernel that only moves data has all."""
        sums = [node for node in self.nodes if isinstance(node.op, Summation | Scatter | RowWise)]
        maps = [node for node in self.nodes if isinstance(node.op, Elementwise)]
        nodes = sums + maps or self.outputs
        found = dict.fromkeys(node.location for node in nodes if node.location)
        return list(found) or [Location("copy")]


def _unpickled(
    _: object, inputs: tuple[Node, ...], parts: Any, general: Fragment | None
) -> Fragment:
    return Fragment(inputs, tuple(Part(*x) for x in parts), general)
