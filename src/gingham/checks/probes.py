"""Small programs that try a built-in over its whole range, before the first kernel that uses it.

An audit sees only the values of the call at hand. A function that is wrong for others would go on
to give finite, wrong results until the patrol came by.
"""

import numpy as np

from gingham.base.dtypes import F32, Array
from gingham.graph.location import Location
from gingham.graph.nodes import Elementwise, Graph, Node, Parameter
from gingham.runtime.program import Program

SIZES = (1 << 15, 4099)
"""The first is done with vectors and the second without: they are different functions to a driver."""
ARITY = {"power": 2, "atan2": 2, "remainder": 2, "fma": 3}
SPECIAL = (0.0, -0.0, 1.0, -1.0, 2.0, 0.5, np.inf, -np.inf, np.nan)


def first_use(program: Program, built_in: str) -> Location | None:
    launch = next(x for x in program.launches if built_in in x.kernel.built_ins)
    return next(x.location for name, x in program.fragment(launch).operations() if name == built_in)


def probe(name: str, location: Location | None) -> tuple[Graph, list[Array]]:
    random = np.random.default_rng(0)
    arity = ARITY.get(name, 1)
    inputs = [spread(size, random) for size in SIZES for _ in range(arity)]
    parameters = [Node(Parameter(number), (), F32, x.size) for number, x in enumerate(inputs)]
    results = [
        Node(Elementwise(name), parameters[n * arity : (n + 1) * arity], F32, size, location)
        for n, size in enumerate(SIZES)
    ]
    return Graph(parameters, results), inputs


def spread(size: int, random: np.random.Generator) -> Array:
    """Every magnitude and both signs, thickest where training works, and the special values."""
    reach = random.choice([4, 8, 24, 126], size)
    values = np.exp2(reach * random.uniform(-1, 1, size)) * random.choice([1, 1, -1], size)
    return np.where(random.random(size) < 0.02, random.choice(SPECIAL, size), values).astype(F32)
