"""Measures what the device reaches at best: on a large matrix product, and on a large copy."""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from gingham.base.dtypes import F32
from gingham.base.target import power_of_two_below
from gingham.graph.lowering.contractions import contract
from gingham.graph.nodes import Graph, Node, Parameter
from gingham.graph.tensor import Tensor
from gingham.runtime.device import Device
from gingham.runtime.executable import Executable
from gingham.runtime.executor import Execution
from gingham.runtime.planning import compile_graph
from gingham.tuning.timing import seconds_of


class Ceilings(NamedTuple):
    flops: float
    bandwidth: float


def measure_ceilings(device: Device, equip: Callable[[Executable], None]) -> Ceilings:
    target = device.info.target

    def seconds(argument: Tensor, result: Tensor) -> float:
        program = compile_graph(
            Graph([argument.node], [result.node]), "ceiling", target, watch=False
        )
        equip(executable := Executable(program, device))
        values = np.random.default_rng(0).random(argument.size, np.float32)
        execution = Execution(executable.prepare([device.upload(values)]))
        launches = zip(program.launches, executable.kernels, strict=True)
        return max(sum(seconds_of(execution, x, kernel) for x, kernel in launches if kernel), 1e-9)

    side = 4096 if target.gpu and target.units >= 32 else 1024
    square = Tensor(Node(Parameter(0), (), F32, side * side), (1, side, side))
    nbytes = power_of_two_below(min(256 << 20, target.buffer_bytes // 2, target.memory_bytes // 16))
    flat = Tensor(Node(Parameter(0), (), F32, nbytes // 4), (nbytes // 4,))
    product = seconds(square, contract(square, square.transpose(0, 2, 1), F32))
    return Ceilings(2 * side**3 / product, 2 * nbytes / seconds(flat, -flat))
