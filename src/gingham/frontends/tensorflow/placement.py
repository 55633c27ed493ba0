"""Decides which operations the device runs, and cuts a graph into runs of one kind.

Each change of side costs copies and a wait. So operations are dealt into **phases**, which
alternate between the host and the device. Each goes into the first phase of its side that follows
its inputs, and any conflicting use of its variables.
"""

import enum
from collections import defaultdict
from typing import NamedTuple

from gingham.frontends.tensorflow import lists, optionals, private, random, references, rewrites
from gingham.frontends.tensorflow.flow import (
    READERS,
    REF_VARIABLES,
    SWITCHES,
    Flow,
    flow_of,
    is_call,
    is_rarely_true,
    is_reference,
    is_snapshot,
    origin,
    regions,
    within,
    writes,
)
from gingham.frontends.tensorflow.private import Operation, Tensor, tf

ASSIGNMENTS = ("Assign", "AssignVariableOp")
TRIVIAL = READERS - {"ResourceGather", "ResourceGatherNd"} | {
    *ASSIGNMENTS,
    *"Assert Cast Const Merge NoOp Pack Range Reshape Shape StridedSlice".split(),
    *lists.CREATORS,
    *optionals.RULES,
}
"""On their own, these are not worth a copy to the device."""
SHAPED_BY_DATA = frozenset(
    """Where Unique UniqueV2 UniqueWithCounts DynamicPartition ListDiff NonMaxSuppressionV3
    NonMaxSuppressionV4 SegmentSum SegmentProd SegmentMin SegmentMax SegmentMean DenseBincount
    Bincount""".split()
)
DECOMPOSITIONS = frozenset("Svd SelfAdjointEigV2".split())
"""Their vectors' signs are a matter of choice. Like LAPACK's work, they may always use the host."""
OTHERWISE_IN_XLA = frozenset(
    """SymbolicGradient Dequantize UniformDequantize UniformQuantize UniformQuantizedAdd
    UniformQuantizedClipByValue UniformQuantizedConvolution UniformQuantizedDot
    UniformRequantize""".split()
)
"""XLA has these, but they are not known to give the CPU's answers."""
ON_VARIABLES = ("Assign", "Resource", "Rng")
PASSING = ("Const", "Identity", "IdentityN", "Merge", *SWITCHES)


class Side(enum.Enum):
    HOST = enum.auto()
    DEVICE = enum.auto()
    BOTH = enum.auto()
    """A call, loop or branch that has work for each."""


class Run(NamedTuple):
    side: Side
    ops: list[Operation]


def is_numeric(tensor: Tensor) -> bool:
    return bool(tensor.dtype.is_numeric or tensor.dtype.is_bool) and not tensor.dtype.is_quantized


def why_on_host(op: Operation) -> str | None:
    """None if the device can run it. Text may pass through, on its way to an assertion."""
    if op.type in PASSING or op.type.startswith("Placeholder"):
        return None
    if any(x.dtype == tf.string for x in op.outputs):
        return "it makes text"
    if (
        op.type in READERS
        or random.can_draw(op)
        or rewrites.rule_for(op)
        or references.can_move(op)
    ):
        return None
    if inner := regions(op)[: 1 if is_rarely_true(op) else None]:
        return next(filter(None, (why_on_host(x) for g in inner for x in flow_of(g).ops)), None)
    if op.type in SHAPED_BY_DATA:
        return "the size of its result depends on the data"
    if random.is_random(op):
        return "gingham cannot draw the same random numbers as TensorFlow for it"
    if op.type in DECOMPOSITIONS or op.type in OTHERWISE_IN_XLA or lists.grows_freely(op):
        return "the device's version of it would not give TensorFlow's answers"
    takes_text = any(x.dtype == tf.string for x in op.inputs)
    if takes_text or not _is_compiled(op.type, op.op_def.is_stateful):
        return "gingham has no version of it for the device"
    return None


def _is_compiled(op_type: str, is_stateful: bool) -> bool:
    return (not is_stateful or op_type.startswith(ON_VARIABLES)) and private.xla_can_compile(
        op_type
    )


def _is_counting(op: Operation) -> bool:
    """It deals in single integers and truths, as a loop's test does."""
    tensors = (*op.inputs, *op.outputs)
    return all(x.shape.rank == 0 and (x.dtype.is_integer or x.dtype.is_bool) for x in tensors)


def is_work(op: Operation) -> bool:
    """It is, or has inside, something that the device is good for."""
    if regions(op):
        return any(is_work(x) for x in within(op) if not regions(x))
    is_slight = op.type in TRIVIAL or op.type.startswith("Placeholder") or _is_counting(op)
    is_slight |= op.type == "ZerosLike" and op.outputs[0].dtype == tf.variant
    return not is_slight and not why_on_host(op)


