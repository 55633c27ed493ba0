"""Follows a NaN or an infinity back to where it began: an operation, or an array that held it.

This runs only where the reference has agreed with the device, so what it finds is the model's doing.
Each kernel is taken in turn. For the first NaN, +inf and -inf of each output, the reference is
evaluated at that one point, and the walk goes from the output to whichever operand is not finite. It
ends at an operation whose operands are all finite, or at an input, whose origin is already known.

The reference may agree and yet have a finite value, where a healthy device has a choice. Then it is
asked again with denormals taken for zero. If that gives no NaN either, rounding has decided, and the
walk follows the operands that have no error bound.
"""

from __future__ import annotations

import enum
import itertools
import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

import numpy as np

from gingham.base.dtypes import Array, float_info, is_float, widened
from gingham.checks.sampling import grids_at
from gingham.graph.access import operand_positions
from gingham.graph.fragment import Fragment, Output, Part, in_place, written
from gingham.graph.index import Index
from gingham.graph.location import Location
from gingham.graph.nodes import (
    Constant,
    Contract,
    Elementwise,
    Gather,
    Node,
    Parameter,
    Reduce,
    RowWise,
    Scatter,
    Scores,
    View,
)  # fmt: skip
from gingham.reference.bounds import Estimate
from gingham.reference.interpreter import Grid, Interpreter, Tolerance, blocks, whole_grid

KINDS: dict[str, Callable[[Any], Any]] = {"nan": np.isnan, "inf": np.isposinf, "-inf": np.isneginf}
MOVES = (Elementwise("select"), Elementwise("convert"), Elementwise("bitcast"))


class Cause(enum.Enum):
    ARITHMETIC = enum.auto()
    FLUSHING = enum.auto()
    """It is made only where denormals count as zero."""
    ROUNDING = enum.auto()
    """It is made only in some orders of evaluation, or with some errors of rounding."""
    GIVEN = enum.auto()
    CHOSEN = enum.auto()
    """The program spells out a NaN, and a `select` has picked it."""


class Holder(NamedTuple):
    """An argument or a constant, by its slot, and the element that is not finite."""

    slot: int
    element: int
    kind: str


@dataclass(frozen=True)
class Origin:
    cause: Cause
    result: str
    chain: tuple[Location, ...] = ()
    """From the first operation to the latest that passed the value on, one of each name."""
    operands: tuple[str, ...] = ()
    holder: Holder | None = None
    """What was given: the value itself, or the infinity that it was made from."""
    used: bool = False
    """Arithmetic has been done on it since."""
    age: int = field(default_factory=itertools.count().__next__)

    @property
    def is_made(self) -> bool:
        return self.cause not in (Cause.GIVEN, Cause.CHOSEN)

    @property
    def is_news(self) -> bool:
        """Masks are infinite on purpose, and a NaN that is only moved may mark a missing value."""
        return self.is_made or (self.result == "nan" and self.used and bool(self.chain))

    def through(self, node: Node) -> Origin:
        op, location = node.op, node.location
        if not isinstance(op, Elementwise | Reduce | Contract | Scatter | RowWise | Scores):
            return self
        moves = op in MOVES or (isinstance(op, Scatter) and not op.combiner.monoid)
        if location is None or any(location.op == known.op for known in self.chain):
            return replace(self, used=self.used or not moves)
        return replace(self, chain=(*self.chain, location), used=self.used or not moves)


Origins = Mapping[str, Origin | None]
"""For each kind of non-finite value in an array. None if the program spelled it out."""


def kinds_in(values: Array) -> dict[str, int]:
    """Where the first of each kind of non-finite value is."""
    if not is_float(values.dtype) or np.isfinite(values).all():
        return {}
    masks = {
        kind: test(values if values.itemsize > 2 else values.astype(np.float32))
        for kind, test in KINDS.items()
    }
    return {kind: int(mask.argmax()) for kind, mask in masks.items() if mask.any()}


def given(slot: int, values: Array) -> Origins:
    return {
        kind: Origin(Cause.GIVEN, kind, holder=Holder(slot, element, kind))
        for kind, element in kinds_in(values).items()
    }


