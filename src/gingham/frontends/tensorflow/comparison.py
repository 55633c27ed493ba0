"""Compares a segment's call on the device with TensorFlow's own CPU kernels.

XLA's idea of an operation is not always TensorFlow's. The CPU works on copies of the variables and of the
random streams.
"""

import functools
import re
import threading
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from gingham.base.dtypes import F32, Array
from gingham.checks import agreement
from gingham.checks.agreement import Agreement, Divergence
from gingham.checks.baseline import Baseline, epsilon
from gingham.engine import local
from gingham.engine.comparison import SECONDS, Comparison, RefusedError, mistranslation
from gingham.frontends.tensorflow import lists, notices, private, variables
from gingham.frontends.tensorflow.flow import uses, writes
from gingham.frontends.tensorflow.placement import is_numeric
from gingham.frontends.tensorflow.private import Tensor, tf
from gingham.frontends.tensorflow.segments import Segment, Values
from gingham.frontends.tensorflow.versions import Version
from gingham.runtime.memory import Allocation

SECONDS_TO_LOAD_AN_OPERATION = 2e-4
LACKING = re.compile("NHWC|NDHWC|NCHW|support|implement|No OpKernel", re.IGNORECASE)
"""The CPU calls it an invalid argument when only a GPU has a kernel for a layout."""


def as_array(value: Any, like: Tensor) -> Array:
    if like.dtype != tf.variant:
        return np.asarray(value)
    with private.eagerly():
        return np.asarray(lists.stacked(value, like))


class SegmentComparison(Comparison):
    """Made before the call's results are stored, while the variables still hold its arguments."""

    def __init__(
        self,
        segment: Segment,
        values: Values,
        version: Version,
        arguments: Sequence[Allocation],
        read: Callable[[Sequence[Allocation]], tuple[list[Any], dict[int, Array]]],
    ) -> None:
        """`read` gives the outputs, and new values by the number of the variable."""
        super().__init__(local.engine(), version.executable, arguments)
        self.segment, self.values, self._read = segment, values, read
        self.handles = [values[x.name] for x in segment.references]
        self.numeric = [x for x in segment.tensors if is_numeric(x)]
        self.precision = max(version.precision, epsilon(F32))

    @functools.cached_property
    def _before(self) -> list[Array]:
        return list(map(variables.read, variables.distinct(self.handles)))

    def _run(self, *arrays: Array) -> list[Array]:
        """From the numeric tensors and the variables, to the outputs and the variables."""
        segment, count = self.segment, len(self.numeric)
        values = self.values | dict(zip((x.name for x in self.numeric), arrays, strict=False))
        copies = list(map(private.new_variable, arrays[count:]))
        streams = [private.new_variable(variables.read(x)) for x in segment.for_cpu.captured_inputs]
        given = [values[x.name] for x in segment.tensors]
        given += [copies[n] for n in variables.numbering(self.handles)]
        with private.time_limit(threading.TIMEOUT_MAX if self.is_asked else SECONDS):
            outputs = segment.call_on_cpu([*given, *streams])
        return [*map(as_array, outputs, segment.outputs), *map(variables.read, copies)]

    @functools.cached_property
    def _baseline(self) -> Baseline:
        given = [np.asarray(self.values[x.name]) for x in self.numeric] + self._before
        try:
            return agreement.baseline_for(self._run, given, self.precision)
        except tf.errors.InvalidArgumentError as error:
            if LACKING.search(error.message.partition("Detected at node")[0] or error.message):
                raise
            raise RefusedError from None

    def judge(self, results: Sequence[Allocation]) -> Agreement | None:
        outputs, changed = self._read(results)
        got = [*map(as_array, outputs, self.segment.outputs)]
        got += [changed.get(n, x) for n, x in enumerate(self._before)]
        olds: list[Array | None] = [*[None] * len(outputs), *self._before]
        try:
            return agreement.of_step(got, olds, self._baseline, self.precision, self._divergence)
        except tf.errors.OpError:  # Out of time, or it has no kernel.
            return None

    def _divergence(self, number: int, ours: str, theirs: str) -> Divergence:
        segment = self.segment
        if number < len(segment.outputs):
            op, what = segment.outputs[number].op, "a result of"
            while op.type == "Identity":
                op = op.inputs[0].op
        else:
            place = variables.numbering(self.handles).index(number - len(segment.outputs))
            users = [x for x in segment.ops if uses(x, segment.references[place])]
            op, what = max(users, key=writes), "a variable that is updated by"
        message = f'for {what} {op.type} "{op.name}", {mistranslation("TensorFlow", ours, theirs)}'
        return Divergence(op.name, notices.source_of([op, *segment.ops]), message)
