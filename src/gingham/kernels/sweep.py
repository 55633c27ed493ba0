"""The template for maps and reductions.

A sweep visits rows, and each row's terms. A map is a sweep with one term. Several reductions share
a pass over the terms, and one that needs another's result gets a further pass, so a softmax or a
layer normalisation is a single kernel. On a GPU a team of items shares each row and pools its
partial results, in registers as far as a subgroup reaches and then through local memory. On a CPU an
item does whole rows with wide vectors.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace

from gingham.base.dtypes import BOOL
from gingham.base.target import Target, ceil_div, power_of_two_above, power_of_two_below
from gingham.graph.fragment import Output, Part, in_place
from gingham.graph.index import ZERO, Index, unflatten
from gingham.graph.nodes import Node, Reduce
from gingham.graph.sizes import is_symbolic, typical
from gingham.kernels.builder import Value, lane
from gingham.kernels.coalescing import PATCH, best_lanes, turn_of
from gingham.kernels.elements import Elements, identities
from gingham.kernels.formats import decode, encode
from gingham.kernels.variant import Variant, Workaround

GROUP, GENERIC_GROUP = 256, 64
ITEMS_PER_UNIT = 1024
"""A GPU hides memory latency once it has about this many items for each compute unit."""
SHORT_ROW = 32
UNROLLED_NODES, SPELLED_OUT_NODES = 800, 200
POOLING_RADIX = 8
CPU_TRIPS = 2048
LARGE_MAP = 1 << 18


@dataclass(frozen=True)
class Sweep:
    part: Part
    row_lanes: int = 1
    term_lanes: int = 1
    team: int = 1
    """Items that share a row."""
    slots: int = 1
    """Teams in a group."""
    steps: int = 1
    """Rows that each team does in turn."""
    lengthwise: bool = False
    """Team mates are neighbouring items."""
    unroll: int = 0
    """Terms in flight at once. A CPU gains nothing, and PoCL may then compile for a minute."""
    spelled_out: int = 0
    """The same, for a shader's compiler, which unrolls only the loops whose trips it can count."""
    generic: bool = False
    """Nothing is unrolled, and spare groups keep every test of a bound from being proved needless."""
    subgroup: int = 0
    """Its size, if team mates may exchange registers within one."""
    turn: int = 0
    """For a map that transposes: how far apart the results lie that read neighbours. It goes in patches."""

    @property
    def group_size(self) -> int:
        return self.team * self.slots

    @property
    def row_vectors(self) -> int:
        return self.part.axes.row.extent // self.row_lanes

    @property
    def groups(self) -> int:
        blocks = ceil_div(self.row_vectors, self.slots * self.steps) + self.generic
        return self.part.axes.split.extent * blocks

    def _in_patches(self, vector: Index) -> Index:
        """A group's square then reads whole lines of the cache, as well as writing them."""
        if not self.turn:
            return vector
        across, line = PATCH // self.row_lanes, self.turn // self.row_lanes
        shape = (self.row_vectors // line // PATCH, line // across, PATCH, across)
        band, patch, down, right = unflatten(vector, shape)
        return (band * PATCH + down) * line + patch * across + right

    def emit(self, elements: Elements, group: Index, item: Index) -> None:
        k = elements.k
        split, block = divmod(group, self.groups // self.part.axes.split.extent)
        slot, mate = divmod(item, self.team) if self.lengthwise else divmod(item, self.slots)[::-1]
        with k.loop("step", self.steps) as step:
            vector = (block * self.steps + step) * self.slots + slot
            if self.team == 1:
                with k.below("row", vector, self.row_vectors) as vector:
                    _Row(self, elements, split, self._in_patches(vector), slot, mate, None).emit()
            else:
                # Items beyond the last row must still reach the barriers, so they repeat it.
                real = k.holds([self.row_vectors - 1 - vector])
                vector = k.at_most("row", vector, self.row_vectors - 1)
                _Row(self, elements, split, vector, slot, mate, real).emit()


def schedule_sweep(
    part: Part, target: Target, variant: Variant, group_size: int | None = None
) -> Sweep:
    """A part that shares its kernel with others is told its `group_size`."""
    (splits, _, rows, _, _), chunk = (typical(x.extent) for x in part.axes), typical(part.chunk)
    ops = [node.op for node in part.reductions if isinstance(node.op, Reduce)]
    ordered = any(op.ordered for op in ops)
    lengthwise = bool(ops) and ops[0].lengthwise and not ordered
    if variant.generic and not group_size:
        size = power_of_two_below(min(GENERIC_GROUP, target.group_size))
        in_teams = part.chunk > SHORT_ROW and not (ordered or target.emulated_barriers)
        team = size if in_teams and target.gpu else 1
        return Sweep(part, team=team, slots=size // team, lengthwise=lengthwise, generic=True)
    widest = max(node.dtype.itemsize for node in part.nodes)
    lanes = variant.lanes(target, widest)
    if target.gpu and splits * rows * chunk < 32 * ITEMS_PER_UNIT:
        lanes = 1
    lanes = best_lanes(part, part.axes.term if lengthwise else part.axes.row, lanes, target)
    row_lanes, term_lanes = (1, lanes) if lengthwise else (lanes, 1)
    vectors, terms = rows // row_lanes, chunk // term_lanes
    if not target.gpu:
        trips = CPU_TRIPS // (4 if Workaround.OTHER_SCHEDULE in variant else 1)
        return Sweep(part, row_lanes, term_lanes, steps=min(max(trips // terms, 1), vectors))

    group = power_of_two_below(
        min(GROUP // (4 if Workaround.OTHER_SCHEDULE in variant else 1), target.group_size)
    )
    pooled_bytes = (
        sum(len(node.operands) // 2 for node in part.reductions) * row_lanes * max(widest, 4)
    )
    room = power_of_two_below(target.local_bytes * 3 // 4 // max(pooled_bytes, 1))
    group = group_size or min(group, room)
    missing = power_of_two_above(ceil_div(target.units * ITEMS_PER_UNIT, splits * vectors))
    if ordered or Workaround.NO_BARRIERS in variant or terms == 1 or group > room:
        team = 1
    elif lengthwise:
        team = min(power_of_two_below(terms // 2), max(32, missing), group)
    else:
        fewest_slots = min(power_of_two_above(vectors), 32 if splits > 1 else 16 // row_lanes)
        team = min(missing, power_of_two_below(terms // 4), max(group // fewest_slots, 1))
        team = 1 if terms <= SHORT_ROW and missing <= 4 else team
    slots = group // team if group_size else min(group // team, power_of_two_above(vectors))
    size = target.dialect.subgroup
    exchanges = size and lengthwise and widest <= 4 and team * slots % size == 0
    subgroup = size if exchanges and Workaround.OTHER_SCHEDULE not in variant else 0
    sweep = Sweep(
        part, row_lanes, term_lanes, team, slots, lengthwise=lengthwise, subgroup=subgroup
    )
    if not ops:
        return replace(sweep, turn=turn_of(part) if rows >= LARGE_MAP else 0)
    most = min(target.unit.unrolled_terms, 8)
    at_once = power_of_two_below(min(SPELLED_OUT_NODES // len(part.nodes), terms // team, most))
    # Asked to unroll a loop, Mesa unrolls it all, and may run out of registers.
    if (
        (at_once == 1 and not target.unit.is_tight)
        or target.dialect.ieee
        or target.emulated_barriers
    ):
        return replace(sweep, unroll=min(most, 4))
    return replace(sweep, spelled_out=at_once)


class _Row:
    """Emits one team's work on one vector of rows."""

    def __init__(
        self,
        sweep: Sweep,
        elements: Elements,
        split: Index,
        vector: Index,
        slot: Index,
        mate: Index,
        real: Value | None,
    ) -> None:
        self.sweep, self.part, self.elements, self.k = sweep, sweep.part, elements, elements.k
        self.split, self.slot, self.mate, self.real = split, slot, mate, real
        self.row = vector * sweep.row_lanes + lane(sweep.row_lanes).index
        self.point = {self.part.axes.split: split, self.part.axes.row: self.row}

    def emit(self) -> None:
        part, k = self.part, self.k
        depths: dict[Node, int] = {}
        for node in part.nodes:
            depths[node] = max((depths[x] for x in node.operands), default=0) + isinstance(
                node.op, Reduce
            )
        wide = [x for x in part.outputs if part.axes.term in x.position.variables]
        passes = max(
            [0, *(depths[x] for x in part.reductions), *(depths[x.node] + 1 for x in wide)]
        )
        self.elements.visit(part, self.point)
        for depth in range(passes):
            for node, position in part.members:
                if (
                    depths[node] == depth > 0
                    and part.axes.term not in position.variables
                    and not in_place(node)
                ):
                    self.elements.member(node)
            due = [node for node in part.reductions if depths[node] == depth + 1]
            self._pass(due, [x for x in wide if depths[x.node] == depth])
        with k.when(self.real), k.when(k.holds([0 - self.mate])):
            for output in part.outputs:
                if output not in wide:
                    self.elements.write(output)

    def _pass(self, reductions: Sequence[Node], outputs: Sequence[Output]) -> None:
        k, elements, axes = self.k, self.elements, self.part.axes
        lanes = self.sweep.row_lanes * self.sweep.term_lanes
        families = {(_op(node).combiner, node.operands): node for node in reductions}
        totals = {
            node: [k.variable(x, lanes) for x in identities(elements, node)]
            for node in families.values()
        }
        for vector in self._terms():
            term = vector * self.sweep.term_lanes + lane(self.sweep.term_lanes).index
            elements.visit(self.part, {**self.point, axes.term: term})
            with k.when(self.real if outputs else None):
                for output in outputs:
                    elements.write(output)
            for node, total in totals.items():
                new = [
                    elements.at(x, self.row * axes.term.extent + term)
                    for x in node.operands[: len(total)]
                ]
                combined = [
                    k.variable(x) for x in elements.combine(_op(node).combiner, *total, *new)
                ]
                for variable, value in zip(total, combined, strict=True):
                    variable.set(value)
        if self.sweep.term_lanes > 1:
            totals = {
                node: self._fold(node, [[x.lane(n) for x in total] for n in range(lanes)])
                for node, total in totals.items()
            }
        totals = self._pool(totals)
        for node in reductions:
            total = totals[families[_op(node).combiner, node.operands]]
            elements.provide(node, total[_op(node).which])

    def _terms(self) -> Iterator[Index]:
        """This item's vectors of terms. Each is yielded inside the loop that it stands for, if any."""
        sweep, part = self.sweep, self.part
        lanes, length = sweep.term_lanes, part.axes.term.extent
        vectors, chunk = length // lanes, part.chunk // lanes
        short = (
            not is_symbolic(vectors)
            and vectors <= SHORT_ROW
            and vectors * len(part.nodes) <= UNROLLED_NODES
        )
        k, start = self.k, self.split * chunk
        if (
            short
            and not (sweep.generic and length > 1)
            and chunk == vectors
            and vectors % sweep.team == 0
        ):
            for first in range(0, vectors, sweep.team):
                yield self.mate + first
            return
        stop = k.at_most("stop", start + chunk, vectors) if sweep.spelled_out else start + chunk
        if (stride := sweep.spelled_out * sweep.team) and stride <= typical(chunk):
            blocks = k.define("left", stop - start, chunk + 1) // stride
            with k.loop("block", chunk // stride, stop=blocks) as block:
                for first in range(0, stride, sweep.team):
                    yield k.define("term", start + block * stride + first + self.mate, vectors)
            if chunk % stride == vectors % stride == 0:
                return
            start += blocks * stride
        with k.loop("term", vectors, start + self.mate, stop, sweep.team, sweep.unroll) as vector:
            yield vector

    def _fold(self, node: Node, partials: list[list[Value]]) -> list[Value]:
        while len(partials) > 1:
            pairs = zip(partials[::2], partials[1::2], strict=True)
            partials = [self.elements.combine(_op(node).combiner, *a, *b) for a, b in pairs]
        return partials[0]

    def _exchange(self, node: Node, values: list[Value], reach: int) -> list[Value]:
        """A butterfly: each round pairs the mates whose numbers differ in one bit."""
        for bit in range(reach.bit_length() - 1):
            others = [self.k.exchanged(x, 1 << bit, self.sweep.subgroup) for x in values]
            values = self._fold(node, [values, others])
        return values

    def _pool(self, totals: dict[Node, list[Value]]) -> dict[Node, list[Value]]:
        """Combines the team's partial results, so that every mate has the whole."""
        k, sweep = self.k, self.sweep
        reach = min(sweep.subgroup, sweep.team) or 1
        totals = {node: self._exchange(node, values, reach) for node, values in totals.items()}
        lanes, count = sweep.row_lanes, sweep.team // reach
        number, within = divmod(self.mate, reach)

        def place(mate: Index) -> Index:
            return (mate * sweep.slots + self.slot) * lanes + lane(lanes).index

        while count > 1 and totals:
            shared = {}
            with k.when(k.holds([count - 1 - number, 0 - within])):
                for node, values in totals.items():
                    stored = [encode(x, BOOL) if x.dtype == BOOL else x for x in values]
                    shared[node] = [k.local(x.dtype, count * sweep.slots * lanes) for x in stored]
                    for buffer, value in zip(shared[node], stored, strict=True):
                        k.store(buffer, place(number), value)
            k.keyword("barrier")
            radix = min(POOLING_RADIX, count)
            count //= radix
            for node, values in totals.items():
                pooled = [k.variable(value, lanes) for value in values]
                with k.when(k.holds([count - 1 - number]) if count > 1 else None):
                    first = number if count > 1 else ZERO
                    rows = [
                        [k.load(b, place(first + n * count)) for b in shared[node]]
                        for n in range(radix)
                    ]
                    rows = [
                        [decode(x, v.dtype) for x, v in zip(row, values, strict=True)]
                        for row in rows
                    ]
                    for variable, value in zip(pooled, self._fold(node, rows), strict=True):
                        variable.set(value)
                totals[node] = pooled
        return totals


def _op(node: Node) -> Reduce:
    assert isinstance(node.op, Reduce)
    return node.op
