"""Products of narrow factors, subgroups and float controls.

Tests named "native" need a Vulkan driver with cooperative matrices. If the system's has none, one test runs
them in a process that has the lavapipe of `make test`.
"""

import dataclasses
import os
import re
import subprocess
import sys

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

from gingham.base.dtypes import BF16, F16, F32, F64, I8, widened
from gingham.base.target import Dialect, Target
from gingham.checks.inspector import Inspector
from gingham.checks.probes import probe
from gingham.devices import discovery
from gingham.devices.spirv.renderer import render
from gingham.diagnosis import bundle
from gingham.diagnosis.shrinking import Fault, reproducers_for
from gingham.graph.lowering.contractions import contract
from gingham.graph.nodes import Graph, Node, Parameter
from gingham.graph.tensor import Tensor
from gingham.kernels import ir
from gingham.kernels.generate import generate
from gingham.kernels.variant import MATRIX_UNITS, Variant
from gingham.passes import attention, matrix_tiles
from gingham.passes.pipeline import schedule_program
from gingham.reference import bounds, sums
from tests.campaigns import random_attention
from tests.helpers.cases import with_gradients
from tests.helpers.faulty_driver import editing_source
from tests.helpers.harness import (
    PROJECT,
    TARGETS,
    assert_agrees,
    assert_no_alarm,
    every_pair,
    normal,
    noting,
    on,
    slow,
    using_engine,
    validate,
    whole,
)
from tests.kernels.test_attention import FORMS
from tests.kernels.test_attention import operands as attention_operands

LAVAPIPE = PROJECT / ".tools/lavapipe"
VALIDATOR = LAVAPIPE / "bin/spirv-val"
USUAL_UNITS = TARGETS["emulated units"]["dialect"]["matrix_units"]


def has_units():
    return any(x.target.dialect.matrix_units for x in discovery.list_devices(["vulkan"])[:1])


def require_units():
    if not has_units():
        pytest.skip("this Vulkan driver has no cooperative matrices")


@pytest.mark.slow
def test_on_a_lavapipe_that_has_them(request):
    if has_units() or not VALIDATOR.exists():
        pytest.skip("no other driver is needed, or there is none")
    choice = ["-k", "native", "-m", request.config.option.markexpr]
    (driver,) = LAVAPIPE.glob("share/vulkan/icd.d/*.json")
    done = subprocess.run(
        [sys.executable, "-m", "pytest", "-q", "-p", "no:cacheprovider", __file__, *choice],
        env=os.environ | {"VK_ICD_FILENAMES": str(driver), "VK_DRIVER_FILES": str(driver)},
        capture_output=True,
        text=True,
    )
    assert done.returncode == 0 and "skipped" not in done.stdout, done.stdout


@pytest.fixture(scope="module", params=["emulated", "native"])
def engine(request, tmp_path_factory):
    """Its `sources` are those that it has rendered."""
    is_native, sources = request.param == "native", []
    if is_native:
        require_units()
    limits, folder = "vulkan" if is_native else "emulated units", tmp_path_factory.mktemp("units")
    with using_engine(limits, noting(sources), cache_dir=folder) as engine:
        engine.sources = sources
        yield engine
    for source in sources if is_native and VALIDATOR.exists() else []:
        validate(source, VALIDATOR)


def assert_exact_on_units(engine, function, *arguments):
    engine.sources.clear()
    assert_agrees(engine, function, *arguments, tolerance=0)
    if engine.device.info.target.dialect.unit_for(arguments[0].dtype.name):
        assert any(re.search(r"MulAdd|\btermx\d", x) for x in engine.sources)


def product(formula, dtype):
    return lambda a, b: jnp.einsum(formula, a, b, preferred_element_type=widened(dtype))


def square_product(dtype, size):
    parameters = [Node(Parameter(n), (), dtype, size * size) for n in range(2)]
    left, right = (Tensor(x, (1, size, size)) for x in parameters)
    return Graph(parameters, [contract(left, right.transpose(0, 2, 1), dtype).node])


def test_quantised_weights(engine, monkeypatch):
    def layer(x, weights, scales):
        return jnp.matmul(x, weights.astype(F16) * scales, preferred_element_type=F32)

    monkeypatch.setattr("gingham.passes.storing.BULK", 0)
    assert_exact_on_units(
        engine, layer, whole(8, 72, dtype=F16), whole(72, 40, dtype=I8), whole(40, dtype=F16)
    )


