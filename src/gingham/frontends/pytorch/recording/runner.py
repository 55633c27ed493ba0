"""Runs a trace: by the program that it had before, by a new one, or in pieces.

A steady step takes the shortest way through `_call`: its trace has a program, its numbers fit that program's
pattern, and the program has been compared with torch's CPU. A trace is cut into pieces if its shapes keep
changing, if only its start fits in memory, or if the comparison has cast doubt on some of its operations.
"""

import functools
import weakref
from collections.abc import Sequence

from cachetools import LRUCache

from gingham.engine import local
from gingham.frontends.pytorch.comparing import comparison
from gingham.frontends.pytorch.comparing.comparison import BySlot, TraceComparison
from gingham.frontends.pytorch.compiling import pieces
from gingham.frontends.pytorch.compiling.programs import CompiledTrace, StepError
from gingham.frontends.pytorch.compiling.traces import Trace, Work
from gingham.frontends.pytorch.recording.signals import interruptible
from gingham.runtime.memory import Allocation

MOST_PROGRAMS = 512


class Runner:
    def __init__(self) -> None:
        self._compiled: LRUCache[Trace, CompiledTrace] = LRUCache(MOST_PROGRAMS)
        self._shapes = pieces.ShapeHistory()
        self._compared = weakref.WeakSet[CompiledTrace]()
        self._misfused = weakref.WeakSet[CompiledTrace]()
        """Their operations are right one by one, and wrong together."""

    @interruptible
    def run(self, work: Work, inputs: BySlot, count: int) -> BySlot:
        """Its first so many steps. Gives what they write, if it is an output or a later step uses it."""
        trace = work.trace
        if count < len(trace.plans):
            return self._in_pieces(work, inputs, [slice(0, count)])
        if not trace.matters:
            return {}
        if (compiled := self._compiled.get(trace)) or (runs := self._shapes.cut(trace)) is None:
            return self._call(work, compiled, inputs)
        return self._in_pieces(work, inputs, runs)

    def _call(
        self,
        work: Work,
        compiled: CompiledTrace | None,
        inputs: BySlot,
        intermediates: Sequence[int] = (),
    ) -> BySlot:
        trace, numbers = work.trace, work.all_numbers()
        if compiled is None and (runs := comparison.around_doubts(trace)):
            if len(runs) > 1:
                return self._in_pieces(work, inputs, runs)
            if trace.plans[0] in comparison.convicted:
                return comparison.on_cpu(trace, numbers, inputs)
        if compiled is None or not compiled.pattern.fits(numbers):
            compiled = self._compiled[trace] = CompiledTrace(work, compiled)
        if compiled in self._misfused:
            return self._in_pieces(work, inputs, pieces.one_by_one(trace))
        executable = compiled.executable_for(work.places, intermediates)
        arguments = compiled.arguments(inputs, numbers)
        if compiled in self._compared and not local.engine().observer.wants_comparison(executable):
            return dict(zip(trace.outputs, compiled.call(executable, arguments), strict=False))
        return self._call_and_compare(
            compiled, TraceComparison(work, inputs, executable, arguments)
        )

    def _call_and_compare(self, compiled: CompiledTrace, cpu: TraceComparison) -> BySlot:
        work, inputs, trace = cpu.work, cpu.inputs, cpu.work.trace
        unfused = functools.partial(self._in_pieces, work, inputs, pieces.one_by_one(trace), True)
        if cpu.passes_samples():
            if cpu.is_misfused(compiled.call(cpu.executable, cpu.arguments), unfused):
                self._misfused.add(compiled)
            self._compared.add(compiled)
            if not comparison.around_doubts(trace):
                made = dict(zip(trace.outputs, cpu.results, strict=False))
                return unfused() if compiled in self._misfused else made
        for doubted in [*filter(comparison.around_doubts, self._compiled)]:
            del self._compiled[doubted]
        return self._call(work, None, inputs)

    def _in_pieces(
        self, work: Work, inputs: BySlot, runs: Sequence[slice], compares_again: bool = False
    ) -> BySlot:
        values: dict[int, Allocation] = {}
        for piece in pieces.pieces_of(work.trace, runs):
            trace, steps, slots, intermediates, last_used = piece
            if trace.matters:
                if (compiled := self._compiled.get(trace)) and compares_again:
                    self._compared.discard(compiled)
                given = {x: values.get(slots[x]) or inputs[slots[x]] for x in trace.inputs}
                part = Work(trace, work.numbers[steps], work.places[steps])
                try:
                    made = self._call(part, compiled, given, intermediates)
                except StepError as failure:
                    raise StepError(
                        failure.step + steps.start, failure.kind, failure.text
                    ) from None
                values |= {slots[x]: value for x, value in made.items()}
            for slot in last_used:
                values.pop(slot, None)
        return values
