"""Other sizes at which to audit a general program, since a driver may get a kernel wrong only at some.

Those are mostly where the tiles come out even, where one element is missing or left over, or where not even one
is full. Such a call needs no made-up data. Its arrays are no larger than a real call's, and it reads the start
of those. What it computes means nothing, but the reference must agree with it.

A program serves only some sizes: a stride ties two together, and a top 100 needs so many. So one symbol after
another goes from the real call's value to its edge, or to whole tiles above that, and may lower others.
"""

import bisect
import dataclasses
import operator
from collections.abc import Iterator, Sequence

from gingham.base.target import power_of_two_above, power_of_two_below
from gingham.graph.sizes import SMALLEST, number_of, symbols_in, value_of
from gingham.runtime.executable import Call
from gingham.runtime.program import Program

Sizes = tuple[int, ...]
WIDEST_TILE, TINY = 256, 6


def calls_at_edges(call: Call) -> Iterator[Call]:
    """They write its results' buffers, so it must run after them."""
    program, room = call.executable.program, _room(call.program)
    even = [min(power_of_two_below(n), WIDEST_TILE) for n in call.sizes]
    edges = even, [n - 1 for n in even], [n // 2 + 1 for n in even], [TINY] * len(even)
    for sizes in dict.fromkeys(_towards(x, call.sizes, program.margins) for x in edges):
        if sizes != call.sizes and all(map(operator.le, _room(program.at(sizes)), room)):
            arguments = [*call.arguments[:-1], call.executable.device.upload_sizes(sizes)]
            # A generation that never was has it bound anew.
            yield dataclasses.replace(call, arguments=arguments, sizes=sizes, generation=-1)


def _towards(edges: Sequence[int], sizes: Sizes, margins: Sequence[int]) -> Sizes:
    for place, edge in enumerate(max(n, SMALLEST) for n in edges):
        tile = power_of_two_above(edge)
        alike = edge, *(edge + (tile << n) for n in range(sizes[place].bit_length()))
        tried = (_lowered(_with(sizes, place, n), margins) for n in alike if n <= sizes[place])
        sizes = next(filter(None, tried), sizes)
    return sizes


def _with(sizes: Sizes, place: int, n: int) -> Sizes:
    return *sizes[:place], n, *sizes[place + 1 :]


def _lowered(sizes: Sizes, margins: Sequence[int]) -> Sizes | None:
    """Until no margin is negative. None if that cannot be done."""
    while broken := next((x for x in margins if value_of(x, sizes) < 0), None):
        places = sorted(map(number_of, symbols_in([broken])))
        if not (sizes := next(filter(None, (_mended(broken, sizes, x) for x in places)), ())):
            return None
    return sizes


def _mended(margin: int, sizes: Sizes, place: int) -> Sizes | None:
    """With that one size as little lower as it takes."""
    lower = range(SMALLEST, sizes[place])
    count = bisect.bisect(lower, False, key=lambda n: value_of(margin, _with(sizes, place, n)) < 0)
    return _with(sizes, place, lower[count - 1]) if count else None


def _room(program: Program) -> list[int]:
    return [x.size for x in (*program.parameters, *program.results)]
