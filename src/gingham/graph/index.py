"""Index algebra: integer expressions that say where an element is.

An `Index` is a linear sum of atoms, and an atom is a variable, a quotient or a remainder. Every
atom is non-negative and has known bounds, so most divisions vanish as they are written. This is
what lets a chain of reshapes, transposes and windows end as one plain address.

Factors, divisors and bounds may be symbolic sizes. A rewrite then applies only where it is certain to.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

from gingham.graph.sizes import (
    MARK,
    gcd,
    is_symbolic,
    lowest,
    maximum,
    minimum,
    signed_typical,
    surely_less,
    value_of,
)

_remembered = functools.lru_cache(maxsize=1 << 11, typed=True)


class _Expression:
    """Expressions are canonical, so their text decides equality and gives a stable order."""

    __slots__ = ("high", "low", "text", "variables")
    text: str
    low: int
    high: int
    variables: frozenset[Var]

    def __eq__(self, other: object) -> bool:
        return isinstance(other, _Expression) and self.text == other.text

    def __hash__(self) -> int:
        return hash(self.text)

    def __repr__(self) -> str:
        return self.text


class Var(_Expression):
    """A variable that ranges over 0 <= v < extent."""

    __slots__ = ("extent", "name")

    def __init__(self, name: str, extent: int) -> None:
        self.name, self.extent = name, extent
        self.text, self.low, self.high = f"{name}<{extent}>", 0, extent and extent - 1
        self.variables = frozenset([self])

    def __reduce__(self) -> tuple[Any, ...]:
        return Var, (self.name, self.extent)

    @property
    def index(self) -> Index:
        return _alone(self)

    def at_sizes(self, sizes: Sequence[int]) -> Var:
        return Var(self.name, value_of(self.extent, sizes))


class Quotient(_Expression):
    __slots__ = ("dividend", "divisor")

    def __init__(self, dividend: Index, divisor: int) -> None:
        self.dividend, self.divisor, self.variables = dividend, divisor, dividend.variables
        self.text = f"{dividend}//{divisor}"
        self.low, self.high = dividend.low // divisor, dividend.high // divisor

    def __reduce__(self) -> tuple[Any, ...]:
        return Quotient, (self.dividend, self.divisor)


class Remainder(_Expression):
    __slots__ = ("dividend", "divisor")

    def __init__(self, dividend: Index, divisor: int) -> None:
        self.dividend, self.divisor, self.variables = dividend, divisor, dividend.variables
        self.text, self.low, self.high = f"{dividend}%{divisor}", 0, divisor - 1

    def __reduce__(self) -> tuple[Any, ...]:
        return Remainder, (self.dividend, self.divisor)


Atom = Var | Quotient | Remainder


class Index(_Expression):
    __slots__ = ("offset", "terms")

    def __init__(self, terms: Mapping[Atom, int], offset: int = 0) -> None:
        ordered = sorted(
            terms.items(), key=lambda term: (-abs(signed_typical(term[1])), term[0].text)
        )
        self.terms = {atom: factor for atom, factor in ordered if factor}
        self.offset = self.low = self.high = offset
        self.variables = frozenset()
        text = ""
        for atom, factor in self.terms.items():
            downwards = 0 if lowest(factor) >= 0 else minimum(factor, 0) * (atom.high - atom.low)
            self.low += factor * atom.low + downwards
            self.high += factor * atom.high - downwards
            self.variables |= atom.variables
            text += f"{factor}*{atom.text}+"
        self.text = f"({text}{offset})"

    def __reduce__(self) -> tuple[Any, ...]:
        return Index, (self.terms, self.offset)

    def __add__(self, other: Index | int) -> Index:
        if not isinstance(other, Index):
            return _shifted(self, other) if other else self
        return _added(self, other)

    def __sub__(self, other: Index | int) -> Index:
        return self + other * -1

    def __rsub__(self, other: int) -> Index:
        return self * -1 + other

    def __mul__(self, factor: int) -> Index:
        return self if factor == 1 else _scaled(self, factor)

    def __floordiv__(self, divisor: int) -> Index:
        return _divide(self, divisor)[0]

    def __mod__(self, divisor: int) -> Index:
        return _divide(self, divisor)[1]

    def __divmod__(self, divisor: int) -> tuple[Index, Index]:
        return _divide(self, divisor)

    __radd__, __rmul__ = __add__, __mul__

    @property
    def sole_atom(self) -> Atom | None:
        """The atom, if this is just that atom plus a constant."""
        return next(iter(self.terms)) if list(self.terms.values()) == [1] else None

    @property
    def is_symbolic(self) -> bool:
        return MARK in self.text

    @property
    def holds(self) -> bool:
        """As a condition: it is never negative."""
        return lowest(self.low) >= 0

    @property
    def may_hold(self) -> bool:
        return not surely_less(self.high, 0)

    @property
    def reaches(self) -> list[int]:
        """The magnitudes that it, and anything divided within it, can have."""
        inner = (x for y in self.terms if not isinstance(y, Var) for x in y.dividend.reaches)
        return [-self.low, self.high, *inner]

    def at_sizes(self, sizes: Sequence[int]) -> Index:
        return _at_sizes(self, tuple(sizes))

    def substitute(self, values: Mapping[Var, Index]) -> Index:
        relevant = tuple(item for item in values.items() if item[0] in self.variables)
        return _substitute(self, relevant) if relevant else self

    def stride(self, variable: Var) -> int | None:
        """How far a step of `variable` moves this, or None if that varies."""
        if any(variable in atom.variables and atom != variable for atom in self.terms):
            return None
        return self.terms.get(variable, 0)

    def is_multiple_of(self, n: int) -> bool:
        return all(factor % n == 0 for factor in (self.offset, *self.terms.values()))

    def evaluate(self, values: Mapping[Var, Any]) -> Any:
        """The value for given integers or NumPy arrays."""
        by_variables: dict[frozenset[Var], Any] = {}
        for atom, factor in self.terms.items():
            if isinstance(atom, Var):
                value = values[atom]
            else:
                dividend = atom.dividend.evaluate(values)
                value = dividend // atom.divisor
                if isinstance(atom, Remainder):
                    value = dividend - value * atom.divisor  # NumPy's % is several times slower.
            term = value if factor == 1 else value * factor
            earlier = by_variables.get(atom.variables)
            by_variables[atom.variables] = term if earlier is None else earlier + term
        # Small arrays first, so that only the last sums are as large as the whole grid.
        terms = sorted(by_variables.values(), key=lambda v: getattr(v, "size", 1))
        return sum(terms, self.offset) if self.offset or not terms else sum(terms[1:], terms[0])


ZERO = Index({})


def combine(parts: Iterable[tuple[Index, int]], offset: int = 0) -> Index:
    """The sum of each index times its factor."""
    terms: dict[Atom, int] = {}
    for index, scale in parts:
        offset += index.offset * scale
        for atom, factor in index.terms.items():
            terms[atom] = terms.get(atom, 0) + factor * scale
    return Index(terms, offset)


# Kernels spell the same few expressions thousands of times.
_alone: Callable[[Var], Index] = _remembered(lambda x: Index({x: 1}) if x.high else ZERO)
_shifted: Callable[[Index, int], Index] = _remembered(lambda x, n: Index(x.terms, x.offset + n))
_scaled: Callable[[Index, int], Index] = _remembered(lambda x, n: combine([(x, n)]))
_added: Callable[[Index, Index], Index] = _remembered(lambda a, b: combine([(a, 1), (b, 1)]))


def strides_of(shape: Sequence[int]) -> list[int]:
    return [math.prod(shape[axis + 1 :]) for axis in range(len(shape))]


def flatten(coordinates: Sequence[Index], shape: Sequence[int]) -> Index:
    return rejoin_digits(combine(zip(coordinates, strides_of(shape), strict=True)))


def unflatten(flat: Index, shape: Sequence[int]) -> list[Index]:
    coordinates = []
    for extent in reversed(shape[1:]):
        flat, coordinate = divmod(flat, extent or 1)
        coordinates.append(coordinate)
    return [flat, *reversed(coordinates)] if shape else []


@_remembered
def invert(address: Index, variable: Var) -> Index | None:
    """The inverse of an address that only permutes the digits of `variable`, as transposes do."""
    digits = _digits(address, variable)
    if address.offset or digits is None:
        return None
    if not _is_number_system([(factor, extent) for _, extent, factor in digits], variable.extent):
        return None
    parts = ((variable.index // factor % extent, weight) for weight, extent, factor in digits)
    return rejoin_digits(combine(parts))


def is_injective(index: Index, variable: Var) -> bool:
    """It uses every digit of `variable`, and each steps further than the lesser ones can reach."""
    if (digits := _digits(index, variable)) is None:
        return False
    span = 0
    for step, extent in _ascending((maximum(x, -x), extent) for _, extent, x in digits):
        if not surely_less(span, step):
            return False
        span += step * (extent - 1)
    return True


def _digits(index: Index, variable: Var) -> list[tuple[int, int, int]] | None:
    """Each term's weight, extent and factor, if together they are just the digits of `variable`."""
    digits = []
    for atom, factor in index.terms.items():
        if (digit := _as_digit(atom, variable)) is None:
            return None
        digits.append((*digit, factor))
    return digits if _is_number_system([x[:2] for x in digits], variable.extent) else None


