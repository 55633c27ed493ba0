"""Faults for a driver of any API, put in within this process. Each takes the driver and changes it."""

import functools
import itertools

import numpy as np

from gingham.devices.driver import KernelDriver


def around_launches(wrapper):
    """`wrapper` takes a function that queues the launch, and the launch's buffers."""

    def fault(driver):
        bind = driver.bind

        def wrapped(binding):
            start, fixed, moving = bind(binding), binding.fixed, binding.moving

            def launch(table):
                buffers = dict(fixed) | {number: table[place] for number, place in moving.items()}
                wrapper(
                    driver, functools.partial(start, table), [x for _, x in sorted(buffers.items())]
                )

            return launch

        driver.bind, driver.prepare = wrapped, functools.partial(KernelDriver.prepare, driver)

    return fault


def losing_launches(is_lost):
    """`is_lost` is asked for each."""
    return around_launches(lambda _, start, __: is_lost() or start())


def spoiling_outputs(is_spoilt, byte=0x3F):
    """The first word of a checked kernel's last output, which the byte 0xFF makes a NaN."""

    def launch(driver, start, buffers):
        start()
        if is_spoilt():
            driver.fill(buffers[-2], byte, 0, 4)

    return around_launches(launch)


def editing_source(edit):
    def fault(driver):
        render = driver.render
        driver.render = lambda *kernel: edit(render(*kernel))

    return fault


def losing_the_last_group(driver):
    bind = driver.bind
    driver.bind = lambda x: bind(x._replace(groups=max(x.groups - 1, 1)))


def damaging_uploads(least):
    def fault(driver):
        write = driver.write

        def damaged(buffer, data, offset=0, mapped=False):
            if data.size >= least and not mapped:
                data = np.append(data[:-1], data[-1] ^ 0x40)
            write(buffer, data, offset, mapped)

        driver.write = damaged

    return fault


def damaging_downloads(least):
    def fault(driver):
        read = driver.read

        def damaged(buffer, data, offset=0, mapped=False):
            read(buffer, data, offset, mapped)
            if data.size >= least and not mapped:
                data[data.size // 2] ^= 0x10

        driver.read = damaged

    return fault


def change_word(driver, buffer, offset, change):
    """Below any other fault."""
    kind, word = type(driver), np.zeros(1, np.uint32)
    driver.finish()
    kind.read(driver, buffer, word.view(np.uint8), offset)
    kind.write(driver, buffer, change(word).view(np.uint8), offset)


def is_a_scan(buffers):
    """The kernels that test the hardware take many more than a small program's."""
    return len(buffers) > 16


def flipping(is_hit):
    """A bit in the first word of a checked kernel's last output, and never the last flip's."""
    bits = itertools.cycle(range(24))

    def launch(driver, start, buffers):
        start()
        if not is_a_scan(buffers) and is_hit():
            change_word(driver, buffers[-2], 0, lambda word: word ^ 1 << next(bits))

    return around_launches(launch)


class StuckBit:
    """Once it is given a `buffer`, bit 22 of the second word there is set after all that touches it."""

    def __init__(self, only_in_kernels=False):
        self.buffer, self.only_in_kernels = None, only_in_kernels

    def __call__(self, driver):
        def stick(buffers):
            if any(x is self.buffer for x in buffers):
                change_word(driver, self.buffer, 4, lambda word: word | 1 << 22)

        def sticky(method):
            return lambda buffer, *rest: (method(buffer, *rest), stick([buffer]))

        around_launches(lambda _, start, buffers: (start(), stick(buffers)))(driver)
        if not self.only_in_kernels:
            driver.write, driver.fill = sticky(driver.write), sticky(driver.fill)
