"""What can be told about a loop from its graphs."""

from collections.abc import Iterator, Sequence

from gingham.frontends.tensorflow.flow import flow_of, origin
from gingham.frontends.tensorflow.private import Graph, Operation, Tensor, tf

GROWTH = {"TensorListPushBack": 1, "TensorListPopBack": -1}


def _source(tensor: Tensor) -> Tensor:
    while tensor.op.type == "Identity":
        tensor = tensor.op.inputs[0]
    return origin(tensor)


def carried_by(body: Graph) -> list[int]:
    """The others are only passed on."""
    return [n for n, x in enumerate(body.outputs) if _source(x) is not body.inputs[n]]


def live_in(test: Graph, body: Graph, wanted: set[int]) -> set[int]:
    """The state that the `wanted` results or the loop's effects depend on. Keras's graph mode has a
    loop keep every value of every trip, in case a gradient should want it."""
    live = wanted | {n for n, x in enumerate(test.inputs) if x.name in flow_of(test).used}
    while True:
        used = flow_of(body, [body.outputs[n] for n in sorted(live)]).used
        if (needed := {n for n, x in enumerate(body.inputs) if x.name in used}) <= live:
            return live
        live |= needed


def growth_in(body: Graph) -> dict[int, int]:
    """The lists that each trip makes one longer or one shorter, as a gradient's loops do."""
    ends = {n: _source(x) for n, x in enumerate(body.outputs[: len(body.inputs)])}
    return {
        n: GROWTH[x.op.type]
        for n, x in ends.items()
        if x.op.type in GROWTH and not x.value_index and _source(x.op.inputs[0]) is body.inputs[n]
    }


def is_once_a_trip(op: Operation) -> bool:
    """Of a push or a pop."""
    outputs = getattr(op.graph, "outputs", [])
    places = [n for n, x in enumerate(outputs) if _source(x) is op.outputs[0]]
    return (
        len(places) == 1
        and places[0] < len(op.graph.inputs)
        and (op.graph.inputs[places[0]] is _source(op.inputs[0]))
    )


def _conjuncts(test: Tensor) -> Iterator[Tensor]:
    if (test := _source(test)).op.type == "LogicalAnd":
        for part in test.op.inputs:
            yield from _conjuncts(part)
    else:
        yield test


def most_trips(test: Graph, body: Graph, inputs: Sequence[Tensor]) -> Tensor | None:
    """Where the loop counts up to a fixed limit."""
    carried = carried_by(body)

    def number(tensor: Tensor, graph: Graph) -> int | None:
        return next((n for n, x in enumerate(graph.inputs) if x is _source(tensor)), None)

    def fixed(tensor: Tensor, graph: Graph) -> Tensor | None:
        if (place := number(tensor, graph)) is not None:
            return None if place in carried else inputs[place]
        value = tf.get_static_value(tensor)
        return None if value is None else tf.constant(value)

    for less in (x.op for x in _conjuncts(test.outputs[0]) if x.op.type == "Less"):
        counter, limit = number(less.inputs[0], test), fixed(less.inputs[1], test)
        if counter is None or limit is None or not limit.dtype.is_integer:
            continue
        add = _source(body.outputs[counter]).op
        if add.type in ("Add", "AddV2") and number(add.inputs[0], body) == counter:
            step = fixed(add.inputs[1], body)
            if step is not None and (tf.get_static_value(step) or 0) > 0:
                return tf.cast((limit - inputs[counter] + step - 1) // step, tf.int32)
    return None
