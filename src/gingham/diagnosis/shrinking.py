"""From a kernel that failed in somebody's model to the smallest that still fails, on made-up numbers.

A driver's maintainers want a few lines, and a user's data must stay private. So plain stand-ins are
tried first: one built-in, or a bare product, sum or negation, whose sizes are halved for as long as
the fault shows.
"""

import dataclasses
import functools
import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass

import numpy as np

from gingham.base.dtypes import F32, U8, U32, Array, DType, is_float, is_small
from gingham.checks import probes
from gingham.checks.audit import MOST_WORK_PER_KERNEL
from gingham.checks.oracle import Failure, Oracle, poison_for
from gingham.checks.trial import Trial
from gingham.diagnosis.reproducers import Expected, Reproducer
from gingham.engine.engine import Engine
from gingham.graph.fragment import Fragment, in_place
from gingham.graph.lowering.contractions import contract
from gingham.graph.lowering.reductions import reduce_with
from gingham.graph.nodes import Contract, Elementwise, Graph, Node, Parameter, Reduce
from gingham.graph.sizes import value_of
from gingham.graph.tensor import Tensor
from gingham.kernels.variant import OWN_BUILT_IN, Variant
from gingham.passes.pipeline import Schedule, Task, schedule_program
from gingham.runtime.executable import Executable
from gingham.runtime.planning import plan

Sizes = tuple[int, ...]


@dataclass(frozen=True)
class Fault:
    fragment: Fragment
    variant: Variant
    inputs: Sequence[Array]
    """The user's own, or none if the kernel did not build."""
    unfinished: bool
    """Then what it computes is beside the point."""


