"""A plan bound to a device: a prebuilt list of launches, and the buffers that never change."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, field

from gingham.base.dtypes import Array
from gingham.devices.driver import Buffer, Start
from gingham.runtime.building import Kernel
from gingham.runtime.device import Device
from gingham.runtime.memory import Allocation, capacity_for
from gingham.runtime.plan import Launch, Plan, Slot

OPERATIONS_PER_BYTE = 16
"""About what a GPU could have computed while it moves one."""


class Executable:
    def __init__(self, name: str, plan: Plan, device: Device) -> None:
        self.name, self.plan, self.device = name, plan, device
        if largest := plan.largest:
            device.pool.require_fits(
                capacity_for(largest.nbytes), f"The result of {largest.location}"
            )
        self.kernels: list[Kernel | None] = [None] * len(plan.launches)
        """None where the host does the work."""
        self.starts: list[Start | None] = [None] * len(plan.launches)
        self.intermediates: set[Slot] = set()
        """Results that only the next part of the user's program sees. An infinity there is no news."""
        self._constants = {slot: device.upload(values) for slot, values in plan.constants.items()}
        self.scratch: list[Allocation] = []
        self._resident: list[Buffer] | None = None

    @property
    def bytes_needed(self) -> int:
        return sum(self.plan.scratch) + sum(self.plan.fresh)

    def install(self, launch: Launch, kernel: Kernel | None) -> None:
        self.kernels[launch.number], self.starts[launch.number] = kernel, None

    def bind(self, launch: Launch, kernel: Kernel, table: Sequence[Buffer]) -> Start:
        assert self.device.foundry
        slots = dict(enumerate(launch.arguments))
        moving = {number: slot for number, slot in slots.items() if self.plan.moves(slot)}
        fixed = {number: table[slot] for number, slot in slots.items() if number not in moving}
        if kernel.entry.status:
            fixed[len(slots)] = self.device.status.buffer
        name, group_size = kernel.entry[:2]
        work = launch.fragment.arithmetic + OPERATIONS_PER_BYTE * launch.fragment.traffic
        return self.device.foundry.driver.bind(
            kernel.program, name, kernel.groups, group_size, fixed, moving, work
        )

    def release_scratch(self) -> None:
        self.scratch, self._resident = [], None
        self.starts[:] = [None] * len(self.starts)

    def prepare(self, arguments: Sequence[Allocation]) -> Call:
        plan, take = self.plan, self.device.pool.take
        if self._resident is None:
            self.scratch = self.device.pool.borrow(plan.scratch)
            self._resident = [
                (self._constants.get(slot) or self.scratch[plan.scratch_of[slot]]).buffer
                for slot in range(plan.arguments + len(plan.fresh), plan.slots)
            ]
        moving = [*arguments, *map(take, plan.fresh)]
        count = len(moving)
        results = [
            moving[x.slot] if x.slot < count else self._constants[x.slot] for x in plan.results
        ]
        return Call(self, moving, [x.buffer for x in moving] + self._resident, results)


@dataclass(eq=False)
class Call:
    """Arguments are never written, donated or not, so a call can be run again."""

    executable: Executable
    allocations: list[Allocation]
    table: list[Buffer]
    results: list[Allocation]
    number: int = 0
    host_results: dict[tuple[int, bytes], Sequence[Array]] = field(default_factory=dict)
    """By turn and by arguments, so that a callback fires once however often the call is replayed."""

    @property
    def fresh(self) -> list[Allocation]:
        return self.allocations[self.executable.plan.arguments :]
