"""Errors, memory, caches, and the process's life."""

import json
import os
import subprocess
import sys

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from gingham.checks.budget import MOST_SAVED, Budget
from gingham.devices.host import HostDriver
from gingham.frontends.pjrt.handles import handles
from gingham.frontends.stablehlo import mlir
from gingham.runtime.memory import Pool
from tests.helpers.cases import CASES
from tests.helpers.harness import (
    PROGRAMS,
    assert_agrees,
    normal,
    on,
    require,
    run_python,
    slow,
    using_engine,
)

DOUBLE = "import jax, numpy; print(jax.jit(lambda x: x * 2)(numpy.arange(3.0)).tolist())"


def test_an_unknown_operation_names_itself_and_the_line(cpu_engine):
    call = jax.ffi.ffi_call("mystery", jax.ShapeDtypeStruct((3,), np.float32))
    with pytest.raises(
        jax.errors.JaxRuntimeError, match=r"test_runtime.py:\d+.*'mystery'.*standard JAX"
    ):
        on("gingham", lambda x: call(x), normal(3))


def test_an_unknown_type_names_itself_and_the_line(cpu_engine, monkeypatch):
    monkeypatch.delitem(mlir.ELEMENT_TYPES, "f8E3M4")  # As if a newer JAX had brought it.
    with pytest.raises(jax.errors.JaxRuntimeError, match=r"test_runtime.py:\d+.*f8E3M4.*Cast"):
        on("gingham", lambda x: x.astype(jnp.float8_e3m4), normal(3))


def test_float64_without_device_support_is_never_downcast(capsys):
    with jax.enable_x64():
        with (
            using_engine({"float64": False}),
            pytest.raises(jax.errors.JaxRuntimeError, match="needs float64"),
        ):
            on("gingham", jnp.sqrt, np.float64([2]))
        with using_engine({"float64": False}, host="allow"):
            assert on("gingham", jnp.sqrt, np.float64([2])) == np.sqrt(2)
    assert "no float64" in capsys.readouterr().err


def test_running_out_of_memory_says_how_much_and_leaves_the_process_usable():
    with using_engine({"memory_bytes": 64 << 20, "buffer_bytes": 32 << 20}) as engine:
        with pytest.raises(jax.errors.JaxRuntimeError, match=r"Out of device memory.*needs 1 GiB"):
            on("gingham", lambda x: jnp.broadcast_to(x, 1 << 28), np.float32(1))
        with pytest.raises(jax.errors.JaxRuntimeError, match=r"Out of device memory.*needs 80 MiB"):
            on("gingham", lambda x: [jnp.full(1 << 22, x + n) for n in range(5)], np.float32(1))
        assert_agrees(engine, lambda x: [jnp.full(1 << 22, x + n) for n in range(3)], np.float32(1))


@pytest.mark.parametrize("check", ["on", "off"])
def test_buffers_are_reused(check, tmp_path, monkeypatch):
    """At its worst: from an empty cache, with patrols before and after the first twin."""

    def chain(x):
        for _ in range(40):
            x = jnp.tanh(x @ x)
        return x

    x = normal(128, 128)
    with (
        using_engine("cpu", check=check, cache_dir=tmp_path) as engine,
        jax.default_device(jax.devices("gingham")[0]),
    ):
        step = jax.jit(chain).lower(x).compile()
        engine.device.pool.release_idle()  # Loading tested the driver's tanh, at other sizes.
        for call in range(40):
            monkeypatch.setattr(Budget, "seconds", MOST_SAVED * (call % 8 == 5))
            x = step(x)
            if check == "on":
                handles.collect()  # Or up to 1 MiB of dead arrays would count beside the checks' copies.
                if call % 8 == 7:
                    engine.settle()  # Ends the patrol, however slow its thread is.
        assert engine.device.pool.reserved < 20 * x.nbytes


def test_donation_and_strided_uploads(cpu_engine):
    values = normal(9, 8)[3::2, ::-3]
    x = jax.device_put(values, jax.devices("gingham")[0])
    y = jax.jit(jnp.negative, donate_argnums=0)(x)
    assert x.is_deleted() and np.array_equal(y, -values)


def test_runs_repeat_bit_for_bit(engine):
    first, second = (jax.tree.leaves(on("gingham", *CASES["embedding"])) for _ in range(2))
    assert [x.tobytes() for x in first] == [x.tobytes() for x in second]


def test_binaries_are_cached_and_a_damaged_or_unwritable_cache_only_costs_time(tmp_path):
    def builds(folder):
        with using_engine("cpu", cache_dir=folder, own_workers=True) as engine:
            assert_agrees(engine, jnp.negative, normal(5))
            return bool(engine.device.kernel_cache.workers._workers)

    assert [builds(tmp_path), builds(tmp_path)] == [True, False]
    for file in (path for path in tmp_path.rglob("*") if path.is_file()):
        file.write_bytes(file.read_bytes()[:-3] + b"bad")
    assert [builds(tmp_path), builds(tmp_path)] == [True, False]
    (tmp_path / "a file").touch()
    assert builds(tmp_path / "a file" / "cache")


