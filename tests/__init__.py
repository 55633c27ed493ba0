"""The tests mirror `src/gingham`. Importing any part of them first chooses JAX's platforms.

helpers/    Run a function on gingham and on a CPU, and put faults into a driver
programs/   Scripts as users write them, which tests run in processes of their own
campaigns/  Long searches and measurements, of which the tests run a few seeds
"""

import os

from tests.helpers.startup import sitecustomize

# JAX's CPU gives the independent answer. Tests put arrays on gingham explicitly.
os.environ["JAX_PLATFORMS"] = "cpu,gingham"
os.environ["KERAS_BACKEND"] = "jax"
os.environ.setdefault("GINGHAM_DEVICE", "opencl")
# Each of its programs runs once or twice, on small arrays.
os.environ.setdefault("XLA_FLAGS", "--xla_backend_optimization_level=0")
os.environ["PYTHONPATH"] = os.pathsep.join(
    filter(None, [os.path.dirname(sitecustomize.__file__), os.environ.get("PYTHONPATH")])
)
