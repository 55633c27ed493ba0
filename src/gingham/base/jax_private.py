"""Every use of a name that JAX does not promise to keep."""

from typing import Any

from jax._src import xla_bridge
from jax._src.interpreters import mlir

PLATFORM = "gingham"
BELOW_CPU = -100


def register_plugin(capsule: object, factory: Any) -> None:
    """Make the platform available. `factory` is called only once a program asks for it."""
    bridge: Any = xla_bridge
    bridge._nonexperimental_plugins.add(PLATFORM)
    bridge.register_plugin(PLATFORM, c_api=capsule, priority=BELOW_CPU, factory=factory)
    # A mistake in gingham's settings must not stop a program that never chose gingham.
    bridge._backend_factories[PLATFORM].fail_quietly = True
    mlir._platforms_with_donation.append(PLATFORM)


def make_client() -> Any:
    return xla_bridge.make_pjrt_c_api_client(PLATFORM)


def backends_are_initialized() -> bool:
    return bool(xla_bridge.backends_are_initialized())


def make_ir_context() -> Any:
    return mlir.make_ir_context()
