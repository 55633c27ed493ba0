"""Fused attention: that its scores never reach memory, and that its numbers are right."""

import functools

import jax
import jax.numpy as jnp
import keras
import numpy as np
import pytest

from gingham.base.dtypes import BF16, F32
from gingham.base.target import LARGEST_32_BIT, Dialect, Target
from gingham.frontends.stablehlo.importer import import_module
from gingham.passes import attention
from gingham.runtime.planning import compile_graph
from tests.campaigns import random_attention
from tests.campaigns.mutation import campaign
from tests.helpers.cases import with_gradients
from tests.helpers.faulty_driver import editing_source
from tests.helpers.harness import (
    TARGETS,
    assert_agrees,
    assert_no_alarm,
    normal,
    on,
    slow,
    using_engine,
)

LARGE_GPU = Target(dialect=Dialect(**TARGETS["emulated units"]["dialect"]), memory_bytes=80 << 30)
attend = jax.nn.dot_product_attention


@pytest.fixture
def fused(monkeypatch):
    """However small it is."""
    for name, value in random_attention.LIMITS.items():
        monkeypatch.setattr(attention, name, value)


def operands(queries, keys, heads=2, key_heads=2, depth=8, dtype=F32):
    shapes = (2, queries, heads, depth), *[(2, keys, key_heads, depth)] * 2
    return [normal(*shape, seed=n).astype(dtype) for n, shape in enumerate(shapes)]


def by_hand(q, k, v, softmax=jax.nn.softmax):
    return jnp.einsum("bhqk,bkhd->bqhd", softmax(jnp.einsum("bqhd,bkhd->bhqk", q, k) / 4), v)


def masked_with_dropout(scores):
    """Nothing stops the gradient of its maximum, which finds the greatest score by comparing."""
    scores = jnp.where(jnp.tri(*scores.shape[2:], dtype=bool), scores, -1e4)
    powers = jnp.exp(scores - scores.max(-1, keepdims=True))
    kept = jax.random.bernoulli(jax.random.key(0), 0.8, scores.shape)
    return jnp.where(kept, powers / powers.sum(-1, keepdims=True) / 0.8, 0)


def padded(q, k, v):
    """The second example has no keys at all, and most of its queries are padding."""
    lengths = jnp.array([q.shape[1], 9]), jnp.array([33, 0])
    return attend(q, k, v, query_seq_lengths=lengths[0], key_value_seq_lengths=lengths[1])


FORMS = {
    "causal": (functools.partial(attend, is_causal=True), 160, 160),
    "padded, grouped, odd sizes": (padded, 70, 45, 4, 2, 12),
    "by hand": (functools.partial(by_hand, softmax=masked_with_dropout), 96, 96),
    "sliding window": (functools.partial(attend, local_window_size=(20, 3)), 200, 200, 2, 1),
    "many keys": (by_hand, 16, 1100, 1, 1),
    "deep heads": (by_hand, 160, 160, 1, 1, 150),
}


def parts_of(program):
    return [part for launch in program.launches for part in program.fragment(launch).parts]


def assert_fused_and_right(engine, function, *arguments, tolerance=2e-5):
    assert_agrees(engine, function, *arguments, tolerance=tolerance)
    graph = import_module(jax.jit(function).lower(*arguments).compiler_ir()).graph
    assert any(x.scores for x in parts_of(compile_graph(graph, "", engine.device.info.target)))


@pytest.mark.parametrize(
    ("target", "form"),
    [
        *(("gpu", x) for x in list(FORMS)[:3]),
        *(slow("gpu", x) for x in list(FORMS)[3:]),
        *(slow(x, y) for x in ("cpu", "webgpu", "plain vulkan") for y in list(FORMS)[:3]),
    ],
)
def test_forward_and_backward(fused, target, form):
    function, *sizes = FORMS[form]
    with using_engine(target) as engine:
        assert_fused_and_right(engine, with_gradients(function), *operands(*sizes))


@pytest.mark.slow
@pytest.mark.parametrize("form", list(FORMS)[:5])
def test_on_emulated_units(fused, form):
    function, *sizes = FORMS[form]
    with using_engine("emulated units") as engine:
        arguments = operands(*sizes, dtype=BF16)
        assert_fused_and_right(engine, with_gradients(function), *arguments, tolerance=2e-2)


@pytest.mark.slow
def test_a_bias_and_its_gradient(fused):
    with using_engine("gpu") as engine:
        assert_fused_and_right(
            engine, with_gradients(attend), *operands(48, 40), normal(1, 2, 48, 40)
        )


@pytest.mark.slow
@pytest.mark.parametrize("seed", range(4))
def test_random_forms(seed):
    with using_engine("gpu") as engine:
        random_attention.check(engine, seed)


def test_a_wholly_masked_row_averages_all_values(fused):
    q, k, v = operands(130, 130)
    mask = np.tri(130, dtype=bool) & (np.arange(130) != 3)[:, None]
    with using_engine("gpu") as engine, assert_no_alarm(engine):
        result = on("gingham", lambda *x: attend(*x[:3], mask=x[3]), q, k, v, mask)
    np.testing.assert_allclose(result[:, 3], v.mean(1), atol=1e-6)


