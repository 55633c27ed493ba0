"""Reads a part's addresses, to find how neighbouring items can take neighbouring memory."""

from collections import Counter

from gingham.base.target import Target
from gingham.graph.access import footprint
from gingham.graph.fragment import Part, in_place
from gingham.graph.index import Quotient, Remainder, Var
from gingham.graph.nodes import Reduce, Scatter
from gingham.graph.sizes import gcd, typical
from gingham.kernels.builder import for_all_lanes, lane, lane_of

PATCH = 16
"""The side of the square that neighbouring items take of a transpose."""


def turn_of(part: Part) -> int:
    """The step between results that read neighbours in most of the input, if patches fit it."""
    row, steps = part.axes.row, Counter[int]()
    if any(in_place(node) or position != row.index for node, position in part.members):
        return 0
    for node, address, _ in footprint(part.members).accesses:
        # The digit of the position that moves the address by one.
        atom = next((x for x, factor in address.terms.items() if factor == 1), None)
        atom = atom.dividend.sole_atom if isinstance(atom, Remainder) else atom
        steps[atom.divisor if isinstance(atom, Quotient) else 0] += typical(node.size)
    step = max(steps, key=steps.__getitem__, default=0)
    fits = step and step % PATCH == row.extent % (step * PATCH) == 0
    return step if fits and 2 * steps[step] >= typical(row.extent) else 0


def best_lanes(part: Part, axis: Var, lanes: int, target: Target) -> int:
    """The widest vectors along `axis` that take no branch by lane and mostly load in one piece."""
    _, _, row, _, term = part.axes
    reads = []
    for node, position in part.members:
        if isinstance(node.op, Reduce):
            reads += [(x, x.aligned(row.index * term.extent + term.index)) for x in node.operands]
        elif isinstance(node.op, Scatter):
            reads.append((node.operands[2], position))
            lanes = gcd(lanes, node.op.width)
        else:
            reads.append((node.operands[1] if in_place(node) else node, position))
    found = footprint(reads)
    while lanes > 1:
        if axis.extent % lanes == 0:
            vector = {axis: Var("vector", axis.extent // lanes).index * lanes + lane(lanes).index}
            tests = (for_all_lanes(x.substitute(vector)) for x in found.conditions)
            branches = any(map(lane_of, tests)) or any(
                lane_of(x.substitute(vector)) for x in found.starts
            )
            sizes = [0, 0]
            for node, address, _ in found.accesses:
                sizes[address.substitute(vector).stride(lane(lanes)) in (0, 1)] += typical(
                    node.size
                )
            if not branches and (sizes[True] >= sizes[False] or not target.gpu):
                break
        lanes //= 2
    return lanes
