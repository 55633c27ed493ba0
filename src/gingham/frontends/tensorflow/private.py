"""Every use of a name that TensorFlow does not promise to keep."""

import contextlib
import functools
import importlib
import re
import threading
from collections.abc import Callable, Iterator, Sequence
from typing import Any, TypeAlias

import tensorflow
import wrapt

from gingham.base.errors import UnsupportedError
from gingham.base.messages import say

tf: Any = tensorflow
Graph: TypeAlias = Any
Operation: TypeAlias = Any
Tensor: TypeAlias = Any
Wrapper: TypeAlias = Callable[[Any, Any, Any, Any], Any]
"""Takes the original, the instance, the arguments and the keyword arguments."""

TESTED = "2.22"
INITIALISERS = ("initialize_variables", "fn_with_cond")
"""They set the variables that a tf.function has made: before its first call, or else as part of it."""
FORWARD, BACKWARD = "__forward_", "__backward_"
"""How the names of a function's two halves begin, under a tape."""
JIT, LOWERED = "_XlaMustCompile", "_lower_using_switch_merge"
_FUNCTIONS = "eager.polymorphic_function.atomic_function"
HOOKS = {
    "function call": [(_FUNCTIONS, "AtomicFunction.call_flat")],
    "eager operation": [("pywrap_tfe", "TFE_Py_FastPathExecute")],
    "general eager operation": [("pywrap_tfe", f"TFE_Py_Execute{x}") for x in ("", "Cancelable")],
    "new seed": [("pywrap_tfe", "TFE_ContextClearCaches")],
    "shape in a gradient": [("ops.while_v2", "_WhileBodyGradFuncGraph._move_op_to_forward_graph")],
    "new session": [("client.session", "BaseSession.__init__")],
    "session run": [("client.session", "BaseSession._call_tf_sessionrun")],
    "partial run": [("client.session", "BaseSession._call_tf_sessionprun")],
    "session callable": [("client.session", "BaseSession._make_callable_from_options")],
}


def _find(module: str, name: str) -> Any:
    try:
        found = importlib.import_module(f"tensorflow.python.{module}")
        return functools.reduce(getattr, name.split("."), found)
    except (ImportError, AttributeError):
        raise UnsupportedError(
            f"TensorFlow {tf.__version__} has no {module}.{name}, which gingham needs. "
            f"Install TensorFlow {TESTED}, as gingham[tensorflow] does."
        ) from None


_context = _find("eager.context", "context")
_eager_mode = _find("eager.context", "eager_mode")
_anonymous_name = _find("eager.context", "anonymous_name")
_stop_recording = _find("eager.record", "stop_recording")
_kernels_for = _find("framework.kernels", "get_registered_kernels_for_op")
uses_onednn = _find("util._pywrap_util_port", "IsMklEnabled")
_loops = _find("autograph.operators.control_flow", "for_loop_registry")
_handle_data = _find("ops.handle_data_util", "get_resource_handle_data")
_cancellable = _find("eager.cancellation", "CancellationManagerContext")
_Cancellation = _find("eager.cancellation", "CancellationManager")
EagerTensor = _find("framework.ops", "EagerTensor")
device_lib = importlib.import_module("tensorflow.python.client.device_lib")
normal_quantile = _find("ops.distributions.special_math", "ndtri")
ResourceVariable = _find("ops.resource_variable_ops", "ResourceVariable")


def install(wrappers: dict[str, Wrapper]) -> None:
    """All of the hooks, or none and an error."""
    if not tf.__version__.startswith(f"{TESTED}."):
        say(f"TensorFlow {tf.__version__} is untested. Gingham was made for {TESTED}.")
    places = [(*place, wrappers[hook]) for hook, places in HOOKS.items() for place in places]
    for module, name, _ in places:
        _find(module, name)
    for module, name, wrapper in places:
        wrapt.wrap_function_wrapper(f"tensorflow.python.{module}", name, wrapper)
    # Autograph would hide a loop over a dataset, with the training in it, inside of tf.data.
    _loops._registry[tf.data.Dataset] = _loop_over_iterator


