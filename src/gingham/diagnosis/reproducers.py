"""Launches that stand alone, with their answers: the doctor's plainest tests, and what a bundle holds."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np

from gingham.base.dtypes import F32, I32, U8, Array
from gingham.devices.driver import KernelBinding, KernelDriver
from gingham.graph.index import ZERO, Index, Var
from gingham.kernels import ir
from gingham.kernels.builder import Builder
from gingham.kernels.legalise import legalise
from gingham.runtime.memory import capacity_for

LONG_LOOP, MANY_LAUNCHES = 1 << 20, 8000
GROUPS, ITEMS = 64, 64


class Expected(NamedTuple):
    buffer: int
    element: int
    value: float
    allowed: float = 0.0

    def admits(self, actual: float) -> bool:
        both_nan = np.isnan(actual) and np.isnan(self.value)
        return bool(both_nan or actual == self.value or abs(actual - self.value) <= self.allowed)


@dataclass(frozen=True)
class Reproducer:
    about: str
    buffers: Sequence[Array]
    """The kernel's arguments. If there is no kernel, they must come back as they were written."""
    expected: Sequence[Expected] = field(default_factory=list)
    source: str = ""
    name: str = "test"
    groups: int = 1
    group_size: int = 1
    launches: int = 1

    def run(self, driver: KernelDriver) -> list[Array]:
        buffers = [driver.allocate(capacity_for(x.nbytes)) for x in self.buffers]
        for buffer, values in zip(buffers, self.buffers, strict=True):
            driver.write(buffer, values.view(U8))
        program, fixed = driver.compile([self.source], True), dict(enumerate(buffers))
        start = driver.bind(
            KernelBinding(program, self.name, self.groups, self.group_size, fixed, {})
        )
        for _ in range(self.launches):
            start([])
        driver.finish()
        results = [np.empty_like(x) for x in self.buffers]
        for buffer, values in zip(buffers, results, strict=True):
            driver.read(buffer, values.view(U8))
        return results

    def wrong(self, driver: KernelDriver) -> float | None:
        """The first value that is not as expected."""
        results = self.run(driver)
        actual = (float(results[x.buffer][x.element]) for x in self.expected)
        return next(
            (y for x, y in zip(self.expected, actual, strict=True) if not x.admits(y)), None
        )


Body = Callable[[Builder, ir.Buffer, Index, Index], None]
"""Takes the builder, the one buffer, the group and the item."""


def _reproducer(
    driver: KernelDriver,
    about: str,
    body: Body,
    values: Array,
    expected: dict[int, float],
    launches: int = 1,
    shape: tuple[int, int] = (1, 1),
) -> Reproducer:
    k, data = Builder(I32), ir.Buffer("data", F32, values.size, writable=True)
    group, item = map(Var, ("group", "item"), shape)
    body(k, data, group.index, item.index)
    kernel = ir.Kernel([data], list(k.locals.values()), group, item, I32, k.body, False)
    source = driver.render(legalise(kernel, driver.info.target), "test")
    answers = [Expected(0, *pair) for pair in expected.items()]
    return Reproducer(about, [values.astype(F32)], answers, source, "test", *shape, launches)


def long_loop(driver: KernelDriver) -> Reproducer:
    def body(k: Builder, data: ir.Buffer, *_: Index) -> None:
        one, total = k.load(data, ZERO), k.variable(k.literal(0, F32))
        with k.loop("trip", LONG_LOOP):
            total.set(total + one)
        k.store(data, ZERO, total)

    return _reproducer(
        driver, f"A loop adds 1, {LONG_LOOP} times.", body, np.ones(1), {0: LONG_LOOP}
    )


def many_launches(driver: KernelDriver) -> Reproducer:
    def body(k: Builder, data: ir.Buffer, *_: Index) -> None:
        k.store(data, ZERO, k.load(data, ZERO) + 1)

    about = f"{MANY_LAUNCHES} launches in one queue each add 1."
    return _reproducer(driver, about, body, np.zeros(1), {0: MANY_LAUNCHES}, MANY_LAUNCHES)


def many_groups(driver: KernelDriver) -> Reproducer:
    def body(k: Builder, data: ir.Buffer, group: Index, item: Index) -> None:
        k.store(data, group * size + item, k.literal(1, F32))

    size = min(ITEMS, driver.info.target.group_size)
    expected = {group * size + size - 1: 1.0 for group in (0, GROUPS // 2, GROUPS - 1)}
    values = np.zeros(GROUPS * size)
    return _reproducer(driver, "Every item writes 1.", body, values, expected, 1, (GROUPS, size))


def barrier(driver: KernelDriver) -> Reproducer:
    def body(k: Builder, data: ir.Buffer, _: Index, item: Index) -> None:
        k.store(shared := k.local(F32, size), item, k.load(data, item))
        k.keyword("barrier")
        k.store(data, item, k.load(shared, size - 1 - item))

    size = min(256, driver.info.target.group_size)
    expected = {n: float(size - n) for n in (0, size // 3, size - 1)}
    about = "One group reverses an array through local memory."
    return _reproducer(driver, about, body, np.arange(1, size + 1), expected, 1, (1, size))


def round_trip(size: int) -> Reproducer:
    return Reproducer(
        f"{size} bytes are written and read back.", [np.resize(np.arange(251, dtype=U8), size)]
    )
