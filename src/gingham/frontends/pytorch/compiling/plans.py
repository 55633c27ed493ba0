"""What an operation will give, worked out once for each signature.

Torch itself says so, in a rehearsal. Its meta device gives shapes for free, but lets some mistakes pass.
So a small operation is also rehearsed on the CPU, with made-up values. If a rehearsal fails there is no
plan, and the operation runs on the CPU with its real values, where torch raises its own error.
"""

from __future__ import annotations

import dataclasses
import functools
import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from operator import itemgetter
from typing import Any

import torch

from gingham.base.files import digest
from gingham.base.interruptions import is_interruption
from gingham.frontends.pytorch import private
from gingham.frontends.pytorch.compiling.meta_kernels import CORRECTED
from gingham.frontends.pytorch.compiling.signatures import Mark, Operator, Signature
from gingham.frontends.pytorch.compiling.views import is_whole
from gingham.frontends.pytorch.forms import Form, form_for, mapped, parted
from gingham.frontends.pytorch.host import on_one_thread, undisturbed, unseen
from gingham.frontends.pytorch.private import Tensor
from gingham.frontends.pytorch.rules.table import Limit
from gingham.frontends.pytorch.storage import DLPACK_CODES, MOST_AXES, Layout
from gingham.graph.sizes import SMALLEST

LARGEST_ON_CPU = 1 << 16
"""Elements in any operand or result."""
_spare = torch.Generator()
"""A rehearsal must not draw on the script's random numbers."""
OVERWRITING = "copy_", "fill_", "zero_"


