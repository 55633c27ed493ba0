"""Every use of a name that JAX does not promise to keep."""

import functools
import itertools
import os
import re
import sys
import tempfile
import traceback
import weakref
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import jax
import numpy as np
from jax._src import (
    callback,
    checkify,
    compilation_cache,
    compiler,
    core,
    debugging,
    distributed,
    dtypes,
    xla_bridge,
)
from jax._src.interpreters import mlir
from jax._src.lax import linalg
from jaxlib import _jax, xla_client
from jaxlib.mlir import ir
from jaxlib.mlir.dialects import stablehlo

from gingham.base.errors import GinghamError, UnsupportedError
from gingham.base.forks import USE_SPAWN, is_forked
from gingham.base.interruptions import is_interruption

PLATFORM = "gingham"
BELOW_CPU = -100
CALLBACK = "xla_python_cpu_callback"
"""JAX has retired this name, but XLA's partitioner still keeps such a call on its one device."""
LU = "gingham.lu"
ON_LAPACK = (
    "eig eigh geqp3 geqrf hessenberg householder_product ormqr schur svd tridiagonal".split()
)

callbacks: weakref.WeakValueDictionary[str, Callable[..., Any]] = weakref.WeakValueDictionary()
"""By the name that their custom call carries."""
_callback_names = map(str, itertools.count())


def register_plugin(capsule: object, factory: Any) -> None:
    """Make the platform available. `factory` is called only once a program asks for it."""
    bridge: Any = xla_bridge
    bridge._nonexperimental_plugins.add(PLATFORM)
    bridge.register_plugin(PLATFORM, c_api=capsule, priority=BELOW_CPU, factory=factory)
    # Nothing that goes wrong here may stop a program that never chose gingham.
    bridge._backend_factories[PLATFORM].fail_quietly = True
    mlir._platforms_with_donation.append(PLATFORM)


def prepare_lowerings() -> None:
    """Gives gingham the CPU's rules for what runs on the host."""
    rules: Any = mlir._platform_specific_lowerings
    primitives = [getattr(linalg, f"{name}_p", None) for name in ON_LAPACK]
    primitives += [debugging.debug_callback_p, debugging.debug_print_p, checkify.check_p]
    rules[PLATFORM].update({x: rules["cpu"][x] for x in primitives if x in rules["cpu"]})
    _mark_lu(rules["cpu"][linalg.lu_p].rule)
    module: Any = callback
    module.emit_python_callback = functools.partial(_emit_callback, callback.emit_python_callback)


def _mark_lu(on_cpu: Callable[..., Any]) -> None:
    """As a composite, which the importer knows by its name. Other readers find LAPACK's call in it."""
    plain: Any = core.Primitive("lu_on_cpu")
    plain.multiple_results, plain.abstract_eval = True, linalg.lu_p.abstract_eval
    mlir.register_lowering(plain, on_cpu)
    marked = mlir.lower_fun(jax.lax.composite(lambda x: tuple(plain.bind(x)), LU))

    def lower(context: Any, matrix: Any) -> Any:
        return (on_cpu if context.avals_in[0].dtype.kind == "c" else marked)(context, matrix)

    mlir.register_lowering(linalg.lu_p, lower, PLATFORM)


def allow_compilation_cache() -> None:
    """JAX keeps its persistent cache to a list of platforms."""
    module: Any = compilation_cache
    original = module.is_cache_used
    module.is_cache_used = lambda backend: original(
        xla_bridge.get_backend("cpu") if backend.platform == PLATFORM else backend
    )


def refuse_to_compile_after_a_fork() -> None:
    """Some releases compile on a thread, which a child lacks, so it would hang before reaching gingham."""

    def refusing(
        original: Callable[..., Any], backend: Any, *arguments: Any, **options: Any
    ) -> Any:
        if backend.platform == PLATFORM and is_forked():
            raise jax.errors.JaxRuntimeError(USE_SPAWN)
        return original(backend, *arguments, **options)

    def patch() -> None:
        module: Any = compiler
        module.compile_or_get_cached = functools.partial(refusing, compiler.compile_or_get_cached)

    if sys.platform != "win32":
        os.register_at_fork(after_in_child=patch)


def _emit_callback(
    original: Callable[..., Any], context: Any, *arguments: Any, **options: Any
) -> Any:
    if tuple(context.module_context.platforms) != (PLATFORM,):
        return original(context, *arguments, **options)
    function, token, operands, _, results = arguments

    def checked(*arrays: Any) -> list[Any]:
        try:
            values = [dtypes.canonicalize_value(np.asarray(x)) for x in function(*arrays)]
        except Exception as error:
            if is_interruption(error):
                raise
            raise GinghamError(f"A Python callback failed:\n{traceback.format_exc()}") from None
        got, promised = ([(x.shape, x.dtype.name) for x in xs] for xs in (values, results))
        if got != promised:
            raise GinghamError(
                f"A Python callback returned {got}. It must return {promised}, as it declared."
            )
        return values or [np.array(False)]

    callbacks[name := next(_callback_names)] = checked
    context.module_context.add_keepalive(checked)
    types = [ir.RankedTensorType.get(x.shape, mlir.dtype_to_ir_type(x.dtype)) for x in results]
    # A call without a result would lose its sharding, which says where it fires.
    types = types or [ir.RankedTensorType.get((), ir.IntegerType.get_signless(1))]
    call = stablehlo.CustomCallOp(
        types,
        operands,
        CALLBACK,
        backend_config=ir.StringAttr.get(name),
        has_side_effect=options["has_side_effect"],
    )
    if (sharding := options.get("sharding")) is not None:
        mlir.set_sharding(context.module_context, call, sharding)
    return list(call.results)[: len(results)], token, checked


