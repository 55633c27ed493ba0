"""Gets a workload's training step as JAX hands it to gingham, without running it."""

import contextlib
import os
from unittest import mock

os.environ |= {"JAX_PLATFORMS": "gingham", "GINGHAM_CHECK": "off"}

import numpy as np
from workloads import jax, keras

from gingham.base.errors import GinghamError
from gingham.frontends.pjrt import compiling


def training_step(model, batch):
    jax.devices()
    captured, compile_module = [], compiling.compile_module

    def intercept(code, options):
        if b"jit_train_step" in code:
            captured.append(code)
            raise GinghamError("captured")
        return compile_module(code, options)

    model.compile("adam", keras.losses.SparseCategoricalCrossentropy(from_logits=True))
    x, y = np.zeros((batch, *model.input_shape[1:]), np.float32), np.zeros(batch, np.int32)
    with (
        mock.patch.object(compiling, "compile_module", intercept),
        contextlib.suppress(jax.errors.JaxRuntimeError),
    ):
        model.fit(x, y, batch_size=batch, verbose=0)
    return captured[0]
