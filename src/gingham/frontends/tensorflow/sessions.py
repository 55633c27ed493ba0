"""TensorFlow 1's sessions. Each variable gets an eager copy, which the device treats like any other.

A session holds its own variables, and much of a graph can run only there. So a run is cut into
segments for the device and for the session, and a variable is copied across only when the other
side has a newer value.
"""

import functools
import itertools
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import numpy as np

from gingham.checks.containment import is_a_bug
from gingham.frontends.notices import gingham_failed
from gingham.frontends.tensorflow import notices, private, variables
from gingham.frontends.tensorflow.flow import (
    REF_VARIABLES,
    Flow,
    is_reference,
    origin,
    regions,
    within,
    writes,
)
from gingham.frontends.tensorflow.placement import (
    ASSIGNMENTS,
    Run,
    Side,
    cut_into_runs,
    is_work,
    why_on_host,
)
from gingham.frontends.tensorflow.private import Operation, Tensor, tf
from gingham.frontends.tensorflow.program import Step, explain_host_work, step_for, value_of
from gingham.frontends.tensorflow.replay import GraphContext
from gingham.frontends.tensorflow.segments import Segment, Values, segments_of

VARIABLES = ("VarHandleOp", *REF_VARIABLES)
RunOnCPU = Callable[[Values, Sequence[Tensor], Sequence[Operation]], list[Any]]
"""The session's own way to run: it takes feeds, fetches and targets."""


class EagerCopy:
    """Its graph may be final, so it is read and set through the operations that it came with."""

    def __init__(self, variable: Operation) -> None:
        (tensor,) = variable.outputs
        users = [op for op in tensor.consumers() if not op.control_inputs]
        reads = [op.outputs[0] for op in users if op.type == "ReadVariableOp"]
        self.reader = tensor if variable.type in REF_VARIABLES else next(iter(reads), None)
        self.setter: Operation = next(
            (op for op in users if op.type in ASSIGNMENTS and op.inputs[0] is tensor), None
        )
        self.shared = any("Dataset" in op.type for op in tensor.consumers())
        """An input pipeline reads it, in runs that do not mention it."""
        self.handle: Tensor = None
        self.agreed: int | None = None
        """The copy's count of writes when the two were last equal. None if the session's is newer."""

    @property
    def is_ahead(self) -> bool:
        return self.agreed is not None and self.agreed != variables.resident(self.handle).writes

    def agree(self) -> None:
        self.agreed = variables.resident(self.handle).writes


