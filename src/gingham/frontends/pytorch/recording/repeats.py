"""Records an operation without entering Python, if it is the one that came at this point last time.

A steady step repeats the one before. So each site keeps its latest plan and numbers with the **facts** of that
call: each tensor's layout, and all other arguments. The next call there is only compared with those, in C, and
gets that plan if they are equal. At new sizes, a model's layers still repeat each other, so the tape keeps the
same for all its steps. Any other call goes to the Python kernel.

A view is never recorded. But a call to torch's own kernel takes longer than recording would, so equal facts
get the strides that it gave before.
"""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

from gingham.frontends.pytorch import native, private
from gingham.frontends.pytorch.compiling.plans import Plan
from gingham.frontends.pytorch.compiling.signatures import setting_for
from gingham.frontends.pytorch.recording.places import Repeat, Site
from gingham.frontends.pytorch.recording.tape import Tape

Invocation = tuple[Sequence[Any], Mapping[str, Any]]
describe: Callable[..., bytes | None] = native.function("describe")
MOST_VIEWS = 4096
_views: dict[bytes, tuple[tuple[int, ...], tuple[int, ...], int]] = {}
native.supply(views=_views, reinterpret=private.reinterpret)


def in_front_of_view(kernel: Callable[..., Any], name: str) -> Callable[..., Any]:
    def learn(facts: bytes | None, arguments: Sequence[Any]) -> Any:
        made = kernel(*arguments)
        if len(_views) > MOST_VIEWS:
            _views.clear()
        if facts:
            shift = made.storage_offset() - arguments[0].storage_offset()
            _views[facts] = tuple(made.shape), made.stride(), shift
        return made

    return native.function("repeat_view", (name, setting_for(name), learn))


def in_front_of(kernel: Callable[..., Any], name: str) -> Callable[..., Any]:
    return native.function("repeat", (name, setting_for(name), kernel))


def note(tape: Tape, site: Site, plan: Plan, numbers: list[Any], call: Invocation | None) -> None:
    """Of a step that Python has recorded. There is no `call` if more than its facts has had a say."""
    site.repeat, operator = None, (plan.operator.full_name, plan.operator.setting)
    if call and plan.is_repeatable and (facts := describe(operator, *call, [])):
        site.repeat = tape.seen[facts] = Repeat(facts, plan, numbers)
