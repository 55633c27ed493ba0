"""Sizes that are known only when a program is called, so that one program serves a range of them.

A **symbol** stands for one number that moves, such as the length of a padded batch. A size is an integer, or a
polynomial in symbols and in quotients and extremes of such polynomials:

    4*t*64 + 256        (t + 15) // 16        max(t, 64*n)

Polynomials are kept expanded, so equal ones have equal text. A `Symbolic` does an integer's arithmetic, and
the type checker takes it for one. The compiler therefore says `int` for any size, and has three ways to ask
about one:

- `==`, and truth, say what is certain. `n % 4 == 0` means that 4 always divides n, and `n != m` only that
  they may differ. `surely_less` is the same for order. All that follows must hold either way.
- `typical(n)` is a plain integer, for choices that affect only speed.
- `<` and `int()` need an answer. Where the symbols' ranges give none, the sizes of the call at hand decide, and
  leave an **assumption**: the program will serve only the sizes for which that holds. Kernels are written after
  a program's assumptions are closed, so there it is an error.
"""

from __future__ import annotations

import contextlib
import contextvars
import functools
import math
import operator
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import TYPE_CHECKING, Any, NamedTuple, TypeVar, cast

SMALLEST, FEW = 2, 64
"""A symbol's range starts at the first, or at 1 if it is typically no more than the second."""
GROWTH, ALWAYS_SERVED = 16, 4096
"""A symbol's range ends at so many times its typical value, or at this size."""
HEADROOM = 8
MARK = "_of_"
"""In every symbol's name, and in no variable's."""
F = TypeVar("F", bound=Callable[..., Any])


def _remembered(function: F) -> F:
    return cast(F, functools.lru_cache(maxsize=1 << 11, typed=True)(function))


class Factor(NamedTuple):
    """A symbol, or a function of sizes that is no polynomial."""

    text: str
    """In Python's syntax."""
    low: int
    high: int
    typical: int
    function: str = ""
    operands: tuple[int, ...] = ()

    def __hash__(self) -> int:
        return hash(self.text)


Monomial = tuple[Factor, ...]
Terms = Mapping[Monomial, int]
if TYPE_CHECKING:
    Integer = int
else:  # A real subclass would let `range` and NumPy take some number for it, unnoticed.
    Integer = object


class UndecidedError(Exception):
    """The answer depends on the sizes of a call, and there is none at hand."""


def _arithmetic(function: Callable[[int, int], Any], plain: Callable[[Any, Any], Any]) -> Any:
    """Both ways round. With a float, it is `plain` arithmetic on the size of the call at hand."""

    def apply(a: Any, b: Any) -> Any:
        if isinstance(a, SIZES) and isinstance(b, SIZES):
            return function(a, b)
        if isinstance(a, float) or isinstance(b, float):
            return plain(*(int(x) if type(x) is Symbolic else x for x in (a, b)))
        return NotImplemented

    return apply, lambda b, a: apply(a, b)


