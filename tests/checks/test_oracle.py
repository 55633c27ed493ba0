"""An error in one element of a large output is found if it stands out, wherever the sample falls."""

import numpy as np
import pytest

from gingham.base.dtypes import BF16, F16, F32, SMALL_FLOATS
from gingham.checks.oracle import _changed, _conspicuous

SIGNED = sorted(
    (x for x in SMALL_FLOATS if x.name.startswith("float8") and "e8" not in x.name), key=str
)


@pytest.mark.parametrize("dtype", [F32, F16, BF16, *SIGNED], ids=str)
@pytest.mark.parametrize(("low", "high"), [(-3, 3), (1, 3), (-3, -1)])
def test_extremes_nan_and_poison_are_conspicuous(dtype, low, high):
    random = np.random.default_rng(0)
    values = random.uniform(low, high, 1000).astype(dtype)
    least, most, nan, poison = random.permutation(1000)[:4]
    values[least], values[most] = low - 0.5, high + 0.5
    assert {least, most} <= _conspicuous(values)
    values[nan] = np.nan
    assert nan in _conspicuous(values)
    values.view(np.uint8).reshape(1000, -1)[poison] = 0xFF
    assert poison in _conspicuous(values)


def test_a_stray_write_is_found_in_each_threads_share(monkeypatch):
    monkeypatch.setattr("gingham.base.threads.SMALLEST_SHARE", 100)
    monkeypatch.setattr("gingham.base.threads.THREADS", 4)
    before, after, excepted = np.zeros(1000, F32), np.zeros(1000, F32), np.zeros(1000, bool)
    after[[0, 300, 301, 999]], excepted[301] = -0.0, True
    assert _changed(before, after, excepted).tolist() == [0, 300, 999]
