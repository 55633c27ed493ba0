"""Records an operation without entering Python, if it is the one that came at this point last time.

A steady step repeats the one before. Once a site has had the same plan and numbers twice running, it keeps
them with the **facts** of the call: each tensor's layout, and all other arguments. The next call there is
only compared with those, in C, and gets that plan if they are equal. Any other call goes to the Python kernel.
"""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

from gingham.frontends.pytorch import native
from gingham.frontends.pytorch.compiling.plans import Plan
from gingham.frontends.pytorch.recording.places import Repeat, Site

Invocation = tuple[Sequence[Any], Mapping[str, Any]]
_describe = native.function("describe")


def in_front_of(kernel: Callable[..., Any], name: str) -> Callable[..., Any]:
    return native.function("repeat", (name, kernel))


def note(site: Site, plan: Plan, numbers: list[Any], call: Invocation | None) -> None:
    """Of a step that Python has recorded. There is no `call` if more than its facts has had a say."""
    is_again = site.plan is plan and site.numbers == numbers
    facts = _describe(*call) if call and is_again and plan.is_repeatable else None
    site.plan, site.numbers, site.repeat = plan, numbers, facts and Repeat(facts, plan, numbers)
