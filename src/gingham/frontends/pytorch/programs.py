"""Finds or compiles the program for a trace, and calls it."""

from __future__ import annotations

import dataclasses
import functools
import itertools
from collections import deque
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from cachetools import LRUCache

from gingham.base.dtypes import I64, DType, is_float
from gingham.base.errors import GinghamError
from gingham.engine import local
from gingham.frontends.pytorch import comparison, pieces
from gingham.frontends.pytorch.importer import Interface, Trace, import_trace
from gingham.frontends.pytorch.places import Place, Site, location_at, relocated
from gingham.frontends.pytorch.scalars import Pattern
from gingham.graph.nodes import Graph
from gingham.runtime.executable import Executable
from gingham.runtime.memory import Allocation
from gingham.runtime.planning import compile_graph
from gingham.runtime.program import Program

MOST_PROGRAMS, MOST_CALLERS, MOST_VERDICTS = 512, 128, 4
LATE = "The device works in the background, so this error is raised after its line has run."
Values = dict[int, Allocation]
"""By slot."""


class Work(NamedTuple):
    """One run of a trace."""

    trace: Trace
    numbers: Sequence[list[Any]]
    """For each step."""
    sites: Sequence[Site]


@dataclasses.dataclass(eq=False)
class Compiled:
    pattern: Pattern
    program: Program
    interface: Interface
    is_compared: bool = False
    is_mistranslated: bool = False
    uploaded: dict[DType, tuple[bytes, Allocation]] = dataclasses.field(default_factory=dict)
    """The numbers of its last call."""
    loaded: LRUCache[tuple[Place, ...], Executable] = dataclasses.field(
        default_factory=lambda: LRUCache(MOST_CALLERS)
    )
    """For each run of lines that has called it, so that a finding names the right ones."""


class _Verdict(NamedTuple):
    """Whether a call has met an index out of range, which is not known until it has run."""

    allocation: Allocation
    interface: Interface
    work: Work


class Programs:
    def __init__(self) -> None:
        self._compiled: LRUCache[Trace, Compiled] = LRUCache(MOST_PROGRAMS)
        self._shapes = pieces.ShapeHistory()
        self._verdicts: deque[_Verdict] = deque()

    def run(self, work: Work, inputs: Mapping[int, Allocation]) -> Values:
        trace = work.trace
        if (compiled := self._compiled.get(trace)) or (runs := self._shapes.cut(trace)) is None:
            return self._call(work, compiled, inputs)
        values = dict(inputs)
        for piece in pieces.pieces_of(trace, runs):
            if piece.trace.outputs or any(x.has_guards for x in piece.trace.plans):
                part = Work(piece.trace, work.numbers[piece.steps], work.sites[piece.steps])
                given = {x: values[piece.slots[x]] for x in piece.trace.inputs}
                made = self._call(part, self._compiled.get(piece.trace), given, piece.intermediates)
                values |= {piece.slots[x]: value for x, value in made.items()}
            for slot in piece.last_used:
                values.pop(slot, None)
        return {x: values[x] for x in trace.outputs}

    def _call(
        self,
        work: Work,
        compiled: Compiled | None,
        inputs: Mapping[int, Allocation],
        intermediates: Sequence[int] = (),
    ) -> Values:
        engine, trace = local.engine(), work.trace
        numbers = list(itertools.chain.from_iterable(work.numbers))
        if compiled is None or not compiled.pattern.fits(numbers):
            pairs = zip(trace.plans, work.numbers, strict=True)
            roles = [plan.operator for plan, own in pairs for _ in own]
            compiled = _compile(
                trace, Pattern(numbers, roles, compiled.pattern if compiled else None)
            )
            self._compiled[trace] = compiled
        if compiled.is_mistranslated:
            return comparison.on_cpu(trace, numbers, inputs)
        places = tuple([site.place for site in work.sites])
        if (executable := compiled.loaded.get(places)) is None:
            executable = compiled.loaded[places] = _load(compiled.program, places)
            if engine.observer.wants_graphs:
                engine.observer.compiled(executable, Graph((), ()), None, ())
            results = dict(zip(trace.outputs, compiled.program.results, strict=False))
            executable.reads_early = True
            executable.intermediates = {results[x].slot for x in intermediates}
        arguments = [inputs[x] for x in compiled.interface.inputs] + _scalars(compiled, numbers)
        made = engine.call(executable, arguments)
        if compiled.interface.complaints:
            self._verdicts.append(_Verdict(made[-1], compiled.interface, work))
        if not compiled.is_compared or engine.observer.wants_verdict(executable):
            call = comparison.Call(trace, numbers, places, inputs, executable, arguments, made)
            compiled.is_mistranslated = not comparison.agrees(call)
            compiled.is_compared, made = True, call.results
            if compiled.is_mistranslated:
                return comparison.on_cpu(trace, numbers, inputs)
        return dict(zip(trace.outputs, made, strict=False))

    def raise_owed(self, unread: int = 0) -> None:
        """Raises what torch's CPU would have raised in earlier calls. The latest may stay `unread`."""
        while len(self._verdicts) > unread:
            allocation, interface, work = self._verdicts[0]
            try:
                local.engine().download_early(allocation, verdict := np.empty(2, I64))
            except GinghamError:
                self._verdicts.popleft()
                raise
            self._verdicts.popleft()
            number, value = verdict.tolist()
            if number:
                self._verdicts.clear()  # Whatever follows may be its consequence.
                step, (kind, text) = interface.complaints[number - 1]
                where = location_at(work.trace.plans[step].operator.name, work.sites[step].place)
                error = kind(f"{text.format(value)} (from {where})")
                error.add_note(LATE)
                raise error


def _compile(trace: Trace, pattern: Pattern) -> Compiled:
    engine = local.engine()

    def compile_() -> tuple[Program, Interface]:
        graph, interface = import_trace(trace, pattern)
        unwatched = [n for n, slot in enumerate(trace.outputs) if slot in trace.unwatched]
        return compile_graph(graph, "", engine.device.info.target, unwatched=unwatched), interface

    keys = [x.key for x in trace.plans], [*map(pattern.key, range(len(pattern.first)))]
    source = repr((torch.__version__, keys, trace[1:4], sorted(trace.unwatched)))
    return Compiled(pattern, *engine.programs.get(source.encode(), compile_))


def _load(program: Program, places: Sequence[Place]) -> Executable:
    ending = next((f" up to {x}" for x in reversed(places) if x.source), "")
    side = program.side.relocated(functools.partial(relocated, places=places))
    return local.engine().load(dataclasses.replace(program, name=f"the work{ending}", side=side))


def _scalars(compiled: Compiled, numbers: Sequence[Any]) -> list[Allocation]:
    for dtype, places in compiled.interface.numbers.items():
        with np.errstate(over="ignore"):
            wide = np.array([numbers[x] for x in places], float if is_float(dtype) else I64)
            values = wide.astype(dtype)
        if values.tobytes() != compiled.uploaded.get(dtype, [None])[0]:
            compiled.uploaded[dtype] = values.tobytes(), local.engine().upload(values)
    return [allocation for _, allocation in compiled.uploaded.values()]
