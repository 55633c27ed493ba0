"""Laziness does not show: an error, a shortage or a signal leaves what it would in eager torch."""

import asyncio
import copy
import os
import pickle
import signal
import warnings
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
import torch.nn.functional as F
from torch import nn, optim

from gingham.base.errors import DeviceError, GinghamError
from gingham.frontends.pytorch.recording.recorder import recorder
from tests.campaigns import random_scripts
from tests.helpers.harness import slow
from tests.helpers.torch_harness import HOST, assert_agrees, using_torch

MEMORY = 1 << 22


@pytest.fixture
def engine():
    with using_torch(HOST | {"memory_bytes": MEMORY}) as engine:
        yield engine


def computed(device, *values):
    """Indices that only the device knows."""
    return (torch.tensor(values, device=device) * 1.0).long()


@pytest.mark.parametrize("seed", [1, 2, 3, 5, *map(slow, (4, *range(6, 28)))])
def test_a_random_script(seed):
    with using_torch(HOST | {"memory_bytes": random_scripts.MEMORY}) as engine:
        random_scripts.check(seed, engine)


WAYS = {
    "moved": lambda y: y.cuda(),
    "narrow": lambda y: y.to(torch.int8).cuda().long(),
    "floats": lambda y: y.float().cuda().long(),
    "shifted": lambda y: F.pad(y.cuda().roll(1), (0, 1), value=-100)[:-1].contiguous(),
    "masked": lambda y: (z := y.cuda().clone()).masked_fill_(z == 1, -100),
    "picked": lambda y: y.repeat(2).cuda()[torch.arange(3, device="cuda") + 3],
    "column": lambda y: torch.stack([y * 0 + 77, y], 1).cuda()[:, 1],
    "buffer": lambda y: torch.zeros(3, dtype=torch.int64, device="cuda").copy_(y.cuda()),
}


@pytest.mark.parametrize("way", WAYS)
def test_a_label_from_the_host_raises_at_its_own_line_and_needs_no_guard(engine, way):
    x = torch.ones(3, 4).cuda()
    F.cross_entropy(x, WAYS[way](torch.tensor([1, -100, 3])))
    assert not any(step.is_guarded for step in recorder._tape.steps())
    with pytest.raises(IndexError, match="Target 4 is out"):
        F.cross_entropy(x, WAYS[way](torch.tensor([1, -100, 4])))
    assert not engine.loaded


def test_checking_labels_does_not_repeat_the_scripts_warnings(engine):
    def step():
        warnings.warn("once", stacklevel=1)
        F.cross_entropy(torch.ones(3, 4).cuda(), WAYS["shifted"](torch.arange(3)))

    with warnings.catch_warnings(record=True, action="default") as shown:
        step()
        step()
        shown.clear()
        step()
    assert not shown


def test_a_mirror_does_not_outlast_a_write(engine):
    x, rows = torch.arange(3.0).cuda(), torch.tensor([7]).cuda()
    rows.copy_(x.argmax())
    assert x[rows].item() == 2
    rows.add_(x.argmax())
    with pytest.raises(IndexError):
        x[rows].item()


@pytest.mark.parametrize("accumulates", [False, True])
def test_a_failed_backward_pass_leaves_the_gradients_as_they_were(engine, accumulates):
    def run(device):
        table = nn.Embedding(3, 2).to(device)
        if accumulates:
            table(computed(device, 1)).sum().backward()
        with pytest.raises(IndexError):  # No gradient here depends on the value that was looked up.
            (table(computed(device, 0, 3)).sum() + table.weight.sum()).backward()
        assert (table.weight.grad is not None) == accumulates
        table(computed(device, 2)).sum().backward()
        return table.weight.grad

    assert_agrees(engine, run)