def compile_for_cpu(module: Any) -> Callable[..., Sequence[Any]]:
    """A function of NumPy arrays."""
    backend: Any = xla_bridge.get_backend("cpu")
    device = backend.local_devices()[0]
    program = backend.compile_and_load(
        module, xla_client.DeviceList((device,)), xla_client.CompileOptions()
    )

    def run(*arrays: Any) -> list[Any]:
        with jax.enable_x64(True):
            results = program.execute_sharded([jax.device_put(x, device) for x in arrays])
        return [np.asarray(shards[0]) for shards in results.disassemble_into_single_device_arrays()]

    return run


def assigned_devices(serialized_options: bytes) -> list[int]:
    options = xla_client.CompileOptions.ParseFromString(serialized_options)
    if options.num_replicas > 1:
        raise UnsupportedError("gingham does not run XLA's replicas. Use jax.shard_map.")
    return list(map(int, re.findall(r"\{(\d+)\}", repr(options.device_assignment)))) or [0]


def partition(module: Any, serialized_options: bytes) -> tuple[Any, list[int], list[int]]:
    """The module for one device, and which of its arguments and results are replicated.

    XLA offers its partitioner only as a pass, so this compiles for CPUs and reads that pass's dump.
    """
    options = xla_client.CompileOptions.ParseFromString(serialized_options)
    count = options.num_partitions
    client = _cpu_client(count)
    options.device_assignment = xla_client.DeviceAssignment.create(np.arange(count)[None])
    # Groups that are given as a mesh's axes lose the order of its devices on the way to StableHLO.
    options.env_option_overrides += [("xla_enable_rgv3_materialization", False)]
    debug, failure = options.executable_build_options.debug_options, ""
    with tempfile.TemporaryDirectory() as folder:
        debug.xla_dump_to, debug.xla_dump_hlo_pass_re = folder, "spmd-partitioning"
        debug.xla_dump_hlo_as_proto = True
        debug.xla_backend_optimization_level, debug.xla_llvm_disable_expensive_passes = 0, True
        try:
            client.compile_and_load(module, xla_client.DeviceList(tuple(client.devices())), options)
        except RuntimeError as error:  # A later pass may, on a callback of gingham's.
            failure = str(error).splitlines()[0]
        dumps = sorted(Path(folder).glob("*after_spmd-partitioning*.hlo.pb"))
        if not dumps:
            raise UnsupportedError(f"XLA cannot partition this program: {failure}")
        proto = dumps[-1].read_bytes()
    # The dump is a message whose only field is the module: one byte of tag, a length, the contents.
    proto = proto[next(n for n in itertools.count(1) if proto[n] < 0x80) + 1 :]
    hlo = xla_client.hlo.HloModule.from_serialized_hlo_module_proto(proto)
    if re.search(r"replica_groups=mesh\[[^]]*\](, device_ids| \{[^}]*:)", hlo.to_string()):
        raise UnsupportedError(
            "gingham cannot read this program's groups of devices. Use one mesh throughout."
        )
    results = xla_client.HloSharding.from_proto(hlo.spmd_output_sharding)
    arguments = map(xla_client.HloSharding.from_proto, hlo.spmd_parameters_shardings or [])
    replicated = (
        [n for n, sharding in enumerate(shardings) if sharding.is_replicated()]
        for shardings in (arguments, results.tuple_elements() or [results])
    )
    return from_hlo(proto), next(replicated), next(replicated)


@functools.cache
def _cpu_client(devices: int) -> Any:
    return xla_client.make_cpu_client(num_devices=devices)


def from_hlo(proto: bytes) -> Any:
    return ir.Module.parse(_jax.mlir.hlo_to_stablehlo(proto), make_ir_context())


def place_in_job() -> tuple[int, int]:
    """This process's number, and how many there are."""
    return distributed.global_state.process_id, distributed.global_state.num_processes or 1


def make_client() -> Any:
    """Without JAX's coordination service, whose observer fills stderr at exit. MPI does its job."""
    if not xla_client.pjrt_plugin_initialized(PLATFORM):
        xla_client.initialize_pjrt_plugin(PLATFORM)
    return xla_client.make_c_api_client(PLATFORM, {}, None)


def backends_are_initialized() -> bool:
    return bool(xla_bridge.backends_are_initialized())


def make_ir_context() -> Any:
    return mlir.make_ir_context()
