"""Runs one kernel alone, on its real inputs, and compares it with the reference.

The kernel writes its real outputs, filled with poison first, so a trial that passes has done the
launch's work. Its inputs may be the user's arrays, and are only read. Made-up numbers, which settle
whether a long sum is wrong or merely badly rounded, go into buffers that the trial has to itself.
"""

from __future__ import annotations

import contextlib
import itertools
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np

from gingham.base.dtypes import BOOL, U8, Array, DType, is_float
from gingham.base.errors import DeviceError
from gingham.base.threads import in_shares
from gingham.checks import sampling
from gingham.checks.repairs import Journal
from gingham.checks.transfers import same_bytes
from gingham.devices.driver import Buffer, Driver, Start
from gingham.graph.fragment import Part, in_place
from gingham.graph.nodes import Contract, Node, Reduce, Scatter
from gingham.kernels import own_math
from gingham.reference.interpreter import Grid, Interpreter, Tolerance, blocks
from gingham.runtime.building import Kernel
from gingham.runtime.memory import GUARD, capacity_for
from gingham.runtime.plan import Launch
from gingham.runtime.runner import ATTEMPTS, Runner

SHOWN, PLOTTED, BANDS = 3, 40, 48
WORTH_PINNING = 1 << 30


def poison_for(dtype: DType) -> int:
    """A byte that makes NaN of any float, and an unlikely integer."""
    return 0xFF if is_float(dtype) else 0xA5


@dataclass(frozen=True)
class Failure:
    text: str
    """Completes "The kernel ..."."""
    node: Node | None = None
    unfinished: bool = False
    details: dict[str, Any] = field(default_factory=dict)
    inputs: Sequence[Array] = ()
    """Valid until the next trial."""


def _room_for(launch: Launch) -> list[int]:
    """Bytes for a second look at an input, for each input, and for each output with its guard."""
    sizes = [held.nbytes for held in launch.inputs]
    return [
        max(sizes, default=0),
        *sizes,
        *(held.nbytes + GUARD for held in launch.outputs),
    ]


def _starts(sizes: Sequence[int]) -> list[int]:
    return list(itertools.accumulate(((size + 63) & ~63 for size in sizes), initial=0))


class Staging:
    """Host memory that one trial after another reuses. Fresh pages would cost more than the copies."""

    def __init__(self) -> None:
        self._bytes = np.empty(0, U8)

    def reserve(self, driver: Driver, launches: Sequence[Launch]) -> None:
        """Pinning memory is slow, and pays only if it is used many times."""
        totals = [_starts(_room_for(launch))[-1] for launch in launches]
        size = max(totals, default=0)
        if sum(totals) > max(8 * size, WORTH_PINNING) and size <= driver.info.target.buffer_bytes:
            with contextlib.suppress(MemoryError):
                self._bytes = driver.host_memory(size)

    def carve(self, launch: Launch) -> list[Array]:
        starts = _starts(sizes := _room_for(launch))
        if starts[-1] > self._bytes.size:
            self._bytes = np.empty(starts[-1], U8)
        return [
            self._bytes[start : start + size] for start, size in zip(starts, sizes, strict=False)
        ]


