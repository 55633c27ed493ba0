"""Small operations share their kernels among sizes."""

import jax
import jax.numpy as jnp
import pytest

from gingham.runtime.worker_pool import WorkerPool
from tests.helpers.harness import assert_agrees, normal, using_engine

OPERATIONS = {
    "map": lambda x: jnp.tanh(x) * 2 + x,
    "broadcast": lambda x: x + x[0],
    "transpose": jnp.transpose,
    "concatenate": lambda x: jnp.concatenate([x, -x], 1),
    "gather": lambda x: x[(x[:, 0] > 0).astype(int)],
    "mean of all": jnp.mean,
    "argmax of rows": lambda x: x.argmax(1),
    "half precision": lambda x: (x.astype(jnp.bfloat16) * 4).astype(jnp.int8),
    "random": lambda x: jax.random.uniform(jax.random.key(0), x.shape) + x,
}


@pytest.fixture(scope="module", params=["cpu", "gpu", "plain webgpu"])
def engine(request):
    with using_engine(request.param, generic=True) as engine:
        yield engine


@pytest.mark.parametrize("name", OPERATIONS)
def test_a_new_size_builds_nothing(engine, name, monkeypatch):
    assert_agrees(engine, OPERATIONS[name], normal(7, 9))
    monkeypatch.setattr(WorkerPool, "start", None)
    monkeypatch.setattr(engine.device.driver, "load", None)
    for shape in (64, 4), (13, 31), (8, 8):
        assert_agrees(engine, OPERATIONS[name], normal(*shape))
