"""Notes operations on a tape, and runs the tape when its results are wanted.

The tape holds its results weakly. Those that the script has dropped by then are never stored, which is what
lets a whole step fuse. It is run when a result is read, when an optimizer has stepped, when a loop comes
round, and when it is very long. The device then works while the next tape is recorded.
"""

from __future__ import annotations

import atexit
import math
import threading
import weakref
from collections.abc import Mapping, Sequence
from typing import Any

import torch

from gingham.base.errors import GinghamError, OutOfMemoryError
from gingham.base.forks import is_forked
from gingham.base.interruptions import is_interruption
from gingham.engine import local
from gingham.frontends.notices import gingham_failed
from gingham.frontends.pytorch.importer import Trace, try_rule
from gingham.frontends.pytorch.operators import Operator, Signature
from gingham.frontends.pytorch.places import Site, Sites
from gingham.frontends.pytorch.plans import Plan, rehearse
from gingham.frontends.pytorch.programs import MOST_VERDICTS, Programs, Work
from gingham.frontends.pytorch.rules.table import NotOnDeviceError
from gingham.frontends.pytorch.storage import Cell, new_tensor
from gingham.runtime.memory import Allocation

LONGEST_TAPE, MOST_PLANS = 4096, 16_384


class Tape:
    def __init__(self) -> None:
        self.steps: list[tuple[Plan, tuple[int, ...], list[Any], Site]] = []
        self.site: Site | None = None
        self.slots = 0
        self.inputs: dict[int, Allocation] = {}
        self.written: dict[int, weakref.ref[Cell]] = {}
        self.scaled: set[int] = set()
        self.mark = object()
        """What its cells hold, since they must not keep its inputs alive."""

    def admit(self, cell: Cell) -> int:
        if cell.loss:
            raise GinghamError(cell.loss)
        slot, self.slots = self.slots, self.slots + 1
        if cell.allocation:
            self.inputs[slot] = cell.allocation
        cell.slot, cell.tape = slot, self.mark
        return slot


class Recorder:
    def __init__(self) -> None:
        self.lock, self.sites, self.programs = threading.RLock(), Sites(), Programs()
        self.is_scaling = False
        """A loss scaler is at work, and will deal with any overflow."""
        self.is_making_state = False
        """An optimizer is taking its first step."""
        self._tape = Tape()
        self._finishes_at_exit = False
        self._plans: dict[Signature, Plan | None] = {}

    def plan(
        self,
        operator: Operator,
        arguments: Sequence[Any],
        options: Mapping[str, Any],
        cells: list[Cell],
        numbers: list[Any],
    ) -> Plan | None:
        """Adds to `cells` and `numbers`. None if torch may have an objection."""
        signature = operator.signature(arguments, options, cells, numbers)
        if (plan := self._plans.get(signature)) is None:
            if len(self._plans) > MOST_PLANS:
                self._plans.clear()
            plan = self._plans[signature] = _new_plan(signature, numbers)
        elif plan.limit < math.inf and any(
            plan.limit < abs(numbers[x]) < math.inf for x in plan.scalars
        ):
            return plan if rehearse(signature, numbers) else None
        return plan

    def record(self, plan: Plan, cells: Sequence[Cell], numbers: list[Any]) -> list[Any]:
        """Returns the new tensors."""
        with self.lock:
            tape = self._tape
            site = self.sites.after(tape.site, plan.operator)
            if site.begins_lap or site.depth >= LONGEST_TAPE:
                self.flush()
                tape, site = self._tape, self.sites.after(None, plan.operator)
            mark = tape.mark
            slots = [x.slot if x.tape is mark else tape.admit(x) for x in cells]
            results, changed = [], [cells[x] for x in plan.writes]
            for layout in plan.results:
                results.append(tensor := layout and new_tensor(layout))
                if layout:
                    changed.append(cell := tensor.untyped_storage().cell)  # type: ignore[union-attr]
                    slots.append(tape.admit(cell))
            tape.steps.append((plan, tuple(slots), numbers, site))
            tape.site = site
            for cell in changed:
                tape.written[cell.slot], cell.allocation = weakref.ref(cell), None
            if self.is_scaling:
                tape.scaled.update([x.slot for x in changed])
        return results

    def replace(self, cell: Cell, allocation: Allocation | None) -> None:
        """Gives a storage a whole new value. Recorded operations keep the old one."""
        with self.lock:
            if cell.tape is self._tape.mark:
                self._tape.written.pop(cell.slot, None)
            cell.allocation, cell.tape, cell.loss = allocation, None, ""

    def value_of(self, cell: Cell) -> Allocation | None:
        """For reading. None if it has never been given one."""
        with self.lock:
            if cell.allocation is None and cell.tape is self._tape.mark:
                self.flush()
            self.programs.raise_owed()
            if cell.loss:
                raise GinghamError(cell.loss)
            return cell.allocation

    def flush(self) -> None:
        """Starts all that has been recorded. After Ctrl-C, the tape is still there to be run."""
        with self.lock:
            tape = self._tape
            if not tape.steps:
                return
            alive = {slot: cell for slot, ref in tape.written.items() if (cell := ref())}
            plans, slots, numbers, sites = zip(*tape.steps, strict=True)
            trace = Trace(plans, slots, tuple(tape.inputs), tuple(alive), frozenset(tape.scaled))
            try:
                is_needed = alive or any(x.has_guards for x in plans)
                values = (
                    self.programs.run(Work(trace, numbers, sites), tape.inputs) if is_needed else {}
                )
            except Exception as error:
                if is_interruption(error):
                    raise
                self._undo(alive, error)
                if isinstance(error, OutOfMemoryError):
                    raise torch.OutOfMemoryError(f"gingham is out of memory. {error}") from None
                raise
            for slot, cell in alive.items():
                cell.allocation = values[slot]
            self._tape = Tape()
            if not self._finishes_at_exit:  # Only now, so that it comes before the engine closes.
                self._finishes_at_exit = bool(atexit.register(finish))
            self.programs.raise_owed(MOST_VERDICTS)

    def _undo(self, alive: Mapping[int, Cell], error: Exception) -> None:
        """Older tensors, such as the weights, go back to the values that they had before the tape."""
        for slot, cell in alive.items():
            cell.allocation = self._tape.inputs.get(slot)
            cell.loss = "" if cell.allocation else f"This tensor was never computed. {error}"
        self._tape = Tape()

    def synchronize(self) -> None:
        with self.lock:
            self.flush()
            self.programs.raise_owed()
            if local.opened:
                local.engine().settle()

    def finish(self) -> None:
        """What nobody has read matters only if it holds an error."""
        with self.lock:
            if any(plan.has_guards for plan, *_ in self._tape.steps):
                self.flush()
            self.programs.raise_owed()


def _new_plan(signature: Signature, numbers: Sequence[Any]) -> Plan | None:
    if (plan := rehearse(signature, numbers)) is None:
        return None
    try:
        if plan.operator.rule is None:
            raise NotOnDeviceError
        try_rule(plan, numbers)
    except NotOnDeviceError as error:
        plan.obstacle = str(error) or "gingham has no kernel for it"
    except Exception as error:
        if is_interruption(error):
            raise
        plan.obstacle = gingham_failed(error)
    return plan


recorder = Recorder()


def finish() -> None:
    atexit.unregister(finish)
    if not is_forked():
        recorder.finish()