def _loop_over_iterator(data: Any, *rest: Any) -> Any:
    iterator = iter(data)
    return _loops.lookup(iterator)(iterator, *rest)


@contextlib.contextmanager
def eagerly() -> Iterator[None]:
    """On the CPU and unseen by tapes, whatever mode and scopes the user's code is in."""
    with _eager_mode(), _stop_recording(), tf.device("/CPU:0"):
        yield


@contextlib.contextmanager
def time_limit(seconds: float) -> Iterator[None]:
    """A function that is called inside raises CancelledError at its loops' next trip."""
    timer = threading.Timer(seconds, (manager := _Cancellation()).start_cancel)
    timer.start()
    try:
        with _cancellable(manager):
            yield
    finally:
        timer.cancel()


# Functions and graphs


def signature_of(function: Any) -> tuple[Graph, list[Tensor]]:
    """A gradient may have added outputs to the graph, which this function does not return."""
    return function.graph, function.graph.outputs[: len(function.function_type.flat_outputs)]


def atomic_function(concrete: Any) -> Any:
    return concrete._inference_function


def is_jit_function(function: Any) -> bool:
    return JIT in function.attributes and bool(function.cached_definition.attr[JIT].b)


def is_jit_call(op: Operation) -> bool:
    return JIT in op.node_def.attr and bool(op.get_attr(JIT))


def _function_named(graph: Graph, name: str) -> Any:
    while graph is not None:
        if (function := graph._get_function(name)) is not None:
            return function
        graph = getattr(graph, "outer_graph", None)
    return _find(_FUNCTIONS, "from_function_def")(_context().get_function_def(name))


def _function_names(op: Operation, attribute: str) -> list[str]:
    value = op.node_def.attr[attribute]
    return [x.name for x in (value.func, *value.list.func) if x.name]


def called_by_name(op: Operation) -> list[Graph]:
    """A function of TensorFlow 1's kind is called as an operation of that type."""
    return [_graph_of(op.graph, op.type)] if op.graph._is_function(op.type) else []


def graphs_of(op: Operation, attribute: str) -> list[Graph]:
    return [_graph_of(op.graph, name) for name in _function_names(op, attribute)]


def _graph_of(outer: Graph, name: str) -> Graph:
    """A function of TensorFlow 1's kind keeps only its definition."""
    if not hasattr(function := _function_named(outer, name), "graph"):
        with outer.as_default():
            read = _find("framework.function_def_to_graph", "function_def_to_graph")
            function.graph = read(function.definition)
    return function.graph


def is_branch(graph: Graph) -> bool:
    return isinstance(graph, _find("ops.control_flow_v2_func_graphs", "CondBranchFuncGraph"))


def is_gradient_of_branch(graph: Graph) -> bool:
    return isinstance(graph, _find("ops.cond_v2", "_CondGradFuncGraph"))


def copy(op: Operation, inputs: Sequence[Tensor]) -> list[Tensor]:
    """The same operation in the graph that is being traced, with no device and no references."""
    graph = tf.compat.v1.get_default_graph()
    given = op.node_def.attr.items()
    attributes = {name: x for name, x in given if name[0] != "_" or name in (JIT, LOWERED)}
    if op.graph._is_function(op.type):
        graph._add_function_recursive(_function_named(op.graph, op.type))
    for attribute in op.op_def.attr:
        for name in _function_names(op, attribute.name) if "func" in attribute.type else ():
            graph._add_function_recursive(_function_named(op.graph, name))
    return list(graph.create_op(op.type, list(inputs), name=op.name, attrs=attributes).outputs)


def create_in_place(graph: Graph, arguments: Any, options: Any) -> Operation:
    return _find("framework.func_graph", "FuncGraph._create_op_internal")(
        graph, *arguments, **options
    )


