"""Notes operations on a tape, and runs the tape when its results are wanted.

That is when a result is read, when a backward pass or an optimizer's step ends, when a loop comes round, and
when the tape is very long or holds much. The device then works while the next tape is recorded.

Every failure of a tape is known by the time that it has been started: a shortage at once, and an index out of
range by waiting for its guard. So the tape can run again without the failing operation, from the same inputs.
"""

from __future__ import annotations

import os
import sys
import threading
from collections.abc import Sequence
from typing import Any

import torch

from gingham.base.errors import GinghamError, OutOfMemoryError
from gingham.base.forks import is_forked
from gingham.base.interruptions import is_interruption
from gingham.engine import local
from gingham.frontends.pytorch import authors, exits, mirrors, private
from gingham.frontends.pytorch.authors import Author
from gingham.frontends.pytorch.places import Sites, location_at
from gingham.frontends.pytorch.plans import Plan
from gingham.frontends.pytorch.programs import Programs, StepError
from gingham.frontends.pytorch.signals import holding, interruptible
from gingham.frontends.pytorch.storage import Cell, Mirror
from gingham.frontends.pytorch.tape import Tape
from gingham.runtime.memory import Allocation

LONGEST_TAPE = 4096
MOST_DEAD_BYTES, DEAD_SHARE = 256 << 20, 16
"""Of batches that the script has dropped, and one part in so many of the device's memory."""
LATE = "The device works in the background, so this error is raised after its line has run."
REENTERED = (
    "A tensor was used in the midst of gingham's own work, as by a finalizer or after a second "
    "Ctrl-C. Set a flag there, and use the tensor in the main program."
)


