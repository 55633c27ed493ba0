"""What data parallelism adds to a step: the mean over all devices of 100 equal gradients."""

import functools
import os

import jax
import numpy as np
from jax.sharding import Mesh, NamedSharding, PartitionSpec
from on_jax import calling, summarise
from timing import main

ARRAYS = 100


def averaging(megabytes):
    sharding = NamedSharding(Mesh(np.array(jax.devices()), "i"), PartitionSpec("i"))
    values = np.ones((jax.device_count(), int(megabytes * 1e6) // 4 // ARRAYS), np.float32)
    make = functools.partial(
        jax.make_array_from_callback, values.shape, sharding, values.__getitem__
    )
    return calling(lambda arrays: [x.mean(0) for x in arrays], [make() for _ in range(ARRAYS)])


if __name__ == "__main__":
    if "OMPI_COMM_WORLD_SIZE" in os.environ:
        jax.distributed.initialize("127.0.0.1:23457", cluster_detection_method="mpi4py")
    main({f"{x}MB": functools.partial(averaging, x) for x in (0.01, 1, 10, 100)}, summarise)
