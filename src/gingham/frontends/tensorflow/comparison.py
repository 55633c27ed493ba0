"""Compares a segment's call on the device with TensorFlow's own CPU kernels.

The other checks hold each kernel to the graph. This holds the graph to the program, and so finds
where gingham's translation, or XLA's idea of an operation, is not TensorFlow's. The CPU works on
copies of the variables and of the random streams. Only a clear difference counts.
"""

from __future__ import annotations

import functools
import itertools
import math
import re
import threading
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from gingham.base.dtypes import Array
from gingham.checks import baseline
from gingham.checks.baseline import Baseline, Divergence
from gingham.frontends.tensorflow import lists, notices, private, variables
from gingham.frontends.tensorflow.flow import uses, writes
from gingham.frontends.tensorflow.placement import is_numeric
from gingham.frontends.tensorflow.private import Tensor, tf
from gingham.frontends.tensorflow.segments import Segment, Values
from gingham.frontends.tensorflow.versions import Version

SECONDS = 4
"""For one run on the CPU."""
CPU_FLOPS, SECONDS_TO_LOAD_AN_OPERATION, MOST_BYTES = 3e10, 2e-4, 1 << 30
PERTURBATIONS = (1, 1, 4, 16, 64, 64)
"""In last bits of float32. They grow, until a tie that the device broke otherwise shows as one."""
NEGLIGIBLE = 1e-6
"""What is left of a sum that cancels, where the CPU has exactly zero."""
AFTER_MAGNIFYING = 0.05
"""The tolerance once a weight has taken another step, since the same call may go on to use it."""
LACKING = re.compile("NHWC|NDHWC|NCHW|support|implement|No OpKernel", re.IGNORECASE)
"""The CPU calls it an invalid argument when only a GPU has a kernel for a layout."""


class Verdict(NamedTuple):
    distance: float = 0.0
    """The largest among the results that agree, for their size."""
    divergence: Divergence | None = None


class RefusedError(Exception):
    """TensorFlow's CPU raises an error for these arguments."""


def is_affordable(version: Version) -> bool:
    """A loop counts once here, and is stopped by the clock."""
    program = version.executable.program
    work = sum(x.kernel.work for x in program.launches)
    size = version.executable.bytes_needed + sum(x.nbytes for x in program.parameters)
    seconds = work / CPU_FLOPS + version.operations * SECONDS_TO_LOAD_AN_OPERATION
    return seconds <= SECONDS and size <= MOST_BYTES


def as_array(value: Any, like: Tensor) -> Array:
    if like.dtype != tf.variant:
        return np.asarray(value)
    with private.eagerly():
        return np.asarray(lists.stacked(value, like))


@dataclass
class _Pair:
    """A result on the device and on the CPU. A variable also has the value that it started from."""

    got: Array
    want: Array
    old: Array | None

    @property
    def distance(self) -> float:
        return baseline.distance_of(self.got, self.want)

    def allowance(self, share: float) -> float:
        """A variable is judged by its step, which may be far smaller than it."""
        if not (epsilon := baseline.epsilon(self.want.dtype)):
            return 0
        size = baseline.norm(self.want)
        step = size if self.old is None else min(size, baseline.distance_of(self.want, self.old))
        return share * step + 4 * epsilon * size + NEGLIGIBLE * math.sqrt(self.want.size)


def _excuse_magnified(pairs: Sequence[_Pair], share: float) -> bool:
    """Drops the differences that an optimizer has made out of rounding, and says if there were any.

    Where a gradient's terms cancel, what is left depends on their order, which no perturbation
    changes. Adam then scales it up to a full step. Its moments show such places: they have the
    weight's shape, and there they differ by much of their own size, yet by a negligible amount.
    """
    changed = [x for x in pairs if x.old is not None and 0 < x.distance < math.inf]
    agree = [x.distance <= x.allowance(share) for x in changed]
    excused = False
    for weight in (x for x, fine in zip(changed, agree, strict=True) if not fine):
        before = weight.distance
        for moment in itertools.compress(changed, agree):
            if moment.want.shape == weight.want.shape:
                is_noise = np.abs(moment.got - moment.want) > share * np.abs(moment.want)
                weight.got = np.where(is_noise, weight.want, weight.got)
        excused |= weight.distance < before
    return excused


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
        # Where half precision is in use, its own last bit is already more than the largest of these.
        sizes = [max(x * baseline.epsilon(np.dtype("f4")), self.precision) for x in PERTURBATIONS]
        try:
            return Baseline(self._run, self._arguments, sizes)
        except tf.errors.InvalidArgumentError as error:
            if LACKING.search(error.message.partition("Detected at node")[0] or error.message):
                raise
            raise RefusedError from None

    def verdict(self, outputs: Sequence[Any], changed: dict[int, Array]) -> Verdict | None:
        """None if the CPU cannot tell. `changed` has new values by the number of the variable."""
        got = [*map(as_array, outputs, self.segment.outputs)]
        got += [changed.get(n, x) for n, x in enumerate(self.before)]
        olds: list[Array | None] = [*[None] * len(outputs), *self.before]
        share, largest = max(baseline.TOLERANCE, 8 * self.precision), 0.0
        try:
            pairs = list(map(_Pair, got, self._baseline.results, olds))
            if _excuse_magnified(pairs, share):
                share = max(share, AFTER_MAGNIFYING)
            for n, pair in enumerate(pairs):
                if not (distance := pair.distance):
                    continue
                if distance <= pair.allowance(share):
                    largest = max(largest, distance / max(baseline.norm(pair.want), distance))
                elif not self._baseline.explains(n, distance):
                    if self._takes_nan:  # How far a NaN spreads differs even between CPUs.
                        return None
                    return Verdict(largest, self._divergence(n, pair.got, pair.want))
        except tf.errors.OpError:  # Out of time, or it has no kernel.
            return None
        return Verdict(largest)

    @property
    def _takes_nan(self) -> bool:
        return any(baseline.epsilon(x.dtype) and np.isnan(x).any() for x in self._arguments)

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
