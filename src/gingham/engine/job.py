"""The devices of all the processes in a job, and the messages between them."""

from __future__ import annotations

import atexit
import queue
import socket
import sys
import time
from collections.abc import Callable, Mapping, Sequence
from typing import TYPE_CHECKING, Any

from gingham.base.errors import DeviceError, SettingError

if TYPE_CHECKING:
    from gingham.devices.driver import DeviceInfo

FAREWELL = 0
"""The tag of a process's last message. Every other tag names a pair of devices."""
LONGEST_NAP = 1e-3


class Job:
    """One process. Devices are numbered through the job, in the order of their processes."""

    def __init__(self, devices: int = 1) -> None:
        self.process = self.turn = 0
        """`turn` counts the earlier processes on this machine."""
        self.owners = [0] * devices

    @property
    def own(self) -> list[int]:
        return [device for device, owner in enumerate(self.owners) if owner == self.process]

    def take_turn(self, turn: int) -> None:
        self.turn = turn

    def name_of(self, info: DeviceInfo) -> str:
        return info.label


class MPIJob(Job):
    def __init__(self, devices: int, process: int, processes: int) -> None:
        try:
            from mpi4py import MPI
            from mpi4py.util import pkl5
        except (ImportError, RuntimeError) as error:
            raise SettingError(
                f"Several processes need MPI ({str(error).splitlines()[0]}). Install an MPI "
                "library, and gingham[mpi]."
            ) from None
        if MPI.COMM_WORLD.size != processes:
            raise SettingError(
                f"jax.distributed has {processes} processes, and MPI has {MPI.COMM_WORLD.size}. "
                f"Start them all with `mpirun -n {processes}`."
            )
        self._status: Any = MPI.Status
        self._world: Any = pkl5.Intracomm(MPI.COMM_WORLD.Split(key=process))
        members = self._world.allgather((devices, socket.gethostname()))
        self.process = process
        self.turn = [machine for _, machine in members[:process]].count(members[process][1])
        self.owners = [n for n, (count, _) in enumerate(members) for _ in range(count)]
        self._others = [n for n in range(processes) if n != process]
        self._farewells: list[Any] = []
        atexit.register(self._leave)

    def name_of(self, info: DeviceInfo) -> str:
        return f"process {self.process}, {info.label}"

    def _tag(self, source: int, target: int) -> int:
        return 1 + source * len(self.owners) + target

    def send(self, source: int, target: int, message: object) -> Any:
        if self._farewells:
            raise DeviceError(
                "This process left the job after an error. Restart from a checkpoint."
            )
        return self._world.isend(message, self.owners[target], self._tag(source, target))

    def receive(self, source: int, target: int, wait: Callable[[Callable[[], bool]], None]) -> Any:
        owner, tag = self.owners[source], self._tag(source, target)
        wait(lambda: self._world.iprobe(owner, FAREWELL) or self._world.iprobe(owner, tag))
        if not self._world.iprobe(owner, tag):
            raise DeviceError(
                f"Process {owner} has left the job, while process {self.process} still needs it. "
                "Its own messages say why. Restart from a checkpoint."
            )
        return self._world.recv(None, owner, tag)

    def say_farewell(self) -> None:
        """So that nobody waits for this process any longer."""
        self._farewells = self._farewells or [
            self._world.isend(None, other, FAREWELL) for other in self._others
        ]

    def _leave(self) -> None:
        """An uncaught exception ends every process, wherever the others are waiting."""
        if hasattr(sys, "last_value"):
            sys.stdout.flush()
            self._world.Abort(1)
        self.say_farewell()
        for other in self._others:
            status = self._status()
            while status.tag != FAREWELL:
                _poll(lambda: self._world.iprobe(other))  # noqa: B023
                self._world.recv(None, other, status=status)


def _poll(done: Callable[[], bool]) -> None:
    """MPI's own waits spin, on cores that a CPU driver or the checks need."""
    started = time.perf_counter()
    while not done():
        time.sleep(min((time.perf_counter() - started) / 32, LONGEST_NAP))


class AbandonedError(Exception):
    """Another of this process's devices has failed, and its error is the one to show."""


class Mailbox:
    """Carries the messages of one call, between devices that are known by their places in it."""

    def __init__(self, job: Job, devices: Sequence[int]) -> None:
        self.job, self.devices, self._abandoned = job, devices, False
        self.own = [n for n, device in enumerate(devices) if job.owners[device] == job.process]
        self._boxes: dict[tuple[int, int], queue.SimpleQueue[Any]] = {
            (source, target): queue.SimpleQueue() for source in self.own for target in self.own
        }

    def swap(
        self, place: int, subject: str, outgoing: Mapping[int, object], sources: Sequence[int]
    ) -> dict[int, Any]:
        """Sends one message to each target, and waits for one from each source."""
        job, here, sending = self.job, self.devices[place], []
        for target, content in outgoing.items():
            if target in self.own:
                self._boxes[place, target].put((subject, content))
            elif isinstance(job, MPIJob):
                sending.append(job.send(here, self.devices[target], (subject, content)))
        received = {}
        for source in sources:
            if source not in self.own and isinstance(job, MPIJob):
                message = job.receive(self.devices[source], here, self._wait)
            elif (message := self._boxes[source, place].get()) is None:
                raise AbandonedError
            if message[0] != subject:
                raise DeviceError(
                    f"Device {here} is at {subject}, but device {self.devices[source]} is at "
                    f"{message[0]}. Every process must run the same programs in the same order."
                )
            received[source] = message[1]
        while not (self._abandoned or all(request.test()[0] for request in sending)):
            time.sleep(0)  # A large message moves only while its sender is inside MPI.
        return received

    def _wait(self, done: Callable[[], bool]) -> None:
        _poll(lambda: self._abandoned or done())
        if self._abandoned:
            raise AbandonedError

    def abandon(self) -> None:
        """Releases all who wait for a message of this call."""
        self._abandoned = True
        for box in self._boxes.values():
            box.put(None)
        if isinstance(self.job, MPIJob) and len(self.own) < len(self.devices):
            self.job.say_farewell()
