"""The model's own NaN is explained once, and a healthy device is never accused."""

import inspect

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

from gingham.devices.opencl_c import SPELLINGS
from gingham.devices.spelling import Spelling
from tests.helpers.harness import assert_agrees, normal, on, using_engine


@pytest.fixture
def findings():
    with using_engine("cpu") as engine:
        yield engine.report.findings


def entropy(x):
    with jax.named_scope('culprit */ "é"'):
        p = jax.nn.relu(x)
        return (p * jnp.log(p)).sum()  # 0 * log(0)


def test_a_late_nan_names_op_layer_line_and_operands(findings, capsys):
    step = jax.jit(entropy)
    with jax.default_device(jax.devices("gingham")[0]):
        losses = [float(step(np.full(300, 100 - n, np.float32))) for n in range(120)]
    assert np.isfinite(losses[:100]).all() and np.isnan(losses[100:]).all()
    (finding,) = findings
    line = inspect.getsourcelines(entropy)[1] + 3
    assert (finding.kind, finding.blame, finding.ops) == (
        "non-finite",
        "model",
        ["log", "multiply", "reduce"],
    )
    assert (finding.layer, finding.source) == ('culprit */ "é"', f"{__file__}:{line}")
    assert (finding.details["operands"], finding.details["call"]) == (["0"], 101)
    assert capsys.readouterr().err.count("gingham:") == 1


def test_an_overflow_in_the_middle_of_a_loop(findings):
    result = on(
        "gingham",
        lambda x: lax.scan(lambda h, _: (h * 1e4, h), x, length=30)[1],
        np.ones(8, np.float32),
    )
    assert np.isinf(result[-1]).all()
    assert [(x.blame, x.ops[0], x.details["result"]) for x in findings] == [
        ("model", "multiply", "inf")
    ]


def test_an_overflow_in_a_sum(findings):
    on(
        "gingham",
        jnp.matmul,
        np.full((4, 64), 1e19, np.float32),
        np.full((64, 4), 1e19, np.float32),
    )
    assert [(x.blame, x.ops) for x in findings] == [("model", ["dot_general"])]


def test_infinities_that_are_given_spelled_out_or_unused_are_no_findings(findings):
    def masked(x, mask):
        return (
            x + mask,
            jnp.where(x > 0, x, -jnp.inf),
            jnp.where(x > 0, jnp.log(x), 0),
            jax.nn.sigmoid(-200 * x),
        )

    on("gingham", masked, normal(5, 8), np.where(np.tri(5, 8), 0, -np.inf).astype(np.float32))
    assert findings == []


@pytest.mark.parametrize("dtype", [np.float32, np.float16, jnp.bfloat16])
def test_cancellation_and_near_ties_raise_no_alarm(engine, dtype):
    def delicate(x, same):
        nearly = jnp.exp(jnp.log(x))
        return (
            (nearly - x) / x, nearly > x, jnp.floor(nearly * 4), (nearly * 8).astype(np.int32),
            jnp.stack([nearly, x]).argmax(0), jnp.log(x * 1e-3) - jnp.log(x), (x * 1e-20) * 1e-20,
            same.sum(0), same.T @ same, (same - same.mean()).sum(),
        )  # fmt: skip

    x = (np.arange(1, 2049) / 8).astype(dtype)
    on("gingham", delicate, x, np.full((60_000, 4), 0.1, dtype))
    assert engine.report.findings == []


@pytest.mark.parametrize("words", [50_257, 32_768])
def test_a_softmax_over_a_vocabulary_with_one_likely_word_raises_no_alarm(cpu_engine, words):
    logits = np.full((3, words), -17.0, np.float32)
    logits[:, 0] = 0
    likeliest = on("gingham", jax.nn.softmax, logits)[:, 0]
    np.testing.assert_allclose(likeliest, 1 / (1 + (words - 1) * np.exp(-17.0)), 1e-4)
    assert cpu_engine.report.findings == []


def test_strict_audits_every_call():
    with using_engine("cpu", check="strict") as engine:
        for seed in range(3):
            assert_agrees(engine, jnp.matmul, normal(8, 9, seed=seed), normal(9, 8))
        assert engine.report.counts["calls audited"] == engine.report.counts["calls"] == 3


def test_the_origin_is_found_around_indexing(findings):
    for function, ops, result in [
        (lambda x, at: jnp.zeros((5, 4)).at[at].add(jnp.log(x - 1)), ["log", "scatter"], "-inf"),
        (lambda x, at: jnp.zeros((5, 4)).at[at].add(x * 2e38), ["scatter"], "inf"),
        (lambda x, at: jnp.zeros((5, 4)).at[at[1]].set(jnp.sqrt(-x[0])), ["sqrt"], "nan"),
        (lambda x, at: jnp.take(x, at + 1, 0).sum(), ["select", "reduce"], "nan"),
    ]:
        on("gingham", function, np.ones((3, 4), np.float32), np.int32([0, 2, 2]))
        assert [(x.blame, x.ops[: len(ops)], x.details["result"]) for x in findings] == [
            ("model", ops, result)
        ]
        findings.clear()


def test_a_nan_in_the_data_names_its_argument_and_call_once(findings, capsys):
    @jax.jit
    def step(unused, weights, batch):
        return weights - 0.1 * jax.grad(lambda w: jnp.square(batch["x"] @ w).mean())(weights)

    weights, batches = np.ones(6, np.float32), normal(30, 16, 6)
    batches[22, 8, 2] = batches[25, 0, 0] = np.nan
    with jax.default_device(jax.devices("gingham")[0]):
        for n in range(30):
            weights = step(0, weights, {"x": jnp.asarray(batches)[n]})  # Moving it is no finding.
        assert np.isnan(weights * 2).all()
    (finding,) = findings
    assert finding.blame == "model" and capsys.readouterr().err.count("gingham:") == 1
    assert finding.message.startswith(
        "argument batch['x'] (float32[16, 6]) held nan at [8, 2] in call 23 of jit_step"
    )
    assert finding.message.endswith("and not the device.")


@pytest.mark.parametrize(
    ("function", "words"),
    [
        (lambda x: x - x.max(), "argument x (float32[2]) held inf at [1]"),
        (lambda x: x[0] * np.float32([1, 2, np.nan]), "array of 3 elements held nan at [2]"),
    ],
)
def test_an_infinite_argument_or_a_captured_array_is_named(findings, function, words):
    on("gingham", function, np.float32([1, np.inf]))
    assert [words in x.message for x in findings] == [True]


def test_a_nan_that_a_flushed_denormal_makes(monkeypatch, tmp_path):
    """Many GPUs flush them. This driver is made to, in products."""
    flushing = Spelling("fabs({0} * {1}) < FLT_MIN ? 0 : {0} * {1}")
    monkeypatch.setitem(SPELLINGS, "multiply", flushing)
    with using_engine("cpu", cache_dir=tmp_path) as engine:
        on("gingham", lambda x: (x * 1e-20) / (x * 2e-20), np.float32([1e-20]))
    (finding,) = engine.report.findings
    assert "made nan from 0 and 0" in finding.message and "denormal" in finding.message


def test_an_overflow_that_only_some_orders_have(findings):
    on("gingham", jnp.sum, np.repeat(np.float32([3e38, -3e38]), 500))
    (finding,) = findings
    assert finding.ops[0] == "reduce" and "from 3e+38" in finding.message
    assert "order of evaluation" in finding.message
