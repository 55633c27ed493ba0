"""The search for faster tiles."""

import jax.numpy as jnp
import pytest

from gingham.runtime import rendering
from tests.helpers.harness import assert_agrees, normal, slow, using_engine


@pytest.mark.parametrize("check", ["on", slow("off")])
def test_the_tuner_audits_its_winner_and_remembers_it(tmp_path, monkeypatch, check):
    """The fastest candidate is made to add where it should multiply."""
    case, rendered, tiles = (jnp.matmul, normal(70, 40), normal(40, 50)), rendering.generated, []

    def damaged(driver, fragment, variant, checked):
        kernel = rendered(driver, fragment, variant, checked)
        tiles.extend(filter(None, [variant.tile]))
        if variant.tile and variant.tile == tiles[0]:
            kernel.source = "#define mad(a, b, c) (a + b + c)\n" + kernel.source + "#undef mad\n"
        return kernel

    monkeypatch.setattr("gingham.runtime.kernel_cache.generated", damaged)
    monkeypatch.setattr("gingham.tuning.tuner.CANDIDATES", 2)
    monkeypatch.setattr(
        "gingham.tuning.tuner.seconds_of", lambda *timed: 1 + tiles.index(timed[2].variant.tile)
    )
    with using_engine("gpu", cache_dir=tmp_path, tune=60.0, check=check) as engine:
        assert_agrees(engine, *case)
        chosen = dict(engine.loader.tiles)
    assert list(chosen.values()) == [tiles[1]]
    with using_engine("gpu", cache_dir=tmp_path, check=check, own_workers=True) as engine:
        assert_agrees(engine, *case)
        assert len(chosen) == 1 and dict(engine.loader.tiles) == chosen
        assert not engine.device.kernel_cache.workers._workers
