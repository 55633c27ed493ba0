"""Keras 2.2's modules, filled with what tf_keras has under the same or another name.

tf_keras keeps an interface for TensorFlow 1, whose layers and initialisers still have Keras 2.2's
defaults. That comes first, and then its inner modules, which were once public.
"""

import functools
import importlib
from types import ModuleType
from typing import Any

import numpy as np
import tf_keras
from tf_keras.src import backend, optimizers

from gingham.frontends.tensorflow.private import tf

PUBLIC, INNER = "tf_keras.api._v1.keras", "tf_keras.src"
MOVED = {
    **{
        f"keras.layers.{x}": ["keras.layers"]
        for x in """advanced_activations convolutional convolutional_recurrent core cudnn_recurrent
        embeddings local merge noise normalization pooling recurrent wrappers""".split()
    },
    **{
        f"keras.engine{x}": ["keras.models", "keras.layers", "keras.utils"]
        for x in ("", ".network", ".saving", ".topology")
    },
    **{f"keras.utils.{x}_utils": ["keras.utils"] for x in "data generic io layer np vis".split()},
    "keras.applications.mobilenetv2": ["keras.applications.mobilenet_v2"],
    "keras.backend.common": ["keras.backend"],
    "keras.backend.tensorflow_backend": ["keras.backend"],
    "keras.objectives": ["keras.losses"],
}
"""Modules that are gone or have shrunk, and where their names are now."""
ORDERINGS = {"channels_last": "tf", "channels_first": "th"}
OPTIMIZERS = "SGD RMSprop Adagrad Adadelta Adam Adamax Nadam".split()


def _set_image_dim_ordering(ordering: str) -> None:
    backend.set_image_data_format({x: name for name, x in ORDERINGS.items()}[ordering])


def _batch_dot(x: Any, y: Any, axes: Any = None) -> Any:
    """Up to Keras 2.2.4, all but the last two axes were the batch. Later only the first was."""
    ranks = backend.ndim(x), backend.ndim(y)
    if (rank := max(ranks)) <= 3 or min(ranks) < rank - 1:
        return backend.batch_dot(x, y, axes)
    axes = (axes, axes) if isinstance(axes, int) else axes or (ranks[0] - 1, ranks[1] - 2)
    x, y = (z if n == rank else z[..., None] for z, n in zip((x, y), ranks, strict=True))
    sums_last = [axis % n == rank - 1 for axis, n in zip(axes, ranks, strict=True)]
    product = tf.matmul(x, y, not sums_last[0], sums_last[1])
    return product if ranks[0] == ranks[1] else tf.squeeze(product, -2 if ranks[0] < rank else -1)


ADDED: dict[str, dict[str, Any]] = {
    "keras": {"__version__": tf_keras.__version__},
    "keras.backend": {
        "image_dim_ordering": lambda: ORDERINGS[backend.image_data_format()],
        "set_image_dim_ordering": _set_image_dim_ordering,
        "normalize_data_format": tf_keras.src.utils.conv_utils.normalize_data_format,
        "_get_available_gpus": lambda: ["/device:GPU:0"],
        "batch_dot": _batch_dot,
        "is_tensor": tf.is_tensor,
        "slice": tf.slice,
        "tf": tf.compat.v1,
    },
    "keras.layers": {
        "np": np,
        # Without cuDNN, these compute the same.
        "CuDNNGRU": tf_keras.layers.GRU,
        "CuDNNLSTM": tf_keras.layers.LSTM,
        "Deconv2D": tf_keras.layers.Conv2DTranspose,
        "Deconvolution2D": tf_keras.layers.Conv2DTranspose,
    },
    "keras.models": {"Input": tf_keras.Input},
    "keras.optimizers": {
        spelling: getattr(tf_keras.optimizers.legacy, x)
        for x in OPTIMIZERS
        for spelling in (x, x.lower())
    }
    | {"Optimizer": optimizers.optimizer_v1.Optimizer},  # For subclasses with `get_updates`.
    "keras.utils": {"print_summary": tf_keras.src.utils.layer_utils.print_summary},
}


@functools.cache
def _sources(name: str) -> list[ModuleType]:
    found = []
    for root in (INNER, PUBLIC):
        try:
            found.append(importlib.import_module(root + name.removeprefix("keras")))
        except ModuleNotFoundError:
            continue
    return found


def exists(name: str) -> bool:
    return name in MOVED or bool(_sources(name))


def _names(name: str) -> dict[str, Any]:
    """Submodules are left out, since they have their own stand-ins."""
    names = {
        key: x
        for source in _sources(name)
        for key, x in vars(source).items()
        if not key.startswith("_") and not isinstance(x, ModuleType)
    }
    for home in MOVED.get(name, []):
        names |= _names(home)
    return names | ADDED.get(name, {})


def fill(module: ModuleType) -> None:
    def submodule(key: str) -> ModuleType:
        if key.startswith("__") or not exists(name := f"{module.__name__}.{key}"):
            raise AttributeError(f"module {module.__name__!r} has no attribute {key!r}")
        return importlib.import_module(name)

    vars(module).update(_names(module.__name__), __getattr__=submodule)
    if module.__name__ == "keras.layers":  # Scripts count on `import *` for it.
        vars(module)["K"] = importlib.import_module("keras.backend")
