"""Compares a segment's call on the device with TensorFlow's own CPU kernels.

That finds where gingham's translation, or XLA's idea of an operation, is not TensorFlow's. The CPU works
on copies of the variables and of the random streams.
"""

from __future__ import annotations

import functools
import re
import threading
from collections.abc import Sequence
from typing import Any

import numpy as np

from gingham.base.dtypes import Array
from gingham.checks import agreement, baseline
from gingham.checks.agreement import SECONDS, Verdict
from gingham.checks.baseline import Baseline, Divergence
from gingham.frontends.tensorflow import lists, notices, private, variables
from gingham.frontends.tensorflow.flow import uses, writes
from gingham.frontends.tensorflow.placement import is_numeric
from gingham.frontends.tensorflow.private import Tensor, tf
from gingham.frontends.tensorflow.segments import Segment, Values
from gingham.frontends.tensorflow.versions import Version

SECONDS_TO_LOAD_AN_OPERATION = 2e-4
LACKING = re.compile("NHWC|NDHWC|NCHW|support|implement|No OpKernel", re.IGNORECASE)
"""The CPU calls it an invalid argument when only a GPU has a kernel for a layout."""


class RefusedError(Exception):
    """TensorFlow's CPU raises an error for these arguments."""


def is_affordable(version: Version) -> bool:
    """A long loop is stopped by the clock."""
    overhead = version.operations * SECONDS_TO_LOAD_AN_OPERATION
    return agreement.is_affordable(version.executable, overhead)


def as_array(value: Any, like: Tensor) -> Array:
    if like.dtype != tf.variant:
        return np.asarray(value)
    with private.eagerly():
        return np.asarray(lists.stacked(value, like))


class Comparison:
    """Made before the call's results are stored, while the variables still hold its arguments."""

    def __init__(self, segment: Segment, values: Values, precision: float, patient: bool) -> None:
        self.segment, self.values, self.patient = segment, values, patient
        self.handles = [values[x.name] for x in segment.references]
        self.numeric = [x for x in segment.tensors if is_numeric(x)]
        self.before = list(map(variables.read, variables.distinct(self.handles)))
        self._arguments = [np.asarray(values[x.name]) for x in self.numeric] + self.before
        self.precision = max(precision, baseline.epsilon(np.dtype(np.float32)))

    def _run(self, *arrays: Array) -> list[Array]:
        """From the numeric tensors and the variables, to the outputs and the variables."""
        segment, count = self.segment, len(self.numeric)
        values = self.values | dict(zip((x.name for x in self.numeric), arrays, strict=False))
        copies = list(map(private.new_variable, arrays[count:]))
        streams = [private.new_variable(variables.read(x)) for x in segment.for_cpu.captured_inputs]
        given = [values[x.name] for x in segment.tensors]
        given += [copies[n] for n in variables.numbering(self.handles)]
        with private.time_limit(threading.TIMEOUT_MAX if self.patient else SECONDS):
            outputs = segment.call_on_cpu([*given, *streams])
        return [*map(as_array, outputs, segment.outputs), *map(variables.read, copies)]

    @functools.cached_property
    def _baseline(self) -> Baseline:
        try:
            return agreement.baseline_for(self._run, self._arguments, self.precision)
        except tf.errors.InvalidArgumentError as error:
            if LACKING.search(error.message.partition("Detected at node")[0] or error.message):
                raise
            raise RefusedError from None

    def verdict(self, outputs: Sequence[Any], changed: dict[int, Array]) -> Verdict | None:
        """None if the CPU cannot tell. `changed` has new values by the number of the variable."""
        got = [*map(as_array, outputs, self.segment.outputs)]
        got += [changed.get(n, x) for n, x in enumerate(self.before)]
        olds: list[Array | None] = [*[None] * len(outputs), *self.before]
        try:
            return agreement.judge(got, olds, self._baseline, self.precision, self._divergence)
        except tf.errors.OpError:  # Out of time, or it has no kernel.
            return None

    def _divergence(self, number: int, got: Array, want: Array) -> Divergence:
        segment, (ours, theirs) = self.segment, baseline.worst_pair(got, want)
        if number < len(segment.outputs):
            op, what = segment.outputs[number].op, "a result of"
            while op.type == "Identity":
                op = op.inputs[0].op
        else:
            place = variables.numbering(self.handles).index(number - len(segment.outputs))
            users = [x for x in segment.ops if uses(x, segment.references[place])]
            op, what = max(users, key=writes), "a variable that is updated by"
        message = (
            f'for {what} {op.type} "{op.name}", gingham has {ours} where TensorFlow has {theirs}. '
            "The fault is in gingham's translation, and not in the device. Please report this"
        )
        return Divergence(op.name, notices.source_of([op, *segment.ops]), message)
