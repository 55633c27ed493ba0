"""Operands as functions of an index: computes any node's element, and stores any output's.

Templates only say where. Views, padding, casts and fused arithmetic all happen in here.
"""

import functools
import math
from collections.abc import Collection, Mapping, Sequence

import numpy as np

from gingham.base.dtypes import F32, F64, U32, widened
from gingham.graph.access import elementwise_cone, operand_positions
from gingham.graph.fragment import Output, Part
from gingham.graph.index import ZERO, Index, Var
from gingham.graph.nodes import (
    Constant,
    Elementwise,
    Gather,
    Graph,
    Iota,
    Node,
    Parameter,
    Piece,
    Rough,
    Scatter,
    Scores,
    Update,
    View,
    element,
)  # fmt: skip
from gingham.graph.sizes import typical
from gingham.kernels import scalars
from gingham.kernels.builder import Builder, Value, each_lane, for_all_lanes, lane_of
from gingham.kernels.formats import decode, encode, magnitude_bits
from gingham.kernels.ir import INFINITY_BITS, PEAK, Atomic, Buffer


class Elements:
    def __init__(
        self,
        k: Builder,
        buffers: dict[Node, Buffer],
        own: Collection[str],
        rough: Collection[str] = (),
    ) -> None:
        """It does the `own` built-ins itself, and may take the quicker forms of the `rough` ones."""
        self.k, self.buffers, self.own, self.rough = k, buffers, own, rough
        self.peaks: dict[int, Value] = {}
        """By number of lanes: the largest magnitude, as bits, that a watched output was given."""
        self._places: dict[Node, Index] = {}

    def visit(self, part: Part, point: Mapping[Var, Index]) -> None:
        """Moves to a point of the part's axes. Fusion has made sure that members are read only there."""
        self._places = {node: position.substitute(point) for node, position in part.members}

    def prefetch(self, part: Part, point: Mapping[Var, Index]) -> None:
        """Reads what the members will need at a point, ahead of the work on earlier ones."""
        for node, position in part.elementwise_inputs:
            self.at(node, position.substitute(point))

    def provide(self, member: Node, value: Value) -> None:
        """Tells of an element that a template has computed itself."""
        self.provide_at(member, self._places[member], value)

    def provide_at(self, node: Node, position: Index, value: Value) -> None:
        self.k.once((node, position), lambda: value)

    def member(self, node: Node) -> Value:
        return self.at(node, self._places[node])

    def at(self, node: Node, position: Index) -> Value:
        k, position = self.k, self._places.get(node, position)

        def is_settled(x: Node) -> bool:
            return (x is not node and x in self._places) or k.knows((x, x.aligned(position)))

        for inner in elementwise_cone(node, is_settled)[:-1]:
            k.once(
                (inner, at := inner.aligned(position)), functools.partial(self._compute, inner, at)
            )
        return k.once((node, position), lambda: self._compute(node, position))

    def _compute(self, node: Node, position: Index) -> Value:
        match node.op:
            case Elementwise(name):
                operands = [self.at(x, x.aligned(position)) for x in node.operands]
                source = node.operands[-1].dtype
                is_rough = isinstance(node.op, Rough) and name in self.rough
                return scalars.apply(name, operands, source, node.dtype, self.own, is_rough)
            case Parameter():
                return decode(self.k.load(self.buffers[node], position), node.dtype)
            case Constant():
                return self._literal(node)
            case Iota(value):
                number = self.k.position(node.at(value, position))
                return scalars.convert(number, number.dtype, node.dtype)
            case View(pieces):
                return self._view(node, pieces, position)
            case Gather(address, starts):
                places = self.moved(node.at(address, position), starts, node.operands[1:], position)
                return self.k.pack([self.at(node.operands[0], place) for place in places])
            case Scores(length):
                variable = lane_of(position)
                places = each_lane(position, variable) if variable else [position]
                return self.k.pack([self._score(node, place, length) for place in places])
        assert len(node.operands) == 1, f"{node} must be provided by its template"
        return self.at(node.operands[0], position)

    def _score(self, node: Node, position: Index, length: int) -> Value:
        """On its own, for the templates that know nothing of scores."""
        total = self.k.variable(self.k.literal(0, node.dtype))
        with self.k.loop("depth", length) as term:
            reads = zip(node.operands, operand_positions(node, position), strict=True)
            total.set(self.k.op("multiply_add", *(self.at(x, at + term) for x, at in reads), total))
        return total

    def _literal(self, node: Node) -> Value:
        return self.k.literal(
            node.values.astype(widened(node.dtype))[0].item(), widened(node.dtype)
        )

    def _view(self, node: Node, pieces: Sequence[Piece], position: Index) -> Value:
        k, variable = self.k, lane_of(position)
        conditions = [[for_all_lanes(node.at(c, position)) for c in x.conditions] for x in pieces]
        if variable and any(variable in c.variables for piece in conditions for c in piece):
            return k.pack([self.at(node, single) for single in each_lane(position, variable)])
        reachable = []
        for piece in zip(node.operands, operand_positions(node, position), conditions, strict=True):
            if all(condition.may_hold for condition in piece[2]):
                reachable.append(piece)
                if all(condition.holds for condition in piece[2]):
                    break
        if len(reachable) == 1:
            return self.at(*reachable[0][:2])
        is_vector = variable and any(variable in address.variables for _, address, _ in reachable)
        result = k.variable(
            k.literal(0, widened(node.dtype)), variable.extent if variable and is_vector else 1
        )

        def first_of(options: Sequence[tuple[Node, Index, list[Index]]]) -> None:
            (operand, address, tests), *rest = options
            with k.when(k.holds(tests)):
                result.set(self.at(operand, address))
            if rest:
                with k.otherwise():
                    first_of(rest)

        first_of(reachable)
        return result

    def moved(
        self, address: Index, starts: Sequence[Var], operands: Sequence[Node], position: Index
    ) -> list[Index]:
        """The address with its starts read: one, or one for each lane if they differ by lane.

        Starts are clamped here, so that even garbage cannot send an access out of its buffer.
        """
        k = self.k
        values = []
        for start, operand in zip(starts, operands, strict=True):
            value = self.at(operand, operand.aligned(position))
            last, most = start.high, np.iinfo(value.dtype).max
            last = last if typical(last) <= most else most
            values.append(k.op("min", k.op("max", value, 0), last))
        variable = lane_of(position)
        scattered = variable and any(value.lanes > 1 for value in values)
        return [
            place.substitute(
                {
                    s: k.define("start", v.lane(number), s.extent)
                    for s, v in zip(starts, values, strict=True)
                }
            )
            for number, place in enumerate(
                each_lane(address, variable) if variable and scattered else [address]
            )
        ]

    def combine(self, combiner: Graph, *arguments: Value) -> list[Value]:
        values = dict(zip(combiner.parameters, arguments, strict=True))
        for node in combiner.nodes:
            if isinstance(node.op, Elementwise):
                operands = [values[x] for x in node.operands]
                values[node] = scalars.apply(
                    node.op.name, operands, node.operands[-1].dtype, node.dtype, self.own
                )
            elif node.is_literal:
                values[node] = self._literal(node)
        return [values[result] for result in combiner.results]

    def write(self, output: Output) -> None:
        node, position = output.node, self._places[output.node]
        if isinstance(node.op, Scatter):
            self._scatter(output, node.op, position)
        elif isinstance(node.op, Update):
            address = node.op.address.substitute({element(node.operands[1].size): position})
            (place,) = self.moved(address, node.op.starts, node.operands[2:], position)
            self.store(output, place, self.at(node.operands[1], position))
        else:
            self.store(output, position, self.at(node, position))

    def _scatter(self, output: Output, op: Scatter, position: Index) -> None:
        """The first update of each run of equal destinations applies the whole run, in order."""
        k, node = self.k, output.node
        _, rows, updates = node.operands
        first, column = divmod(position, op.width)
        row = self.at(rows, first)
        leads = k.variable((row >= 0) & (row < node.size // op.width))
        if op.chunk != 1:
            with k.below("previous", first - 1, rows.size) as previous:
                leads.set(leads & self.at(rows, previous).ne(row))
        with k.when(leads):
            address = k.define("row", row, node.size // op.width) * op.width + column
            total = k.variable(decode(k.load(self.buffers[node], address), node.dtype))
            if op.chunk == 1:
                total.set(self.combine(op.combiner, total, self.at(updates, position))[0])
            else:
                with k.loop("update", rows.size, start=first) as update:
                    with k.when(self.at(rows, update).ne(row)):
                        k.keyword("break")
                    total.set(
                        self.combine(
                            op.combiner, total, self.at(updates, update * op.width + column)
                        )[0]
                    )
            self.store(output, address, total)

    def store(self, output: Output, address: Index, value: Value) -> None:
        k = self.k
        k.store(self.buffers[output.node], address, encode(value, output.node.dtype))
        if output.watched:
            if value.dtype == F64:
                value = (k.op("abs", value) < math.inf).choose(0, value).astype(F32)
            if value.lanes not in self.peaks:
                self.peaks[value.lanes] = k.outermost_variable(k.literal(0, U32), value.lanes)
            peak = self.peaks[value.lanes]
            peak.set(k.op("max", peak, magnitude_bits(value)))

    def report_peak(self) -> None:
        """The sentinel: tells the host of any infinity or NaN in a watched output."""
        lanes = [peak.lane(number) for peak in self.peaks.values() for number in range(peak.lanes)]
        self.peaks = {}
        if lanes:
            peak = functools.reduce(functools.partial(self.k.op, "max"), lanes)
            with self.k.when(peak >= INFINITY_BITS):
                self.k.emit(Atomic("max", PEAK, peak.operand))


def identities(elements: Elements, reduction: Node) -> list[Value]:
    return [elements.at(x, ZERO) for x in reduction.operands[len(reduction.operands) // 2 :]]
