"""TensorFlow 2, knowing nothing of gingham."""

import tempfile
from functools import partial
from pathlib import Path

import numpy as np
import tensorflow as tf
from scenario import TOKENS, X, case, counts, fitted, main, normal, raised


@case
def seeded_streams():
    generator = tf.random.Generator.from_seed(4)

    @tf.function
    def draw(seed):
        total = tf.zeros(3)
        for _ in tf.range(3):
            total += tf.random.uniform([3], seed=5)
        return [
            total,
            tf.random.normal([7]),
            tf.random.truncated_normal([41], seed=-2),
            tf.random.uniform([5], -3, 90, tf.int32),
            tf.random.stateless_normal([3], seed),
            tf.random.stateless_uniform([3], seed, 0, 1 << 20, tf.int64),
            tf.random.stateless_uniform([3], seed, None, None, tf.int32) % 1000,
            generator.normal([5]),
        ]

    tf.random.set_seed(1)
    first = [draw(tf.constant([-n, 2])) for n in range(3)]
    tf.random.set_seed(1)
    return first, draw(tf.constant([0, 2])), generator.uniform([2])


@case
def variables_are_current():
    w = tf.Variable(normal(6))
    step = tf.function(lambda: w.assign_add(tf.sin(w)))
    options = tf.data.Options()
    options.experimental_optimization.apply_default_optimizations = options.autotune.enabled = False
    scaled = tf.data.Dataset.range(9).map(lambda n: tf.cast(n, tf.float32) * w)
    scaled = iter(scaled.with_options(options))
    seen = []
    for look in (w.numpy, lambda: w * 2, lambda: tf.add_n([w, w]), lambda: w[2].assign(7.0)):
        step()
        seen.append(np.array(look()))
    with tempfile.TemporaryDirectory() as folder:
        step()
        path = (checkpoint := tf.train.Checkpoint(w=w)).save(f"{folder}/w")
        step()
        checkpoint.restore(path)
    return seen, step(), [next(scaled) for _ in range(2)]


@case
def no_weight_is_copied_per_step():
    w = tf.Variable(normal(6, 6))
    step = tf.function(lambda x: tf.reduce_sum(w.assign_sub(0.01 * tf.transpose(x) @ x @ w)))
    step(X)
    before = counts().get("variables copied", 0)
    return [step(X) for _ in range(5)], counts().get("variables copied", 0) - before


@case
def errors_are_raised():
    w = tf.Variable(1.0)

    @tf.function
    def step(x, row):
        tf.debugging.assert_less(x, 5.0)
        w.assign_add(tf.debugging.check_numerics(1 / x, "inverse") + tf.gather(X[0], row))

    cases = [(1.0, 0), (9.0, 0), (0.0, 0), (1.0, 6), (2.0, 5)]
    return [raised(step, tf.constant(x), tf.constant(row)) for x, row in cases], w


@case
def host_work_inside_a_step():
    w, seen = tf.Variable(normal(6, 3)), []

    @tf.function
    def train(data):
        for x in data:
            with tf.GradientTape() as tape, tf.device("/gpu:0"):
                y = tf.tanh(x @ w)
                with tf.device("/cpu:0"):
                    loss = tf.reduce_sum(
                        tf.cond(y[0, 0] > 0, partial(tf.square, y), partial(tf.exp, y))
                    )
            with tf.control_dependencies([w.assign_sub(0.01 * tape.gradient(loss, w))]):
                tf.py_function(lambda loss: seen.append([float(loss), w.numpy()]), [loss], [])
            tf.summary.scalar("loss", loss, 0)

    with (
        tempfile.TemporaryDirectory() as folder,
        tf.summary.create_file_writer(folder).as_default(),
    ):
        train(tf.data.Dataset.from_tensor_slices(X).batch(8))
        tf.summary.flush()
        return seen, w, sum(x.read_bytes().count(b"loss") for x in Path(folder).iterdir())


@case
def a_function_under_an_eager_tape():
    w = tf.Variable(normal(6, 3))
    model = tf.function(lambda x, n: tf.reduce_sum(tf.reshape(tf.tanh(x @ w), [n, -1])[0] ** 2))
    with tf.GradientTape() as tape:
        loss = model(X, tf.constant(4)) + model(X, tf.constant(2))
    return loss, tape.gradient(loss, w)


@case
def a_saved_model():
    module = tf.Module()
    module.w = tf.Variable(normal(6))
    module.step = tf.function(lambda: module.w.assign_add(tf.cos(module.w)))
    module.step()
    with tempfile.TemporaryDirectory() as folder:
        tf.saved_model.save(module, folder)
        loaded = tf.saved_model.load(folder)
    return loaded.step()


@case
def keras_recurrence():
    def layers(of):
        return of.Embedding(11, 4), of.LSTM(5), of.BatchNormalization(), of.Dropout(0.2)

    return fitted(tf.keras, layers, "sgd", TOKENS, steps_per_execution=2)


@case
def legacy_keras_sparse_updates():
    import tf_keras

    def layers(of):
        image = of.Reshape((5, 2, 2)), of.BatchNormalization(fused=True), of.Reshape((5, 4))
        return of.Embedding(30, 4), *image, of.GRU(3), of.Dropout(0.2)

    return fitted(tf_keras, layers, tf_keras.optimizers.legacy.Nadam(), TOKENS)


@case
def what_cannot_be_compiled():
    @tf.function
    def function(x):
        kept = tf.boolean_mask(x, tf.exp(x) > 2)
        return tf.reduce_sum(kept**2) + tf.random.gamma([2], 2.0, seed=1)

    tf.random.set_seed(0)
    return function(X), function(-X)


if __name__ == "__main__":
    main()
