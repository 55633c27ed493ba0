"""Steps that repeat the last are recorded in C. Whatever differs must still be noticed."""

import gc
import itertools
import math
import random
import sys
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from torch import nn

from gingham.frontends.pytorch.compiling import planner
from gingham.frontends.pytorch.recording import repeats
from gingham.frontends.pytorch.recording.recorder import recorder
from tests.helpers.torch_harness import assert_agrees, random_view, using_torch


@pytest.fixture
def engine():
    with using_torch(host="never") as engine:
        yield engine


@pytest.fixture
def in_python(monkeypatch):
    names, record = [], recorder.record
    monkeypatch.setattr(
        recorder, "record", lambda x, *a: names.append(x.operator.name) or record(x, *a)
    )
    return names


def test_a_steady_step_is_recorded_without_python_and_trains_as_the_cpu_does(engine, in_python):
    def train(device):
        model = nn.Sequential(nn.Linear(5, 7), nn.ReLU(True), nn.LayerNorm(7), nn.Linear(7, 1)).to(
            device
        )
        optimizer, counts = torch.optim.SGD(model.parameters(), 0.1, foreach=False), []
        for _ in range(6):
            in_python.clear()
            optimizer.zero_grad()
            model(torch.randn(4, 5).to(device)).square().mean().backward()
            optimizer.step()
            counts.append(len(in_python))
        assert device == "cpu" or (counts[0] > 20 and counts[-1] == 3)  # The first of each pass.
        return list(model.parameters())

    assert_agrees(engine, train)


CHANGES = {
    "scalar": (lambda x: x * 2, lambda x: x * 3),
    "type of scalar": (lambda x: (x > 0) * 1, lambda x: (x > 0) * 1.0),
    "sign of zero": (lambda x: 1 / (x.abs() * 0.0), lambda x: 1 / (x.abs() * -0.0)),
    "scalar on the host": (lambda x: x * torch.tensor(2.0), lambda x: x * torch.tensor(3.0)),
    "keyword": (lambda x: x.add(x, alpha=2), lambda x: x.add(x, alpha=3)),
    "axis": (lambda x: x.sum(0), lambda x: x.sum(1)),
    "offset": (lambda x: x[0].exp(), lambda x: x[1].exp()),
    "shape": (lambda x: x[:2].exp(), lambda x: x[:3].exp()),
    "strides": (lambda x: x.exp(), lambda x: x.T.exp()),
    "type": (lambda x: x.neg(), lambda x: x.view(torch.int32).neg()),
    "negative view": (lambda x: x.clone(), lambda x: torch._neg_view(x).clone()),
    "operand": (lambda x: x.sin() - x, lambda x: (y := x.sin()) - y),
    "length of list": (lambda x: torch.cat([x, x]), lambda x: torch.cat([x, x, x])),
    "target of a cast": (lambda x: x.half(), lambda x: x.double()),
}


@pytest.mark.parametrize("name", CHANGES)
def test_a_call_that_differs_in_one_fact_is_no_repeat(engine, name):
    usual, other = CHANGES[name]

    def steps(device):
        x = torch.randn(4, 4).to(device)
        return [f(x.cos()).cpu() for f in [usual] * 4 + [other] * 3 + [usual]]

    assert_agrees(engine, steps, 2e-3)


def test_a_new_default_type_is_no_repeat(engine):
    x, types = torch.ones(3).cuda(), []
    for dtype in [torch.float32] * 4 + [torch.float64, torch.float32]:
        torch.set_default_dtype(dtype)
        types.append(((x > 0) * 0.5).cpu().dtype == dtype)
    assert all(types)


def test_a_repeat_still_refuses_to_write_over_its_own_operand(engine):
    def step(is_overlapping):
        a, b = (torch.ones(8).cuda().exp() for _ in "ab")
        return a[:4].add_((a if is_overlapping else b)[1:5]).cpu()

    with pytest.raises(RuntimeError, match="single memory location"):
        for is_overlapping in [False] * 4 + [True]:
            assert step(is_overlapping).tolist() == pytest.approx([2 * math.e] * 4)


