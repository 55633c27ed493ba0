"""The operations that have been recorded and have not run yet.

Each storage that they use has a slot. The tape holds the values that it starts from, and holds its storages
only weakly. Those that the script has dropped are never stored, which is what lets a whole step fuse.

An operation that fails is struck out, with whatever depends on it. A new tensor among those is **lost**, and
an older one keeps the value that it had. All the rest still runs, as it would have in eager torch.

Whatever small objects a tape keeps bring on Python's next full collection, which walks all of torch and can
take most of a second. So its steps lie in flat lists, and it lets go of its references to dead cells.
"""

import itertools
import weakref
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, NamedTuple

from gingham.frontends.pytorch import native, private
from gingham.frontends.pytorch.compiling.plans import Plan
from gingham.frontends.pytorch.compiling.traces import Trace, Work, by_step
from gingham.frontends.pytorch.recording import mirrors
from gingham.frontends.pytorch.recording.authors import Authorship
from gingham.frontends.pytorch.recording.places import Repeat, Site
from gingham.frontends.pytorch.storage import Cell
from gingham.runtime.memory import Allocation


class TapeStep(NamedTuple):
    plan: Plan
    slots: tuple[int, ...]
    site: Site
    is_guarded: bool
    by: Authorship
    numbers: list[Any]


class Bookmark(NamedTuple):
    """A point on a tape, and the only cells that the steps after it may use."""

    steps: int
    numbers: int
    slots: int
    places: list[int]
    """Each cell's slot. For one that has yet to join, the first mention of it, counted from the end."""
    values: dict[int, int]
    """By the identity of their allocations, the first mentions of those."""


class Excerpt(NamedTuple):
    """The steps after a position, in a form that can follow an equal one. Cells go by their numbers there."""

    fields: list[Any]
    numbers: list[Any]
    slots: range
    """Those that it adds."""
    joining: dict[int, int]
    """For some of those slots, the cell that brings an input to it."""
    written: dict[int, None]
    changed: list[int]
    """The cells that it writes."""


FIELDS = len(TapeStep._fields) - 1
_add = native.function("add")
DEAD = type(None)
"""It gives None when it is called, as a reference to a dead cell does."""
native.supply(dead=DEAD, sequence_number=private.sequence_number)