def is_plumbing(op: Operation) -> bool:
    """Input, output, text, lists or Python: nobody would want it on the device."""
    tensors = (*op.inputs, *op.outputs)
    return (
        "PyFunc" in op.type
        or op.type == "Print"
        or not op.outputs
        or not all(map(is_numeric, tensors))
        or (not any(x.dtype.is_floating for x in tensors) and _follows_text(op))
    )


def _follows_text(op: Operation) -> bool:
    """As the padding of a vectoriser's tokens does."""
    earlier = Flow([], op.inputs, []).before
    return any(x.dtype == tf.string for other in earlier if other.outputs for x in other.inputs)


def _needs_no_place(op: Operation, flow: Flow) -> bool:
    """Whoever reads its result finds that out for themselves."""
    if op in flow.conditions:
        return False
    passes_reference = op.type == "Identity" and (
        op.outputs[0].dtype == tf.resource or is_snapshot(op.outputs[0])
    )
    return passes_reference or op.type in ("Const", "NoOp", *REF_VARIABLES)


def _side_of(op: Operation, flow: Flow, phase_of: dict[Operation, int]) -> Side:
    if why_on_host(op):
        return Side.BOTH if regions(op) and is_work(op) else Side.HOST
    if op.type in optionals.RULES:  # Its branch is being steered from the host.
        return Side.HOST
    if regions(op) or op.type in ("Assert", *SWITCHES) or op in flow.conditions:
        return Side.DEVICE
    # Text and datasets cannot cross over, and a whole list should not for the sake of one item.
    opaque = next((x for x in op.inputs if x.dtype in (tf.string, tf.variant)), None)
    if opaque is None or opaque.op.type in lists.CREATORS:
        return Side.DEVICE
    return Side.DEVICE if phase_of.get(opaque.op, 0) % 2 else Side.HOST


def cut_into_runs(flow: Flow) -> list[Run]:
    """Each operation comes as early as it can, so that few runs remain. Even phases are the host's."""
    phase_of: dict[Operation, int] = {}
    touched: dict[str, int] = defaultdict(int)
    written: dict[str, int] = defaultdict(int)
    phases: dict[int, list[tuple[Side, Operation]]] = defaultdict(list)
    unused_lists: dict[Operation, None] = {}

    def place(op: Operation, phase: int, side: Side) -> None:
        for creator in dict.fromkeys(x.op for x in op.inputs if x.op in unused_lists):
            del unused_lists[creator]
            place(creator, phase, Side.HOST if side == Side.BOTH else side)
        phases[phase].append((side, op))
        phase_of[op] = phase

    for op in flow.ops:
        phase_of[op] = phase = max((phase_of[x] for x in flow.before[op]), default=0)
        if op.type in lists.CREATORS and not why_on_host(op):
            unused_lists[op] = None
        elif not _needs_no_place(op, flow):
            resources = [origin(x).name for x in op.inputs if is_reference(x)]
            conflicts = touched if writes(op) else written
            phase = max([phase, *(conflicts[name] for name in resources)])
            side = _side_of(op, flow, phase_of)
            place(op, phase := phase + (phase % 2 != (side == Side.DEVICE)), side)
            for name in resources:
                touched[name] = max(touched[name], phase)
                written[name] = max(written[name], phase * writes(op))
    while unused_lists:
        op, _ = unused_lists.popitem()
        place(op, (max(phases, default=0) + 1) // 2 * 2, Side.HOST)
    runs: list[Run] = []
    for side, op in (x for _, placed in sorted(phases.items()) for x in placed):
        if not runs or runs[-1].side != side or side == Side.BOTH:
            runs.append(Run(side, []))
        runs[-1].ops.append(op)
    return runs


def cut_around(ops: list[Operation], culprit: Operation) -> list[Run]:
    """The device's run, with an operation that it cannot compile set apart.

    What that operation takes is then known when it runs, as are its results' shapes afterwards, and
    often nothing more is needed. If it is alone already, the host steers it, or else nothing helps.
    """
    start = end = ops.index(culprit)
    while ops[end].type in lists.CREATORS and end + 1 < len(ops):
        end += 1
    while start and ops[start - 1].type in lists.CREATORS:
        start -= 1
    before, creators, last, after = ops[:start], ops[start:end], ops[end], ops[end + 1 :]
    if is_call(last) or (regions(last) and not before and not after):
        middle = [Run(Side.HOST, creators), Run(Side.BOTH, [last])]
    elif before or after:
        middle = [Run(Side.DEVICE, [*creators, last])]
    else:
        return []
    return [x for x in (Run(Side.DEVICE, before), *middle, Run(Side.DEVICE, after)) if x.ops]