class SessionRunner:
    def __init__(self) -> None:
        self.context = GraphContext("session", {})
        self.copies: dict[Operation, EagerCopy] = {}
        self._flows: dict[object, Flow] = {}
        self._programs: dict[Flow, list[Step] | None] = {}
        self._uses: dict[Flow, dict[Operation, bool]] = {}

    def _flow(
        self, feeds: Iterable[str], fetches: Sequence[Tensor], targets: Sequence[Operation]
    ) -> Flow:
        key = (frozenset(feeds), *(x.name for x in fetches), *targets)
        return self._flows.get(key) or self._flows.setdefault(key, Flow(key[0], fetches, targets))

    def run(
        self,
        on_cpu: RunOnCPU,
        feeds: Values,
        fetches: Sequence[Tensor],
        targets: Sequence[Operation],
    ) -> list[Any]:
        flow = self._flow(feeds, fetches, targets)
        if flow not in self._programs:
            self._programs[flow] = self._plan(flow)
        values = feeds | {RUN: on_cpu}
        if (steps := self._programs[flow]) is None or not self._pull(flow, values):
            return self._on_cpu(on_cpu, feeds, fetches, targets)
        for step in steps:
            step(values)
        return [np.array(_current(x, values))[()] for x in fetches]

    # Keeping the copies and the session's own variables in step

    def _variables(self, flow: Flow) -> dict[Operation, bool]:
        """Those that it uses, and whether it may change them."""
        if flow not in self._uses:
            uses = {op: False for op in flow.before if op.type in VARIABLES}
            for op in filter(writes, flow.before):
                sources = (_variable_behind(x) for x in op.inputs if is_reference(x))
                uses |= {x: True for x in sources if x in uses}
            self._uses[flow] = uses
        return self._uses[flow]

    def _pull(self, flow: Flow, values: Values) -> bool:
        """False if a variable has no value yet."""
        with variables.lock:
            copies = {op: self.copies[op] for op in self._variables(flow)}
            if behind := [x for x in copies.values() if x.agreed is None]:
                try:
                    current = values[RUN]({}, [x.reader for x in behind], [])
                except (tf.errors.FailedPreconditionError, tf.errors.NotFoundError):
                    return False
                for copy, value in zip(behind, current, strict=True):
                    copy.handle = private.new_variable(value)
                    copy.agree()
            values.update({op.outputs[0].name: copy.handle for op, copy in copies.items()})
        return True

    def push(self, on_cpu: RunOnCPU, uses: dict[Operation, bool]) -> None:
        with variables.lock:
            copies = {op: x for op, x in self.copies.items() if op in uses or x.shared}
            if ahead := [x for x in copies.values() if x.is_ahead]:
                feeds = {x.setter.inputs[1].name: variables.read(x.handle) for x in ahead}
                on_cpu(feeds, [], [x.setter for x in ahead])
            for op, copy in copies.items():
                if uses.get(op):
                    copy.agreed = None
                elif copy in ahead:
                    copy.agree()

    def _on_cpu(
        self,
        on_cpu: RunOnCPU,
        feeds: Values,
        fetches: Sequence[Tensor],
        targets: Sequence[Operation],
    ) -> list[Any]:
        if self.copies:
            self.push(on_cpu, self._variables(self._flow(feeds, fetches, targets)))
        return on_cpu(feeds, fetches, targets)

    # Planning

    def _plan(self, flow: Flow) -> list[Step] | None:
        """None leaves the whole run to the session."""
        try:
            if _initialises(flow) or not any(map(is_work, flow.before)):
                return None
            if any(op.type.startswith("Placeholder") and not op.inputs for op in flow.before):
                return None  # The session will say which feed is missing.
            notices.tell_what_stays()
            return self._steps(flow)
        except _UncuttableError as error:
            why = str(error)
        except Exception as error:
            if not is_a_bug(error):
                raise
            why = gingham_failed(error)
        notices.stays_on_cpu("a session's run", why)
        return None

    def _steps(self, flow: Flow) -> list[Step]:
        if len(flow.ops) < len(flow.before):
            raise _UncuttableError(
                "it has a loop of TensorFlow 1. Call tf.compat.v1.enable_control_flow_v2() first"
            )
        for op in self._variables(flow):
            copy = self.copies.get(op) or EagerCopy(op)
            if (
                copy.reader is None
                or copy.setter is None
                or copy.setter.inputs[1].op.type in VARIABLES
            ):
                raise _UncuttableError(f"the variable {op.name} has no initializer")
            self.copies[op] = copy
        graph = next(iter(flow.before)).graph
        if any(is_reference(graph.get_tensor_by_name(name)) for name in flow.given):
            raise _UncuttableError("a variable is fed")
        runs, steps = [x for run in cut_into_runs(flow) for x in _by_owner(run)], []
        if any(map(flow.conditions_on, flow.outputs)) or any(
            op in flow.conditions for side, ops in runs if side != Side.DEVICE for op in ops
        ):
            raise _UncuttableError("a tf.cond of TensorFlow 1 has work for the host inside")
        for run, segment in zip(
            runs, segments_of(flow, runs, flow.outputs, self.context), strict=True
        ):
            if run.side == Side.DEVICE or _is_ours(run.ops[0]):
                steps.append(step_for(run.side, segment))
            elif step := self._host_step(flow, segment):
                steps.append(step)
        return steps

    def _host_step(self, whole: Flow, segment: Segment) -> Step | None:
        """The session runs these itself, since it holds their queues, tables and iterators."""
        ops = [op for op in segment.ops if not _is_resource(op)]
        if any(map(private.item_spec, segment.outputs)):
            raise _UncuttableError("a TensorArray would have to leave the session")
        explain_host_work(ops)
        for op in filter(is_work, filter(regions, ops)):
            notices.operation_stays_on_cpu(op, "it uses something that only the session has")
        feeds = [x for x in segment.tensors if x.dtype != tf.variant]
        feeds += [x for op in ops for x in op.inputs if private.is_ref(x) and writes(x.op)]
        fetches = [x for x in segment.outputs if not is_reference(x) and x.dtype != tf.variant]
        flow = self._flow([*whole.given, *(x.name for x in feeds)], fetches, ops)
        for op in flow.before.keys() - set(ops):
            if (op.op_def.is_stateful or writes(op)) and not _is_resource(op):
                raise _UncuttableError(f"the host would have to repeat {op.name}")
        return functools.partial(self._run_segment, whole, feeds, fetches, ops) if ops else None

    def _run_segment(
        self,
        whole: Flow,
        feeds: list[Tensor],
        fetches: list[Tensor],
        ops: list[Operation],
        values: Values,
    ) -> None:
        fed = {name: values[name] for name in whole.given}
        fed |= {x.name: _current(x, values) for x in feeds}
        results = self._on_cpu(values[RUN], fed, fetches, ops)
        values.update(zip((x.name for x in fetches), results, strict=True))
        self._pull(whole, values)


