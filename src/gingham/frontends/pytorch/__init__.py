"""PyTorch's device "gingham". Importing this does not import torch.

Tensors on it are plain tensors, and autograd, views and optimizers are torch's own. Only the kernels are ours,
and they compute nothing: each notes its operation on a tape. When results are wanted, the tape becomes one
program like any of JAX's, which is found again when the next step records the same operations.

Each folder imports only from those above it:

    rules/      What each operator computes, in terms of the graph
    compiling/  From recorded operations to a program
    comparing/  Holds a program to torch's own CPU kernels
    recording/  The tape, when it runs, and what is left if it fails
    operators/  What torch calls for each operator
    cuda/       What scripts expect of CUDA
"""

import functools
import os
import sys

import wrapt

from gingham.base.messages import say
from gingham.base.settings import read_settings

SETTING = "GINGHAM_TORCH"
OLDEST, NEWEST = "2.11", "2.16"


def hook_when_imported() -> None:
    """Through the environment, this also reaches the processes that this one starts."""
    if read_settings({SETTING: os.environ.get(SETTING, "").strip() or "on"}).torch:
        os.environ[SETTING] = "on"
        wrapt.register_post_import_hook(lambda _: _install(), "torch")


def autoload() -> None:
    """Torch calls this whenever it is imported."""
    if read_settings({SETTING: os.environ.get(SETTING, "")}).torch:
        _install()


@functools.cache
def _install() -> None:
    version = sys.modules["torch"].__version__
    release, oldest, newest = (tuple(map(int, x.split(".")[:2])) for x in (version, OLDEST, NEWEST))
    if release < oldest:
        return say(f"torch {version} is left on its own devices. Gingham needs {OLDEST} or later.")
    if release > newest:
        say(f"torch {version} is untested. If something fails, install torch {NEWEST}.")
    from gingham.frontends.pytorch import backend

    backend.install()


def finish() -> None:
    """Runs what has been recorded and never read, and raises any error that is still owed."""
    if recorder := sys.modules.get(f"{__name__}.recording.recorder"):
        recorder.finish()
