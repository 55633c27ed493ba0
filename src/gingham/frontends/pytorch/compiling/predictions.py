"""Plans an operation at new sizes without a rehearsal, which takes a hundred times as long as recording it.

Where one step of a trace has had several sizes, they are explained by symbols, and its rule is tried on those.
That says for which sizes it applies. If the operands' sizes decide the results', that guess is put to torch's
meta device at the corners of a wide box, and is trusted within it. Otherwise, as for a strided convolution, the
meta device is still asked each time.
"""

import itertools
from collections.abc import Hashable, Sequence
from typing import Any

from cachetools import LRUCache

from gingham.base.interruptions import is_interruption
from gingham.frontends.pytorch.compiling.importer import try_rule
from gingham.frontends.pytorch.compiling.plans import Plan, rehearse
from gingham.frontends.pytorch.compiling.signatures import Signature
from gingham.frontends.pytorch.compiling.size_patterns import SizePattern, Symbols
from gingham.frontends.pytorch.forms import builder, parted
from gingham.graph.sizes import SMALLEST, assuming, evaluator, symbols_in

MOST_SKELETONS, MOST_FOR_ONE = 4096, 64
MOST_PROBED_SYMBOLS, WIDENING = 4, 16
Box = list[tuple[int, int]]
_known: LRUCache[Hashable, dict[tuple[int, ...], "Prediction"]] = LRUCache(MOST_SKELETONS)


class Prediction:
    def __init__(self, pattern: SizePattern, plan: Plan, numbers: Sequence[Any]) -> None:
        self._pattern, self._example = pattern, plan
        self._count = len(parted(plan.signature)[1])
        at_start = [x if place in plan.scalars else 0 for place, x in enumerate(numbers)]
        with assuming(pattern.solve(plan.sizes)) as margins:
            general = try_rule(plan.with_sizes(pattern.sizes), at_start)
        self.is_rigid = any(-x in margins and len(symbols_in([x])) == 1 for x in margins)
        """Its rule needs to know a size."""
        self._margins = evaluator([0, *margins])
        self._parts_at = builder((general.operands, general.results, general.limits))
        self._shared = plan.sizeless | {"writes": general.writes, "guards": general.guards}
        self._box = next((x for x in self._boxes() if self._holds_in(x, at_start)), None)

    def _boxes(self) -> list[Box]:
        """The widest first."""
        columns = self._pattern.columns
        if len(columns) > MOST_PROBED_SYMBOLS or not self._pattern.follows_from_first(self._count):
            return []
        return [
            [(max(min(x) // down, SMALLEST), max(x) * up + (up > 1)) for x in columns]
            for down, up in ((WIDENING, WIDENING), (1, WIDENING), (1, 1))
        ]

    def _holds_in(self, box: Box, numbers: Sequence[Any]) -> bool:
        middle = tuple((low + high) // 2 for low, high in box)
        for symbols in (*itertools.product(*box), middle):
            guess = self._example.with_sizes(self._pattern.values_at(symbols))
            found = rehearse(guess.signature, numbers, on_cpu=False)
            if not (found and found.results == guess.results):
                return False
        return True

    def guessed(self, signature: Signature, sizes: tuple[int, ...]) -> Plan | None:
        """`sizes` are those of the signature."""
        pattern = self._pattern
        if self._box and self._is_in_box(symbols := pattern.solve(sizes)):
            if (whole := pattern.values_at(symbols))[: self._count] == sizes:
                return self._at(signature, symbols, whole)
        return None

    def completed(self, rehearsed: Plan) -> Plan | None:
        if rehearsed.form is self._example.form and (
            symbols := self._pattern.match(rehearsed.sizes)
        ):
            return self._at(rehearsed.signature, symbols, rehearsed.sizes)
        return None

    def _is_in_box(self, symbols: Symbols) -> bool:
        assert self._box
        return all(low <= n <= high for n, (low, high) in zip(symbols, self._box, strict=True))

    def _at(self, signature: Signature, symbols: Symbols, sizes: tuple[int, ...]) -> Plan | None:
        if min(self._margins(symbols)) < 0 or not self._pattern.covers(symbols):
            return None
        operands, results, limits = self._parts_at(symbols)
        plan = object.__new__(Plan)  # Its constructor would take as long as all the rest.
        own = {"operands": operands, "results": results, "limits": limits, "sizes": sizes}
        vars(plan).update(self._shared, signature=signature, **own)
        return plan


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
    return True


def predict(signature: Signature, numbers: Sequence[Any]) -> Plan | None:
    if not _known:
        return None
    skeleton, sizes = parted(signature)
    known = [*reversed(_known.get(skeleton, {}).values())]
    for prediction in known:
        if plan := prediction.guessed(signature, sizes):
            return plan
    if known and (rehearsed := rehearse(signature, numbers, on_cpu=False)):
        return next(filter(None, (x.completed(rehearsed) for x in known)), None)
    return None


def forget(plan: Plan) -> None:
    _known.pop(parted(plan.signature)[0], None)