def test_a_nan_is_traced_through_the_scores_and_a_masked_one_is_no_alarm(fused):
    def of_logarithms(q, k, v):
        return attend(q, jnp.log(k), v, is_causal=True)

    q, k, v = map(np.abs, operands(130, 130))
    k[0, 5, 0, 0], v[1, -1] = -1, np.inf
    with using_engine("gpu") as engine, assert_no_alarm(engine):
        result = on("gingham", of_logarithms, q, k, v)
        engine.settle()
        assert [(x.blame, x.ops[0]) for x in engine.report.findings] == [("model", "log")]
    assert np.isnan(result[0, 5:, 0]).all() and np.isfinite(result[0, :5]).all()


@pytest.mark.slow
def test_a_driver_without_barriers_gets_the_general_templates(fused, tmp_path):
    arguments = operands(32, 32, 1, 1)
    broken = editing_source(lambda source: source.replace("barrier(CLK_LOCAL_MEM_FENCE);", ""))
    with using_engine("gpu", broken, cache_dir=tmp_path) as engine:
        result = on("gingham", attend, *arguments)
        assert "no barriers" in {x.repair for x in engine.report.findings}
    np.testing.assert_allclose(result, on("cpu", attend, *arguments), atol=1e-5)


@pytest.mark.slow
def test_the_audit_catches_damaged_kernels(fused):
    counts = campaign(
        "gpu", [(with_gradients(FORMS["causal"][0]), *operands(96, 96, 1, 1))], per_kernel=2
    )
    outcomes = [outcome for _, outcome in counts.elements()]
    assert outcomes.count("caught") >= 5 and "missed" not in outcomes


def program_for(function, *arguments, target=LARGE_GPU):
    gradient = jax.value_and_grad(lambda *x: function(*x).astype(F32).sum(), range(len(arguments)))
    lowered = jax.jit(gradient).trace(*arguments).lower(lowering_platforms=("gingham",))
    return compile_graph(import_module(lowered.compiler_ir()).graph, "", target)


def in_keras(layer, **options):
    def apply(x, _, __):
        return layer(x[:, :, 0], x[:, :, 0], training=True, **options)

    layer.build((1, 1, 64), (1, 1, 64))
    return apply


def scanned(q, k, v):
    layer = jax.checkpoint(lambda q: by_hand(q, k, v))
    return jax.lax.scan(lambda q, _: (layer(q), None), q, length=3)[0]


LONG_FORMS = {
    "jax.nn": lambda: FORMS["causal"][0],
    "by hand": lambda: FORMS["by hand"][0],
    "logarithms": lambda: functools.partial(
        by_hand, softmax=lambda x: jnp.exp(jax.nn.log_softmax(x))
    ),
    "capped": lambda: functools.partial(
        by_hand, softmax=lambda x: jax.nn.softmax(50 * jnp.tanh(x / 50))
    ),
    "Keras": lambda: in_keras(keras.layers.MultiHeadAttention(8, 64), use_causal_mask=True),
    "Keras, grouped": lambda: in_keras(
        keras.layers.GroupQueryAttention(64, 8, 2, flash_attention=False)
    ),
    "scanned": lambda: scanned,
}


@pytest.mark.parametrize("form", LONG_FORMS)
def test_no_array_is_as_large_as_a_head_of_scores(form):
    program = program_for(LONG_FORMS[form](), *[jax.ShapeDtypeStruct((1, 16384, 8, 64), BF16)] * 3)
    assert program.largest < 16384**2 and sum(program.scratch) < 512 << 20


def test_causal_attention_has_bands_and_short_addresses():
    program = program_for(FORMS["causal"][0], *[jax.ShapeDtypeStruct((1, 16384, 8, 64), BF16)] * 3)
    sums = [x for x in parts_of(program) if x.scores]
    assert (
        max(max(x.reaches) for x in sums)
        <= LARGEST_32_BIT
        < sums[0].members[0].node.operands[0].size
    )
    assert len(sums) == 7 and all(
        x.members[0].node.op.banded and x.narrow_factors == BF16 for x in sums
    )


def test_scores_that_are_compared_are_multiplied_alike_in_every_kernel():
    def mixed(q, k, v):
        scores = jnp.einsum("bqhd,bkhd->bhqk", q, k, preferred_element_type=F32)
        return jnp.einsum("bhqk,bkhd->bqhd", masked_with_dropout(scores).astype(BF16), v)

    program = program_for(mixed, *[jax.ShapeDtypeStruct((1, 4096, 2, 64), BF16)] * 3)
    assert {x.narrow_factors for x in parts_of(program) if x.scores} == {None}


def test_a_learned_bias_stores_one_layer_at_a_time():
    def scratch(layers):
        def model(x, bias):
            return functools.reduce(lambda x, _: attend(x, x, x, bias), range(layers), x)

        shapes = (4, 2048, 2, 64), (1, 2, 2048, 2048)
        return sum(program_for(model, *(jax.ShapeDtypeStruct(x, BF16) for x in shapes)).scratch)

    assert scratch(6) < 2 * scratch(1)


def test_short_attention_and_classifiers_keep_their_scores():
    short = program_for(attend, *[jax.ShapeDtypeStruct((8, 512, 8, 64), F32)] * 3)
    shapes = (jax.ShapeDtypeStruct((n, 128), BF16) for n in (32768, 32000))
    classifier = program_for(lambda x, w: jax.nn.log_softmax(x @ w.T), *shapes)
    assert not any(x.scores for x in parts_of(short) + parts_of(classifier))


def test_a_vision_transformers_odd_length_is_fused():
    program = program_for(attend, *[jax.ShapeDtypeStruct((64, 197, 6, 64), BF16)] * 3)
    assert any(x.scores for x in parts_of(program))
    assert max(program.scratch) < 64 * 6 * 197 * 197 * 2
