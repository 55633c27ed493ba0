"""The templates for sums over scores that are never stored.

A group takes a block of rows and goes through their terms, a tile at a time. For each tile it multiplies the
queries by the keys, works out the weights, and then either combines those or multiplies them by the values.
In a gradient, other arrays play these three parts. `tiles` has what the templates share.
"""

from gingham.base.target import Target
from gingham.graph.fragment import Part
from gingham.kernels.attention.in_registers import schedule_in_registers
from gingham.kernels.attention.on_lanes import schedule_on_lanes
from gingham.kernels.attention.on_units import schedule_on_units
from gingham.kernels.attention.tiles import Tiling
from gingham.kernels.variant import Variant, Workaround


def schedule_attention(part: Part, target: Target, variant: Variant) -> Tiling | None:
    """None leaves it to the general templates, in which an item computes each score alone."""
    if Workaround.NO_BARRIERS in variant:
        return None
    templates = schedule_in_registers, schedule_on_units, schedule_on_lanes
    return next(filter(None, (x(part, target, variant) for x in templates)), None)
