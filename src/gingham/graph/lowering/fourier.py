"""Fourier transforms of any length, in O(n log n), made of small matrix products.

A length of `radix * rest` is Cooley and Tukey's two transforms, of those lengths, with a turn by twiddle
factors between them. A short one is a product with a table. Real and imaginary parts lie side by side, so that
a complex product is one real product of twice the width, which reads and writes each number once.
"""

import math
from collections.abc import Sequence

import numpy as np

from gingham.base.dtypes import Array
from gingham.base.target import ceil_div, power_of_two_above
from gingham.graph.lowering.complex import Complex
from gingham.graph.lowering.contractions import dot_general
from gingham.graph.sizes import typical
from gingham.graph.tensor import Tensor, concatenate, constant, stack

LARGEST_DIRECT, MANY_LINES = 64, 64


def fft(z: Complex, axes: Sequence[int], inverse: bool = False) -> Complex:
    if not (z.real.size and axes):
        return z
    x = stack([z.real, -z.imag if inverse else z.imag])
    for axis in axes:
        x = _along(x, axis % z.real.rank)
    if not inverse:
        return _complex(x)
    return _complex(x).conjugate().map(lambda part: part / math.prod(z.real.extents(axes)))


def rfft(x: Tensor, lengths: Sequence[int]) -> Complex:
    kept = lengths[-1] // 2 + 1 if lengths[-1] else 0
    if not x.size:
        return Complex.of(x.slice_axis(-1, range(kept)))
    half = _along(x.reshape(*x.shape, 1), x.rank - 1, kept)
    for axis in range(x.rank - len(lengths), x.rank - 1):
        half = _along(half, axis)
    return _complex(half)


def irfft(z: Complex, lengths: Sequence[int]) -> Tensor:
    z = fft(z, range(-len(lengths), -1), inverse=True)
    mirror = z.conjugate().map(lambda x: x.slice_axis(-1, range((lengths[-1] - 1) // 2, 0, -1)))
    whole = Complex(concatenate([z.real, mirror.real], -1), concatenate([z.imag, mirror.imag], -1))
    return fft(whole, [-1], inverse=True).real


def _complex(x: Tensor) -> Complex:
    parts = [x.slice_axis(-1, range(n, n + 1)).reshape(*x.shape[:-1]) for n in range(x.shape[-1])]
    return Complex(*parts) if len(parts) == 2 else Complex.of(parts[0])


def _table(values: Array, like: Complex) -> Complex:
    return Complex(*(constant(np.array(x, like.real.dtype)) for x in (values.real, values.imag)))


def _roots(steps: Array, count: int) -> Array:
    """exp(-2 pi i steps / count). Whole quarter turns come off first, since a large angle rounds badly."""
    quarters = (8 * steps + count) // (2 * count)
    rest = (4 * steps - quarters * count) / count
    roots: Array = np.exp(-0.5j * np.pi * rest) * np.array([1, -1j, -1, 1j])[quarters % 4]
    return roots


def _matrices(factors: Array, like: Tensor) -> Tensor:
    """From [..., terms, results] to the real [..., terms, parts, results, parts] that multiply by them."""
    rows = np.stack([factors, 1j * factors][: like.shape[-1]], -2)
    return constant(np.stack([rows.real, rows.imag], -1).astype(like.dtype))


def _along(x: Tensor, axis: int, kept: int | None = None) -> Tensor:
    """The first `kept` results along an axis. The last holds the real and any imaginary parts."""
    length, kept = x.shape[axis], kept or x.shape[axis]
    lines = x.move_axis(axis, -2)
    results = _transform(
        lines.reshape(lines.size // length // x.shape[-1], *lines.shape[-2:]), kept
    )
    return results.reshape(*lines.shape[:-2], kept, 2).move_axis(-2, axis)


def _transform(x: Tensor, kept: int) -> Tensor:
    """Of [lines, length, parts]."""
    lines, length, parts = x.shape
    if length <= LARGEST_DIRECT:
        matrix = _matrices(_roots(np.outer(np.arange(length), np.arange(kept)), length), x)
        return dot_general(x, matrix, ([], []), ([1, 2], [0, 1]), x.dtype)
    radix = next((n for n in range(LARGEST_DIRECT // 2, 1, -1) if length % n == 0), None)
    if radix is None:
        z = _by_convolution(_complex(x))
        return stack([z.real, z.imag]).slice_axis(1, range(kept))
    rest, wanted = length // radix, ceil_div(kept, radix)
    first = _along(x.reshape(lines, radix, rest, parts), 1)
    steps = np.outer(np.arange(radix), np.arange(rest))
    if rest <= LARGEST_DIRECT // 2 and typical(lines) >= MANY_LINES:
        # A table for each of the first results has the twiddle factors in it, which saves a pass.
        steps = steps[..., None] + np.outer(np.arange(rest), np.arange(wanted)) * radix
        tables = _matrices(_roots(steps, length), first)
        second = dot_general(first, tables, ([1], [0]), ([3, 2], [2, 1]), x.dtype).move_axis(0, 1)
    else:
        twiddled = _complex(first) * _table(_roots(steps, length), _complex(x))
        second = _along(stack([twiddled.real, twiddled.imag]), 2, wanted)
    return second.transpose(0, 2, 1, 3).reshape(lines, wanted * radix, 2).slice_axis(1, range(kept))


def _by_convolution(z: Complex) -> Complex:
    """Bluestein's algorithm, for lengths with no small factor."""
    length = z.shape[-1]
    size = power_of_two_above(2 * length - 1)
    chirp = _roots(np.arange(length) ** 2 % (2 * length), 2 * length)
    kernel = np.concatenate([chirp, np.zeros(size - 2 * length + 1), chirp[:0:-1]]).conj()
    padded = (z * _table(chirp, z)).map(lambda x: x.pad_axis(-1, 0, size - length))
    convolved = fft(fft(padded, [-1]) * _table(np.fft.fft(kernel), z), [-1], inverse=True)
    return convolved.map(lambda x: x.slice_axis(-1, range(length))) * _table(chirp, z)
