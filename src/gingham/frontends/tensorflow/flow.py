"""What a TensorFlow graph does: which operations run, in what order, and on which variables."""

import functools
import heapq
from collections import defaultdict
from collections.abc import Collection, Iterable, Iterator, Sequence
from typing import Any

import numpy as np

from gingham.frontends.tensorflow import private
from gingham.frontends.tensorflow.private import Graph, Operation, Tensor, tf

CALLS = ("PartitionedCall", "StatefulPartitionedCall")
LOOPS = ("While", "StatelessWhile")
BRANCHES = ("If", "StatelessIf", "Case", "StatelessCase")
SWITCHES = ("Switch", "RefSwitch")
REF_VARIABLES = ("Variable", "VariableV2")
READERS = frozenset(
    "ReadVariableOp ResourceGather ResourceGatherNd VariableShape VarIsInitializedOp "
    "IsVariableInitialized DisableCopyOnRead Identity IdentityN RefIdentity Switch RefSwitch".split()
)
"""These take a variable and leave it as it is."""

Conditions = dict[tuple[str, int], Tensor]
"""TensorFlow 1's conditionals around a value: each predicate, by its name and the truth it needs."""


def regions(op: Operation) -> list[Graph]:
    """A call's function, a loop's condition and body, or the branches as the selector numbers them."""
    if op.type in CALLS:
        names = ["f"]
    elif op.type in LOOPS:
        names = ["cond", "body"]
    elif op.type in BRANCHES:
        names = ["else_branch", "then_branch"] if op.type.endswith("If") else ["branches"]
    else:
        return private.called_by_name(op)
    return [graph for name in names for graph in private.graphs_of(op, name)]


def chosen_branch(op: Operation, selector: Any) -> int:
    """Among its regions. A number out of range stands for the last."""
    number = np.asarray(selector).item()
    number = int(bool(number)) if op.type.endswith("If") else number
    return number if 0 <= number < len(regions(op)) else -1


def is_call(op: Operation) -> bool:
    return op.type in CALLS or bool(private.called_by_name(op))


def is_deduplication(op: Operation) -> bool:
    """An optimizer finds the distinct rows of an embedding's gradient."""
    names = ("_deduplicate_indexed_slices", "_deduplicate_sparse_grad")
    return op.type == "Unique" and any(x.name in names for x in op.traceback or [])


def is_rarely_true(op: Operation) -> bool:
    """Keras divides an embedding's gradient in a branch, whose other side is for zeros and NaNs in
    the divisor. Only the host could run that side, so the device has a guard in its place."""
    inside = regions(op)[1].get_operations() if op.type.endswith("If") else []
    frames = (frame for x in inside if x.type == "Where" for frame in x.traceback or [])
    return any(x.name == "func_for_union_indices" for x in frames)


def is_snapshot(tensor: Tensor) -> bool:
    """TensorFlow 1 reads a variable through one identity, which shares the variable's memory."""
    op = tensor.op
    return bool(
        op.type == "Identity" and op.inputs[0].op.type in REF_VARIABLES and not op.control_inputs
    )


def is_reference(tensor: Tensor) -> bool:
    """It stands for a variable or another resource, not for a value."""
    return tensor.dtype == tf.resource or private.is_ref(tensor) or is_snapshot(tensor)


def origin(tensor: Tensor) -> Tensor:
    """The tensor that a reference was first passed on from. Any other is its own origin."""
    while is_reference(tensor) and (source := _passed_from(tensor)) is not None:
        tensor = source
    return tensor


def _passed_from(tensor: Tensor) -> Tensor | None:
    op, number = tensor.op, tensor.value_index
    if op.type in ("IdentityN", *LOOPS):
        return op.inputs[number]
    if is_call(op) or op.type in BRANCHES:
        inner = regions(op)[0]
        source = origin(inner.outputs[number])
        arguments = zip(inner.inputs, op.inputs[op.type in BRANCHES :], strict=True)
        return next((outer for own, outer in arguments if own is source), None)
    passes = op.type in ("Identity", *SWITCHES) or (private.is_ref(tensor) and len(op.inputs))
    return op.inputs[0] if passes else None


