"""Other sizes at which to audit a general program, since a driver may get a kernel wrong only at some.

Those are mostly where the tiles come out even, where one element is missing or left over, or where not even one
is full. Such a call needs no made-up data. Its arrays are no larger than a real call's, and it reads the start
of those. What it computes means nothing, but the reference must agree with it.

Sizes may be tied together, as by a stride, and cannot then all be at an edge. Some are lowered until they fit.
"""

import dataclasses
import itertools
import operator
from collections.abc import Iterable, Iterator, Sequence

from gingham.base.target import power_of_two_below
from gingham.graph.sizes import SMALLEST, number_of, symbols_in, value_of
from gingham.runtime.executable import Call
from gingham.runtime.program import Program

Sizes = tuple[int, ...]
WIDEST_TILE, TINY = 256, (6, 10, 18, 34, 66, 130)
"""The first of those that is long enough for all the program's windows and strides."""


def calls_at_edges(call: Call) -> Iterator[Call]:
    """They write its results' buffers, so it must run after them."""
    program, room = call.executable.program, _room(call.program)

    def served(wishes: Iterable[list[int]]) -> Iterator[Sizes]:
        for wish in wishes:
            sizes = _lowered(tuple(max(n, SMALLEST) for n in wish), program.margins)
            if sizes and sizes != call.sizes:
                if all(map(operator.le, _room(program.at(sizes)), room)):
                    yield sizes

    even = [min(power_of_two_below(n), WIDEST_TILE) for n in call.sizes]
    edges = served([even, [n - 1 for n in even], [n // 2 + 1 for n in even]])
    tiny = itertools.islice(served([n] * len(even) for n in TINY), 1)
    for sizes in dict.fromkeys([*edges, *tiny]):
        arguments = [*call.arguments[:-1], call.executable.device.upload_sizes(sizes)]
        # A generation that never was has it bound anew.
        yield dataclasses.replace(call, arguments=arguments, sizes=sizes, generation=-1)


def _lowered(sizes: Sizes, margins: Sequence[int]) -> Sizes | None:
    """Until no margin is negative. None if that cannot be done."""
    while broken := next((x for x in margins if value_of(x, sizes) < 0), None):
        lower = (
            (*sizes[:place], n, *sizes[place + 1 :])
            for place in sorted(map(number_of, symbols_in([broken])))
            for n in reversed(range(SMALLEST, sizes[place]))
        )
        if not (sizes := next((x for x in lower if value_of(broken, x) >= 0), ())):
            return None
    return sizes


def _room(program: Program) -> list[int]:
    return [x.size for x in (*program.parameters, *program.results)]
