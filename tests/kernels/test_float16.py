"""A device's own conversions to and from float16, and narrow floats that are only moved."""

import re

import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

from gingham.base.dtypes import BF16, F16, F32, U16
from tests.helpers.faulty_driver import editing_source
from tests.helpers.harness import (
    assert_agrees,
    assert_no_alarm,
    needs,
    normal,
    noting,
    on,
    using_engine,
    validate,
)

# Lavapipe keeps float16's denormals, but does not promise to.
CONVERTING = {"device": "vulkan", "dialect": {"float16": True}}
CODES = np.arange(1 << 16, dtype=U16)


def arithmetic(x, y):
    return x.astype(F32), y.astype(F16), jnp.maximum(x * F16.type(0.3), x[::-1])


@needs("spirv-val")
def test_every_value_is_converted_as_on_the_cpu(tmp_path):
    operands = CODES.view(F16), normal(999) * np.exp2(np.arange(999, dtype=F32) % 50 - 30)
    with using_engine(CONVERTING, noting(sources := []), cache_dir=tmp_path) as engine:
        assert_agrees(engine, arithmetic, *operands, tolerance=0)
    assert any("OpFConvert %float16" in x for x in sources)
    for source in sources:
        validate(source)


def test_a_wrong_conversion_is_repaired_before_it_is_used(tmp_path):
    def taking_the_other_half(source):
        return re.sub(r"(OpCompositeExtract %float16 \S+) 0", r"\1 1", source)

    operands, fault = (normal(40).astype(F16), normal(40)), editing_source(taking_the_other_half)
    with using_engine(CONVERTING, fault, cache_dir=tmp_path) as engine:
        on("gingham", lambda x: x.astype(F32), np.zeros(8, F16))
        with assert_no_alarm(engine):
            results = on("gingham", arithmetic, *operands)
    for ours, theirs in zip(results, on("cpu", arithmetic, *operands), strict=True):
        np.testing.assert_array_equal(ours, theirs)
    assert [x.repair for x in engine.report.findings] == ["own float16 conversions"]


@pytest.mark.parametrize("dtype", [F16, BF16])
def test_what_is_only_moved_keeps_its_bits(dtype):
    with using_engine(CONVERTING) as engine, assert_no_alarm(engine):
        moved, cast = on(
            "gingham", lambda x: (x[::-1], lax.bitcast_convert_type(x, U16)), CODES.view(dtype)
        )
    np.testing.assert_array_equal(moved.view(U16), CODES[::-1])
    np.testing.assert_array_equal(cast, CODES)
