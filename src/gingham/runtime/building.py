"""What a worker does with a batch of kernels: it compiles them, and launches each once."""

import contextlib
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from gingham.devices.driver import Buffer, BuildError, KernelBinding, KernelDriver
from gingham.runtime.memory import capacity_for

LARGEST_TRIAL = 16 << 20


class Entry(NamedTuple):
    """What it takes to launch one group of a kernel on blank buffers."""

    name: str
    group_size: int
    inputs: int
    outputs: int
    status: bool
    largest: int
    constants: tuple[int, ...] = ()


class Order(NamedTuple):
    """Kernels that are built as one binary."""

    sources: Sequence[str]
    optimise: bool
    entries: Sequence[Entry]


def build(driver: KernelDriver, order: Order) -> bytes:
    program = driver.compile(order.sources, order.optimise)
    binary = driver.binary(program)
    with contextlib.suppress(BuildError):  # Loading a bad binary can crash, too.
        program = driver.load(binary, order.optimise)
    with contextlib.suppress(MemoryError):
        _try_out(driver, program, order.entries)
    return binary


def _try_out(driver: KernelDriver, program: object, entries: Sequence[Entry]) -> None:
    """Some drivers compile only at the first launch, and crash there."""

    def blank(size: int) -> Buffer:
        driver.fill(buffer := driver.allocate(capacity_for(size)), 0, 0, capacity_for(size))
        return buffer

    for entry in (entry for entry in entries if entry.largest <= LARGEST_TRIAL):
        zeros, *written = (blank(entry.largest) for _ in range(1 + entry.outputs))
        written += [blank(4 * len(entry.constants))] * bool(entry.constants)
        if entry.constants:
            driver.finish()
            driver.write(written[-1], np.array(entry.constants, np.uint32).view(np.uint8))
        arguments = dict(enumerate([zeros] * entry.inputs + written + [blank(0)] * entry.status))
        driver.bind(KernelBinding(program, entry.name, 1, entry.group_size, arguments, {}))([])
        driver.finish()
