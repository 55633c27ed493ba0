"""Gives tf_keras's classes the arguments, defaults and methods that they had in Keras 2.2.

The classes are changed in place, so that loaded and ready-made models have them too.
"""

import warnings
from collections.abc import Callable
from typing import Any

import numpy as np
import tf_keras
import wrapt
from tf_keras.src.engine import functional, keras_tensor, training_v1

from gingham.frontends.tensorflow import private, version1
from gingham.frontends.tensorflow.private import tf

Options = dict[str, Any]
Translation = Callable[[tuple[Any, ...], Options], tuple[tuple[Any, ...], Options]]

_ADAM = {"beta_1": 0.9, "beta_2": 0.999, "epsilon": None}
OPTIMIZERS: dict[str, Options] = {
    "SGD": {"lr": 0.01, "momentum": 0.0, "decay": 0.0, "nesterov": False},
    "RMSprop": {"lr": 0.001, "rho": 0.9, "epsilon": None, "decay": 0.0},
    "Adagrad": {"lr": 0.01, "epsilon": None, "decay": 0.0, "initial_accumulator_value": 0.0},
    "Adadelta": {"lr": 1.0, "rho": 0.95, "epsilon": None, "decay": 0.0},
    "Adam": {"lr": 0.001, **_ADAM, "decay": 0.0, "amsgrad": False},
    "Adamax": {"lr": 0.002, **_ADAM, "decay": 0.0},
    "Nadam": {"lr": 0.002, **_ADAM, "schedule_decay": 0.004},
}
"""Their parameters in order, with the defaults."""
_WEIGHTS = """init=kernel_initializer W_regularizer=kernel_regularizer b_regularizer=bias_regularizer
    W_constraint=kernel_constraint b_constraint=bias_constraint bias=use_bias"""
RENAMED = {
    "Dense": f"output_dim=units {_WEIGHTS}",
    "Conv1D Conv2D Conv3D": f"""nb_filter=filters filter_length=kernel_size border_mode=padding
        subsample=strides subsample_length=strides {_WEIGHTS}""",
    "MaxPooling1D MaxPooling2D AveragePooling1D AveragePooling2D": """border_mode=padding
        pool_length=pool_size stride=strides""",
    "Dropout": "p=rate",
    "LSTM GRU SimpleRNN": f"""output_dim=units inner_activation=recurrent_activation dropout_W=dropout
        dropout_U=recurrent_dropout inner_init=recurrent_initializer {_WEIGHTS}""",
}
"""Keras 1's arguments of layers, which 2.2 still took."""


def adapt(graph_mode: bool) -> None:
    """Keras 2.2 built graphs, which `K.gradients` and a loss that uses a layer's output need."""
    warnings.filterwarnings("ignore", ".* will be removed in a future version")
    tf.get_logger().addFilter(lambda record: "will be removed" not in record.getMessage())
    if graph_mode:
        version1.use_graphs(tf)
        tf.compat.v1.enable_v2_tensorshape()
    private.seed_operations_by(lambda: int(np.random.randint(10**7)))
    for name, defaults in OPTIMIZERS.items():
        _translate(getattr(tf_keras.optimizers.legacy, name), "__init__", _optimizer(defaults))
    _adapt_layers()
    _adapt_models()
    for tensor in (tf.Tensor, keras_tensor.KerasTensor):
        tensor._keras_shape = property(tf_keras.backend.int_shape)


def _translate(owner: type, method: str, translation: Translation) -> None:
    def call(original: Any, _: Any, arguments: Any, options: Any) -> Any:
        arguments, options = translation(arguments, options)
        return original(*arguments, **options)

    wrapt.wrap_function_wrapper(owner, method, call)


def _renaming(pairs: str) -> Translation:
    names = dict(x.split("=") for x in pairs.split())
    return lambda arguments, options: (arguments, {names.get(k, k): x for k, x in options.items()})


def _optimizer(defaults: Options) -> Translation:
    def translation(arguments: tuple[Any, ...], options: Options) -> tuple[tuple[()], Options]:
        given = defaults | dict(zip(defaults, arguments, strict=False)) | options
        return (), {"learning_rate": given.pop("lr")} | given

    return translation


def _two_sizes(arguments: tuple[Any, ...], options: Options) -> tuple[tuple[Any, ...], Options]:
    """`Conv2D(32, 3, 3)` had a kernel of 3 by 3, and today has a stride of 3."""
    if len(arguments) == 3 and all(isinstance(x, int) for x in arguments):
        return (arguments[0], arguments[1:]), options
    return arguments, options


def _adapt_layers() -> None:
    layers = tf.compat.v1.keras.layers
    for names, pairs in RENAMED.items():
        for name in names.split():
            _translate(getattr(layers, name), "__init__", _renaming(pairs))
    _translate(layers.Conv2D, "__init__", _two_sizes)


def _compiling(arguments: tuple[Any, ...], options: Options) -> tuple[tuple[Any, ...], Options]:
    def shortened(metric: Any) -> Any:
        return "acc" if metric == "accuracy" else metric

    given = dict(zip(("optimizer", "loss", "metrics"), arguments, strict=False)) | options
    for name in OPTIMIZERS:
        if str(given.get("optimizer")).lower() == name.lower():
            given["optimizer"] = getattr(tf_keras.optimizers.legacy, name)()
    given["metrics"] = tf.nest.map_structure(shortened, given.get("metrics"))
    if len(arguments) > 3:
        return (*map(given.pop, ("optimizer", "loss", "metrics")), *arguments[3:]), given
    return (), given


class _KerasHistory(dict[str, Any]):
    """Scripts for a later Keras 2 ask for "accuracy"."""

    def __missing__(self, key: str) -> Any:
        if not str(key).endswith("accuracy"):
            raise KeyError(key)
        return self[key.removesuffix("uracy")]


def _new_history(original: Any, callback: Any, arguments: Any, options: Any) -> None:
    original(*arguments, **options)
    callback.history = _KerasHistory()


def _predict_classes(model: Any, *arguments: Any, **options: Any) -> Any:
    scores = model.predict(*arguments, **options)
    return scores.argmax(-1) if scores.shape[-1] > 1 else (scores > 0.5).astype(np.int32)


def _adapt_models() -> None:
    for model in (tf_keras.Model, training_v1.Model):
        _translate(model, "compile", _compiling)
        _translate(model, "fit", _renaming("nb_epoch=epochs"))
        _translate(model, "fit_generator", _renaming("nb_epoch=epochs max_q_size=max_queue_size"))
    tensors = _renaming("input=inputs output=outputs")
    _translate(tf_keras.Model, "__new__", tensors)
    _translate(functional.Functional, "__init__", tensors)
    wrapt.wrap_function_wrapper(tf_keras.callbacks.History, "__init__", _new_history)
    tf_keras.Sequential.predict_classes = _predict_classes
    tf_keras.Sequential.predict_proba = lambda model, *x, **options: model.predict(*x, **options)
