"""A graph as segments that take turns: on the device, on TensorFlow's CPU, and on both.

Placement goes by each operation's type. What only a compilation can show, such as a size that
depends on the data, makes a segment give way to smaller ones around the culprit.
"""

import functools
from collections.abc import Callable, Iterable, Sequence
from typing import Any

from gingham.base.messages import say_once
from gingham.checks.containment import is_a_bug
from gingham.frontends.tensorflow import lists, notices
from gingham.frontends.tensorflow.calls import DeviceSegment
from gingham.frontends.tensorflow.export import ObstacleError
from gingham.frontends.tensorflow.flow import (
    LOOPS,
    chosen_branch,
    flow_of,
    is_call,
    origin,
    regions,
    within,
)
from gingham.frontends.tensorflow.placement import (
    DECOMPOSITIONS,
    Run,
    Side,
    cut_around,
    cut_into_runs,
    is_plumbing,
    is_work,
    why_on_host,
)
from gingham.frontends.tensorflow.private import Graph, Operation, Tensor, tf
from gingham.frontends.tensorflow.replay import GraphContext
from gingham.frontends.tensorflow.segments import Segment, Values, segments_of

Step = Callable[[Values], None]


def value_of(tensor: Tensor, values: Values) -> Any:
    name = origin(tensor).name
    return values[name] if name in values else tf.get_static_value(tensor)


def explain_host_work(ops: Iterable[Operation]) -> None:
    for op in (x for outer in ops for x in within(outer) if not regions(x)):
        if op.type == "TensorListSetItem" and lists.grows_freely(op):
            say_once(
                "a TensorArray with dynamic_size=True stays on TensorFlow's CPU, which also steers "
                "the loop around it. One of a fixed size would be faster."
            )
        elif not is_plumbing(op) and (why := why_on_host(op)):
            notices.operation_stays_on_cpu(op, why, allowed=op.type in DECOMPOSITIONS)


def step_for(side: Side, segment: Segment) -> Step:
    if side == Side.BOTH:
        (op,) = segment.ops
        inner = [Function(x, x.outputs, segment.context.inside(op, x)) for x in regions(op)]
        return functools.partial(_steer, op, inner)
    if side == Side.DEVICE and any(map(is_work, segment.ops)):
        return _DeviceStep(segment)
    explain_host_work(segment.ops)
    assert segment.for_cpu is not None  # Traced now, while a failure can still be made good.
    return segment.on_cpu


def _steps(segments: Sequence[Segment], runs: Sequence[Run]) -> list[Step]:
    return [step_for(run.side, x) for run, x in zip(runs, segments, strict=True)]


class Function:
    def __init__(self, graph: Graph, outputs: Sequence[Tensor], context: GraphContext) -> None:
        self.graph, self.flow, self.context = graph, flow_of(graph, outputs), context
        runs = cut_into_runs(self.flow)
        self.steps = _steps(segments_of(self.flow, runs, outputs, context), runs)

    def __call__(self, arguments: Sequence[Any]) -> list[Any]:
        values = {x.name: value for x, value in zip(self.graph.inputs, arguments, strict=True)}
        for step in self.steps:
            step(values)
        return [value_of(x, values) for x in self.flow.outputs]


class _DeviceStep:
    def __init__(self, segment: Segment) -> None:
        self.segment, self.whole = segment, DeviceSegment(segment)
        self.detours: dict[Operation, list[Step]] = {}
        """By the culprit that they go around."""
        self.settled: list[Step] = []
        """The detour for all shapes, if the very first could not be compiled."""

    def __call__(self, values: Values) -> None:
        if not (steps := self.settled):
            try:
                return self.whole(values)
            except ObstacleError as obstacle:
                steps = self._detour(obstacle) or [functools.partial(self._on_cpu, obstacle)]
        for step in steps:
            step(values)

    def _detour(self, obstacle: ObstacleError) -> list[Step]:
        segment, culprit = self.segment, obstacle.culprit
        if culprit is None:
            return []
        if culprit not in self.detours:
            try:
                runs = cut_around(segment.ops, culprit)
                parts = segments_of(segment.flow, runs, segment.outputs, segment.context)
                self.detours[culprit] = _steps(parts, runs)
            except Exception as error:
                if not is_a_bug(error):
                    raise
                self.detours[culprit] = []
        if not self.whole.versions.compiled:
            self.settled = self.detours[culprit]
        return self.detours[culprit]

    def _on_cpu(self, obstacle: ObstacleError, values: Values) -> None:
        """The notice comes second, since the obstacle may be a mistake that TensorFlow will name."""
        self.segment.on_cpu(values)
        if obstacle.culprit is None:
            what = f"part of {self.segment.context.title}"
            notices.stays_on_cpu(what, obstacle.reason, notices.place_of(self.segment.ops))
        elif not is_plumbing(obstacle.culprit):
            notices.operation_stays_on_cpu(obstacle.culprit, obstacle.reason)


def _steer(op: Operation, inner: Sequence[Function], values: Values) -> None:
    """A call, a loop or a branch."""
    state = [value_of(x, values) for x in op.inputs]
    if is_call(op):
        state = inner[0](state)
    elif op.type in LOOPS:
        while inner[0](state)[0]:
            state = inner[1](state)
    else:
        state = inner[chosen_branch(op, state[0])](state[1:])
    values.update(zip((x.name for x in op.outputs), state, strict=False))
