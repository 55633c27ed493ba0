"""Plans an operation at new sizes without a rehearsal, which takes a hundred times as long as recording it.

Where one step of a trace has had several sizes, they are explained by symbols, and its rule is tried on those.
That says for which sizes it applies. The guess is put to torch's meta device at the corners of a wide box, and
is trusted within it. A symbol that only the results have must there prove to be a quotient of another, as after
a stride. Otherwise the meta device is still asked each time.
"""

import functools
import itertools
import operator
from collections.abc import Hashable, Mapping, Sequence
from typing import Any

from cachetools import LRUCache

from gingham.base.interruptions import is_interruption
from gingham.frontends.pytorch.compiling.importer import try_rule
from gingham.frontends.pytorch.compiling.plans import Plan, rehearse
from gingham.frontends.pytorch.compiling.signatures import Operator, Signature
from gingham.frontends.pytorch.compiling.size_patterns import Column, SizePattern, Symbols
from gingham.frontends.pytorch.forms import builder, parted, paths_in
from gingham.graph.sizes import SMALLEST, assuming, symbols_in

MOST_SKELETONS, MOST_FOR_ONE = 4096, 64
MOST_PROBED, WIDENING, LONGEST_STRIDE = 4, 16, 8
Box = list[tuple[int, int]]
Quotient = tuple[int, int, int]
"""A symbol's number, what is added to it, and the divisor."""
_known: LRUCache[Hashable, dict[tuple[int, ...], "Prediction"]] = LRUCache(MOST_SKELETONS)
_strides: LRUCache[Column, tuple[Column, int, int]] = LRUCache(MOST_SKELETONS)
"""The quotients that have been found, by their samples."""


