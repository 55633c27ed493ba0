"""Measures what the device reaches at best: on a large matrix product of each kind, and on a large copy."""

from collections.abc import Callable, Mapping
from typing import NamedTuple

import numpy as np

from gingham.base.dtypes import BF16, F16, F32, DType
from gingham.base.target import power_of_two_below
from gingham.graph.fragment import Fragment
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
    on_units: Mapping[str, float]
    """The flops of matrix units, by the name of their factors' type."""

    def flops_for(self, fragment: Fragment) -> float:
        factors = fragment.parts[0].narrow_factors
        return self.flops if factors is None else self.on_units.get(factors.name, self.flops)


def measure_ceilings(device: Device, equip: Callable[[Executable], None]) -> Ceilings:
    target = device.info.target

    def seconds(argument: Tensor, result: Tensor) -> float:
        program = compile_graph(
            Graph([argument.node], [result.node]), "ceiling", target, watch=False
        )
        equip(executable := Executable(program, device))
        values = np.random.default_rng(0).random(argument.size, np.float32).astype(argument.dtype)
        execution = Execution(executable.prepare([device.upload(values)]))
        launches = zip(program.launches, executable.kernels, strict=True)
        return max(sum(seconds_of(execution, x, kernel) for x, kernel in launches if kernel), 1e-9)

    def flops(dtype: DType) -> float:
        side = 4096 if target.gpu and target.units >= 32 else 1024
        square = Tensor(Node(Parameter(0), (), dtype, side * side), (1, side, side))
        return 2 * side**3 / seconds(square, contract(square, square.transpose(0, 2, 1), dtype))

    nbytes = power_of_two_below(min(256 << 20, target.buffer_bytes // 2, target.memory_bytes // 16))
    flat = Tensor(Node(Parameter(0), (), F32, nbytes // 4), (nbytes // 4,))
    on_units = {x.name: flops(x) for x in (F16, BF16) if target.dialect.unit_for(x.name)}
    return Ceilings(flops(F32), 2 * nbytes / seconds(flat, -flat), on_units)
