"""Runs TensorFlow's graphs on the device. Importing this does not import TensorFlow.

`program` cuts a graph into segments. A segment is replayed as a function that XLA can export, and
from there on it is a program like any of JAX's.
"""

import functools

import wrapt


@functools.cache
def hook_when_imported() -> None:
    wrapt.register_post_import_hook(_hook, "tensorflow")


def _hook(_: object) -> None:
    from gingham.frontends.tensorflow import gpu, hooks

    hooks.install()
    gpu.show()
