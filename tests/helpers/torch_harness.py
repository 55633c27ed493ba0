"""Runs a function of a device's name on gingham and on torch's CPU."""

import contextlib

import pytest
import torch

from gingham.frontends.pytorch import backend
from gingham.frontends.pytorch.private import tree_leaves
from gingham.frontends.pytorch.recording.recorder import recorder
from gingham.frontends.pytorch.recording.runner import Runner
from gingham.runtime.report import PROGRAMS_UNFUSED
from tests.helpers.harness import assert_no_alarm, using_engine

backend.install()
torch.set_num_threads(1)
HOST = {"device": "host"}
"""The front end is the same on any device, and the host has no kernels to build."""


@contextlib.contextmanager
def using_torch(limits=HOST, *faults, **settings):
    with using_engine(limits, *faults, **settings) as engine, pytest.MonkeyPatch.context() as patch:
        patch.setattr(recorder, "_runner", Runner())
        engine.loaded = []
        load = engine.begin_loading
        patch.setattr(
            engine, "begin_loading", lambda x, *a, **k: engine.loaded.append(x) or load(x, *a, **k)
        )
        yield engine
        recorder.synchronize()
        assert not engine.report.counts[PROGRAMS_UNFUSED]


def results_on(device, function):
    torch.manual_seed(0)
    return [torch.as_tensor(x).detach().cpu() for x in tree_leaves(function(device))]


def assert_agrees(engine, function, tolerance=1e-4):
    """With GINGHAM_HOST=never, so neither torch's CPU nor its verdict can have stood in."""
    with assert_no_alarm(engine):
        got = results_on("cuda", function)
    want = results_on("cpu", function)
    assert want
    torch.testing.assert_close(got, want, rtol=tolerance, atol=tolerance, equal_nan=True)


def with_gradients(module, *inputs, **options):
    """A function for `assert_agrees`. `module` makes the module."""

    def run(device):
        layer = module()
        layer = layer.to(device) if isinstance(layer, torch.nn.Module) else layer
        given = [torch.randn(x) if isinstance(x, tuple) else x for x in inputs]
        given = [x.to(device).requires_grad_(x.is_floating_point()) for x in given]
        outputs = tree_leaves(layer(*given, **options))
        sum((x * torch.randn(x.shape).to(device)).sum() for x in outputs).backward()
        held = layer.state_dict(keep_vars=True).values() if hasattr(layer, "state_dict") else []
        return outputs, list(held), [x.grad for x in (*given, *held) if x.grad is not None]

    return run


def random_view(x, chance):
    for _ in range(chance.randrange(4)):
        axis = chance.randrange(x.dim())
        x = chance.choice([
            x.transpose(axis, -1),
            x.narrow(axis, x.shape[axis] // 3, (x.shape[axis] + 1) // 2),
            x[..., ::2],
            x.unsqueeze(axis),
            x.unsqueeze(0).select(axis + 1, -1),
            x.diagonal(0, 0, -1) if x.dim() > 1 else x,
        ])  # fmt: skip
    return x
