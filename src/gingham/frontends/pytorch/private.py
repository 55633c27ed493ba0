"""Every private name of torch's that gingham uses. A new release of torch is checked against this file."""

import contextlib
import functools
import gc
import importlib
import sys
from collections.abc import Callable, Iterator, Sequence
from typing import Any, TypeAlias

import torch
import torch._decomp
import torch._prims_common
import torch.utils._device
import torch.utils._pytree
from torch.utils.backend_registration import _setup_privateuseone_for_python_backend

from gingham.base.garbage import uncollected
from gingham.frontends.pytorch import unwinding

Tensor: TypeAlias = torch.Tensor
Overload: TypeAlias = Any
"""One signature of an operator, such as `aten.add.Tensor`."""

NAME = "gingham"
KEY, AUTOGRAD_KEY, AUTOCAST_KEY = "PrivateUse1", "AutogradPrivateUse1", "AutocastPrivateUse1"
VMAP_KEY = "FuncTorchBatchedDecomposition"
SPARSE_KEY = "SparsePrivateUse1"
COMPRESSED_KEY = "SparseCsrPrivateUse1"
OTHER_LAYOUT_KEYS = SPARSE_KEY, COMPRESSED_KEY, "QuantizedPrivateUse1"

_C = torch._C
_CPU = _C.DispatchKeySet(_C.DispatchKey.CPU)
_SPARSE_CPU = _C.DispatchKeySet(_C.DispatchKey.SparseCPU)
_AUTOCAST = _C.DispatchKeySet(_C.DispatchKey.AutocastPrivateUse1)
_SET = torch.ops.aten.set_.source_Storage_storage_offset._handle.redispatch_boxed

MODULE_CALL = torch.nn.Module._call_impl.__code__
BACKWARD_CALL = torch.autograd.graph._engine_run_backward.__code__
sequence_number = _C._autograd._get_sequence_nr
running_backward_node = _C._current_autograd_node
without_any_autocast, without_torch_functions = _C._DisableAutocast, _C.DisableTorchFunction
is_zero = torch.Tensor._is_zerotensor
set_conjugate, set_negative = _C._set_conj, _C._set_neg
tree_map, tree_leaves = torch.utils._pytree.tree_map, torch.utils._pytree.tree_leaves
DeviceContext = torch.utils._device.DeviceContext
TensorBase, utilities, autocast_dtype = _C.TensorBase, torch._utils, torch.get_autocast_dtype
memory_format_of = torch._prims_common.suggest_memory_format
reinterpret = _C._dynamo.guards._reinterpret_tensor
"""A view with this shape and these strides, so much further on. Nothing is checked."""
precisions = {
    x: functools.partial(_C._get_fp32_precision_getter, "cuda", x) for x in ("conv", "matmul")
}
is_profiling = _C._autograd._profiler_enabled
require = torch._assert_async
indices_of, values_of = Tensor._indices, Tensor._values


def register_device(module: object) -> None:
    vars(module).update(_lazy_init=lambda: None, _initialized=True, _is_in_bad_fork=lambda: False)
    answer = unwinding.method_giving(_C._autograd.DeviceType.PrivateUse1)
    guard = type("Guard", (_C._acc.DeviceGuard,), {"type_": answer})
    _setup_privateuseone_for_python_backend(NAME, module, device_guard=guard())


def is_device_taken() -> bool:
    """Torch has room for one device from outside."""
    return bool(_C._get_privateuse1_backend_name() != "privateuseone")


# Storages


def storage_at(address: int, device: torch.device, nbytes: int) -> Any:
    return _C._construct_storage_from_data_pointer(address, device, nbytes)


def tensor_over(
    storage: Any, dtype: torch.dtype, offset: int, shape: Sequence[int], strides: Sequence[int]
) -> Tensor:
    tensor = _C._acc.create_empty_tensor((0,), dtype)
    _SET(_CPU, tensor, storage, offset, shape, strides)
    return tensor


STORAGE_EDITS = "_byteswap", "_set_from_file", "_write_file"
STORAGE_SHARING = "_share_fd_cpu_", "_share_filename_cpu_"
LEGACY_LOAD, MAY_SWAP_DATA = "_legacy_load", "_has_compatible_shallow_copy_type"


# Operators


def operators() -> Iterator[tuple[str, Any]]:
    """ATen's, with their schemas, but for those that torch takes apart before any device sees them."""
    for name in _C._dispatch_get_all_op_names():
        if name.startswith("aten::") and not has_kernel(name, "CompositeImplicitAutograd"):
            base, _, variant = name.partition(".")
            yield name, _C._dispatch_find_schema_or_throw(base, variant).schema()


def collectives() -> list[str]:
    return [
        x for x in _C._dispatch_get_all_op_names() if x.startswith("c10d::") and has_kernel(x, KEY)
    ]


def wait_for(work: Any) -> None:
    torch.distributed.Work.unbox(work).wait()


def count_unused_on_host(wrapper: Any) -> None:
    """DistributedDataParallel would pin memory for this table, and the device has none to pin."""
    if (table := wrapper.reducer._get_local_used_map()) is not None:
        table.data = table.cpu()


def functional_overloads(name: str) -> list[Overload]:
    """Without those that only TorchScript has."""
    packet = getattr(torch.ops.aten, name)
    overloads = (getattr(packet, x) for x in packet.overloads())
    return [x for x in overloads if not x._schema.is_mutable and _C._dispatch_has_kernel(x.name())]


def has_kernel(name: str, key: str) -> bool:
    return bool(_C._dispatch_has_kernel_for_dispatch_key(name, key))


