"""Looks for products that fusion makes slower, or that fall off a cliff at some size or layout.

    JAX_PLATFORMS=gingham,cuda python benchmarks/products.py

A case is a product of some size and layout, with work before it and after it. It is timed as one jitted
function, and as three that run apart. Any other platform is timed as a peer. The cases that lose most come
last.
"""

import argparse
import itertools
import math
import os
import random
import sys

import jax
import jax.numpy as jnp
import numpy as np
from rich import box
from rich.console import Console
from rich.table import Table
from timing import times_of

QUEUED = 20
SIZES = [
    (4096, 4096, 1024), (12608, 1536, 384), (384, 1536, 12608), (2048, 50257, 768), (2048, 768, 50257),
    (3940, 1001, 776), (3944, 1000, 777), (16384, 16, 2048), (16384, 2048, 16), (16, 8192, 16384),
]  # fmt: skip
"""Rows, columns and terms."""
LAYOUTS = {"nt": "mk,nk->mn", "nn": "mk,kn->mn", "tn": "km,kn->mn"}
BEFORE = {
    "plain": lambda x: x,
    "scaled": lambda x: x * 0.5,
    "activated": jax.nn.silu,
    "shifted": lambda x: jnp.roll(x, 1, 1),
    "heads": lambda x: (
        x.reshape(math.gcd(len(x), 4), -1, x.shape[1]).swapaxes(0, 1).reshape(x.shape)
    ),
    "turned": lambda x: x.reshape(x.shape[::-1]).T,
    "interleaved": lambda x: x.reshape(len(x), math.gcd(x.shape[1], 8), -1).mT.reshape(x.shape),
}
AFTER = {
    "plain": lambda y, other: y,
    "bias": lambda y, other: y + other[0],
    "residual": lambda y, other: y.astype(jnp.float32) + other,
    "gelu": lambda y, other: (y, jax.nn.gelu(y, approximate=False)),
    "gate": lambda y, other: (y, jax.nn.silu(y) * other),
    "transposed": lambda y, other: (y + other).T,
    "summed": lambda y, other: (y, y.sum(0)),
}


def cases(count, seed):
    """Each choice alone, and then random mixtures."""
    axes = [["bfloat16", "float32"], SIZES, LAYOUTS, BEFORE, AFTER]
    usual = [next(iter(x)) for x in axes]
    alone = ((*usual[:n], x, *usual[n + 1 :]) for n, axis in enumerate(axes) for x in axis)
    mixed = random.Random(seed).sample(list(itertools.product(*axes)), count)
    return list(dict.fromkeys([*alone, *mixed]))


def microseconds(function, arguments):
    def step():
        jax.block_until_ready([function(*arguments) for _ in range(QUEUED)][-1])

    step()
    return 1e6 * min(times_of(step, 0.02, fewest=2)) / QUEUED


def measure(platform, dtype, size, layout, before, after):
    """Fused, and then apart."""
    extents, (left, right) = dict(zip("mnk", size, strict=True)), LAYOUTS[layout][:5].split(",")
    noise = np.random.default_rng(0).standard_normal(100_003).astype(jnp.dtype(dtype))
    arrays = [np.resize(noise, [extents[x] for x in axes]) for axes in (left, right, "mn")]
    arrays = jax.device_put(arrays, jax.devices(platform)[0])
    stages = BEFORE[before], lambda a, b: jnp.einsum(LAYOUTS[layout], a, b), AFTER[after]

    def chain(first, product, last):
        return lambda a, b, other: last(product(first(a), b), other)

    is_work = before != "plain", True, after != "plain"
    apart = chain(*(jax.jit(x) if works else x for x, works in zip(stages, is_work, strict=True)))
    return [microseconds(x, arrays) for x in (jax.jit(chain(*stages)), apart)]


def main():
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter
    )
    parser.add_argument("--mixtures", type=int, default=40)
    parser.add_argument("--seed", type=int, default=0)
    options = parser.parse_args()
    ours, *peers = os.environ["JAX_PLATFORMS"].split(",")
    rows = []
    for case in cases(options.mixtures, options.seed):
        fused, apart = measure(ours, *case)
        others = [apart, *(measure(x, *case)[0] for x in peers)]
        figures = fused, 2e-6 * math.prod(case[1]) / fused, *(fused / x for x in others)
        rows.append((max(figures[2:]), " ".join(map(str, case)), *(f"{x:,.2f}" for x in figures)))
        print(*rows[-1][1:], file=sys.stderr)
    headings = "Case", "µs", "TFLOP/s", "Over apart", *(f"Over {x}" for x in peers)
    table = Table(*headings, box=box.MARKDOWN)
    for _, *row in sorted(rows):
        table.add_row(*row)
    Console(width=160).print(table)


if __name__ == "__main__":
    main()
