"""Train neural networks on any GPU, and trust the numbers."""

import importlib.util
import os
import sys

__version__ = "0.4.0"
__all__ = ["__version__", "use"]


def use() -> None:
    """Run this process's PyTorch, JAX and TensorFlow on gingham. Call it before the first computation."""
    from gingham.frontends import pytorch
    from gingham.frontends.asking import show_gpu_to_jax
    from gingham.frontends.tensorflow import hook_when_imported

    if "KERAS_BACKEND" not in os.environ and importlib.util.find_spec("tensorflow") is None:
        os.environ["KERAS_BACKEND"] = "jax"
    hook_when_imported()
    pytorch.hook_when_imported()
    show_gpu_to_jax()
    os.environ["JAX_PLATFORMS"] = platforms = "gingham,cpu"
    if "jax" in sys.modules:
        import jax

        from gingham.base.errors import GinghamError
        from gingham.frontends.jax_private import backends_are_initialized

        if backends_are_initialized() and jax.default_backend() != "gingham":
            raise GinghamError(
                f"JAX is already running on {jax.default_backend()}. Restart Python, and call "
                "gingham.use() before the first computation."
            )
        jax.config.update("jax_platforms", platforms)
