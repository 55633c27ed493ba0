"""A trace's program, and how it is called."""

from __future__ import annotations

import dataclasses
import functools
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import torch
from cachetools import LRUCache

from gingham.base.dtypes import I64
from gingham.engine import local
from gingham.frontends.pytorch.compiling.importer import Interface, import_trace
from gingham.frontends.pytorch.compiling.locations import Place, relocated
from gingham.frontends.pytorch.compiling.scalars import ScalarPattern
from gingham.frontends.pytorch.compiling.traces import Work
from gingham.graph.nodes import Graph
from gingham.runtime.executable import Executable
from gingham.runtime.memory import Allocation
from gingham.runtime.planning import compile_graph
from gingham.runtime.program import Program

MOST_CALLERS = 128


@dataclasses.dataclass
class StepError(Exception):
    """A guard has found a value for which torch's CPU raises this."""

    step: int
    kind: type[Exception]
    text: str


class CompiledTrace:
    def __init__(self, work: Work, old: CompiledTrace | None) -> None:
        """It takes these numbers, and all that the `old` one did."""
        self._trace = trace = work.trace
        numbers = work.all_numbers()
        roles = [x.operator for x, own in zip(trace.plans, work.numbers, strict=True) for _ in own]
        self.pattern: ScalarPattern = ScalarPattern(numbers, roles, old.pattern if old else None)
        keys = [x.key for x in trace.plans], [*map(self.pattern.key, range(len(numbers)))]
        source = repr((torch.__version__, keys, trace[1:5], sorted(trace.unwatched)))
        self._program, self._interface = local.engine().programs.get(source.encode(), self._compile)
        self._uploaded: dict[int, tuple[bytes, Allocation]] = {}
        """The numbers of its last call."""
        self._loaded: LRUCache[tuple[Place, ...], Executable] = LRUCache(MOST_CALLERS)

    def _compile(self) -> tuple[Program, Interface]:
        trace, target = self._trace, local.engine().device.info.target
        graph, interface = import_trace(trace, self.pattern)
        unwatched = [n for n, slot in enumerate(trace.outputs) if slot in trace.unwatched]
        return compile_graph(graph, "", target, unwatched=unwatched), interface

    def executable_for(self, places: tuple[Place, ...], intermediates: Sequence[int]) -> Executable:
        """Each run of lines that calls it has its own, so that a finding names the right ones."""
        if executable := self._loaded.get(places):
            return executable
        engine, ending = local.engine(), next((f" up to {x}" for x in places[::-1] if x.source), "")
        side = self._program.side.relocated(functools.partial(relocated, places=places))
        program = dataclasses.replace(self._program, name=f"the work{ending}", side=side)
        hidden = [n for n, slot in enumerate(self._trace.outputs) if slot in intermediates]
        executable = self._loaded[places] = engine.load(program, hidden, reads_early=True)
        if engine.observer.wants_graphs:
            engine.observer.compiled(executable, Graph((), ()), None, ())
        return executable

    def arguments(
        self, inputs: Mapping[int, Allocation], numbers: Sequence[Any]
    ) -> list[Allocation]:
        for number, values in enumerate(self._interface.scalars(numbers)):
            if values.tobytes() != self._uploaded.get(number, [None])[0]:
                self._uploaded[number] = values.tobytes(), local.engine().upload(values)
        return [inputs[x] for x in self._interface.inputs] + [x for _, x in self._uploaded.values()]

    def call(self, executable: Executable, arguments: Sequence[Allocation]) -> list[Allocation]:
        """It waits for the guards, if there are any, but not for the rest of the call."""
        made = local.engine().call(executable, arguments)
        if complaints := self._interface.complaints:
            local.engine().download_early(made[-1], alarm := np.empty(2, I64))
            if alarm[0]:
                step, (kind, text) = complaints[alarm[0] - 1]
                raise StepError(step, kind, text.format(alarm[1]))
        return made