class Prediction:
    def __init__(self, pattern: SizePattern, plan: Plan, numbers: Sequence[Any]) -> None:
        self._pattern, self._example = pattern, plan
        paths = list(paths_in(plan.signature))
        at_start = [x if place in plan.scalars else 0 for place, x in enumerate(numbers)]
        with assuming(pattern.solve(plan.sizes)) as margins:
            general = try_rule(plan.with_sizes(pattern.sizes), at_start)
        self.is_rigid = any(-x in margins and len(symbols_in([x])) == 1 for x in margins)
        """Its rule needs to know a size."""
        # A size of 1 would make it another form.
        bounds = {0, *margins, *(x - SMALLEST for x in pattern.sizes), *pattern.margins}
        parts = general.operands, general.results, general.limits, tuple(pattern.sizes)
        self._parts_at = builder((general.signature, tuple(bounds), *parts))
        self._shared = plan.sizeless | {"writes": general.writes, "guards": general.guards}
        self._quotients = _found_before(pattern.columns)
        self._given = [n for n in pattern.given_by_first(len(paths)) if n not in self._quotients]
        """The numbers of the symbols that decide the others."""
        box = next((x for x in self._boxes() if self._holds_in(x, at_start)), [])
        self._readers = [
            (n, paths[pattern.sources[n][0]], *pattern.sources[n][1:], *ends)
            for n, ends in zip(self._given, box, strict=False)
        ]
        """For each given symbol: where a signature has a multiple of it plus a constant, and its range."""

    def _boxes(self) -> list[Box]:
        """For the given symbols, the widest first."""
        if not 0 < len(columns := [self._pattern.columns[n] for n in self._given]) <= MOST_PROBED:
            return []
        return [
            [(max(min(x) // down, SMALLEST), max(x) * up + (up > 1)) for x in columns]
            for down, up in ((WIDENING, WIDENING), (2, WIDENING), (1, WIDENING), (1, 1))
        ]

    def _holds_in(self, box: Box, numbers: Sequence[Any]) -> bool:
        derived = [n for n in range(len(self._pattern.symbols)) if n not in self._given]
        # So many in a row hold a run that is too long, if the true stride is longer still.
        steps = range(2 * LONGEST_STRIDE + 1 if derived else 1)
        diagonal = ([(low + high) // 2 + n for low, high in box] for n in steps)
        probes = []
        for point in (*itertools.product(*box), *diagonal):
            if (symbols := self._probed(point, numbers)) is None:
                return False
            probes.append(symbols)
        columns = list(zip(*probes, strict=True))
        given = {n: columns[n] for n in self._given}
        quotients = {n: x for n in derived if (x := _quotient_for(columns[n], given))}
        if len(quotients) < len(derived):
            return False
        self._quotients, samples = quotients, self._pattern.columns
        _strides.update({samples[n]: (samples[x], a, b) for n, (x, a, b) in quotients.items()})
        return True

    def _with_quotients(self, symbols: list[int]) -> Symbols:
        for n, (source, plus, divisor) in self._quotients.items():
            symbols[n] = (symbols[source] + plus) // divisor
        return tuple(symbols)

    def _probed(self, point: Sequence[int], numbers: Sequence[Any]) -> Symbols | None:
        """All the symbols, if torch's results there fit the pattern."""
        pattern, example = self._pattern, self._example
        symbols = list(pattern.solve(example.sizes))
        for n, value in zip(self._given, point, strict=True):
            symbols[n] = value
        guess = example.with_sizes(pattern.values_at(self._with_quotients(symbols)))
        found = rehearse(guess.signature, numbers, on_cpu=False)
        if not (found and found.form is example.form):
            return None
        whole = pattern.solve(found.sizes)
        return whole if pattern.values_at(whole) == found.sizes else None

    def guessed(self, signature: Signature) -> Plan | None:
        """Any signature may be tried. Its symbols are read from a few places, and must give it back whole."""
        symbols = [0] * len(self._pattern.symbols)
        for n, path, times, plus, low, high in self._readers:
            try:
                size: Any = functools.reduce(operator.getitem, path, signature)  # type: ignore[arg-type]
            except (IndexError, TypeError):
                return None
            if type(size) is not int or not low <= (value := (abs(size) - plus) // times) <= high:
                return None
            symbols[n] = value
        return self._at(signature, self._with_quotients(symbols)) if self._readers else None

    def completed(self, rehearsed: Plan) -> Plan | None:
        symbols = rehearsed.form is self._example.form and self._pattern.match(rehearsed.sizes)
        return self._at(rehearsed.signature, symbols) if symbols else None

    def _at(self, signature: Signature, symbols: Symbols) -> Plan | None:
        expected, margins, operands, results, limits, sizes = self._parts_at(symbols)
        if expected != signature or min(margins) < 0:
            return None
        plan = object.__new__(Plan)  # Its constructor would take as long as all the rest.
        own = {"operands": operands, "results": results, "limits": limits, "sizes": sizes}
        vars(plan).update(self._shared, signature=signature, **own)
        return plan


class _Sequel:
    """Each step has the same operations, so the prediction that came next last time is tried first."""

    def __init__(self) -> None:
        self.latest: Prediction | None = None
        self.after: dict[tuple[Prediction | None, Operator], Prediction] = {}


_sequel = _Sequel()


def _found_before(columns: list[Column]) -> dict[int, Quotient]:
    """A gradient takes both ends of a stride, and torch refuses to probe either alone."""
    known = {n: _strides[x] for n, x in enumerate(columns) if x in _strides}
    return {n: (columns.index(x), plus, by) for n, (x, plus, by) in known.items() if x in columns}


def _quotient_for(column: Column, given: Mapping[int, Column]) -> Quotient | None:
    for (source, dividends), divisor in itertools.product(
        given.items(), range(1, LONGEST_STRIDE + 1)
    ):
        plus = max(divisor * n - x for n, x in zip(column, dividends, strict=True))
        if tuple((x + plus) // divisor for x in dividends) == column:
            return source, plus, divisor
    return None


def learn(samples: Sequence[Plan], numbers: Sequence[Any]) -> bool:
    """From one step's plans. The numbers are the last one's. False if no program serves other sizes."""
    pattern, plan = SizePattern([x.sizes for x in samples]), samples[-1]
    known = _known.setdefault(parted(plan.signature)[0], {})
    if (key := tuple(pattern.sizes)) not in known:
        try:
            prediction = Prediction(pattern, plan, numbers)
        except Exception as error:
            if is_interruption(error):
                raise
            return False
        if prediction.is_rigid:
            return False
        known[key] = prediction
        if len(known) > MOST_FOR_ONE:
            del known[next(iter(known))]
        if len(_sequel.after) > MOST_SKELETONS:
            _sequel.after.clear()
    return True


def predict(signature: Signature, numbers: Sequence[Any]) -> Plan | None:
    turn = _sequel.latest, signature[0]
    if (likely := _sequel.after.get(turn)) and (plan := likely.guessed(signature)):
        _sequel.latest = likely
        return plan
    known = [*reversed(_known.get(parted(signature)[0], {}).values())] if _known else []
    for prediction in known:
        if plan := prediction.guessed(signature):
            _sequel.latest = _sequel.after[turn] = prediction
            return plan
    if known and (rehearsed := rehearse(signature, numbers, on_cpu=False)):
        return next(filter(None, (x.completed(rehearsed) for x in known)), None)
    return None


def forget(plan: Plan) -> None:
    _known.pop(parted(plan.signature)[0], None)
    _sequel.after.clear()
