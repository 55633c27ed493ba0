"""The tensor IR.

A node is a flat array: it has a size and an element type, but no shape. Shapes exist only while a
program is imported, and survive as the addresses of views. So a reshape is nothing at all, and any
two nodes of one size can be computed side by side.
"""

from __future__ import annotations

import itertools
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import NamedTuple

import numpy as np

from gingham.base.dtypes import BF16, BOOL, F16, I8, Array, DType, widened
from gingham.base.files import digest
from gingham.base.target import ceil_div
from gingham.graph.index import ZERO, Index, Var
from gingham.graph.location import Location
from gingham.graph.sizes import is_symbolic

_serials = itertools.count()


def element(size: int) -> Var:
    """The variable in which a node's addresses are written: the position of its own element."""
    return Var("i", size)


@dataclass(frozen=True)
class Parameter:
    number: int


@dataclass(frozen=True)
class SizeTable(Parameter):
    """The last parameter of a graph with symbolic sizes: each symbol's value. No node reads it."""


@dataclass(frozen=True)
class Constant:
    data: bytes


@dataclass(frozen=True)
class Iota:
    """Each element is a function of its own position."""

    value: Index


@dataclass(frozen=True)
class Elementwise:
    """Operands have the node's size, or size 1. Most names are StableHLO's."""

    name: str


@dataclass(frozen=True)
class Rough(Elementwise):
    """It may take a quicker form, which is off by a few more ulps."""


@dataclass(frozen=True, eq=False)
class Copy:
    """Its operand, in a buffer that nothing else shares."""


@dataclass(frozen=True, eq=False)
class Barrier(Copy):
    """Keeps equal work from being merged, as a checkpoint's recomputation must be. It is dropped afterwards."""


class Piece(NamedTuple):
    address: Index
    conditions: tuple[Index, ...] = ()
    """The piece applies where none of these is negative."""


@dataclass(frozen=True)
class View:
    """Each element comes from the first operand whose piece applies. The last always does.

    One piece is a broadcast, transpose, slice or window; two are a pad; more, a concatenation.
    """

    pieces: tuple[Piece, ...]


@dataclass(frozen=True)
class Gather:
    """Reads operand 0 at an address that depends on data.

    The other operands give the values of `starts`, and are clamped to those variables' ranges.
    """

    address: Index
    starts: tuple[Var, ...]


@dataclass(frozen=True)
class Update:
    """Operand 0, with operand 1 written over it at `address`. The rest is as in `Gather`."""

    address: Index
    starts: tuple[Var, ...]


@dataclass(frozen=True)
class Scatter:
    """Operands: rows of `width`, a row number for each update, and the updates.

    Equal row numbers are adjacent and are combined in order. Those out of range are dropped.
    """

    width: int
    combiner: Graph
    chunk: int | None
    """If known: no run of one row within range crosses a multiple of this. With 1, no two updates meet."""


@dataclass(frozen=True)
class Summation:
    """A run of `length` terms, cut into `splits` chunks whose results lie one block after another.

    Splitting gives a device more to do at once, and keeps the order of additions fixed.
    """

    length: int
    splits: int = field(default=1, kw_only=True)
    fixed_chunk: int = field(default=0, kw_only=True, repr=False)
    """For a symbolic length, whose splits then follow from this."""

    @property
    def chunk(self) -> int:
        if self.splits == 1:
            return self.length
        return self.fixed_chunk or chunk_length(self.length, self.splits)


def chunk_length(length: int, splits: int) -> int:
    """Chunks are whole multiples of any vector, and of the depth of most tiles."""
    return ceil_div(length, splits * 32) * 32


@dataclass(frozen=True)
class Reduce(Summation):
    """Combines each row of its operands. The second half of the operands are scalar identities.

    A reduction of several operands is one node for each result, told apart by `which`.
    """

    combiner: Graph
    which: int = 0
    ordered: bool = False
    """The order matters to the combiner, so terms are taken first to last."""
    lengthwise: bool = True
    """Neighbouring terms are neighbours in memory. Otherwise neighbouring rows are."""


NARROW_FACTORS = (F16, BF16, I8)


def may_stay_narrow(factors: DType, total: DType) -> bool:
    return factors in NARROW_FACTORS and widened(factors) == total


@dataclass(frozen=True)
class Contract(Summation):
    """out[b, m, n] is the sum over k of left[b, m, k] * right[b, n, k].

    Every matrix product and convolution is this, over suitable views. The operands have the result's
    type, or one of NARROW_FACTORS that widens to it. Matrix units may then do the work, and they may
    truncate as they add.
    """

    batch: int
    rows: int
    columns: int
    allows_tf32: bool = field(default=False, kw_only=True, repr=False)
    """The framework lets a GPU round the factors to 10 bits."""


