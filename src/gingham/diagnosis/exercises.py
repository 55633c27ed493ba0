"""Small JAX programs of the kinds that drivers get wrong. Each runs on whichever device is the default."""

import functools
import time
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from gingham.base.dtypes import Array, widened
from gingham.checks.probes import spread
from gingham.graph.nodes import NARROW_FACTORS

AWKWARD = (127, 128, 129)
STEPS = 10


def _normal(*shape: int) -> Array:
    return np.random.default_rng(shape).standard_normal(shape, np.float32)


def built_ins() -> Any:
    """The checks probe each over all of float32 before its first use. These are the usual values."""
    functions = "sqrt rsqrt cbrt exp expm1 log log1p tanh sin cos tan erf logistic".split()
    x = np.clip(np.nan_to_num(np.abs(spread(4099, np.random.default_rng(0)))), 1e-20, 1.5)

    def everything(x: Any) -> Any:
        pairs = [f(x, x[::-1] + 0.25) for f in (lax.pow, lax.atan2, lax.rem, lax.div)]
        return [getattr(lax, name)(x) for name in functions], pairs

    return jax.jit(everything)(x)


def random_numbers() -> Any:
    def moments(seed: Any) -> Any:
        key, shape, random = jax.random.key(seed), (20_001,), jax.random
        draws = [draw(key, shape) for draw in (random.normal, random.uniform, random.exponential)]
        draws += [
            random.truncated_normal(key, -2, 2, shape),
            random.bernoulli(key, 0.3, shape) * 1.0,
        ]
        return [(x[:99], x.mean() + 1, x.var()) for x in draws]

    return jax.jit(moments)(123)


def copies() -> Any:
    arrays = [_normal(size) for size in (1, 1023, 65_537, 1 << 20, (5 << 20) + 3)]
    return [np.asarray(jax.device_put(x)) for x in arrays]


def barriers() -> Any:
    return jax.jit(lambda x: (x.sum(1), x.max(0), jax.nn.softmax(x)))(_normal(129, 1023))


def synchronisation() -> Any:
    def step(x: Any, _: None) -> tuple[Any, None]:
        return jnp.roll(x, 1) + 1, None

    return jax.jit(lambda x: lax.scan(step, x, length=2500)[0])(np.arange(257, dtype=np.float32))


def matmul() -> Any:
    operands = [(_normal(size, 200 + size), _normal(200 + size, size)) for size in AWKWARD]
    return jax.jit(lambda pairs: [a @ b for a, b in pairs])(operands)


def narrow_products() -> Any:
    """Matrix units do these, where there are any."""
    a, b = 20 * _normal(129, 200), 20 * _normal(200, 136)
    product = jax.jit(lambda a, b: jnp.matmul(a, b, preferred_element_type=widened(a.dtype)))
    return [product(a.astype(x), b.astype(x)) for x in NARROW_FACTORS]


def _convolve(x: Any, kernel: Any, stride: int = 1) -> Any:
    layout = ("NHWC", "HWIO", "NHWC")
    return lax.conv_general_dilated(x, kernel, (stride, stride), "SAME", dimension_numbers=layout)


def convolution() -> Any:
    def gradients(x: Any, stride: int) -> Any:
        energy = lambda x, kernel: jnp.square(_convolve(x, kernel, stride)).sum()  # noqa: E731
        return jax.grad(energy, (0, 1))(x, _normal(3, 3, 5, 7))

    batches = [_normal(size, 9, 9, 5) for size in AWKWARD]
    return jax.jit(lambda xs: list(map(gradients, xs, (1, 2, 1))))(batches)


def _dense(weights: Sequence[Any], x: Any) -> Any:
    return jnp.tanh(x.reshape(len(x), -1) @ weights[0]) @ weights[1]


def _cnn(weights: Sequence[Any], x: Any) -> Any:
    h = jax.nn.softplus(_convolve(x[..., None], weights[0]))
    return jnp.tanh(_convolve(h, weights[1], 2)).reshape(len(x), -1) @ weights[2]


def _lstm(weights: Sequence[Any], x: Any) -> Any:
    def step(state: Any, row: Any) -> Any:
        keep, take, show, new = jnp.split(jnp.concatenate([state[0], row], 1) @ weights[0], 4, 1)
        cell = jax.nn.sigmoid(keep) * state[1] + jax.nn.sigmoid(take) * jnp.tanh(new)
        return (jax.nn.sigmoid(show) * jnp.tanh(cell), cell), None

    blank = jnp.zeros((len(x), len(weights[1])))
    return lax.scan(step, (blank, blank), x.swapaxes(0, 1))[0][0] @ weights[1]


NETWORKS: dict[str, tuple[Callable[..., Any], list[tuple[int, ...]]]] = {
    "Adam": (_dense, [(784, 64), (64, 10)]),
    "CNN": (_cnn, [(3, 3, 1, 32), (3, 3, 32, 64), (14 * 14 * 64, 10)]),
    "LSTM": (_lstm, [(32 + 28, 4 * 32), (32, 10)]),
}


@functools.partial(jax.jit, static_argnums=0)
def _adam_step(network: Any, state: Any, x: Any, labels: Any) -> Any:
    def loss_of(weights: Any) -> Any:
        return -jnp.mean(jax.nn.log_softmax(network(weights, x))[jnp.arange(len(x)), labels])

    loss, gradients = jax.value_and_grad(loss_of)([weight for weight, _, _ in state])
    new = []
    for (weight, mean, square), gradient in zip(state, gradients, strict=True):
        mean, square = 0.9 * mean + 0.1 * gradient, 0.999 * square + 0.001 * gradient**2
        new.append((weight - 1e-4 * mean / (jnp.sqrt(square) + 1e-7), mean, square))
    return new, loss


def training(name: str, steps: int = STEPS, times: list[float] | None = None) -> list[float]:
    """The losses. `times` receives each step's seconds."""
    network, shapes = NETWORKS[name]
    weights = [_normal(*shape) / np.float32(np.prod(shape[:-1])) ** 0.5 for shape in shapes]
    state, losses = [(x, 0 * x, 0 * x) for x in weights], []
    x, labels = _normal(128, 28, 28), np.arange(128) % 10
    for _ in range(steps):
        started = time.perf_counter()
        state, loss = _adam_step(network, state, x, labels)
        losses.append(float(loss))
        if times is not None:
            times.append(time.perf_counter() - started)
    return losses
