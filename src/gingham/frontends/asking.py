"""Many scripts begin by asking for a GPU, and stop if there is none.

The user's own code is told of gingham's device. A library is not, since it would go on to choose
cuDNN or another of a vendor's kernels.
"""

import functools
import sys
from collections.abc import Callable, Iterable
from typing import Any

import wrapt

from gingham.graph.location import is_library

GPU_PLATFORMS = ("gpu", "cuda", "rocm")


def answer_users(modules: Iterable[Any], name: str, answer: Callable[..., Any]) -> None:
    """In those of the modules that have such a function. `answer` takes it, and then its arguments."""

    def replacement(original: Callable[..., Any]) -> Callable[..., Any]:
        @functools.wraps(original)
        def function(*arguments: Any, **options: Any) -> Any:
            if is_library(sys._getframe(1).f_code.co_filename):
                return original(*arguments, **options)
            return answer(original, *arguments, **options)

        return function

    for module in dict.fromkeys(modules):
        if hasattr(module, name):
            setattr(module, name, replacement(getattr(module, name)))


@functools.cache
def show_gpu_to_jax() -> None:
    wrapt.register_post_import_hook(_answer_for_jax, "jax")


def _answer_for_jax(jax: Any) -> None:
    def renamed(x: Any) -> Any:
        return "gingham" if x in GPU_PLATFORMS else x

    def answer(original: Callable[..., Any], *arguments: Any, **options: Any) -> Any:
        return original(*map(renamed, arguments), **{k: renamed(x) for k, x in options.items()})

    for name in ("devices", "local_devices", "device_count", "local_device_count"):
        answer_users([jax], name, answer)
