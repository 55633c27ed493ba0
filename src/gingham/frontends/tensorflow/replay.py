"""Traces some of a graph's operations anew, as a function that XLA or the CPU can run alone.

For the device, every call, loop and branch is entered, and operations get their rewrites and guards.
For the CPU, as much as possible is copied untouched, since that is what the device is compared with.
"""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from typing import Any

from gingham.frontends.tensorflow import (
    guards,
    lists,
    loops,
    notices,
    optionals,
    private,
    random,
    references,
    rewrites,
)
from gingham.frontends.tensorflow.flow import (
    LOOPS,
    SWITCHES,
    Conditions,
    Flow,
    chosen_branch,
    flow_of,
    is_call,
    is_rarely_true,
    is_reference,
    origin,
    regions,
    within,
    writes,
)
from gingham.frontends.tensorflow.private import Graph, Operation, Tensor, tf

Streams = dict[tuple[str, ...], random.RandomStream]
"""By the names of the calls around an operation, and its own."""
SCOPE = "gingham_op_"


@dataclass(frozen=True)
class GraphContext:
    """Where in a function or a session some operations are."""

    name: str
    streams: Streams
    jit: bool = False
    """The program asks for XLA, so TensorFlow itself would give XLA's answers."""
    path: tuple[str, ...] = ()

    @property
    def title(self) -> str:
        return notices.title_of(self.name)

    def inside(self, op: Operation, graph: Graph) -> GraphContext:
        jit = self.jit or private.is_jit_call(op)
        return replace(self, jit=jit, path=(*self.path, op.name, graph.name))

    def stream(self, op: Operation) -> random.RandomStream:
        key = (*self.path, op.name)
        return self.streams.get(key) or self.streams.setdefault(key, random.RandomStream(op))


