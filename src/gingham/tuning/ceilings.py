"""Measures what the device reaches at best: on a large matrix product, and on a large copy."""

from typing import NamedTuple

import numpy as np

from gingham.base.dtypes import F32
from gingham.base.target import power_of_two_below
from gingham.checks.mechanic import Mechanic
from gingham.graph.lowering.contractions import contract
from gingham.graph.nodes import Graph, Node, Parameter
from gingham.graph.tensor import Tensor
from gingham.passes.pipeline import schedule_program
from gingham.runtime.executable import Executable
from gingham.runtime.plan import make_plan
from gingham.runtime.runner import Runner
from gingham.tuning.timing import seconds_of


class Ceilings(NamedTuple):
    flops: float
    bandwidth: float


def measure_ceilings(mechanic: Mechanic) -> Ceilings:
    target = mechanic.device.info.target
    side = 4096 if target.gpu and target.units >= 32 else 1024
    square = Tensor(Node(Parameter(0), (), F32, side * side), (1, side, side))
    size = (
        power_of_two_below(min(256 << 20, target.buffer_bytes // 2, target.memory_bytes // 16)) // 4
    )
    flat = Tensor(Node(Parameter(0), (), F32, size), (size,))
    product = _seconds(mechanic, square, contract(square, square.transpose(0, 2, 1), F32))
    return Ceilings(2 * side**3 / product, 8 * size / _seconds(mechanic, flat, -flat))


def _seconds(mechanic: Mechanic, argument: Tensor, result: Tensor) -> float:
    device = mechanic.device
    plan = make_plan(
        schedule_program(Graph([argument.node], [result.node]), device.info.target, watch=False)
    )
    mechanic.equip(executable := Executable("ceiling", plan, device))
    runner = Runner(
        executable.prepare(
            [device.upload(np.random.default_rng(0).random(argument.size, np.float32))]
        )
    )
    total = 0.0
    for launch in plan.launches:
        if kernel := executable.kernels[launch.number]:
            total += seconds_of(runner, launch, kernel)
    return max(total, 1e-9)
