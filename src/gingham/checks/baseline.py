"""Judges a whole program's results against a framework's own CPU.

No error bound exists for a whole program: Adam turns the last bit of a tiny gradient into a full
step. So the bound is measured. The CPU runs again on arguments whose last bits are perturbed, and a
difference counts only if it is far beyond what that does to the same result.
"""

import math
from collections.abc import Callable, Sequence

import numpy as np

from gingham.base.dtypes import F32, F64, Array, DType, float_info, is_float
from gingham.base.threads import in_pieces

TOLERANCE = 1e-3
ROUNDING_ALLOWANCE = 10
"""A result may be so many times further off than perturbed arguments move it on the CPU."""


class Baseline:
    def __init__(
        self,
        run: Callable[..., Sequence[Array]],
        arguments: Sequence[Array],
        perturbations: Sequence[float] = (0, 0, 0),
    ) -> None:
        """Each perturbation is a relative size. None is less than an argument's own last bit."""
        self._run, self._arguments, self._untried = run, arguments, list(perturbations)
        self.results = run(*arguments)
        self._spreads = [0.0] * len(self.results)

    @property
    def takes_nan(self) -> bool:
        return any(epsilon(x.dtype) and np.isnan(x).any() for x in self._arguments)

    def explains(self, number: int, distance: float) -> bool:
        """Whether rounding can move that result so far. Runs the CPU only as often as needed."""
        while distance > ROUNDING_ALLOWANCE * self._spreads[number] and self._untried:
            size, seed = self._untried.pop(0), len(self._untried)
            random = np.random.default_rng(seed)
            moved = self._run(*(_perturbed(x, size, random) for x in self._arguments))
            self._spreads = list(map(max, self._spreads, map(distance_of, moved, self.results)))
        return distance <= ROUNDING_ALLOWANCE * self._spreads[number]


def epsilon(dtype: DType) -> float:
    """Zero for the exact types."""
    return float(float_info(dtype).eps) if is_float(dtype) or dtype.kind == "c" else 0.0


def _length(part: Callable[[slice], Array], size: int) -> float:
    """Of a vector that comes in parts. BLAS would take as many threads as there are cores, busy or not."""

    def square(piece: slice) -> float:
        with np.errstate(all="ignore"):
            x = part(piece)
            return float(np.einsum("i,i", x, x))

    return math.sqrt(sum(in_pieces(square, size)))


def _is_single(values: Array) -> bool:
    """Its squares neither overflow nor vanish in float64."""
    return is_float(values.dtype) and values.itemsize <= 4


def norm(values: Array) -> float:
    flat = values.ravel()
    if _is_single(flat) and math.isfinite(
        quick := _length(lambda x: flat[x].astype(F64), flat.size)
    ):
        return quick
    return _length(lambda x: np.abs(flat[x][np.isfinite(flat[x])]).astype(F64), flat.size)


def _gaps(a: Array, b: Array) -> Array:
    with np.errstate(all="ignore"):
        same = (a == b) | (np.isnan(a) & np.isnan(b))
        wide = np.complex128 if a.dtype.kind == "c" else np.float64
        return np.where(same, 0, np.maximum(np.abs(a.astype(wide) - b.astype(wide)), 1e-100))


def distance_of(a: Array, b: Array) -> float:
    """Infinite for another shape, and for a NaN or an infinity on one side alone."""
    if a.shape != b.shape:
        return math.inf
    a, b = a.ravel(), b.ravel()
    if _is_single(a) and _is_single(b):
        if math.isfinite(quick := _length(lambda x: a[x].astype(F64) - b[x].astype(F64), a.size)):
            return quick
    found = _length(lambda x: _gaps(a[x], b[x]), a.size)
    return found if math.isfinite(found) else math.inf


def worst_pair(got: Array, want: Array) -> tuple[str, str]:
    """What shows their difference best."""
    if got.shape != want.shape:
        return f"shape {got.shape}", f"shape {want.shape}"
    worst = int(np.argmax(np.nan_to_num(_gaps(got, want), nan=np.inf)))
    return str(got.flat[worst]), str(want.flat[worst])


def _perturbed(values: Array, size: float, random: np.random.Generator) -> Array:
    if not (least := epsilon(values.dtype)):
        return values
    # Whole numbers may be labels, which a cast would turn into others if they shrank.
    lowest = 0 if np.array_equal(values, np.trunc(values.real)) else -2
    factors = 1 + np.arange(lowest, 3) * max(size, least)
    chosen = random.integers(len(factors), size=values.shape, dtype=np.uint8)
    with np.errstate(all="ignore"):
        spread = factors.astype(F32 if _is_single(values) else F64).take(chosen)
        return np.asarray(values * spread, values.dtype)