def uses(op: Operation, tensor: Tensor) -> bool:
    return any(origin(x) is tensor for x in op.inputs)


def writes(op: Operation) -> bool:
    """Whether it may change a variable."""
    if op.type in READERS:
        return False
    takes_ref = any(map(private.is_ref, op.inputs)) and any(x.is_ref for x in op.op_def.input_arg)
    return takes_ref or any(x.dtype == tf.resource for x in op.inputs)


class Flow:
    """The operations that some outputs and targets need, given the tensors of some names."""

    def __init__(
        self, given: Collection[str], outputs: Sequence[Tensor], targets: Iterable[Operation]
    ) -> None:
        self.given, self.outputs = frozenset(given), list(outputs)
        self.before: dict[Operation, set[Operation]] = {}
        pending = [*targets, *(x.op for x in outputs if x.name not in self.given)]
        while pending:
            if (op := pending.pop()) not in self.before and not self._is_given(op):
                needed = [
                    *op.control_inputs,
                    *(x.op for x in op.inputs if x.name not in self.given),
                ]
                if is_deduplication(op):  # It waits for the gradient, so as to stay beside it.
                    needed += [x.inputs[0].op for x in op.outputs[1].consumers()]
                self.before[op] = {x for x in needed if not self._is_given(x)}
                pending += needed
        self._conditions: dict[Operation, Conditions] = {}

    def _is_given(self, op: Operation) -> bool:
        return op.type.startswith("Placeholder") and op.outputs[0].name in self.given

    @functools.cached_property
    def ops(self) -> list[Operation]:
        """Where the graph leaves it open, reads come before writes. Loops of TensorFlow 1 are left out."""
        waiting = {op: len(before) for op, before in self.before.items()}
        after = defaultdict(list)
        for op, before in self.before.items():
            for earlier in before:
                after[earlier].append(op)
        ready = sorted((writes(op), op.name, op) for op, count in waiting.items() if not count)
        order = []
        while ready:
            order.append(op := heapq.heappop(ready)[2])
            for later in after[op]:
                waiting[later] -= 1
                if not waiting[later]:
                    heapq.heappush(ready, (writes(later), later.name, later))
        return order

    @functools.cached_property
    def used(self) -> set[str]:
        """The names of the tensors that something needs."""
        return {x.name for x in (*self.outputs, *(x for op in self.before for x in op.inputs))}

    @functools.cached_property
    def conditions(self) -> dict[Operation, Conditions]:
        """For each operation that runs only if they hold."""
        found = self._conditions
        for op in self.ops:
            each = [self.conditions_on(x) for x in op.inputs if x.name not in self.given]
            if op.type == "Merge":
                own = {key: x for key, x in each[0].items() if all(key in other for other in each)}
            else:
                each += [found.get(earlier, {}) for earlier in op.control_inputs]
                own = {key: x for conditions in each for key, x in conditions.items()}
            if own:
                found[op] = own
        return found

    def conditions_on(self, tensor: Tensor) -> Conditions:
        op, own = tensor.op, self._conditions.get(tensor.op, {})
        if op.type in SWITCHES:
            return own | {(op.inputs[1].name, tensor.value_index): op.inputs[1]}
        return own


def within(op: Operation) -> Iterator[Operation]:
    """It, and whatever runs inside of it."""
    yield op
    for graph in regions(op):
        for inner in flow_of(graph).ops:
            yield from within(inner)


def flow_of(function: Graph, outputs: Sequence[Tensor] | None = None) -> Flow:
    outputs = function.outputs if outputs is None else outputs
    known: dict[tuple[str, ...], Flow] = getattr(function, "_gingham_flows", {})
    function._gingham_flows = known
    if (key := tuple(x.name for x in outputs)) not in known:
        given = [x.name for x in function.inputs]
        known[key] = Flow(given, outputs, function.control_outputs)
    return known[key]
