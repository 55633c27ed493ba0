"""Notes operations on a tape, and alone decides when the tape runs.

A long tape fuses well. But the device is idle until it runs, an error comes late, and the tape keeps its inputs
alive. So it runs

- when a result is read, which cannot wait;
- as a backward pass or an optimizer's step ends, so that a failure is raised before the next part acts on it;
- before the script empties a file, by which time eager torch has raised every error;
- when a loop that reads nothing comes round, so that each turn is the same program;
- after work on so few things that there are often none, or each count would recompile all that follows;
- when it is very long, or holds much memory that the script has let go.

The device then works while the next tape is recorded.

Each thread has a tape of its own, or its programs would depend on when the threads were switched. One that
needs a value from another's tape runs that first.
"""

import os
import sys
import threading
import traceback
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from gingham.base import files
from gingham.base.dtypes import Array
from gingham.base.errors import GinghamError
from gingham.base.forks import is_forked
from gingham.engine import local
from gingham.frontends import pytorch
from gingham.frontends.pytorch import native, private
from gingham.frontends.pytorch.compiling import planner
from gingham.frontends.pytorch.compiling.plans import Plan
from gingham.frontends.pytorch.recording import authors, exits, mirrors, repeats
from gingham.frontends.pytorch.recording.failures import Failures
from gingham.frontends.pytorch.recording.places import Sites
from gingham.frontends.pytorch.recording.runner import Runner
from gingham.frontends.pytorch.recording.signals import holding, interruptible, is_holding
from gingham.frontends.pytorch.recording.tape import Excerpt, Tape
from gingham.frontends.pytorch.storage import Cell, Mirror
from gingham.runtime.memory import Allocation

SHORTEST_LAP, FEWEST_GATHERED, LONGEST_TAPE = 16, 64, 4096
"""Operations in one turn of a loop, and in one program. A shorter loop is probably over a model's weights."""
LONGEST_WITH_BACKWARD = 4 * LONGEST_TAPE
"""Only a backward pass that lies on one tape can be replayed."""
MOST_DEAD_BYTES, DEAD_SHARE = 256 << 20, 16
"""Of batches that the script has dropped, and one part in so many of the device's memory."""
MOST_TAPES = 64
"""Threads may end without reading what they have recorded."""
REENTERED = (
    "A tensor was used in the midst of gingham's own work, as by a finalizer or after a second "
    "Ctrl-C. Set a flag there, and use the tensor in the main program."
)


