"""The doctor's tests of the hardware itself. Both end at the first fault, which becomes a finding.

The memory test takes most of what is free, and passes each pattern through all of it before the next,
so that no cache can answer in its place. The load test keeps the device busy with a matrix product,
its most demanding kernel, and runs each twice.
"""

import contextlib
import functools
import itertools
import random
import time
from collections.abc import Callable, Iterator

import jax
import jax.numpy as jnp
import numpy as np

from gingham.base.dtypes import Array
from gingham.base.errors import DeviceError, OutOfMemoryError
from gingham.base.target import UNKNOWN_MEMORY
from gingham.checks.memory_test import NOISE, ZEROS, BitPattern, find_bad_word, passes_for
from gingham.devices.driver import DeviceInfo, Kind
from gingham.engine.engine import Engine
from gingham.kernels.scans import ScanKind
from gingham.runtime.memory import Allocation
from gingham.runtime.scan import Scan

Progress = Callable[[float], None]
"""Takes the share that is done."""
BLOCK = 256 << 20
CHEQUERED, ADDRESSES = BitPattern(0, 0x55555555), BitPattern(1, 0)
LOAD_SECONDS, LOAD_SIZES, LIGHT_STEP = 4.0, (256, 1024, 4096), 5e-4


def memory_wanted(info: DeviceInfo, at_length: bool) -> int:
    """Memory that is the host's too must be left to the host, mostly."""
    total = info.target.memory_bytes
    if info.kind == Kind.DISCRETE:
        return 4 << 30 if total == UNKNOWN_MEMORY else total // 16 * 15
    share = 1 << 30 if total == UNKNOWN_MEMORY else total // 4
    return share if at_length else min(share, BLOCK)


class MemoryTest:
    def __init__(self, engine: Engine) -> None:
        self.engine, self.device, self.blocks = engine, engine.device, list[Allocation]()
        self._scan = functools.cache(lambda size: Scan(self.device, ScanKind.PATTERN, [size]))
        self._random = random.Random(0)

    def run(self, seconds: float, progress: Progress) -> int:
        """Returns how many bytes it tested."""
        self._take_blocks(memory_wanted(self.device.info, bool(seconds)), progress)
        if not self.blocks:
            raise OutOfMemoryError("No memory is free to be tested. Close other programs.")
        started = time.monotonic()
        for rounds in self._passes():
            elapsed = time.monotonic() - started
            progress(min(rounds, elapsed / seconds) if seconds else rounds)
            if rounds >= 1 and elapsed >= seconds:
                break
        return self._size

    @property
    def _size(self) -> int:
        return sum(x.capacity for x in self.blocks)

    def _take_blocks(self, wanted: int, progress: Progress) -> None:
        """A driver may find the memory only at a block's first use."""
        pool, target = self.device.pool, self.device.info.target
        self.engine.release_scratch()
        self.blocks = pool.take_idle()
        size = min(BLOCK, target.buffer_bytes, target.dialect.binding_bytes, wanted // 4) & ~255
        try:
            while self._size + size <= wanted:
                self._pass(block := pool.take(size), passes_for([ZEROS])[0])
                self.blocks.append(block)
                progress(0)
        except MemoryError:  # Other programs hold the rest. They, and the driver, need some room.
            del self.blocks[-1 - self._size // size // 16 :]
            pool.release_idle()

    def _passes(self) -> Iterator[float]:
        """Yields after each how many rounds of all patterns are done. It ends only at a fault."""
        for rounds in itertools.count():
            plans = [passes_for(self._patterns()) for _ in self.blocks]
            passes = [
                x for each in zip(*plans, strict=True) for x in zip(self.blocks, each, strict=True)
            ]
            for number, (block, numbers) in enumerate(passes, 1):
                if self._pass(block, numbers):
                    return self._report(block)
                yield rounds + number / len(passes)

    def _patterns(self) -> list[BitPattern]:
        """Each block's noise is its own, in case two blocks share their cells."""
        noise = NOISE._replace(salt=self._random.getrandbits(32))
        return [x for each in (ZEROS, CHEQUERED, ADDRESSES, noise) for x in (each, each.inverse)]

    def _pass(self, block: Allocation, numbers: Array) -> bool:
        """Whether a word was wrong."""
        on_device = self.device.upload(numbers)
        if (alarm := self._scan(block.capacity).run([block.buffer, on_device.buffer])) is None:
            raise DeviceError("The kernel that tests memory does not run.")
        return bool(alarm)

    def _report(self, block: Allocation) -> None:
        reliability = self.engine.reliability
        if bad := find_bad_word(self.device.driver, block.buffer, block.capacity):
            reliability.bad_memory([block.buffer], bad, [])
            self.device.pool.retire(block.buffer)
        else:
            reliability.note_fault("lost a test pattern in its memory", [])


def run_under_load(engine: Engine, seconds: float, progress: Progress) -> None:
    reliability, seconds = engine.reliability, seconds or LOAD_SECONDS
    faults, step = reliability.faults, jax.jit(lambda x, w: jnp.tanh(x @ w))
    with contextlib.ExitStack() as stack:
        stack.callback(setattr, reliability, "twice", reliability.twice)
        reliability.twice = True
        for size in LOAD_SIZES:
            # With weights this large, no two steps give the same values.
            values = np.random.default_rng(0).standard_normal((size, size), np.float32)
            x = w = jax.device_put(values * np.float32(2 / size**0.5))
            times = []
            for _ in range(8):
                started = time.monotonic()
                x = step(x, w).block_until_ready()
                times.append(time.monotonic() - started)
            if min(times) > LIGHT_STEP:
                break
        started = time.monotonic()
        while (
            share := (time.monotonic() - started) / seconds
        ) < 1 and reliability.faults == faults:
            x = step(x, w)
            progress(share)
        engine.settle()
