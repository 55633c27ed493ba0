"""Bounds for long sums, whose terms a device may add in any order.

The textbook bound, K*u*sum(|terms|), is blind on long sums: at K = 400,000 it accepts all zeros.
Rounding errors mostly cancel, so the usual bound here grows only with the root of K. A sum that
exceeds it can be tried against the textbook's, with `worst_case`.
"""

from typing import Any

import numpy as np

from gingham.base.dtypes import Array, DType, float_info, is_float
from gingham.reference.bounds import Estimate, rounded


def total(terms: Estimate, dtype: DType, worst_case: bool) -> Estimate:
    """The sum of floats along the last axis, which is kept."""
    exact = terms.value.sum(-1, keepdims=True)
    squares = np.einsum("...k,...k->...", terms.value, terms.value)[..., None]
    inherited = 0.0 if terms.error is None else terms.error.sum(-1, keepdims=True)
    return bounded_sum(exact, squares, inherited, terms.value.shape[-1], dtype, worst_case)


def product(left: Estimate, right: Estimate, dtype: DType, worst_case: bool) -> Estimate:
    """From [..., rows, k] and [..., columns, k] to [..., rows, columns]."""

    def times(a: Any, b: Any) -> Any:
        return a @ b.swapaxes(-1, -2)

    exact = times(left.value, right.value)
    if not is_float(dtype):
        return Estimate(exact)
    inherited: Any = 0.0
    if left.error is not None:
        inherited = inherited + times(left.error, np.abs(right.value) + right.bound)
    if right.error is not None:
        inherited = inherited + times(np.abs(left.value), right.error)
    squares = times(np.square(left.value), np.square(right.value))
    return bounded_sum(exact, squares, inherited, left.value.shape[-1], dtype, worst_case)


def bounded_sum(
    exact: Array, squares: Array, inherited: Any, count: Any, dtype: DType, worst_case: bool
) -> Estimate:
    info = float_info(dtype)
    norm, root = np.sqrt(squares), np.sqrt(count)
    largest_partial = root * norm
    likely = 4 * root * (norm + np.abs(exact))
    roundings = np.maximum(likely, count * largest_partial) if worst_case else likely
    error = roundings * float(info.eps) + (norm > 0) * (count * float(info.tiny)) + inherited
    return rounded(exact, np.where(largest_partial < float(info.max), error, np.inf), dtype)