class Tape:
    def __init__(self, nodes: list[Any]) -> None:
        """It keeps those of `Sites` up to date."""
        self._nodes = nodes
        self._fields: list[Any] = []
        """Of one step after another, but for their numbers."""
        self._numbers: list[Any] = []
        self.site: Site | None = None
        self.by: Authorship | None = None
        """Those of its last step."""
        self.inputs: dict[int, Allocation] = {}
        self.mark = object()
        """What its cells hold, since they must not keep its inputs alive."""
        self._cells: list[Callable[[], Any]] = []
        """Weak references, by slot."""
        self._written: dict[int, None] = {}
        self._scaled: set[int] = set()
        self.seen: dict[bytes, Repeat] = {}
        """See `repeats`."""

    def __len__(self) -> int:
        return len(self._fields) // FIELDS

    def _columns(self) -> list[list[Any]]:
        return [self._fields[n::FIELDS] for n in range(FIELDS)]

    def steps(self) -> list[TapeStep]:
        columns = self._columns()
        return list(map(TapeStep, *columns, by_step(columns[0], self._numbers)))

    def _alive(self, slots: Iterable[int]) -> dict[int, Cell]:
        """Without those that the script has dropped, or has given a whole new value."""
        refs, mark = self._cells, self.mark
        return {n: x for n in slots if (x := refs[n]()) and x.tape is mark and x.slot == n}

    def add(
        self,
        plan: Plan,
        cells: list[Cell],
        numbers: list[Any],
        site: Site,
        is_guarded: bool,
        by: Authorship,
        is_scaled: bool,
    ) -> list[Any]:
        """Returns the new tensors."""
        known = [x.mirror for x in cells] if plan.is_mirrored else None
        results: list[Any] = _add(self, plan, cells, numbers, site, is_guarded, by, is_scaled)
        if known is not None:
            slots = self._fields[1 - FIELDS]
            derived = mirrors.derive(plan, known, slots, numbers)
            for slot, mirror in zip(plan.written(slots), derived, strict=False):
                self._cells[slot]().mirror = mirror
        return results

    def fingerprint(self) -> int:
        return hash((self.site, *self._fields[::FIELDS]))

    def position(self, cells: Sequence[Cell]) -> Bookmark | None:
        """None unless each has a value here, which is its own."""
        mark, places, values = self.mark, list[int](), dict[int, int]()
        for n, cell in enumerate(cells):
            if cell.loss or not (cell.tape is mark or cell.allocation):
                return None
            if cell.tape is mark:
                places.append(cell.slot)
            elif cells[first := values.setdefault(id(cell.allocation), n)] is cell:
                places.append(first - len(cells))
            else:
                return None
        return Bookmark(len(self), len(self._numbers), len(self._cells), places, values)

    def excerpt(self, start: Bookmark) -> Excerpt | None:
        """None if the steps since then have used any other cell."""
        fields, slots = self._fields[FIELDS * start.steps :], range(start.slots, len(self._cells))
        joining = {x: start.values.get(id(self.inputs[x]), -1) for x in slots if x in self.inputs}
        cells = {x: n for n, x in enumerate(start.places) if x >= 0} | joining
        steps = list(zip(fields[::FIELDS], fields[1::FIELDS], strict=True))
        if not steps or any(cells.get(x, x - start.slots) < 0 for _, used in steps for x in used):
            return None
        written = dict.fromkeys(x for plan, used in steps for x in plan.written(used))
        changed = [cells[x] for x in written if x in cells]
        return Excerpt(fields, self._numbers[start.numbers :], slots, joining, written, changed)

    def extend(
        self,
        excerpt: Excerpt,
        cells: Sequence[Cell],
        results: Mapping[int, Cell],
        by: Authorship,
        is_scaled: bool,
    ) -> None:
        """Of the storages that it makes, the script holds only the `results`."""
        fields, first = excerpt.fields, len(self._fields)
        self._cells += [DEAD] * len(excerpt.slots)
        joining = {slot: cells[n] for slot, n in excerpt.joining.items()}
        self.inputs.update({slot: x.allocation for slot, x in joining.items() if x.allocation})
        for slot, cell in (*joining.items(), *results.items()):
            cell.join(self.mark, slot)
            self._cells[slot] = cell.ref = weakref.ref(cell)
        for n in excerpt.changed:
            cells[n].allocation = cells[n].mirror = None
        self._fields += fields
        self._fields[first + FIELDS - 1 :: FIELDS] = [by] * (len(fields) // FIELDS)
        self._numbers += excerpt.numbers
        self._written.update(excerpt.written)
        self._scaled.update(excerpt.written if is_scaled else ())
        self.site, self.by = fields[2 - FIELDS], by

    def work(self) -> Work:
        plans, slots, sites, guarded, _ = map(tuple, self._columns())
        outputs = tuple(self._alive(self._written))
        trace = Trace(plans, slots, guarded, tuple(self.inputs), outputs, frozenset(self._scaled))
        return Work(trace, self._numbers, tuple([x.place for x in sites]))

    def advance(self, count: int, values: Mapping[int, Allocation]) -> None:
        """Its first steps have run, and have made these values."""
        self.inputs.update(values)
        if count == len(self):  # All else that it wrote is dead.
            self._written = dict.fromkeys(values)
        self._keep(self.steps()[count:] if count < len(self) else [])

    def strike(self, number: int, why: str) -> None:
        """A backward pass goes whole, since its gradients need not depend on the loss's value."""
        steps = self.steps()
        failed, kept, valued = steps[number].by, [], set(self.inputs)
        spoilt: set[int] = set()
        for at, step in enumerate(steps):
            plan, slots, _, _, by, _ = step
            written = plan.written(slots)
            # An older tensor can still be updated in place, from the value that it has kept.
            read = set(slots[plan.ignores_first : len(plan.operands)]) - (valued & set(written))
            is_due = by is failed or (at > number and by.author is failed.author)
            if at == number or read & spoilt or (by.is_backward and is_due):
                spoilt.update(written)
            else:
                kept.append(step)
                valued.update(written)
                spoilt.difference_update(written if plan.ignores_first else ())
        self._spoil(spoilt, valued, why)
        self._keep(kept)

    def abandon(self, why: str) -> None:
        self._spoil(set(self._written), set(self.inputs), why)
        self._keep([])

    def _spoil(self, slots: set[int], valued: set[int], why: str) -> None:
        for cell in self._alive(slots).values():
            cell.spoil(None if cell.slot in valued else why)

    def _keep(self, steps: list[TapeStep]) -> None:
        """Cells that these do not write get their values, and leave the tape."""
        pending = dict.fromkeys(x for step in steps for x in step.plan.written(step.slots))
        mark = object()
        for slot, cell in self._alive(self._written).items():
            if slot not in pending:
                cell.receive(self.inputs.get(slot))
        used = set(itertools.chain.from_iterable(x.slots for x in steps))
        self.inputs = {x: self.inputs[x] for x in sorted(used) if x in self.inputs}
        for cell in self._alive([*self.inputs, *pending]).values():
            cell.join(mark, cell.slot)
        self._fields = [x for step in steps for x in step[:FIELDS]]
        self._numbers = [x for step in steps for x in step.numbers]
        self._written, self.mark = pending, mark

    def dead_bytes(self) -> int:
        """Of the inputs that only the tape still holds."""
        alive = self._alive(self.inputs)
        return sum(x.capacity for slot, x in self.inputs.items() if slot not in alive)

    def first_too_large(self, room: int, largest: int) -> int | None:
        """The step at which eager torch would have run out of memory, if any."""
        steps = self.steps()
        last = {slot: at for at, step in enumerate(steps) for slot in step.slots}
        room, sizes, alive = room + self.dead_bytes(), dict[int, int](), self._alive(last)
        for at, (plan, slots, *_) in enumerate(steps):
            for slot, layout in zip(slots, plan.layouts, strict=True):
                if slot not in self.inputs and slot not in sizes:
                    sizes[slot], room = layout.nbytes, room - layout.nbytes
                    if room < 0 or layout.nbytes > largest:
                        return at
            room += sum(sizes.get(x, 0) for x in set(slots) if last[x] == at and x not in alive)
        return None