@pytest.mark.parametrize("length", [40, slow(96)])
def test_attention(engine, length, monkeypatch):
    def loss(q, k, v):
        scores = jnp.where(jnp.tri(length, dtype=bool), q @ k.T, -1e4)
        return jax.nn.softmax(scores.astype(F32)).astype(F16) @ v

    for name in ("SHORTEST", "LEAST_BYTES_ON_UNITS"):
        monkeypatch.setattr(attention, name, 0)
    engine.sources.clear()
    operands = (normal(length, 8, seed=n).astype(F16) for n in range(3))
    assert_agrees(engine, loss if length < 64 else with_gradients(loss), *operands, tolerance=5e-3)
    fused = [x for x in engine.sources if "attention_" in x]
    assert fused and all(re.search(r"MulAdd|\btermx\d", x) for x in fused)


@pytest.mark.slow
@pytest.mark.parametrize("is_open", [True, False])
@pytest.mark.parametrize("form", list(FORMS)[:5])
def test_native_attention_with_and_without_scores_in_registers(
    form, is_open, monkeypatch, tmp_path
):
    require_units()
    for name, value in random_attention.LIMITS.items():
        monkeypatch.setattr(attention, name, value)
    (function, *sizes), limits = FORMS[form], {"dialect": {"opens_matrices": is_open}}
    if is_open and not discovery.list_devices(["vulkan"])[0].target.dialect.opens_matrices:
        pytest.skip("this Vulkan driver does not say which item holds which element")
    with using_engine(
        TARGETS["vulkan"] | limits, noting(sources := []), cache_dir=tmp_path
    ) as engine:
        operands = [x.astype(F32) for x in attention_operands(*sizes, dtype=F16)]
        halved = with_gradients(lambda *xs: function(*(x.astype(F16) for x in xs)).astype(F32))
        with assert_no_alarm(engine):
            got = on("gingham", halved, *operands)
    wanted = on("cpu", with_gradients(function), *operands)
    for ours, theirs in zip(*map(jax.tree.leaves, (got, wanted)), strict=True):
        np.testing.assert_allclose(ours, theirs, rtol=1e-2, atol=1e-2)
    fused = [x for x in sources if "attention_" in x and "MulAdd" in x]
    assert fused and all(("PerElementOp" in x) == is_open for x in fused)


@pytest.mark.parametrize("seed", [*range(3), *map(slow, range(3, 18))])
def test_random_products(engine, seed):
    """Each operand lies either way, and each size is round or awkward."""
    random, dtype = np.random.default_rng(seed), (F16, I8, BF16)[seed % 3]
    sizes = {x: int(random.choice([2, 7, 18, 32, 52, 64, 72, 129, 160])) for x in "mnk"} | {"b": 2}
    left, right = ("".join(random.permutation(list(x))) for x in ("bmk", "bnk"))
    operands = (whole(*map(sizes.get, x), dtype=dtype) for x in (left, right))
    assert_exact_on_units(engine, product(f"{left},{right}->bmn", dtype), *operands)


@pytest.mark.parametrize(
    ("precision", "dtype"),
    [("F16_F16_F32", F16), ("BF16_BF16_F32", BF16), ("BF16_BF16_F32_X3", F32), ("default", F32)],
)
def test_float32_factors_are_rounded_only_if_the_program_asks(engine, precision, dtype):
    x, y = whole(32, 48, low=-4000, high=4000), whole(48, 32)
    with assert_no_alarm(engine):
        got = on("gingham", lambda x, y: jnp.dot(x, y, precision=precision), x, y)
    np.testing.assert_array_equal(got, x.astype(dtype).astype(float) @ y)


@pytest.mark.parametrize(
    ("channels", "stride", "dtype"), [(8, 1, F16), slow(3, 2, F16), slow(16, 2, BF16)]
)
def test_a_convolution_and_both_gradients(engine, channels, stride, dtype):
    def function(x, kernel):
        layout = "NHWC", "HWIO", "NHWC"
        y, back = jax.vjp(
            lambda *xs: lax.conv_general_dilated(*xs, (stride, stride), "SAME", None, None, layout),
            x,
            kernel,
        )
        return jnp.maximum(y + 1, 0), back(jnp.sign(y))

    # Such small numbers add up without rounding, even in bfloat16.
    x = whole(2, 7, 9, channels, low=-1, high=2, dtype=dtype)
    assert_exact_on_units(
        engine, function, x, whole(3, 3, channels, 16, low=-1, high=2, dtype=dtype)
    )


def test_slices_padding_and_casts_as_factors(engine):
    def function(x, weights, start):
        padded = jnp.pad(x, ((1, 2), (3, 5)), constant_values=2)
        window = lax.dynamic_slice_in_dim(weights, start, 32).astype(F16)
        return product("mk,kn->mn", F16)(padded, window)

    arguments = whole(30, 24, dtype=F16), whole(50, 24, dtype=I8), np.int32(7)
    assert_exact_on_units(engine, function, *arguments)