class Trial:
    def __init__(
        self,
        runner: Runner,
        launch: Launch,
        allowed: int,
        staging: Staging,
        journal: Journal,
        random: np.random.Generator,
        familiar: bool = False,
        table: Sequence[Buffer] | None = None,
    ) -> None:
        """`allowed` bounds the reference's work. A `familiar` kernel is known to leave its inputs alone."""
        self.runner, self.launch, self.familiar = runner, launch, familiar
        self.fragment, self.device = launch.fragment, runner.device
        self.table = runner.table if table is None else table
        self.allowed, self.journal, self.random = allowed, journal, random
        self.lost_launches = self.peak = 0
        self._seed = random.integers(1 << 62)
        self._spare, *space = staging.carve(launch)
        self.inputs = [
            data.view(held.dtype) for data, held in zip(space, launch.inputs, strict=False)
        ]
        self._written = space[len(self.inputs) :]
        self.outputs = [
            data[:-GUARD].view(held.dtype)
            for data, held in zip(self._written, launch.outputs, strict=True)
        ]
        self._overwritten = {held.slot for held in launch.outputs}
        self._disturbed: set[int] = set()
        """Slots that a kernel has written over, in place or by mistake."""
        for held, values in zip(launch.inputs, self.inputs, strict=True):
            self.device.copier.read(self.table[held.slot], values)

    def attempt(self, kernel: Kernel, again: bool = False) -> Failure | None:
        """On success the outputs hold the kernel's results.

        Trying `again`, it first runs on other numbers. Otherwise a kernel that lacks a barrier
        could find the right values still lying in local memory.
        """
        if again:
            self._on_whole_numbers(lambda other: other.run(kernel))
        if failure := self.run(kernel) or self._stray_writes():
            return failure
        failure = self._compare(kernel, worst_case=False)
        has_sums = any(
            isinstance(node.op, Contract | Reduce | Scatter) for node in self.fragment.nodes
        )
        if not (failure and has_sums) or self._compare(kernel, worst_case=True):
            return failure
        # Rounding errors that all lean one way can explain this. Small whole numbers have none.
        if self._on_whole_numbers(lambda x: x.run(kernel) or x._compare(kernel, worst_case=True)):
            return failure
        first = [data.copy() for data in self._written]
        return self.run(kernel) or (None if all(map(same_bytes, first, self._written)) else failure)

    def _on_whole_numbers(self, test: Callable[[Trial], Failure | None]) -> Failure | None:
        """Floats are from 1 to 3. Integers may be addresses, and stay. With no room, it passes."""
        device, private = self.device, {}
        try:
            for held in (*self.launch.inputs, *self.launch.outputs):
                if held.slot not in private:
                    private[held.slot] = device.pool.take(capacity_for(held.nbytes))
            for held, values in zip(self.launch.inputs, self.inputs, strict=True):
                if is_float(held.dtype):
                    values = self.random.integers(1, 4, held.size, np.int8).astype(held.dtype)
                device.copier.write(private[held.slot].buffer, values)
            table = [private[n].buffer if n in private else None for n in range(len(self.table))]
            given = self.runner, self.launch, self.allowed, Staging(), self.journal, self.random
            return test(Trial(*given, table=table))
        except MemoryError:
            device.status.reset()
            return None
        finally:
            device.driver.finish()  # Before the buffers go back to the pool.

    def _start(self, kernel: Kernel) -> Start:
        executable, number = self.runner.executable, self.launch.number
        if executable.kernels[number] is not kernel or self.table is not self.runner.table:
            return executable.bind(self.launch, kernel, self.table)
        start = executable.starts[number] or executable.bind(self.launch, kernel, self.table)
        executable.starts[number] = start
        return start

    def restore(self) -> None:
        """Puts back the inputs that a kernel has written over."""
        self.device.driver.finish()
        for held, values in zip(self.launch.inputs, self.inputs, strict=True):
            if held.slot in self._disturbed:
                self.device.copier.write(self.table[held.slot], values)
                self._disturbed.discard(held.slot)

    def run(self, kernel: Kernel) -> Failure | None:
        """Fills `outputs`, and asks only that the kernel runs to its end."""
        start = self._start(kernel)
        for lost in range(ATTEMPTS):
            self.restore()
            for node, held in zip(self.fragment.outputs, self.launch.outputs, strict=True):
                kept = node.nbytes if in_place(node) else 0
                self.device.driver.fill(
                    self.table[held.slot], poison_for(node.dtype), kept, node.nbytes + GUARD - kept
                )
            self._disturbed |= self._overwritten
            try:
                with self.journal.running(self.fragment.key):
                    start(self.table)
                    self.device.status.expected += 1
                    self.device.driver.finish()
            except DeviceError as error:
                self.device.status.reset()
                return Failure(f"could not be launched ({str(error).partition('. ')[0]})")
            reading = self.device.status.collect()
            if finished := not (reading.lost and kernel.entry.status):
                self.lost_launches += lost
                self.peak = reading.peak
                break
        for held, data in zip(self.launch.outputs, self._written, strict=True):
            self.device.copier.read(self.table[held.slot], data)
        if finished:
            return None
        if (wrong := self._compare(None, worst_case=False)) is None:
            return Failure("never ran its last group", unfinished=True)
        return replace(wrong, text=f"never ran its last group, and {wrong.text}", unfinished=True)

    def _stray_writes(self) -> Failure | None:
        failure = None
        for node, data in zip(self.fragment.outputs, self._written, strict=True):
            if (data[-GUARD:] != poison_for(node.dtype)).any():
                failure = Failure("wrote past the end of its output", node)
        for held, values in zip(self.launch.inputs, self.inputs, strict=True):
            if held.slot not in self._overwritten and not self.familiar:
                self.device.copier.read(self.table[held.slot], after := self._spare[: held.nbytes])
                if not same_bytes(after, values.view(U8)):
                    self._disturbed.add(held.slot)
                    failure = Failure("changed one of its inputs")
        if failure:  # At once, since the input may be the user's.
            self.restore()
        return failure

    def tolerance(self, kernel: Kernel | None, worst_case: bool) -> Tolerance:
        ulps = dict(self.device.foundry.driver.ulps if self.device.foundry else {})
        own = kernel.variant.own if kernel else ()
        return Tolerance(ulps | {x: max(ulps.get(x, 0), own_math.ULPS) for x in own}, worst_case)

    def _compare(self, kernel: Kernel | None, worst_case: bool) -> Failure | None:
        tolerance, inputs = self.tolerance(kernel, worst_case), self.inputs
        actual = dict(zip(self.fragment.outputs, self.outputs, strict=True))
        for part in self.fragment.parts:
            touched = {
                x.node: np.zeros(x.node.size, BOOL) for x in part.outputs if in_place(x.node)
            }
            for grid in self._grids(part, actual):
                expectations = Interpreter(part, inputs, grid, tolerance).expect()
                for (node, *_), expected in zip(part.outputs, expectations, strict=True):
                    addresses, estimate, astray = expected
                    if astray:
                        touched[node][:] = True
                        continue
                    values = _comparable(actual[node]).take(addresses)
                    with np.errstate(all="ignore"):
                        admitted = estimate.admits(values)
                    if not admitted.all():
                        failure = _wrong_values(node, addresses, estimate.value, values, ~admitted)
                        return replace(failure, inputs=inputs)
                    if node in touched:
                        touched[node][addresses] = True
            for node, mask in touched.items():
                before = inputs[self.fragment.inputs.index(node.operands[0])]
                pattern = f"u{before.itemsize}"
                if (
                    changed := np.flatnonzero(
                        (before.view(pattern) != actual[node].view(pattern)) & ~mask
                    )
                ).size:
                    old, new = before[changed], actual[node][changed]
                    return _wrong_values(node, changed, old, new, np.ones(changed.size, BOOL))
        return None

    def _grids(self, part: Part, actual: dict[Node, Array]) -> Iterator[Grid]:
        # The same sample throughout a trial, so that a repair is judged where its kernel failed.
        chosen = sampling.sample(
            part, self.allowed // len(self.fragment.parts), np.random.default_rng(self._seed)
        )
        if not sampling.is_whole(part, chosen):
            extra = (sampling.grids_at(part, x, _conspicuous(actual[x.node])) for x in part.outputs)
            additions = zip(chosen, *itertools.chain(*extra), strict=True)
            chosen = tuple(
                places[0] if len(places[0]) == axis.extent else np.concatenate(places)
                for axis, places in zip(part.axes, additions, strict=False)
            )
        return blocks(part, chosen)


