"""One device, and everything that a front end does with it. Any thread may call."""

from __future__ import annotations

import atexit
import contextlib
import functools
import threading
import weakref
from collections.abc import Callable, Sequence
from typing import Concatenate, ParamSpec, TypeVar

import numpy as np

from gingham.base.dtypes import Array, DType
from gingham.base.errors import DeviceError, GinghamError
from gingham.base.forks import claim_drivers, is_forked
from gingham.base.messages import say
from gingham.base.settings import Settings
from gingham.checks.report import Report
from gingham.checks.supervisor import Supervisor, Unsupervised
from gingham.devices import discovery
from gingham.devices.driver import DeviceInfo, Driver
from gingham.devices.host import HOST
from gingham.engine.watcher import Watcher
from gingham.graph.nodes import Graph
from gingham.passes.pipeline import schedule_program
from gingham.runtime.device import Device
from gingham.runtime.executable import Executable
from gingham.runtime.memory import Allocation
from gingham.runtime.plan import Plan, make_plan
from gingham.tuning.ceilings import measure_ceilings
from gingham.tuning.profiler import Profiler
from gingham.tuning.tuner import TunedTiles, Tuner

P = ParamSpec("P")
T = TypeVar("T")


def _exclusive(method: Callable[Concatenate[Engine, P], T]) -> Callable[Concatenate[Engine, P], T]:
    @functools.wraps(method)
    def locked(self: Engine, /, *arguments: P.args, **options: P.kwargs) -> T:
        claim_drivers()
        with self.lock:
            return method(self, *arguments, **options)

    return locked