def test_only_what_follows_from_a_failure_is_lost(engine):
    x, total = torch.arange(3.0).cuda(), torch.zeros(1).cuda()
    total += 1
    total += (bad := x[computed("cuda", 3)])
    later, tainted = x * 2, total * 2
    total += 10
    with pytest.raises(IndexError):
        later.cpu()
    assert (later.tolist(), total.item()) == ([0, 2, 4], 11)
    for lost in (bad, tainted):
        with pytest.raises(GinghamError, match=r"never computed\. index 3"):
            lost + 1
    assert bad.zero_().item() == 0


def test_an_error_stays_with_its_thread(engine):
    x = torch.arange(3.0).cuda()
    with ThreadPoolExecutor(1) as other:
        other.submit(lambda: x[computed("cuda", 5)]).result()
        torch.cuda.synchronize()  # This thread is the one to find it.
        assert x[computed("cuda", 1)].item() == 1
        with pytest.raises(IndexError):
            other.submit(x.tolist).result()
        assert other.submit(x.tolist).result() == [0, 1, 2]


def test_a_shortage_spares_earlier_and_unrelated_work(engine):
    weight = torch.ones(3).cuda()
    weight += 1
    large = torch.ones(MEMORY // 2, device="cuda").cumsum(0)
    weight *= 3
    with pytest.raises(torch.OutOfMemoryError, match="out of memory"):
        large.cpu()
    with pytest.raises(GinghamError, match="never computed"):
        large.cpu()
    assert weight.tolist() == [6, 6, 6]


def test_earlier_work_waits_for_the_room_that_the_script_then_makes(engine):
    weight = torch.ones(MEMORY // 4 // 8).cuda()
    weight += 1
    batch = torch.ones(MEMORY // 4 // 8 * 6 + 9999).cuda()
    with pytest.raises(torch.OutOfMemoryError):
        (batch * 2).cpu()
    del batch
    assert weight.cpu().unique().tolist() == [2]


def test_work_that_fits_only_in_parts_runs_in_parts(engine):
    weights = [torch.ones(MEMORY // 4 // 12).cuda() for _ in range(8)]
    for x in weights:
        x += 1
    assert [x[0].item() for x in weights] == [2] * 8


@pytest.mark.parametrize("first", [False, True])
@pytest.mark.parametrize("kind", [optim.Adam, optim.NAdam, lambda x: optim.SGD(x, 0.1, 0.9)])
def test_an_optimizer_that_runs_out_of_memory_has_not_stepped(engine, kind, first):
    def run(device):
        weight = nn.Parameter(torch.ones(MEMORY // 4 // 16).to(device))
        weight.grad, optimizer = torch.ones_like(weight).add(1), kind([weight])
        if not first:
            optimizer.step()
        if device == "cuda":
            torch.cuda.synchronize()
            engine.release_scratch()
            ballast = torch.ones(MEMORY - torch.cuda.memory_allocated() - 9999, dtype=bool).cuda()
            with pytest.raises(torch.OutOfMemoryError):
                optimizer.step()
            del ballast
        optimizer.step()
        return weight, optimizer.state[weight]

    assert_agrees(engine, run)


def test_a_short_loop_needs_room_for_few_batches(engine):
    total, buffer = torch.zeros(1).cuda(), torch.zeros(MEMORY // 4 // 50).cuda()
    for _ in range(40):
        total += torch.ones(buffer.shape).cuda().mean() + buffer.copy_(torch.ones(1)).mean()
    assert total.item() == pytest.approx(80) and engine.device.pool.peak < MEMORY / 2


SAVERS = {
    "by name": torch.save,
    "to a file": lambda x, path: torch.save(x, open(path, "wb")),
    "pickle": lambda x, path: pickle.dump(x, path.open("wb")),
}


@pytest.mark.parametrize("saver", SAVERS)
def test_a_late_error_comes_before_a_file_is_opened(engine, tmp_path, saver):
    (path := tmp_path / "last.pt").write_text("good")
    x = torch.ones(3).cuda()
    x[computed("cuda", 3)]
    with pytest.raises(IndexError):
        SAVERS[saver](x + 1, path)
    assert path.read_text() == "good"


def test_a_device_that_fails_while_saving_spares_the_last_checkpoint(engine, tmp_path, monkeypatch):
    def fail(*_):
        raise DeviceError

    (link := tmp_path / "link.pt").symlink_to(path := tmp_path / "last.pt")
    path.touch(0o600)
    torch.save(x := torch.ones(3).cuda(), link)
    with monkeypatch.context() as patch, pytest.raises(DeviceError):
        patch.setattr(engine, "download_early", fail)
        torch.save(x * 2, link)
    assert torch.load(path).tolist() == [1, 1, 1] and link.is_symlink()
    assert len(os.listdir(tmp_path)) == 2 and path.stat().st_mode & 0o777 == 0o600


@pytest.fixture
def interrupted(engine, monkeypatch):
    """Sends a signal in the midst of the next call, and notes whether that call ended."""

    def arrange(number, handler):
        def call(*arguments, real=engine.call):
            monkeypatch.setattr(engine, "call", real)
            os.kill(os.getpid(), number)
            results = real(*arguments)
            events.append("called")
            return results

        monkeypatch.setattr(engine, "call", call)
        if handler:
            signal.signal(number, handler)
        return events

    events, before = [], {x: signal.getsignal(x) for x in (signal.SIGINT, signal.SIGUSR1)}
    yield arrange
    for number, handler in before.items():
        signal.signal(number, handler)


def test_a_handler_waits_for_gingham_and_sees_whole_tensors(interrupted):
    x = torch.ones(2).cuda().add_(1)
    events = interrupted(signal.SIGUSR1, lambda *_: events.append((x * 2).tolist()))
    assert x.tolist() == [2, 2] and events == ["called", [4, 4]]


def test_ctrl_c_does_not_wait_and_loses_nothing(interrupted):
    x = torch.ones(2).cuda().add_(1)
    events = interrupted(signal.SIGINT, signal.default_int_handler)
    with pytest.raises(KeyboardInterrupt):
        x.tolist()
    assert not events and x.tolist() == [2, 2]


def test_a_handler_saves_though_the_step_that_it_interrupts_has_failed(interrupted, tmp_path):
    model = nn.Embedding(3, 2).cuda()
    before = copy.deepcopy(model.state_dict())
    model(computed("cuda", 3))
    signal.signal(signal.SIGUSR1, lambda *_: torch.save(model.weight + 1, tmp_path / "last.pt"))
    signal.raise_signal(signal.SIGUSR1)
    with pytest.raises(IndexError):
        torch.cuda.synchronize()
    torch.testing.assert_close(torch.load(tmp_path / "last.pt"), before["weight"] + 1)


def test_a_second_ctrl_c_reaches_a_scripts_handler_but_cannot_corrupt_the_tape(engine, interrupted):
    def call_after_another(*arguments, real=engine.call):
        engine.call = real
        signal.raise_signal(signal.SIGINT)
        return real(*arguments)

    x, engine.call = torch.ones(2).cuda().add_(1), call_after_another
    interrupted(signal.SIGINT, lambda *_: x.add_(1))
    with pytest.raises(GinghamError, match="second Ctrl-C"):
        x.tolist()
    assert x.tolist() == [3, 3]  # The first one's handler has waited.


def test_a_handler_finds_an_optimizers_step_whole(interrupted):
    class Halves(optim.SGD):
        @torch.no_grad()
        def step(self):
            weight.add_(1)
            signal.raise_signal(signal.SIGUSR1)
            weight.add_(1)

    weight, seen = nn.Parameter(torch.zeros(1).cuda()), []
    signal.signal(signal.SIGUSR1, lambda *_: seen.append(weight.item()))
    Halves([weight]).step()
    assert seen == [2]


def test_an_event_loop_hears_a_signal_once(interrupted):
    async def main():
        asyncio.get_running_loop().add_signal_handler(signal.SIGUSR1, events.append, "heard")
        torch.ones(2).cuda().add(1).tolist()
        for _ in range(9):
            await asyncio.sleep(0)

    events = interrupted(signal.SIGUSR1, None)
    asyncio.run(main())
    assert events == ["called", "heard"]