@dataclass(eq=False, frozen=True)
class Plan:
    signature: Signature
    operands: list[Layout]
    scalars: list[int]
    """Which of its numbers are not offsets."""
    results: list[Layout | None]
    """The new tensors. None stands for a gradient that was not asked for."""
    pack: Callable[[list[Any]], Any]
    """Arranges them as the operator returns them."""
    writes: Sequence[int] = ()
    """Which of its cells change."""
    guards: int = 0
    """The kinds of value in its tensors for which torch raises an error."""
    limits: Sequence[tuple[int, Limit]] = ()
    """The guards that only ask whether one of its cells is within a range."""
    obstacle: str = ""
    """Why it cannot be recorded."""

    @functools.cached_property
    def operator(self) -> Operator:
        return self.signature[0]

    @property
    def has_only_limits(self) -> bool:
        return len(self.limits) == self.guards

    def written(self, slots: Sequence[int]) -> list[int]:
        """Of a step's slots: the operands that change, and the new tensors."""
        return [*(slots[x] for x in self.writes), *slots[len(self.operands) :]]

    @functools.cached_property
    def key(self) -> str:
        """The same in every process."""
        return digest(repr(self.signature), repr(self.results))

    @functools.cached_property
    def _parts(self) -> tuple[Form, tuple[int, ...]]:
        skeleton, sizes = parted((self.signature, self.results))
        return form_for(skeleton), sizes

    @functools.cached_property
    def form(self) -> Form:
        return self._parts[0]

    @functools.cached_property
    def sizes(self) -> tuple[int, ...]:
        """Those of its signature, those of its results, and the elements in its operands' storages."""
        counts = (max(x.nbytes // x.dtype.itemsize, SMALLEST) for x in self.operands)
        return *self._parts[1], *counts

    @property
    def sizeless(self) -> dict[str, Any]:
        """Those of its attributes that all plans of its form share."""
        names = ["operator", "scalars", "pack", "obstacle", "form", "usual"]
        names += ["ignores_first"] * (self.operator.name not in OVERWRITING)
        names += ["is_mirrored"] * _any_inexact(self._made_and_read()[0])
        return {name: getattr(self, name) for name in names}

    def with_sizes(self, sizes: Sequence[int]) -> Plan:
        """They may be symbolic. Its limits stay as they are."""
        unused = iter(sizes)
        signature, results = mapped((self.signature, self.results), lambda _: next(unused))
        operands = _operands_of(signature)[0]
        return dataclasses.replace(self, signature=signature, operands=operands, results=results)

    @property
    def layouts(self) -> list[Layout]:
        """One for each of a step's slots."""
        return [*self.operands, *filter(None, self.results)]

    @functools.cached_property
    def size(self) -> int:
        """Elements in its largest tensor or storage."""
        return max((x.reach for x in self.layouts), default=0)

    @functools.cached_property
    def ignores_first(self) -> bool:
        """The value of its first cell makes no difference."""
        return self.operator.name in OVERWRITING and is_whole(self.operands[0])

    def _made_and_read(self) -> tuple[list[Layout], list[Layout]]:
        layouts, count = self.layouts, len(self.operands)
        made = [layouts[x] for x in self.written(range(len(layouts)))]
        return made, [] if self.operator.name == "_to_copy" else layouts[self.ignores_first : count]

    @functools.cached_property
    def is_mirrored(self) -> bool:
        """It makes a few integers, which the CPU gives exactly and at little cost."""
        made, read = self._made_and_read()
        if _any_inexact([*made, *read]):
            return False
        sizes = [x.reach for x in made] + [math.prod(x.shape) for x in read if not self.limits]
        return self.operator.is_aten and max(sizes, default=0) <= LARGEST_ON_CPU

    @functools.cached_property
    def is_repeatable(self) -> bool:
        """Recording it looks at no values, and needs no Python to make or return its results."""
        is_plain = all(
            x.dtype in DLPACK_CODES and x.nbytes and len(x.shape) <= MOST_AXES for x in self.layouts
        )
        returns = self.operator.returns and bool(self.results or self.operator.is_in_place)
        return is_plain and returns and not (self.guards or self.is_mirrored)

    @functools.cached_property
    def usual(self) -> tuple[float, float] | None:
        """The scalars to which none of its types gives torch an objection."""
        if not (self.scalars and self.operator.is_aten):
            return None
        dtypes = {x.dtype for x in self.layouts} - {torch.bool}
        floats = {x for x in dtypes if x.is_floating_point or x.is_complex}
        highs = [(torch.finfo if x in floats else torch.iinfo)(x).max for x in dtypes]
        high = min(highs, default=math.inf)
        return -high if floats == dtypes else math.ulp(0), high


def _any_inexact(layouts: Sequence[Layout]) -> bool:
    return any(x.dtype.is_floating_point or x.dtype.is_complex for x in layouts)


def call_with(
    signature: Signature,
    numbers: Iterator[Any],
    tensor: Callable[[Layout, int], Tensor],
    device: str,
    stand_ins: Mapping[str, Callable[..., Any]] | None = None,
) -> Any:
    """Runs torch's own kernel. `tensor` makes an operand from its layout and its offset."""
    operator = signature[0]

    def number(kind: Any) -> Any:
        if kind is Mark.HOST_ARRAY:
            raise RuntimeError("Expected all tensors to be on the same device")
        value = next(numbers)
        return value if isinstance(kind, type) else torch.tensor(value, dtype=kind, device="cpu")

    arguments, options = operator.call_of(signature, lambda x, _: tensor(x, next(numbers)), number)
    if operator.generator is not None:
        arguments = arguments[: operator.generator]
        options[operator.arguments[operator.generator].name] = _spare
    if "device" in options:
        options["device"] = torch.device(device)
    return (stand_ins or {}).get(operator.name, operator.overload)(*arguments, **options)


def _operands_of(signature: Signature) -> tuple[list[Layout], list[int]]:
    """And the places of its scalars."""
    operands: list[Layout] = []
    scalars: list[int] = []
    signature[0].call_of(
        signature,
        lambda x, _: operands.append(x),
        lambda _: scalars.append(len(operands) + len(scalars)),
    )
    return operands, scalars


def rehearse(signature: Signature, numbers: Sequence[Any], on_cpu: bool = True) -> Plan | None:
    operands, scalars = _operands_of(signature)

    def attempt(device: str, fill: int) -> list[Any]:
        """Empty if it fails."""

        def tensor(layout: Layout, _: int) -> Tensor:
            x = torch.empty_strided(layout.shape, layout.strides, dtype=layout.dtype, device=device)
            if device == "cpu":
                x.as_strided([x.untyped_storage().nbytes() // x.itemsize], [1]).fill_(fill)
            return x

        try:
            kernels = CORRECTED if device == "meta" else None
            return [call_with(signature, iter(numbers), tensor, device, kernels)]
        except Exception as error:
            if is_interruption(error):
                raise
            return []

    with undisturbed() if on_cpu else unseen():
        private.prepare_meta_device()
        found = attempt("meta", 0)
        if not on_cpu:
            return _plan(signature, found[0], operands, scalars) if found else None
        sizes = [x.numel() for x in private.tree_leaves(found) if isinstance(x, torch.Tensor)]
        sizes += (Layout.fitting(*x[:3]).nbytes // x.dtype.itemsize for x in operands)
        sizes += (math.prod(x.shape) for x in operands)
        if max(sizes, default=0) <= LARGEST_ON_CPU:
            with on_one_thread():
                found = attempt("cpu", 0) or attempt("cpu", 1)
    return _plan(signature, found[0], operands, scalars) if found else None


def _plan(
    signature: Signature, returned: Any, operands: list[Layout], scalars: list[int]
) -> Plan | None:
    if signature[0].is_in_place or not signature[0].returns:
        returned = ()
    is_single = not isinstance(returned, tuple | list)
    results = [returned] if is_single else list(returned)
    if not all(
        x is None or (isinstance(x, torch.Tensor) and x.layout == torch.strided and not x.is_nested)
        for x in results
    ):
        return None
    layouts = [None if x is None else Layout.of(x) for x in results]
    pack = itemgetter(0) if is_single else tuple if isinstance(returned, tuple) else list
    return Plan(signature, operands, scalars, layouts, pack)
