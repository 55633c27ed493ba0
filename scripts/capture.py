"""Gets a workload's program as JAX hands it to gingham, without running it."""

import contextlib
import os
from unittest import mock

os.environ |= {"JAX_PLATFORMS": "gingham", "GINGHAM_CHECK": "off", "KERAS_BACKEND": "jax"}
os.environ.setdefault("JAX_DEFAULT_MATMUL_PRECISION", "highest")

import jax
import keras
import numpy as np

from gingham.base.errors import GinghamError
from gingham.frontends.pjrt import compiling


def module_of(run, marker=b""):
    """The first that it compiles with this in it."""
    jax.devices()
    captured, compile_module = [], compiling.compile_module

    def intercept(code, options):
        if marker in code:
            captured.append(code)
            raise GinghamError("captured")
        return compile_module(code, options)

    with (
        mock.patch.object(compiling, "compile_module", intercept),
        contextlib.suppress(jax.errors.JaxRuntimeError),
    ):
        run()
    return captured[0]


def training_step(model, batch):
    model.compile("adam", keras.losses.SparseCategoricalCrossentropy(from_logits=True))
    x, y = np.zeros((batch, *model.input_shape[1:]), np.float32), np.zeros(batch, np.int32)
    return module_of(lambda: model.fit(x, y, batch_size=batch, verbose=0), b"jit_train_step")