class Symbolic(Integer):
    __slots__ = ("terms", "text", "typical")
    __array_ufunc__ = None

    def __init__(self, terms: Terms) -> None:
        self.terms = dict(sorted(terms.items(), key=lambda x: (-len(x[0]), x[0])))
        products = ("*".join([str(n), *(x.text for x in xs)]) for xs, n in self.terms.items())
        self.text = f"({'+'.join(products)})"
        self.typical: int = sum(n * math.prod(x.typical for x in xs) for xs, n in terms.items())

    def __reduce__(self) -> tuple[Any, ...]:
        return Symbolic, (self.terms,)

    def __repr__(self) -> str:
        return self.text

    def __hash__(self) -> int:
        return hash(self.text)

    def __eq__(self, other: object) -> bool:
        return type(other) is Symbolic and self.text == other.text

    def __neg__(self) -> int:
        return _product(self, -1)

    def __abs__(self) -> int:
        return -self if self < 0 else self

    def __index__(self) -> int:
        assume_equal(self, value := example(self))
        return value

    __add__, __radd__ = _arithmetic(lambda a, b: _sum(a, b, 1), operator.add)
    __sub__, __rsub__ = _arithmetic(lambda a, b: _sum(a, b, -1), operator.sub)
    __mul__, __rmul__ = _arithmetic(lambda a, b: _product(a, b), operator.mul)
    __floordiv__, __rfloordiv__ = _arithmetic(lambda a, b: _floor(a, b), operator.floordiv)
    __mod__, __rmod__ = _arithmetic(lambda a, b: a - a // b * b, operator.mod)
    __divmod__, __rdivmod__ = _arithmetic(lambda a, b: (a // b, a % b), divmod)
    __pow__, _ = _arithmetic(lambda a, b: math.prod([a] * b), operator.pow)
    __truediv__, __rtruediv__ = _arithmetic(lambda a, b: int(a) / int(b), operator.truediv)
    __lt__, __gt__ = _arithmetic(lambda a, b: _is_negative(a - b), operator.lt)
    __le__, __ge__ = _arithmetic(lambda a, b: _is_negative(a - b - 1), operator.le)


SIZES = int, Symbolic


def symbol(number: int, typical: int) -> int:
    """Its name holds all that a program may know of it."""
    low, high = 1 if typical <= FEW else SMALLEST, max(GROWTH * typical, ALWAYS_SERVED)
    return _alone(Factor(f"s{number}{MARK}{typical}", low, high, typical))


def number_of(factor: Factor) -> int:
    """A symbol's place among a call's sizes."""
    return int(factor.text[1:].partition(MARK)[0])


def is_symbolic(n: object) -> bool:
    return type(n) is Symbolic


def terms_of(n: int) -> Terms:
    return n.terms if type(n) is Symbolic else {(): n} if n else {}


def size_of(terms: Terms) -> int:
    kept = {xs: n for xs, n in terms.items() if n}
    return Symbolic(kept) if any(kept) else kept.get((), 0)


def _alone(factor: Factor) -> int:
    return factor.low if factor.low == factor.high else Symbolic({(factor,): 1})


# Arithmetic


@_remembered
def _sum(a: int, b: int, sign: int) -> int:
    terms = dict(terms_of(a))
    for xs, n in terms_of(b).items():
        terms[xs] = terms.get(xs, 0) + sign * n
    return size_of(terms)


@_remembered
def _product(a: int, b: int) -> int:
    terms = Counter[Monomial]()
    for xs, n in terms_of(a).items():
        for ys, m in terms_of(b).items():
            terms[tuple(sorted(xs + ys))] += n * m
    return size_of(terms)


def _long_division(dividend: int, divisor: int) -> tuple[int, int]:
    """Of polynomials: the divisor's leading term divides no term of the remainder."""
    (leading, scale), *_ = terms_of(divisor).items()
    for xs, n in terms_of(dividend).items():
        if n % scale == 0 and Counter(leading) <= Counter(xs):
            step = size_of({tuple((Counter(xs) - Counter(leading)).elements()): n // scale})
            quotient, rest = _long_division(dividend - step * divisor, divisor)
            return quotient + step, rest
    return 0, dividend


@_remembered
def _floor(dividend: int, divisor: int) -> int:
    if not is_symbolic(divisor) and divisor < 0:
        return -dividend // -divisor
    whole, rest = _long_division(dividend, divisor)
    if surely_less(rest, divisor) and lowest(rest) >= 0:
        return whole
    if surely_less(rest, 0) and lowest(rest + divisor) >= 0:
        return whole - 1
    if not is_symbolic(divisor):
        if not is_symbolic(rest):
            return whole + rest // divisor
        if next(iter(terms_of(rest).values())) < 0:
            return whole - (divisor - 1 - rest) // divisor
        moving = rest - (offset := terms_of(rest).get((), 0))
        common = math.gcd(divisor, *terms_of(moving).values())
        whole += offset // divisor
        rest, divisor = (
            _long_division(moving, common)[0] + offset % divisor // common,
            divisor // common,
        )
    return whole + _function("floor", rest, divisor)


def _function(name: str, *operands: int) -> int:
    a, b = operands
    low, high = _INTERVALS[name](*((lowest(x), highest(x)) for x in operands))
    text = f"({a}//{b})" if name == "floor" else f"{name}({a},{b})"
    usual = _INTERVALS[name](*((x, x) for x in map(signed_typical, operands)))[0]
    return _alone(Factor(text, low, high, usual, name, operands))


def _quotients(a: tuple[int, int], b: tuple[int, int]) -> tuple[int, int]:
    """A divisor is never less than 1."""
    corners = [x // max(y, 1) for x in a for y in b]
    return min(corners), max(corners)


_INTERVALS: dict[str, Callable[..., tuple[int, int]]] = {
    "floor": _quotients,
    "max": lambda a, b: (max(a[0], b[0]), max(a[1], b[1])),
}


def maximum(a: int, b: int) -> int:
    if not (is_symbolic(a) or is_symbolic(b)):
        return max(a, b)
    return a if surely_at_most(b, a) else b if surely_at_most(a, b) else _function("max", a, b)


def minimum(a: int, b: int) -> int:
    return a + b - maximum(a, b)


def gcd(a: int, b: int) -> int:
    """A common divisor: the greatest that shows without factoring a sum."""
    if not (is_symbolic(a) or is_symbolic(b)):
        return math.gcd(a, b)
    for small, large in ((a, b), (b, a)):
        terms = terms_of(small)
        if len(terms) > 1:
            core = _long_division(small, _common_term(terms) * (1 if lowest(small) > 0 else -1))[0]
            if lowest(core) > 0 and not large % core:
                return core * gcd(small // core, large // core)
    return _common_term(terms_of(a), terms_of(b))


def known_divisor(*sizes: int) -> int:
    """The greatest plain integer that always divides them."""
    return math.gcd(*(n for x in sizes for n in terms_of(x).values()))


def divisors(n: int) -> Iterator[int]:
    """Itself, and then the plain integers that always divide it, the greatest first."""
    if is_symbolic(n):
        yield n
    whole = known_divisor(n)
    yield from (x for x in range(whole, 0, -1) if whole % x == 0)


def _common_term(*polynomials: Terms) -> int:
    terms = [term for x in polynomials for term in x.items()]
    shared = functools.reduce(operator.and_, (Counter(xs) for xs, _ in terms))
    positive = tuple(x for x in shared.elements() if x.low > 0)
    return size_of({positive: math.gcd(*(n for _, n in terms))})


# What is known


def signed_typical(n: int) -> int:
    return n.typical if type(n) is Symbolic else n


def typical(n: int) -> int:
    """Of a count."""
    return max(n.typical, 1) if type(n) is Symbolic else n


def lowest(n: int) -> int:
    return _lowest(n) if type(n) is Symbolic else n


def highest(n: int) -> int:
    return -_lowest(-n) if type(n) is Symbolic else n


@_remembered
def _lowest(n: int) -> int:
    """Each factor is counted from its least value. In `t*n - t`, that leaves no term that is negative."""
    shifted = 0
    for xs, scale in terms_of(n).items():
        shifted += scale * math.prod(Symbolic({(x,): 1}) + x.low for x in xs)
    terms = terms_of(shifted).items()
    return sum(m * math.prod(x.high - x.low for x in xs) for xs, m in terms if m < 0 or not xs)


def surely_less(a: int, b: int) -> bool:
    return lowest(b - a) > 0


def surely_at_most(a: int, b: int) -> bool:
    return lowest(b - a) >= 0


def interval(n: int, ranges: Sequence[tuple[int, int]]) -> tuple[int, int]:
    """Bounds on it while each symbol stays within its range."""
    low = high = 0
    for xs, scale in terms_of(n).items():
        ends = [scale]
        for x in xs:
            inner = (interval(y, ranges) for y in x.operands)
            own = _INTERVALS[x.function](*inner) if x.function else ranges[number_of(x)]
            ends = [a * b for a in (min(ends), max(ends)) for b in own]
        low, high = low + min(ends), high + max(ends)
    return low, high


def value_of(n: int, sizes: Sequence[int]) -> int:
    return _value_of(n, tuple(sizes)) if type(n) is Symbolic else n


@_remembered
def _value_of(n: int, sizes: tuple[int, ...]) -> int:
    return interval(n, [(x, x) for x in sizes])[0]


def symbols_in(sizes: Iterable[int]) -> set[Factor]:
    factors = {x for n in sizes if type(n) is Symbolic for xs in n.terms for x in xs}
    return {y for x in factors for y in (symbols_in(x.operands) if x.function else [x])}


def evaluator(sizes: Sequence[int]) -> Callable[[Sequence[int]], tuple[int, ...]]:
    """All their values at once, many times as fast as one by one."""
    own = {x: f"v{n}" for n, x in enumerate(dict.fromkeys(sizes))}
    lines = [f"{x.text} = sizes[{number_of(x)}]" for x in symbols_in(own)]
    lines += (f"{name} = {x if is_symbolic(x) else int(x)}" for x, name in own.items())
    lines.append(f"return ({''.join(f'{own[x]},' for x in sizes)})")
    exec(f"def values(sizes): {'; '.join(lines)}", scope := dict[str, Any]())
    function: Callable[[Sequence[int]], tuple[int, ...]] = scope["values"]
    return function


# Assumptions


class Assumptions(NamedTuple):
    sizes: Sequence[int]
    """Those of the call at hand."""
    margins: dict[int, None]
    """None of these may be negative."""


_open = contextvars.ContextVar[Assumptions]("assumptions")


@contextlib.contextmanager
def assuming(sizes: Sequence[int]) -> Iterator[dict[int, None]]:
    """Gives the margins."""
    token = _open.set(assumptions := Assumptions(sizes, {}))
    try:
        yield assumptions.margins
    finally:
        _open.reset(token)


def example(n: int) -> int:
    """In the call at hand. Whatever depends on the answer needs an assumption."""
    if not is_symbolic(n):
        return n
    if (assumptions := _open.get(None)) is None:
        raise UndecidedError(f"{n} has no single value")
    return value_of(n, assumptions.sizes)


def assume_at_most(a: int, b: int) -> None:
    if lowest(margin := b - a) < 0:
        if example(margin) < 0:
            raise UndecidedError(f"{a} is more than {b}")
        _open.get().margins[margin] = None


def assume_if_at_most(a: int, b: int) -> None:
    """For an `a` that may be an overestimate."""
    if not surely_at_most(a, b) and example(b - a) >= 0:
        assume_at_most(a, b)


def assume_equal(a: int, b: int) -> None:
    assume_at_most(a, b)
    assume_at_most(b, a)


def bounded(n: int, most: int) -> bool:
    """For a method that serves up to so many, where another serves any number. It narrows no range much."""
    if is_small := min(highest(n), typical(n) * HEADROOM ** is_symbolic(n)) <= most:
        assume_at_most(n, most)
    return is_small


def upper_bound(n: int) -> int:
    """A plain integer, for what grows only with its logarithm."""
    assume_at_most(
        n,
        most := min(highest(n), max(typical(n), example(n)) * GROWTH**2, 2**31 - 1)
        if is_symbolic(n)
        else n,
    )
    return most


def are_equal(a: int, b: int) -> bool:
    """In the call at hand. If they are, the program assumes it."""
    if a != b and example(a) == example(b):
        assume_equal(a, b)
        return True
    return a == b


def _is_negative(n: int) -> bool:
    is_negative = highest(n) < 0 or (lowest(n) < 0 and example(n) < 0)
    assume_at_most(*((n, -1) if is_negative else (0, n)))
    return is_negative