def reproducers_for(fault: Fault, engine: Engine, with_data: bool) -> Iterator[Reproducer]:
    """Those that fail, the plainest first. `engine` must know no repairs."""
    fragment = fault.fragment
    built_ins = (x for x, _ in fragment.operations() if x in OWN_BUILT_IN and not fault.unfinished)
    for name in dict.fromkeys(built_ins):
        yield from filter(None, [_built_in(engine, name)])
    for node in fragment.nodes:
        if isinstance(op := node.op, Contract):
            yield from _halving(engine, _product, (op.batch, op.rows, op.columns, op.length))
        elif isinstance(op, Reduce):
            yield from _halving(engine, _row_sums, (node.size // op.splits, op.length))
    yield from _halving(engine, _negation, (max(node.size for node in fragment.outputs),))
    made_up = [_made_up(node.size, node.dtype) for node in fragment.inputs]
    for inputs in (made_up, *[fault.inputs] * (with_data and bool(fault.inputs))):
        about = "A kernel of a model, on " + (
            "made-up numbers." if inputs is made_up else "its data."
        )
        yield from filter(None, [_try(engine, about, fragment, fault.variant, inputs)])


def _made_up(size: int, dtype: DType) -> Array:
    """Integers may be addresses."""
    return np.resize(np.arange(37) % 7 + 1 if is_float(dtype) else 0, size).astype(dtype)


def _built_in(engine: Engine, name: str) -> Reproducer | None:
    """On the one set of operands that it gets wrong, as few times over as it takes."""

    def on(inputs: Sequence[Array]) -> Reproducer | None:
        operands = [Node(Parameter(n), (), F32, x.size) for n, x in enumerate(inputs)]
        graph = Graph(operands, [Node(Elementwise(name), operands, F32, inputs[0].size)])
        return _try_graph(
            engine, f"The built-in {str(OWN_BUILT_IN[name]).split()[1]}.", graph, inputs
        )

    random = np.random.default_rng(0)
    for size in probes.SIZES[::-1]:
        inputs = [probes.spread(size, random) for _ in range(probes.ARITY.get(name, 1))]
        if whole := on(inputs):
            place = whole.expected[0].element if whole.expected else 0
            # A vector's lanes can disturb each other, so the neighbours stay.
            blocks = (
                slice(place - place % n, place - place % n + n) for n in (1, 4, 16, 256, 4096)
            )
            return next(filter(None, (on([x[block] for x in inputs]) for block in blocks)), whole)
    return None


def _operand(number: int, *shape: int) -> Tensor:
    return Tensor(Node(Parameter(number), (), F32, math.prod(shape)), shape)


def _product(batch: int, rows: int, columns: int, length: int) -> tuple[str, list[Tensor], Tensor]:
    a, b = _operand(0, batch, rows, length), _operand(1, batch, length, columns)
    about = f"{batch} products of a {rows} x {length} and a {length} x {columns} matrix."
    return about, [a, b], contract(a, b.transpose(0, 2, 1), F32)


def _row_sums(rows: int, length: int) -> tuple[str, list[Tensor], Tensor]:
    x = _operand(0, rows, length)
    return f"The sums of {rows} rows of {length}.", [x], reduce_with("add", x, [1])


def _negation(size: int) -> tuple[str, list[Tensor], Tensor]:
    x = _operand(0, size)
    return f"The negation of {size} numbers.", [x], -x


def _halving(
    engine: Engine, family: Callable[..., tuple[str, list[Tensor], Tensor]], sizes: Sizes
) -> Iterator[Reproducer]:
    @functools.cache
    def at(sizes: Sizes) -> Reproducer | None:
        about, operands, result = family(*sizes)
        graph = Graph([x.node for x in operands], [result.node])
        return _try_graph(engine, about, graph, [_made_up(x.size, F32) for x in operands])

    if not at(sizes):
        return
    for axis in range(len(sizes)):
        while sizes[axis] > 1 and at(
            half := (*sizes[:axis], (sizes[axis] + 1) // 2, *sizes[axis + 1 :])
        ):
            sizes = half
    yield from filter(None, [at(sizes)])


def _try_graph(
    engine: Engine, about: str, graph: Graph, inputs: Sequence[Array]
) -> Reproducer | None:
    """Only its first kernel, which does most of the work."""
    steps = schedule_program(graph, engine.device.info.target, watch=False).steps
    if not steps or not isinstance(task := steps[0], Task):
        return None
    own = [inputs[graph.parameters.index(node)] for node in task.inputs]
    return _try(engine, about, task.fragment, Variant(), own)


def _try(
    engine: Engine, about: str, fragment: Fragment, variant: Variant, inputs: Sequence[Array]
) -> Reproducer | None:
    """None if the kernel is right."""
    device = engine.device
    assert device.kernel_cache
    (kernel,) = device.kernel_cache.build([device.kernel_cache.request(fragment, variant)])
    given = dict(zip(fragment.inputs, inputs, strict=True))
    buffers = [
        given[node]
        if node in given
        else given[node.operands[0]]
        if in_place(node)
        else np.full(node.nbytes, poison_for(node.dtype), U8).view(node.dtype)
        for node in fragment.arguments
    ]
    buffers += [np.array(kernel.entry.constants, U32)] * bool(kernel.entry.constants)
    buffers += [np.zeros(2, U32)] * kernel.entry.status
    name, group_size = kernel.entry[:2]
    sizes = tuple(inputs[-1].tolist()) if fragment.size_table else ()
    groups = value_of(kernel.groups, sizes)
    reproducer = Reproducer(about, buffers, [], kernel.source, name, groups, group_size)
    if kernel.failure:
        return reproducer
    task = Task(fragment, list(fragment.inputs), fragment.outputs)
    results = [node.operands[0] if in_place(node) else node for node in fragment.outputs]
    program = plan(Schedule(Graph(fragment.inputs, results), [task]), "test", device.info.target)
    arguments = [device.upload(x) for x in inputs[: len(inputs) - bool(sizes)]]
    arguments += [device.upload_sizes(sizes)] if sizes else []
    call = Executable(program, device).prepare(arguments)
    oracle = Oracle(fragment, MOST_WORK_PER_KERNEL)
    trial = Trial(call.executable, call.program.launches[0], call.table, oracle)
    expected = _expected(fragment, trial.attempt(kernel, again=True))
    return dataclasses.replace(reproducer, expected=expected) if expected else None


def _expected(fragment: Fragment, failure: Failure | None) -> list[Expected]:
    """Half of the device's error is allowed, which is far more than a healthy one needs."""
    if failure is None or failure.node is None or "elements" not in failure.details:
        return []
    if is_small(failure.node.dtype):  # NumPy alone cannot read it.
        return []
    buffer, found = fragment.arguments.index(failure.node), []
    samples = (failure.details[key] for key in ("elements", "expected", "actual"))
    for element, right, wrong in zip(*samples, strict=True):
        error = abs(float(right) - float(wrong))
        allowed = min(error / 2 if math.isfinite(error) else math.inf, 1e-3 * abs(float(right)))
        found.append(
            Expected(buffer, element, float(right), allowed if math.isfinite(allowed) else 0)
        )
    return found
