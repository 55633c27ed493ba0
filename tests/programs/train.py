"""A small training run that knows nothing of gingham. Prints some of its losses as JSON."""

import json
import sys

import jax
import jax.numpy as jnp
import numpy as np


def loss_of(weights, x, y):
    with jax.named_scope("hidden"):
        hidden = jnp.tanh(x @ weights[0])
    return jnp.mean(jnp.exp(-jnp.abs(hidden @ weights[1])) + (hidden @ weights[1] - y) ** 2)


@jax.jit
def step(weights, squares, x, y):
    loss, gradients = jax.value_and_grad(loss_of)(weights, x, y)
    with jax.named_scope("optimizer"):
        squares = [0.9 * s + 0.1 * g * g for s, g in zip(squares, gradients, strict=True)]
        sizes = [jnp.sqrt(s) + 1e-3 for s in squares]  # The square root.
        return (
            [w - 1e-3 * g / s for w, g, s in zip(weights, gradients, sizes, strict=True)],
            squares,
            loss,
        )


def losses(steps):
    random = np.random.default_rng(0)
    x, y = (random.standard_normal(shape, np.float32) for shape in ((384, 64), (384, 8)))
    weights = [random.standard_normal(shape, np.float32) / 8 for shape in ((64, 48), (48, 8))]
    squares, history = [np.zeros_like(w) for w in weights], []
    for _ in range(steps):
        weights, squares, loss = step(weights, squares, x, y)
        history.append(loss)
    return [float(loss) for loss in history[:: steps // 5]] + [
        float(abs(np.asarray(weights[0])).sum())
    ]


if __name__ == "__main__":
    print(json.dumps(losses(int(sys.argv[1]))))
