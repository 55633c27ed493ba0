"""One call of a segment on the device. Nothing changes until its results are known to count."""

from __future__ import annotations

import math
import weakref
from collections.abc import Sequence
from typing import Any

import numpy as np

from gingham.base.dtypes import Array
from gingham.engine import local
from gingham.engine.comparison import RefusedError
from gingham.frontends.tensorflow import lists, notices, private, variables
from gingham.frontends.tensorflow.comparison import (
    SECONDS_TO_LOAD_AN_OPERATION,
    SegmentComparison,
    as_array,
)
from gingham.frontends.tensorflow.export import ObstacleError, user_of
from gingham.frontends.tensorflow.placement import is_numeric
from gingham.frontends.tensorflow.private import Tensor, tf
from gingham.frontends.tensorflow.segments import Segment, Values
from gingham.frontends.tensorflow.versions import Version, Versions
from gingham.runtime.executable import Executable
from gingham.runtime.memory import Allocation
from gingham.runtime.report import SEGMENTS_COMPARED


class DeviceSegment:
    def __init__(self, segment: Segment) -> None:
        self.segment, self.versions, self.mistranslated = segment, Versions(segment), False
        self._compared = weakref.WeakSet[Executable]()
        self._crossing = {
            n: x for n, x in enumerate(segment.tensors) if is_numeric(x) or private.item_spec(x)
        }

    def __call__(self, values: Values) -> None:
        """An ObstacleError leaves everything as it was."""
        with variables.lock:
            call = None if self.mistranslated else self._start(values)
            guarded = call is not None and call.is_guarded
            if call and not guarded and self._agrees(call, values):
                call.commit(values)
                return
        self.segment.on_cpu(values)
        if guarded:  # And yet TensorFlow has raised nothing.
            why = "in some calls its inputs are so unusual that only TensorFlow can give its answer"
            self._stays_on_cpu(why, notices.place_of(self.segment.ops), allowed=True)

    def _stays_on_cpu(self, why: str, where: str, allowed: bool = False) -> None:
        notices.stays_on_cpu(f"part of {self.segment.context.title}", why, where, allowed)

    def _start(self, values: Values) -> _SegmentCall | None:
        """None if a variable has no value yet."""
        handles = [values[x.name] for x in self.segment.references]
        try:
            for handle in handles:
                if (resident := variables.resident(handle)).type or private.value_type(handle):
                    resident.load(handle)
        except (tf.errors.FailedPreconditionError, tf.errors.NotFoundError):
            return None
        arrays = {}
        for number, x in self._crossing.items():
            try:
                arrays[number] = as_array(values[x.name], x)
            except tf.errors.InvalidArgumentError:
                why = "it takes a TensorArray whose items differ in shape, or have none yet"
                raise ObstacleError(user_of(self.segment, x), why) from None
        return _SegmentCall(self.segment, self.versions.get(arrays, handles), arrays, handles)

    def _agrees(self, call: _SegmentCall, values: Values) -> bool:
        """Unless TensorFlow's CPU clearly does otherwise."""
        engine, version, executable = local.engine(), call.version, call.version.executable
        is_due = executable not in self._compared and engine.device.checked
        if not (is_due or engine.observer.wants_comparison(executable)):
            return True
        cpu = SegmentComparison(self.segment, values, version, call.arguments, call.read)
        overhead = version.operations * SECONDS_TO_LOAD_AN_OPERATION
        is_made = version.comparable and (cpu.is_asked or cpu.is_affordable(overhead))
        try:
            found = cpu.outcome(call.results) if is_made else None
        except RefusedError:
            return False
        self._compared.add(executable)
        call.results = cpu.results or call.results
        if found is None:
            engine.report.not_compared.update([executable.name] * (is_due or is_made))
            return True
        cpu.record(found, SEGMENTS_COMPARED)
        if divergence := found.divergence:
            self._stays_on_cpu(divergence.message, divergence.source and f" at {divergence.source}")
            self.mistranslated = True
        return not divergence


class _SegmentCall:
    def __init__(
        self,
        segment: Segment,
        version: Version,
        arrays: dict[int, Array],
        handles: Sequence[Tensor],
    ) -> None:
        self.segment, self.version, self.engine = segment, version, local.engine()
        self.handles = variables.distinct(handles)
        self.arguments = [
            self.engine.upload(np.ascontiguousarray(x))
            for n, x in arrays.items()
            if n not in version.baked
        ]
        self.arguments += [variables.resident(x).load(x) for x in (*self.handles, *version.state)]
        self.results: Sequence[Allocation] = self.engine.call(version.executable, self.arguments)
        first = len(version.types) - len(version.changed)
        self._changes = {x: n for n, x in enumerate(version.changed, first) if n != version.flag}
        """For each variable that changes, the number of its result."""

    def _fetch(self, results: Sequence[Allocation], number: int) -> Array:
        shape, dtype = self.version.types[number]
        return self.engine.fetch(results[number], dtype, math.prod(shape)).reshape(shape)

    @property
    def is_guarded(self) -> bool:
        return self.version.flag is not None and bool(self._fetch(self.results, self.version.flag))

    def _outputs(self, results: Sequence[Allocation]) -> list[Any]:
        fetched, outputs = (self._fetch(results, n) for n in range(len(results))), []
        for x in self.segment.outputs:
            value = next(fetched)
            if x.dtype == tf.variant:
                with private.eagerly():
                    value = lists.unstacked(value[: next(fetched)], x)
            outputs.append(value)
        return outputs

    def read(self, results: Sequence[Allocation]) -> tuple[list[Any], dict[int, Array]]:
        own = {x: n for x, n in self._changes.items() if x < len(self.handles)}
        return self._outputs(results), {x: self._fetch(results, n) for x, n in own.items()}

    def commit(self, values: Values) -> None:
        every = [*self.handles, *self.version.state]
        for which, number in self._changes.items():
            variables.resident(every[which]).store(self.results[number], self.version.types[number])
        for handle in self.handles:
            if (resident := variables.resident(handle)).shared:
                resident.release(handle, changes=True)
        values.update(
            zip((x.name for x in self.segment.outputs), self._outputs(self.results), strict=True)
        )
