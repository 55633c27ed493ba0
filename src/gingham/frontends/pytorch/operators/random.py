"""Random numbers on the device.

The device's generator is one of torch's for the CPU, which gives each operation a key. The key is a scalar
like any other, and the device spreads it over an array with Threefry. As with CUDA, the numbers repeat for
a seed, are not the CPU's, and leave the CPU's stream alone.
"""

import math
import operator
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch

from gingham.base.dtypes import U32, U64, Array
from gingham.frontends.pytorch import private
from gingham.frontends.pytorch.operators.own import define, operators
from gingham.frontends.pytorch.private import Tensor
from gingham.graph.lowering.generators import KEY_PARITY, ROTATIONS

aten = torch.ops.aten
SEED_MASK = 0x5EED_0D3C
"""What falls back to the CPU must not repeat the CPU's own stream."""
CUDA_STATE_BYTES = 16
LONGEST_SHUFFLED = 1 << 18
"""The host shuffles so many in a few milliseconds. A sort on the device would take some forty kernels."""
PICKLED_DEVICE = torch.device("cpu", 103)
"""Stands for the device in a pickled generator, which plain torch can then open too."""


class Generator(torch.Generator):  # type: ignore[misc]
    """It passes for one on the device."""

    def __new__(cls, *_: object) -> "Generator":
        made: Generator = super().__new__(cls, "cpu")
        return made

    @property
    def device(self) -> torch.device:
        return torch.device(private.NAME, 0)

    def manual_seed(self, seed: int) -> "Generator":
        super().manual_seed(operator.index(seed) ^ SEED_MASK)
        return self

    def initial_seed(self) -> int:
        return int(super().initial_seed()) ^ SEED_MASK

    def seed(self) -> int:
        super().seed()
        return self.initial_seed()

    def set_state(self, new_state: Tensor) -> "Generator":
        """A state that real CUDA has saved is only a seed and an offset."""
        if (state := new_state.cpu()).numel() == CUDA_STATE_BYTES:
            return self.manual_seed(hash(tuple(state.tolist())))
        super().set_state(state)
        return self

    def clone_state(self) -> "Generator":
        return Generator().set_state(self.get_state())

    def __reduce__(self) -> tuple[Any, ...]:
        _, _, state = super().__reduce__()
        return torch.Generator, (PICKLED_DEVICE,), state


generator = Generator()
generator.seed()
_spare = torch.Generator()


def _threefry(key: int, blocks: int) -> Array:
    """Two words for each counter."""
    counters = np.arange(blocks, dtype=U64)
    keys = [key & 0xFFFFFFFF, key >> 32]
    keys.append(keys[0] ^ keys[1] ^ KEY_PARITY)
    a, b = counters.astype(U32) + keys[0], (counters >> 32).astype(U32) + keys[1]
    for turn in range(1, 6):
        for distance in ROTATIONS[(turn - 1) % 2]:
            a += b
            b = a ^ (b << distance | b >> 32 - distance)
        a, b = a + keys[turn % 3], b + keys[(turn + 1) % 3] + turn
    return np.stack([a, b], -1).ravel()


def _shaped(like: Tensor, _: int, size: Sequence[int], dtype: torch.dtype) -> Tensor:
    return like.new_empty(size, dtype=dtype)


