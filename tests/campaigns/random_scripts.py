"""Random PyTorch scripts, whole, against torch's CPU.

    python -m tests.campaigns.random_scripts DEVICE FIRST STOP

A script trains a random model for a few steps, with a random optimizer, hooks and changing scalars, and
writes through random views in between. Most meet one trouble at a random moment, and must end as they do on
the CPU. Each runs twice on the device, the second time from the cache.
"""

import contextlib
import copy
import functools
import io
import os
import random
import signal
import sys
import tempfile
import threading
import traceback
import warnings

import torch
import torch.nn.functional as F
from torch import nn, optim
from torch.utils.checkpoint import checkpoint

from gingham.engine import local
from gingham.frontends.pytorch.recording.recorder import recorder
from gingham.frontends.pytorch.recording.runner import Runner
from tests.helpers.harness import assert_no_alarm
from tests.helpers.torch_harness import random_view, using_torch

WORDS, CLASSES, WIDTH, LENGTH, MEMORY = 11, 5, 8, 4, 64 << 20
TROUBLES = None, "label", "token", "huge", "full", "signal", "thread"
STEADY = {"eps": 1e-3}
"""Or rounding noise in a gradient of zero would become a whole step."""
OPTIMIZERS = [
    (optim.SGD, {"momentum": 0.9, "dampening": 0.1}),
    (optim.SGD, {"momentum": 0.5, "nesterov": True, "fused": True}),
    (optim.Adam, STEADY),
    (optim.Adam, STEADY | {"amsgrad": True, "betas": (0.5, 1 - 1e-9)}),
    (optim.AdamW, STEADY | {"maximize": True}),
    (optim.AdamW, STEADY | {"fused": True}),
    (optim.AdamW, STEADY | {"foreach": False}),
    (optim.RMSprop, STEADY | {"momentum": 0.5, "centered": True}),
    *((x, STEADY) for x in (optim.NAdam, optim.RAdam, optim.Adamax, optim.Adagrad, optim.Adadelta)),
    (optim.ASGD, {"t0": 1, "foreach": True}),  # Torch's own two forms differ in the ninth digit.
]


