"""Runs a trace: by the program that it had before, by a new one, or in pieces.

A steady step takes the shortest way through `_call`: its trace has a program, its numbers fit that program's
pattern, and the program has been compared with torch's CPU. A trace of new sizes takes a general program of
its family. A trace is cut into pieces if it holds a loop of varying length, if only its start fits in memory,
or around operations that the comparison has cast doubt on, or whose rules serve only one size.
"""

import contextlib
import functools
import itertools
import weakref
from collections.abc import Hashable, Iterator, Sequence

from cachetools import LRUCache

from gingham.base.garbage import collect_as_seldom_as_torch, uncollected
from gingham.base.messages import say_once
from gingham.checks.containment import is_a_bug
from gingham.engine import local
from gingham.frontends.notices import gingham_failed
from gingham.frontends.pytorch.comparing import comparison
from gingham.frontends.pytorch.comparing.comparison import BySlot, TraceComparison
from gingham.frontends.pytorch.compiling import pieces
from gingham.frontends.pytorch.compiling.families import TraceFamily, family_key
from gingham.frontends.pytorch.compiling.laps import Laps
from gingham.frontends.pytorch.compiling.programs import CompiledTrace, StepError
from gingham.frontends.pytorch.compiling.size_patterns import Symbols
from gingham.frontends.pytorch.compiling.traces import Trace, Work
from gingham.frontends.pytorch.compiling.unit_axes import kin_key
from gingham.frontends.pytorch.recording.signals import interruptible
from gingham.runtime.executable import Executable
from gingham.runtime.memory import Allocation

MOST_PROGRAMS, MOST_IN_A_FAMILY = 512, 8


