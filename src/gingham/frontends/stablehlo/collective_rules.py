"""StableHLO's collectives, in a module that has been partitioned."""

from collections.abc import Callable

import numpy as np

from gingham.base.errors import UnsupportedError
from gingham.frontends.stablehlo import mlir
from gingham.frontends.stablehlo.rules import Operation, Rule
from gingham.graph.lowering import collectives
from gingham.graph.lowering.complex import Number, from_parts, parts
from gingham.graph.tensor import Tensor


def _groups(op: Operation) -> collectives.Groups:
    """Without a channel, groups are of replicas, and every device belongs to the only one."""
    everyone = list(range(op.devices))
    if op.devices == 1 or "channel_handle" not in op:
        return [[device] for device in everyone]
    of_devices = "use_global_device_ids" in op or op.raw.name.endswith(("all_to_all", "broadcast"))
    groups = (of_devices and mlir.replica_groups(op.raw)) or [everyone]
    if any(-1 in group for group in groups):
        raise UnsupportedError("its groups of devices differ in size. Use groups of one size")
    return groups


def _moving(move: Callable[[Operation, Tensor], Tensor]) -> Rule:
    return lambda op, *operands: from_parts(
        [move(op, x) for x in parts(operands)], (x.dtype for x in operands)
    )


def _all_reduce(op: Operation, *operands: Number) -> list[Number]:
    groups = _groups(op)
    totals = (collectives.all_reduce(parts([x]), groups, op.regions[0]) for x in operands)
    return from_parts([x for total in totals for x in total], (x.dtype for x in operands))


def _reduce_scatter(op: Operation, x: Number) -> list[Number]:
    axis = op.integer("scatter_dimension")
    total = collectives.reduce_scatter(parts([x]), axis, _groups(op), op.regions[0])
    return from_parts(total, [x.dtype])


def _all_to_all(op: Operation, x: Tensor) -> Tensor:
    axes = op.integer("split_dimension"), op.integer("concat_dimension")
    return collectives.all_to_all(x, *axes, _groups(op))


def _permute(op: Operation, x: Tensor) -> Tensor:
    pairs = np.reshape(op.integers("source_target_pairs"), (-1, 2)).tolist()
    sources = {target: source for source, target in pairs}
    return collectives.permute(x, sources, op.devices)


def _broadcast(op: Operation, x: Tensor) -> Tensor:
    sources = {device: group[0] for group in _groups(op) for device in group}
    return collectives.permute(x, sources, op.devices)


COLLECTIVE_RULES: dict[str, Rule] = {
    "all_reduce": _all_reduce,
    "reduce_scatter": _reduce_scatter,
    "all_gather": _moving(
        lambda op, x: collectives.all_gather(x, op.integer("all_gather_dim"), _groups(op))
    ),
    "all_to_all": _moving(_all_to_all),
    "collective_permute": _moving(_permute),
    "collective_broadcast": _moving(_broadcast),
    "partition_id": lambda op: op.device_number,
}
