"""Triangular solves and Cholesky factors, in which each result is made from earlier ones.

Bounds that were handed on from step to step would double at each, and soon accept anything. So a device is
judged one step at a time: each result must follow from the earlier results that the device itself gave.
That is the backward error of the textbooks, and is tight however ill-conditioned the matrix is.
"""

import math
from collections.abc import Mapping
from dataclasses import dataclass

import numpy as np

from gingham.base.dtypes import BOOL, Array, DType
from gingham.reference import bounds, sums
from gingham.reference.bounds import Estimate


@dataclass(frozen=True)
class Steps:
    dtype: DType
    ulps: Mapping[str, float]
    actual: Array | None
    """The device's results. Without them, the reference builds on its own."""

    def solve(self, sides: Estimate, matrices: Estimate) -> Estimate:
        """Each row of `sides` has its own matrix, flat."""
        count, order = sides.value.shape
        matrices = matrices.map(lambda x: x.reshape(count, order, order))
        results, earlier = self._start(sides.value.shape)
        for i in range(order):
            rest = self._rest(
                sides.at(np.s_[:, i]), matrices.at(np.s_[:, i, :i]), earlier.at(np.s_[:, :i])
            )
            _put(results, np.s_[:, i], self._apply("divide", rest, matrices.at(np.s_[:, i, i])))
        return results

    def cholesky(self, matrices: Estimate) -> Estimate:
        count, order = len(matrices.value), math.isqrt(matrices.value.shape[1])
        matrices = matrices.map(lambda x: x.reshape(count, order, order))
        results, earlier = self._start(matrices.value.shape)
        zero, nan = Estimate(np.zeros(1)), Estimate(np.full(1, np.nan))
        for j in range(order):
            finished = earlier.at(np.s_[:, j:, :j])
            rest = self._rest(matrices.at(np.s_[:, j:, j]), finished, finished.at(np.s_[:, :1]))
            is_positive = bounds.apply("lt", [zero, rest.at(np.s_[:, 0])], self.dtype, BOOL, {})
            root = self._apply(
                "sqrt", self._apply("select", is_positive, rest.at(np.s_[:, 0]), nan)
            )
            _put(results, np.s_[:, j, j], root)
            below = self._apply("divide", rest.at(np.s_[:, 1:]), earlier.at(np.s_[:, j, j : j + 1]))
            _put(results, np.s_[:, j + 1 :, j], below)
        return results

    def _start(self, shape: tuple[int, ...]) -> tuple[Estimate, Estimate]:
        """Room for the results, and the earlier ones that they are made from."""
        results = Estimate(np.zeros(shape), np.zeros(shape))
        if self.actual is None:
            return results, Estimate(results.value)
        return results, bounds.given(self.actual.reshape(shape))

    def _apply(self, name: str, *operands: Estimate) -> Estimate:
        return bounds.apply(name, operands, self.dtype, self.dtype, self.ulps)

    def _rest(self, first: Estimate, a: Estimate, b: Estimate) -> Estimate:
        """first - sum(a * b). So few terms can be held to the worst case."""
        products = self._apply("negate", self._apply("multiply", a, b))
        terms = bounds.beside(first.map(lambda x: x[..., None]), products)
        return sums.total(terms, self.dtype, worst_case=True).map(lambda x: x[..., 0])


def _put(into: Estimate, place: tuple[int | slice, ...], new: Estimate) -> None:
    assert into.error is not None
    into.value[place], into.error[place] = new.value, new.bound