@dataclass(frozen=True)
class Scores:
    """As `Contract`, but never stored: the kernels that need these products compute them, tile by tile."""

    length: int
    batch: int
    rows: int
    columns: int


@dataclass(frozen=True)
class Attention:
    """Marks a sum whose first operands, its weights, are elementwise work on `Scores` of their own shape.

    If it is `banded`, the weights are `select(first <= term & term < stop, ..., identity)`. The two
    bounds are multiples of `BAND_STEP`, and the same for so many rows. Kernels skip the terms outside them.
    """

    banded: bool = field(default=False, kw_only=True)


BAND_STEP = 64


@dataclass(frozen=True)
class ContractScores(Attention, Contract):
    """The weights are the left operand."""


@dataclass(frozen=True)
class ReduceScores(Attention, Reduce):
    """Its rows are those of all the scores' batches."""


@dataclass(frozen=True)
class RowWise:
    """Its results lie in short rows of `length`, within which each depends on the others."""

    length: int


@dataclass(frozen=True)
class Sort(RowWise):
    """The last operand, with each row in ascending order of all the operands.

    They are the 32-bit words of one unsigned number, the highest first.
    """


@dataclass(frozen=True)
class Solve(RowWise):
    """Forward substitution: x[i] = (b[i] - the sum over k < i of a[i, k] * x[k]) / a[i, i].

    The operands are the rows b, and a square matrix a for each run of `sides` of them.
    """

    sides: int


@dataclass(frozen=True)
class Cholesky(RowWise):
    """A row is a square matrix of this `order`, and only its lower triangle is read.

    A pivot that is not positive gives NaN.
    """

    order: int


@dataclass(frozen=True, eq=False)
class While:
    """Operands are the carried values and then the captured ones, as are both graphs' parameters."""

    condition: Graph
    body: Graph
    trips: int | None = None
    """Known for counted loops, which never evaluate their condition."""
    predicated: bool = False
    """Once the condition is false, the body leaves the state as it is."""


@dataclass(frozen=True, eq=False)
class Case:
    """Operand 0 picks a branch, the last if it is out of range. The rest are captured values."""

    branches: tuple[Graph, ...]


@dataclass(frozen=True, eq=False)
class HostCall:
    """A function of flat arrays that always runs on the host. It must survive a pickle."""

    function: Callable[..., Sequence[Array]]


class Route(NamedTuple):
    source: int
    operand: int


@dataclass(frozen=True, eq=False)
class Exchange:
    """Moves operands, all of one size and type, between devices. `stages` cuts it out of the graph."""

    routes: tuple[tuple[Route, ...], ...]
    """For each device, where each of its results comes from."""


@dataclass(frozen=True)
class Result:
    """One of the results of a `While`, `Case`, `HostCall` or `Exchange`."""

    number: int


Control = While | Case | HostCall
Op = (
    Parameter | Constant | Iota | Elementwise | Copy | View | Gather | Update | Scatter
    | Reduce | Contract | Scores | Sort | Solve | Cholesky | Control | Exchange | Result
)  # fmt: skip


class Node:
    __slots__ = ("dtype", "location", "op", "operands", "serial", "size")

    def __init__(
        self,
        op: Op,
        operands: Iterable[Node] = (),
        dtype: DType = BOOL,
        size: int = 0,
        location: Location | None = None,
    ) -> None:
        self.op, self.operands, self.dtype, self.size = op, tuple(operands), dtype, size
        self.location, self.serial = location, next(_serials)

    def __repr__(self) -> str:
        return f"{self.op} {self.dtype}[{self.size}]"

    @property
    def nbytes(self) -> int:
        return self.size * self.dtype.itemsize

    def changed(self, op: Op | None = None, operands: Iterable[Node] | None = None) -> Node:
        kept = self.operands if operands is None else operands
        return Node(op or self.op, kept, self.dtype, self.size, self.location)

    def locate(self, location: Location) -> None:
        """For a node that has just been made, with all that is in its regions."""
        self.location = location
        for inner in (x for region in self.regions for x in region.nodes):
            inner.locate(location)

    def at(self, address: Index, position: Index) -> Index:
        """One of this node's addresses, for its element at `position`."""
        return address.substitute({element(self.size): position})

    def aligned(self, position: Index) -> Index:
        """Where this is read, as the operand of an elementwise node that is read at `position`."""
        return ZERO if self.size in (0, 1) else position

    @property
    def regions(self) -> tuple[Graph, ...]:
        if isinstance(self.op, While):
            return self.op.condition, self.op.body
        return self.op.branches if isinstance(self.op, Case) else ()

    @property
    def indices(self) -> list[Index]:
        """All the index arithmetic in its op."""
        match self.op:
            case Iota(index) | Gather(index) | Update(index):
                return [index]
            case View(pieces):
                return [x for piece in pieces for x in (piece.address, *piece.conditions)]
        return []

    @property
    def is_symbolic(self) -> bool:
        """It needs the sizes of a call."""
        sizes = self.size, *(x.size for x in self.operands)
        return any(map(is_symbolic, sizes)) or any(x.is_symbolic for x in self.indices)

    @property
    def values(self) -> Array:
        assert isinstance(self.op, Constant)
        return np.frombuffer(self.op.data, self.dtype)

    @property
    def is_literal(self) -> bool:
        """A single constant, which kernels spell out."""
        return self.size == 1 and isinstance(self.op, Constant)

    @property
    def plain_address(self) -> Index | None:
        """The address, if this is a view of just one operand."""
        if isinstance(self.op, View) and len(self.op.pieces) == 1:
            return self.op.pieces[0].address
        return None