@pytest.mark.parametrize(("rows", "columns"), [(37, 44), slow(130, 72), slow(50, 33)])
def test_an_epilogue_reads_arrays_and_views_up_to_their_edges(engine, rows, columns):
    def function(x, weights, bias, residual, turned):
        y = product("mk,kn->mn", F16)(x, weights) + bias + residual
        return y, jnp.where(turned.T > 0, y, jnp.pad(residual[2:], ((1, 1), (0, 0))))

    factors = whole(rows, 16, dtype=F16), whole(16, columns, dtype=F16)
    others = whole(columns), whole(rows, columns), whole(columns, rows, dtype=F16)
    assert_exact_on_units(engine, function, *factors, *others)


def test_a_long_sum_is_split(engine):
    operands = whole(20_001, 16, dtype=F16), whole(20_001, 8, dtype=F16)
    assert_exact_on_units(engine, product("km,kn->mn", F16), *operands)


@pytest.mark.parametrize("tile", [slow(x) for x in matrix_tiles.TILES], ids=str)
def test_every_tile(tmp_path, monkeypatch, tile):
    monkeypatch.setattr(matrix_tiles, "TILES", [tile])
    monkeypatch.setattr(Inspector, "probe", lambda *_: None)
    monkeypatch.setattr(matrix_tiles, "MOST_MATRICES_ON_A_CPU", 16)
    operands = whole(130 + sum(tile), 104, dtype=F16), whole(104, 136, dtype=F16)
    with using_engine("emulated units", noting(sources := []), cache_dir=tmp_path) as engine:
        engine.sources = sources
        assert_exact_on_units(engine, product("mk,kn->mn", F16), *operands)


@pytest.mark.slow
def test_ordinary_numbers_raise_no_alarm(engine):
    operands = [normal(2, 24, 16, seed=n).astype(F16) for n in range(2)]
    gram = with_gradients(lambda a, b: jnp.tanh(a @ b.mT / 4))
    assert_agrees(engine, gram, *operands, tolerance=1e-2)


def test_float32_factors_keep_off_the_units(engine):
    engine.sources.clear()
    operands = whole(33, 40, dtype=F16), whole(40, 24, dtype=F16)
    assert_agrees(engine, lambda a, b: a.astype(F32) @ b.astype(F32), *operands, tolerance=0)
    assert engine.sources and not any(re.search(r"MulAdd|\btermx\d", x) for x in engine.sources)


def test_native_subgroups_in_reductions(tmp_path):
    def function(x, flags):
        return jax.nn.softmax(x), x.argmax(1), flags.any(1), x.reshape(-1).max(), x[:, :8].sum(1)

    require_units()
    limits = {"device": "vulkan", "units": 2}
    with using_engine(limits, noting(sources := []), cache_dir=tmp_path) as engine:
        assert_agrees(engine, function, normal(37, 600), normal(50, 300) > 3)
    assert sum("ShuffleXor" in x for x in sources) >= 4


def tempting_algebra(x, y):
    return x - ((x + y) - y), x - x, x * 0, -x + 0, x * y + x, x < y, ~(x >= y), x != x


def assert_unrewritten(dtype):
    operands = every_pair([0, -0.0, 1e-3, 1, -3, 1e30, np.inf, -np.inf, np.nan], dtype)
    with jax.enable_x64(), np.errstate(all="ignore"):
        results = on("gingham", tempting_algebra, *operands)
        for ours, right in zip(results, tempting_algebra(*operands), strict=True):
            np.testing.assert_array_equal(ours, right)


def test_native_float_controls_keep_every_rounding(tmp_path):
    require_units()
    with using_engine("vulkan", noting(sources := []), cache_dir=tmp_path) as engine:
        with assert_no_alarm(engine):
            assert_unrewritten(F32)
            assert_unrewritten(F64)
    assert any("FPFastMathDefault %float64" in x for x in sources)
    for source in sources if VALIDATOR.exists() else []:
        validate(source, VALIDATOR)


@pytest.mark.slow
def test_native_float_controls_that_are_ignored_get_a_repair(tmp_path):
    require_units()
    fault = editing_source(lambda source: re.sub(r".*FPFastMathDefault.*\n", "", source))
    with using_engine("vulkan", fault, cache_dir=tmp_path) as engine:
        assert_unrewritten(F32)
    assert {x.repair for x in engine.report.findings if x.blame == "device"} == {"no optimisation"}


def swapping_layouts(source):
    return re.sub(r"(LoadKHR %right_matrix \S+) %uint32_1 ", r"\1 %uint32_0 ", source)


def forgetting_totals(source):
    return re.sub(r"(MulAddKHR \S+ \S+ \S+) \S+", r"\1 %zeros", source)