def test_a_withdrawn_plan_is_not_repeated(engine, in_python, monkeypatch):
    def withdraw(work, *rest):
        planner.withdrawn.append(work.trace.plans[1])
        return run(work, *rest)

    x, run = torch.ones(3).cuda(), recorder._runner.run
    for turn in range(5):
        if turn == 3:
            monkeypatch.setattr(recorder._runner, "run", withdraw)
        in_python.clear()
        x.cos().sin().cpu()
        assert in_python == ["cos", "sin"][: 1 if turn in (1, 2, 3) else 2]


def test_random_changes_between_steps_are_followed(engine):
    def steps(device):
        chance, x, found = random.Random(0), torch.randn(4, 6, 4).to(device), []
        seeds = [0] * 4
        for _ in range(60):
            if chance.random() < 0.3:
                seeds[chance.randrange(4)] = chance.randrange(3)
            y = random_view(x + seeds[0], random.Random(seeds[1])).mul_(seeds[2] - 0.5)
            found.append(random_view(y.tanh(), random.Random(seeds[3])).sum(-1).cpu())
        return found

    assert_agrees(engine, steps)


def test_threads_that_repeat_their_steps_keep_their_own_results(engine):
    def work(n):
        x = torch.full((3,), float(n)).cuda()
        found[n] = {((x + 1) * 2 - x).sum().item() for _ in range(150)}

    found, interval = {}, sys.getswitchinterval()
    threads = [threading.Thread(target=work, args=(n,)) for n in range(3)]
    sys.setswitchinterval(1e-5)
    for act in (threading.Thread.start, threading.Thread.join):
        list(map(act, threads))
    sys.setswitchinterval(interval)
    assert found == {n: {3 * (n + 2)} for n in range(3)}


def test_repeats_leak_nothing(engine):
    def held_after(steps):
        for _ in range(steps):
            y = x
            for _ in range(20):
                y = torch.cat([y.cos().mul_(0.5), x.add(x, alpha=2) * torch.tensor(2.0)]).max(0)[0][
                    None
                ]
            y.item()
        gc.collect()
        cell = x.untyped_storage().cell
        return sys.getallocatedblocks(), sys.getrefcount(x), sys.getrefcount(cell)

    x = torch.ones(1).cuda()
    # From one place, or each would have its own sites. The first two rounds fill the caches.
    _, early, late = map(held_after, (40, 100, 100))
    assert late[0] - early[0] < 200
    assert late[1:] == early[1:]


def test_threads_that_take_turns_share_one_program_and_see_each_others_values(engine):
    def step(turns):
        a, b = (torch.full((3,), float(n)).cuda() for n in (1, 2))
        steps = [lambda x: x + 1, lambda x: x * 2, lambda x: x - 3]
        values, rest = [a, b], [iter(steps), iter(steps)]
        for n in turns:
            values[n] = pools[n].submit(next(rest[n]), values[n]).result()
        return [pool.submit(x.tolist).result()[0] for pool, x in zip(pools, values, strict=True)]

    with ThreadPoolExecutor(1) as first, ThreadPoolExecutor(1) as second:
        pools = first, second
        assert [step(x) for x in set(itertools.permutations([0, 1] * 3))] == [[1, 3]] * 20
        assert len(engine.loaded) <= 2
        x = torch.zeros(3).cuda()
        for count in range(1, 6):
            for pool in (first, second, first):
                pool.submit(lambda: (torch.ones(2).cuda().cos(), x.add_(1))).result()
            assert x.tolist() == [3 * count] * 3


def test_a_finalizer_that_reads_just_before_a_step_is_added_loses_nothing(engine, monkeypatch):
    x = torch.ones(3).cuda() * 2
    monkeypatch.setattr(repeats, "note", lambda *_: x.tolist())
    assert (x + 1).tolist() == [3, 3, 3]


def test_one_integer_that_follows_from_the_hosts_is_read_without_running_anything(engine):
    mask = torch.tensor([[1, 1, 0], [1, 0, 0]]).cuda()
    pending = torch.ones(3).cuda().exp()
    assert not mask.all() and mask.sum(1)[1].item() == 1 and mask.cumsum(1).max().item() == 2
    assert mask.mul_(3)[0, 1].item() == 3 and not engine.loaded
    assert (mask[0] * pending.long()).sum().item() == 12 and engine.loaded
