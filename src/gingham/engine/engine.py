"""One device, and everything that a front end does with it. Any thread may call."""

from __future__ import annotations

import atexit
import contextlib
import functools
import threading
import weakref
from collections.abc import Callable, Sequence
from typing import Any, Concatenate, ParamSpec, TypeVar, TypeVarTuple

import numpy as np

from gingham.base.dtypes import Array, DType
from gingham.base.errors import DeviceError, GinghamError, OutOfMemoryError
from gingham.base.forks import claim_drivers, is_forked
from gingham.base.garbage import uncollected
from gingham.base.messages import say
from gingham.base.settings import Settings
from gingham.checks.containment import contained
from gingham.checks.reliability import Reliability
from gingham.checks.repairer import Repairer
from gingham.checks.supervisor import Supervisor
from gingham.checks.transfers import CheckedCopier
from gingham.devices import discovery
from gingham.devices.capacity import with_limit
from gingham.devices.driver import DeviceInfo, Driver, KernelDriver
from gingham.devices.host import HOST
from gingham.engine.observer import Observer
from gingham.graph.nodes import Graph
from gingham.runtime.batch_size import batch_advice
from gingham.runtime.device import Copier, Device
from gingham.runtime.dispatcher import Dispatcher
from gingham.runtime.executable import Call, Executable, HostResults
from gingham.runtime.loader import Loader
from gingham.runtime.memory import Allocation
from gingham.runtime.planning import compile_graph
from gingham.runtime.program import Program
from gingham.runtime.program_cache import ProgramCache
from gingham.runtime.repairs import HOW_TO_FORGET, Repairs
from gingham.runtime.report import Report
from gingham.tuning.ceilings import measure_ceilings
from gingham.tuning.profiler import Profiler
from gingham.tuning.tuner import Tuner

P = ParamSpec("P")
T = TypeVar("T")
Ts = TypeVarTuple("Ts")
MUCH_SCRATCH = 32 << 20


def _exclusive(method: Callable[Concatenate[Engine, P], T]) -> Callable[Concatenate[Engine, P], T]:
    @functools.wraps(method)
    def locked(self: Engine, /, *arguments: P.args, **options: P.kwargs) -> T:
        claim_drivers()
        with self.lock:
            return method(self, *arguments, **options)

    return locked