class Runner:
    def __init__(self) -> None:
        self._compiled: LRUCache[Trace, CompiledTrace] = LRUCache(MOST_PROGRAMS)
        self._families: LRUCache[Hashable, tuple[TraceFamily, list[CompiledTrace]]] = LRUCache(
            MOST_PROGRAMS
        )
        """Each with its general programs, the latest first."""
        self._kin: LRUCache[Hashable, list[CompiledTrace]] = LRUCache(MOST_PROGRAMS)
        """Those programs again, for the families that have an axis of 1 where these have more."""
        self._laps = Laps()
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
        return self._call(work, inputs)

    def _call(
        self,
        work: Work,
        inputs: BySlot,
        intermediates: Sequence[int] = (),
        compares_again: bool = False,
    ) -> BySlot:
        trace, numbers = work.trace, work.numbers
        compiled, sizes = self._compiled.get(trace), tuple[int, ...]()
        if compiled is None or not compiled.pattern.fits(numbers):
            if isinstance(found := self._program_for(work, compiled), list):
                if len(found) == 1:
                    return comparison.on_cpu(trace, numbers, inputs)
                return self._in_pieces(work, inputs, found)
            compiled, sizes = found
        if compares_again:
            self._compared.discard(compiled)
        if compiled in self._misfused:
            return self._in_pieces(work, inputs, pieces.one_by_one(trace))
        executable = compiled.executable_for(work.places, intermediates)
        arguments = compiled.arguments(inputs, numbers, sizes)
        cpu = None
        if compiled not in self._compared or local.engine().observer.wants_comparison(executable):
            key = f"{compiled.key} {[n == 1 for n in sizes]}"
            (cpu := TraceComparison(work, inputs, executable, arguments, key)).begin()
        if not (executable.is_admitted or _admits(executable)):
            self._fixed(work, compiled)
            return self._call(work, inputs, intermediates)
        if cpu:
            return self._call_and_compare(compiled, cpu)
        return dict(zip(trace.outputs, compiled.call(executable, arguments), strict=False))

    def _program_for(
        self, work: Work, old: CompiledTrace | None
    ) -> tuple[CompiledTrace, Symbols] | list[slice]:
        """With its sizes, or else the steps of each piece. A single piece is for torch's CPU."""
        collect_as_seldom_as_torch()
        trace = work.trace
        if old:
            return self._fixed(work, old)
        if (key := family_key(trace)) not in self._families:
            if runs := self._laps.cut(work):
                return runs
            self._families[key] = TraceFamily(trace, kin_key(trace) in self._kin), []
        family, generals = self._families[key]
        has_settled = family.has_settled(trace)
        if family.changes_often:  # Its buffers would stay idle.
            self._compiled.pop(family.first, None)
        for compiled in () if has_settled else generals:
            if sizes := compiled.sizes_for(work):
                return compiled, sizes
        if not has_settled and (found := self._from_kin(work, family, generals)):
            return found
        old = next(iter(generals), self._compiled.get(family.first))
        if runs := comparison.around_doubts(trace):
            if len(runs) > 1 or trace.plans[0] in comparison.convicted:
                return runs
        elif not has_settled:
            if new := not family.rigid and _general(family, work, old):
                generals[:] = new[0], *generals[: MOST_IN_A_FAMILY - 1]
                kin = self._kin.setdefault(kin_key(trace), [])
                kin[:] = new[0], *kin[: MOST_IN_A_FAMILY - 1]
                return new
            if family.rigid and len(trace.plans) > 1:
                return pieces.runs_of([n not in family.rigid for n in range(len(trace.plans))])
        return self._fixed(work, old)

    def _from_kin(
        self, work: Work, family: TraceFamily, own: list[CompiledTrace]
    ) -> tuple[CompiledTrace, Symbols] | None:
        for compiled in self._kin.get(kin_key(work.trace), ()):
            if compiled not in own and (sizes := compiled.sizes_for(work, is_kin=True)):
                if family.samples_for_kin(work):
                    self._compared.discard(compiled)
                return compiled, sizes
        return None

    def _fixed(self, work: Work, old: CompiledTrace | None) -> tuple[CompiledTrace, Symbols]:
        compiled = self._compiled[work.trace] = CompiledTrace(work, old)
        return compiled, ()

    @uncollected()
    def _call_and_compare(self, compiled: CompiledTrace, cpu: TraceComparison) -> BySlot:
        work, inputs, trace = cpu.work, cpu.inputs, cpu.work.trace
        unfused = functools.partial(self._in_pieces, work, inputs, pieces.one_by_one(trace), True)
        if not cpu.has_suspects:
            if cpu.is_misfused(compiled.call(cpu.executable, cpu.arguments), unfused):
                self._misfused.add(compiled)
            self._compared.add(compiled)
            if not comparison.around_doubts(trace):
                made = dict(zip(trace.outputs, cpu.results, strict=False))
                return unfused() if compiled in self._misfused else made
        for doubted in [*filter(comparison.around_doubts, self._compiled)]:
            del self._compiled[doubted]
        if compiled.general:
            self._families.pop(family_key(trace), None)
            self._kin.pop(kin_key(trace), None)
        return self._call(work, inputs)

    def _in_pieces(
        self, work: Work, inputs: BySlot, runs: Sequence[slice], compares_again: bool = False
    ) -> BySlot:
        values, numbers = dict[int, Allocation](), work.numbers_by_step()
        for piece in pieces.pieces_of(work.trace, runs):
            trace, steps, slots, intermediates, last_used = piece
            if trace.matters:
                given = {x: values.get(slots[x]) or inputs[slots[x]] for x in trace.inputs}
                part = Work(trace, [*itertools.chain(*numbers[steps])], work.places[steps])
                try:
                    made = self._call(part, given, intermediates, compares_again)
                except StepError as failure:
                    raise StepError(
                        failure.step + steps.start, failure.kind, failure.text
                    ) from None
                values |= {slots[x]: value for x, value in made.items()}
            for slot in last_used:
                values.pop(slot, None)
        return values


@contextlib.contextmanager
def _generalising() -> Iterator[None]:
    """A bug in here costs only speed."""
    try:
        yield
    except Exception as error:
        if not is_a_bug(error) or isinstance(error, MemoryError):
            raise
        say_once(f"some work is compiled again for each new shape: {gingham_failed(error)}.")


@uncollected()
def _general(
    family: TraceFamily, work: Work, old: CompiledTrace | None
) -> tuple[CompiledTrace, Symbols] | None:
    """A new program, if there can be one."""
    with _generalising():
        if general := family.generalised(work):
            compiled = CompiledTrace(work, old, general)
            return compiled, compiled.sizes_for(work) or ()
    return None


def _admits(executable: Executable) -> bool:
    with _generalising() if executable.program.is_general else contextlib.nullcontext():
        local.engine().admit(executable)
    return executable.is_admitted
