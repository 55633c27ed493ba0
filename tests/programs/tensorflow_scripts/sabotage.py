"""Breaks gingham's own translation in several ways. The program must get TensorFlow's answers anyway."""

import gc
import weakref

import numpy as np
import tensorflow as tf
from scenario import counts, normal

from gingham.engine import local
from gingham.frontends.tensorflow import program, rewrites, versions

X, on_host = normal(8, 3), local.engine().report.on_host


def mistranslated():
    w.assign_add(tf.math.sinh(w) * tf.random.uniform([3], seed=1))


def magnified():
    """The bias's gradient is exactly zero, and Adam's first step is as long for any other."""
    with tf.GradientTape() as tape:
        loss = tf.reduce_sum(tf.abs(np.float32([[1], [-1]]) + bias))
    adam.apply([tape.gradient(loss, bias)], [bias])


def unplanned(x):
    return tf.exp(x)


def trained(step):
    tf.random.set_seed(0)
    w.assign(X[0])
    for _ in range(3):
        step()
    return w.numpy()


w, rewrites.RULES["Sinh"] = tf.Variable(X[0]), lambda _, x: tf.sin(x)
np.testing.assert_allclose(trained(tf.function(mistranslated)), trained(mistranslated), 1e-5)
assert on_host == {"everything", "part of mistranslated"}

bias, adam = tf.Variable([0.0]), tf.keras.optimizers.Adam()
rewrites.RULES["Sum"] = lambda _, x, axes: tf.reduce_sum(x, axes) + 1e-7
tf.function(magnified)()
assert bias.numpy() != 0 and counts()["segments compared with TensorFlow"] == 2

versions.MOST_KEPT, made, load = 3, [], versions.Versions._load


def watched(*arguments):
    made.append(weakref.ref(version := load(*arguments)))
    return version


versions.Versions._load = watched
double = tf.function(lambda x: x + x, [tf.TensorSpec([None])])
for size in range(1, 35):
    assert double(np.ones(size, "f4")).numpy().sum() == 2 * size
gc.collect()
assert (len(made), sum(x() is not None for x in made)) == (34, 3)

program.cut_into_runs = lambda _: 1 / 0
np.testing.assert_allclose(tf.function(unplanned)(X), np.exp(X), 1e-5)
assert on_host == {"everything", "part of mistranslated", "unplanned"}
