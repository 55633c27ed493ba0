"""TensorFlow's scripts under `gingham run`, against the same scripts on TensorFlow's CPU."""

import json
import re

import numpy as np
import pytest

from tests.helpers.faults import SQRT
from tests.helpers.harness import OPTIMISED, PROGRAMS, PROJECT, gingham, run_python, slow

SCRIPTS, EXAMPLES = (
    PROGRAMS / "tensorflow_scripts",
    PROJECT / "examples",
)
TENSORFLOW = {"KERAS_BACKEND": "tensorflow", "TF_CPP_MIN_LOG_LEVEL": "2"}


@pytest.mark.parametrize("device", ["host", slow("opencl")])
@pytest.mark.parametrize(
    ("script", "left"),
    [
        ("functions.py", ["TensorFlow's RandomGamma", "TensorFlow's Where"]),
        slow("sessions.py", ["a session's run"]),
        slow("cuts.py", []),
    ],
)
def test_agrees_with_tensorflow(tmp_path, script, left, device):
    """The front end is the same on any device, and the host has no kernels to build."""
    alone = run_python(tmp_path, SCRIPTS / script, JAX_PLATFORMS="cpu", **TENSORFLOW)
    outcome = gingham(tmp_path, "run", SCRIPTS / script, GINGHAM_DEVICE=device, **TENSORFLOW)
    assert outcome.status == 0, outcome.stderr
    got, want = (json.loads(x.stdout.splitlines()[-1]) for x in (outcome, alone))
    assert want and got.keys() == want.keys()
    for name, result in got.items():
        np.testing.assert_allclose(
            result["numbers"], want[name]["numbers"], 1e-4, 1e-5, err_msg=name
        )
        assert result["calls"], name
    assert set(outcome.report["on_host"]) == {*left, *["everything"] * (device == "host")}
    assert [x for x in outcome.findings if x["blame"] == "device"] == []
    assert outcome.stderr.count("Eager operations, input pipelines") == 1


@pytest.mark.slow
@pytest.mark.parametrize("onednn", "01")
def test_each_operation_agrees_with_tensorflow(tmp_path, onednn):
    """On the reference, with no check that could hide a wrong translation, and against both sets of
    kernels that TensorFlow chooses from by the processor."""
    settings = {"GINGHAM_DEVICE": "host", "GINGHAM_CHECK": "off", "TF_ENABLE_ONEDNN_OPTS": onednn}
    outcome = run_python(tmp_path, SCRIPTS / "operations.py", **settings, **TENSORFLOW)
    swept = json.loads(outcome.stdout.splitlines()[-1])
    assert (swept["problems"], swept["missing"]) == ([], [])
    counts = swept["counts"]
    assert (
        counts["refused"]
        and counts["answered by the device"] > 15 * counts["answered by TensorFlow"]
    )


def test_a_fault_of_gingham_is_contained(tmp_path):
    outcome = gingham(tmp_path, "run", SCRIPTS / "sabotage.py", GINGHAM_DEVICE="host", **TENSORFLOW)
    assert outcome.status == 0, outcome.stderr


def test_compare_uses_tensorflows_own_kernels(tmp_path):
    (tmp_path / "script.py").write_text("""if True:
        import tensorflow as tf
        from gingham.frontends.tensorflow import rewrites
        rewrites.RULES["Abs"] = lambda _, x: x
        function = tf.function(tf.abs)
        print([float(function(tf.constant(x))) for x in (1.0, -2.0)])
    """)
    outcome = gingham(tmp_path, "compare", "script.py", **TENSORFLOW)
    assert outcome.status == 1 and "[1.0, 2.0]" in outcome.stdout
    assert "gingham has -2.0 where TensorFlow has 2.0" in outcome.stderr


def test_only_the_users_code_sees_a_gpu(tmp_path):
    outcome = gingham(tmp_path, "run", SCRIPTS / "asks_for_a_gpu.py", **TENSORFLOW)
    assert outcome.status == 0, outcome.stderr


def accuracy(outcome):
    assert outcome.status == 0, outcome.stderr
    assert outcome.report["counts"]["calls"] >= 14 and outcome.report["on_host"] == []
    return float(re.search(r"^accuracy (.*)", outcome.stdout, re.MULTILINE)[1])


@pytest.mark.slow
@pytest.mark.parametrize("name", ["bayesian_lenet.py", "mnist_cnn.py"])
def test_the_examples_learn(tmp_path, name):
    settings = {"GINGHAM_HOST": "never", **TENSORFLOW, **OPTIMISED}
    outcome = gingham(tmp_path, "run", EXAMPLES / name, 2, **settings)
    assert accuracy(outcome) > 0.75 and outcome.findings == []


def test_adam_of_tensorflow_1_learns_on_a_broken_sqrt(layer, tmp_path):
    script = EXAMPLES / "tf1_adam.py"
    settings = {"OPENCL_LAYERS": str(layer), **SQRT, **OPTIMISED}
    outcome = gingham(tmp_path, "run", "--tf1", script, 3, **settings)
    assert accuracy(outcome) > 0.85
    (finding,) = outcome.findings
    assert "sqrt of TensorFlow's ApplyAdam" in finding["message"] and finding["layer"].startswith(
        "Adam/"
    )
    line = int(finding["source"].removeprefix(f"{script}:"))
    assert "AdamOptimizer" in script.read_text().splitlines()[line - 1]


def test_only_a_script_loads_tensorflow(tmp_path):
    script = "import sys, gingham; gingham.use(); print('tensorflow' in sys.modules)"
    assert run_python(tmp_path, "-c", script).stdout == "False\n"


def test_use_after_the_import_of_another_version(tmp_path):
    script = """if True:
        import tensorflow as tf, gingham
        from tensorflow.python.client.session import BaseSession
        tf.__version__ = "2.99.0"
        gingham.use()
        print(float(tf.function(lambda x: x * x)(tf.constant(3.0))))
        del BaseSession._call_tf_sessionrun
        gingham.frontends.tensorflow.hooks.install()
    """
    outcome = run_python(tmp_path, "-c", script)
    assert (outcome.stdout, outcome.report["counts"]["calls"]) == ("9.0\n", 1)
    assert "TensorFlow 2.99.0 is untested" in outcome.stderr
    assert "_call_tf_sessionrun, which gingham needs. Install TensorFlow" in outcome.stderr


def test_a_script_for_tensorflow_1_is_recognised(tmp_path):
    (tmp_path / "old.py").write_text("import tensorflow as tf; tf.train.AdamOptimizer")
    assert "gingham run --tf1 old.py" in gingham(tmp_path, "run", "old.py").stderr.splitlines()[-1]
