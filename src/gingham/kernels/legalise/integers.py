"""64-bit integers as pairs of 32-bit words. Random numbers need them, and few shader models have them."""

import dataclasses
from collections.abc import Callable
from typing import NamedTuple

from gingham.base.dtypes import F32, I32, I64, U32, U64, DType
from gingham.kernels import ir
from gingham.kernels.builder import Value
from gingham.kernels.formats import SIGN, magnitude_bits
from gingham.kernels.legalise.rewriter import Rewriter

WORD = 0xFFFFFFFF
WIDE = (I64, U64)


class Pair(NamedTuple):
    low: Value
    high: Value


class PairedIntegers(Rewriter):
    tag = "p"

    def __init__(self, kernel: ir.Kernel) -> None:
        super().__init__(kernel)
        self._pairs: dict[ir.Register, Pair] = {}

    def buffers_for(self, buffer: ir.Buffer) -> list[ir.Buffer]:
        wide = buffer.dtype in WIDE
        return [dataclasses.replace(buffer, dtype=U32, size=2 * buffer.size) if wide else buffer]

    def rewrite(self, statement: ir.Statement) -> bool:
        k = self.k
        match statement:
            case ir.Let(result, _, operands) if any(x.dtype in WIDE for x in (result, *operands)):
                self._declare(result, self._compute(statement))
            case ir.Assign(variable, value) if variable.dtype in WIDE:
                for word, new in zip(self._pair(variable), self._pair(value), strict=True):
                    word.set(new)
            case ir.Load(result, buffer, address) if buffer.dtype in WIDE:
                (words,) = self.buffers[buffer]
                loaded = [k.load(words, address * 2 + n) for n in range(2 * result.lanes)]
                self._declare(result, Pair(k.pack(loaded[::2]), k.pack(loaded[1::2])))
            case ir.Store(buffer, address, value) if buffer.dtype in WIDE:
                for n in range(2 * value.lanes):
                    word = self._pair(value)[n % 2].lane(n // 2)
                    k.store(self.buffers[buffer][0], address * 2 + n, word)
            case _:
                return False
        return True

    def _pair(self, operand: ir.Operand) -> Pair:
        if isinstance(operand, ir.Literal):
            return Pair(*(self.k.literal(int(operand.value) >> n & WORD, U32) for n in (0, 32)))
        registers = (ir.Register(f"{operand.name}_{x}", U32, operand.lanes) for x in Pair._fields)
        return self._pairs.setdefault(operand, Pair(*map(self.value, registers)))

    def _declare(self, result: ir.Register, value: Pair | Value) -> None:
        if isinstance(value, Value):
            return self.declare(result, value)
        for word, new in zip(self._pair(result), value, strict=True):
            assert isinstance(word.operand, ir.Register)
            self.declare(word.operand, new)

    def _compute(self, let: ir.Let) -> Pair | Value:
        k, source = self.k, let.operands[-1].dtype
        if let.op == "convert" and source not in WIDE:
            return _widened(self.value(let.operands[0]))
        if let.op == "select":
            return _choose(self.value(let.operands[0]), *map(self._pair, let.operands[1:]))
        if let.op == "lane":
            number = self.value(let.operands[1])
            return Pair(
                *(k.op("lane", x, number, dtype=U32, lanes=1) for x in self._pair(let.operands[0]))
            )
        pairs = list(map(self._pair, let.operands))
        if let.op in ("move", "bitcast", "convert"):
            return _converted(pairs[0], source, let.result.dtype)
        if let.op in ("and", "or", "xor", "complement", "pack"):
            return Pair(
                *(k.op(let.op, *x, lanes=let.result.lanes) for x in zip(*pairs, strict=True))
            )
        rule = _SIGNED.get(let.op) if source == I64 else None
        return (rule or _UNSIGNED[let.op])(*pairs)


def _choose(condition: Value, a: Pair, b: Pair) -> Pair:
    return Pair(*map(condition.choose, a, b))


def _bit(condition: Value) -> Value:
    return condition.choose(condition.k.literal(1, U32), 0)


def _word(x: Value) -> Pair:
    return Pair(x, x.k.literal(0, U32))


def _add(a: Pair, b: Pair) -> Pair:
    low = a.low + b.low
    return Pair(low, a.high + b.high + _bit(low < a.low))


def _subtract(a: Pair, b: Pair) -> Pair:
    return Pair(a.low - b.low, a.high - b.high - _bit(a.low < b.low))


def _negate(x: Pair) -> Pair:
    return Pair(0 - x.low, 0 - x.high - _bit(x.low.ne(0)))


def _multiply(a: Pair, b: Pair) -> Pair:
    (a0, a1), (b0, b1) = ((x & 0xFFFF, x >> 16) for x in (a.low, b.low))
    first = a1 * b0 + (a0 * b0 >> 16)
    second = a0 * b1 + (first & 0xFFFF)
    carried = a1 * b1 + (first >> 16) + (second >> 16)
    return Pair(a.low * b.low, carried + a.low * b.high + a.high * b.low)


def _equal(a: Pair, b: Pair) -> Value:
    return a.low.eq(b.low) & a.high.eq(b.high)


def _less(a: Pair, b: Pair) -> Value:
    return (a.high < b.high) | (a.high.eq(b.high) & (a.low < b.low))


def _signed_less(a: Pair, b: Pair) -> Value:
    return _less(Pair(a.low, a.high ^ SIGN), Pair(b.low, b.high ^ SIGN))


def _is_negative(x: Pair) -> Value:
    return x.high >= SIGN


def _with_sign(negative: Value, x: Pair) -> Pair:
    return _choose(negative, _negate(x), x)


def _size(x: Pair) -> Pair:
    return _with_sign(_is_negative(x), x)


# A word cannot be shifted by 32, so bits cross from one to the other in two steps.


def _shift_left(x: Pair, amount: Pair) -> Pair:
    within = amount.low & 31
    low, high = x.low << within, x.high << within | x.low >> 1 >> 31 - within
    return _choose(amount.low < 32, Pair(low, high), Pair(*reversed(_word(low))))


def _shift_right(x: Pair, amount: Pair) -> Pair:
    within = amount.low & 31
    low, high = x.low >> within | x.high << 1 << 31 - within, x.high >> within
    return _choose(amount.low < 32, Pair(low, high), _word(high))


def _signed_shift_right(x: Pair, amount: Pair) -> Pair:
    sign = _sign_word(x.high)
    shifted = _shift_right(Pair(x.low ^ sign, x.high ^ sign), amount)
    return Pair(shifted.low ^ sign, shifted.high ^ sign)


def _sign_word(x: Value) -> Value:
    return (x.bitcast(I32) >> 31).bitcast(U32)


def _divide(a: Pair, b: Pair) -> tuple[Pair, Pair]:
    """Long division: the dividend's bits move into the remainder as the quotient's take their place."""
    k, lanes = a.low.k, max(a.low.lanes, b.low.lanes)
    state = [k.variable(x, lanes) for x in (*a, *_word(k.literal(0, U32)))]
    quotient, rest = Pair(*state[:2]), Pair(*state[2:])
    with k.loop("bit", 64):
        doubled = Pair(rest.low << 1 | quotient.high >> 31, rest.high << 1 | rest.low >> 31)
        fits = _is_negative(rest) | ~_less(doubled, b)
        new = [quotient.low << 1 | _bit(fits), quotient.high << 1 | quotient.low >> 31]
        new += _choose(fits, _subtract(doubled, b), doubled)
        for word, value in zip(state, new, strict=True):
            word.set(value)
    return quotient, rest


def _leading_zeros(x: Pair) -> Pair:
    low, high = (word.k.op("count_leading_zeros", word) for word in x)
    return _word(x.high.eq(0).choose(low + 32, high))


def _widened(x: Value) -> Pair:
    """Floats are known to be in range."""
    if x.dtype != F32:
        return Pair(x.bitcast(U32), _sign_word(x)) if x.dtype == I32 else _word(x)
    size = magnitude_bits(x).bitcast(F32)
    high = (size * 2.0**-32).astype(U32)
    return _with_sign(x < 0, Pair((size - high.astype(F32) * 2.0**32).astype(U32), high))


def _converted(x: Pair, source: DType, dtype: DType) -> Pair | Value:
    if dtype != F32:
        return x if dtype in WIDE else x.low.bitcast(dtype)
    size = _size(x) if source == I64 else x
    dropped = 32 - size.high.k.op("count_leading_zeros", size.high)
    top = _shift_right(size, _word(dropped))
    # A last bit that remembers what was dropped makes the one rounding go the right way.
    inexact = ~_equal(_shift_left(top, _word(dropped)), size)
    result = (top.low | _bit(inexact)).astype(F32) * (dropped + 127 << 23).bitcast(F32)
    return _is_negative(x).choose(-result, result) if source == I64 else result


Rules = dict[str, Callable[..., Pair | Value]]


def _ordering(less: Callable[[Pair, Pair], Value]) -> Rules:
    return {
        "lt": less,
        "le": lambda a, b: ~less(b, a),
        "min": lambda a, b: _choose(less(a, b), a, b),
        "max": lambda a, b: _choose(less(a, b), b, a),
    }


_UNSIGNED: Rules = {
    **_ordering(_less),
    "eq": _equal,
    "ne": lambda a, b: ~_equal(a, b),
    "add": _add,
    "subtract": _subtract,
    "negate": _negate,
    "multiply": _multiply,
    "divide": lambda a, b: _divide(a, b)[0],
    "modulo": lambda a, b: _divide(a, b)[1],
    "shift_left": _shift_left,
    "shift_right": _shift_right,
    "popcnt": lambda x: _word(x.low.k.op("popcnt", x.low) + x.low.k.op("popcnt", x.high)),
    "count_leading_zeros": _leading_zeros,
}
_SIGNED: Rules = {
    **_ordering(_signed_less),
    "divide": lambda a, b: _with_sign(a.high ^ b.high >= SIGN, _divide(_size(a), _size(b))[0]),
    "modulo": lambda a, b: _with_sign(_is_negative(a), _divide(_size(a), _size(b))[1]),
    "shift_right": _signed_shift_right,
}
