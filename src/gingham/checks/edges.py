"""Other sizes at which to audit a general program, since a driver may get a kernel wrong only at some.

Those are mostly where the tiles come out even, where one element is missing or left over, or where not even one
is full. Such a call needs no made-up data. Its arrays are no larger than a real call's, and it reads the start
of those. What it computes means nothing, but the reference must agree with it.
"""

import dataclasses
import operator
from collections.abc import Iterator

from gingham.base.target import power_of_two_below
from gingham.graph.sizes import SMALLEST
from gingham.runtime.executable import Call
from gingham.runtime.program import Program

WIDEST_TILE, TINY = 256, 6


def calls_at_edges(call: Call) -> Iterator[Call]:
    """They write its results' buffers, so it must run after them."""
    executable, even = (
        call.executable,
        [min(power_of_two_below(n), WIDEST_TILE) for n in call.sizes],
    )
    edges = even, [n - 1 for n in even], [n // 2 + 1 for n in even], [TINY] * len(even)
    for sizes in dict.fromkeys(tuple(max(n, SMALLEST) for n in x) for x in edges):
        if sizes != call.sizes and executable.program.serves(sizes):
            if all(map(operator.le, _room(executable.program.at(sizes)), _room(call.program))):
                arguments = [*call.arguments[:-1], executable.device.upload_sizes(sizes)]
                # A generation that never was has it bound anew.
                yield dataclasses.replace(call, arguments=arguments, sizes=sizes, generation=-1)


def _room(program: Program) -> list[int]:
    return [x.size for x in (*program.parameters, *program.results)]