@pytest.mark.parametrize("fault", [slow(swapping_layouts), forgetting_totals])
def test_a_native_fault_is_repaired_before_it_is_used(tmp_path, fault):
    require_units()
    function, operands = product("mk,nk->mn", F16), [whole(x, 64, dtype=F16) for x in (40, 24)]
    with using_engine("vulkan", editing_source(fault), cache_dir=tmp_path) as engine:
        assert np.array_equal(on("gingham", function, *operands), on("cpu", function, *operands))
        with assert_no_alarm(engine):
            on("gingham", function, *operands[::-1])
    assert [(x.kind, x.repair) for x in engine.report.findings] == [
        ("wrong-result", "no matrix units")
    ]


@pytest.mark.slow
def test_a_bundle_shows_a_native_fault(tmp_path):
    require_units()
    (task,) = schedule_program(
        square_product(F16, 40), discovery.list_devices(["vulkan"])[0].target
    ).steps
    with using_engine("vulkan", editing_source(forgetting_totals), cache_dir=tmp_path) as engine:
        fault = Fault(task.fragment, Variant(), [], False)
        found = next(reproducers_for(fault, engine, with_data=False))
        mended = re.sub(
            r"(%\d+) = (OpLoad %total_matrix \S+\n.*MulAddKHR .*) %zeros",
            r"\1 = \2 \1",
            found.source,
        )
        for source, verdict in ((found.source, "FAIL"), (mended, "PASS")):
            text = bundle.render(dataclasses.replace(found, source=source), engine)
            done = subprocess.run([sys.executable, "-"], input=text, capture_output=True, text=True)
            assert verdict in done.stdout, done.stderr


@pytest.mark.slow
def test_native_tiles_can_be_tuned(tmp_path):
    require_units()
    case = product("mk,kn->mn", F16), whole(70, 40, dtype=F16), whole(40, 50, dtype=F16)
    with using_engine("vulkan", cache_dir=tmp_path, tune=60.0) as engine:
        assert_agrees(engine, *case, tolerance=0)
        (key,) = engine.loader.tiles
    with using_engine("vulkan", cache_dir=tmp_path) as engine:
        assert isinstance(engine.loader.tiles[key], matrix_tiles.MatrixTile)


@pytest.mark.skipif(not VALIDATOR.exists(), reason="there is no recent validator")
@pytest.mark.parametrize("dtype", [F16, BF16, I8])
def test_kernels_for_the_usual_units_are_valid(dtype):
    dialect = Dialect(ieee=False, subgroup=32, matrix_units=USUAL_UNITS)
    target = Target(local_bytes=48 << 10, dialect=dialect)
    (task,) = schedule_program(square_product(dtype, 2048), target).steps
    validate(
        source := render(generate(task.fragment, target, Variant(), True), "k", dialect), VALIDATOR
    )
    assert "MulAdd" in source and "OpLoad %uint32x4 " in source


@pytest.mark.parametrize("name", MATRIX_UNITS)
def test_a_probe_is_not_packed_away_from_the_units(name):
    target = Target(dialect=Dialect(subgroup=32, matrix_units=USUAL_UNITS))
    tasks = schedule_program(probe(name, None)[0], target).steps
    kernels = [generate(x.fragment, target, Variant(), True) for x in tasks]
    loads = [x for kernel in kernels for x in ir.walk(kernel.body) if isinstance(x, ir.LoadMatrix)]
    assert len({(x.result.role, x.along_terms) for x in loads}) == 4


def truncated_product(left, right, block):
    """As matrix units add: each block's terms and the total lose their bits below the largest's 24."""
    total = np.zeros((len(left), len(right)))
    for start in range(0, left.shape[1], block):
        terms = left[:, None, start : start + block] * right[None, :, start : start + block]
        terms = np.concatenate([total[..., None], terms], -1)
        unit = np.exp2(np.frexp(np.abs(terms).max(-1, keepdims=True))[1] - 24.0)
        total = (np.trunc(terms / unit) * unit).sum(-1)
    return total.astype(F32)


@pytest.mark.parametrize("length", [64, 16384])
@pytest.mark.parametrize("shift", [0, 3])
def test_the_bound_admits_truncation_and_no_half_totals(length, shift):
    left, right = (
        (normal(12, length, seed=n) + shift).astype(F16).astype(float) / 4 for n in (0, 1)
    )
    estimate = sums.product(bounds.given(left), bounds.given(right), F32, False, truncates=True)
    assert all(estimate.admits(truncated_product(left, right, x)).all() for x in (4, 16))
    in_half = np.zeros((12, 12), F16)
    for start in range(0, length, 16):
        in_half = (in_half + left[:, start : start + 16] @ right[:, start : start + 16].T).astype(
            F16
        )
    assert not estimate.admits(in_half.astype(F32)).all()
    assert not estimate.admits((left[:, 16:] @ right[:, 16:].T).astype(F32)).all()
