"""`gingham demo`: an ordinary Keras program, with a display around it."""

import statistics
import time
from typing import Any

import keras
import numpy as np
from rich.console import Console
from rich.progress import BarColumn, Progress, TextColumn
from sklearn.datasets import load_digits

from gingham.engine.local import engine

BATCH = 50
TRAINING_ROWS = 1500


def train(epochs: int) -> None:
    console = Console(highlight=False, markup=False)
    info = engine().device.info
    console.print(
        f"Device: {info.name} ({info.label}, {'GPU' if info.kind else 'CPU'}, driver {info.driver})"
    )

    digits = load_digits()
    order = np.random.default_rng(0).permutation(len(digits.target))
    images = (digits.images[order, ..., None] / 16).astype(np.float32)
    labels = digits.target[order].astype(np.int32)
    keras.utils.set_random_seed(0)
    with Progress(
        TextColumn("{task.description}"), BarColumn(), console=console, transient=True
    ) as progress:
        task = progress.add_task(
            "Compiling and auditing kernels", total=epochs * TRAINING_ROWS // BATCH
        )
        ends: list[float] = []

        def after_step(batch: int, logs: Any) -> None:
            ends.append(time.perf_counter())
            progress.update(task, advance=1, description="Training")

        def after_epoch(epoch: int, logs: Any) -> None:
            console.print(
                f"Epoch {epoch + 1}/{epochs}: loss {logs['loss']:.3f}, accuracy {logs['accuracy']:.1%}"
            )

        model = _network()
        display = keras.callbacks.LambdaCallback(
            on_train_batch_end=after_step, on_epoch_end=after_epoch
        )
        model.fit(
            images[:TRAINING_ROWS],
            labels[:TRAINING_ROWS],
            BATCH,
            epochs,
            verbose=0,
            callbacks=[display],
        )
        unseen = labels[TRAINING_ROWS:]
        guesses = model.predict(images[TRAINING_ROWS:], batch_size=len(unseen), verbose=0).argmax(
            -1
        )

    report = engine().report
    console.print(f"Accuracy on {len(unseen)} unseen digits: {np.mean(guesses == unseen):.1%}")
    console.print(f"Step time: {1e3 * statistics.median(np.diff(ends)):.2f} ms")
    console.print(
        f"Checks: {report.counts['kernels audited']} kernels audited, {len(report.findings)} findings"
    )


def _network() -> Any:
    layers = keras.layers
    model = keras.Sequential([
        keras.Input((8, 8, 1)),
        layers.Conv2D(16, 3, padding="same", activation="relu"),
        layers.Conv2D(32, 3, activation="relu"),
        layers.MaxPooling2D(),
        layers.Flatten(),
        layers.Dense(10),
    ])  # fmt: skip
    loss = keras.losses.SparseCategoricalCrossentropy(from_logits=True)
    model.compile(keras.optimizers.Adam(3e-3), loss, metrics=["accuracy"])
    return model
