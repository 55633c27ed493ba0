"""Assembles a fragment's kernel from its parts' templates.

Each part gets a template and a range of the launch's groups, so one launch can do several small
jobs. A group finds its part by its number, does that work, and returns.
"""

from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Protocol

from gingham.base.dtypes import F16, F64, I32, I64, U32
from gingham.base.target import FAR, LARGEST_32_BIT, Target, power_of_two_below
from gingham.graph.fragment import Fragment, Part
from gingham.graph.index import Index, Var
from gingham.graph.nodes import Node
from gingham.graph.sizes import assume_at_most, is_symbolic, typical
from gingham.kernels import ir
from gingham.kernels.attention import schedule_attention
from gingham.kernels.bitonic import schedule_sort
from gingham.kernels.builder import Builder
from gingham.kernels.contract import schedule_contraction
from gingham.kernels.cooperative import schedule_on_units
from gingham.kernels.elements import Elements
from gingham.kernels.formats import storage
from gingham.kernels.generic import LiftedConstants
from gingham.kernels.legalise import legalise
from gingham.kernels.rough_math import ROUGH
from gingham.kernels.segmented import schedule_scatter
from gingham.kernels.sizing import SizesFromTable
from gingham.kernels.substitution import schedule_substitution
from gingham.kernels.sweep import GROUP, schedule_sweep
from gingham.kernels.variant import Variant, Workaround
from gingham.passes.bundling import bindings, room_for_buffers

PACKED_GROUP = 64
"""That of the tiles that suit small products."""


class KernelSchedule(Protocol):
    """A template, with its choices made for one part."""

    @property
    def groups(self) -> int: ...

    @property
    def group_size(self) -> int: ...

    def emit(self, elements: Elements, group: Index, item: Index) -> None: ...


SOLITARY: dict[str, Callable[[Part, Target, Variant], KernelSchedule | None]] = {
    "contract": schedule_on_units,
    "attention": schedule_attention,
    "scatter": schedule_scatter,
    "sort": schedule_sort,
    "solve": schedule_substitution,
    "cholesky": schedule_substitution,
}
"""The kinds of part that may have a kernel to themselves. None leaves one to the general templates."""


def generate(fragment: Fragment, target: Target, variant: Variant, checked: bool) -> ir.Kernel:
    """A `checked` kernel counts its own launches, so that a lost one is noticed."""
    converts = converts_float16(fragment, target) and Workaround.NO_FLOAT16 not in variant
    k = Builder(
        I64 if _is_large(fragment) else I32, converts_float16=converts, rolled=target.unit.is_tight
    )
    inputs = len(fragment.arguments) - len(fragment.outputs)
    buffers = {
        node: ir.Buffer(
            f"in{n}" if n < inputs else f"out{n - inputs}",
            storage(node.dtype),
            typical(node.size),
            n >= inputs,
        )
        for n, node in enumerate(fragment.arguments)
    }
    elements = Elements(
        k, buffers, variant.own | target.dialect.lacking, ROUGH.keys() - variant.own
    )
    schedules = _schedules(fragment, target, variant)
    groups = sum(schedule.groups for schedule in schedules)
    launched = Var("group", groups + (Workaround.SPARE_GROUP in variant))
    item = Var("item", schedules[0].group_size)
    # One recording of a launch serves a range of sizes, with groups for the largest.
    present = Var("group", LARGEST_32_BIT) if is_symbolic(groups) else launched
    if has_spares := is_symbolic(groups) or Workaround.SPARE_GROUP in variant:
        with k.when(k.holds([present.index - groups])):
            k.keyword("return")
    group = k.define("group", present.index, groups)
    first = 0
    for schedule in schedules:
        with k.below("group", group - first, schedule.groups) as own:
            schedule.emit(elements, own, item.index)
            elements.report_peak()
            if k.release_locals() and (len(schedules) > 1 or has_spares or fragment.size_table):
                # PoCL takes the branches after a conditional barrier to be the same for all items,
                # unless another barrier follows them.
                k.keyword("barrier")
            first += schedule.groups
            if first != groups:
                k.keyword("return")
    if checked:  # At the start, this made NVIDIA's compiler slow large products by a tenth.
        with k.when(k.holds([group + 1 - groups, 0 - item.index])):
            k.emit(ir.Atomic("add", ir.LAUNCHES, ir.Literal(1, U32)))
    kernel = ir.Kernel(
        list(buffers.values()),
        list(k.locals.values()),
        launched,
        item,
        k.index_dtype,
        k.body,
        checked,
        subgroup=k.subgroup,
    )
    if table := fragment.size_table:
        kernel = SizesFromTable(kernel, buffers[table]).rewritten()
    if variant.generic and k.index_dtype == I32:
        kernel = LiftedConstants(kernel).rewritten()
    return legalise(kernel, target, Workaround.NO_OPTIMISATION not in variant)


def _schedules(fragment: Fragment, target: Target, variant: Variant) -> Sequence[KernelSchedule]:
    """The parts of one kernel have groups of one size, and share local memory of the same type."""
    schedule = SOLITARY.get(fragment.parts[0].kind)
    if plan := schedule and schedule(fragment.parts[0], target, variant):
        assert len(fragment.parts) == 1
        return [plan]
    size, for_tiles = None, target
    if len(fragment.parts) > 1:
        dtypes = {part.contraction.dtype for part in fragment.parts if part.contraction}
        size = power_of_two_below(min(PACKED_GROUP if dtypes else GROUP, target.group_size))
        # A quarter is left for the sweeps.
        for_tiles = replace(target, local_bytes=target.local_bytes * 3 // 4 // max(len(dtypes), 1))
    return [
        schedule_contraction(part, for_tiles, variant, size)
        if part.contraction
        else schedule_sweep(part, target, variant, size)
        for part in fragment.parts
    ]


def converts_float16(fragment: Fragment, target: Target) -> bool:
    """Whether the device's own conversions serve it.

    They may change a NaN's bits, which a bitcast would show, and their settings may bind float64 too.
    """
    dtypes = {node.dtype for node in fragment.nodes}
    return (
        target.dialect.float16
        and dtypes & {F16, F64} == {F16}
        and all(name != "bitcast" for name, _ in fragment.operations())
    )


def obstacle(fragment: Fragment, target: Target) -> tuple[Node, str] | None:
    """A node for which no kernel can be made, and what the device would need."""
    dialect = target.dialect
    for node in fragment.nodes:
        if node.dtype == F64 and not target.float64:
            return node, "float64"
    if not dialect.int64 and _is_large(fragment):
        return fragment.outputs[0], "64-bit addressing"
    if bindings(fragment.arguments, target) > room_for_buffers(target):
        return fragment.outputs[0], "room for so many bindings"
    return None


def _is_large(fragment: Fragment) -> bool:
    return max(map(typical, fragment.reaches)) > LARGEST_32_BIT


def assume_within_limits(fragment: Fragment, target: Target) -> None:
    """Its kernel addresses memory as its typical sizes need."""
    for reach in () if _is_large(fragment) else fragment.reaches:
        assume_at_most(reach, LARGEST_32_BIT)
    for nbytes in (node.nbytes for node in fragment.arguments):
        assume_at_most(
            nbytes, target.dialect.bindings_for(typical(nbytes)) * target.dialect.binding_bytes
        )
        if typical(nbytes) < FAR:
            assume_at_most(nbytes, FAR - 1)
