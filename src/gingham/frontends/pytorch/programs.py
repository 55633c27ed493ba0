"""Finds or compiles the program for a trace, and calls it."""

from __future__ import annotations

import dataclasses
import functools
import itertools
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from cachetools import LRUCache

from gingham.base.dtypes import I64
from gingham.engine import local
from gingham.frontends.pytorch import comparison, pieces
from gingham.frontends.pytorch.importer import Interface, Trace, import_trace
from gingham.frontends.pytorch.places import Place, Site, relocated
from gingham.frontends.pytorch.scalars import Pattern
from gingham.frontends.pytorch.signals import interruptible
from gingham.graph.nodes import Graph
from gingham.runtime.executable import Executable
from gingham.runtime.memory import Allocation
from gingham.runtime.planning import compile_graph
from gingham.runtime.program import Program

MOST_PROGRAMS, MOST_CALLERS = 512, 128
Values = dict[int, Allocation]
"""By slot."""


class Work(NamedTuple):
    """One run of a trace."""

    trace: Trace
    numbers: Sequence[list[Any]]
    """For each step."""
    sites: Sequence[Site]

    def part(self, piece: pieces.Piece) -> Work:
        return Work(piece.trace, self.numbers[piece.steps], self.sites[piece.steps])


@dataclasses.dataclass
class StepError(Exception):
    """A guard has found a value for which torch's CPU raises this."""

    step: int
    kind: type[Exception]
    text: str


@dataclasses.dataclass(eq=False)
class Compiled:
    pattern: Pattern
    program: Program
    interface: Interface
    is_compared: bool = False
    is_misfused: bool = False
    """Its operations are right one by one, and wrong together."""
    uploaded: dict[int, tuple[bytes, Allocation]] = dataclasses.field(default_factory=dict)
    """The numbers of its last call."""
    loaded: LRUCache[tuple[Place, ...], Executable] = dataclasses.field(
        default_factory=lambda: LRUCache(MOST_CALLERS)
    )
    """For each run of lines that has called it, so that a finding names the right ones."""