RUN = "the session's own run"
"""Under this name, which no tensor can have, the values of a run hold its `RunOnCPU`."""


class _UncuttableError(Exception):
    """Says why a run cannot be shared between the device and the session."""


def _initialises(flow: Flow) -> bool:
    """It gives variables their first values, or asks which have one."""
    users = [
        op for op in flow.before if any(_variable_behind(x).type in VARIABLES for x in op.inputs)
    ]
    if not users:
        return False
    keys = (tf.compat.v1.GraphKeys.GLOBAL_VARIABLES, tf.compat.v1.GraphKeys.LOCAL_VARIABLES)
    known = (x for key in keys for x in users[0].graph.get_collection(key))
    return any(getattr(x, "initializer", None) in flow.before for x in known) or all(
        op.type in ASSIGNMENTS or "Initialized" in op.type for op in users
    )


def _is_ours(op: Operation) -> bool:
    """Host work that needs nothing of the session's, and that the session could not hand back: on
    lists, and in steering a loop."""
    tensors = (*op.inputs, *op.outputs)
    on_lists = op.type.startswith("TensorList") or any(map(private.item_spec, tensors))
    if not (
        regions(op) or on_lists or (op.type == "ZerosLike" and op.inputs[0].dtype == tf.variant)
    ):
        return False
    inside = (x for x in within(op) if not regions(x))
    return not any(x.op_def.is_stateful and why_on_host(x) for x in inside) and all(
        _variable_behind(x).type in VARIABLES for x in op.inputs if is_reference(x)
    )


def _by_owner(run: Run) -> list[Run]:
    if run.side != Side.HOST:
        return [run]
    return [Run(run.side, list(ops)) for _, ops in itertools.groupby(run.ops, _is_ours)]


def _is_resource(op: Operation) -> bool:
    """It only names something that the session holds."""
    return not op.inputs and bool(op.outputs) and all(map(is_reference, op.outputs))


def _variable_behind(tensor: Tensor) -> Operation:
    while (tensor := origin(tensor)).op.type == "Enter":
        tensor = tensor.op.inputs[0]
    return tensor.op


def _current(tensor: Tensor, values: Values) -> Any:
    value = value_of(tensor, values)
    value = variables.read(value) if is_reference(tensor) else value
    return np.asarray(value, object if tensor.dtype == tf.string else None)
