"""Every tile of the contraction template, whether or not the cost model picks it for a test."""

import re

import jax.numpy as jnp
import numpy as np
import pytest

from gingham.base.dtypes import F32
from gingham.base.target import Target
from gingham.graph.nodes import Contract
from gingham.kernels.generate import generate
from gingham.kernels.variant import Variant
from gingham.passes.tiles import TILES, Tile, ranked_tiles
from gingham.runtime.planning import compile_graph
from tests.helpers.harness import (
    TARGETS,
    assert_agrees,
    assert_no_alarm,
    graph_of,
    noting,
    on,
    slow,
    using_engine,
    whole,
)

LARGE_GPU = Target(units=132, local_bytes=48 << 10)


@pytest.mark.parametrize("tile", [x if x.slices > 1 else slow(x) for x in TILES], ids=str)
def test_a_tile_multiplies_ragged_and_transposed_matrices(tile, monkeypatch, tmp_path):
    def products(a, b, c, d):
        return jnp.maximum(a @ b.T, 0), c.T @ d

    monkeypatch.setattr("gingham.kernels.contract.ranked_tiles", lambda *_: [tile])
    a, b = whole(37, 300), whole(21, 300)
    c, d = whole(33, 12, dtype=np.int32), whole(33, 40, dtype=np.int32)
    with using_engine("gpu", cache_dir=tmp_path) as engine, assert_no_alarm(engine):
        first, second = on("gingham", products, a, b, c, d)
    np.testing.assert_array_equal(first, np.maximum(a @ b.T, 0))
    np.testing.assert_array_equal(second, c.T @ d)


@pytest.mark.parametrize("tile", [Tile(64, 64, 8, 4, 4), Tile(128, 64, 8, 8, 4)], ids=str)
@pytest.mark.parametrize("api", ["opencl", "vulkan"])
def test_a_long_epilogue_is_a_loop_where_registers_are_scarce(tile, api, monkeypatch, tmp_path):
    def update(a, b, w):
        x = a @ b
        for n in range(9):
            x = jnp.maximum(x - w, -n)
        return x

    monkeypatch.setattr("gingham.kernels.contract.ranked_tiles", lambda *_: [tile])
    with using_engine(
        TARGETS["RX 580"] | {"device": api}, noting(sources := []), cache_dir=tmp_path
    ) as engine:
        assert_agrees(engine, update, whole(150, 20), whole(20, 72), whole(150, 72), tolerance=0)
    assert any(re.search(r"for \(int row|%row\d+\S* = OpLoad", x) for x in sources)


def test_only_a_small_product_of_long_sums_is_sliced():
    def slices(rows, columns, length):
        return ranked_tiles(Contract(length, 1, rows, columns), F32, LARGE_GPU)[0].slices

    assert slices(64, 256, 1024) > 1
    assert slices(256, 1024, 64) == slices(1024, 1024, 1024) == 1


def test_no_step_of_a_tile_crosses_into_the_next_chunk():
    op = Contract(960, 1, 16, 16, splits=10)
    assert op.chunk == 96 and {x.depth for x in ranked_tiles(op, F32, LARGE_GPU)} == {4, 8, 16, 32}


@pytest.mark.parametrize("kib", [16, 32, 48])
def test_packed_products_fit_in_local_memory_together(kib):
    target = Target(units=132, local_bytes=kib << 10)
    xs = [whole(16, 512, dtype=x) for x in (np.float32, np.int32, np.uint32)]
    program = compile_graph(graph_of(lambda *xs: [x @ x.T for x in xs], *xs), "", target)
    fragments = [program.fragment(x) for x in program.launches]
    assert sum(bool(x.contraction) for x in fragments[0].parts) == 3
    kernel = generate(fragments[0], target, Variant(), checked=True)
    assert sum(x.size * x.dtype.itemsize for x in kernel.locals) <= target.local_bytes
