"""Fourier transforms of any length, in O(n log n), made of small matrix products."""

from collections.abc import Sequence

import numpy as np

from gingham.base.dtypes import Array
from gingham.base.target import power_of_two_above
from gingham.graph.lowering.complex import Complex, bilinear
from gingham.graph.lowering.contractions import dot_general
from gingham.graph.tensor import Tensor, concatenate, constant

LARGEST_DIRECT = 64


def fft(z: Complex, axes: Sequence[int], inverse: bool = False) -> Complex:
    for axis in axes:
        length = z.shape[axis]
        last = _moved(z.conjugate() if inverse else z, axis, -1)
        if last.real.size:
            last = _transform(last)
        z = _moved(_divided(last.conjugate(), length) if inverse else last, -1, axis)
    return z


def rfft(x: Tensor, lengths: Sequence[int]) -> Complex:
    kept = range(lengths[-1] // 2 + 1 if lengths[-1] else 0)
    half = fft(Complex.of(x), [-1]).map(lambda part: part.slice_axis(-1, kept))
    return fft(half, range(-len(lengths), -1))


def irfft(z: Complex, lengths: Sequence[int]) -> Tensor:
    z = fft(z, range(-len(lengths), -1), inverse=True)
    mirror = z.conjugate().map(lambda x: x.slice_axis(-1, range((lengths[-1] - 1) // 2, 0, -1)))
    whole = Complex(concatenate([z.real, mirror.real], -1), concatenate([z.imag, mirror.imag], -1))
    return fft(whole, [-1], inverse=True).real


def _moved(z: Complex, source: int, destination: int) -> Complex:
    return z.map(lambda x: x.move_axis(source, destination))


def _divided(z: Complex, divisor: int) -> Complex:
    return z.map(lambda x: x / divisor)


def _table(values: Array, like: Complex) -> Complex:
    return Complex(*(constant(np.array(x, like.real.dtype)) for x in (values.real, values.imag)))


def _twiddles(rows: int, columns: int, length: int, like: Complex) -> Complex:
    turns = np.outer(np.arange(rows), np.arange(columns)) % length / length
    return _table(np.exp(-2j * np.pi * turns), like)


def _transform(z: Complex) -> Complex:
    """Along the last axis."""
    *batch, length = z.shape
    if length <= LARGEST_DIRECT:

        def product(x: Tensor, matrix: Tensor) -> Tensor:
            return dot_general(x, matrix, ([], []), ([len(batch)], [0]), x.dtype)

        return bilinear(product, z, _twiddles(length, length, length, z))
    radix = next((n for n in range(LARGEST_DIRECT // 2, 1, -1) if length % n == 0), None)
    if radix is None:
        return _by_convolution(z)
    rest = length // radix
    columns = _transform(_moved(z.map(lambda x: x.reshape(*batch, radix, rest)), -2, -1))
    rows = _transform(_moved(columns * _twiddles(rest, radix, length, z), -2, -1))
    return _moved(rows, -2, -1).map(lambda x: x.reshape(*batch, length))


def _by_convolution(z: Complex) -> Complex:
    """Bluestein's algorithm, for lengths with no small factor."""
    length = z.shape[-1]
    size = power_of_two_above(2 * length - 1)
    chirp = np.exp(-1j * np.pi * (np.arange(length) ** 2 % (2 * length)) / length)
    kernel = np.concatenate([chirp, np.zeros(size - 2 * length + 1), chirp[:0:-1]]).conj()
    padded = (z * _table(chirp, z)).map(lambda x: x.pad_axis(-1, 0, size - length))
    convolved = fft(_transform(padded) * _table(np.fft.fft(kernel), z), [-1], inverse=True)
    return convolved.map(lambda x: x.slice_axis(-1, range(length))) * _table(chirp, z)
