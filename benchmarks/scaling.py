"""Sort, scatter and attention at two sizes, the second ten times the first.

python side_by_side.py scaling.py --sides gingham
"""

import functools

import jax
import jax.numpy as jnp
import numpy as np
from fields import long_attention
from side_by_side import calling, main, normal, rng


def sort(count):
    return calling(jnp.argsort, normal(count))


def scatter(count):
    """Rows of 16. Nearly all go to the first of 100,000."""
    rows = jax.device_put((rng.random(count) ** 400 * 100_000).astype(np.int32))
    return calling(lambda *x: jax.ops.segment_sum(*x, 100_000), normal(count, 16), rows)


SIZES = {sort: 8_000_000, scatter: 2_000_000, long_attention: 8192}
WORKLOADS = {
    f"{build.__name__}_{size}": functools.partial(build, size)
    for build, least in SIZES.items()
    for size in (least, 10 * least)
}

if __name__ == "__main__":
    main(WORKLOADS)
