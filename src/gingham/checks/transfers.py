"""Checks copies to and from the device: the first of each size, and then within a budget.

There is no reference for a copy but another copy. A buffer can be read whole, in small pieces or by
mapping it, and drivers that damage one way seldom damage the others alike. So a copy is wrong if both
other ways disagree with it, and the repair is to use one of those from then on. But if the copy is
right when it is made again, or the damage stays with one word of the device's memory, the fault is the
hardware's, and is not remembered.

Drivers choose their way of copying by a size's magnitude and alignment. Where sizes change at every step, only
the first few that are alike in those two count as new.
"""

import math
import threading
from collections import Counter
from collections.abc import Callable

import numpy as np

from gingham.base.dtypes import U8, Array
from gingham.base.errors import DeviceError, DeviceFullError
from gingham.base.messages import amount
from gingham.base.target import power_of_two_above
from gingham.checks.budget import Budget
from gingham.checks.containment import is_a_bug, note_failed_check
from gingham.checks.memory_test import convict
from gingham.checks.reliability import Reliability
from gingham.devices.driver import Buffer, Driver
from gingham.devices.native import ffi
from gingham.graph.location import current_location
from gingham.runtime.device import Copier
from gingham.runtime.repairs import COPY_REPAIRS, CopyMethod, Repairs
from gingham.runtime.report import finding

MOST_SIZES, MOST_ALIKE, PAGE, LANDING = 4096, 16, 4096, 32 << 20


