"""Scripts for Keras 2.2 and PlaidML, under `gingham run`."""

import pytest

from tests.helpers.harness import PROGRAMS, gingham, slow

SCRIPT = PROGRAMS / "tensorflow_scripts" / "keras_2_2.py"
PLAIDML = "plaidml.keras.backend"
OLD = "from keras.utils import np_utils; import keras; print(keras.__version__[0])"


@pytest.mark.slow
def test_spellings_and_defaults(tmp_path):
    outcome = gingham(tmp_path, "run", SCRIPT, KERAS_BACKEND=PLAIDML, GINGHAM_DEVICE="host")
    assert outcome.status == 0, outcome.stderr
    assert outcome.report["on_host"] == ["everything"] and outcome.report["counts"]["calls"] > 10


@pytest.mark.parametrize(
    "start",
    [
        "import tensorflow, plaidml.keras; plaidml.keras.install_backend()",
        slow(f"import keras, os; os.environ['KERAS_BACKEND'] = '{PLAIDML}'"),
    ],
)
def test_plaidml_is_recognised_in_any_order(tmp_path, start):
    (tmp_path / "old.py").write_text(f"{start}\n{OLD}")
    assert gingham(tmp_path, "run", "old.py").stdout == "2\n"


@pytest.mark.slow
def test_the_flag_is_suggested_and_leaves_tensorflow_2_eager(tmp_path):
    (tmp_path / "old.py").write_text(
        f"{OLD}; import tensorflow as tf; print(tf.executing_eagerly())"
    )
    assert "gingham run --keras2 old.py" in gingham(tmp_path, "run", "old.py").stderr
    assert gingham(tmp_path, "run", "--keras2", "old.py").stdout == "2\nTrue\n"
