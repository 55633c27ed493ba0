"""A backward pass that has come before is recorded whole. Whatever differs must still be noticed."""

import copy
import gc
import random
import sys
import threading
import weakref

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.checkpoint import checkpoint

from gingham.frontends.pytorch.recording import replays, surveys
from gingham.frontends.pytorch.recording.recorder import recorder
from tests.helpers.torch_harness import assert_agrees, random_view, using_torch


@pytest.fixture
def engine():
    replays._sequels.clear()
    with using_torch(host="never") as engine:
        yield engine


@pytest.fixture
def replayed(monkeypatch):
    calls, repeat = [], recorder.repeat
    monkeypatch.setattr(recorder, "repeat", lambda *a: calls.append(None) or repeat(*a))
    return calls


class Mixed(nn.Module):
    def __init__(self, dropout=0.0):
        super().__init__()
        self.table, self.memory, self.norm = nn.Embedding(9, 4), nn.GRU(4, 4), nn.LayerNorm(4)
        self.halves = nn.ParameterList(torch.randn(n, 4) for n in (1, 3))
        self.dropout = dropout

    def forward(self, tokens):
        x = self.memory(self.table(tokens))[0] @ torch.cat([*self.halves])
        x[:, 0] *= 2
        x = F.scaled_dot_product_attention(*[self.norm(x)[None]] * 3, dropout_p=self.dropout)
        return x.square().mean()


def train(model, device, steps=8, every=1, set_to_none=True):
    optimizer = torch.optim.SGD(model.to(device).parameters(), 0.1, 0.5)
    for step in range(steps):
        model(torch.randint(9, (3, 2)).to(device)).backward()
        if step % every == every - 1:
            optimizer.step()
            optimizer.zero_grad(set_to_none)
    return list(model.parameters())


@pytest.mark.parametrize("options", [{}, {"every": 2}, {"set_to_none": False}])
def test_a_steady_pass_is_replayed_and_trains_as_the_cpu_does(engine, replayed, options):
    assert_agrees(engine, lambda device: train(Mixed(), device, **options))
    assert len(replayed) >= 4


def test_a_replay_is_the_same_program_and_draws_the_same_dropout(engine, replayed, monkeypatch):
    def weights():
        torch.manual_seed(0)
        return [x.cpu() for x in train(Mixed(0.4), "cuda")], len(
            {id(x.steps) for x in engine.loaded}
        )

    with monkeypatch.context() as patch:
        patch.setattr(replays, "are_possible", lambda *_: False)
        plain = weights()
    assert not replayed
    torch.testing.assert_close(weights(), plain, rtol=0, atol=0)
    assert replayed


class Doubled(torch.autograd.Function):
    @staticmethod
    def forward(context, x):
        return x.view_as(x)

    @staticmethod
    def backward(context, g):
        return g * 2


def hooked(x):
    x.register_hook(lambda g: g * 3)
    return x


def node_hooked(x):
    x.grad_fn.register_prehook(lambda g: (g[0] * 5,))
    return x


CHANGES = {
    "detached": lambda a, b: a.detach() * b,
    "other one detached": lambda a, b: a * b.detach(),
    "swapped": lambda a, b: b * a,
    "same twice": lambda a, b: a * a,
    "transposed": lambda a, b: a.T * b,
    "hook": lambda a, b: hooked(a) * b,
    "hook on a node": lambda a, b: node_hooked(a) * b,
    "function": lambda a, b: Doubled.apply(a) * b,
    "checkpoint": lambda a, b: checkpoint(torch.mul, a, b, use_reentrant=False),
    "inner pass": lambda a, b: checkpoint(torch.mul, a, b, use_reentrant=True),
}


@pytest.mark.parametrize("name", CHANGES)
def test_a_pass_that_differs_after_the_same_operations_is_no_replay(engine, replayed, name):
    def steps(device):
        x, y = (torch.randn(3, 3).to(device).requires_grad_() for _ in "xy")
        found = []
        for join in [torch.mul] * 4 + [CHANGES[name]] * 4 + [torch.mul]:
            x.grad, y.grad = None, None
            join(x.sin(), y.sin()).tanh().sum().backward()
            found += [torch.zeros(()) if z.grad is None else z.grad for z in (x, y)]
        return found

    assert_agrees(engine, steps)
    assert replayed