def _as_digit(atom: Atom, variable: Var) -> tuple[int, int] | None:
    """The weight and extent, if the atom is `variable // weight % extent`."""
    inner: Atom | None = atom
    if isinstance(atom, Remainder):
        inner = None if atom.dividend.offset else atom.dividend.sole_atom
    if isinstance(inner, Quotient) and inner.dividend == variable.index:
        return inner.divisor, atom.high + 1
    return (1, atom.high + 1) if inner == variable else None


def _ascending(digits: Iterable[tuple[int, int]]) -> list[tuple[int, int]]:
    return sorted(digits, key=lambda digit: tuple(map(signed_typical, digit)))


def _is_number_system(digits: list[tuple[int, int]], size: int) -> bool:
    reach = 1
    for weight, extent in _ascending(digits):
        if weight != reach:
            return False
        reach *= extent
    return reach == size


@_remembered
def _substitute(index: Index, values: tuple[tuple[Var, Index], ...]) -> Index:
    given = dict(values)

    def replaced(atom: Atom) -> Index:
        if isinstance(atom, Var):
            return given[atom] if atom in given else atom.index
        return _divide(atom.dividend.substitute(given), atom.divisor)[isinstance(atom, Remainder)]

    parts = ((replaced(atom), factor) for atom, factor in index.terms.items())
    return rejoin_digits(combine(parts, index.offset))