class Recorder:
    def __init__(self) -> None:
        self.lock, self.sites, self.failures = threading.RLock(), Sites(), Failures()
        self._tape, self._runner = Tape(self.sites.nodes), Runner()
        self._tapes: dict[int, Tape] = {}
        """By thread. `_tape` is the latest to be used, on which steps may be repeated."""
        self._is_busy = self._is_scaling = False
        self._uploaded = 0
        """Bytes, since the tape was last looked at for that reason."""
        self.interventions = 0
        """Counts all that a tape does not show: its runs, and values that the host has read or given."""

    def record(
        self, plan: Plan, cells: list[Cell], numbers: list[Any], call: repeats.Invocation | None
    ) -> list[Any]:
        """Returns the new tensors. Given the `call`, an equal one may later be recorded in the same way."""
        with self.lock:
            if self._is_busy:
                raise GinghamError(REENTERED)
            if len(self._tapes) > (threading.get_ident() in self._tapes):
                self._await_other_threads(cells)
            site = self.sites.after(self.own_tape().site, plan.operator.full_name)
            by = authors.recording()
            longest = LONGEST_WITH_BACKWARD if by.is_backward else LONGEST_TAPE
            if site.depth >= (FEWEST_GATHERED if site.lap >= SHORTEST_LAP else longest):
                self._flush()
                site = self.sites.after(self.own_tape().site, plan.operator.full_name)
            for cell in cells[plan.ignores_first :]:
                if cell.loss:
                    self.failures.require_sound(cell)
            is_guarded = plan.guards > 0 and _needs_guard(plan, cells, numbers)
            repeats.note(self._tape, site, plan, numbers, call)
            self._is_busy = True
            try:
                tape = self.own_tape()  # A finalizer may have run the one above.
                return tape.add(plan, cells, numbers, site, is_guarded, by, self._is_scaling)
            finally:
                self._is_busy = False

    def repeat(self, excerpt: Excerpt, cells: Sequence[Cell], results: Mapping[int, Cell]) -> None:
        self.own_tape().extend(excerpt, cells, results, authors.recording(), self._is_scaling)

    def own_tape(self) -> Tape:
        if (own := threading.get_ident()) not in self._tapes:
            self._tapes[own] = Tape(self.sites.nodes)
        self._tape = self._tapes[own]
        return self._tape

    def _await_other_threads(self, cells: Sequence[Cell]) -> None:
        awaited = self._tapes if len(self._tapes) > MOST_TAPES else self._writers_of(cells)
        if others := [x for x in awaited if x != threading.get_ident()]:
            self._flush(others)

    def _writers_of(self, cells: Sequence[Cell]) -> list[int]:
        marks = {x.tape for x in cells if x.allocation is None}
        return [thread for thread, x in self._tapes.items() if x.mark in marks]

    def note_scaling(self, is_scaling: bool) -> None:
        """While a loss scaler is at work, it deals with any overflow."""
        self._is_scaling = is_scaling

    @holding
    def replace(
        self, cell: Cell, allocation: Allocation | None, mirror: Mirror | None = None
    ) -> None:
        """Gives a storage a whole new value. Recorded operations keep the old one."""
        with self.lock:
            self.interventions += 1
            cell.assign(allocation, mirror)

    # When the tape runs

    def value_of(self, cell: Cell) -> Allocation | None:
        """For reading. None if it has never been given one."""
        with self.lock:
            self.interventions += 1
            if cell.allocation is None and (writers := self._writers_of([cell])):
                self._flush(writers)
            self.failures.require_sound(cell)
            return cell.allocation

    def mirrored_value_of(self, cell: Cell) -> Array | None:
        """A model's test of its own mask or positions then waits for no earlier step."""
        with self.lock:
            self.interventions += 1
            self.failures.require_sound(cell)
            return cell.mirror.data() if cell.mirror else None

    def after_backward(self) -> None:
        if not authors.current.authorship.is_backward:  # A checkpoint runs one pass inside another.
            self._flush()

    def after_step(self) -> None:
        self._flush()

    def after_counted_work(self) -> None:
        self._flush()

    def before_writing(self, empties_a_file: bool) -> None:
        """Gingham writes files of its own too, in the midst of its work."""
        if is_forked() or not authors.current.authorship.author.has_recorded:
            return
        caller = sys._getframe(1)  # Its own frame, in a variable, would keep all the others alive.
        modules = {x.f_globals.get("__name__") for x, _ in traceback.walk_stack(caller)}
        if not is_holding(caller) and files.__name__ not in modules:
            (self.synchronize if empties_a_file else self._flush)()

    def before_upload(self, nbytes: int) -> None:
        """A short loop that reads nothing would otherwise keep all its batches."""
        most = min(MOST_DEAD_BYTES, local.engine().device.pool.ceiling // DEAD_SHARE)
        with self.lock:
            self.interventions += 1
            self._uploaded += nbytes
            if self._uploaded > most:
                self._uploaded = 0
                if self.own_tape().dead_bytes() > most // 2:
                    self._flush()

    def release_memory(self) -> None:
        """For when it is short, or is to be counted."""
        self._flush(self._tapes)

    @holding
    def synchronize(self) -> None:
        with self.lock:
            self._flush(self._tapes)
            if local.opened:
                interruptible(local.engine().settle)()

    def finish(self) -> None:
        """What nobody has read matters only if it holds an error, whichever thread's."""
        with self.lock:
            if any(x.is_guarded for tape in self._tapes.values() for x in tape.steps()):
                self._flush(self._tapes)
            self.failures.raise_any()

    @holding
    def _flush(self, threads: Iterable[int] | None = None) -> None:
        """Starts all that they have recorded, or else this one. After Ctrl-C, the rest is still to be run."""
        with self.lock:
            if self._is_busy:
                raise GinghamError(REENTERED)
            self.interventions += 1
            self._is_busy, withdrawn = True, len(planner.withdrawn)
            try:
                for thread in [threading.get_ident()] if threads is None else list(threads):
                    while tape := self._tapes.get(thread):
                        tape.site = None
                        self.failures.run_start(tape, self._runner)
                    self._tapes.pop(thread, None)
            finally:
                self._is_busy = False
                if len(planner.withdrawn) > withdrawn:  # Some site would go on repeating it.
                    self.sites.forget()
                    for tape in self._tapes.values():
                        tape.site, tape.seen = None, {}
                if self.failures.owed:
                    exits.run_last(finish)
            self._uploaded = 0
            self.failures.raise_owed()


def _needs_guard(plan: Plan, cells: Sequence[Cell], numbers: Sequence[Any]) -> bool:
    """Autograd's own formulas use only the indices that the forward pass has used or made."""
    frame = sys._getframe(1)
    while frame.f_back and frame.f_globals.get("__name__", "").startswith(pytorch.__name__):
        frame = frame.f_back
    if plan.has_only_limits and frame.f_code is private.BACKWARD_CALL:
        return False
    if mirrors.check(plan, cells, numbers):
        return False
    exits.run_last(finish)
    return True


recorder = Recorder()
native.supply(recorder=recorder, current=authors.current)


def finish() -> None:
    if not is_forked():
        recorder.finish()


# Another thread may hold the lock, and a child lacks that thread.
if hasattr(os, "register_at_fork"):
    _take, _give = recorder.lock.acquire, recorder.lock.release
    os.register_at_fork(before=_take, after_in_parent=_give, after_in_child=_give)
