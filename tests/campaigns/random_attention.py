"""Seeded attention of every form, size and type, held to JAX's CPU in float32. Run it for a campaign:

python -m tests.campaigns.random_attention TARGET FIRST_SEED SECONDS
"""

import itertools
import sys
import time
from unittest import mock

import jax
import jax.numpy as jnp
import numpy as np

from gingham.passes import attention
from tests.helpers.harness import assert_no_alarm, on, using_engine

LIMITS = {
    "SHORTEST": 16,
    "LINES_PER_TERM": 0,
    "LONG": 0,
    "LONG_FOR_EACH_TERM": 0,
    "LEAST_BYTES_ON_UNITS": 0,
}
TOLERANCES = {"float32": 2e-5, "float16": 1e-2, "bfloat16": 6e-2}


def masks(queries, keys, batch, random):
    distance = np.arange(queries)[:, None] - np.arange(keys)
    lengths = random.integers(0, keys + 1, (batch, 1, 1, 1, 1))
    return [
        np.True_,
        distance >= 0,
        abs(distance) < random.integers(1, 90),
        np.arange(keys) < lengths,
        (distance >= 0) & (np.arange(keys) >= lengths),
        random.random((queries, keys)) < 0.01,
    ]


def case(seed):
    """A function, and its arguments."""
    random = np.random.default_rng(seed)

    def pick(*options):
        return options[random.integers(len(options))]

    sizes = {x: pick(17, 64, 100, 128, 203, 320) for x in "ts"} | {x: pick(1, 2, 3) for x in "bkg"}
    sizes |= {"d": pick(4, 16, 20, 33, 64, 96), "e": pick(8, 13, 64, 160)}
    q, k, v, out = (
        "".join(random.permutation(list(x))) for x in ("btkgd", "bskd", "bske", "btkge")
    )
    dtype, hidden, form = jnp.dtype(pick(*TOLERANCES)), pick(-1e4, -30.0), random.integers(3)
    mask, drops = pick(*masks(sizes["t"], sizes["s"], sizes["b"], random)), random.random() < 0.3

    def attend(mask, bias, *x):
        scores = jnp.einsum(f"{q},{k}->bkgts", *x[:2], preferred_element_type=jnp.float32)
        scores = jnp.where(mask, scores / sizes["d"] ** 0.5 + bias, hidden)
        if form == 0:
            weights = jax.nn.softmax(scores)
        else:
            powers = jnp.exp(
                scores
                - (jax.lax.stop_gradient, lambda x: x)[form - 1](scores.max(-1, keepdims=True))
            )
            weights = powers / powers.sum(-1, keepdims=True)
        if drops:
            weights = jnp.where(
                jax.random.bernoulli(jax.random.key(seed), 0.75, weights.shape), weights, 0
            )
        return jnp.einsum(f"bkgts,{v}->{out}", weights.astype(x[2].dtype), x[2])

    def both(mask, bias, q, k, v, upstream):
        result, pull_back = jax.vjp(lambda *x: attend(mask, bias, *x), q, k, v)
        return result, *pull_back(upstream)

    bias = random.standard_normal(pick((), (sizes["s"],), (sizes["t"], sizes["s"])), np.float32)
    arrays = (
        random.standard_normal([sizes[x] for x in axes]).astype(dtype) for axes in (q, k, v, out)
    )
    return both, mask, bias, *arrays


def check(engine, seed):
    function, mask, bias, *arrays = case(seed)
    with mock.patch.multiple(attention, **LIMITS), assert_no_alarm(engine):
        actual = on("gingham", function, mask, bias, *arrays)
    expected = on("cpu", function, mask, bias, *(x.astype(np.float32) for x in arrays))
    for got, want in zip(actual, expected, strict=True):
        allowed = TOLERANCES[got.dtype.name] * max(np.abs(want).max(), 1)
        np.testing.assert_allclose(got.astype(np.float32), want, 0, allowed, err_msg=f"seed {seed}")


if __name__ == "__main__":
    target, first, end = sys.argv[1], int(sys.argv[2]), time.monotonic() + float(sys.argv[3])
    with using_engine(target) as engine:
        for seed in itertools.takewhile(lambda _: time.monotonic() < end, itertools.count(first)):
            check(engine, seed)
    print(seed + 1 - first, "right")