def is_ref(tensor: Tensor) -> bool:
    return bool(tensor.dtype._is_ref_dtype)


def item_spec(tensor: Tensor) -> Any:
    """If it is a list of arrays of numbers, what the graph knows of them. Or else None."""
    found = _handle_data(tensor).shape_and_type if tensor.dtype == tf.variant else []
    if len(found) != 1 or "TFT_ARRAY" not in str(found[0].type):
        return None
    dtype = tf.as_dtype(found[0].dtype)
    return tf.TensorSpec(found[0].shape, dtype) if dtype.is_numeric or dtype.is_bool else None


def copy_handle_data(old: Tensor, new: Tensor) -> None:
    """What a graph knows of a variable's or a list's contents."""
    _find("ops.handle_data_util", "copy_handle_data")(old, new)


def export(concrete: Any, specs: Sequence[Any], handles: Sequence[Tensor]) -> bytes:
    """An HLO module. Given real tensors, XLA would silently drop those that it takes for shapes."""
    device = tf.config.list_logical_devices("CPU")[0].name
    proto: bytes = _context().get_compiler_ir(
        device, None, concrete.name, list(specs), list(handles), "hlo_serialized"
    )
    return proto


@functools.cache
def xla_can_compile(op_type: str) -> bool:
    _register_xla_kernels()
    return any(x.device_type == "XLA_CPU_JIT" for x in _kernels_for(op_type).kernel)


@functools.cache
def _register_xla_kernels() -> None:
    """TensorFlow does so when it first compiles something."""
    with eagerly():
        spec = tf.TensorSpec([])
        export(tf.function(tf.negative, autograph=False).get_concrete_function(spec), [spec], [])


# Variables


def new_variable(value: Any) -> Tensor:
    """A bare handle, which no collection, strategy or tape gets to know."""
    with eagerly():
        value = tf.convert_to_tensor(value)
        handle = tf.raw_ops.VarHandleOp(
            dtype=value.dtype, shape=None, shared_name=_anonymous_name()
        )
        tf.raw_ops.AssignVariableOp(resource=handle, value=value)
    return handle


def value_type(handle: Tensor) -> Any:
    """Of a variable that holds numbers, or else None."""
    found = re.search(r"DType enum: (\d+)", resource_name(handle))
    dtype = tf.as_dtype(int(found[1])) if found else tf.string
    return dtype if dtype.is_numeric or dtype.is_bool else None


def resource_name(handle: Tensor) -> str:
    """Equal for all handles of one resource."""
    return str(handle._summarize_value())


# Sessions


def session_arguments(
    session: Any, feeds: dict[Any, Any], fetches: Sequence[Any], targets: Sequence[Any]
) -> tuple[dict[str, Any], list[Tensor], list[Operation]]:
    """From the C API's objects to Python's, and the feeds by name."""
    tensor = session.graph._get_tensor_by_tf_output
    op = session.graph._get_operation_by_tf_operation
    named = {tensor(output).name: value for output, value in feeds.items()}
    return named, list(map(tensor, fetches)), list(map(op, targets))


def c_arguments(
    session: Any, feeds: dict[str, Any], fetches: Sequence[Tensor], targets: Sequence[Operation]
) -> tuple[dict[Any, Any], list[Any], list[Any]]:
    tensor = session.graph.get_tensor_by_name
    fed = {tensor(name)._as_tf_output(): value for name, value in feeds.items()}
    return fed, [x._as_tf_output() for x in fetches], [op._c_op for op in targets]


def default_config() -> Any:
    return _context().config


def seed_operations_by(draw: Callable[[], int]) -> None:
    """Those that would have no seed at all."""

    def seeded(original: Any, _: Any, arguments: Any, options: Any) -> Any:
        seeds = original(*arguments, **options)
        return original(draw()) if seeds[0] is None else seeds

    wrapt.wrap_function_wrapper("tensorflow.python.framework.random_seed", "get_seed", seeded)
