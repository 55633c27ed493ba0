import json
import re

from harness import run_python

SCRIPT = """
import sys, jax, numpy, neighbour
x = numpy.ones((64, 64), "float32")
for _ in range(40):
    y = jax.jit(jax.numpy.matmul)(x, x)
print(sys.argv[1:], __name__, y.devices().pop().platform, y[0, 0])
sys.exit(7)
"""


def gingham(folder, *arguments, **variables):
    return run_python(folder, "-m", "gingham", *arguments, **{"JAX_PLATFORMS": "", **variables})


def test_a_script_keeps_its_arguments_imports_and_exit_code_and_is_profiled(tmp_path):
    (tmp_path / "code").mkdir()
    (tmp_path / "code/neighbour.py").touch()
    (tmp_path / "code/script.py").write_text(SCRIPT)
    outcome = gingham(
        tmp_path, "run", "--profile", "code/script.py", "--help", "-x", "--tune", "a b"
    )
    assert (outcome.status, outcome.stdout) == (
        7,
        "['--help', '-x', '--tune', 'a b'] __main__ gingham 64.0\n",
    )
    assert "GFLOP/s" in outcome.stderr and "dot_general" in outcome.stderr
    events = json.loads((tmp_path / "gingham-trace.json").read_text())["traceEvents"]
    assert any(event["name"] == "dot_general" and event["dur"] > 0 for event in events)


def test_a_script_keeps_its_traceback(tmp_path):
    (tmp_path / "script.py").write_text("1 / 0")
    outcome = gingham(tmp_path, "run", "script.py")
    assert outcome.status == 1 and re.findall(r'File "(.*)"', outcome.stderr) == ["script.py"]
    assert outcome.findings == []


def test_bad_input_gives_one_line(tmp_path):
    for outcome, cause in (
        (gingham(tmp_path, "run", "missing.py"), "missing.py"),
        (gingham(tmp_path, "demo", GINGHAM_HOST="maybe"), "GINGHAM_HOST"),
    ):
        assert outcome.status == 2 and cause in outcome.stderr and outcome.stderr.count("\n") == 1


def test_the_demo_learns(tmp_path):
    outcome = gingham(tmp_path, "demo", "--epochs", "4", GINGHAM_HOST="never")
    assert outcome.status == 0, outcome.stderr
    assert float(re.search(r"unseen digits: ([\d.]+)%", outcome.stdout)[1]) > 90
    assert outcome.findings == []
