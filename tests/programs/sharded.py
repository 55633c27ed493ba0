"""Sharded programs on four of gingham's devices and on four CPUs. Exits with the first difference."""

import functools
import sys

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.sharding import Mesh, NamedSharding
from jax.sharding import PartitionSpec as P

jax.config.update("jax_num_cpu_devices", 4)
X = np.random.default_rng(0).integers(-3, 4, (8, 16)).astype(np.float32)
CASES = {}


def case(function):
    CASES[function.__name__] = function
    return function


def put(devices, x, *axes):
    return jax.device_put(x, NamedSharding(grid(devices), P(*axes)))


def grid(devices):
    return Mesh(np.reshape(devices, (2, 2)), ("a", "b"))


def by_rows(devices, function, **options):
    mesh = Mesh(np.array(devices), ("i",))
    options = {"in_specs": P("i"), "out_specs": P("i")} | options
    return jax.jit(jax.shard_map(function, mesh=mesh, **options))


@case
def every_collective(devices):
    def function(x):
        ring = [(n, (n + 1) % 4) for n in range(4)]
        return (
            lax.psum(x, "i") + lax.axis_index("i"),
            lax.pmax(x, "i") * lax.pmin(x.astype(np.int32), "i"),
            lax.psum(x * (1 + 2j), "i") + 0 * x,
            lax.all_gather(x, "i", axis=1, tiled=True),
            lax.psum_scatter(x, "i", scatter_dimension=1, tiled=True),
            lax.all_to_all(x, "i", 1, 0, tiled=True),
            lax.ppermute(x, "i", ring),
            lax.ppermute(x > 0, "i", [(0, 2)]),
            lax.psum(jnp.tile(x[0, :3], 30_001), "i")[None, ::999] + x[0, 0],
        )

    return by_rows(devices[::-1], function)(X)


@case
def collectives_along_two_axes(devices):
    def function(x):
        return lax.all_gather(x, ("b", "a"), tiled=True), lax.psum(x, "a") + x

    mesh, specs = grid([devices[n] for n in (2, 0, 1, 3)]), P("a", "b")
    return jax.jit(jax.shard_map(function, mesh=mesh, in_specs=specs, out_specs=specs))(X)


@case
def partitioned_gradients(devices):
    def loss(w, x):
        h = jax.nn.gelu(x @ w / 8, approximate=False)
        return jnp.mean((h - h.mean(0)) ** 2) + lax.top_k(h, 2)[0].sum()

    step = jax.jit(jax.value_and_grad(loss))
    return step(put(devices, X.T @ X / 9, None, "b"), put(devices, X, "a"))


@case
def resharding(devices):
    x = put(devices, X, "a", "b")
    wanted = NamedSharding(grid(devices), P(None, ("b", "a")))
    moved = jax.jit(lambda x: jnp.roll(x, 3, 0)[1:].cumsum(1), out_shardings=wanted)(x)
    return moved, x.sum(0), jax.device_put(jax.device_put(X, devices[1]), devices[3]) + 1


@case
def collectives_in_loops_and_branches(devices):
    def function(x):
        x = lax.fori_loop(0, 3, lambda n, x: x + lax.ppermute(x, "i", [(0, 1), (1, 3)]) + n, x)
        x = lax.while_loop(lambda x: lax.pmax(x.max(), "i") < 99, lambda x: 2 * x, x)
        return lax.cond(lax.psum(x.sum(), "i") > 0, lambda: x - lax.pmean(x, "i"), lambda: x)

    return by_rows(devices, function)(X)


@case
def pmap(devices):
    mean = jax.pmap(lambda x: lax.pmean(x, "i") - x, "i", devices=devices)
    return mean(X.reshape(4, -1))


@case
def callbacks_fire_once(devices):
    seen = []

    def function(x):
        jax.debug.callback(lambda x: seen.append(float(x)), x.sum())
        return x + 1

    results = by_rows(devices, function)(X), jax.jit(function)(put(devices, X, "a"))
    jax.block_until_ready(results)
    jax.effects_barrier()
    return results, np.sort(seen)


@case
def work_on_the_host(devices):
    def function(x):
        both = jax.pure_callback(lambda x: (x + 1, x * 2), (x, x), x)
        return both, jnp.abs(jnp.linalg.qr(x.T)[1]), jnp.linalg.eigvalsh(x @ x.T / 99)

    return jax.jit(function)(put(devices, X, "a"))


@case
def results_that_only_claim_to_be_replicated(devices):
    return by_rows(devices, functools.partial(jnp.sum, axis=0), out_specs=P(), check_vma=False)(X)


if __name__ == "__main__":
    for name in sys.argv[1:] or CASES:
        got, want = (jax.tree.leaves(CASES[name](jax.devices(x))) for x in ("gingham", "cpu"))
        for number, (a, b) in enumerate(zip(got, want, strict=True)):
            np.testing.assert_allclose(a, b, 2e-5, 2e-6, err_msg=f"{name}, result {number}")
        print(name, flush=True)
