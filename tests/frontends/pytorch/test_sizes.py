"""Sizes that change from step to step."""

import random

import pytest
import torch

from tests.helpers.harness import assert_no_alarm, slow
from tests.helpers.sized_cases import CASES, with_gradient
from tests.helpers.torch_harness import using_torch

TEACHING = [(11, 18), (14, 23), (21, 10), (30, 13)]
EDGES = [2, 3, 5, 13, 15, 16, 17, 31, 32, 33, 63, 64, 65]


def check(engine, function, sizes, dtype=torch.float32, tolerance=2e-3):
    """Gives how many programs each size has needed."""
    counts = []
    for n, m in sizes:
        x, before = torch.randn(3, n, m, 8).to(dtype), len(engine.loaded)
        with assert_no_alarm(engine):
            got = [y.cpu() for y in with_gradient(function, x.cuda())]
        want = list(with_gradient(function, x))
        torch.testing.assert_close(got, want, rtol=tolerance, atol=tolerance)
        counts.append(len(engine.loaded) - before)
    return counts


@pytest.mark.parametrize("limits", [slow(x) for x in ("cpu", "gpu", "vulkan", "plain webgpu")])
@pytest.mark.parametrize("name", CASES)
def test_each_kind_of_operation_serves_new_sizes(name, limits):
    chance = random.Random(name)
    torch.manual_seed(0)
    with using_torch(limits, host="never") as engine:
        edges = [chance.sample(EDGES, 2) for _ in range(3)]
        counts = check(engine, CASES[name], [*TEACHING, (19, 22), (29, 16), (23, 12), *edges])
    assert not any(counts[len(TEACHING) : -len(edges)])
