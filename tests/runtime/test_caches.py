"""What is stored between runs: programs, audits, repairs and serialised executables."""

import dataclasses
import hashlib
import json
import os
import pickle

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.experimental import serialize_executable

from gingham.base import files
from gingham.devices.host import HOST
from gingham.kernels.variant import OWN_BUILT_IN, Workaround
from gingham.runtime.repairs import Repairs, SyncMode
from tests.helpers.faulty_driver import editing_source
from tests.helpers.harness import assert_agrees, normal, on, run_python, using_engine


def model(x):
    with jax.named_scope("culprit"):
        return jax.lax.fori_loop(0, 3, lambda _, x: jnp.log(x) + 1, jnp.linalg.eigvalsh(x))


def test_a_warm_start_neither_compiles_nor_audits_and_still_knows_its_lines(tmp_path, monkeypatch):
    audits, messages = [], []
    for _ in range(2):
        with using_engine("cpu", cache_dir=tmp_path) as engine:
            for sign in (1, -1):
                assert_agrees(engine, model, sign * np.diag(np.float32([1, 2, 3])))
                audits.append(engine.report.counts["calls audited"])
            messages.append(engine.report.findings[0].message)
        monkeypatch.setattr("gingham.frontends.pjrt.compiling.import_module", None)
        monkeypatch.setattr("gingham.runtime.rendering.generate", None)
    assert audits == [1, 1, 0, 0]
    assert messages[0] == messages[1] and 'culprit" at ' + __file__ in messages[0]


def test_a_repair_applies_to_a_stored_program_and_has_it_audited_again(tmp_path):
    sources = []
    for _ in range(2):
        noting = editing_source(lambda text: sources.append(text) or text)
        with using_engine("cpu", noting, cache_dir=tmp_path) as engine:
            assert_agrees(engine, jnp.tanh, normal(5))
            assert engine.report.counts["calls audited"] == 1
            engine.device.repairs.everywhere.add(Workaround.OWN_TANH)
            engine.device.repairs.save()
    assert "tanh(" in sources[-2] and "tanh(" not in sources[-1]
    assert len(list(tmp_path.glob("programs/*"))) == 1


def test_each_callback_is_its_own(cpu_engine):
    def calling(function):
        return on("gingham", lambda x: jax.pure_callback(function, x, x), np.float32(4))

    assert list(map(calling, (np.sqrt, np.square))) == [2, 16]


def test_the_entries_used_longest_ago_go_first(tmp_path, monkeypatch):
    monkeypatch.setattr(files, "LIMIT", 1 << 20)
    cache = files.Cache(tmp_path / "programs", files.Quota(tmp_path))
    (kept := files.Cache(tmp_path / "tuning" / "device")).put("old", b"1")
    os.utime(kept.folder / "old", (0, 0))
    for number in range(60):
        cache.put(str(number), bytes(50_000))
        os.utime(cache.folder / str(number), (number + 1, number + 1))
        assert cache.get("0")
        assert sum(x.stat().st_size for x in cache.folder.iterdir()) <= files.LIMIT
    assert [bool(cache.get(x)) for x in ("1", "30", "50", "59")] == [False, False, True, True]
    assert kept.get("old")


def test_short_runs_seldom_list_the_cache_and_still_keep_its_limit(tmp_path, monkeypatch):
    monkeypatch.setattr(files, "LIMIT", 1 << 20)
    listings, shrink_to = [], files.Quota._shrink_to
    monkeypatch.setattr(files.Quota, "_shrink_to", lambda *x: listings.append(shrink_to(*x)))
    for number in range(320):
        cache = files.Cache(tmp_path / "new" / "programs", files.Quota(tmp_path / "new"))
        cache.put(str(number), bytes(4000))
        assert len(os.listdir(cache.folder)) * (4000 + files.BLOCK) <= files.LIMIT
    assert len(listings) == 20 and cache.get("319")


def test_repairs_of_version_1_are_read_whole(tmp_path):
    own = "sqrt rsqrt exp expm1 log log1p tanh pow sin cos tan atan2 cbrt fmod fma".split()
    others = "a spare group,another schedule,no barriers,no vectors,no optimisation,the host"
    stored = {
        "version": 1,
        "pace": "serial",
        "copies": "pieces",
        "kernels": {"k": others.split(",")},
    }
    stored["everywhere"] = [f"own {x}" for x in own]
    files.replace_file(Repairs(tmp_path, HOST).path, json.dumps(stored).encode())
    for _ in range(2):
        repairs = Repairs(tmp_path, HOST)
        assert (repairs.sync, repairs.everywhere) == (SyncMode.SERIAL, set(OWN_BUILT_IN.values()))
        assert sorted(map(str, repairs.kernels["k"])) == sorted(others.split(","))
        repairs.save()


def test_a_compiled_function_describes_itself_and_survives_serialising(cpu_engine):
    x, w = jax.device_put([normal(32, 16), normal(16, 8)], jax.devices("gingham")[0])
    compiled = jax.jit(jnp.matmul).lower(x, w).compile()
    memory = compiled.memory_analysis()
    assert " dot(" in compiled.as_text() and compiled.cost_analysis()["flops"] == 2 * 32 * 16 * 8
    assert (memory.argument_size_in_bytes, memory.output_size_in_bytes) == (2560, 1024)
    stored = pickle.loads(pickle.dumps(serialize_executable.serialize(compiled)))
    loaded = serialize_executable.deserialize_and_load(*stored, backend="gingham")
    np.testing.assert_allclose(loaded(x, w), normal(32, 16) @ normal(16, 8), atol=1e-5)
    noisy = jax.jit(lambda x: jax.debug.print("{}", x) or x).lower(x).compile()
    with pytest.raises(jax.errors.JaxRuntimeError, match="callbacks exist only in this process"):
        serialize_executable.serialize(noisy)


def test_the_compilation_cache_of_jax(tmp_path):
    script = """if True:
        import jax
        jax.monitoring.register_event_listener(lambda name, **_: "hits" in name and print("hit"))
        print(jax.jit(lambda x: x + 1)(1))
    """
    settings = {
        "JAX_COMPILATION_CACHE_DIR": "jax",
        "JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS": "0",
    }
    runs = [run_python(tmp_path, "-c", script, GINGHAM_DEVICE="host", **settings) for _ in range(2)]
    assert [(x.stdout, x.stderr) for x in runs] == [("2\n", ""), ("hit\n2\n", "")]


@pytest.mark.skipif(os.name == "nt", reason="Windows has no such modes")
@pytest.mark.parametrize("opened", ["", "programs", "programs/entry"])
def test_no_code_is_read_from_where_others_can_write(tmp_path, capsys, opened):
    before = os.umask(0)
    try:
        cache = files.Cache(tmp_path / "own/programs", files.Quota(tmp_path / "own"))
        cache.put("entry", b"code")
    finally:
        os.umask(before)
    assert cache.get("entry") == b"code"
    (tmp_path / "own" / opened).chmod(0o757)
    assert cache.get("entry") is None and "chmod" in capsys.readouterr().err


def test_repairs_are_found_where_the_first_release_left_them(tmp_path):
    info = dataclasses.replace(HOST, api="opencl", name="Radeon", driver="1.0")
    name = hashlib.sha256(b"opencl\0Radeon\x001.0\x000.1.0").hexdigest()[:32]
    assert Repairs(tmp_path, info).path == tmp_path / "repairs" / name / "repairs.json"