@pytest.mark.parametrize(
    "loss",
    [
        lambda x, n: x.exp() * (n // 4 + 0.5),
        lambda x, n: x.exp() ** (n // 4 + 2),
        lambda x, n: F.leaky_relu(x.sin(), n // 4 / 8),
        lambda x, n: x.sin()[n // 4].exp(),
        lambda x, n: (x * torch.tensor([1.0, n % 3, 1]).to(x.device)).prod(1),
        lambda x, n: x.sin()[x.detach() > n / 8 - 1],
    ],
)
def test_saved_numbers_and_values_may_change(engine, loss):
    def steps(device):
        x, found = torch.randn(3, 3).to(device).requires_grad_(), []
        for n in range(12):
            x.grad = None
            loss(x, n).sum().backward()
            found.append(x.grad)
        return found

    assert_agrees(engine, steps)


def test_tensors_saved_on_an_earlier_tape_and_given_gradients(engine, replayed):
    def steps(device):
        x, found = torch.randn(3, 3).to(device).requires_grad_(), []
        for n in range(10):
            x.grad, y = None, (x.T if n == 7 else x).exp()
            y.sum().item()
            y.sin().backward(torch.randn(3, 3).to(device))
            found.append(x.grad)
        return found

    assert_agrees(engine, steps)
    assert replayed


def test_a_replay_frees_the_graph_and_checks_versions(engine, replayed):
    def step(edits=False, **options):
        saved = x.exp()
        loss, cell = saved.sin().sum(), weakref.ref(saved.untyped_storage().cell)
        torch.autograd.graph.increment_version([saved] * edits)
        del saved
        loss.backward(**options)
        return loss, cell

    x = torch.ones(3).cuda().requires_grad_()
    for n in range(8):
        count, version = len(replayed), x.grad._version if n else 0
        if n == 7:
            with pytest.raises(RuntimeError, match="modified by an inplace"):
                step(edits=True)
            return
        loss, cell = step(retain_graph=n == 5)
        assert (cell() is not None) == (n == 5)
        if n > 3:
            assert (len(replayed), x.grad._version) == (count + 1, version + 1)
        if n == 6:
            with pytest.raises(RuntimeError, match="a second time"):
                loss.backward()


def test_hooks_that_come_later_are_called(engine, replayed):
    x, heard = torch.ones(3).cuda().requires_grad_(), []
    for n in range(12):
        x.grad, y = None, x.exp()
        if n == 4:
            y.retain_grad()
        if n == 8:
            x.register_post_accumulate_grad_hook(heard.append)
        y.sum().backward()
        assert n != 4 or y.grad.tolist() == [1] * 3
    assert (len(heard), len(replayed)) == (4, 5)


def test_a_pass_that_cannot_be_replayed_is_seldom_surveyed(engine, monkeypatch):
    calls, x = [], torch.ones(3).cuda().requires_grad_()
    monkeypatch.setattr(replays, "survey", lambda x: calls.append(None) or surveys.survey(x))
    for _ in range(200):
        Doubled.apply(x.exp()).sum().backward()
    assert len(calls) < 15


def test_random_changes_between_passes_are_followed(engine, replayed, monkeypatch):
    monkeypatch.setattr(surveys, "MOST_GRAPHS", 5)

    def steps(device):
        chance, seeds, found = random.Random(0), [0] * 5, []
        x, y = (torch.randn(4, 6, 4).to(device).requires_grad_() for _ in "xy")
        for _ in range(100):
            if chance.random() < 0.2:
                seeds[chance.randrange(5)] = chance.randrange(3)
            y.requires_grad_(seeds[3] < 2)
            if seeds[4]:
                x.grad = y.grad = None
            z = random_view(x * y, random.Random(seeds[0])).mul_(seeds[1] - 0.5)
            random_view(z.tanh(), random.Random(seeds[2])).sum().backward()
            found += [w.grad.clone().cpu() for w in (x, y) if w.grad is not None]
        return found

    assert_agrees(engine, steps)
    assert len(replayed) > 20


def test_threads_get_their_own_gradients(engine):
    def work(n):
        x = torch.full((3,), float(n), device="cpu" if n == 2 else "cuda", requires_grad=True)
        for _ in range(60):
            x.grad = None
            x.square().sum().backward()
            found.add((n, x.grad[0].item()))

    found, interval = set(), sys.getswitchinterval()
    threads = [threading.Thread(target=work, args=(n,)) for n in range(3)]
    sys.setswitchinterval(1e-5)
    for act in (threading.Thread.start, threading.Thread.join):
        list(map(act, threads))
    sys.setswitchinterval(interval)
    assert found == {(n, 2 * n) for n in range(3)}


def test_replays_keep_no_model_alive(engine, replayed):
    weight = weakref.ref(train(copy.deepcopy(Mixed()), "cuda")[0].untyped_storage().cell)
    gc.collect()
    assert replayed and weight() is None


@pytest.mark.parametrize("name", ["hook", "function", "checkpoint"])
def test_a_survey_that_gives_up_keeps_nothing_alive(engine, name):
    x = torch.ones(3).cuda().requires_grad_()
    for _ in range(3):
        saved = CHANGES[name](x.sin(), x.cos()).exp()
        cell = weakref.ref(saved.untyped_storage().cell)
        saved.sum().backward()
        del saved
        assert cell() is None
