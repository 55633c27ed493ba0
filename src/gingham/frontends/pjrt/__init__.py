"""The PJRT plugin: how JAX reaches the engine."""


def initialize() -> None:
    """JAX calls this at start-up in every program, so it loads neither the compiler nor a driver."""
    from gingham.frontends.pjrt import api

    api.register()
