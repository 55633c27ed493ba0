"""The index algebra against plain integer arithmetic, on random expressions."""

import itertools
import math
import random

import numpy as np
import pytest

from gingham.graph.index import ZERO, Var, flatten, invert, is_injective, unflatten


def random_expression(rng, variables, grid, depth):
    if depth == 0:
        variable = rng.choice(variables)
        return variable.index, grid[variable]
    index, values = random_expression(rng, variables, grid, depth - 1)
    n = rng.choice([1, 2, 3, 4, 5, 6, 8, 12, 16, 24])
    other, others = random_expression(rng, variables, grid, rng.randrange(depth))
    return rng.choice([
        lambda: (index // n, values // n),
        lambda: (index % n, values % n),
        lambda: (index * n + other, values * n + others),
        lambda: (other - index + n, others - values + n),
        lambda: (index - n, values - n),
    ])()  # fmt: skip


@pytest.mark.parametrize("seed", range(8))
def test_expressions_keep_their_values_and_bounds(seed):
    rng = random.Random(seed)
    for _ in range(250):
        variables = [Var(name, rng.choice([1, 2, 3, 4, 7, 16])) for name in "abc"]
        grid = dict(zip(variables, np.indices([v.extent for v in variables]), strict=True))
        index, values = random_expression(rng, variables, grid, 5)
        assert np.all(index.evaluate(grid) == values), index
        assert index.low <= values.min() and values.max() <= index.high, index

        inner, inner_values = random_expression(rng, variables, grid, 2)
        first = variables[0]
        substituted = index.substitute({first: inner % first.extent})
        expected = index.evaluate(grid | {first: inner_values % first.extent})
        assert np.all(substituted.evaluate(grid) == expected), (index, inner)


@pytest.mark.parametrize("shape", [(6,), (2, 3, 4), (5, 1, 7, 2), (4, 4, 4)])
def test_a_reshape_leaves_no_division(shape):
    position = Var("i", math.prod(shape)).index
    assert flatten(unflatten(position, shape), shape) == position


@pytest.mark.parametrize("order", list(itertools.permutations(range(4))))
def test_transposes_invert(order):
    shape = (2, 3, 1, 5)
    variable = Var("i", math.prod(shape))
    at = unflatten(variable.index, [shape[axis] for axis in order])
    address = flatten([at[order.index(axis)] for axis in range(4)], shape)
    everywhere = np.arange(variable.extent)
    addresses = address.evaluate({variable: everywhere})
    assert np.array_equal(addresses, everywhere.reshape(shape).transpose(order).ravel())
    assert np.array_equal(invert(address, variable).evaluate({variable: addresses}), everywhere)


def test_other_addresses_do_not_invert():
    i = Var("i", 12)
    for address in (i.index // 2, i.index % 4, i.index * 2, i.index + 1, 11 - i.index, ZERO):
        assert invert(address, i) is None


def test_no_index_that_repeats_a_value_is_called_injective():
    rng, proved = random.Random(0), 0
    for _ in range(2000):
        shape = [rng.choice([1, 2, 3, 4]) for _ in range(3)]
        here = Var("i", math.prod(shape))
        index = sum((x * rng.randint(-9, 9) for x in unflatten(here.index, shape)), ZERO)
        if is_injective(index, here):
            proved += 1
            assert np.unique(index.evaluate({here: np.arange(here.extent)})).size == here.extent
    assert proved > 500
