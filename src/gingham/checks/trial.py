"""Runs one kernel alone, on its real inputs, and compares it with the reference.

The kernel writes its real outputs, filled with poison first, so a trial that passes has done the
launch's work. Its inputs may be the user's arrays, and are only read. Made-up numbers, which settle
whether a long sum is wrong or merely badly rounded, go into buffers that the trial has to itself.

Checking a large download costs several times as much as making it. So downloads of outputs, and of
scratch that the kernel only reads, are checked only before the kernel is blamed.
"""

from __future__ import annotations

import contextlib
import functools
import itertools
from collections.abc import Callable, Sequence
from dataclasses import replace

import numpy as np

from gingham.base.dtypes import U8, Array, is_float
from gingham.base.errors import DeviceError, DeviceLostError
from gingham.checks.memory_test import BadWord, find_bad_word
from gingham.checks.oracle import Failure, Oracle, poison_for, tolerance_for
from gingham.checks.transfers import same_bytes
from gingham.devices.driver import Buffer, Driver
from gingham.graph.nodes import Contract, Reduce, Scatter
from gingham.runtime.compiled_kernel import CompiledKernel
from gingham.runtime.executable import Executable
from gingham.runtime.executor import ATTEMPTS
from gingham.runtime.memory import GUARD, capacity_for
from gingham.runtime.program import Launch, Slot

WORTH_PINNING = 1 << 30
Table = list[Buffer] | dict[Slot, Buffer]
"""A call's own table, or other buffers in the place of those that one launch uses."""


def poison_outputs(driver: Driver, launch: Launch, table: Table) -> None:
    """And their guards. An output in place starts from its input, and keeps that."""
    for array in launch.outputs:
        kept = array.nbytes if array in launch.inputs else 0
        driver.fill(table[array.slot], poison_for(array.dtype), kept, array.nbytes + GUARD - kept)


def _room_for(launch: Launch) -> list[int]:
    """Bytes for a second look at an input, for each input, and for each output with its guard."""
    sizes = [array.nbytes for array in launch.inputs]
    return [max(sizes, default=0), *sizes, *(array.nbytes + GUARD for array in launch.outputs)]


def _starts(sizes: Sequence[int]) -> list[int]:
    return list(itertools.accumulate(((size + 63) & ~63 for size in sizes), initial=0))


def bytes_for(launch: Launch) -> int:
    return _starts(_room_for(launch))[-1]


class Staging:
    """Host memory that one trial after another reuses. Fresh pages would cost more than the copies."""

    def __init__(self) -> None:
        self._bytes, self._is_pinned, self._traffic = np.empty(0, U8), False, 0

    def reserve(self, driver: Driver, size: int, traffic: int) -> None:
        """Pinning memory is slow, and pays only once many times its size pass through it."""
        self._traffic += traffic
        is_ready = self._is_pinned and size <= self._bytes.size
        pays = self._traffic > max(8 * size, WORTH_PINNING)
        if pays and not is_ready and size <= driver.info.target.buffer_bytes:
            with contextlib.suppress(MemoryError):
                self._bytes, self._is_pinned, self._traffic = driver.host_memory(size), True, 0

    def carve(self, launch: Launch) -> list[Array]:
        starts = _starts(sizes := _room_for(launch))
        space = self.space(starts[-1])
        return [space[start : start + size] for start, size in zip(starts, sizes, strict=False)]

    def space(self, size: int) -> Array:
        if size > self._bytes.size:
            self._bytes, self._is_pinned = np.empty(size, U8), False
        return self._bytes


