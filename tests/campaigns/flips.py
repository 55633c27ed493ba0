"""Measures how many calls pass before the checks notice flipped bits:  python -m tests.campaigns.flips [RUNS]

A small network trains. After each launch, with the given chance, one of the 23 low bits flips in a
random word of the kernel's last output. The flips start after call 20, when the early checks are over.
"""

import os
import random
import statistics
import sys
import tempfile
from pathlib import Path

os.environ["JAX_PLATFORMS"] = "gingham,cpu"

import jax
import jax.numpy as jnp

from tests.helpers.faulty_driver import around_launches, change_word, is_a_scan
from tests.helpers.harness import normal, using_engine

HEALTHY_CALLS, SMALLEST_OUTPUT = 20, 640


@jax.jit
def step(weights, x, y):
    gradients = jax.grad(lambda w: jnp.square(jnp.tanh(x @ w[0]) @ w[1] - y).mean())(weights)
    return [w - 1e-3 * g for w, g in zip(weights, gradients, strict=True)]


def until_noticed(rate, seed, folder):
    """The calls and the flips that went by, and the launches in a call."""
    chance, calls, flips = random.Random(seed), 0, 0

    def launch(driver, start, buffers):
        nonlocal flips
        start()
        if calls > HEALTHY_CALLS and not is_a_scan(buffers) and chance.random() < rate:
            flips += not engine.report.findings
            word, bit = chance.randrange(SMALLEST_OUTPUT), 1 << chance.randrange(23)
            change_word(driver, buffers[-2], 4 * word, lambda value: value ^ bit)

    with using_engine("cpu", around_launches(launch), cache_dir=folder) as engine:
        twins = engine.dispatcher._twins
        twins._random.seed(seed)
        twins.countdown = twins._gap()
        weights, x, y = jax.device_put(
            ([normal(32, 64) / 8, normal(64, 16) / 8], normal(40, 32), normal(40, 16))
        )
        while not engine.report.findings:
            weights, calls = step(weights, x, y), calls + 1
        (program,) = (x.program for x in engine._executables if x.name == "jit_step")
        return calls - HEALTHY_CALLS, flips, len(program.launches)


if __name__ == "__main__":
    runs = int(sys.argv[1]) if sys.argv[1:] else 15
    with tempfile.TemporaryDirectory() as cache:
        for every in (10, 100, 1000, 10_000):
            results = [until_noticed(1 / every, n, Path(cache)) for n in range(runs)]
            calls, flips, launches = zip(*results, strict=True)
            print(
                f"1 in {every:,} launches, {launches[0]} to a call: median {statistics.median(calls):,} "
                f"calls ({min(calls):,} to {max(calls):,}), after {statistics.median(flips):,} flips",
                flush=True,
            )
