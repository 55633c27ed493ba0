"""Has the workers compare an audit's launches with the reference, while the audit goes on to the next.

The reference takes most of an audit's time, and each comparison stands alone. Until a worker has its arrays,
they lie in one ring of host memory, which bounds what they take.

A worker convicts nobody. What does not pass is a **suspect**, which the audit then examines in the usual way.
"""

import hashlib
import threading
from collections import deque
from collections.abc import Sequence
from multiprocessing.pool import AsyncResult
from typing import NamedTuple

from gingham.base.dtypes import U8, Array
from gingham.base.errors import GinghamError
from gingham.base.threads import work_alone
from gingham.checks.oracle import Failure, Oracle, tolerance_for
from gingham.checks.trial import Staging, Trial, bytes_for
from gingham.devices.driver import BuildError, Driver
from gingham.reference.interpreter import Tolerance
from gingham.runtime.compiled_kernel import CompiledKernel
from gingham.runtime.program import Launch
from gingham.runtime.worker_pool import WorkerPool

LARGEST_TRIAL, RING_BYTES = 256 << 20, 512 << 20
"""Sending more to a worker would take longer than comparing it here."""


def is_screenable(launch: Launch) -> bool:
    return bytes_for(launch) <= LARGEST_TRIAL


class Suspect(NamedTuple):
    oracle: Oracle
    copied_by: object
    failure: Failure | None = None
    """None if its worker has failed, which says nothing of the kernel."""
    arrays: bytes = b""
    """A digest of what it read and wrote."""

    def was_a_slip(self, again: Trial) -> bool:
        """Given a trial that has passed. With equal arrays, it was only badly rounded."""
        is_comparable = self.copied_by == again.device.copier.method
        return is_comparable and self.arrays != _digest([*again.inputs, *again.outputs])


Verdict = tuple[Failure, bytes] | None


class Screening(Staging):
    def __init__(
        self, workers: WorkerPool, ring: Staging, driver: Driver, launches: Sequence[Launch]
    ) -> None:
        ring.reserve(driver, RING_BYTES, sum(map(bytes_for, filter(is_screenable, launches))))
        self._workers, self._ring = workers, ring.space(RING_BYTES)
        self._start = self._stop = 0
        self._unsent = deque[tuple[int, threading.Event]]()
        """Each with its start in the ring."""
        self._pending: list[tuple[int, Suspect, AsyncResult[Verdict]]] = []
        self._suspects: dict[int, Suspect] = {}

    def space(self, size: int) -> Array:
        unsent = self._unsent
        while unsent and unsent[0][1].is_set():
            unsent.popleft()
        if not unsent or self._stop + size > RING_BYTES:
            while unsent and unsent[0][0] >= self._stop:
                unsent.popleft()[1].wait()
            self._stop = 0
        self._start, self._stop = self._stop, self._stop + size
        while unsent and self._start <= unsent[0][0] < self._stop:
            unsent.popleft()[1].wait()
        return self._ring[self._start : self._stop]

    def compare(self, trial: Trial, kernel: CompiledKernel) -> None:
        """The trial must be the latest to have been given space."""
        tolerance = tolerance_for(trial.device, kernel, worst_case=False)
        inputs, outputs = ([x.view(U8) for x in xs] for xs in (trial.inputs, trial.outputs))
        verdict, sent = self._workers.lend(_verdict, trial.oracle, inputs, outputs, tolerance)
        self._unsent.append((self._start, sent))
        self._pending.append((trial.launch.number, Suspect(trial.oracle, trial.copied_by), verdict))

    def finish(self) -> dict[int, Suspect]:
        """By the number of the launch."""
        while self._pending:
            number, suspect, verdict = self._pending.pop()
            try:
                if found := verdict.get():
                    self._suspects[number] = suspect._replace(failure=found[0], arrays=found[1])
            except (BuildError, GinghamError):
                self._suspects[number] = suspect
        return self._suspects


def _verdict(
    _: object, oracle: Oracle, read: Sequence[Array], made: Sequence[Array], tolerance: Tolerance
) -> Verdict:
    """The arrays come as bytes, which pickle does not copy."""
    work_alone()
    inputs = [x.view(node.dtype) for x, node in zip(read, oracle.fragment.inputs, strict=True)]
    outputs = [x.view(node.dtype) for x, node in zip(made, oracle.fragment.outputs, strict=True)]
    failure = oracle.compare(inputs, outputs, tolerance)
    return (
        (Failure(failure.text, details=failure.details), _digest([*read, *made]))
        if failure
        else None
    )


def _digest(arrays: Sequence[Array]) -> bytes:
    return b"".join(hashlib.sha256(x.view(U8).data).digest() for x in arrays)
