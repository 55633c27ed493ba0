"""What gingham does in place of, or before, each of TensorFlow's ways to run something."""

import functools
import weakref
from collections.abc import Sequence
from typing import Any

from gingham.checks.containment import is_a_bug
from gingham.frontends.notices import gingham_failed
from gingham.frontends.tensorflow import notices, private, variables
from gingham.frontends.tensorflow.flow import flow_of
from gingham.frontends.tensorflow.placement import is_work
from gingham.frontends.tensorflow.private import Operation, Tensor, tf
from gingham.frontends.tensorflow.program import Function
from gingham.frontends.tensorflow.replay import GraphContext
from gingham.frontends.tensorflow.segments import OWN, Values
from gingham.frontends.tensorflow.sessions import RunOnCPU, SessionRunner

HEAVY = frozenset({"MatMul", "BatchMatMulV2", "Conv2D", "Einsum"})
"""Whoever runs these eagerly may think that the device does."""
_functions: weakref.WeakSet[Function] = weakref.WeakSet()


def _plan(function: Any, arguments: int) -> Function | None:
    """None leaves it to TensorFlow."""
    graph, outputs = private.signature_of(function)
    if len(graph.inputs) != arguments or graph.name in private.INITIALISERS:
        return None
    try:
        if not any(map(is_work, flow_of(graph, outputs).ops)):
            return None
        notices.tell_what_stays()
        planned = Function(
            graph, outputs, GraphContext(graph.name, {}, private.is_jit_function(function))
        )
    except Exception as error:
        if not is_a_bug(error):
            raise
        notices.stays_on_cpu(notices.title_of(graph.name), gingham_failed(error))
        return None
    _functions.add(planned)
    return planned


def _call_function(original: Any, function: Any, arguments: Any, options: Any) -> Any:
    if not tf.executing_eagerly() or hasattr(function, OWN):
        return original(*arguments, **options)
    if not hasattr(function, "_gingham"):
        function._gingham = _plan(function, len(arguments))
    if function._gingham is None:
        return original(*arguments, **options)
    with private.eagerly():
        return list(map(tf.convert_to_tensor, function._gingham(arguments)))


def _eager_operation(original: Any, _: Any, arguments: Any, options: Any) -> Any:
    if arguments[1] in HEAVY:
        notices.tell_what_stays()
    variables.before_operation(arguments[1], arguments[3:])
    return original(*arguments, **options)


def _general_eager_operation(original: Any, _: Any, arguments: Any, options: Any) -> Any:
    variables.before_operation(tf.compat.as_str(arguments[2]), arguments[3])
    return original(*arguments, **options)


def _new_seed(original: Any, _: Any, arguments: Any, options: Any) -> Any:
    """TensorFlow forgets its kernels, and so every stream starts again."""
    with private.eagerly():
        for function in list(_functions):
            for stream in function.context.streams.values():
                stream.rewind()
    return original(*arguments, **options)


def _shape_in_gradient(_: Any, graph: Any, arguments: Any, options: Any) -> Any:
    """TensorFlow would note it on every forward trip, and XLA then not know it for a constant."""
    return private.create_in_place(graph, arguments, options)


def _new_session(original: Any, session: Any, arguments: Any, options: Any) -> None:
    """A script may ask for "/gpu:0", which TensorFlow does not have."""
    given = dict(zip(("target", "graph", "config"), arguments, strict=False)) | options
    config = given.get("config")
    if config is None or isinstance(config, tf.compat.v1.ConfigProto):
        given["config"] = tf.compat.v1.ConfigProto()
        given["config"].CopyFrom(config or private.default_config())
        given["config"].allow_soft_placement = True
    original(**given)
    session._gingham = None if given.get("target") else SessionRunner()


def _run_session(original: Any, session: Any, arguments: Any, options: Any) -> Any:
    if getattr(session, "_gingham", None) is None:
        return original(*arguments, **options)
    run_options, *given, metadata = arguments
    wanted = private.session_arguments(session, *given)

    def on_cpu(feeds: Values, fetches: Sequence[Tensor], targets: Sequence[Operation]) -> Any:
        whole = fetches is wanted[1]  # Metadata can be filled in only once.
        converted = private.c_arguments(session, feeds, fetches, targets)
        return original(run_options, *converted, metadata if whole else None)

    return session._gingham.run(on_cpu, *wanted)


def _run_partially(original: Any, session: Any, arguments: Any, options: Any) -> Any:
    """It stays on the CPU, and may use any variable."""
    if own := getattr(session, "_gingham", None):
        session._gingham = None
        try:
            on_cpu: RunOnCPU = lambda feeds, *wanted: session.run(wanted, feeds)[0]  # noqa: E731
            own.push(on_cpu, dict.fromkeys(own.copies, True))
        finally:
            session._gingham = own
    return original(*arguments, **options)


def _make_callable(_: Any, session: Any, arguments: Any, __: Any) -> Any:
    """Keras's graph mode runs through these, which would go round the session's run."""
    return functools.partial(_run_callable, session, arguments[0])


def _run_callable(session: Any, wanted: Any, *arrays: Any, run_metadata: Any = None) -> Any:
    feeds = dict(zip(wanted.feed, arrays, strict=True))
    if connected := {x.to_tensor: x.from_tensor for x in wanted.tensor_connection}:
        feeds |= session.run(connected, feeds)
    both = [list(wanted.fetch), list(wanted.target)]
    return session.run(both, feeds, run_metadata=run_metadata)[0]


def install() -> None:
    private.install({
        "function call": _call_function,
        "eager operation": _eager_operation,
        "general eager operation": _general_eager_operation,
        "new seed": _new_seed,
        "shape in a gradient": _shape_in_gradient,
        "new session": _new_session,
        "session run": _run_session,
        "partial run": _run_partially,
        "session callable": _make_callable,
    })  # fmt: skip
