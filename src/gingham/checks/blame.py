"""Follows a NaN or an infinity back to the first operation whose operands were finite.

This runs only where the reference has agreed with the device, so what it finds is the model's doing.
"""

from __future__ import annotations

import itertools
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from gingham.base.dtypes import Array, is_float
from gingham.checks.sampling import grids_at
from gingham.graph.access import operand_positions
from gingham.graph.fragment import Fragment, Output, Part, in_place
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
    Update,
    View,
)  # fmt: skip
from gingham.reference.interpreter import Interpreter, blocks, whole_grid

KINDS: dict[str, Callable[[Any], Any]] = {"nan": np.isnan, "inf": np.isposinf, "-inf": np.isneginf}
_ages = itertools.count()


@dataclass(frozen=True)
class Origin:
    chain: tuple[Location, ...]
    """From the operation that made the value to the latest that passed it on, one of each name."""
    operands: tuple[str, ...]
    result: str
    age: int

    def through(self, location: Location | None) -> Origin:
        if location is None or any(location.op == known.op for known in self.chain):
            return self
        return Origin((*self.chain, location), self.operands, self.result, self.age)


Origins = Mapping[str, Origin | None]
"""For each kind of non-finite value in an array. None if the program spelled it out or was given it."""


def kinds_in(values: Array) -> dict[str, int]:
    """Where the first of each kind of non-finite value is."""
    if not is_float(values.dtype) or np.isfinite(values).all():
        return {}
    masks = {
        kind: test(values if values.itemsize > 2 else values.astype(np.float32))
        for kind, test in KINDS.items()
    }
    return {kind: int(mask.argmax()) for kind, mask in masks.items() if mask.any()}


def explain(
    fragment: Fragment,
    inputs: Sequence[Array],
    outputs: Sequence[Array],
    upstream: Sequence[Origins],
) -> list[Origins]:
    """The origins for each output, given those for each input."""
    results = iter(outputs)
    explained: list[Origins] = []
    for part in fragment.parts:
        for output in part.outputs:
            origins: dict[str, Origin | None] = {}
            for kind, address in kinds_in(next(results)).items():
                origins[kind] = _explain_element(
                    fragment, part, output, inputs, upstream, kind, address
                )
            explained.append(origins)
    return explained


def _explain_element(
    fragment: Fragment,
    part: Part,
    output: Output,
    inputs: Sequence[Array],
    upstream: Sequence[Origins],
    kind: str,
    address: int,
) -> Origin | None:
    node, position, _ = output
    if not in_place(node):
        for grid in grids_at(part, output, [address]):
            tracer = _Tracer(part, inputs, grid, upstream)
            return tracer.trace(
                node, position, int((tracer.positions(position) == address).argmax())
            )
        return None
    base = fragment.inputs.index(node.operands[0])
    if KINDS[kind](float(inputs[base][address])):
        return upstream[base].get(kind)
    written = node.operands[1 if isinstance(node.op, Update) else 2]
    for grid in blocks(part, whole_grid(part)):
        tracer = _Tracer(part, inputs, grid, upstream)
        for point in tracer.non_finite_points(written, position):
            single = tuple(chosen[at : at + 1] for chosen, at in zip(grid, point, strict=False))
            return _Tracer(part, inputs, single, upstream).trace(written, position, point[-1])
    return _born(node, (), kind)


def _born(node: Node, operands: Sequence[str], result: str) -> Origin | None:
    return Origin((node.location,), tuple(operands), result, next(_ages)) if node.location else None


class _Tracer(Interpreter):
    """The reference at a single point, which leaves only the axis of terms."""

    def __init__(
        self,
        part: Part,
        inputs: Sequence[Array],
        grid: tuple[Array, ...],
        upstream: Sequence[Origins],
    ) -> None:
        super().__init__(part, inputs, grid)
        self.upstream = upstream
        self._traced: dict[tuple[Node, Index, int], Origin | None] = {}
        self.expect()

    def non_finite_points(self, node: Node, position: Index) -> Iterator[list[int]]:
        with np.errstate(all="ignore"):
            values = np.broadcast_to(self.at(node, position).value, self.positions(position).shape)
        yield from np.argwhere(~np.isfinite(values))[:1].tolist()

    def _values(self, node: Node, position: Index) -> Array:
        with np.errstate(all="ignore"):
            return self.at(node, position).value.ravel()

    def _value(self, node: Node, position: Index, term: int) -> float:
        values = self._values(node, position)
        return float(values[term if values.size > 1 else 0])

    def trace(self, node: Node, position: Index, term: int) -> Origin | None:
        if (node, position, term) not in self._traced:
            self._traced[node, position, term] = self._trace(node, position, term)
        return self._traced[node, position, term]

    def _trace(self, node: Node, position: Index, term: int) -> Origin | None:
        value = self._value(node, position, term)
        if isinstance(node.op, Parameter | Constant):
            return (
                self.upstream[node.op.number].get(str(value))
                if isinstance(node.op, Parameter)
                else None
            )
        reads = self._reads(node, position, term)
        values = [self._value(*read) for read in reads]
        computes = isinstance(node.op, Elementwise | Reduce | Contract)
        suspects = [read for read, x in zip(reads, values, strict=True) if np.isnan(x)] or [
            read for read, x in zip(reads, values, strict=True) if np.isinf(x)
        ]
        for read in suspects:
            if origin := self.trace(*read):
                return origin.through(node.location) if computes else origin
        # Infinities that nobody made can still make a NaN here.
        inherited = suspects and (not np.isnan(value) or np.isnan(values).any())
        return None if inherited else _born(node, [f"{x:.6g}" for x in values], str(value))

    def _reads(self, node: Node, position: Index, term: int) -> list[tuple[Node, Index, int]]:
        """The operands that decide this element."""
        if isinstance(node.op, Reduce | Contract):
            reads = self.terms(node)
            sizes = sum(
                np.nan_to_num(np.abs(self._values(*read)), nan=np.inf, posinf=1e300)
                for read in reads
            )
            return [(*read, int(np.argmax(sizes))) for read in reads]
        if isinstance(node.op, Gather):
            return [(node.operands[0], self.sources[node, position], term)]
        found = [
            (x, at, term)
            for x, at in zip(node.operands, operand_positions(node, position), strict=True)
        ]
        if isinstance(node.op, View):
            applies = (
                self.applies(node, piece.conditions, position).ravel() for piece in node.op.pieces
            )
            return [
                next(
                    read
                    for read, holds in zip(found, applies, strict=True)
                    if holds[term % holds.size]
                )
            ]
        if node.op == Elementwise("select"):
            return [found[1 if self._value(*found[0]) else 2]]
        return found
