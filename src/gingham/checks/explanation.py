"""Puts the origin of a model's NaN or infinity into words."""

import numpy as np

from gingham.checks.blame import Cause, Holder, Origin
from gingham.graph.location import Argument
from gingham.runtime.executable import Call
from gingham.runtime.program import Program
from gingham.runtime.report import Finding, finding

REASONS = {
    Cause.ARITHMETIC: "The host computes the same, so the cause is the model",
    Cause.FLUSHING: (
        "A denormal number became 0 on the way, as it may on any device and does on JAX's CPU. "
        "So the cause is the model"
    ),
    Cause.ROUNDING: (
        "Its operands are so near a limit that rounding or the order of evaluation decides, on any "
        "device. So the cause is the model"
    ),
    Cause.GIVEN: "The cause is the model's data",
    Cause.CHOSEN: (
        "The program asks for that NaN, as JAX does for an index out of range. So the cause is the model"
    ),
}
LONGEST_ROUTE = 4


def model_finding(call: Call, origin: Origin) -> Finding:
    program, when = call.program, f"in call {call.number} of {call.executable.name}"
    first, *later = origin.chain
    route = [x.op for x in later[:LONGEST_ROUTE]]
    details = {"operands": list(origin.operands), "result": origin.result, "call": call.number}
    held = ""
    if origin.holder:
        held = _held(program, origin.holder)
        details["held"] = held
    if origin.cause == Cause.GIVEN:
        text, route, held = f"{held} {when}", [str(first), *route], ""
    else:
        operands = f" from {' and '.join(origin.operands)}" * bool(origin.operands)
        text = f"{first} made {origin.result}{operands} {when}"
    text += f", which reached a result through {', '.join(route)}" * bool(route)
    text += f". In that call, {held}" * bool(held)
    text += f". {REASONS[origin.cause]} and not the device."
    return finding("non-finite", origin.chain, "none", text, blame="model", **details)


def _held(program: Program, holder: Holder) -> str:
    slot, element, kind = holder
    if slot in program.constants:
        size = program.constants[slot].size
        return f"a constant array of {size:,} elements held {kind} at [{element}]"
    argument = program.side.parameter(slot)
    assert isinstance(argument, Argument)
    place = list(map(int, np.unravel_index(element, argument.shape)))
    name = f"argument {argument.name} ({program.parameters[slot].dtype}{list(argument.shape)})"
    return f"{name} held {kind}" + f" at {place}" * bool(place)
