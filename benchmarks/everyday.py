"""Everyday work in Keras and JAX, at the precision that its users choose.

Float32 products run at JAX's default precision, which CUDA serves with TF32.
"""

import os
import sys

os.environ["KERAS_BACKEND"] = "jax"

import jax
import jax.numpy as jnp
import keras
import numpy as np
from keras import layers
from on_jax import calling, integers, normal, rng, summarise
from timing import main

from gingham.cli.models import MODELS


def fitting(build, batch, policy="float32", steps=1 if "--once" in sys.argv else 10, tokens=None):
    """One unit is `steps` steps of `fit`."""
    keras.utils.set_random_seed(0)
    keras.config.set_dtype_policy(policy)
    model = build()
    model.compile("adam", keras.losses.SparseCategoricalCrossentropy(from_logits=True))
    shape = (batch * steps, *model.input_shape[1:])
    x = rng.integers(0, tokens, shape, np.int32) if tokens else rng.random(shape, np.float32)
    y = rng.integers(
        0, model.output_shape[-1], (batch * steps, *model.output_shape[1:-1]), np.int32
    )
    return lambda: model.fit(x, y, batch_size=batch, shuffle=False, verbose=0).history["loss"][-1]


def unet():
    def block(x, width):
        for _ in range(2):
            x = layers.Conv2D(width, 3, padding="same")(x)
            x = layers.Activation("swish")(layers.GroupNormalization(8)(x))
        return x

    inputs = x = keras.Input((128, 128, 3))
    skips = []
    for width in (32, 64, 128):
        skips.append(block(x, width))
        x = layers.MaxPooling2D()(skips[-1])
    x = block(x, 256)
    for skip in reversed(skips):
        x = layers.Conv2DTranspose(skip.shape[-1], 2, strides=2)(x)
        x = block(layers.Concatenate()([x, skip]), skip.shape[-1])
    return keras.Model(inputs, layers.Conv2D(4, 1)(x))


def text_lstm():
    return keras.Sequential(
        [
            keras.Input((200,), dtype="int32"),
            layers.Embedding(20_000, 128),
            layers.LSTM(256, return_sequences=True),
            layers.LSTM(256),
            layers.Dense(2),
        ]
    )


def recommender():
    return keras.Sequential(
        [
            keras.Input((26,), dtype="int32"),
            layers.Embedding(1_000_000, 32),
            layers.Flatten(),
            layers.Dense(512, activation="relu"),
            layers.Dense(256, activation="relu"),
            layers.Dense(2),
        ]
    )


def gpt_weights(depth, width, dtype):
    shapes = {
        "qkv": (width, 3 * width),
        "out": (width, width),
        "up": (width, 4 * width),
        "down": (4 * width, width),
    }
    blocks = [
        {k: normal(*s, dtype=dtype, scale=0.02) for k, s in shapes.items()} for _ in range(depth)
    ]
    return {"tokens": normal(32_000, width, dtype=dtype, scale=0.02), "blocks": blocks}


def gpt_block(w, x, attend):
    def norm(h):
        return jax.nn.standardize(h.astype(jnp.float32)).astype(h.dtype)

    q, k, v = (h.reshape(*x.shape[:2], -1, 64) for h in jnp.split(norm(x) @ w["qkv"], 3, -1))
    x = x + attend(q, k, v).reshape(x.shape) @ w["out"]
    return x + jax.nn.gelu(norm(x) @ w["up"]) @ w["down"]


def gpt_training():
    """Six blocks over 8 x 1,024 tokens in bfloat16, with float32 master weights."""

    def loss(weights, tokens):
        weights = jax.tree.map(lambda w: w.astype(jnp.bfloat16), weights)
        x = weights["tokens"][tokens[:, :-1]]
        for w in weights["blocks"]:
            x = gpt_block(
                w, x, lambda q, k, v: jax.nn.dot_product_attention(q, k, v, is_causal=True)
            )
        chances = jax.nn.log_softmax((x @ weights["tokens"].T).astype(jnp.float32))
        return -jnp.take_along_axis(chances, tokens[:, 1:, None], -1).mean()

    def step(weights, tokens):
        value, gradients = jax.value_and_grad(loss)(weights, tokens)
        return value, jax.tree.map(lambda w, g: w - 0.01 * g, weights, gradients)

    return calling(step, gpt_weights(6, 768, jnp.float32), integers(32_000, 8, 1025))


