"""Quicker exponentials and quotients, for the nodes that `passes/roughening.py` has marked.

They stand in only for what a shader's language leaves loose, and keep every NaN and infinity. The reference
allows them `reference.bounds.ROUGH_EXPONENTIAL`, and a quotient what any driver's may be off.
"""

import math
from collections.abc import Callable

from gingham.base.dtypes import F32
from gingham.kernels.builder import Value
from gingham.kernels.formats import magnitude_bits

HUGE_BITS = 0x7E800000
"""Of 2^126. The reciprocal of anything larger is denormal, and may be flushed."""


def exponential(x: Value) -> Value:
    """What `exp2` gives for a result or an operand out of range is left to the driver, so it is not asked."""
    k = x.k
    power = k.op("exp2", k.op("max", x * math.log2(math.e), -160.0))
    return (x < 128 * math.log(2)).choose(power, x * math.inf)


def divide(a: Value, b: Value) -> Value:
    """A divisor that many quotients share is inverted once."""
    scale = (magnitude_bits(b) > HUGE_BITS).choose(a.k.literal(0.25, F32), 1)
    return a * scale * (1 / (b * scale))


ROUGH: dict[str, Callable[..., Value]] = {"exponential": exponential, "divide": divide}