def _comparable(values: Array) -> Array:
    return values.view(U8) if values.dtype == BOOL else values


def _conspicuous(values: Array) -> set[int]:
    """Places worth a look whatever the sample holds: the extremes, a NaN, and any poison left."""
    poison = int.from_bytes([poison_for(values.dtype)] * values.itemsize)
    numbers, patterns = _comparable(values), values.view(f"u{values.itemsize}")

    def best(find: Callable[[Array], Any], array: Array) -> int:
        places = in_shares(lambda share: share.start + int(find(array[share])), array.size)
        return int(places[find(array[places])])

    places = [best(np.argmax, numbers), best(np.argmin, numbers)]
    if not is_float(values.dtype) or np.isnan(values[places[0]]):
        places.append(best(lambda x: np.argmax(x == poison), patterns))
    return set(places)


def _wrong_values(
    node: Node, addresses: Array, expected: Array, actual: Array, is_wrong: Array
) -> Failure:
    """The arrays hold all that was compared."""
    addresses, expected, actual, is_wrong = map(np.ravel, (addresses, expected, actual, is_wrong))

    def some(among: Array, count: int) -> Array:
        places = np.flatnonzero(among)
        steps = np.linspace(0, places.size - 1, min(count, places.size))
        return places.take(np.unique(steps.astype(int)))

    def texts(values: Array) -> list[str]:
        with np.errstate(all="ignore"):
            return list(
                map(str, _comparable(values.astype(U8 if values.dtype == U8 else node.dtype)))
            )

    shown, plotted = some(is_wrong, SHOWN), np.r_[some(~is_wrong, PLOTTED), some(is_wrong, PLOTTED)]
    right, wrong, count = texts(expected[shown]), texts(actual[shown]), min(BANDS, node.size)
    bands = addresses.astype(np.int64) * count // node.size
    details = {
        "elements": addresses[shown].tolist(),
        "expected": right,
        "actual": wrong,
        "size": node.size,
        "samples": list(
            zip(
                texts(expected[plotted]),
                texts(actual[plotted]),
                is_wrong[plotted].tolist(),
                strict=True,
            )
        ),
        "bands": np.transpose(
            [np.bincount(x, minlength=count) for x in (bands, bands[is_wrong])]
        ).tolist(),
    }
    return Failure(
        f"gave {', '.join(wrong)} where {', '.join(right)} is expected", node, details=details
    )