@define("(Tensor like, Scalar key, int[] size, ScalarType dtype) -> Tensor", _shaped)
def random_bits(like: Tensor, key: int, size: Sequence[int], dtype: torch.dtype) -> Tensor:
    words = math.prod(size) * dtype.itemsize // 4
    bits = _threefry(key, (words + 1) // 2)[:words].view(f"i{dtype.itemsize}")
    return torch.tensor(bits, device="cpu").view(size)


@define("(Tensor like, Scalar key, int[] size, ScalarType dtype) -> Tensor", _shaped)
def uniform_sample(like: Tensor, key: int, size: Sequence[int], dtype: torch.dtype) -> Tensor:
    integer, kept = (torch.int64, 53) if dtype == torch.float64 else (torch.int32, 24)
    bits = random_bits(like, key, size, integer) >> 8 * dtype.itemsize - kept
    return (bits & (1 << kept) - 1).to(dtype) * 2.0**-kept


def new_key(source: Any = None) -> int:
    """Its second highest bit is set, so that it is never taken for a constant."""
    drawn = torch.empty((), dtype=torch.int64, device="cpu").random_(generator=source or generator)
    return int(drawn) | 1 << 62


def _unit(like: Tensor, source: Any, size: Sequence[int] | None = None) -> Tensor:
    dtype = torch.float64 if like.dtype == torch.float64 else torch.float32
    return operators.uniform_sample(
        like, new_key(source), like.shape if size is None else size, dtype
    )


def _is_real(x: Tensor, method: str, *parameters: Any) -> bool:
    """Torch's CPU first checks the parameters."""
    getattr(torch.empty(1, dtype=x.dtype, device="cpu"), method)(*parameters, generator=_spare)
    return not x.is_complex()


def uniform_(x: Tensor, low: float = 0.0, high: float = 1.0, *, generator: Any = None) -> Any:
    if not _is_real(x, "uniform_", low, high):
        return NotImplemented
    unit = _unit(x, generator)
    if x.itemsize < 4:  # Rounding must not reach 1.
        unit = (unit * (steps := 2 / torch.finfo(x.dtype).eps)).floor() / steps
    return x.copy_(unit * (high - low) + low)


def _exponential(x: Tensor, source: Any) -> Tensor:
    """Never 0, since samplers divide by it."""
    return -(-_unit(x, source).clamp_min(2.0**-54)).log1p()


def normal_(x: Tensor, mean: float = 0.0, std: float = 1.0, *, generator: Any = None) -> Any:
    if not _is_real(x, "normal_", mean, std):
        return NotImplemented
    radius = (_exponential(x, generator) * 2).sqrt()
    return x.copy_(radius * (_unit(x, generator) * math.tau).cos() * std + mean)


def exponential_(x: Tensor, rate: float = 1.0, *, generator: Any = None) -> Any:
    _is_real(x, "exponential_", rate)
    return x.copy_((_exponential(x, generator) / rate).clamp_min(torch.finfo(x.dtype).tiny))


def bernoulli_(x: Tensor, chance: Any = 0.5, *, generator: Any = None) -> Tensor:
    if isinstance(chance, torch.Tensor):
        chance = chance.to(x.device)
        private.require(
            ((chance >= 0) & (chance <= 1)).all(), "Expected p_in >= 0 && p_in <= 1 to be true"
        )
    else:
        _is_real(x, "bernoulli_", chance)
    return x.copy_(_unit(x, generator) < chance)


def bernoulli(x: Tensor, chance: Any = None, *, generator: Any = None) -> Tensor:
    return bernoulli_(x.new_empty(x.shape), x if chance is None else chance, generator=generator)


def random_(x: Tensor, *bounds: int | None, generator: Any = None) -> Any:
    _is_real(x, "random_", *bounds)
    low, high = (0, 0, *bounds)[-2:]
    if not bounds or high is None or low is None or high - low >= 1 << 62:
        return NotImplemented
    bits = operators.random_bits(x, new_key(generator), x.shape, torch.int64)
    return x.copy_((bits & (1 << 63) - 1) % (high - low) + low)


def randperm(count: int, *, generator: Any = None, **options: Any) -> Tensor:
    like = torch.empty(count, dtype=options.get("dtype") or torch.int64, device=private.NAME)
    key = new_key(generator)
    if count > LONGEST_SHUFFLED:
        return like.copy_(operators.random_bits(like, key, [count], torch.int64).argsort())
    return like.copy_(torch.from_numpy(np.random.default_rng(key).permutation(count)))


def multinomial(x: Tensor, count: int, replaces: bool = False, *, generator: Any = None) -> Any:
    if not (x.is_floating_point() and x.dim() in (1, 2) and x.numel() and count > 0):
        return NotImplemented
    x = x.to(torch.promote_types(x.dtype, torch.float32))
    is_sound = ((x >= 0) & (x < math.inf)).all()
    private.require(is_sound, "probability tensor contains either `inf`, `nan` or element < 0")
    private.require(
        (x.sum(-1) > 0).all(), "invalid multinomial distribution (sum of probabilities <= 0)"
    )
    if count == 1:
        return (x / _exponential(x, generator)).argmax(-1, keepdim=True)
    if not replaces:  # The first to finish a race whose times are exponential.
        return (x / _exponential(x, generator)).topk(count).indices
    # Rounding must not give a step to a category that has no chance.
    totals = x.cumsum(-1).where(x > 0, 0).cummax(-1).values
    drawn = (1 - _unit(x, generator, (*x.shape[:-1], count))) * totals[..., -1:]
    return torch.searchsorted(totals, drawn)


def kept_by_dropout(like: Tensor, key: int, size: Sequence[int], chance: float) -> Tensor:
    return operators.uniform_sample(like, key, size, torch.float32) >= chance


def native_dropout(x: Tensor, chance: float, is_training: bool | None) -> Any:
    if is_training is False:
        return x.clone(), torch.ones_like(x, dtype=torch.bool)
    if not (0 <= chance <= 1 and x.is_floating_point()):
        return NotImplemented
    keep = kept_by_dropout(x, new_key(), x.shape, chance)
    return aten.native_dropout_backward(x, keep, 1 / (1 - chance) if chance < 1 else 0.0), keep
