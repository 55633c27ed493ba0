"""Every use of a name that JAX does not promise to keep."""

import functools
import itertools
import traceback
import weakref
from collections.abc import Callable, Sequence
from typing import Any

import jax
import numpy as np
from jax._src import callback, checkify, debugging, dtypes, xla_bridge
from jax._src.interpreters import mlir
from jax._src.lax import linalg
from jaxlib import xla_client
from jaxlib.mlir import ir
from jaxlib.mlir.dialects import stablehlo

from gingham.base.errors import GinghamError

PLATFORM = "gingham"
BELOW_CPU = -100
CALLBACK = "gingham.callback"
ON_LAPACK = (
    "eig eigh geqp3 geqrf hessenberg householder_product lu ormqr schur svd tridiagonal".split()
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
    module: Any = callback
    module.emit_python_callback = functools.partial(_emit_callback, callback.emit_python_callback)


def _emit_callback(
    original: Callable[..., Any], context: Any, *arguments: Any, **options: Any
) -> Any:
    if tuple(context.module_context.platforms) != (PLATFORM,):
        return original(context, *arguments, **options)
    function, token, operands, _, results = arguments

    def checked(*arrays: Any) -> list[Any]:
        try:
            values = [dtypes.canonicalize_value(np.asarray(x)) for x in function(*arrays)]
        except Exception:
            raise GinghamError(f"A Python callback failed:\n{traceback.format_exc()}") from None
        got, promised = ([(x.shape, x.dtype.name) for x in xs] for xs in (values, results))
        if got != promised:
            raise GinghamError(
                f"A Python callback returned {got}. It must return {promised}, as it declared."
            )
        return values

    callbacks[name := next(_callback_names)] = checked
    context.module_context.add_keepalive(checked)
    types = [ir.RankedTensorType.get(x.shape, mlir.dtype_to_ir_type(x.dtype)) for x in results]
    call = stablehlo.CustomCallOp(
        types,
        operands,
        CALLBACK,
        backend_config=ir.StringAttr.get(name),
        has_side_effect=options["has_side_effect"],
    )
    return list(call.results), token, checked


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


def make_client() -> Any:
    return xla_bridge.make_pjrt_c_api_client(PLATFORM)


def backends_are_initialized() -> bool:
    return bool(xla_bridge.backends_are_initialized())


def make_ir_context() -> Any:
    return mlir.make_ir_context()
