"""A trace's program, and how it is called."""

from __future__ import annotations

import dataclasses
import functools
import itertools
from collections.abc import Hashable, Mapping, Sequence
from typing import Any

import numpy as np
import torch
from cachetools import LRUCache

from gingham.base.dtypes import I64
from gingham.base.files import digest, source_digest
from gingham.base.garbage import uncollected
from gingham.engine import local
from gingham.frontends.pytorch.compiling.families import GeneralTrace
from gingham.frontends.pytorch.compiling.importer import Interface, import_trace
from gingham.frontends.pytorch.compiling.locations import Place, relocated
from gingham.frontends.pytorch.compiling.scalars import ScalarPattern
from gingham.frontends.pytorch.compiling.size_patterns import Symbols
from gingham.frontends.pytorch.compiling.traces import Work
from gingham.graph.nodes import Graph
from gingham.graph.sizes import (
    assuming,
    value_of,
)
from gingham.runtime.executable import Executable
from gingham.runtime.memory import Allocation
from gingham.runtime.planning import compile_graph
from gingham.runtime.program import Program

MOST_CALLERS, LONG_TRACE, MOST_FLAGS = 128, 100, 256
FLAG = "flag"


@dataclasses.dataclass
class StepError(Exception):
    """A guard has found a value for which torch's CPU raises this."""

    step: int
    kind: type[Exception]
    text: str


class CompiledTrace:
    def __init__(
        self, work: Work, old: CompiledTrace | None, general: GeneralTrace | None = None
    ) -> None:
        """It takes these numbers, and all that the `old` one did."""
        self.general, self._trace = general, general.trace if general else work.trace
        trace, numbers = self._trace, work.numbers
        self.pattern: ScalarPattern = _pattern_for(
            work, old.pattern if old else None, bool(general)
        )
        keys = [x.key for x in trace.plans], [*map(self.pattern.key, range(len(numbers)))]
        source = repr((torch.__version__, keys, trace[1:5], sorted(trace.unwatched)))
        sizes = (general and general.match(work.trace.plans)) or ()
        for attempt in itertools.count():  # One from the cache may have assumed other sizes.
            compile_ = functools.partial(self._compile, sizes)
            self._program, self._interface = local.engine().programs.get(
                f"{source} {attempt}".encode(), compile_
            )
            if self._serves(sizes):
                break
        self.key = digest(source_digest(), source, attempt)
        self._uploaded: dict[int, tuple[bytes, Allocation]] = {}
        """The numbers of its last call."""
        self._tables: list[Allocation] = []
        self._loaded: LRUCache[tuple[Place, ...], Executable] = LRUCache(MOST_CALLERS)

    def _compile(self, sizes: Symbols) -> tuple[Program, Interface]:
        trace, target = self._trace, local.engine().device.info.target
        if len(trace.plans) >= LONG_TRACE:
            local.engine().expect_many_kernels()
        unwatched = [n for n, slot in enumerate(trace.outputs) if slot in trace.unwatched]
        with uncollected(), assuming(sizes) as margins:
            graph, interface = import_trace(trace, self.pattern, len(sizes))
            program = compile_graph(graph, "", target, unwatched=unwatched)
        return dataclasses.replace(program, margins=list(margins)), interface

    def _serves(self, sizes: Symbols) -> bool:
        return self._program.serves(sizes) and all(x.at(sizes) for x in self._interface.tabulations)

    def sizes_for(self, work: Work, is_kin: bool = False) -> Symbols | None:
        """None unless it is general, and serves that work."""
        sizes = self.general and self.general.match(work.trace.plans, is_kin)
        return sizes if sizes and self._serves(sizes) and self.pattern.fits(work.numbers) else None

    def executable_for(self, places: tuple[Place, ...], intermediates: Sequence[int]) -> Executable:
        """Each run of lines that calls it has its own, so that a finding names the right ones.

        A new one has yet to be admitted.
        """
        if executable := self._loaded.get(places):
            return executable
        for known, executable in list(self._loaded.items()):  # Reached through other callers.
            if all(map(Place.has_name_of, known, places)):
                return self._loaded.setdefault(places, executable)
        engine, ending = local.engine(), next((f" up to {x}" for x in places[::-1] if x.source), "")
        side = self._program.side.relocated(functools.partial(relocated, places=places))
        program = dataclasses.replace(self._program, name=f"the work{ending}", side=side)
        hidden = [n for n, slot in enumerate(self._trace.outputs) if slot in intermediates]
        executable = self._loaded[places] = engine.begin_loading(program, hidden, reads_early=True)
        if engine.observer.wants_graphs:
            engine.observer.compiled(executable, Graph((), ()), None, ())
        return executable

    def arguments(
        self, inputs: Mapping[int, Allocation], numbers: Sequence[Any], sizes: Symbols
    ) -> list[Allocation]:
        for number, values in enumerate(self._interface.scalars(numbers)):
            if values.tobytes() != self._uploaded.get(number, [None])[0]:
                self._uploaded[number] = values.tobytes(), local.engine().upload(values)
        if sizes and not (self._tables and self._tables[-1].sizes == sizes):
            arrays = (y for x in self._interface.tabulations for y in x.at(sizes))
            self._tables = [*map(local.engine().upload, arrays), local.engine().upload_sizes(sizes)]
        scalars = [x for _, x in self._uploaded.values()]
        return [inputs[x] for x in self._interface.inputs] + scalars + self._tables

    def call(self, executable: Executable, arguments: Sequence[Allocation]) -> list[Allocation]:
        """It waits for the guards, if there are any, but not for the rest of the call."""
        made = local.engine().call(executable, arguments)
        if complaints := self._interface.complaints:
            local.engine().download_early(made[-1], alarm := np.empty(2, I64))
            if alarm[0]:
                step, (kind, text, size) = complaints[alarm[0] - 1]
                size = value_of(size, arguments[-1].sizes if self.general else ())
                raise StepError(step, kind, text.format(alarm[1], size=size))
        return made


def _pattern_for(work: Work, old: ScalarPattern | None, is_general: bool) -> ScalarPattern:
    """Where sizes move, so do the flags and counts that a script puts in small tensors."""
    roles: list[Hashable] = []
    for plan, numbers in zip(work.trace.plans, work.numbers_by_step(), strict=True):
        is_flag = is_general and plan.operator.name == "fill_" and plan.size <= MOST_FLAGS
        roles += [
            FLAG if is_flag and n in plan.scalars else plan.operator for n in range(len(numbers))
        ]
    operators = {x.operator for x in work.trace.plans}
    settings = {x for x in operators if x.rule and x.rule.has_settings}
    return ScalarPattern(work.numbers, roles, old, settings, [FLAG])
