"""Host memory and time for each new shape, on gingham and on JAX's CPU, each in a process of its own."""

import os
import subprocess
import sys
import time
from pathlib import Path

WARM_UP, SHAPES = 10, 40


def resident_mib():
    return int(Path("/proc/self/statm").read_text().split()[1]) * os.sysconf("SC_PAGE_SIZE") / 2**20


def measure(kind):
    import jax
    import jax.numpy as jnp
    import numpy as np

    def loss(w, x):
        return jax.nn.log_softmax(jnp.tanh(x @ w) @ w).mean()

    function = jax.jit(jax.grad(loss)) if kind == "step" else lambda _, x: jnp.tanh(x)
    for rows in range(2, 2 + WARM_UP + SHAPES):
        if rows == 2 + WARM_UP:
            memory, started = resident_mib(), time.perf_counter()
        function(np.ones((32, 32), "f4"), np.ones((rows, 32), "f4")).block_until_ready()
    seconds, grown = time.perf_counter() - started, resident_mib() - memory
    print(
        f"{kind} on {jax.default_backend()}: {grown / SHAPES:.2f} MiB, {1e3 * seconds / SHAPES:.0f} ms"
    )


if __name__ == "__main__":
    if sys.argv[1:]:
        sys.exit(measure(sys.argv[1]))
    for kind in ("eager", "step"):
        for platform in ("cpu", "gingham"):
            variables = os.environ | {"JAX_PLATFORMS": platform}
            subprocess.run([sys.executable, __file__, kind], env=variables, check=True)
