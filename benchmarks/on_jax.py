"""What the suites for JAX share. They run on whatever device JAX_PLATFORMS selects."""

import jax
import numpy as np

rng = np.random.default_rng(0)


def normal(*shape, dtype=np.float32, scale=1.0):
    return jax.device_put((rng.standard_normal(shape, np.float32) * scale).astype(dtype))


def integers(high, *shape):
    return jax.device_put(rng.integers(0, high, shape, np.int32))


def calling(function, *arguments):
    compiled = jax.jit(function)
    return lambda: jax.block_until_ready(compiled(*arguments))


def summarise(results):
    device = jax.local_devices()[0]
    return {
        "answer": float(np.abs(np.asarray(jax.tree.leaves(results)[0], np.float64)).mean()),
        "device": device.device_kind,
        "peak_mib": (device.memory_stats() or {}).get("peak_bytes_in_use", 0) >> 20,
    }
