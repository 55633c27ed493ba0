"""Blocked factorisations and solves, against LAPACK."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax
from jax.scipy.linalg import cho_factor, cho_solve

from gingham.graph.lowering import triangular
from tests.helpers.faulty_driver import editing_source
from tests.helpers.harness import assert_agrees, assert_no_alarm, normal, on, slow, using_engine


@pytest.fixture(scope="module", params=["gpu", slow("cpu"), slow("plain webgpu")])
def engine(request):
    with using_engine(request.param) as engine:
        yield engine


def positive(*shape):
    a = normal(*shape, shape[-1])
    return a @ a.mT / shape[-1] + np.eye(shape[-1], dtype=a.dtype)


def solve_by_cholesky(a, b):
    return jnp.linalg.cholesky(a), cho_solve(cho_factor(a), b)


@pytest.mark.parametrize("shape", [(200,), slow((2, 64)), slow((37, 3)), slow((1,))], ids=str)
def test_cholesky(engine, shape, monkeypatch):
    monkeypatch.setattr(triangular, "NARROWEST_PANEL", 128)
    assert_agrees(engine, solve_by_cholesky, positive(*shape), normal(*shape, 3))


@pytest.mark.slow
@pytest.mark.parametrize("dtype", [np.complex64, np.float64])
def test_other_types(engine, dtype):
    if dtype == np.float64 and not engine.device.info.target.float64:
        pytest.skip("this target has no float64")
    a = positive(70).astype(dtype)
    if dtype == np.complex64:
        a += 0.01j * (normal(70, 70) - normal(70, 70).T)
    with jax.enable_x64(True):
        tolerance = 100 * np.finfo(dtype).eps
        assert_agrees(
            engine, solve_by_cholesky, a, normal(70, 2).astype(dtype), tolerance=tolerance
        )


@pytest.mark.parametrize("seed", [5, *map(slow, (0, 2, 3, 6, 9, 12, 15))])
def test_a_solve_reads_only_its_triangle(engine, seed):
    flags = {
        x: bool(seed >> n & 1)
        for n, x in enumerate(["left_side", "lower", "transpose_a", "unit_diagonal"])
    }
    a = np.where(np.tri(70, dtype=bool), positive(2, 70), np.nan)
    a, b = a if flags["lower"] else a.mT, normal(2, 70, 19)
    b = b if flags["left_side"] else b.mT
    assert_agrees(engine, lambda a, b: lax.linalg.triangular_solve(a, b, **flags), a, b)


@pytest.mark.parametrize(
    "shape",
    [(100, 100), (9, 7, 7), slow((3, 20, 20)), slow((70, 100)), slow((100, 70)), slow((2, 3, 9))],
    ids=str,
)
def test_lu_pivots_as_lapack_does(engine, shape):
    assert_agrees(engine, lax.linalg.lu, normal(*shape), tolerance=1e-4)
    assert not engine.report.on_host


@pytest.mark.slow
def test_what_is_made_of_lu(engine):
    def uses(a, b):
        gradient = jax.grad(lambda a: jnp.linalg.slogdet(a)[1].sum())(a)
        return jnp.linalg.solve(a, b), jnp.linalg.inv(a), jnp.linalg.det(a), gradient

    assert_agrees(engine, uses, positive(3, 9)[:, ::-1], normal(3, 9, 2))


def test_singular_and_ill_conditioned_matrices_raise_no_alarm(engine):
    hilbert = 1 / (np.arange(1, 41) + np.arange(40)[:, None]).astype(np.float32)
    matrices = np.stack(
        [hilbert, np.ones_like(hilbert), 0 * hilbert, hilbert + 1e-6 * np.eye(40, dtype="f4")]
    )

    def factors(a):
        return (
            jnp.linalg.cholesky(a),
            jnp.linalg.det(a),
            lax.linalg.triangular_solve(a, a, lower=True),
        )

    with assert_no_alarm(engine):
        factor, determinant, _ = on("gingham", factors, matrices)
    assert np.isnan(factor[:, -1]).all(1).tolist() == [True, True, True, False]
    assert not determinant[1:3].any()


def test_a_slightly_wrong_root_is_caught_within_a_factor(tmp_path, monkeypatch):
    monkeypatch.setattr("gingham.checks.inspector.Inspector.probe", lambda *_: None)
    fault = editing_source(lambda source: source.replace(" sqrt(", " 1.0001f * sqrt("))
    with using_engine("gpu", fault, cache_dir=tmp_path) as engine:
        factor = on("gingham", jnp.linalg.cholesky, a := positive(40))
        assert [x.repair for x in engine.report.findings] == ["own sqrt"]
    np.testing.assert_allclose(factor, np.linalg.cholesky(a), atol=2e-6)
