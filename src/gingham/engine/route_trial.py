"""The small program that a route must run. It has a kernel of each usual kind, and may be repaired."""

import pickle
import sys

import numpy as np

from gingham.base.dtypes import F32
from gingham.base.errors import OutOfMemoryError
from gingham.base.settings import Settings
from gingham.devices.driver import DeviceInfo
from gingham.engine.engine import Engine, open_driver
from gingham.engine.routes import RouteOutcome
from gingham.graph.lowering.contractions import contract
from gingham.graph.lowering.reductions import reduce_with
from gingham.graph.nodes import Graph, Node, Parameter
from gingham.graph.tensor import Tensor
from gingham.runtime.report import Report

SIDE = 48


def works(info: DeviceInfo, settings: Settings) -> bool:
    engine = Engine(settings, open_driver(info, settings), Report(None))
    x = Tensor(Node(Parameter(0), (), F32, SIDE * SIDE), (1, SIDE, SIDE))
    product = contract(x, x, F32)
    result = product + reduce_with("add", product, [0, 1, 2]).broadcast(product.shape, [])
    executable = engine.compile(Graph([x.node], [result.node]), "the trial")
    values = np.random.default_rng(0).integers(-3, 4, (SIDE, SIDE)).astype(F32)
    (actual,) = engine.call(executable, [engine.upload(values)])
    expected = values @ values.T + (values @ values.T).sum()
    return np.array_equal(engine.fetch(actual, F32, result.size), expected.ravel())


if __name__ == "__main__":
    try:
        sys.exit(RouteOutcome.PASSED if works(*pickle.load(sys.stdin.buffer)) else 1)
    except (MemoryError, OutOfMemoryError, KeyboardInterrupt):
        sys.exit(RouteOutcome.UNDECIDED)
