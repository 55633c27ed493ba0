"""Bounds for long sums, whose terms a device may add in any order.

The textbook bound, K*u*sum(|terms|), is blind on long sums: at K = 400,000 it accepts all zeros.
Rounding errors mostly cancel, so the usual bound here grows only with the root of K. A sum that
exceeds it is only a suspect. With `worst_case` the bound holds for every order: it is the
textbook's, or none at all where the terms are whole numbers that add up without rounding.

Matrix units align a block of products to the largest among them and the total, and cut off the bits
below. Those errors all lean towards zero, so their bound has a part that grows with K itself. Vulkan leaves
their precision open, so no sum of theirs is taken to be exact.
"""

from typing import Any, NamedTuple

import numpy as np

from gingham.base.dtypes import F64, Array, DType, float_info, is_float
from gingham.reference.bounds import Estimate, rounded

TRUNCATION = 0.5
"""Of the total's last place, for each term. That place is 0.5 to 1 times eps of the total, and a sum's
partial totals are on average half as large."""


class Terms(NamedTuple):
    """What is known of each sum's terms."""

    total: Array
    squares: Array
    errors: Any
    count: Any
    whole: Any
    """They are whole numbers. Only the worst case asks."""


def squared(values: Array, dtype: DType) -> Any:
    """Never less than the square, which may underflow in float64."""
    return np.square(values) + float_info(F64).tiny if dtype == F64 else np.square(values)


def is_whole(values: Array) -> Any:
    return values == np.rint(values)


def total(terms: Estimate, dtype: DType, worst_case: bool) -> Estimate:
    """The sum of floats along the last axis, which is kept."""
    values = terms.value
    squares = np.einsum("...k,...k->...", values, values)[..., None]
    squares += values.shape[-1] * squared(np.zeros(1), dtype)
    errors = 0.0 if terms.error is None else terms.error.sum(-1, keepdims=True)
    whole = worst_case and is_whole(values).all(-1, keepdims=True)
    found = Terms(values.sum(-1, keepdims=True), squares, errors, values.shape[-1], whole)
    return bounded_sum(found, dtype, worst_case)


def product(
    left: Estimate, right: Estimate, dtype: DType, worst_case: bool, truncates: bool = False
) -> Estimate:
    """From [..., rows, k] and [..., columns, k] to [..., rows, columns]."""

    def times(a: Any, b: Any) -> Any:
        return a @ b.swapaxes(-1, -2)

    exact = times(left.value, right.value)
    if not is_float(dtype):
        return Estimate(exact)
    errors: Any = 0.0
    if left.error is not None:
        errors = errors + times(left.error, np.abs(right.value) + right.bound)
    if right.error is not None:
        errors = errors + times(np.abs(left.value), right.error)
    squares = times(squared(left.value, dtype), squared(right.value, dtype))
    squares += left.value.shape[-1] * squared(np.zeros(1), dtype)
    whole = worst_case and is_whole(left.value).all() and is_whole(right.value).all()
    found = Terms(exact, squares, errors, left.value.shape[-1], whole)
    return bounded_sum(found, dtype, worst_case, truncates)


def bounded_sum(terms: Terms, dtype: DType, worst_case: bool, truncates: bool = False) -> Estimate:
    info = float_info(dtype)
    norm, root = np.sqrt(terms.squares), np.sqrt(terms.count)
    largest_partial = root * norm + terms.errors
    roundings = 4 * root + truncates * TRUNCATION * terms.count
    roundings = roundings * (norm + terms.errors + np.abs(terms.total))
    errors = terms.errors + (largest_partial > 0) * (terms.count * float(info.tiny))
    if worst_case:
        unrounded = terms.whole & (largest_partial < 1 / float(info.eps))
        roundings = np.where(
            unrounded, truncates * roundings, np.maximum(roundings, terms.count * largest_partial)
        )
        errors = errors * 2  # Terms that are only nearly whole are rounded by as much again.
    error = roundings * float(info.eps) + errors
    may_overflow = ~(largest_partial + error < float(info.max))
    return rounded(terms.total + 0.0, np.where(may_overflow, np.inf, error), dtype)