@dataclass(frozen=True)
class Evidence:
    """One launch, and the origins for each of its inputs."""

    fragment: Fragment
    inputs: Sequence[Array]
    upstream: Sequence[Origins]
    tolerance: Tolerance


def explain(evidence: Evidence, outputs: Sequence[Array]) -> list[Origins]:
    """The origins for each output."""
    places = ((part, x) for part in evidence.fragment.parts for x in part.outputs)
    return [
        {
            kind: (_explain_in_place if in_place(output.node) else _explain_element)(
                evidence, part, output, kind, address
            )
            for kind, address in kinds_in(values).items()
        }
        for (part, output), values in zip(places, outputs, strict=True)
    ]


def _explain_element(
    evidence: Evidence, part: Part, output: Output, kind: str, address: int
) -> Origin | None:
    for grid in grids_at(part, output, [address]):
        term = int((Interpreter(part, (), grid).positions(output.position) == address).argmax())
        return _follow(evidence, part, grid, kind, Read(output.node, output.position, term))[1]
    return None


def _explain_in_place(
    evidence: Evidence, part: Part, output: Output, kind: str, address: int
) -> Origin | None:
    """An element comes from the old one, and from the updates that landed on it."""
    node, position, _ = output
    operands = [
        _follow(evidence, part, grid, kind, Read(written(node), position, term), surely=False)
        for grid, term in _updates_at(evidence, part, output, address)
    ]
    if not operands or isinstance(node.op, Scatter):
        base = evidence.fragment.inputs.index(node.operands[0])
        old = float(evidence.inputs[base][address])
        operands.insert(0, (old, evidence.upstream[base].get(str(old))))
    if len(operands) == 1 and not math.isfinite(operands[0][0]):
        return operands[0][1]
    return _origin_at(node, kind, Cause.ARITHMETIC, operands)


def _updates_at(
    evidence: Evidence, part: Part, output: Output, address: int
) -> Iterator[tuple[Grid, int]]:
    """The points of the least and the greatest of them, or of a NaN."""
    node, position, _ = output
    for grid in blocks(part, whole_grid(part)):
        tracer = _Tracer(evidence, part, grid, Cause.ARITHMETIC)
        with np.errstate(all="ignore"):
            values, destinations, _ = np.broadcast_arrays(
                tracer.at(written(node), position).value,
                tracer.destinations(node, position),
                tracer.positions(position),
            )
        hits = np.argwhere(destinations == address)
        landed = values[tuple(hits.T)]
        for hit in sorted({int(landed.argmin()), int(landed.argmax())}) if landed.size else ():
            *point, term = hits[hit].tolist()
            yield tuple(chosen[at : at + 1] for chosen, at in zip(grid, point, strict=True)), term


class Read(NamedTuple):
    node: Node
    position: Index
    term: int


Operand = tuple[float, Origin | None]


def _follow(
    evidence: Evidence, part: Part, grid: Grid, kind: str, read: Read, surely: bool = True
) -> Operand:
    """An element's value and origin. Unless it is `surely` of that kind, it may well be finite."""
    for cause in (Cause.ARITHMETIC, Cause.FLUSHING):
        tracer = _Tracer(evidence, part, grid, cause)
        if not math.isfinite(value := tracer.value(read)):
            return value, tracer.trace(read, kind)
    tracer = _Tracer(evidence, part, grid, Cause.ROUNDING)
    if surely or tracer.is_unbounded(read):
        return float(kind), tracer.trace(read, kind)
    return value, None


def _origin_at(node: Node, result: str, cause: Cause, operands: Sequence[Operand]) -> Origin | None:
    """Inherited from an operand if one will do, and else this node's own."""
    nans = [origin for value, origin in operands if math.isnan(value)]
    suspects = nans or [origin for value, origin in operands if math.isinf(value)]
    known = sorted(filter(None, suspects), key=lambda origin: not origin.is_made)
    # Infinities that nobody made can still make a NaN here.
    if suspects and (nans or result != "nan" or (known and known[0].is_made)):
        return known[0].through(node) if known else None
    if node.location is None:
        return None
    values = tuple(f"{value:.6g}" for value, _ in operands)
    return Origin(cause, result, (node.location,), values, known[0].holder if known else None)