class CheckedCopier(Copier):
    def __init__(
        self, driver: Driver, repairs: Repairs, reliability: Reliability, strict: bool
    ) -> None:
        super().__init__(driver, repairs.copies)
        self.repairs, self.reliability, self.strict = repairs, reliability, strict
        self.report = reliability.report
        self._lock = threading.Lock()
        self._budget, self._landing = Budget(), np.empty(0, U8)
        self._unchecked: dict[tuple[str, int], int] = {}
        """For each direction and size, how many copies have gone by since the last check."""
        self._alike = Counter[tuple[str, int, int]]()
        self._doubted: tuple[str, int] | None = None
        self._takes_snapshots = False
        """Another thread may be writing to the caller's array, so only a snapshot of it can convict."""

    @property
    def checks_all(self) -> bool:
        return self.reliability.twice

    def write(self, buffer: Buffer, values: Array) -> None:
        self._checked("to", self.driver.write, buffer, values)

    def read(self, buffer: Buffer, values: Array) -> None:
        self._checked("from", self.driver.read, buffer, values)

    def read_again(self, buffer: Buffer, values: Array) -> None:
        """The first trips have tried the other ways of reading, so here two equal reads will do."""
        if self.strict and ("from", values.nbytes) in self._unchecked:
            self.read_unchecked(buffer, values)
            if self._reads_back(buffer, values):
                self.report.counts["copies checked"] += 1
                return
        self.read(buffer, values)

    def check_next_upload(self, size: int) -> None:
        self._doubted = "to", size

    def _checked(
        self, direction: str, move: Callable[..., None], buffer: Buffer, values: Array
    ) -> None:
        kind = (direction, values.nbytes)
        with self._lock:
            is_new = kind not in self._unchecked and self._alike[_class_of(*kind)] < MOST_ALIKE
            due = self.strict or is_new or kind == self._doubted
            if not (checked := due or self._budget.seconds > 0):
                self._unchecked[kind] = self._unchecked.get(kind, 0) + (not self.reliability.twice)
        if is_snapshot := checked and direction == "to" and self._takes_snapshots:
            values = values.copy()
        self.copy(move, buffer, values, self.method)
        if not checked:
            if not self.reliability.twice:
                return
            if self._reads_back(buffer, values):
                self.report.counts["copies checked"] += 1
                return
        with self._lock, self._budget.spending(free=due):
            if len(self._unchecked) > MOST_SIZES:
                self._unchecked.clear()
            try:
                self._verify(kind, move, buffer, values, is_snapshot)
            except Exception as error:
                if not is_a_bug(error):
                    raise
                self.copy(move, buffer, values, self.method)
                note_failed_check(error, self.report)

    def _reads_back(self, buffer: Buffer, values: Array) -> bool:
        """The quickest check, for when every copy gets one. Fresh pages would cost more than it."""
        if self.method != CopyMethod.WHOLE:
            return not self._difference(buffer, values, self.method)
        data = values.reshape(-1).view(U8)
        with self._lock:
            if self._landing.size < min(data.size, LANDING):
                self._landing = self.driver.host_memory(min(power_of_two_above(data.size), LANDING))
            for start in range(0, data.size, LANDING):
                piece = data[start : start + LANDING]
                self.driver.read(buffer, held := self._landing[: piece.size], start)
                if not same_bytes(piece, held):
                    return False
        return True

    def _difference(
        self, buffer: Buffer, values: Array, method: CopyMethod
    ) -> tuple[int, Array] | None:
        """The first element that the device holds differently, and all that it holds."""
        held = np.empty(values.size, values.dtype)
        self.copy(self.driver.read, buffer, held, method)
        ours, theirs = values.reshape(-1).view(U8), held.view(U8)
        return (
            None
            if same_bytes(ours, theirs)
            else (int(np.argmax(ours != theirs)) // values.itemsize, held)
        )

    def _damage(self, buffer: Buffer, values: Array) -> tuple[int, Array] | None:
        """It takes two other ways of reading to outvote a copy: either may be the faulty one."""
        first, second = (method for method in reversed(CopyMethod) if method != self.method)
        return self._difference(buffer, values, first) and self._difference(buffer, values, second)

    def _verify(
        self,
        kind: tuple[str, int],
        move: Callable[..., None],
        buffer: Buffer,
        values: Array,
        is_snapshot: bool,
    ) -> None:
        try:
            damage = self._damage(buffer, values)
        except DeviceFullError:  # Mapping may need room that the copy did not. It stays due.
            if self.strict or self.reliability.twice:
                raise
            return None
        self.report.counts["copies checked"] += 1
        self._alike[_class_of(*kind)] += kind not in self._unchecked
        unchecked, self._unchecked[kind] = self._unchecked.get(kind, 0), 0
        self._doubted = None if kind == self._doubted else self._doubted
        if damage and kind[0] == "to" and not is_snapshot:
            self._takes_snapshots, self._doubted = True, kind
            self.copy(move, buffer, values := values.copy(), self.method)
            damage = self._damage(buffer, values)
        if damage is None:
            return
        place, held = damage
        right, wrong = (values.flat[place], held[place])[:: 1 if kind[0] == "to" else -1]
        here = current_location()
        problem = (
            f"damaged a copy of {amount(values.nbytes)} {kind[0]} the device"
            f"{f' at {here.source}' if here.source else ''}: element {place} should be "
            f"{right}, but is {wrong}"
        )
        note = (
            f" The {unchecked} copies of this size before it went unchecked, and may have "
            "been damaged too."
        ) * bool(unchecked)
        if kind[0] == "to":
            byte = int(np.argmax(values.reshape(-1).view(U8) != held.view(U8)))
            if bad := convict(self.driver, buffer, byte, values.nbytes):
                raise self.reliability.bad_memory([buffer], bad, [here], note)
        self.copy(move, buffer, values, self.method)
        if not self._damage(buffer, values):
            problem += ". The same copy was right when it was made again"
            return self.reliability.note_fault(
                problem, [here], note, "transfer", unchecked_copies=unchecked
            )
        repair = self._change_method(move, buffer, values)
        outcome = (
            "No way of copying works. Update the driver, or use another device."
            if repair == "none"
            else f"Repaired with {repair}."
        )
        text = f"{self.driver.info.name} {problem}. {outcome}{note}"
        self.report.add(
            finding(
                "transfer", [here], repair, text, bytes=values.nbytes, unchecked_copies=unchecked
            )
        )
        if repair == "none":
            raise DeviceError(text)

    def _change_method(self, move: Callable[..., None], buffer: Buffer, values: Array) -> str:
        self._unchecked.clear()
        self._alike.clear()
        for method in CopyMethod:
            if method > self.repairs.copies:
                self.method = method
                self.copy(move, buffer, values, method)
                if not self._damage(buffer, values):
                    self.repairs.copies = method
                    self.repairs.save()
                    return COPY_REPAIRS[method]
        return "none"


def _class_of(direction: str, size: int) -> tuple[str, int, int]:
    return direction, size.bit_length(), math.gcd(size, PAGE)


def same_bytes(a: Array, b: Array) -> bool:
    """By `memcmp`, which is several times as quick as NumPy's comparison."""
    x, y = (ffi.buffer(ffi.from_buffer(z.data), z.nbytes) for z in (a, b))
    return bool(x == y)