def test_processes_share_a_cache(tmp_path):
    variables = os.environ | {"JAX_PLATFORMS": "gingham", "GINGHAM_CACHE_DIR": str(tmp_path)}
    running = [
        subprocess.Popen([sys.executable, "-c", DOUBLE], env=variables, stdout=subprocess.PIPE)
        for _ in range(3)
    ]
    assert [json.loads(process.communicate()[0]) for process in running] == [[0, 2, 4]] * 3


def test_dumped_kernels_name_their_layers_and_can_be_edited(tmp_path, capsys):
    def scale(x):
        with jax.named_scope("my\nlayer \\"):
            return x * 3

    with using_engine("cpu", dump=tmp_path):
        on("gingham", scale, normal(5))
    (file,) = tmp_path.glob("*.cl")
    assert 'multiply in layer "my layer \\"' in file.read_text()
    file.write_text(file.read_text().replace("3.0f", "4.0f"), encoding="utf-8-sig", newline="\r\n")
    with using_engine("cpu", load=tmp_path, cache_dir=tmp_path / "cache") as engine:
        assert np.array_equal(on("gingham", scale, normal(5)), normal(5) * 3)
        assert [x.repair for x in engine.report.findings] == ["the generated source"]
        assert engine.device.repairs.summary() == []

    with using_engine("cpu", dump=tmp_path / "unchecked", check="off"):
        on("gingham", scale, normal(5))
    (file,) = tmp_path.glob("unchecked/*.cl")
    file.write_text(file.read_text().replace("3.0f", "4.0f"))
    with using_engine("cpu", load=file.parent, check="off"):
        assert np.array_equal(on("gingham", scale, normal(5)), normal(5) * 4)
    assert "matched" not in capsys.readouterr().err
    with using_engine("cpu", load=file.parent):
        on("gingham", scale, normal(5))
    assert f"no kernel of this run matched {file.name}" in capsys.readouterr().err

    (foreign := tmp_path / "vulkan").mkdir()
    (foreign / "scale.spvasm").touch()
    with using_engine("cpu", load=foreign):
        on("gingham", scale, normal(5))
    assert "no kernel of this run matched scale.spvasm" in capsys.readouterr().err

    file.write_text(file.read_text().replace("as 1 groups", "as 2 groups"))
    with using_engine("cpu", load=file.parent, check="off"):
        assert np.array_equal(on("gingham", scale, normal(5)), normal(5) * 3)
    assert "written for other groups" in capsys.readouterr().err


def test_installing_changes_no_other_program_and_loads_no_driver_until_used(tmp_path):
    script = """if True:
        import jax, sys
        print(jax.default_backend(), jax.numpy.ones(2).sum(), "pyopencl" in sys.modules)
        print(jax.device_put(3, jax.devices("gingham")[0]) + 1, "pyopencl" in sys.modules)
    """
    outcome = run_python(tmp_path, "-c", script, JAX_PLATFORMS="")
    assert (outcome.stdout, outcome.stderr) == ("cpu 2.0 False\n4 True\n", "")


def test_use_chooses_gingham_after_jax_is_imported(tmp_path):
    script = "import jax, gingham; gingham.use(); print(jax.default_backend())"
    assert run_python(tmp_path, "-c", script, JAX_PLATFORMS="").stdout == "gingham\n"


def test_the_host_can_be_the_device(tmp_path):
    outcome = run_python(tmp_path, "-c", DOUBLE, GINGHAM_DEVICE="host")
    assert outcome.numbers.tolist() == [0, 2, 4] and outcome.report["devices"][0]["api"] == "host"


@pytest.mark.parametrize("api", ["opencl", "webgpu", slow("vulkan")])
def test_threads_exceptions_signals_and_forks(tmp_path, api):
    require(api)
    outcome = run_python(tmp_path, PROGRAMS / "turbulence.py", GINGHAM_DEVICE=api)
    assert outcome.status == 0, outcome.stderr
    assert outcome.findings == []


def test_changing_sizes_settle_on_a_few_buffers(monkeypatch):
    monkeypatch.setattr("gingham.runtime.memory.IDLE_ALLOWANCE", 0)
    driver, sizes = HostDriver(), np.random.default_rng(0).integers(3 << 20, 9 << 20, 200)
    pool, largest, allocated, allocate = Pool(driver), 0, [], driver.allocate
    monkeypatch.setattr(driver, "allocate", lambda n: allocated.append(n) or allocate(n))
    for step, size in enumerate(sizes.tolist()):
        pool.take(256 * (step + 1))  # A new size, while all the large buffers are idle.
        held = [pool.take_changing(size, largest) for _ in range(8)]
        assert min(x.capacity for x in held) >= size
        largest = max(largest, *(x.capacity for x in held))
        del held
    assert sum(n > 1 << 20 for n in allocated) < 300 and pool.peak < 3 * 8 * largest
