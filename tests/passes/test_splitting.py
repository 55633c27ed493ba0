"""Float32 products as three of bfloat16, and the quicker exponential. Both only where they are allowed."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import torch
import torch.nn.functional as F
from jax import lax

from gingham.base.dtypes import BF16, F16, F32
from gingham.base.target import ComputeUnit, Dialect, Target
from gingham.graph.nodes import Contract, Rough
from gingham.passes import splitting
from gingham.passes.roughening import roughen
from tests.helpers import harness, torch_harness
from tests.helpers.cases import with_gradients
from tests.helpers.harness import TARGETS, assert_no_alarm, graph_of, normal, on, slow, using_engine

LIMITS = TARGETS["emulated units"] | {"unit": ComputeUnit(splits_float32=True)}
TARGET = Target(dialect=Dialect(**LIMITS["dialect"]), unit=LIMITS["unit"])
ON_HOST = LIMITS | torch_harness.HOST


@pytest.fixture
def always(monkeypatch):
    for name in ("FEWEST_LINES", "TERMS_FOR_AN_ELEMENT", "TERMS_FOR_THE_LAUNCHES"):
        monkeypatch.setattr(splitting, name, 0)


def factors_in(nodes):
    return {x.operands[0].dtype for x in nodes if isinstance(x.op, Contract)}


@pytest.mark.parametrize(
    ("side", "precision", "target", "dtype"),
    [
        (2048, None, TARGET, BF16),
        (2048, "highest", TARGET, F32),
        (2048, "F32_F32_F32", TARGET, F32),
        (128, None, TARGET, F32),
        (2048, None, Target(dialect=TARGET.dialect), F32),
    ],
)
def test_only_a_large_product_that_may_be_is_split(side, precision, target, dtype):
    square = jax.ShapeDtypeStruct((side, side), F32)
    graph = graph_of(lambda a, b: jnp.dot(a, b, precision=precision), square, square)
    assert factors_in(splitting.split_products(graph, target).nodes) == {dtype}


@pytest.mark.parametrize(("limits", "terms"), [(ON_HOST, 1), (ON_HOST, 96), slow(LIMITS, 70)])
def test_a_split_product_is_within_its_bound(always, limits, terms):
    spread = np.exp2(np.arange(-40, 40, 2, dtype=F32))[:, None]
    a, b = normal(40, terms + 1) * spread, normal(terms + 1, 24, seed=1)
    with using_engine(limits) as engine, assert_no_alarm(engine):
        error = abs(on("gingham", jnp.dot, a, b) - a.astype(float) @ b)
    assert 2.0**-21 < (error / (abs(a) @ abs(b))).max() < 2.0**-14


def test_infinities_and_nans_are_those_of_the_plain_product(always):
    most = np.finfo(F32).max
    values = np.array([np.inf, -np.inf, np.nan, 0, 1e-3, -0.3, 257.7, -1e30, most, -most], F32)
    a = np.stack([values, np.zeros_like(values)], 1)
    with using_engine(ON_HOST) as engine, assert_no_alarm(engine):
        got = on("gingham", lambda a: a @ a.T, a)
    with np.errstate(all="ignore"):
        want = a[:, :1] * a[:, 0]
    is_overflow = np.isinf(want) & np.isfinite(values) & np.isfinite(values[:, None])
    np.testing.assert_allclose(got[~is_overflow], want[~is_overflow], 2.0**-14)
    assert not np.isfinite(got[is_overflow]).any()


@pytest.mark.parametrize(("limits", "stride"), [(ON_HOST, 1), (ON_HOST, 2), slow(LIMITS, 1)])
def test_a_convolution_and_its_gradients(always, limits, stride):
    def convolve(x, kernel):
        layout = "NHWC", "HWIO", "NHWC"
        return lax.conv_general_dilated(x, kernel, (stride,) * 2, "SAME", dimension_numbers=layout)

    with using_engine(limits) as engine:
        operands = normal(2, 5, 6, 32), normal(3, 3, 32, 8, seed=1) / 16
        harness.assert_agrees(engine, with_gradients(convolve), *operands, tolerance=2e-4)


def test_torch_is_split_while_it_allows_tf32_at_any_size(always):
    def factors(size):
        x, weight = torch.randn(2, 4, size).requires_grad_(), torch.randn(6, 4, 3)
        y = F.conv1d(ours := x.detach().cuda().requires_grad_(), weight.cuda())
        y.square().sum().backward()
        F.conv1d(x, weight).square().sum().backward()
        torch.testing.assert_close(ours.grad.cpu(), x.grad, rtol=1e-3, atol=1e-3)
        program = engine.loaded[-1]
        return factors_in(x for y in program.launches for x in program.fragment(y).nodes)

    with torch_harness.using_torch(ON_HOST) as engine:
        for size, allows in [(9, True)] * 4 + [(9, False), (12, True), (17, True)]:
            with torch.backends.cudnn.flags(allow_tf32=allows):
                assert factors(size) == {BF16 if allows else F32}


@pytest.mark.parametrize(
    ("function", "is_rough"),
    [
        (lambda x: jax.nn.silu(x).astype(F16), True),
        (lambda x: jnp.exp(x.astype(BF16)), True),
        (jax.nn.silu, False),
        (lambda x: ((y := jnp.exp(x)), y.astype(F16)), False),
        (lambda x: jnp.floor(jnp.exp(x)).astype(F16), False),
        (lambda x: jnp.exp(x).sum().astype(F16), False),
    ],
)
def test_an_exponential_is_rough_only_if_it_is_then_rounded_to_a_half(function, is_rough):
    target = Target(dialect=Dialect(lacking=frozenset({"exponential"})))
    nodes = roughen(graph_of(function, normal(8)), target).nodes
    assert any(isinstance(x.op, Rough) for x in nodes) == is_rough


@pytest.mark.parametrize("target", ["vulkan", slow("webgpu")])
def test_a_rough_exponential_of_every_float16_is_within_one_step(target):
    x = np.arange(1 << 16, dtype=np.uint16).view(F16)
    with using_engine(target) as engine, assert_no_alarm(engine):
        got = on("gingham", jnp.exp, x)
    with np.errstate(all="ignore"):
        np.testing.assert_allclose(got, np.exp(x.astype(float)).astype(F16), 2.0**-10, 2.0**-24)
