"""Works out a batch size that would fit, for a program that does not.

A program does not say which axis is its batch. Arguments that come back as results of the same size are
taken for the model's state. The batch is then the leading extent of another argument, and divides most
of what the program writes. Scratch and the other results shrink with it, but for room for gradients.
"""

from collections import Counter

from gingham.base.messages import amount
from gingham.base.target import power_of_two_below
from gingham.graph.location import Argument
from gingham.runtime.memory import capacity_for
from gingham.runtime.program import Program

MARGIN = 0.75
"""A smaller batch is compiled afresh, and may keep a quarter more for each example."""


def batch_advice(program: Program, room: int, buffer_bytes: int) -> str:
    """`room` is what its results and scratch may take. Empty if there is nothing to say."""
    results, state, others = Counter(x[1:] for x in program.results), 0, []
    for number, parameter in enumerate(program.parameters):
        if results[parameter[1:]] > 0:
            results[parameter[1:]] -= 1
            state += capacity_for(parameter.nbytes)
        elif isinstance(argument := program.side.parameter(number), Argument):
            others += [argument] * any(argument.shape[:1])
    needed = sum(program.scratch) + sum(program.fresh)
    if not others or (needed <= room and program.largest < buffer_bytes):
        return ""
    if state > room:
        return f" A smaller batch will not do: updating the weights alone needs {amount(state)}."
    batch = _batch(program, others)
    fixed = state + min(state, sum(program.scratch) // 4, (room - state) // 2)
    share = min((room - fixed) / max(needed - fixed, 1), buffer_bytes / program.largest)
    fitting = int(batch * share * MARGIN)
    step = max(power_of_two_below(fitting) // 4, 1)
    return f" If {batch} is your batch size, {fitting // step * step} should fit." * (fitting > 0)


def _batch(program: Program, arguments: list[Argument]) -> int:
    """Among several that may hold it, data come last, and weights in a container. A random key has 2."""
    written = [x for launch in program.launches for x in launch.outputs]
    extents = {x.shape[0] for x in arguments}
    divided = {n: sum(x.nbytes for x in written if x.size % n == 0) for n in extents}
    least = 0.75 * max(divided.values())

    def likelihood(x: Argument) -> tuple[bool, ...]:
        return x.shape != (2,), divided[x.shape[0]] >= least, x.name.isidentifier()

    return max(reversed(arguments), key=likelihood).shape[0]
