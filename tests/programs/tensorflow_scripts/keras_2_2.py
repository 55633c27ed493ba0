"""Keras 2.2's spellings, with its optimizers' first steps worked out by hand."""

import keras
import numpy as np
from keras import backend as K
from keras.engine.topology import Layer
from keras.layers import GRU, Convolution2D, Dense, Input
from keras.layers.core import Dropout
from keras.models import Model, Sequential
from keras.optimizers import SGD
from keras.utils import np_utils

x = np.float32([[1, 2]])
for optimizer, step in [
    (SGD(lr=0.5), 0.5 * x),
    (SGD(0.5, 0.9, 0.0, True), 0.5 * 1.9 * x),
    ("adadelta", np.sqrt(1e-7 / 0.05)),
    ("adagrad", 0.01),
    (keras.optimizers.adamax(), 0.002),
]:
    model = Sequential([Dense(output_dim=1, input_dim=2, init="zero", bias=False)])
    model.compile(optimizer, lambda _, y: -K.sum(y))
    model.train_on_batch(x, x[:, :1])
    np.testing.assert_allclose(model.get_weights()[0].T, step + 0 * x, 1e-4)

image = Convolution2D(2, 3, 3, border_mode="same")(Input((6, 6, 1)))
assert image._keras_shape == (None, 6, 6, 2) and K.image_dim_ordering() == "tf"


def trained():
    np.random.seed(0)
    x = np.random.randn(8, 3, 2)
    y = np_utils.to_categorical(x[:, 2, 0] > 0, 2)
    recurrence = GRU(2, input_shape=(3, 2))
    assert isinstance(recurrence, Layer) and not recurrence.reset_after
    model = Sequential([recurrence, Dropout(0.1), Dense(2, activation="softmax")])
    model.compile("sgd", "categorical_crossentropy", metrics=["accuracy"])
    history = model.fit(x, y, nb_epoch=2, validation_data=(x, y), verbose=0).history
    assert history.keys() == {"loss", "acc", "val_loss", "val_acc"}
    assert np.mean(model.predict_classes(x) == y.argmax(1)) == history["val_acc"][-1]
    return history["loss"]


assert trained() == trained()

given = Input((2,))
square = Model(input=given, output=keras.layers.multiply([given, given]))
np.testing.assert_allclose(K.function([given], K.gradients(square.output, given))([x])[0], 2 * x)

a, b = np.random.randn(2, 2, 3, 4, 5).astype("f")
for left, right, axes, formula in (
    (a, b, 3, "bhik,bhjk->bhij"),
    (a[..., :4], b, None, "bhik,bhkj->bhij"),
    (a[..., 0], b, [2, 2], "bhk,bhkj->bhj"),
):
    product = K.eval(K.batch_dot(K.constant(left), K.constant(right), axes))
    np.testing.assert_allclose(product, np.einsum(formula, left, right), 1e-4, 1e-5)