@dataclass
class Retracing:
    context: GraphContext
    flag: Tensor | None = None
    """A variable that the guards set. Only the device has one."""
    originals: list[Operation] = field(default_factory=list)
    """By the number in the scope of what replaces them."""
    met_jit: bool = False
    padded: bool = False
    """An optimizer's distinct rows have been filled up to a fixed number."""
    predicate: Tensor | bool = True
    """Whether what is being traced is to have its effects."""

    @property
    def for_device(self) -> bool:
        return self.flag is not None

    def fail_if(self, failed: Tensor) -> None:
        earlier = tf.raw_ops.ReadVariableOp(resource=self.flag, dtype=tf.bool)
        tf.raw_ops.AssignVariableOp(resource=self.flag, value=earlier | failed)

    def run(self, flow: Flow, ops: Sequence[Operation], values: dict[str, Tensor]) -> None:
        """Adds the operations' results to `values`."""
        for op in ops:
            self.originals.append(op)
            scope = tf.name_scope(f"{SCOPE}{len(self.originals) - 1}")
            with scope if self.for_device else contextlib.nullcontext():
                results = self._conditional(flow, op, values)
            for old, new in zip(op.outputs, results, strict=False):
                if old.name not in flow.given and not is_reference(old):
                    if new is not None and old.dtype != tf.variant:
                        new.set_shape(
                            old.shape if new.shape.is_compatible_with(old.shape) else None
                        )
                    values[old.name] = new
                elif origin(old) is old:
                    values.setdefault(old.name, new)

    def value(self, tensor: Tensor, values: dict[str, Tensor], by_handle: bool = False) -> Tensor:
        source = origin(tensor)
        if source.name not in values and source.op.type == "Const":
            return private.copy(source.op, [])[0]
        if is_reference(tensor) and tensor.dtype != tf.resource and not by_handle:
            dtype = tensor.dtype.base_dtype
            read = tf.raw_ops.ReadVariableOp(resource=values[source.name], dtype=dtype)
            read.set_shape(tensor.shape)
            return read
        return values[source.name]

    def _holds(self, conditions: Conditions, values: dict[str, Tensor]) -> Tensor | bool:
        tests = [] if self.predicate is True else [self.predicate]
        for (_, truth), predicate in conditions.items():
            if (test := self.value(predicate, values)) is None:
                return False
            if (known := tf.get_static_value(test)) is None:
                tests.append(test if truth else ~test)
            elif bool(known) != truth:
                return False
        return functools.reduce(tf.logical_and, tests) if tests else True

    def _conditional(
        self, flow: Flow, op: Operation, values: dict[str, Tensor]
    ) -> Sequence[Tensor]:
        """TensorFlow 1's branches are both computed, and only their effects depend on the predicate."""
        holds = self._holds(flow.conditions.get(op, {}), values)
        if holds is False:
            return [None] * len(op.outputs)
        if op.type == "Merge":
            return self._merge(flow, op, values)
        if op.type in SWITCHES:
            return [] if is_reference(op.outputs[0]) else [self.value(op.inputs[0], values)] * 2
        takes_ref = [x.is_ref for x in op.op_def.input_arg] if writes(op) else []
        inputs = [
            self.value(x, values, by_handle=n < len(takes_ref) and takes_ref[n])
            for n, x in enumerate(op.inputs)
        ]
        if holds is True or not (writes(op) or self.for_device or random.has_stream(op)):
            return self._operation(flow, op, inputs)
        if not all(map(is_reference, op.outputs)):
            return self._if_needed(holds, flow, op, inputs)
        tf.cond(holds, lambda: list(self._operation(flow, op, inputs))[:0], list)
        return []

    def _if_needed(
        self, holds: Tensor, flow: Flow, op: Operation, inputs: list[Tensor]
    ) -> Sequence[Tensor]:
        """Its results' shapes are known only once it has run, so it runs, and its effects are undone."""
        state = [(self.flag, tf.bool)] * (
            self.for_device and any(map(guards.has_guard, within(op)))
        )
        if random.has_stream(op):
            state.append((self.context.stream(op).position, tf.uint64))
        if op.type == "RngReadAndSkip":
            state.append((inputs[0], tf.int64))
        before = [tf.raw_ops.ReadVariableOp(resource=x, dtype=dtype) for x, dtype in state]
        results = self._operation(flow, op, inputs)
        for (handle, dtype), old in zip(state, before, strict=True):
            new = tf.raw_ops.ReadVariableOp(resource=handle, dtype=dtype)
            tf.raw_ops.AssignVariableOp(resource=handle, value=tf.where(holds, new, old))
        return results

    def _merge(self, flow: Flow, op: Operation, values: dict[str, Tensor]) -> list[Tensor]:
        merged: list[Tensor] = []
        for number, tensor in enumerate(op.inputs):
            if (holds := self._holds(flow.conditions_on(tensor), values)) is not False:
                own = [self.value(tensor, values), tf.constant(number)]
                pairs = zip(own, merged, strict=True)
                merged = [tf.compat.v1.where(holds, *pair) for pair in pairs] if merged else own
        return merged or [None, None]

    def _operation(self, flow: Flow, op: Operation, inputs: list[Any]) -> Sequence[Any]:
        inner = regions(op)
        if not inner or not (self.for_device or any(map(random.has_stream, within(op)))):
            return self._for_device(op, inputs) if self.for_device else self._for_cpu(op, inputs)
        if is_call(op):
            return self._inline(op, inner[0], inputs)
        if op.type in LOOPS:
            wanted = {x.value_index for x in op.outputs if x.name in flow.used}
            return self._loop(op, inner[0], inner[1], inputs, wanted)
        return self._branch(op, inner, inputs)

    def _for_cpu(self, op: Operation, inputs: list[Tensor]) -> Sequence[Tensor]:
        if random.has_stream(op):
            return [random.draw_on_cpu(op, inputs, self.context.stream(op))]
        if references.is_update(op):
            return references.update(op.type, op, inputs)
        return (
            [tf.constant(True)] if op.type == "IsVariableInitialized" else private.copy(op, inputs)
        )

    def _for_device(self, op: Operation, inputs: list[Any]) -> Sequence[Any]:
        self.met_jit |= (jit := self.context.jit)
        if random.has_stream(op):
            results = random.draw(op, inputs, self.context.stream(op))
        elif random.can_draw(op) and not jit:
            results = random.draw(op, inputs, None)
        elif (rule := rewrites.rule_for(op)) and not (jit and rewrites.is_correction(op)):
            results = rule(op, *inputs)
            self.padded |= op.type == "Unique"
        elif references.is_update(op):
            results = references.update(op.type, op, inputs)
        elif op.type == "ZerosLike" and isinstance(inputs[0], optionals.Optional):
            results = optionals.Optional([tf.zeros_like(x) for x in inputs[0].values])
        else:
            results = lists.copy(op, inputs)
        results = results if isinstance(results, list | tuple) else [results]
        if not jit and (failed := guards.failure(op, inputs, self.padded)) is not None:
            self.fail_if(failed)
        return list(results)

    def _inline(
        self,
        op: Operation,
        graph: Graph,
        inputs: Sequence[Any],
        outputs: list[Tensor] | None = None,
    ) -> list[Any]:
        flow, outer = flow_of(graph, outputs), self.context
        values = {x.name: value for x, value in zip(graph.inputs, inputs, strict=True)}
        self.context = outer.inside(op, graph)
        self.run(flow, flow.ops, values)
        self.context = outer
        return [self.value(x, values) for x in flow.outputs]

    def _branch(self, op: Operation, inner: list[Graph], inputs: list[Any]) -> list[Tensor]:
        if self.for_device and is_rarely_true(op):
            self.fail_if(inputs[0] & self.predicate)
            return self._inline(op, inner[0], inputs[1:])
        if self.for_device and (known := tf.get_static_value(inputs[0])) is not None:
            return self._inline(op, inner[chosen_branch(op, known)], inputs[1:])
        if self.for_device and any(map(optionals.is_made_in, inner)):
            return self._every_branch(op, inner, inputs)
        values = [x for x in op.outputs if not is_reference(x)]

        def branch(graph: Graph) -> list[Tensor]:
            results = self._inline(op, graph, inputs[1:])
            return [results[x.value_index] for x in values]

        branches = [functools.partial(branch, graph) for graph in inner]
        if op.type.endswith("If"):
            chosen = tf.cond(tf.cast(tf.squeeze(inputs[0]), tf.bool), *branches[::-1])
        else:
            chosen = tf.switch_case(inputs[0], branches)
        by_number = dict(
            zip((x.value_index for x in values), tf.nest.flatten(chosen), strict=False)
        )
        return [by_number.get(n) for n in range(len(op.outputs))]

    def _every_branch(self, op: Operation, inner: list[Graph], inputs: list[Any]) -> list[Any]:
        """Only a branch that has run knows the shapes of what it keeps for its gradient."""
        outer, last, each = self.predicate, len(inner) - 1, []
        number = tf.squeeze(inputs[0])
        number = tf.cast(tf.cast(number, tf.bool), tf.int32) if op.type.endswith("If") else number
        number = tf.where((number < 0) | (number > last), last, number)
        for n, graph in enumerate(inner):
            self.predicate = tf.equal(number, n) & outer
            each.append(self._inline(op, graph, inputs[1:]))
        self.predicate = outer
        return [
            None if is_reference(x) else optionals.select(number, choices)
            for x, choices in zip(op.outputs, zip(*each, strict=True), strict=False)
        ]

    def _loop(
        self, op: Operation, test: Graph, body: Graph, inputs: list[Any], wanted: set[int]
    ) -> list[Any]:
        """What the body only passes on is captured, so that XLA can take it for a constant."""
        live = loops.live_in(test, body, wanted)
        carried = [n for n in loops.carried_by(body) if n in live]
        growth = {n: x for n, x in loops.growth_in(body).items() if n in live and self.for_device}
        most = loops.most_trips(test, body, inputs) if growth else None
        stacks = {n: lists.with_room(lists.as_stack(inputs[n]), most) for n in growth}

        def everything(state: Sequence[Any]) -> list[Any]:
            new = dict(zip(carried, state, strict=True))
            return [new.get(n, x) for n, x in enumerate(inputs)]

        def step(trips: Tensor, *state: Tensor) -> list[Tensor]:
            outputs = [body.outputs[n] for n in carried]
            return [trips + 1, *self._inline(op, body, everything(state), outputs)]

        trips, *state = tf.compat.v1.while_loop(
            lambda _, *state: self._inline(op, test, everything(state))[0],
            step,
            [0, *(stacks[n].handle if n in stacks else inputs[n] for n in carried)],
            [tf.TensorShape(None)] * (1 + len(carried)),
            return_same_structure=True,
        )
        results = everything(state)
        for n, stack in stacks.items():
            results[n] = lists.Stack(results[n], stack.length + growth[n] * trips)
            self.fail_if(guards.bad_length(results[n]))
        return results
