"""`gingham run --tf1`: scripts get TensorFlow 1's names, while libraries keep TensorFlow 2's."""

import builtins
import functools
import os
import re
import sys
from typing import Any

from gingham.graph.location import is_library


def pretend() -> None:
    os.environ.setdefault("TF_USE_LEGACY_KERAS", "1")  # tf.layers and tf.nn.rnn_cell live there.
    real_import = builtins.__import__

    def importing(name: str, scope: Any = None, *rest: Any, **options: Any) -> Any:
        module = real_import(name, scope, *rest, **options)
        file = (scope or {}).get("__file__") if name == "tensorflow" else None
        if not file or is_library(file):
            return module
        use_graphs(module)
        return module.compat.v1

    vars(builtins)["__import__"] = importing


@functools.cache
def use_graphs(tensorflow: Any) -> None:
    tensorflow.compat.v1.disable_v2_behavior()
    tensorflow.compat.v1.enable_control_flow_v2()  # Its loops can be compiled.


def would_help(error: BaseException) -> bool:
    """Whether a script failed for being written for TensorFlow 1."""
    if (tensorflow := sys.modules.get("tensorflow")) is None:
        return False
    if isinstance(error, AttributeError | ImportError) and "tensorflow" in str(error):
        missing = getattr(error, "name_from", None) or error.name or ""
        old = [getattr(tensorflow.compat.v1, x, None) for x in ("train", "nn", "summary", "image")]
        return any(hasattr(module, missing) for module in (tensorflow.compat.v1, *old))
    return bool(
        re.search("not compatible with eager execution|when eager execution is enabled", str(error))
    )
