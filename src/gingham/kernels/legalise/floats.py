"""IEEE 754 arithmetic from a compiler that assumes there is no NaN, no infinity and no rounding.

Shader compilers turn `x * 0` and `x - x` into 0 and `(a + b) - b` into `a`, and fuse products into
sums as they please. The hardware is right, so it is enough to keep them from seeing what they
would rewrite: each result's bits pass through an exclusive-or with a zero that they cannot know.
"""

import dataclasses
import itertools
import math

import numpy as np

from gingham.base.dtypes import BOOL, F32, F64, U32, U64, DType, bits, is_float, unsigned
from gingham.graph.tensor import COMPARISONS
from gingham.kernels import ir
from gingham.kernels.builder import Value
from gingham.kernels.legalise.rewriter import Rewriter
from gingham.kernels.own_math import upper_half

HUGE = 2.0**126
"""The reciprocal of anything larger is denormal, and may be flushed."""
SMALL = 2.0**-78
"""The rounding errors of a smaller product may be flushed."""
REWRITTEN = {
    *("negate", "abs", "add", "subtract", "multiply", "divide"),
    *("sqrt", "rsqrt", "round_nearest_even", "to_float16"),
}
"""Each has a method of its name."""


class StrictFloats(Rewriter):
    tag = "f"

    def __init__(self, kernel: ir.Kernel) -> None:
        super().__init__(kernel)
        self._zero = self.k.op("unknown", self.k.literal(0, U32))

    def rewrite(self, statement: ir.Statement) -> bool:
        match statement:
            case ir.Assign(_, value) | ir.Store(_, _, value) if _is_special(value):
                self.k.emit(dataclasses.replace(statement, value=self._safe(value).operand))
            case ir.Let(result, op, operands) if any(is_float(x.dtype) for x in operands):
                if op in COMPARISONS:
                    self.declare(result, self._compare(op, *map(self.value, operands)))
                elif op in REWRITTEN:
                    self.declare(result, getattr(self, f"_{op}")(*map(self._safe, operands)))
                else:
                    self.k.emit(ir.Let(result, op, tuple(self._safe(x).operand for x in operands)))
            case _:
                return False
        return True

    def _zero_like(self, dtype: DType) -> Value:
        """None of its bits is known, though it may be wider than a word."""
        if dtype == F32:
            return self._zero
        return self.k.once(dtype, lambda: self._zero.astype(U64) * (1 << 32 | 1))

    def _safe(self, operand: ir.Operand) -> Value:
        if not (isinstance(operand, ir.Literal) and _is_special(operand)):
            return self.value(operand)
        dtype = operand.dtype
        pattern = _pattern(operand.value, dtype)
        return self.k.once(
            (dtype, pattern), lambda: (self._zero_like(dtype) | pattern).bitcast(dtype)
        )

    def _hidden(self, x: Value) -> Value:
        return (_bits(x) ^ self._zero_like(x.dtype)).bitcast(x.dtype)

    def _compare(self, op: str, a: Value, b: Value) -> Value:
        ordered = self.k.literal(True, BOOL)
        for x in {a.operand: a, b.operand: b}.values():
            if x.known is None or math.isnan(x.known):
                ordered &= _magnitude(self._safe(x.operand)) <= _pattern(math.inf, x.dtype)
        if a.operand is b.operand and op == "ne":
            return ~ordered
        a, b = (x if x.known == 0 else self._safe(x.operand) for x in (a, b))
        return ~(ordered & a.eq(b)) if op == "ne" else ordered & self.k.op(op, a, b)

    def _negate(self, x: Value) -> Value:
        return (_bits(x) ^ (self._zero_like(x.dtype) | 1 << bits(x.dtype) - 1)).bitcast(x.dtype)

    def _abs(self, x: Value) -> Value:
        return _magnitude(x).bitcast(x.dtype)

    def _add(self, a: Value, b: Value) -> Value:
        return self._hidden(a + b)

    def _subtract(self, a: Value, b: Value) -> Value:
        return self._hidden(a + self._negate(b))

    def _multiply(self, a: Value, b: Value) -> Value:
        return self._hidden(a * b)

    def _divide(self, a: Value, b: Value) -> Value:
        """A GPU multiplies by the reciprocal. One step of Newton's makes 21 / 7 exactly 3.

        That needs a - rough * b without rounding. `multiply_add` need not be fused, so both factors
        are cut in halves, whose products are exact either way. A reciprocal itself, as in a sigmoid,
        is exact only at powers of two, and needs no such step.
        """
        if a.dtype != F32 or a.known == 1:
            return self._hidden(a / self._negate(self._negate(b)))
        scale = (_magnitude(b) > _pattern(HUGE, F32)).choose(self.k.literal(0.25, F32), 1)
        a, b = self._hidden(a * scale), self._hidden(b * scale)
        inverse = self._hidden(1 / b)
        rough = self._hidden(a * inverse)
        excess = a
        for x, y in itertools.product(self._halves(self._negate(rough)), self._halves(b)):
            excess = self._hidden(self.k.op("multiply_add", x, y, excess))
        refined = self._hidden(self.k.op("multiply_add", excess, inverse, rough))
        least = self.k.op("min", self.k.op("min", _magnitude(a), _magnitude(b)), _magnitude(rough))
        return (_is_ordinary(refined) & (least > _pattern(SMALL, F32))).choose(refined, rough)

    def _round_nearest_even(self, x: Value) -> Value:
        """Mesa 22's lavapipe truncates a float64 instead. A sum with 2^52 has no fraction."""
        if x.dtype == F32:
            return self.k.op("round_nearest_even", x)
        size, large = self._abs(x), self.k.literal(2.0**52, F64)
        whole = _bits(self._subtract(self._add(size, large), large)) | _bits(x) ^ _magnitude(x)
        return self._compare("lt", size, large).choose(whole.bitcast(F64), x)

    def _to_float16(self, x: Value) -> Value:
        """Hidden, or a conversion back would cancel it."""
        return self.k.op("to_float16", x, dtype=U32) ^ self._zero

    def _halves(self, x: Value) -> tuple[Value, Value]:
        high = upper_half(x)
        return high, self._subtract(x, high)

    def _sqrt(self, x: Value) -> Value:
        return self._root(x, self.k.op("sqrt", x), x)

    def _rsqrt(self, x: Value) -> Value:
        return self._root(x, self.k.op("rsqrt", x), 1 / x)

    def _root(self, x: Value, root: Value, at_the_ends: Value) -> Value:
        """What a root gives outside the positive numbers is left to the driver, so it is not asked."""
        negative = self._compare("lt", x, self.k.literal(0, x.dtype))
        nan = self._safe(ir.Literal(math.nan, x.dtype))
        return self._hidden(negative.choose(nan, _is_ordinary(x).choose(root, at_the_ends)))


class ControlledFloats(StrictFloats):
    """For a compiler that has been told to rewrite nothing, so that nothing need be hidden."""

    def _hidden(self, x: Value) -> Value:
        return x

    def _compare(self, op: str, a: Value, b: Value) -> Value:
        return self.k.op(op, *(x if x.known == 0 else self._safe(x.operand) for x in (a, b)))

    def _negate(self, x: Value) -> Value:
        return -x


def _is_special(operand: ir.Operand) -> bool:
    """It cannot be spelled, or a compiler would fold what uses it."""
    if isinstance(operand, ir.Register) or not is_float(operand.dtype):
        return False
    return not 0 < abs(operand.value) < math.inf


def _pattern(value: float, dtype: DType) -> int:
    return int(np.array(value, dtype).view(unsigned(dtype)))


def _bits(x: Value) -> Value:
    return x.bitcast(unsigned(x.dtype))


def _magnitude(x: Value) -> Value:
    return _bits(x) & (1 << bits(x.dtype) - 1) - 1


def _is_ordinary(x: Value) -> Value:
    """Neither zero, infinite nor NaN."""
    return _magnitude(x) - 1 < _pattern(math.inf, x.dtype) - 1