class Engine:
    def __init__(
        self, settings: Settings, driver: Driver, report: Report, watcher: Watcher | None = None
    ) -> None:
        self.lock = threading.RLock()
        self.device = Device(driver, settings)
        info = self.device.info
        self._calling = False
        self.report, self.watcher = report, watcher or Watcher()
        self.supervisor = (Supervisor if self.device.checked else Unsupervised)(
            self.device, self.report
        )
        self._executables: weakref.WeakSet[Executable] = weakref.WeakSet()
        self._untuned: weakref.WeakSet[Executable] = weakref.WeakSet()
        mechanic, foundry = self.supervisor.mechanic, self.device.foundry
        mechanic.on_fault = self.watcher.found_fault
        mechanic.tiles = tiles = TunedTiles(self.device)
        self._tuner = Tuner(mechanic, tiles, settings.tune)
        self._profiler = Profiler(foundry.driver) if foundry and settings.profile else None
        if self._profiler:
            self.supervisor.free_runner = self._profiler.runner
        if remembered := mechanic.repairs.summary():
            say(f"{info.name} starts with the repairs from earlier runs: {', '.join(remembered)}.")
        self.report.add_device(info, remembered)
        atexit.register(self._close_at_exit)

    def compile(self, graph: Graph, name: str) -> Executable:
        return self.load(self.plan(graph), name)

    def plan(self, graph: Graph) -> Plan:
        """It serves every device that has the same target."""
        return make_plan(schedule_program(graph, self.device.info.target))

    @_exclusive
    def load(self, plan: Plan, name: str) -> Executable:
        constants = sum(values.nbytes for values in plan.constants.values())
        executable = self._with_room(lambda: Executable(name, plan, self.device), lambda: constants)
        self._executables.add(executable)
        self.supervisor.admit(executable)
        if self._tuner.seconds > 0:
            self._untuned.add(executable)
        return executable

    @_exclusive
    def call(self, executable: Executable, arguments: Sequence[Allocation]) -> list[Allocation]:
        """Returns at once. The results are judged before they can be read or used."""

        def submit() -> list[Allocation]:
            call = executable.prepare(arguments)
            if self._untuned and executable in self._untuned:
                self._untuned.remove(executable)
                self.supervisor.aside(lambda: self._tuner.tune(call))
            self.supervisor.submit(call)
            return call.results

        _require_trusted(arguments)
        if self._calling:
            raise GinghamError(
                "A callback cannot compute on gingham. Use NumPy there, or arrays on JAX's CPU."
            )
        try:
            self._calling = True
            results = self._with_room(submit, lambda: executable.bytes_needed)
        finally:
            self._calling = False
        self.watcher.called(self, executable, arguments, results)
        return results

    @_exclusive
    def distrust(self, executable: Executable) -> None:
        """Has every kernel audited in its next call."""
        self.supervisor.distrust(executable)

    @_exclusive
    def stands_audit(
        self, executable: Executable, arguments: Sequence[Allocation], results: Sequence[Allocation]
    ) -> bool:
        """Whether an earlier call gives the same results under audit. Callbacks are not repeated."""
        if executable.plan.calls_host:
            return True
        self.distrust(executable)
        again = self.call(executable, arguments)
        return all(
            self.fetch(old, x.dtype, x.size).tobytes() == self.fetch(new, x.dtype, x.size).tobytes()
            for x, old, new in zip(executable.plan.results, results, again, strict=True)
        )

    # Copies and waits leave the lock free: Keras feeds one step while it reads the last one's loss.

    def upload(self, values: Array) -> Allocation:
        claim_drivers()
        return self._with_room(lambda: self.device.upload(values), lambda: values.nbytes)

    def download(self, allocation: Allocation, into: Array) -> None:
        self.wait(allocation)
        self.device.copier.read(allocation.buffer, into)

    def fetch(self, allocation: Allocation, dtype: DType, size: int) -> Array:
        self.download(allocation, values := np.empty(size, dtype))
        return values

    def wait(self, allocation: Allocation) -> None:
        claim_drivers()
        with self.lock:
            fence = self.supervisor.fence_for(allocation)
        if fence:
            fence.wait()
            with self.lock:
                self.supervisor.settle_after(fence)
        _require_trusted([allocation])

    @_exclusive
    def settle(self) -> None:
        self.supervisor.settle()

    def _with_room(self, action: Callable[[], T], needed: Callable[[], int]) -> T:
        """If memory runs out, frees all that programs can do without and tries once more."""
        for _ in range(2):
            try:
                return action()
            except MemoryError:
                pass  # Its traceback holds the buffers that must go.
            except BaseException:
                # Work already queued must end before its buffers can be given to anyone else.
                with contextlib.suppress(GinghamError):
                    self.device.driver.finish()
                raise
            with self.lock:
                self.supervisor.settle()
                self.device.driver.finish()
                for executable in self._executables:
                    executable.release_scratch()
                self.device.pool.release_idle()
        raise self.device.pool.shortage(needed())

    def _close_at_exit(self) -> None:
        if not is_forked():  # The workers, the journal and the report are the parent's.
            self.close()

    @_exclusive
    def close(self) -> None:
        atexit.unregister(self._close_at_exit)
        with contextlib.suppress(GinghamError):  # It has been reported as a finding.
            self.supervisor.settle()
            if self._profiler and self.device.settings.profile:
                self._profiler.finish(
                    self.device.settings.profile, measure_ceilings(self.supervisor.mechanic)
                )
        self.supervisor.mechanic.journal.close()
        if self.device.foundry:
            self.device.foundry.mention_unused_edits()
            self.device.foundry.close()
        self.report.write()


def open_driver(info: DeviceInfo, settings: Settings) -> Driver:
    if info == HOST and settings.host == "never":
        raise DeviceError(
            f"There is no device, and GINGHAM_HOST=never. {discovery.INSTALL_A_DRIVER}."
        )
    if info == HOST and not settings.device:
        say(
            f"there is no device, so everything runs on the host, slowly. {discovery.INSTALL_A_DRIVER}."
        )
    return discovery.open_driver(info, timed=bool(settings.profile or settings.tune))


def _require_trusted(allocations: Sequence[Allocation]) -> None:
    for allocation in allocations:
        if allocation.error:
            if not isinstance(allocation.error, GinghamError):
                raise allocation.error  # The interruption that stopped its call.
            raise DeviceError(f"This array comes from a call that failed. {allocation.error}")