def overload_named(name: str) -> Overload:
    space, _, rest = name.partition("::")
    base, _, variant = rest.partition(".")
    return getattr(getattr(getattr(torch.ops, space), base), variant or "default")


def schema_of(overload: Overload) -> Any:
    return overload._schema


def cpu_kernel(overload: Overload, is_sparse: bool = False) -> Callable[..., Any]:
    """For an operator that touches only sizes and strides."""
    return functools.partial(overload._handle.redispatch_boxed, _SPARSE_CPU if is_sparse else _CPU)


def caller_of(overload: Overload) -> Callable[..., Any]:
    """From inside a kernel, where `__torch_function__` has had its turn."""
    return functools.partial(_C._dispatch_call_boxed, overload._handle)


def composite_kernel(overload: Overload) -> Callable[..., Any]:
    """Torch's own way of taking it apart, where gingham has put its own in front."""
    return functools.partial(overload._op_dk, _C.DispatchKey.CompositeImplicitAutograd)


def slow_foreach(overload: Overload) -> Callable[..., Any]:
    """A loop over the tensors."""
    return functools.partial(overload._op_dk, _C.DispatchKey.CompositeExplicitAutograd)


@functools.cache
def prepare_meta_device() -> None:
    """Its first use imports a compiler, whose garbage would keep every caller's tensors alive."""
    with uncollected():
        importlib.import_module("torch._dynamo")
        gc.collect(0)


def decomposition(overload: Overload) -> Callable[..., Any] | None:
    found: Callable[..., Any] | None = torch._decomp.decomposition_table.get(overload)
    return found


def is_transformed(*tensors: Tensor) -> bool:
    """By `torch.func`, by forward mode, or by the older vmap with which autograd batches gradients."""
    is_dual = torch.autograd.forward_ad._current_level >= 0
    is_batched = any(map(_C._functorch.is_legacy_batchedtensor, tensors))
    return bool(is_dual or is_batched or _C._are_functorch_transforms_active())


def sequence_number_of(node: Any) -> int:
    return int(node._sequence_nr())


def without_autocast() -> contextlib.AbstractContextManager[None]:
    guard: contextlib.AbstractContextManager[None] = _C._ExcludeDispatchKeyGuard(_AUTOCAST)
    return guard


@contextlib.contextmanager
def without_modes() -> Iterator[None]:
    """Out of sight of whatever the script has watching its operations, such as a counter of FLOPs."""
    with _C.DisableTorchFunction(), _C._DisableTorchDispatch():
        yield


@contextlib.contextmanager
def with_autograd() -> Iterator[None]:
    """As at the top of a script, even inside a kernel, in inference mode or in a checkpoint."""
    included = _C.DispatchKeySet(_C.DispatchKey.BackendSelect).add(_C.DispatchKey.ADInplaceOrView)
    excluded = _AUTOCAST.add(_C.DispatchKey.AutocastCPU)
    unchanged = torch.autograd.graph.saved_tensors_hooks(Tensor.detach, Tensor.detach)
    with torch.inference_mode(False), _C._ForceDispatchKeyGuard(included, excluded), unchanged:
        yield


# Autograd's compiler


@contextlib.contextmanager
def backward_compiler(compiler: Callable[[], object]) -> Iterator[None]:
    """For every thread."""
    before = _compiled_autograd.set_autograd_compiler(compiler, False)
    try:
        yield
    finally:
        _compiled_autograd.set_autograd_compiler(*before)


def bind_backward_function(*arguments: Any) -> Any:
    """Torch offers each only once, and its own compiler may want it later."""
    return importlib.import_module("torch._dynamo.compiled_autograd").ops.add(*arguments)


def function_of(context: Any) -> Any:
    return getattr(context, "_forward_cls", object)


_compiled_autograd = _C._dynamo.compiled_autograd
forget_backward_graphs = _compiled_autograd.clear_cache


# Functions that are replaced

RUN_BACKWARD = "_engine_run_backward"
ADAM_FOR_LISTS, DEFAULT_FORM = "_multi_tensor_adam", "_default_to_fused_or_foreach"
group_by_type = torch.optim.Optimizer._group_tensors_by_device_and_dtype
foreach_add_ = torch._foreach_add_


def factories() -> list[str]:
    """Torch remembers them at the first asking, which must come before any is replaced."""
    known = torch.utils._device._device_constructors()
    return [x.__name__ for x in known if vars(torch).get(x.__name__, known) is x]


def replace(owner: Any, name: str, function: Callable[..., Any]) -> None:
    """`function` takes the original, and then its arguments."""
    original = getattr(owner, name)

    @functools.wraps(original)
    def replacement(*arguments: Any, **options: Any) -> Any:
        return function(original, *arguments, **options)

    if owner is torch:
        replacement.__qualname__ = name  # So that pickle finds it.
        if known := torch.jit._builtins._find_builtin(original):  # TorchScript goes by identity.
            torch.jit._builtins._register_builtin(replacement, known)
    setattr(owner, name, replacement)


def allow_before_initialisation(*methods: Callable[..., Any]) -> None:
    """A lazy module's parameters know their few methods by identity."""
    torch.nn.parameter.UninitializedTensorMixin._allowed_methods.extend(methods)


def print_from(copy: Callable[[Tensor], Tensor]) -> None:
    """Formatting takes dozens of small operations, which belong on the host."""
    module = sys.modules["torch._tensor_str"]
    original = module._tensor_str
    vars(module)["_tensor_str"] = lambda tensor, indent: original(copy(tensor), indent)


SCALER_START = "_lazy_init_scale_growth_tracker"


def move_scale(scaler: Any, device: Any) -> None:
    scaler._scale, scaler._growth_tracker = (
        scaler._scale.to(device),
        scaler._growth_tracker.to(device),
    )