class Block(nn.Module):
    """From [batch, length, width] to the same."""

    KINDS = "linear", "conv", "norm", "batch norm", "lstm", "gru", "rnn", "attention", "views"

    def __init__(self, kind, chance):
        super().__init__()
        self.kind, self.is_causal, self.gain = kind, chance.random() < 0.5, 1.0
        self.layer = {
            "conv": lambda: nn.Conv2d(2, 2, 3, padding=1),
            "norm": lambda: nn.LayerNorm(WIDTH),
            "batch norm": lambda: nn.BatchNorm1d(LENGTH),
            "lstm": lambda: nn.LSTM(WIDTH, WIDTH // 2, batch_first=True, bidirectional=True),
            "gru": lambda: nn.GRU(WIDTH, WIDTH, batch_first=True),
            "rnn": lambda: nn.RNN(WIDTH, WIDTH, batch_first=True),
        }.get(kind, lambda: nn.Linear(WIDTH, WIDTH))()

    def forward(self, x):
        y = self.layer(x.reshape(-1, 2, LENGTH, WIDTH // 2) if self.kind == "conv" else x)
        if self.kind == "attention":
            heads = y.view(-1, LENGTH, 2, WIDTH // 2).transpose(1, 2) if self.is_causal else y
            y = F.scaled_dot_product_attention(heads, heads.sin(), heads, is_causal=self.is_causal)
        elif self.kind == "views":
            y[:, ::2] *= self.gain
            y.mT[:, 1].add_(y[..., 0].sin().detach())
        return x + (y[0] if isinstance(y, tuple) else y).reshape(x.shape).tanh() * self.gain


class Model(nn.Module):
    def __init__(self, chance, kinds):
        super().__init__()
        self.table, self.head = nn.Embedding(WORDS, WIDTH), nn.Linear(WIDTH, CLASSES)
        self.blocks = nn.ModuleList(Block(x, chance) for x in chance.choices(kinds, k=2))
        if {x.kind for x in self.blocks} <= {"linear", "attention", "views"}:
            self.blocks[1].layer.weight = self.blocks[0].layer.weight
        self.recomputes = chance.random() < 0.2

    def forward(self, x):
        for block in self.blocks:
            recomputes = self.recomputes and block.kind != "batch norm"
            x = checkpoint(block, x, use_reentrant=False) if recomputes else block(x)
        return self.head(x.mean(1))


class Script:
    def __init__(self, seed, device, dtype=None):
        torch.manual_seed(seed)
        self.chance = chance = random.Random(seed)
        self.device, self.seen = device, []
        self.trouble, self.troubled_step = TROUBLES[seed % len(TROUBLES)], chance.randrange(4)
        drawn = chance.choice([torch.float32, torch.float64])
        self.dtype = dtype or drawn
        self.penalises, self.clips, self.accumulates = (chance.random() < 0.25 for _ in "abc")
        # Running statistics count a batch that is tried again, and sound work after a late failure.
        counts = self.trouble in ("full", "token") or (
            self.penalises and self.trouble in ("label", "huge")
        )
        kinds = [x for x in Block.KINDS if x != "batch norm" or not counts]
        self.model = Model(chance, kinds).to(device, self.dtype)
        self.average = [x.detach().clone() for x in self.model.state_dict().values()]
        self.best = copy.deepcopy(self.model.state_dict())
        self.views = [torch.randn(3, 4, 5, dtype=drawn).to(device, self.dtype)]
        self.kind, self.options = chance.choice(OPTIMIZERS)
        self.optimizer = self.new_optimizer()
        self.to_none, self.reads = chance.random() < 0.7, chance.random()
        if chance.random() < 0.4:
            self.model.head.weight.register_hook(lambda g: g.clamp(-0.2, 0.2))
            self.model.head.register_forward_hook(lambda _, x, y: y + x[0][:, :1])
        if chance.random() < 0.2 and self.trouble not in ("full", "token", "label", "huge"):
            self.model.head.bias.register_hook(lambda g: self.seen.append(g.sum().item()))

    def new_optimizer(self):
        parts = [self.model] if "fused" in self.options else self.model.blocks
        weights = [x for part in parts for x in part.parameters()]  # A tied one comes twice.
        weights += [x for x in self.model.parameters() if not any(x is y for y in weights)]
        return self.kind(weights, lr=0.02, weight_decay=0.01, **self.options)

    def moved(self, indices):
        """The host cannot follow the last way."""
        return self.chance.choice([
            lambda x: x.to(self.device),
            lambda x: (x + 1).to(self.device).clone().sub_(1),
            lambda x: torch.stack([x + 99, x]).to(self.device)[1],
            lambda x: (x.to(self.device) * 1.0).long(),
        ])(indices)  # fmt: skip

    def batch(self, trouble):
        size = self.chance.choice([3, 3, 3, 2])
        tokens, labels = torch.randint(WORDS, (size, LENGTH)), torch.randint(CLASSES, (size,))
        labels[0] = self.chance.choice([0, -100])
        if trouble == "label":
            labels[-1] = self.chance.choice([CLASSES, -1])
        if trouble == "token":
            tokens[-1, 1] = self.chance.choice([WORDS, -1])
        return self.moved(tokens), self.moved(labels)

    def gradients(self, batches, trouble):
        self.optimizer.zero_grad(self.to_none)
        for tokens, labels in batches:
            scores = self.model(x := self.model.table(tokens))
            if trouble == "huge" and self.device == "cpu":
                raise torch.OutOfMemoryError
            if trouble == "huge":
                scores = scores + scores[0, 0].expand(MEMORY).cumsum(0).sort()[0][:CLASSES]
            loss = F.cross_entropy(scores, labels)
            if self.penalises:
                (slope,) = torch.autograd.grad(self.model(x).sum(), x, create_graph=True)
                loss = loss + slope.square().mean()
            loss.backward()
        if self.clips:
            nn.utils.clip_grad_norm_(self.model.parameters(), 0.5)
        return loss.detach()

    def backends(self):
        """Only the CPU needs to be told that there may be a second derivative."""
        kinds = nn.attention.SDPBackend
        return [kinds.MATH] + [kinds.FLASH_ATTENTION] * (self.device != "cpu")

    def step(self, number):
        trouble = self.trouble if number == self.troubled_step else None
        batches = [self.batch(None) for _ in range(self.accumulates)] + [self.batch(trouble)]
        self.optimizer.param_groups[0]["lr"] *= 0.9
        self.model.blocks[0].gain = self.chance.choice([1.0, 0.5, 0.25 + number])
        is_full = [trouble == "full" and x for x in self.chance.sample([True, False], 2)]
        room = self.chance.choice([0, 1 << 10, 1 << 12, 1 << 14])
        try:
            loss = self.in_shortage(is_full[0], room, lambda: self.gradients(batches, trouble))
            self.in_shortage(is_full[1], room, self.optimizer.step)
        except (IndexError, torch.OutOfMemoryError) as error:
            self.seen.append((number, type(error).__name__))
            self.seen.append(copy.deepcopy([x.grad for x in self.model.parameters()]))
            return
        self.seen.append(loss.item() if self.chance.random() < self.reads else loss)

    def in_shortage(self, is_full, room, action):
        """Something else fills the device, until the script has met the shortage."""
        if is_full and self.device != "cpu":
            torch.cuda.synchronize()
            (engine := local.engine()).release_scratch()
            (pool := engine.device.pool).release_idle()
            ballast = pool.take(MEMORY - pool.reserved - room)
            with contextlib.suppress(torch.OutOfMemoryError):
                result = action()
                torch.cuda.synchronize()
                return result
            del ballast
        return action()

    @torch.no_grad()
    def meanwhile(self):
        chance, state = self.chance, list(self.model.state_dict().values())
        view, number = random_view(chance.choice(self.views), chance), chance.random()
        floats = [(a, b) for a, b in zip(self.average, state, strict=True) if a.is_floating_point()]
        chance.choice([
            lambda: view.mul_(number),
            lambda: view.add_(view.flip(0), alpha=chance.randrange(3)),
            lambda: view.copy_(torch.randn(view.shape[-1:])),
            lambda: view.masked_fill_(view > number, -number),
            lambda: torch.cos(view.clone(), out=view),
            lambda: torch._foreach_add_([view, self.views[0], view], number),
            lambda: self.seen.append(view.sum().item()),
            lambda: torch._foreach_lerp_(*zip(*floats, strict=True), number),
            lambda: self.model.load_state_dict(self.best),
            lambda: self.model.head.weight.data.clamp_(-number, number),
            self.resume,
        ])()  # fmt: skip
        self.views.append(view)

    def resume(self):
        torch.save([self.model.state_dict(), self.optimizer.state_dict()], file := io.BytesIO())
        weights, state = torch.load(io.BytesIO(file.getvalue()))
        if (
            "fused" not in self.options
        ):  # Torch's own fused kernels mistake the old state's strides.
            self.model.to(memory_format=torch.channels_last)
        self.model.load_state_dict(weights)
        self.optimizer = self.new_optimizer()
        self.optimizer.load_state_dict(state)

    def run(self):
        with self.disturbed(), nn.attention.sdpa_kernel(self.backends()):
            for number in range(4):
                for _ in range(self.chance.randrange(4)):
                    self.meanwhile()
                self.step(number)
        state = self.optimizer.state_dict()["state"]
        ending = self.seen, self.views, self.average, self.model.state_dict(), state
        return torch.utils._pytree.tree_map_only(torch.Tensor, torch.Tensor.cpu, ending)

    @contextlib.contextmanager
    def disturbed(self):
        """By a handler or a thread that saves the model, computes, and makes a mistake of its own."""
        ones, answers, chance = torch.ones(3, device=self.device), [], random.Random(0)

        def intrude():
            torch.save(self.model.state_dict(), io.BytesIO())
            try:
                answers.append(ones[(ones * 3).long()].tolist())
            except IndexError:
                answers.append((ones * 2).tolist())

        def handler(*_):
            intrude()
            if len(answers) < 4:
                signal.setitimer(signal.ITIMER_REAL, chance.uniform(1e-4, 0.03))

        if self.trouble == "signal":
            before = signal.signal(signal.SIGALRM, handler)
            signal.setitimer(signal.ITIMER_REAL, self.chance.uniform(1e-4, 0.03))
        thread = threading.Timer(self.chance.uniform(0, 0.1), intrude)
        if self.trouble == "thread":
            thread.start()
        try:
            yield
        finally:
            if self.trouble == "signal":
                signal.signal(signal.SIGALRM, signal.SIG_IGN)
                signal.setitimer(signal.ITIMER_REAL, 0)
                signal.signal(signal.SIGALRM, before)
            if self.trouble == "thread":
                thread.join()
                assert answers
        assert all(x == [2, 2, 2] for x in answers), answers


def leaves(results):
    return dict(torch.utils._pytree.tree_flatten_with_path(results)[0])


def assert_same(got, want, tolerance, exact=None):
    """Where float32 is ill-conditioned, it will do to be nearer than the CPU to the `exact` answer."""
    got, want = leaves(got), leaves(want)
    assert sorted(map(str, got)) == sorted(map(str, want))
    for path, theirs in want.items():
        if isinstance(theirs, str | int | None):
            assert got[path] == theirs, (path, got[path], theirs)
            continue
        try:
            torch.testing.assert_close(got[path], theirs, rtol=tolerance, atol=tolerance)
        except AssertionError as error:
            right = torch.as_tensor(leaves(exact())[path] if exact else theirs)
            if not (got[path] - right).abs().max() < (theirs - right).abs().max():
                raise AssertionError(f"{path}: {error}") from None


def check(seed, engine):
    """The engine has `MEMORY`."""
    with warnings.catch_warnings(action="ignore"), assert_no_alarm(engine):
        want = (script := Script(seed, "cpu")).run()
        tolerance = 1e-9 if script.dtype == torch.float64 else 2e-4
        exact = functools.cache(lambda: Script(seed, "cpu", torch.float64).run())
        assert_same(cold := Script(seed, "cuda").run(), want, tolerance, exact)
        recorder._runner = Runner()
        is_clocked = script.trouble in ("signal", "thread", "full")
        assert_same(Script(seed, "cuda").run(), cold, tolerance * is_clocked)


def main(device, first, stop):
    failures = 0
    for seed in range(int(first), int(stop)):
        try:
            with using_torch({"device": device, "memory_bytes": MEMORY}) as engine:
                check(seed, engine)
        except Exception:
            failures += 1
            print(
                f"seed {seed} ({TROUBLES[seed % len(TROUBLES)]}):",
                traceback.format_exc(),
                flush=True,
            )
        print(f"{seed + 1 - int(first)} scripts, {failures} failures", file=sys.stderr, flush=True)
    return failures


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder:
        os.environ["GINGHAM_CACHE_DIR"] = folder
        sys.exit(bool(main(*sys.argv[1:])))