class Engine:
    def __init__(
        self,
        settings: Settings,
        driver: Driver,
        report: Report,
        observer: Observer | None = None,
        on_host: Callable[[str], None] | None = None,
    ) -> None:
        self.lock, self._calling = threading.RLock(), False
        self.report, self.observer = report, observer or Observer()
        repairs = Repairs(settings.cache_dir, driver.info)
        if settings.check != "off" and (dropped := repairs.drop_stale()):
            say(
                f"trying {driver.info.name} again without these slow repairs: {', '.join(dropped)}."
            )
        self.reliability = Reliability(driver.info, report, settings.check == "twice")
        copier = (
            Copier(driver, repairs.copies)
            if settings.check == "off"
            else CheckedCopier(driver, repairs, self.reliability, settings.check == "strict")
        )
        self.device = Device(driver, settings, repairs, copier, report)
        self.programs = ProgramCache(self.device.quota, driver.info.target)
        self.loader = Loader(self.device, on_host)
        self._repairer = Repairer(
            self.device, self.loader, self.reliability, self.observer.found_fault
        )
        self._tuner = Tuner(self.loader, settings.tune)
        self._profiler = (
            Profiler(driver) if settings.profile and isinstance(driver, KernelDriver) else None
        )
        queue = self._profiler.queue if self._profiler else None
        self.dispatcher: Dispatcher[Any] = (
            Supervisor(self.device, self._repairer, copier, queue)
            if isinstance(copier, CheckedCopier)
            else Dispatcher(self.device, driver.fence, queue)
        )
        self._executables: weakref.WeakSet[Executable] = weakref.WeakSet()
        self._untuned: weakref.WeakSet[Executable] = weakref.WeakSet()
        if remembered := repairs.summary():
            say(
                f"{driver.info.name} starts with the repairs from earlier runs: "
                f"{', '.join(remembered)}. {HOW_TO_FORGET}"
            )
        report.add_device(driver.info, remembered)
        if self._profiler:
            # Not at exit, when the card may be full, and Python 3.12.0 to 3.12.2 start no thread.
            self._ceilings = measure_ceilings(self.device, self._repairer.equip)
            self.device.pool.release_idle()
        atexit.register(self._close_at_exit)

    def compile(self, graph: Graph, name: str, intermediates: Sequence[int] = ()) -> Executable:
        return self.load(compile_graph(graph, name, self.device.info.target), intermediates)

    def expect_many_kernels(self) -> None:
        """Lets the workers start while a large program goes through the passes."""
        if self.device.kernel_cache:
            self.device.kernel_cache.workers.muster()

    def load(self, program: Program, intermediates: Sequence[int] = ()) -> Executable:
        """One program serves every device that has the target which it was compiled for."""
        self.admit(executable := self.begin_loading(program, intermediates))
        return executable

    @_exclusive
    @uncollected()
    def begin_loading(
        self, program: Program, intermediates: Sequence[int] = (), reads_early: bool = False
    ) -> Executable:
        """Its kernels are built meanwhile. It must be admitted before its first call."""
        constants = sum(values.nbytes for values in program.constants.values())
        make = functools.partial(Executable, program, self.device, intermediates, reads_early)
        try:
            executable = self._with_room(constants, make)
        except OutOfMemoryError as error:
            if program.is_general:
                raise
            arguments = sum(x.nbytes for x in program.parameters)
            raise self._with_advice(error, program, arguments) from None
        self._executables.add(executable)
        self._repairer.avoid_crashes(program)
        self.loader.order(program)
        return executable

    @_exclusive
    @uncollected()
    def admit(self, executable: Executable) -> None:
        equip = functools.partial(self._repairer.equip, executable)
        self._with_room(executable.bytes_needed, self.dispatcher.admit, executable, equip)
        if self._tuner.seconds > 0:
            self._untuned.add(executable)
        executable.is_admitted = True

    def _tune(self, call: Call) -> None:
        self._untuned.remove(call.executable)
        self.dispatcher.aside(lambda: contained(lambda: self._tuner.tune(call), self.report))
        self._repairer.equip(call.executable)

    def call(self, executable: Executable, arguments: Sequence[Allocation]) -> list[Allocation]:
        """Returns at once. The results are judged before they can be read."""
        claim_drivers()
        _require_trusted(arguments)
        with self.lock:
            if self._calling:
                raise GinghamError(
                    "A callback cannot compute on gingham. Use NumPy there, or arrays on JAX's CPU."
                )
            try:
                self._calling = True
                results = self._with_room(
                    executable.bytes_needed, self._submit, executable, arguments, {}
                )
            except OutOfMemoryError as error:
                raise self._with_advice(error, executable.program_for(arguments)) from None
            finally:
                self._calling = False
            self.observer.called(self, executable, arguments, results)
        return results

    def _submit(
        self, executable: Executable, arguments: Sequence[Allocation], host_results: HostResults
    ) -> list[Allocation]:
        """A second try has the first's `host_results`, so that no callback fires again."""
        self.dispatcher.make_room()
        if executable.revision != self.device.repairs.revision:
            self.dispatcher.settle()
            self._repairer.equip(executable)
        if executable.program.is_general and (growth := executable.growth_for(arguments[-1].sizes)):
            self._make_way(growth)
        call = executable.prepare(arguments)
        call.host_results = host_results
        if self._tuner.seconds > 0 and executable in self._untuned:
            self._tune(call)
        self.dispatcher.submit(call)
        return call.results

    def _make_way(self, growth: int) -> None:
        """For larger scratch. Other programs give up the old, and will share the new."""
        self.dispatcher.settle()
        if growth > max(MUCH_SCRATCH, (pool := self.device.pool).reserved // 16):
            self.dispatcher.conclude()
            idle = pool.idle
            for executable in self._executables:
                executable.release_scratch()
            pool.release_idle(down_to=pool.in_use + idle)

    @_exclusive
    def call_under_audit(
        self, executable: Executable, arguments: Sequence[Allocation]
    ) -> list[Allocation]:
        self.dispatcher.distrust(executable)
        return self.call(executable, arguments)

    @_exclusive
    def stands_audit(
        self, executable: Executable, arguments: Sequence[Allocation], results: Sequence[Allocation]
    ) -> bool:
        """Whether an earlier call gives the same results under audit. Callbacks are not repeated."""
        if executable.program.calls_host:
            return True
        again = self.call_under_audit(executable, arguments)
        return all(
            self.fetch(old, x.dtype, x.size).tobytes() == self.fetch(new, x.dtype, x.size).tobytes()
            for x, old, new in zip(
                executable.program_for(arguments).results, results, again, strict=True
            )
        )

    # Copies and waits leave the lock free: Keras feeds one step while it reads the last one's loss.

    def upload(self, values: Array) -> Allocation:
        claim_drivers()
        return self._with_room(values.nbytes, self.device.upload, values)

    def upload_sizes(self, sizes: tuple[int, ...]) -> Allocation:
        """A general program's last argument."""
        claim_drivers()
        return self._with_room(0, self.device.upload_sizes, sizes)

    def download(self, allocation: Allocation, into: Array) -> None:
        self.wait(allocation)
        self._with_room(into.nbytes, self.device.copier.read, allocation.buffer, into)

    def fetch(self, allocation: Allocation, dtype: DType, size: int) -> Array:
        self.download(allocation, values := np.empty(size, dtype))
        return values

    def download_early(self, allocation: Allocation, into: Array) -> None:
        """As `download`, but may leave the rest of its call running. No replay can then begin meanwhile."""
        claim_drivers()
        with self.lock:
            if self._with_room(into.nbytes, self._await_milestone, allocation):
                return self._with_room(
                    into.nbytes, self.device.copier.read, allocation.buffer, into
                )
        self.download(allocation, into)

    def _await_milestone(self, allocation: Allocation) -> bool:
        if milestone := self.dispatcher.milestone_for(allocation):
            milestone.wait()
        return milestone is not None and self.dispatcher.is_sound_up_to(milestone, allocation)

    def wait(self, allocation: Allocation) -> None:
        claim_drivers()
        self._with_room(allocation.capacity, self._await_judgement, allocation)
        _require_trusted([allocation])

    def _await_judgement(self, allocation: Allocation) -> None:
        with self.lock:
            fence = self.dispatcher.fence_for(allocation)
        if fence:
            fence.wait()
            with self.lock:
                self.dispatcher.settle_after(fence)

    @_exclusive
    def settle(self) -> None:
        """Returns once all calls so far are judged, and all that the checks have found is reported."""
        self._with_room(0, self.dispatcher.conclude)

    @_exclusive
    def release_scratch(self) -> None:
        """Gives the pool back all that programs can do without between calls."""
        self.dispatcher.conclude()
        self.device.driver.finish()
        self.dispatcher.yield_memory()
        for executable in self._executables:
            executable.release_scratch()

    def _with_room(self, needed: int, action: Callable[[*Ts], T], *arguments: *Ts) -> T:
        """If memory runs out, frees all that programs can do without and tries once more."""
        for _ in (1, 2):
            try:
                return action(*arguments)
            except MemoryError:
                # Nothing is freed in here, since the traceback holds the buffers that must go.
                self.device.has_stray_work = True
            except BaseException:
                self.device.has_stray_work = True
                raise
            with self.lock, contextlib.suppress(MemoryError):
                self.device.pool.release_idle()  # Work that is already queued may lack room too.
                self.release_scratch()
                self.device.pool.release_idle()
                if self.device.kernel_cache:  # A build process holds some too.
                    self.device.kernel_cache.workers.close()
        doubled = self.device.settings.check == "twice"
        raise self.device.pool.shortage(needed, " GINGHAM_CHECK=twice needs it twice." * doubled)

    def _with_advice(
        self, error: OutOfMemoryError, program: Program, arguments: int = 0
    ) -> OutOfMemoryError:
        """`arguments` are the bytes that a call will bring along."""
        pool, copies = self.device.pool, 1 + (self.device.settings.check == "twice")
        room = (pool.ceiling - max(pool.in_use, arguments)) // copies
        return OutOfMemoryError(f"{error}{batch_advice(program, room, pool.target.buffer_bytes)}")

    def _close_at_exit(self) -> None:
        if not is_forked():  # The workers, the journal and the report are the parent's.
            self.close()

    @_exclusive
    def close(self) -> None:
        atexit.unregister(self._close_at_exit)
        with contextlib.suppress(GinghamError, MemoryError):  # It has been reported as a finding.
            if not self.device.driver.waiter.is_stuck():
                self.dispatcher.conclude()
                if self._profiler and (path := self.device.settings.profile):
                    self._profiler.finish(path, self._ceilings)
        self.device.journal.close()
        if self.device.kernel_cache:
            self.device.kernel_cache.files.mention_unused()
            self.device.kernel_cache.workers.close()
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
    info = info if info == HOST else with_limit(info, settings)
    driver = discovery.open_driver(info, timed=bool(settings.profile or settings.tune))
    driver.guard()
    return driver


def _require_trusted(allocations: Sequence[Allocation]) -> None:
    for allocation in allocations:
        if allocation.error:
            if not isinstance(allocation.error, GinghamError):
                raise allocation.error  # The interruption that stopped its call.
            raise DeviceError(f"This array comes from a call that failed. {allocation.error}")
