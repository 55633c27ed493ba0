"""Traces that differ only in their sizes are a **family**, which one general program can serve.

Its first trace gets a program for exactly those sizes, since most scripts have no others. Its second shows
which sizes move, and gets a general program. A later one gets another only if that guess proves too narrow.

Fixed sizes are a little faster, though. So sizes that come several times in a row get their own program too,
unless the family has shown that it changes them at every step. Each such program takes a longer streak than the
last, or an inner loop would earn one for every batch.
"""

import itertools
import operator
from collections.abc import Hashable, Sequence

from gingham.frontends.pytorch.compiling import predictions, unit_axes
from gingham.frontends.pytorch.compiling.plans import Plan
from gingham.frontends.pytorch.compiling.size_patterns import SizePattern, Symbols
from gingham.frontends.pytorch.compiling.traces import Trace, Work

STREAK, STREAK_GROWTH, MOST_BROKEN_STREAKS = 4, 8, 1
MOST_SAMPLES = 16
_form_of, _sizes_of = map(operator.attrgetter, ("form", "sizes"))


def family_key(trace: Trace) -> Hashable:
    return tuple(map(_form_of, trace.plans)), *trace[1:]


class GeneralTrace:
    """A trace with symbolic sizes, which fits all these samples."""

    def __init__(
        self, trace: Trace, samples: Sequence[Sequence[Plan]], old: SizePattern | None
    ) -> None:
        firsts: dict[tuple[Plan, ...], int] = {}
        self._leaders = [firsts.setdefault(x, n) for n, x in enumerate(zip(*samples, strict=True))]
        """For each step, the first that has had the same plans."""
        self.distinct = list(firsts.values())
        self._sample = [trace.plans[x] for x in self.distinct]
        self.pattern = SizePattern(list(map(self._sizes, samples)), old)
        unused, general = iter(self.pattern.sizes), {}
        for step in self.distinct:
            plan = trace.plans[step]
            general[step] = plan.with_sizes(list(itertools.islice(unused, len(plan.sizes))))
        self.trace = trace._replace(plans=tuple(general[x] for x in self._leaders))
        assert self.match(trace.plans)

    def _sizes(self, plans: Sequence[Plan]) -> tuple[int, ...]:
        return tuple(itertools.chain.from_iterable([plans[x].sizes for x in self.distinct]))

    def match(self, plans: tuple[Plan, ...], is_kin: bool = False) -> Symbols | None:
        """The plans of its kin have other forms."""
        if tuple(map(plans.__getitem__, self._leaders)) != plans:
            return None
        if is_kin:
            distinct = [plans[x] for x in self.distinct]
            return unit_axes.symbols_for(self.pattern, self._sample, distinct)
        return self.pattern.match(self._sizes(plans))


class TraceFamily:
    def __init__(self, first: Trace, has_general_kin: bool) -> None:
        self.first, self._samples = first, [first.plans]
        self.rigid: set[int] = set()
        """Steps whose sizes move, and whose rules need to know them."""
        self._latest, self._streak = first.plans, 0 if has_general_kin else STREAK
        self.broken_streaks = self._served_by_kin = 0
        self._wanted_streak = STREAK
        self._pattern: SizePattern | None = None

    def has_settled(self, trace: Trace) -> bool:
        """For each call that has no program of fixed sizes: whether it should get one."""
        if trace.plans == self._latest:
            self._streak += 1
        else:
            self.broken_streaks += self._streak < STREAK
            self._latest, self._streak = trace.plans, 1
        if self._streak < self._wanted_streak or self.changes_often:
            return False
        self._wanted_streak *= 1 if trace.plans == self.first.plans else STREAK_GROWTH
        return True

    @property
    def changes_often(self) -> bool:
        return self.broken_streaks > MOST_BROKEN_STREAKS

    def samples_for_kin(self, work: Work) -> bool:
        """For each call that its kin serve. It learns to plan from ever fewer, and says whether from this."""
        self._served_by_kin += 1
        if is_sample := self._served_by_kin.bit_count() == 1:
            self._learn(work)
        return is_sample

    def _learn(self, work: Work) -> None:
        plans, numbers = work.trace.plans, work.numbers_by_step()
        self._samples = [*(x for x in self._samples[-MOST_SAMPLES:] if x != plans), plans]
        is_flexible: dict[tuple[Plan, ...], bool] = {}
        for step, own in enumerate(zip(*self._samples, strict=True)):
            if own not in is_flexible:
                is_flexible[own] = len(set(own)) == 1 or predictions.learn(own, numbers[step])
            if not is_flexible[own]:
                self.rigid.add(step)

    def generalised(self, work: Work) -> GeneralTrace | None:
        """To fit this and the earlier samples. None if it has rigid steps."""
        self._learn(work)
        if self.rigid or len(self._samples) == 1:
            return None
        general = GeneralTrace(work.trace, self._samples, self._pattern)
        self._pattern = general.pattern
        return general
