"""One list of programs, for the comparison with JAX's CPU, for Oclgrind and for mutation."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from tests.helpers.harness import normal, whole

i32 = np.int32


def with_gradients(function):
    def both(*arguments):
        result, pull_back = jax.vjp(function, *arguments)
        return result, pull_back(
            jnp.cos(jnp.arange(result.size, dtype=result.dtype)).reshape(result.shape)
        )

    return both


def lstm(xs, weights, reverse=False):
    def cell(state, x):
        gates = jnp.split(jnp.concatenate([x, state[0]], -1) @ weights, 4, -1)
        enter, keep, leave = map(jax.nn.sigmoid, gates[:3])
        memory = keep * state[1] + enter * jnp.tanh(gates[3])
        return (output := leave * jnp.tanh(memory), memory), output

    return lax.scan(cell, (jnp.zeros_like(xs[0]),) * 2, xs, reverse=reverse)[1]


def convolution(x, kernel, strides, padding="SAME", layout=None, **options):
    space = "DHW"[5 - len(x) :]
    layout = layout or (f"N{space}C", f"{space}IO", f"N{space}C")
    function = functools.partial(
        lax.conv_general_dilated,
        window_strides=strides,
        padding=padding,
        dimension_numbers=layout,
        **options,
    )
    return with_gradients(function), normal(*x), normal(*kernel)


def pooling(initial, combine, size, stride, padding):
    def pool(x):
        return lax.reduce_window(
            x, initial, combine, (1, size, size, 1), (1, stride, stride, 1), padding
        )

    return with_gradients(pool), whole(2, 9, 8, 4)


def batch_norm(x, scale):
    return jax.nn.relu((x - x.mean((0, 1))) * lax.rsqrt(x.var((0, 1)) + 1e-3) * scale)


def attention(q, k):
    scores = jnp.where(jnp.tri(q.shape[1], dtype=bool), jnp.einsum("bqd,bkd->bqk", q, k), -jnp.inf)
    return jax.nn.standardize(jax.nn.softmax(scores) @ k)


def recurrent(weights, xs):
    return lax.scan(lambda h, x: (jnp.tanh(h @ weights + x),) * 2, xs[0], xs)[1]


def adam_step(weights, mean, square, x):
    gradient = jax.grad(lambda w: jax.nn.softplus(x @ w).mean())(weights)
    mean, square = 0.9 * mean + 0.1 * gradient, 0.99 * square**2 + 0.01 * gradient**2
    return weights - 1e-2 * mean / (jnp.sqrt(square) + 1e-7), mean, square


def nested_loops(x, limit):
    def outer(state):
        count, a, b = state
        a = lax.fori_loop(0, 3, lambda i, a: a.at[i].add(a[i + 1]) * 0.5, a)
        return count + 1, b, lax.switch(count - 1, [jnp.negative, lambda a: a + x, jnp.flip], a)

    return lax.while_loop(lambda state: state[0] < limit, outer, (0, x, x))


def views(x):
    y = jnp.pad(x.transpose(2, 0, 1)[::-1, 1:, ::2], [(1, 0), (0, 2), (1, 1)], constant_values=7)
    return jnp.concatenate([y, -y[:2], y[:1]]).reshape(-1, 5).T, lax.pad(
        x, 0.5, [(1, -1, 2), (-1, 0, 0), (0, 3, 1)]
    )


def random_numbers(seed):
    first, second = jax.random.split(jax.random.key(seed))
    return (
        jax.random.normal(first, (7, 33)),
        jax.random.bernoulli(second, 0.3, (260,)),
        jax.random.permutation(first, 19),
    )


def scatters(x, rows, updates):
    return (
        x.at[rows].add(updates),
        x.at[rows, 1:3].max(updates[:, :2]),
        x.at[rows[0]].set(1.0),
        x.at[::2].multiply(3),
    )


def complex_arithmetic(a, b):
    z = lax.complex(a, b)
    functions = [
        jnp.exp,
        jnp.expm1,
        jnp.log,
        jnp.log1p,
        jnp.sqrt,
        jnp.tanh,
        jnp.sin,
        jnp.cos,
        jnp.sign,
    ]
    return [f(z) for f in functions], abs(z), z / z[::-1], z**z, z @ z.conj().T, z.sum(0), z.prod(1)


def complex_movement(z, rows):
    turned = lax.fori_loop(0, 3, lambda i, z: z.at[i].set(z[i + 1] * 1j), z)
    return jnp.sort(z, 0), z.at[rows].multiply(z[:5]), z.at[rows].add(1j), jnp.pad(turned, 1).T


def fourier(x, prime):
    spectrum = jnp.fft.rfft2(x)
    return spectrum, jnp.fft.irfft2(spectrum * 1j, x.shape), jnp.fft.ifft(prime)


def triangular(a, b):
    factor = jnp.linalg.cholesky(a @ a.mT + 3 * jnp.eye(7))
    from_the_right = lax.linalg.triangular_solve(
        factor * (1 + 1j), b.mT + 0j, lower=True, conjugate_a=True
    )
    return (
        factor,
        jax.scipy.linalg.cho_solve((factor, True), b),
        from_the_right,
        jnp.linalg.cholesky(a[0] * 0),
    )


def philox(state):
    return [lax.rng_bit_generator(state, (3, 7), dtype) for dtype in (np.uint32, np.uint8)]


def threefry(state):
    algorithm = lax.RandomAlgorithm.RNG_THREE_FRY
    return [lax.rng_bit_generator(state, x, np.uint32, algorithm) for x in ((), (3, 7, 5), (3, 4))]


CASES = {
    "matmul, ragged": (with_gradients(jnp.matmul), normal(67, 33), normal(33, 129)),
    "matmul, aligned": (with_gradients(jnp.matmul), normal(128, 64), normal(64, 256)),
    "matmul, long": (jnp.matmul, normal(6, 4099), normal(4099, 10)),
    "matmul, batched": (
        lambda a, b: jnp.einsum("ibk,jkb->jib", a, b),
        normal(9, 3, 20),
        normal(12, 20, 3),
    ),
    "matmul, integers": (jnp.matmul, whole(9, 40, dtype=i32), whole(40, 12, dtype=i32)),
    "matrix times vector": (with_gradients(jnp.matmul), normal(37, 300), normal(300)),
    "convolution": convolution((2, 9, 9, 8), (3, 3, 8, 12), (1, 1)),
    "convolution, strided": convolution((2, 10, 9, 3), (3, 4, 3, 8), (2, 3)),
    "convolution, dilated": convolution((2, 20, 4), (3, 4, 5), (1,), "VALID", rhs_dilation=(3,)),
    "convolution, grouped": convolution(
        (2, 8, 7, 7), (12, 2, 3, 3), (2, 2), layout=("NCHW", "OIHW", "NCHW"), feature_group_count=4
    ),
    "convolution, depthwise": convolution(
        (3, 9, 9, 8), (3, 3, 1, 8), (2, 2), feature_group_count=8
    ),
    "convolution, 3-D": convolution((1, 5, 4, 6, 2), (2, 3, 2, 2, 4), (1, 1, 2)),
    "convolution, transposed": convolution((2, 5, 4), (2, 4, 3), (1,), [(2, 1)], lhs_dilation=(3,)),
    "max pooling": pooling(-np.inf, lax.max, 3, 2, "SAME"),
    "sum pooling": pooling(0.0, lax.add, 2, 2, "VALID"),
    "batch normalisation": (with_gradients(batch_norm), normal(41, 67, 12), normal(12)),
    "attention": (with_gradients(attention), normal(3, 40, 16), normal(3, 40, 16, seed=1)),
    "recurrence": (with_gradients(recurrent), normal(16, 16) / 4, normal(5, 6, 16)),
    "optimizer": (adam_step, *(normal(24, 20, seed=n) for n in range(3)), normal(50, 24)),
    "long reductions": (lambda x: (x.sum(), x.max(0), x.argmax(), (x > 3).any(1)), normal(9001, 8)),
    "wide reductions": (
        lambda x: (x.argmin(1), jax.nn.logsumexp(x, 1), x.sum(0)),
        normal(17, 2052),
    ),
    "running totals": (lambda x: (x.cumsum(1), lax.cummax(x, 0, reverse=True)), whole(5, 300)),
    "views": (views, normal(4, 6, 3)),
    "embedding": (
        lambda table, ids: with_gradients(lambda t: t[ids])(table),
        normal(11, 8),
        whole(5, 9, low=0, high=11, dtype=i32),
    ),
    "scatters": (scatters, normal(6, 4), i32([5, 0, 9, 0, -7, 5]), normal(6, 4, seed=1)),
    "segment sums": (
        lambda x, rows: jax.ops.segment_sum(x, rows, 5),
        normal(150, 4),
        whole(150, low=-1, high=6, dtype=i32),
    ),
    "dynamic slices": (
        lambda x, i: (
            lax.dynamic_slice(x, (i, i), (2, 4)),
            lax.dynamic_update_slice(x, -x[:2, :4], (i, 1)),
        ),
        normal(5, 8),
        i32(9),
    ),
    "sorting": (
        lambda x, y: (jnp.argsort(x, 0), lax.top_k(x, 3), jnp.argsort(y)),
        whole(7, 9),
        whole(2100, high=500),
    ),
    "control flow": (nested_loops, normal(6), i32(5)),
    "random numbers": (random_numbers, i32(3)),
    "complex arithmetic": (complex_arithmetic, normal(6, 5), normal(6, 5, seed=1)),
    "complex movement": (complex_movement, whole(6, 5) + 1j * normal(6, 5), i32([4, 0, 4, 4, 9])),
    "Fourier transforms": (fourier, normal(3, 70), normal(67)),
    "Fourier transforms, many": (jnp.fft.rfft, normal(64, 96)),
    "triangular": (triangular, normal(2, 7, 7), normal(2, 7, 3)),
    "pivoting": (
        jnp.linalg.solve,
        normal(10, 10) + 4 * np.eye(10, dtype="f4")[::-1],
        normal(10, 20),
    ),
    "scans": (lambda x: (lax.cumlogsumexp(x, 1), jnp.cumprod(1 + 0.1j * x, 1)), normal(2, 70)),
    "Philox": (philox, np.uint32([1, 2, 0xFFFFFFFE, 0xFFFFFFFF])),
    "Threefry": (threefry, np.uint32([1, 2, 0xFFFFFFFE, 7])),
    "empty arrays": (
        lambda x, w: (x @ w, x.sum(1), x.T * 2, jnp.pad(x, 1)),
        normal(3, 0),
        normal(0, 4),
    ),
}
