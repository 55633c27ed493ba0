"""Has XLA's partitioner turn a sharded module into the one program that every device runs."""

from dataclasses import dataclass
from typing import Any

from jaxlib.mlir import ir

from gingham.frontends import jax_private


@dataclass(frozen=True)
class Partitioned:
    module: Any
    replicated_arguments: list[int]
    replicated_results: list[int]


def partition(module: Any, options: bytes) -> Partitioned:
    _call_decompositions(module)
    return Partitioned(*jax_private.partition(module, options))


def _call_decompositions(module: Any) -> None:
    """Else XLA would turn some composites into operations of its own, which StableHLO lacks."""
    composites = []

    def note(op: Any) -> Any:
        if op.name == "stablehlo.composite":
            composites.append(op)
        return ir.WalkResult.ADVANCE

    module.operation.walk(note)
    for op in composites:
        attributes = {x: op.attributes[x] for x in ["sdy.sharding"] if x in op.attributes}
        attributes["callee"] = op.attributes["decomposition"]
        with op.location, ir.InsertionPoint(op):
            types = [x.type for x in op.results]
            call = ir.Operation.create("func.call", types, list(op.operands), attributes)
        for old, new in zip(op.results, call.results, strict=True):
            old.replace_all_uses_with(new)
        op.erase()