class Programs:
    def __init__(self) -> None:
        self._compiled: LRUCache[Trace, Compiled] = LRUCache(MOST_PROGRAMS)
        self._shapes = pieces.ShapeHistory()

    @interruptible
    def run(self, work: Work, inputs: Mapping[int, Allocation], count: int) -> Values:
        """Its first so many steps. Gives what they write, if it is an output or a later step uses it."""
        trace = work.trace
        if count < len(trace.plans):
            return self._in_pieces(work, inputs, [slice(0, count)])
        if not (trace.outputs or any(trace.guarded)):
            return {}
        if (compiled := self._compiled.get(trace)) or (runs := self._shapes.cut(trace)) is None:
            return self._call(work, compiled, inputs)
        return self._in_pieces(work, inputs, runs)

    def _in_pieces(
        self,
        work: Work,
        inputs: Mapping[int, Allocation],
        runs: Sequence[slice],
        compares_again: bool = False,
    ) -> Values:
        values: Values = {}
        for piece in pieces.pieces_of(work.trace, runs):
            if piece.trace.outputs or any(piece.trace.guarded):
                slots, compiled = piece.slots, self._compiled.get(piece.trace)
                if compiled and compares_again:
                    compiled.is_compared = False
                given = {x: values.get(slots[x]) or inputs[slots[x]] for x in piece.trace.inputs}
                try:
                    made = self._call(work.part(piece), compiled, given, piece.intermediates)
                except StepError as failure:
                    failure.step += piece.steps.start
                    raise
                values |= {slots[x]: value for x, value in made.items()}
            for slot in piece.last_used:
                values.pop(slot, None)
        return values

    def _call(
        self,
        work: Work,
        compiled: Compiled | None,
        inputs: Mapping[int, Allocation],
        intermediates: Sequence[int] = (),
    ) -> Values:
        engine, trace = local.engine(), work.trace
        numbers = list(itertools.chain.from_iterable(work.numbers))
        if compiled is None and (runs := pieces.around_doubts(trace)):
            if len(runs) > 1:
                return self._in_pieces(work, inputs, runs)
            if trace.plans[0].obstacle:
                return comparison.on_cpu(trace, numbers, inputs)
        if compiled is None or not compiled.pattern.fits(numbers):
            pairs = zip(trace.plans, work.numbers, strict=True)
            roles = [plan.operator for plan, own in pairs for _ in own]
            compiled = _compile(
                trace, Pattern(numbers, roles, compiled.pattern if compiled else None)
            )
            self._compiled[trace] = compiled
        if compiled.is_misfused:
            return self._in_pieces(work, inputs, pieces.one_by_one(trace))
        places = tuple([site.place for site in work.sites])
        if (executable := compiled.loaded.get(places)) is None:
            executable = compiled.loaded[places] = _load(compiled.program, places)
            if engine.observer.wants_graphs:
                engine.observer.compiled(executable, Graph((), ()), None, ())
            results = dict(zip(trace.outputs, compiled.program.results, strict=False))
            executable.reads_early = True
            executable.intermediates = {results[x].slot for x in intermediates}
        arguments = [inputs[x] for x in compiled.interface.inputs] + _scalars(compiled, numbers)
        if compiled.is_compared and not engine.observer.wants_verdict(executable):
            made = _guarded_call(executable, arguments, compiled.interface)
            return dict(zip(trace.outputs, made, strict=False))
        call = comparison.Call(trace, work.numbers, places, inputs, executable, arguments)
        return self._call_and_compare(work, compiled, call)

    def _call_and_compare(self, work: Work, compiled: Compiled, call: comparison.Call) -> Values:
        trace, inputs = work.trace, call.inputs
        unfused = functools.partial(self._in_pieces, work, inputs, pieces.one_by_one(trace), True)
        if comparison.passes_samples(call):
            results = _guarded_call(call.executable, call.arguments, compiled.interface)
            compiled.is_misfused = comparison.is_misfused(call, results, unfused)
            compiled.is_compared = True
            if not pieces.around_doubts(trace):
                made = dict(zip(trace.outputs, call.results, strict=False))
                return unfused() if compiled.is_misfused else made
        for doubted in [*filter(pieces.around_doubts, self._compiled)]:
            del self._compiled[doubted]
        return self._call(work, None, inputs)


def _guarded_call(
    executable: Executable, arguments: Sequence[Allocation], interface: Interface
) -> list[Allocation]:
    """It waits for the guards, if there are any, but not for the rest of the call."""
    made = local.engine().call(executable, arguments)
    if interface.complaints:
        local.engine().download_early(made[-1], verdict := np.empty(2, I64))
        if verdict[0]:
            step, (kind, text) = interface.complaints[verdict[0] - 1]
            raise StepError(step, kind, text.format(verdict[1]))
    return made


def _compile(trace: Trace, pattern: Pattern) -> Compiled:
    engine = local.engine()

    def compile_() -> tuple[Program, Interface]:
        graph, interface = import_trace(trace, pattern)
        unwatched = [n for n, slot in enumerate(trace.outputs) if slot in trace.unwatched]
        return compile_graph(graph, "", engine.device.info.target, unwatched=unwatched), interface

    keys = [x.key for x in trace.plans], [*map(pattern.key, range(len(pattern.first)))]
    source = repr((torch.__version__, keys, trace[1:5], sorted(trace.unwatched)))
    return Compiled(pattern, *engine.programs.get(source.encode(), compile_))


def _load(program: Program, places: Sequence[Place]) -> Executable:
    ending = next((f" up to {x}" for x in reversed(places) if x.source), "")
    side = program.side.relocated(functools.partial(relocated, places=places))
    return local.engine().load(dataclasses.replace(program, name=f"the work{ending}", side=side))


def _scalars(compiled: Compiled, numbers: Sequence[Any]) -> list[Allocation]:
    for number, values in enumerate(compiled.interface.scalars(numbers)):
        if values.tobytes() != compiled.uploaded.get(number, [None])[0]:
            compiled.uploaded[number] = values.tobytes(), local.engine().upload(values)
    return [allocation for _, allocation in compiled.uploaded.values()]