class Trial:
    def __init__(
        self,
        executable: Executable,
        launch: Launch,
        table: Table,
        oracle: Oracle,
        staging: Staging | None = None,
        familiar: bool = False,
        notable: bool = True,
    ) -> None:
        """The queue must be idle. A `familiar` kernel is known to leave its inputs alone.

        A launch that is not `notable` is in one of a loop's middle trips.
        """
        self.executable, self.launch, self.table, self.oracle = executable, launch, table, oracle
        self.fragment, self.device = oracle.fragment, executable.device
        self.familiar, self.notable = familiar, notable
        self.lost_launches = self.peak = 0
        self._spare, *space = (staging or Staging()).carve(launch)
        self.inputs = [
            data.view(array.dtype) for data, array in zip(space, launch.inputs, strict=False)
        ]
        self.written = space[len(self.inputs) :]
        self.outputs = [
            data[:-GUARD].view(array.dtype)
            for data, array in zip(self.written, launch.outputs, strict=True)
        ]
        self._overwritten = {array.slot for array in launch.outputs}
        self._disturbed: set[int] = set()
        """Slots that a kernel has written over, in place or by mistake."""
        self._read_inputs()

    def _read_inputs(self) -> None:
        copier, scratch = self.device.copier, self.executable.program.scratch_of
        self.copied_by, read = copier.method, copier.read if self.notable else copier.read_again
        for array, values in zip(self.launch.inputs, self.inputs, strict=True):
            checked = (
                copier.checks_all or array.slot in self._overwritten or array.slot not in scratch
            )
            (read if checked else copier.read_unchecked)(self.table[array.slot], values)

    def attempt(
        self, kernel: CompiledKernel, again: bool = False, compares: bool = True
    ) -> Failure | None:
        """On success the outputs hold the kernel's results. Unless it `compares` them, the caller must.

        Trying `again`, it first runs on other numbers. Otherwise a kernel that lacks a barrier
        could find the right values still lying in local memory.
        """
        if again:
            self._on_whole_numbers(lambda other: other.run(kernel))
        if (
            failure := self.run(kernel)
            or self._stray_writes()
            or (self._judge(kernel) if compares else None)
        ):
            self._reread_inputs()
            for array, data in zip(self.launch.outputs, self.written, strict=True):
                self.device.copier.read(self.table[array.slot], data)
            if self.device.copier.method != self.copied_by:  # Copies have been repaired since.
                self.restore()
                self._read_inputs()
                return self.attempt(kernel)
        return failure

    def _reread_inputs(self) -> None:
        """One that arrived damaged would make every attempt fail, and so convict a healthy kernel."""
        for array, values in zip(self.launch.inputs, self.inputs, strict=True):
            into = self._spare[: array.nbytes] if array.slot in self._disturbed else values
            self.device.copier.read(self.table[array.slot], into)

    def _judge(self, kernel: CompiledKernel) -> Failure | None:
        failure = self._compare(kernel, worst_case=False)
        has_sums = any(
            isinstance(node.op, Contract | Reduce | Scatter) for node in self.fragment.nodes
        )
        if not (failure and has_sums) or self._compare(kernel, worst_case=True):
            return failure
        # Rounding errors that all lean one way can explain this. Small whole numbers have none.
        if self._on_whole_numbers(lambda x: x.run(kernel) or x._compare(kernel, worst_case=True)):
            return failure
        first = [data.copy() for data in self.written]
        return self.run(kernel) or (None if all(map(same_bytes, first, self.written)) else failure)

    def _on_whole_numbers(self, test: Callable[[Trial], Failure | None]) -> Failure | None:
        """Floats are from 1 to 3. Integers may be addresses, and stay. With no room, it passes."""
        device, private, random = self.device, {}, np.random.default_rng(self.oracle.seed)
        try:
            for array in (*self.launch.inputs, *self.launch.outputs):
                if array.slot not in private:
                    private[array.slot] = device.pool.take_at_least(capacity_for(array.nbytes))
            for array, values in zip(self.launch.inputs, self.inputs, strict=True):
                if is_float(array.dtype):
                    values = random.integers(1, 4, array.size, np.int8).astype(array.dtype)
                device.copier.write(private[array.slot].buffer, values)
            table = {slot: x.buffer for slot, x in private.items()}
            return test(Trial(self.executable, self.launch, table, self.oracle))
        except MemoryError:
            device.status.reset()
            return None
        except BaseException:
            device.has_stray_work = True
            raise

    def _starter(self, kernel: CompiledKernel) -> Callable[[], object]:
        executable, table = self.executable, self.table
        if isinstance(table, dict):
            return functools.partial(executable.bind(self.launch, kernel, table), [])
        if executable.kernels[self.launch.number] is kernel:
            return functools.partial(executable.start_of(self.launch), table)
        return functools.partial(executable.bind(self.launch, kernel), table)

    def bad_output(self) -> tuple[Buffer, BadWord] | None:
        """Tests the memory that the kernel writes, so that it is not blamed for a stuck bit."""
        self._disturbed |= self._overwritten
        for array in self.launch.outputs:
            buffer = self.table[array.slot]
            if bad := find_bad_word(self.device.driver, buffer, array.nbytes + GUARD):
                return buffer, bad
        return None

    def restore(self) -> None:
        """Puts back the inputs that a kernel has written over."""
        self.device.driver.finish()
        for array, values in zip(self.launch.inputs, self.inputs, strict=True):
            if array.slot in self._disturbed:
                self.device.copier.write(self.table[array.slot], values)
                self._disturbed.discard(array.slot)

    def run(self, kernel: CompiledKernel) -> Failure | None:
        """Fills `outputs`, and asks only that the kernel runs to its end."""
        start = self._starter(kernel)
        for lost in range(ATTEMPTS):
            self.restore()
            poison_outputs(self.device.driver, self.launch, self.table)
            self._disturbed |= self._overwritten
            try:
                with self.device.journal.running(self.launch.kernel.watched):
                    start()
                    self.device.status.expect(self.executable.program, self.launch.number)
                    self.device.driver.finish()
            except DeviceLostError:
                raise
            except DeviceError as error:
                self.device.status.reset()
                return Failure(f"could not be launched ({str(error).partition('. ')[0]})")
            reading = self.device.status.collect()
            if finished := not (reading.lost and kernel.entry.status):
                self.lost_launches += lost
                self.peak = reading.peak
                break
        for array, data in zip(self.launch.outputs, self.written, strict=True):
            self.device.copier.read_unchecked(self.table[array.slot], data)
        if finished:
            return None
        if (wrong := self._compare(None, worst_case=False)) is None:
            return Failure("never ran its last group", unfinished=True)
        return replace(wrong, text=f"never ran its last group, and {wrong.text}", unfinished=True)

    def _stray_writes(self) -> Failure | None:
        failure = self.oracle.overrun(self.written)
        for array, values in zip(self.launch.inputs, self.inputs, strict=True):
            if array.slot not in self._overwritten and not self.familiar:
                self.device.copier.read_unchecked(
                    self.table[array.slot], after := self._spare[: array.nbytes]
                )
                if not same_bytes(after, values.view(U8)):
                    self._disturbed.add(array.slot)
                    failure = Failure("changed one of its inputs")
        if failure:  # At once, since the input may be the user's.
            self.restore()
        return failure

    def _compare(self, kernel: CompiledKernel | None, worst_case: bool) -> Failure | None:
        tolerance = tolerance_for(self.device, kernel, worst_case)
        return self.oracle.compare(self.inputs, self.outputs, tolerance)
