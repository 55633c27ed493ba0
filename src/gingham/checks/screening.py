"""Has the workers compare an audit's launches with the reference, while the audit goes on to the next.

The reference takes most of an audit's time, and each comparison stands alone. Those under way keep their arrays
in one ring of host memory, which bounds what they take.

A worker convicts nobody. What does not pass is a **suspect**, which the audit then examines in the usual way.
"""

import hashlib
from collections import deque
from collections.abc import Sequence
from dataclasses import replace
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
    failure: Failure
    oracle: Oracle
    arrays: bytes
    """A digest of what it read and wrote."""
    copied_by: object

    def was_a_slip(self, again: Trial) -> bool:
        """Given a trial that has passed. With equal arrays, it was only badly rounded."""
        return self.copied_by == again.device.copier.method and self.arrays != _digest(again)


class _Pending(NamedTuple):
    trial: Trial
    tolerance: Tolerance
    start: int
    passes: "AsyncResult[bool]"


class Screening(Staging):
    def __init__(
        self, workers: WorkerPool, ring: Staging, driver: Driver, launches: Sequence[Launch]
    ) -> None:
        ring.reserve(driver, RING_BYTES, sum(map(bytes_for, filter(is_screenable, launches))))
        self._workers, self._pending = workers, deque[_Pending]()
        self._ring, self._start, self._stop = ring.space(RING_BYTES), 0, 0
        self._suspects: dict[int, Suspect] = {}

    def space(self, size: int) -> Array:
        pending = self._pending
        while pending and pending[0].passes.ready():
            self._collect()
        if not pending or self._stop + size > RING_BYTES:
            while pending and pending[0].start >= self._stop:
                self._collect()
            self._stop = 0
        self._start, self._stop = self._stop, self._stop + size
        while pending and self._start <= pending[0].start < self._stop:
            self._collect()
        return self._ring[self._start : self._stop]

    def compare(self, trial: Trial, kernel: CompiledKernel) -> None:
        """The trial must be the latest to have been given space."""
        tolerance = tolerance_for(trial.device, kernel, worst_case=False)
        inputs, outputs = ([x.view(U8) for x in xs] for xs in (trial.inputs, trial.outputs))
        passes = self._workers.start(_passes, trial.oracle, inputs, outputs, tolerance)
        self._pending.append(_Pending(trial, tolerance, self._start, passes))

    def _collect(self) -> None:
        trial, tolerance, _, passes = self._pending.popleft()
        try:
            if passes.get():
                return
        except (BuildError, GinghamError):
            pass  # The worker has failed, which says nothing of the kernel.
        if failure := trial.oracle.compare(trial.inputs, trial.outputs, tolerance):
            self._suspects[trial.launch.number] = Suspect(
                replace(failure, inputs=()), trial.oracle, _digest(trial), trial.copied_by
            )

    def finish(self) -> dict[int, Suspect]:
        """By the number of the launch."""
        while self._pending:
            self._collect()
        return self._suspects


def _passes(
    _: object, oracle: Oracle, read: Sequence[Array], made: Sequence[Array], tolerance: Tolerance
) -> bool:
    """The arrays come as bytes, which pickle does not copy."""
    work_alone()
    inputs = [x.view(node.dtype) for x, node in zip(read, oracle.fragment.inputs, strict=True)]
    outputs = [x.view(node.dtype) for x, node in zip(made, oracle.fragment.outputs, strict=True)]
    return oracle.compare(inputs, outputs, tolerance) is None


def _digest(trial: Trial) -> bytes:
    return b"".join(
        hashlib.sha256(x.view(U8).data).digest() for x in (*trial.inputs, *trial.outputs)
    )
