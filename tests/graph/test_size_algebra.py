"""Symbolic sizes, against Python's own integers."""

import random

import pytest

from gingham.base.dtypes import I32, I64, U32
from gingham.graph.nodes import Graph, Node, SizeTable
from gingham.graph.sizes import assuming, evaluator, highest, lowest, maximum, symbol, value_of
from gingham.graph.tensor import scalar
from tests.helpers.harness import slow, using_engine

SYMBOLS = symbol(0, 8), symbol(1, 16)
WAYS = [
    lambda a, b, n: a + b - n,
    lambda a, b, n: a - b * n,
    lambda a, b, n: (a - 9) // n,
    lambda a, b, n: a % n * b,
    lambda a, b, n: a // maximum(b, 1),
    lambda a, b, n: maximum(a, b - n),
]


def drawn(seed, leaves):
    chance, sizes = random.Random(seed), list(leaves)
    for _ in range(4):
        sizes.append(chance.choice(WAYS)(sizes[-1], chance.choice(sizes), chance.randint(2, 6)))
    return sizes[-1]


def values():
    chance = random.Random(0)
    return [(2, 2), *((chance.randint(2, 20), chance.randint(2, 20)) for _ in range(9))]


def test_values_and_bounds():
    for seed in range(200):
        size = drawn(seed, SYMBOLS)
        for given in values():
            assert value_of(size, given) == drawn(seed, given) == evaluator([size])(given)[0]
            assert lowest(size) <= drawn(seed, given) <= highest(size)


@pytest.mark.parametrize("limits", ["cpu", slow("vulkan"), slow("plain webgpu")])
def test_kernels_compute_them(limits):
    with using_engine(limits, check="off", host="never") as engine:
        with assuming((8, 16)):
            outputs = [scalar(drawn(seed, SYMBOLS), I64).astype(I32).node for seed in range(24)]
            program = engine.compile(Graph([Node(SizeTable(0), (), U32, 2)], outputs), "sizes")
        for given in values():
            made = engine.call(program, [engine.upload_sizes(given)])
            got = [engine.fetch(x, I32, 1)[0] for x in made]
            assert got == [drawn(seed, given) for seed in range(24)]
