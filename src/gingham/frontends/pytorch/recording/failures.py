"""Runs a tape so that a failure loses no more than it would in eager torch.

Every failure is known by the time that the tape has been started: a shortage at once, and an index out of range
by waiting for its guard. No program writes to its arguments. So the failing operation is struck out, and the
rest runs again from the same inputs. A tape that is too large only as a whole is halved until its start fits.

The error is then **owed** to the operation's author, who gets it at the next chance.
"""

import torch

from gingham.base.errors import GinghamError, OutOfMemoryError
from gingham.base.interruptions import is_interruption
from gingham.engine import local
from gingham.frontends.pytorch.compiling.locations import location_at
from gingham.frontends.pytorch.compiling.programs import StepError
from gingham.frontends.pytorch.recording import authors
from gingham.frontends.pytorch.recording.runner import Runner
from gingham.frontends.pytorch.recording.signals import interruptible
from gingham.frontends.pytorch.recording.tape import Tape
from gingham.frontends.pytorch.storage import Cell

LATE = "The device works in the background, so this error is raised after its line has run."


class Failures:
    def __init__(self) -> None:
        self.owed: dict[authors.Author, Exception] = {}

    def run_start(self, tape: Tape, runner: Runner) -> None:
        """Runs the tape, or as much of its start as fits, or strikes out a step."""
        count = len(tape)
        while True:
            try:
                return tape.advance(count, runner.run(tape.work(), tape.inputs, count))
            except StepError as failure:
                return self._strike(tape, failure.step, failure.kind, failure.text)
            except OutOfMemoryError as error:
                text = f"gingham is out of memory. {error}"
            except Exception as error:
                if not is_interruption(error):
                    where = tape.steps()[0].site.place
                    error.add_note(f"No work on the device from {where} onwards has taken effect.")
                    tape.abandon(str(error))
                raise
            interruptible(local.engine().release_scratch)()
            pool = local.engine().device.pool
            culprit = tape.first_too_large(pool.ceiling - pool.in_use, pool.target.buffer_bytes)
            if culprit is None:  # It is no failure of the script's, and can wait for more room.
                self.raise_owed()
            if culprit is not None or count == 1:
                return self._strike(tape, culprit or 0, torch.OutOfMemoryError, text)
            count //= 2

    def _strike(self, tape: Tape, number: int, kind: type[Exception], text: str) -> None:
        plan, _, site, _, by, _ = tape.steps()[number]
        text += f" (from {location_at(plan.operator.name, site.place)})"
        tape.strike(number, text)
        if by.author in self.owed:
            return self.owed[by.author].add_note(f"Also: {text}")
        self.owed[by.author] = error = kind(text)
        error.add_note(LATE)

    def raise_owed(self) -> None:
        """If one of this thread's operations has failed."""
        if self.owed and authors.current.authorship.author in self.owed:
            raise self.owed.pop(authors.current.authorship.author)

    def raise_any(self) -> None:
        if self.owed:
            raise self.owed.popitem()[1]

    def require_sound(self, cell: Cell) -> None:
        self.raise_owed()
        if cell.loss:
            raise GinghamError(f"This tensor was never computed. {cell.loss}")


def is_late(error: BaseException) -> bool:
    """It is no fault of the call that raised it."""
    is_ours = isinstance(error, GinghamError | torch.OutOfMemoryError)
    return is_ours or LATE in getattr(error, "__notes__", ())