class Recorder:
    def __init__(self) -> None:
        self.lock, self.sites, self.programs = threading.RLock(), Sites(), Programs()
        self.is_scaling = False
        """A loss scaler is at work, and will deal with any overflow."""
        self.is_making_state = False
        """An optimizer is taking its first step."""
        self._tape, self._is_busy = Tape(), False
        self._owed: dict[Author, Exception] = {}

    def record(self, plan: Plan, cells: Sequence[Cell], numbers: list[Any]) -> list[Any]:
        """Returns the new tensors."""
        with self.lock:
            if self._is_busy:
                raise GinghamError(REENTERED)
            site = self.sites.after(self._tape.site, plan.operator)
            if site.begins_lap or site.depth >= LONGEST_TAPE:
                self.flush()
                site = self.sites.after(None, plan.operator)
            for cell in cells[plan.ignores_first :]:
                if cell.loss:
                    self.require_sound(cell)
            is_guarded = plan.has_guards and self._needs_guard(plan, cells, numbers)
            origin = authors.current.origin
            origin.author.has_recorded = True
            self._is_busy = True
            try:
                return self._tape.add(
                    plan, cells, numbers, site, is_guarded, origin, self.is_scaling
                )
            finally:
                self._is_busy = False

    def _needs_guard(self, plan: Plan, cells: Sequence[Cell], numbers: Sequence[Any]) -> bool:
        """Autograd's own formulas use only the indices that the forward pass has used or made."""
        frame = sys._getframe()
        while frame.f_back and frame.f_globals.get("__package__") == __package__:
            frame = frame.f_back
        if plan.has_only_limits and frame.f_code is private.BACKWARD_CALL:
            return False
        if mirrors.check(plan, cells, numbers):
            return False
        exits.run_last(finish)
        return True

    @holding
    def replace(
        self, cell: Cell, allocation: Allocation | None, mirror: Mirror | None = None
    ) -> None:
        """Gives a storage a whole new value. Recorded operations keep the old one."""
        with self.lock:
            cell.allocation, cell.mirror, cell.tape, cell.loss = allocation, mirror, None, None

    def value_of(self, cell: Cell) -> Allocation | None:
        """For reading. None if it has never been given one."""
        with self.lock:
            if cell.allocation is None and cell.tape is self._tape.mark:
                self.flush()
            self.require_sound(cell)
            return cell.allocation

    def require_sound(self, cell: Cell) -> None:
        self.raise_owed()
        if cell.loss:
            raise GinghamError(f"This tensor was never computed. {cell.loss}")

    def make_room(self, nbytes: int) -> None:
        """Before an upload. A short loop that reads nothing would otherwise keep all its batches."""
        most = min(MOST_DEAD_BYTES, local.engine().device.pool.ceiling // DEAD_SHARE)
        with self.lock:
            self._tape.uploaded += nbytes
            if self._tape.uploaded > most:
                self._tape.uploaded = 0
                if self._tape.dead_bytes() > most // 2:
                    self.flush()

    @holding
    def flush(self) -> None:
        """Starts all that has been recorded. After Ctrl-C, the rest is still there to be run."""
        with self.lock:
            if self._is_busy:
                raise GinghamError(REENTERED)
            self._is_busy = True
            try:
                while self._tape.steps:
                    self._run_start()
            finally:
                self._is_busy = False
            self._tape = Tape()
            self.raise_owed()

    def _run_start(self) -> None:
        """Runs the tape, or as much of its start as fits, or strikes out a step."""
        tape, count = self._tape, len(self._tape.steps)
        while True:
            try:
                return tape.advance(count, self.programs.run(tape.work(), tape.inputs, count))
            except StepError as failure:
                return self._strike(failure.step, failure.kind, failure.text)
            except OutOfMemoryError as error:
                text = f"gingham is out of memory. {error}"
            except Exception as error:
                if not is_interruption(error):
                    where = tape.steps[0].site.place
                    error.add_note(f"No work on the device from {where} onwards has taken effect.")
                    tape.abandon(str(error))
                raise
            engine = local.engine()
            interruptible(engine.release_scratch)()
            pool = engine.device.pool
            room = pool.ceiling - (pool.reserved - pool.idle)
            culprit = tape.first_too_large(room, pool.target.buffer_bytes)
            if culprit is None:  # It is no failure of the script's, and can wait for more room.
                self.raise_owed()
            if culprit is not None or count == 1:
                return self._strike(culprit or 0, torch.OutOfMemoryError, text)
            count //= 2

    def _strike(self, number: int, kind: type[Exception], text: str) -> None:
        plan, _, _, site, _, origin = self._tape.steps[number]
        text += f" (from {location_at(plan.operator.name, site.place)})"
        self._tape.strike(number, text)
        if origin.author in self._owed:
            return self._owed[origin.author].add_note(f"Also: {text}")
        self._owed[origin.author] = error = kind(text)
        error.add_note(LATE)
        exits.run_last(finish)

    def raise_owed(self) -> None:
        """If one of this thread's operations has failed."""
        if self._owed and authors.current.origin.author in self._owed:
            raise self._owed.pop(authors.current.origin.author)

    @holding
    def synchronize(self) -> None:
        with self.lock:
            self.flush()
            if local.opened:
                interruptible(local.engine().settle)()

    def finish(self) -> None:
        """What nobody has read matters only if it holds an error, whichever thread's."""
        with self.lock:
            if any(x.is_guarded for x in self._tape.steps):
                self.flush()
            if self._owed:
                raise self._owed.popitem()[1]


recorder = Recorder()


def finish() -> None:
    if not is_forked():
        recorder.finish()


def is_late(error: BaseException) -> bool:
    """It is no fault of the call that raised it."""
    is_ours = isinstance(error, GinghamError | torch.OutOfMemoryError)
    return is_ours or LATE in getattr(error, "__notes__", ())


if hasattr(
    os, "register_at_fork"
):  # Another thread may hold the lock, and a child lacks that thread.
    os.register_at_fork(
        before=recorder.lock.acquire,
        after_in_parent=recorder.lock.release,
        after_in_child=recorder.lock.release,
    )
