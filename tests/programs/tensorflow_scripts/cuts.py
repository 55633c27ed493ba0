"""Programs that are shared between the host and the device, knowing nothing of gingham."""

import numpy as np
import tensorflow as tf
from scenario import TOKENS, X, case, fitted, main, normal, raised


def gradient(function, w):
    def of(*arguments):
        with tf.GradientTape() as tape:
            y = function(*arguments)
        return tape.gradient(y, w)

    return of


@case
def a_list_that_grows():
    @tf.function
    def squares(x):
        items = tf.TensorArray(tf.float32, 0, dynamic_size=True)
        for n in tf.range(tf.size(x)):
            items = items.write(n, x[n] ** 2)
        return items.stack()

    return squares(X[0]), squares(X[1, :2])


@case
def shapes_with_the_same_bytes():
    fill = tf.function(lambda n: tf.sin(tf.ones(tf.reduce_sum(n, 0))), reduce_retracing=True)
    return [fill(tf.reshape([1, 2, 3, 1], x)).shape.as_list() for x in ([4, 1], [1, 4], [2, 2])]


@case
def bad_indices_raise():
    w = tf.Variable(X)
    read = tf.function(
        lambda n: tf.sin(w[n]) + tf.gather_nd(w, [n, n]) + tf.cast(6 // n, tf.float32)
    )
    return [raised(read, tf.constant(n)) for n in (1, 0, 6, 24, -1)], read(tf.constant(2))


@case
def branches_with_gradients_and_effects():
    w, taken = tf.Variable(normal(6, 3)), tf.Variable(0)

    def model(n):
        def dropped():
            taken.assign_add(1)
            return tf.nn.dropout(tf.tanh(X @ w), 0.3, seed=2)

        y = tf.cond(n > 0, dropped, lambda: tf.gather(tf.sin(X @ w), tf.range(24) + n))
        return tf.switch_case(n, [lambda: tf.exp(y), lambda: y * y])

    tf.random.set_seed(0)
    steps = tf.function(gradient(model, w)), gradient(tf.function(model), w)
    return [step(tf.constant(n)) for step in steps for n in (1, 0, 5)], taken


@case
def text_ahead_of_a_recurrence():
    words = np.array([" ".join("abcdefghijk"[n] for n in row) for row in TOKENS], object)
    text = tf.keras.layers.TextVectorization(vocabulary=list("abcdefgh"))

    def layers(of):
        return text, of.Embedding(10, 4), of.GRU(3)

    return fitted(tf.keras, layers, "rmsprop", tf.constant(words))


@case
def a_recurrence_under_an_eager_tape():
    tf.keras.utils.set_random_seed(0)
    layer = tf.keras.layers.GRU(3)
    layer.build((None, 4, 6))
    return gradient(tf.function(layer), layer.trainable_weights)(tf.reshape(X, [6, 4, 6]))


@case
def variables_made_in_the_first_call():
    made = []

    @tf.function
    def function(x):
        if not made:
            made.append(tf.Variable(tf.random.stateless_gamma([6, 6], [1, 2], 2.0)))
            made.append(tf.Variable(tf.linalg.qr(x[:6])[0]))
        return x @ made[0] @ made[1]

    return function(X), function(-X)


@case
def augmentation():
    def layers(of):
        return of.RandomRotation(0.2), of.Conv2D(2, 2), of.UpSampling2D(), of.Flatten()

    return fitted(tf.keras, layers, "adam", normal(24, 5, 4, 1))


if __name__ == "__main__":
    main()