class _Tracer(Interpreter):
    """The reference at a single point, which leaves only the axis of terms."""

    def __init__(self, evidence: Evidence, part: Part, grid: Grid, cause: Cause) -> None:
        super().__init__(part, evidence.inputs, grid, evidence.tolerance)
        self.upstream, self.cause = evidence.upstream, cause
        self._traced: dict[Read, Origin | None] = {}
        with np.errstate(all="ignore"):
            self._evaluate_members()

    def _compute(self, node: Node, position: Index) -> Estimate:
        value, error = super()._compute(node, position)
        if self.cause == Cause.FLUSHING and is_float(node.dtype):
            denormal = np.abs(value) < float(float_info(widened(node.dtype)).tiny)
            value = np.where(denormal, np.copysign(0, value), value)
        return Estimate(value, error)

    def _estimates(self, node: Node, position: Index) -> Estimate:
        with np.errstate(all="ignore"):
            return self.at(node, position).map(np.ravel)

    def value(self, read: Read) -> float:
        values = self._estimates(read.node, read.position).value
        return float(values[read.term if values.size > 1 else 0])

    def is_unbounded(self, read: Read) -> bool:
        errors = np.ravel(self._estimates(read.node, read.position).bound)
        return is_float(read.node.dtype) and errors[read.term if errors.size > 1 else 0] == np.inf

    def trace(self, read: Read, kind: str) -> Origin | None:
        if read not in self._traced:
            self._traced[read] = self._trace(read, kind)
        return self._traced[read]

    def _trace(self, read: Read, kind: str) -> Origin | None:
        node, value = read.node, self.value(read)
        if isinstance(node.op, Parameter):
            return self.upstream[node.op.number].get(str(value))
        if isinstance(node.op, Constant):
            return None
        reads, operands = self._reads(read), []
        if node.op == Elementwise("select") and math.isnan(value) and reads[0].node.is_literal:
            return Origin(Cause.CHOSEN, "nan", (node.location,)) if node.location else None
        for operand in reads:
            own = self.value(operand)
            if math.isfinite(value) and self.is_unbounded(operand):
                own = float(kind)
            operands.append((own, None if math.isfinite(own) else self.trace(operand, kind)))
        return _origin_at(node, kind if math.isfinite(value) else str(value), self.cause, operands)

    def _reads(self, read: Read) -> list[Read]:
        """The operands that decide this element."""
        node, position, term = read
        if isinstance(node.op, Reduce | Contract):
            terms = self.terms(node)
            with np.errstate(all="ignore"):
                worst = int(np.argmax(sum(self._sizes(*x) for x in terms)))
            return [Read(*x, worst) for x in terms]
        if isinstance(node.op, RowWise | Scores):
            return [self._worst_in(*x, term) for x in self.stretches(node, position)]
        if isinstance(node.op, Gather):
            return [Read(node.operands[0], self.sources[node, position], term)]
        found = [
            Read(x, at, term)
            for x, at in zip(node.operands, operand_positions(node, position), strict=True)
        ]
        if isinstance(node.op, View):
            applies = (self.applies(node, x.conditions, position).ravel() for x in node.op.pieces)
            return [
                next(x for x, holds in zip(found, applies, strict=True) if holds[term % holds.size])
            ]
        if node.op == Elementwise("select"):
            chosen = found[1 if self.value(found[0]) else 2]
            return found[1:] if math.isfinite(self.value(chosen)) else [chosen]
        return found

    def _worst_in(self, node: Node, start: Index, length: int, term: int) -> Read:
        starts = self.positions(start).ravel()
        position = node.aligned(self.along(starts[term % starts.size], length, node.size))
        with np.errstate(all="ignore"):
            return Read(node, position, int(np.argmax(self._sizes(node, position))))

    def _sizes(self, node: Node, position: Index) -> Any:
        """Greatest for a NaN, and next for an infinity."""
        terms = self._estimates(node, position)
        sizes = np.abs(terms.value.astype(float))
        sizes = sizes + terms.bound if self.cause == Cause.ROUNDING else sizes
        return np.where(np.isnan(sizes), np.inf, np.minimum(sizes, 1e300))