@_remembered
def _at_sizes(index: Index, sizes: tuple[int, ...]) -> Index:
    def bound(atom: Atom) -> Index:
        if isinstance(atom, Var):
            return atom.at_sizes(sizes).index
        both = _divide(_at_sizes(atom.dividend, sizes), value_of(atom.divisor, sizes))
        return both[isinstance(atom, Remainder)]

    parts = ((bound(atom), value_of(factor, sizes)) for atom, factor in index.terms.items())
    return rejoin_digits(combine(parts, value_of(index.offset, sizes)))


def _split_multiples(index: Index, n: int) -> tuple[Index, Index]:
    """q and r such that index = n*q + r, and r is as small as it can be without turning negative."""
    rest = Index({a: f for a, f in index.terms.items() if f % n}, index.offset)
    shift = rest.low // n if is_symbolic(rest.low) else lowest(rest.low // n)
    return Index({a: f // n for a, f in index.terms.items() if f % n == 0}, shift), rest - shift * n


@_remembered
def _divide(index: Index, n: int) -> tuple[Index, Index]:
    whole, rest = _split_multiples(index, n)
    if surely_less(rest.high, n):
        return whole, rest
    quotient, remainder = (
        _cancel_common_factor(rest, n)
        or _divide_a_remainder(rest, n)
        or (_quotient_of(rest, n), Index({Remainder(rest, n): 1}))
    )
    return whole + quotient, remainder


def _cancel_common_factor(index: Index, n: int) -> tuple[Index, Index] | None:
    """Dividing g*q + r by g*m is dividing q by m, when 0 <= r < g."""
    common = n
    for factor in index.terms.values():
        common = gcd(common, factor)
        if common == 1:
            break
        large, small = _split_multiples(index, common)
        if surely_less(small.high, common):
            quotient, remainder = _divide(large, n // common)
            return quotient, remainder * common + small
    return None


def _divide_a_remainder(index: Index, n: int) -> tuple[Index, Index] | None:
    """x % (m*n) is n * (x // n % m) + x % n."""
    atom = index.sole_atom
    if not isinstance(atom, Remainder) or index.offset or atom.divisor % n:
        return None
    quotient, remainder = _divide(atom.dividend, n)
    return quotient % (atom.divisor // n), remainder


def _quotient_of(index: Index, n: int) -> Index:
    """(x // m + c) // n is (x + c*m) // (m*n)."""
    if isinstance(atom := index.sole_atom, Quotient):
        return (atom.dividend + index.offset * atom.divisor) // (atom.divisor * n)
    return Index({Quotient(index, n): 1})


@_remembered
def rejoin_digits(index: Index) -> Index:
    """x % n + n * (x // n) is x, and x % n + n * (x // n % m) is x % (m*n)."""
    for atom, factor in index.terms.items():
        if not isinstance(atom, Remainder):
            continue
        x, n = atom.dividend, atom.divisor
        for other, weight in index.terms.items():
            if weight != factor * n or isinstance(other, Var):
                continue
            if isinstance(other, Quotient):
                upper, joined = x // n, x
            else:
                upper, joined = x // n % other.divisor, x % (n * other.divisor)
            if upper.sole_atom == other:
                digits = Index({atom: 1}) + upper * n
                shorter = combine([(index, 1), (digits, -factor), (joined, factor)])
                if len(shorter.text) < len(index.text):
                    return rejoin_digits(shorter)
    return index