def gpt_generation():
    """64 tokens from twelve blocks with a key-value cache, sampled from the top 40."""

    def generate(weights, key):
        def next_token(state, place):
            token, caches = state
            x, kept = weights["tokens"][token][:, None], []
            for w, cache in zip(weights["blocks"], caches, strict=True):

                def attend(q, *new, cache=cache):
                    kept.append(
                        [
                            jax.lax.dynamic_update_slice_in_dim(c, n, place, 1)
                            for c, n in zip(cache, new, strict=True)
                        ]
                    )
                    return jax.nn.dot_product_attention(q, *kept[-1], mask=jnp.arange(512) <= place)

                x = gpt_block(w, x, attend)
            best, which = jax.lax.top_k((x[:, 0] @ weights["tokens"].T).astype(jnp.float32), 40)
            token = which[:, jax.random.categorical(jax.random.fold_in(key, place), best[0])]
            return (token, kept), token

        empty = [[jnp.zeros((1, 512, 12, 64), jnp.bfloat16)] * 2] * 12
        return jax.lax.scan(next_token, (jnp.zeros(1, jnp.int32), empty), jnp.arange(64))[1]

    return calling(generate, gpt_weights(12, 768, jnp.bfloat16), jax.random.key(0))


def graph_network():
    """Three rounds over a million edges, whose targets are as skewed as a social network's."""
    targets = jax.device_put((rng.random(1_000_000) ** 4 * 100_000).astype(np.int32))

    def loss(weights, x, sources, targets):
        for w in weights:
            x = jnp.tanh(jax.ops.segment_sum((x @ w)[sources], targets, len(x)) / 10)
        return jnp.square(x).mean()

    weights = [normal(64, 64, scale=0.1) for _ in range(3)]
    return calling(
        jax.value_and_grad(loss),
        weights,
        normal(100_000, 64),
        integers(100_000, 1_000_000),
        targets,
    )


def small_loop():
    """An adaptive solver's kind of loop: 2,000 trips over 64 numbers, ended by a test on the data."""

    def solve(y, w):
        return jax.lax.while_loop(
            lambda s: s[0] < 20, lambda s: (s[0] + 0.01, s[1] + 0.01 * jnp.tanh(w @ s[1])), (0.0, y)
        )[1]

    return calling(solve, normal(64), normal(64, 64, scale=0.1))


def eager():
    """300 small operations without jit, as in a notebook."""
    start, w = normal(64, 64), normal(64, 64, scale=0.1)

    def unit():
        x = start
        for _ in range(100):
            x = jnp.tanh(x @ w) + start
        return x.block_until_ready()

    return unit


def cholesky():
    a = rng.standard_normal((2048, 2048), np.float32)

    def solve(k, y):
        return jax.scipy.linalg.cho_solve(jax.scipy.linalg.cho_factor(k), y)

    return calling(
        solve, jax.device_put(a @ a.T / 2048 + np.eye(2048, dtype=np.float32)), normal(2048)
    )


WORKLOADS = {
    "resnet50": lambda: fitting(MODELS["resnet50"][0], 32),
    "resnet50_float16": lambda: fitting(MODELS["resnet50"][0], 64, "mixed_float16"),
    "transformer_bfloat16": lambda: fitting(MODELS["transformer"][0], 32, "mixed_bfloat16"),
    "efficientnet": lambda: fitting(
        lambda: keras.applications.EfficientNetB0(
            weights=None, classes=10, classifier_activation=None
        ),
        32,
    ),
    "unet": lambda: fitting(unet, 16),
    "text_lstm": lambda: fitting(text_lstm, 64, tokens=20_000),
    "recommender": lambda: fitting(recommender, 4096, tokens=1_000_000),
    "gpt_training": gpt_training,
    "gpt_generation": gpt_generation,
    "graph_network": graph_network,
    "small_loop": small_loop,
    "eager": eager,
    "sort": lambda: calling(jnp.argsort, normal(1 << 24)),
    "cholesky": cholesky,
    "fft": lambda: calling(lambda x: jnp.abs(jnp.fft.rfft2(x)), normal(16, 1024, 1024)),
    "matmul_bfloat16": lambda: calling(
        jnp.matmul, *(normal(8192, 8192, dtype=jnp.bfloat16) for _ in "ab")
    ),
}

if __name__ == "__main__":
    main(WORKLOADS, summarise)
