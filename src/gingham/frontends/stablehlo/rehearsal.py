"""Tries a custom call on JAX's CPU in a process of its own, where a crash harms nothing.

XLA trusts a custom call's attributes, and dies on those that were meant for another back end.
"""

import contextlib
import functools
import signal
import subprocess
import sys

import numpy as np
from jaxlib.mlir import ir

from gingham.base.processes import own_module
from gingham.frontends import jax_private
from gingham.frontends.stablehlo import mlir

LARGEST_RUN = 1 << 24


@functools.lru_cache(maxsize=256)
def crashes(module: str) -> bool:
    """An error is no crash: the target may be one that only the user's process has registered."""
    command, variables = own_module(__name__)
    variables["JAX_PLATFORMS"] = "cpu"
    done = subprocess.run(command, input=module.encode(), capture_output=True, env=variables)
    return done.returncode not in (0, 1, -signal.SIGINT, -signal.SIGTERM)


def _rehearse(text: str) -> None:
    module = ir.Module.parse(text, jax_private.make_ir_context())
    zeros = [np.zeros(shape, dtype) for shape, dtype in mlir.argument_types(module)]
    with contextlib.suppress(RuntimeError):
        function = jax_private.compile_for_cpu(module)
        if sum(x.nbytes for x in zeros) <= LARGEST_RUN:
            function(*zeros)


if __name__ == "__main__":
    _rehearse(sys.stdin.buffer.read().decode())
