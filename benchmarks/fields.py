"""Work in JAX from other fields than the training of networks."""

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from on_jax import calling, integers, normal, summarise
from timing import main


def n_body():
    """Ten steps of 8,192 bodies that all attract each other."""

    def step(state, _):
        places, speeds = state
        gaps = places[None] - places[:, None]
        pull = (gaps * lax.rsqrt(jnp.square(gaps).sum(-1, keepdims=True) + 0.01) ** 3).sum(1)
        return (places + 1e-3 * speeds, speeds + 1e-6 * pull), None

    return calling(lambda *x: lax.scan(step, x, length=10)[0], normal(8192, 3), normal(8192, 3))


def heat_equation():
    """100 steps of a five-point stencil on 2,048 x 2,048 cells."""

    def step(_, u):
        return u + 0.1 * (sum(jnp.roll(u, n, axis) for n in (1, -1) for axis in (0, 1)) - 4 * u)

    return calling(lambda u: lax.fori_loop(0, 100, step, u), normal(2048, 2048))


def k_means():
    """Ten rounds for 500,000 points and 256 centres."""

    def fit(points):
        def step(_, centres):
            nearest = (jnp.square(centres).sum(1) - 2 * points @ centres.T).argmin(1)
            counts = jnp.bincount(nearest, length=256)[:, None]
            return jax.ops.segment_sum(points, nearest, 256) / jnp.maximum(counts, 1)

        return lax.fori_loop(0, 10, step, points[:256])

    return calling(fit, normal(500_000, 32))


def nearest_neighbours():
    """The ten best of 200,000 embeddings, for each of 512 queries."""
    return calling(lambda q, x: lax.top_k(q @ x.T, 10), normal(512, 128), normal(200_000, 128))


def page_rank():
    """20 products with a sparse matrix of four million entries."""

    def rank(sources, targets):
        def step(_, x):
            return 0.15 + 0.85 * jax.ops.segment_sum(x[sources] / 8, targets, len(x))

        return lax.fori_loop(0, 20, step, jnp.ones(500_000))

    return calling(rank, integers(500_000, 4_000_000), integers(500_000, 4_000_000))


def option_pricing():
    """A million paths of 64 steps, and a quantile of what they pay."""

    def price(key):
        paths = jnp.exp(jnp.cumsum(0.02 * jax.random.normal(key, (1 << 20, 64)), 1))
        payoffs = jnp.maximum(paths.mean(1) - 1, 0)
        return payoffs.mean(), jnp.quantile(payoffs, 0.99)

    return calling(price, jax.random.key(0))


def gaussian_process():
    """The gradient of the marginal likelihood of 2,000 points."""

    def loss(scale, x, y):
        kernel = jnp.exp(-jnp.square((x[:, None] - x) / scale).sum(-1)) + 0.1 * jnp.eye(len(x))
        factor = jnp.linalg.cholesky(kernel)
        white = jax.scipy.linalg.solve_triangular(factor, y, lower=True)
        return white @ white / 2 + jnp.log(jnp.diag(factor)).sum()

    return calling(jax.value_and_grad(loss), jnp.ones(4), normal(2000, 4), normal(2000))


def kalman_filters():
    """20 steps of 4,096 filters, each with 8 states and 6 measurements."""

    def run(a, h, readings):
        def step(state, z):
            x, p = a @ state[0], a @ state[1] @ a.T + jnp.eye(8)
            gain = jnp.linalg.solve(h @ p @ h.T + jnp.eye(6), h @ p).T
            return (x + gain @ (z - h @ x), p - gain @ h @ p), None

        return lax.scan(step, (jnp.zeros(8), jnp.eye(8)), readings)[0][0]

    models = normal(4096, 8, 8, scale=0.2), normal(4096, 6, 8, scale=0.3)
    return calling(jax.vmap(run), *models, normal(4096, 20, 6))


def linear_system():
    """2,048 dense equations."""
    return calling(jnp.linalg.solve, normal(2048, 2048) + 50 * jnp.eye(2048), normal(2048, 16))


def state_space_model():
    """The gradient of a linear recurrence over 4,096 tokens, as a parallel scan."""

    def loss(decay, x):
        combine = lambda a, b: (a[0] * b[0], b[0] * a[1] + b[1])  # noqa: E731
        return jnp.square(
            lax.associative_scan(combine, (jax.nn.sigmoid(decay), x), axis=1)[1]
        ).mean()

    return calling(jax.value_and_grad(loss, (0, 1)), normal(8, 4096, 512), normal(8, 4096, 512))


def quantised(dtype):
    """A vector through eight layers of 4,096 x 4,096 weights, with a scale for each row."""

    def run(x, layers, scales):
        for weights in layers:
            x = jnp.tanh(x @ weights.astype(x.dtype) * scales)
        return x

    layers = [np.asarray(integers(15, 4096, 4096) - 7).astype(dtype) for _ in range(8)]
    scales = normal(4096, dtype=jnp.bfloat16, scale=0.004)
    return calling(run, normal(1, 4096, dtype=jnp.bfloat16), jax.device_put(layers), scales)


def long_attention(tokens=16_384):
    """The gradient of causal attention with 8 heads of 64."""

    def loss(q, k, v):
        return jax.nn.dot_product_attention(q, k, v, is_causal=True).astype(jnp.float32).sum()

    return calling(
        jax.grad(loss, (0, 1, 2)), *(normal(1, tokens, 8, 64, dtype=jnp.bfloat16) for _ in "qkv")
    )


WORKLOADS = {
    x.__name__: x
    for x in (
        *(n_body, heat_equation, k_means, nearest_neighbours, page_rank, option_pricing),
        *(gaussian_process, kalman_filters, linear_system, state_space_model, long_attention),
    )
} | {"int8_layers": lambda: quantised(jnp.int8), "int4_layers": lambda: quantised(jnp.int4)}

if __name__ == "__main__":
    main(WORKLOADS, summarise)
