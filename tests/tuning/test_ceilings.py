"""What the profiler holds each kernel to."""

import pytest

from gingham.base.dtypes import BF16, F32
from gingham.graph.lowering.contractions import contract
from gingham.graph.nodes import Graph, Node, Parameter
from gingham.graph.tensor import Tensor
from gingham.runtime.planning import compile_graph
from gingham.tuning import ceilings
from tests.helpers.harness import using_engine


@pytest.mark.slow
@pytest.mark.parametrize(("dtype", "seconds"), [(F32, 8), (BF16, 1)])
def test_a_product_on_matrix_units_has_their_own_ceiling(dtype, seconds, monkeypatch):
    def pretend(execution, launch, _):
        fragment = execution.program.fragment(launch)
        return 1 if fragment.parts[0].narrow_factors else 8 * bool(fragment.parts[0].contraction)

    monkeypatch.setattr(ceilings, "seconds_of", pretend)
    with using_engine("emulated units") as engine:
        found = ceilings.measure_ceilings(engine.device, engine._repairer.equip)
        x = Tensor(Node(Parameter(0), (), dtype, 128 * 128), (1, 128, 128))
        graph = Graph([x.node], [contract(x, x, dtype).node])
        program = compile_graph(graph, "", engine.device.info.target)
    assert found.flops_for(program.fragment(program.launches[0])) == 2 * 1024**3 / seconds
