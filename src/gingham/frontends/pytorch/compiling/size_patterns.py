"""Explains the sizes that move between samples by a few symbols.

Torch works out shapes itself, so a trace holds only numbers. The values that one of them takes over the samples
are a **column**. Columns are taken from the smallest up. Each is a multiple of a product of earlier ones, or
one of those plus a constant, or a sum of two, or else it gets a symbol of its own:

    (37, 52)  t        (38, 53)  t + 1        (9472, 13312)  256*t        (1406, 2756)  t*(t + 1)

That is a guess, and so every call is tested against it. One that does not fit becomes another sample.
"""

import math
import operator
from collections import defaultdict
from collections.abc import Iterable, Sequence

from gingham.base.target import power_of_two_above
from gingham.graph.sizes import (
    SMALLEST,
    evaluator,
    highest,
    lowest,
    number_of,
    symbol,
    symbols_in,
    terms_of,
    typical,
)

Column = tuple[int, ...]
Symbols = tuple[int, ...]
"""A value for each."""
DRIFT = 4
"""Beyond so many times its typical value, a symbol's kernels are chosen anew."""


class SizePattern:
    def __init__(self, samples: Sequence[Sequence[int]], old: "SizePattern | None" = None) -> None:
        """The `old` one is that of the first few samples."""
        columns = list(zip(*samples, strict=True))
        moving = [x for x in columns if min(x) < max(x)]
        explainer = _Explainer(moving, {})
        if old:
            explainer = _Explainer(moving, old._symbols_for(list(explainer.symbols)))
        self.sizes = [explainer.known.get(x, x[0]) for x in columns]
        self.columns = sorted(explainer.symbols, key=lambda x: _number(explainer.symbols[x]))
        self.symbols = [explainer.symbols[x] for x in self.columns]
        self.values_at = evaluator(self.sizes)
        self._ranges = [range(lowest(x), highest(x) + 1) for x in self.symbols]
        self.sources = list(map(self._source, self.symbols))

    def _symbols_for(self, columns: Sequence[Column]) -> dict[Column, int]:
        """Its own, for those that continue its columns. The kernels that use no others then stay the same."""
        known, kept = len(self.columns[0]), {}
        for column, own in zip(self.columns[: len(columns)], self.symbols, strict=False):
            heirs = (x for x in columns if x[:known] == column and max(x) <= DRIFT * typical(own))
            if heir := next(heirs, None):
                kept[heir] = own
        free = sorted(set(range(len(columns))) - set(map(_number, kept.values())))
        new = [x for x in columns if x not in kept]
        return kept | {x: _symbol_for(x, n) for x, n in zip(new, free, strict=True)}

    def _source(self, unknown: int) -> tuple[int, int, int]:
        """The first size that is a multiple of it plus a constant: its place, and those two."""
        (own,) = terms_of(unknown)
        terms = enumerate(map(terms_of, self.sizes))
        found = ((n, x[own], x.get((), 0)) for n, x in terms if x.keys() - {()} == {own})
        return next(found)

    @property
    def margins(self) -> list[int]:
        """None is negative while each symbol is within its range."""
        return [y for x in self.symbols for y in (x - lowest(x), highest(x) - x)]

    def given_by_first(self, count: int) -> list[int]:
        """The numbers of the symbols that so many sizes decide."""
        return [n for n, (place, _, _) in enumerate(self.sources) if place < count]

    def solve(self, sizes: Sequence[int]) -> Symbols:
        return tuple([(sizes[place] - plus) // times for place, times, plus in self.sources])

    def covers(self, symbols: Symbols) -> bool:
        return all(map(operator.contains, self._ranges, symbols))

    def match(self, sizes: tuple[int, ...]) -> Symbols | None:
        symbols = self.solve(sizes)
        return symbols if self.covers(symbols) and self.values_at(symbols) == sizes else None


class _Explainer:
    def __init__(self, columns: Iterable[Column], symbols: dict[Column, int]) -> None:
        self.known: dict[Column, int] = {}
        self.symbols = symbols
        self._atoms: dict[Column, int] = {}
        """Those that are no products."""
        for base, multiples in sorted(_by_base(columns).items(), key=lambda x: (sum(x[0]), x[0])):
            if (size := self._product(base)) is None:
                size = self._atoms[base] = self._sum(base) or self._symbol(base)
            self.known |= {x: size * (x[0] // base[0]) for x in multiples}

    def _product(self, column: Column) -> int | None:
        if min(column) == max(column):
            return column[0]
        for atom, size in reversed(self._atoms.items()):
            if not any(map(operator.mod, column, atom)):
                if rest := self._product(tuple(map(operator.floordiv, column, atom))):
                    return size * rest
        return None

    def _sum(self, column: Column) -> int | None:
        rests = [(size, tuple(map(operator.sub, column, x))) for x, size in self._atoms.items()]
        plus_constant = (size + rest[0] for size, rest in rests if min(rest) == max(rest))
        plus_another = (size + self._atoms[rest] for size, rest in rests if rest in self._atoms)
        return next(plus_constant, None) or next(plus_another, None)

    def _symbol(self, column: Column) -> int:
        return self.symbols.setdefault(column, _symbol_for(column, len(self.symbols)))


def _symbol_for(column: Column, number: int) -> int:
    return symbol(number, power_of_two_above(max(column)))


def _number(unknown: int) -> int:
    return number_of(*symbols_in([unknown]))


def _by_base(columns: Iterable[Column]) -> dict[Column, list[Column]]:
    """Those in proportion to each other, by their greatest common divisor."""
    by_direction = defaultdict(list)
    for column in dict.fromkeys(columns):
        common = math.gcd(*column)
        by_direction[tuple(n // common for n in column)].append(column)
    bases: dict[Column, list[Column]] = {}
    for alike in by_direction.values():
        base = tuple(map(math.gcd, *alike))
        bases |= {base: alike} if min(base) >= SMALLEST else {x: [x] for x in alike}
    return bases
