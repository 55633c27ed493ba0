"""Assembles a fragment's kernel from its parts' templates."""

from gingham.base.dtypes import I32, I64, U32
from gingham.base.target import Target
from gingham.graph.fragment import Fragment
from gingham.graph.index import Var
from gingham.kernels import ir
from gingham.kernels.builder import Builder
from gingham.kernels.contract import schedule_contraction
from gingham.kernels.elements import Elements
from gingham.kernels.formats import storage
from gingham.kernels.sweep import schedule_sweep
from gingham.kernels.variant import SPARE_GROUP, Variant

LARGEST_32_BIT = 2**31 - 2**24
"""Leaves room for the indices of items beyond an array's end."""


def generate(fragment: Fragment, target: Target, variant: Variant, checked: bool) -> ir.Kernel:
    """A `checked` kernel counts its own launches, so that a lost one is noticed."""
    large = any(node.size > LARGEST_32_BIT for node in fragment.nodes)
    k = Builder(I64 if large else I32)
    inputs = len(fragment.arguments) - len(fragment.outputs)
    buffers = {
        node: ir.Buffer(f"in{n}" if n < inputs else f"out{n - inputs}", storage(node.dtype), node.size, n >= inputs)
        for n, node in enumerate(fragment.arguments)
    }
    elements = Elements(k, buffers, variant.own)
    schedules = [
        schedule_contraction(part, target, variant)
        if part.contraction
        else schedule_sweep(part, target, variant, packed=len(fragment.parts) > 1)
        for part in fragment.parts
    ]
    groups = sum(schedule.groups for schedule in schedules)
    launched = Var("group", groups + (SPARE_GROUP in variant))
    item = Var("item", schedules[0].group_size)
    if SPARE_GROUP in variant:
        with k.when(k.holds([launched.index - groups])):
            k.keyword("return")
    group = k.define("group", launched.index, groups)
    if checked:
        with k.when(k.holds([group + 1 - groups, 0 - item.index])):
            k.emit(ir.Atomic("add", ir.LAUNCHES, ir.Literal(1, U32)))
    first = 0
    for schedule in schedules:
        with k.below("group", group - first, schedule.groups) as own:
            schedule.emit(elements, own, item.index)
        first += schedule.groups
    elements.report_peak()
    return ir.Kernel(list(buffers.values()), k.locals, launched, item, k.index_dtype, k.body, checked)
