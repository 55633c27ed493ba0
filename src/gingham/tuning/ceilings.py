"""Measures what the device reaches at best: on a large matrix product, and on a large copy."""

from typing import NamedTuple

import numpy as np

from gingham.base.dtypes import F32
from gingham.base.target import power_of_two_below
from gingham.checks.repairer import Repairer
from gingham.graph.lowering.contractions import contract
from gingham.graph.nodes import Graph, Node, Parameter
from gingham.graph.tensor import Tensor
from gingham.runtime.executable import Executable
from gingham.runtime.executor import Execution
from gingham.runtime.planning import compile_graph
from gingham.tuning.timing import seconds_of


class Ceilings(NamedTuple):
    flops: float
    bandwidth: float


def measure_ceilings(repairer: Repairer) -> Ceilings:
    target = repairer.device.info.target
    side = 4096 if target.gpu and target.units >= 32 else 1024
    square = Tensor(Node(Parameter(0), (), F32, side * side), (1, side, side))
    size = (
        power_of_two_below(min(256 << 20, target.buffer_bytes // 2, target.memory_bytes // 16)) // 4
    )
    flat = Tensor(Node(Parameter(0), (), F32, size), (size,))
    product = _seconds(repairer, square, contract(square, square.transpose(0, 2, 1), F32))
    return Ceilings(2 * side**3 / product, 8 * size / _seconds(repairer, flat, -flat))


def _seconds(repairer: Repairer, argument: Tensor, result: Tensor) -> float:
    device, graph = repairer.device, Graph([argument.node], [result.node])
    executable = Executable(
        compile_graph(graph, "ceiling", device.info.target, watch=False), device
    )
    repairer.loader.equip(executable, repairer.mend_build)
    values = np.random.default_rng(0).random(argument.size, np.float32)
    execution = Execution(executable.prepare([device.upload(values)]))
    launches = zip(executable.program.launches, executable.kernels, strict=True)
    return max(sum(seconds_of(execution, x, kernel) for x, kernel in launches if kernel), 1e-9)
