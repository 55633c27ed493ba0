"""Runs a script's cases, and prints each one's numbers and how often it called the device."""

import json
import sys

import numpy as np

CASES = {}


def case(function):
    CASES[function.__name__] = function
    return function


def normal(*shape):
    return np.random.default_rng(shape).standard_normal(shape, np.float32)


X, LABELS = normal(24, 6), np.arange(24) % 3
TOKENS = np.arange(24 * 5).reshape(24, 5) * 7 % 11


def fitted(keras, layers, optimizer, x, **options):
    keras.utils.set_random_seed(0)
    model = keras.Sequential(
        [
            keras.Input(x.shape[1:], dtype="string" if x.ndim == 1 else None),
            *layers(keras.layers),
            keras.layers.Dense(3),
        ]
    )
    loss = keras.losses.SparseCategoricalCrossentropy(from_logits=True)
    model.compile(optimizer, loss, metrics=["accuracy"], **options)
    history = model.fit(x, LABELS, batch_size=8, epochs=2, shuffle=False, verbose=0).history
    tested = model.evaluate(x, LABELS, verbose=0), model.predict(x, verbose=0)
    return history["loss"], history["accuracy"], tested, model.get_weights()


def raised(function, *arguments):
    """1 for TensorFlow's own error."""
    try:
        function(*arguments)
    except Exception as error:
        return float(type(error).__name__ == "InvalidArgumentError")
    return 0.0


def counts():
    engines = getattr(sys.modules.get("gingham.engine.local"), "opened", {})
    return dict(engines[0].report.counts) if engines else {}


def flat(values):
    if isinstance(values, list | tuple):
        return [x for value in values for x in flat(value)]
    return np.asarray(values, float).ravel().tolist()


def main():
    results = {}
    for name in sys.argv[1:] or CASES:
        before = counts().get("calls", 0)
        print(name, file=sys.stderr, flush=True)
        results[name] = {"numbers": flat(CASES[name]()), "calls": counts().get("calls", 0) - before}
    print(json.dumps(results))
