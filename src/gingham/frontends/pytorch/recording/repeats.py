"""Records an operation without entering Python, if it is the one that came at this point last time.

A steady step repeats the one before. So each site keeps its latest plan and numbers with the **facts** of that
call: each tensor's layout, and all other arguments. The next call there is only compared with those, in C, and
gets that plan if they are equal. At new sizes, a model's layers still repeat each other, so the tape keeps the
same for all its steps. Any other call goes to the Python kernel.
"""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

from gingham.frontends.pytorch import native
from gingham.frontends.pytorch.compiling.plans import Plan
from gingham.frontends.pytorch.recording.places import Repeat, Site
from gingham.frontends.pytorch.recording.tape import Tape

Invocation = tuple[str, Sequence[Any], Mapping[str, Any]]
describe: Callable[..., bytes | None] = native.function("describe")


def in_front_of(kernel: Callable[..., Any], name: str) -> Callable[..., Any]:
    return native.function("repeat", (name, kernel))


def note(tape: Tape, site: Site, plan: Plan, numbers: list[Any], call: Invocation | None) -> None:
    """Of a step that Python has recorded. There is no `call` if more than its facts has had a say."""
    site.repeat = None
    if call and plan.is_repeatable and (facts := describe(*call, [])):
        site.repeat = tape.seen[facts] = Repeat(facts, plan, numbers)
