"""Finds words of device memory that do not hold what is written to them.

The device tests memory quickly, by writing patterns and reading them back, but says only that some
word was wrong. The host then looks for it. A word is convicted if, in several tries, the same bit will
not take a value, while a word elsewhere takes any. That tells it from a passing flip, and from a driver
that damages copies.
"""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from gingham.base.dtypes import U8, U32, Array
from gingham.base.messages import amount
from gingham.devices.driver import Buffer, Driver
from gingham.kernels.scans import ALL_BITS
from gingham.runtime.memory import capacity_for

PIECE = 64 << 20
TRIES, MOST_SUSPECTS = 3, 8


class BitPattern(NamedTuple):
    """Word n is `n * factor ^ salt`."""

    factor: int
    salt: int

    @property
    def inverse(self) -> "BitPattern":
        return BitPattern(self.factor, self.salt ^ ALL_BITS)


ZEROS = BitPattern(0, 0)
NOISE = BitPattern(0x9E3779B1, 0)
"""An odd factor gives each word of a block its own value, which shows a faulty address line."""


def passes_for(patterns: Sequence[BitPattern]) -> list[Array]:
    """The numbers for each run of the pattern kernel. The first only writes."""
    masks = [0, *[ALL_BITS] * len(patterns)]
    steps = zip(masks, [ZEROS, *patterns], [*patterns, ZEROS], strict=True)
    return [np.array([mask, *old, *new], U32) for mask, old, new in steps]


class BadWord(NamedTuple):
    offset: int
    bits: int
    block_size: int

    def __str__(self) -> str:
        bits = [str(n) for n in range(32) if self.bits >> n & 1]
        which = f"bit {bits[0]} is" if len(bits) == 1 else f"bits {', '.join(bits)} are"
        return f"at address {self.offset:#x} of a block of {amount(self.block_size)}, {which} stuck"


def find_bad_word(driver: Driver, buffer: Buffer, size: int) -> BadWord | None:
    """It overwrites the buffer."""
    words = np.empty(min(size := size // 4 * 4, PIECE) // 4, U32)
    for byte in (0x00, 0xFF):
        driver.fill(buffer, byte, 0, size)
        driver.finish()
        for start in range(0, size, PIECE):
            driver.read(buffer, (piece := words[: (size - start) // 4]).view(U8), start)
            for word in np.flatnonzero(piece != byte * 0x01010101)[:MOST_SUSPECTS].tolist():
                if bad := convict(driver, buffer, start + 4 * word, size):
                    return bad
    return None


def convict(driver: Driver, buffer: Buffer, offset: int, size: int) -> BadWord | None:
    """It overwrites the word that holds this byte."""
    bits = _stuck_bits(driver, buffer, offset := offset // 4 * 4)
    if bits and not _stuck_bits(driver, driver.allocate(capacity_for(4)), 0):
        return BadWord(offset, bits, size)
    return None


def _stuck_bits(driver: Driver, buffer: Buffer, offset: int) -> int:
    held, always = np.empty(1, U32), ALL_BITS
    for _ in range(TRIES):
        wrong = 0
        for value in (0, ALL_BITS):
            driver.write(buffer, np.array([value], U32).view(U8), offset)
            driver.read(buffer, held.view(U8), offset)
            wrong |= int(held[0]) ^ value
        always &= wrong
    return always