def constant(values: Array, location: Location | None = None) -> Node:
    return Node(Constant(values.tobytes()), (), values.dtype, values.size, location)


def view(source: Node, address: Index, size: int, location: Location | None = None) -> Node:
    if size == source.size and address == element(size).index:
        return source
    return Node(View((Piece(address),)), [source], source.dtype, size, location)


def parameter(number: int, like: Node) -> Node:
    return Node(Parameter(number), (), like.dtype, like.size, like.location)


def ancestors(roots: Iterable[Node], stop: Callable[[Node], bool] = lambda _: False) -> list[Node]:
    """The roots and all that they need, operands first, leaving out nodes where `stop` holds."""
    order: list[Node] = []
    seen: set[Node] = set()
    stack = [(root, False) for root in reversed(list(roots))]
    while stack:
        node, finished = stack.pop()
        if finished:
            order.append(node)
        elif node not in seen and not stop(node):
            seen.add(node)
            stack.append((node, True))
            stack.extend((operand, False) for operand in reversed(node.operands))
    return order


def describe(nodes: Sequence[Node]) -> str:
    """Text that is equal for equal computations. Operands must precede their users."""
    numbers = {node: number for number, node in enumerate(nodes)}
    return "\n".join(f"{node} {[numbers[x] for x in node.operands]}" for node in nodes)


class Graph:
    """A function. Its nodes keep the order in which they were made, which is the program's."""

    def __init__(self, parameters: Iterable[Node], results: Iterable[Node]) -> None:
        self.parameters, self.results = tuple(parameters), tuple(results)
        self.nodes = sorted(ancestors(self.results), key=lambda node: node.serial)
        self._text: str | None = None

    def __repr__(self) -> str:
        if self._text is None:
            nodes = ancestors(self.results)
            results = [nodes.index(result) for result in self.results]
            self._text = f"Graph({digest(describe(nodes), results)})"
        return self._text

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Graph) and repr(self) == repr(other)

    def __hash__(self) -> int:
        return hash(repr(self))

    def users(self) -> dict[Node, list[Node]]:
        users: dict[Node, list[Node]] = {node: [] for node in (*self.parameters, *self.nodes)}
        for node in self.nodes:
            for operand in node.operands:
                users[operand].append(node)
        return users

    def rebuilt(
        self, rebuild: Callable[[Node, list[Node]], Node], known: Mapping[Node, Node] | None = None
    ) -> Graph:
        """A new graph, in which `rebuild` has made each node from the old one and new operands."""
        new = {parameter: parameter for parameter in self.parameters} | dict(known or {})
        for node in self.nodes:
            if node not in new:
                new[node] = rebuild(node, [new[operand] for operand in node.operands])
        return Graph(self.parameters, [new[result] for result in self.results])

    def inlined(self, given: Mapping[Node, Node]) -> Sequence[Node]:
        """Copies of its results, computed from the nodes that are given for its parameters."""
        return self.rebuilt(lambda node, operands: node.changed(operands=operands), given).results

    @property
    def monoid(self) -> str | None:
        """The name of the one associative operation, if this combiner is no more than that."""
        (result, *others) = self.results
        if others or not isinstance(result.op, Elementwise):
            return None
        plain = set(result.operands) == set(self.parameters)
        return result.op.name if plain and result.op.name in MONOIDS else None


MONOIDS = ("add", "multiply", "maximum", "minimum", "and", "or", "xor")


def with_regions(op: Op, change: Callable[[Graph], Graph]) -> Op:
    """The op, with `change` applied to each loop body, condition and branch."""
    if isinstance(op, While):
        return replace(op, condition=change(op.condition), body=change(op.body))
    if isinstance(op, Case):
        return Case(tuple(map(change, op.branches)))
    return op
