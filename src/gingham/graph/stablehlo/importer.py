"""Walks a StableHLO module, inlining its functions, and builds one graph."""

import functools
import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from gingham.base.errors import UnsupportedError
from gingham.graph.location import Location, current_location
from gingham.graph.nodes import Graph, Node, Parameter
from gingham.graph.stablehlo import mlir
from gingham.graph.stablehlo.rules import RULES, USE_THE_CPU, Operation
from gingham.graph.tensor import Tensor

CALLEES = {"func.call": "callee", "stablehlo.composite": "decomposition"}


@dataclass(frozen=True)
class Module:
    name: str
    graph: Graph
    result_types: list[mlir.TensorType]
    donated: list[int]
    """The arguments that the caller gives up."""


class _LocatedError(UnsupportedError):
    """Already names its operation, so enclosing ones leave it alone."""


def import_module(module: Any) -> Module:
    functions = {
        op.attributes["sym_name"].value: op.operation
        for op in module.body.operations
        if op.operation.name == "func.func"
    }
    main, here = functions["main"], current_location()
    entry = main.regions[0].blocks[0]
    try:
        types = [mlir.tensor_type(argument) for argument in entry.arguments]
    except UnsupportedError as error:
        raise UnsupportedError(f"Cannot run the {here}: {error}.") from None
    arguments = [
        Tensor(Node(Parameter(number), (), dtype, math.prod(shape), here), shape)
        for number, (shape, dtype) in enumerate(types)
    ]
    results = _Importer(functions).run(entry, {}, here, *arguments)
    attributes = module.operation.attributes
    return Module(
        attributes["sym_name"].value if "sym_name" in attributes else "main",
        Graph([x.node for x in arguments], [x.node for x in results]),
        [(x.shape, x.dtype) for x in results],
        _donated(main),
    )


def _donated(main: Any) -> list[int]:
    marks = main.attributes["arg_attrs"] if "arg_attrs" in main.attributes else []
    return [n for n, m in enumerate(marks) if "tf.aliasing_output" in m or "jax.buffer_donor" in m]


class _Importer:
    def __init__(self, functions: dict[str, Any]) -> None:
        self.functions = functions

    def run(
        self, block: Any, values: dict[Any, Tensor], caller: Location, *arguments: Tensor
    ) -> Sequence[Tensor]:
        """The results of a block. `values` holds those of the enclosing blocks, and gains its own."""
        values.update(zip(block.arguments, arguments, strict=True))
        *body, terminator = (view.operation for view in block.operations)
        for op in body:
            operands = [values[operand] for operand in op.operands]
            values.update(zip(op.results, self._lower(op, operands, values, caller), strict=True))
        return [values[operand] for operand in terminator.operands]

    def _lower(
        self, op: Any, operands: list[Tensor], values: dict[Any, Tensor], caller: Location
    ) -> Sequence[Tensor]:
        if op.name in CALLEES:
            callee = self.functions[op.attributes[CALLEES[op.name]].value].regions[0].blocks[0]
            return self.run(callee, {}, Location("call", op.location, caller), *operands)
        location = Location(op.name.removeprefix("stablehlo."), op.location, caller)
        regions = [functools.partial(self.run, r.blocks[0], values, caller) for r in op.regions]
        try:
            if location.op not in RULES:
                raise UnsupportedError(f"gingham does not have this operation. {USE_THE_CPU}")
            lowered = RULES[location.op](Operation(op, [*regions]), *operands)
        except _LocatedError:
            raise
        except UnsupportedError as error:
            raise _LocatedError(f"Cannot run {location}: {error}.") from None
        results = [lowered] if isinstance(lowered, Tensor) else lowered
        _stamp([x.node for x in results], location)
        return results


def _stamp(unmarked: list[Node], location: Location) -> None:
    """Gives a location to the nodes that a rule has just made, so that lowerings need not."""
    while unmarked:
        node = unmarked.pop()
        if node.location is None:
            node.location = location
            unmarked += node.operands
            for region in node.regions:
                unmarked += region.results
