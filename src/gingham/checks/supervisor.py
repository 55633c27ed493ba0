"""Decides how closely each call is watched, and judges it before anyone sees its results.

At most one call is unjudged. Its arguments are kept, so whatever the verdict, it can be run again.
"""

from __future__ import annotations

import contextlib
import functools
import time
import weakref
from collections import deque
from collections.abc import Callable
from typing import TypeVar

import numpy as np

from gingham.base.dtypes import U8, Array
from gingham.base.errors import DeviceError, GinghamError
from gingham.checks import probes
from gingham.checks.audit import LATE, Auditor, History, Inquest, Patrol
from gingham.checks.blame import Cause, Origin
from gingham.checks.budget import Budget
from gingham.checks.containment import contained, is_a_bug, note_failed_check
from gingham.checks.explanation import model_finding
from gingham.checks.mechanic import Mechanic
from gingham.checks.report import FAILED_CHECKS, Report, finding
from gingham.checks.transfers import CheckedCopier, same_bytes
from gingham.devices.driver import Fence
from gingham.graph.location import Location
from gingham.kernels.ir import INFINITY_BITS
from gingham.passes.pipeline import schedule_program
from gingham.runtime.device import Device, Pace
from gingham.runtime.executable import Call, Executable
from gingham.runtime.memory import Allocation
from gingham.runtime.plan import make_plan
from gingham.runtime.runner import LostLaunchError, Runner

R = TypeVar("R", bound=Runner)
EARLY_PATROLS = frozenset({2, 3, 4, 8, 16})
EARLY_SECONDS = 0.05


class Unsupervised:
    """GINGHAM_CHECK=off. Kernels that do not build are still repaired, and old repairs still apply."""

    def __init__(self, device: Device, report: Report) -> None:
        self.device, self.report, self.mechanic = device, report, Mechanic(device, report)
        self.device.copier.method = self.mechanic.repairs.copies
        self.free_runner: Callable[[Call], Runner] = Runner
        self._in_flight: deque[tuple[Call, Fence]] = deque()

    def admit(self, executable: Executable) -> None:
        self.mechanic.equip(executable)

    def distrust(self, executable: Executable) -> None:
        """Has every kernel audited in its next call, if there are checks."""

    def aside(self, errand: Callable[[], None]) -> None:
        """Does something with the device that no result depends on, such as tuning."""
        self.settle()
        contained(errand, self.report)

    def submit(self, call: Call) -> None:
        while len(self._in_flight) > 1:
            self._retire()
        self.free_runner(call).run()
        self._in_flight.append((call, self.device.driver.fence()))

    def _retire(self) -> None:
        self._in_flight[0][1].wait()
        self._in_flight.popleft()

    def fence_for(self, allocation: Allocation) -> Fence | None:
        """What ends the call that makes this allocation, unless that call has been settled."""
        return next((fence for call, fence in self._in_flight if allocation in call.fresh), None)

    def settle(self) -> None:
        """Returns once every submitted call is done, and its results can be trusted."""
        while self._in_flight:
            self._retire()

    def settle_after(self, fence: Fence) -> None:
        """As `settle`, but leaves later calls running."""
        while any(fence is pending for _, pending in self._in_flight):
            self._retire()


class Supervisor(Unsupervised):
    def __init__(self, device: Device, report: Report) -> None:
        super().__init__(device, report)
        self.strict = device.settings.check == "strict"
        self._copier = CheckedCopier(device.driver, self.mechanic.repairs, report, self.strict)
        device.copier = self._copier
        self._histories: weakref.WeakKeyDictionary[Executable, History] = (
            weakref.WeakKeyDictionary()
        )
        self._budget = Budget()
        self._unjudged: tuple[Runner, Fence] | None = None
        self._interrupted = False
        """Work was cut short, so the count of launches means nothing."""
        self._nan_explained = False

    def admit(self, executable: Executable) -> None:
        self.settle()
        for name, location in probes.built_ins_of(executable.plan).items():
            if self.device.foundry and name not in self.mechanic.passed:
                self.aside(functools.partial(self._probe, name, location))
        self._history(executable)

    def aside(self, errand: Callable[[], None]) -> None:
        def uncounted() -> None:
            self._interrupted = True
            errand()

        super().aside(uncounted)
        self.settle()

    def _probe(self, name: str, location: Location | None) -> None:
        graph, inputs = probes.probe(name, location)
        plan = make_plan(schedule_program(graph, self.device.info.target, watch=False))
        call = Executable(f"the test of {name}", plan, self.device).prepare(
            [self.device.upload(x) for x in inputs]
        )
        history, failed = self._history(call.executable), self.report.counts[FAILED_CHECKS]
        self._complete(lambda: Auditor(call, self.mechanic, history))
        if self.report.counts[FAILED_CHECKS] == failed:
            self.mechanic.passed.add(name)

    def _history(self, executable: Executable) -> History:
        """Also brings its kernels up to date with any repair made since its last call."""
        history = self._histories.get(executable) or self._histories.setdefault(
            executable, History()
        )
        if history.revision != self.mechanic.repairs.revision:
            history.unaudited.update(launch.number for launch in self.mechanic.equip(executable))
            history.revision = self.mechanic.repairs.revision
        return history

    def distrust(self, executable: Executable) -> None:
        self._history(executable).unaudited.update(range(len(executable.kernels)))

    def submit(self, call: Call) -> None:
        self.settle()
        history = self._history(call.executable)
        call.number = history.calls = history.calls + 1
        self.report.counts["calls"] += 1
        self._interrupted = True
        if call.number == 1 or self.strict or history.slips:
            runner = self._contained(self._audit, call, history)
        elif history.unaudited or call.number in EARLY_PATROLS or self._budget.seconds > 0:
            runner = self._contained(self._patrol, call, history)
        else:
            runner = self._complete(lambda: self.free_runner(call))
        self._unjudged = runner, self.device.status.request()
        self._interrupted = False

    def _contained(
        self, check: Callable[[Call, History], Runner], call: Call, history: History
    ) -> Runner:
        """If the check breaks, the call is run without it. An error that comes again is the call's."""
        started = time.perf_counter()
        try:
            return check(call, history)
        except Exception as error:
            if not is_a_bug(error):
                raise
            self.device.status.reset()
            runner = self._finished(lambda: Runner(call))
            note_failed_check(error, self.report)
        history.unaudited.clear()
        self._budget.spend(time.perf_counter() - started)
        return runner

    def fence_for(self, allocation: Allocation) -> Fence | None:
        return (
            self._unjudged[1]
            if self._unjudged and allocation in self._unjudged[0].call.fresh
            else None
        )

    def settle_after(self, fence: Fence) -> None:
        if self._unjudged and self._unjudged[1] is fence:
            self.settle()

    def settle(self) -> None:
        if self._unjudged is None:
            if self._interrupted:
                self.device.status.reset()
                self._interrupted = False
            return
        runner, request = self._unjudged
        try:
            self._judge(runner, request)
        except GinghamError as error:
            for result in runner.call.fresh:
                result.error = error
            self._unjudged, self._interrupted = None, True
            raise
        self._unjudged = None

    def _judge(self, runner: Runner, request: Fence) -> None:
        call = runner.call
        if self._interrupted:  # An earlier try was cut short, perhaps in the middle of a replay.
            self.device.status.reset()
            peak = self._finished(lambda: Runner(call)).peak
        else:
            request.wait()
            self._interrupted = True
            reading = self.device.status.collect(request)
            peak = max(reading.peak, runner.peak)
            if reading.lost:
                self._lost_launch(call)
                peak = self._finished(lambda: Runner(call)).peak
        if peak:
            self._non_finite(call, min(peak, INFINITY_BITS + 1))
        self._interrupted = False

    # Running a call until no launch is lost

    def _complete(self, make_runner: Callable[[], R], wait: bool = False) -> R:
        while True:
            runner = make_runner()
            try:
                runner.run()
                if wait:
                    runner.synchronise()
                return runner
            except LostLaunchError:
                self._lost_launch(runner.call)

    def _finished(self, make_runner: Callable[[], R]) -> R:
        return self._complete(make_runner, wait=True)

    def _lost_launch(self, call: Call) -> None:
        name, locations = call.executable.name, _locations(call)
        if self.device.pace == Pace.CONFIRMED:
            note = self._histories[call.executable].unchecked(call.number, "")
            text = (
                f"{self.device.info.name} no longer runs the kernels of {name}. Restart the "
                f"program, or use another device.{note}"
            )
            self.report.add(finding("race", locations, "none", text))
            raise DeviceError(text)
        problem = f"skipped a launch in call {call.number} of {name}, which is being run again"
        self.mechanic.slow_down(Pace(self.device.pace + 1), problem, locations)

    # Audits and patrols

    def _audit(self, call: Call, history: History) -> Runner:
        auditor = self._finished(
            lambda: Auditor(call, self.mechanic, history, self.strict or bool(history.slips))
        )
        self.report.counts["calls audited"] += 1
        if history.last_good == call.number - 1:
            history.last_good = call.number
        return (
            self._rerun(auditor, history) if auditor.first_trials and not history.slips else auditor
        )

    def _patrol(self, call: Call, history: History) -> Runner:
        early = call.number in EARLY_PATROLS
        seconds = EARLY_SECONDS if early else self._budget.seconds
        patrol = self._complete(lambda: Patrol(call, self.mechanic, history, seconds))
        self._budget.spend(0 if early else patrol.spent)
        if patrol.repaired:  # Kernels before the wrong one went unchecked in this call.
            return self._audit(call, history)
        if not (patrol.first_trials or (seconds > 0 and patrol.round_complete)):
            return patrol
        history.cursor = 0
        with self._budget.spending(free=early):
            return self._rerun(patrol, history)

    def _rerun(self, earlier: Runner, history: History) -> Runner:
        """Runs are repeatable bit for bit, so any difference between two is a race."""
        call = earlier.call
        if earlier.count_lost():
            self._lost_launch(call)
            earlier = self._finished(lambda: Runner(call))
        expected = self._results(call)
        while True:
            for allocation in (*call.fresh, *call.executable.scratch):
                self.device.driver.fill(allocation.buffer, 0xFF, 0, allocation.capacity)
            runner = self._finished(lambda: Runner(call))
            if all(map(same_bytes, expected, self._results(call))):
                return runner
            if self.device.pace > Pace.FREE:
                return self._unrepeatable(call, history, "gave different results in two runs of")
            problem = f"gave different results in two runs of call {call.number} of {call.executable.name}"
            self.mechanic.slow_down(
                Pace.SERIAL, problem, _locations(call), history.unchecked(call.number, LATE)
            )
            self._finished(lambda: Auditor(call, self.mechanic, history))
            expected = self._results(call)

    def _unrepeatable(self, call: Call, history: History, problem: str) -> Runner:
        history.slips[-1] += 1
        text = (
            f"{self.device.info.name} {problem} call {call.number} of "
            f"{call.executable.name}. From now on every "
            f"call of it is audited, which is slow.{history.unchecked(call.number, LATE)}"
        )
        self.report.add(finding("race", _locations(call), "audit every call", text))
        return self._audit(call, history)

    def _results(self, call: Call) -> list[Array]:
        held = {x.slot: x for x in call.executable.plan.results}.values()
        return [self.device.download(call.table[x.slot], x.dtype, x.size).view(U8) for x in held]

    # The sentinel

    def _non_finite(self, call: Call, peak: int) -> None:
        """Replays the call under audit. Once that has explained this much, replays draw on the budget."""
        history = self._histories[call.executable]
        known = peak <= history.explained_peak
        if known and not self.strict and self._budget.seconds <= 0:
            return
        with self._budget.spending(free=not known):
            if self._contained(self._inquest, call, history).peak:
                history.explained_peak = max(history.explained_peak, peak)

    def _inquest(self, call: Call, history: History) -> Runner:
        inquest = self._finished(lambda: Inquest(call, self.mechanic, history, self.strict))
        self.report.counts["calls replayed"] += 1
        if not inquest.peak and not inquest.repaired:
            self._unrepeatable(call, history, "gave a NaN or an infinity that a replay did not, in")
        elif inquest.peak and (origin := inquest.origin):
            if not self._follows_from_an_earlier_finding(inquest, origin):
                self.report.add(model_finding(call, origin))
            self._nan_explained |= inquest.peak > INFINITY_BITS
        return inquest

    def _follows_from_an_earlier_finding(self, inquest: Inquest, origin: Origin) -> bool:
        """Once a NaN has reached the weights, or a copy has been damaged, what comes of it is no news."""
        findings = self.report.findings
        if origin.cause != Cause.GIVEN:
            return inquest.given_non_finite and any(x.blame == "model" for x in findings)
        if self._nan_explained:
            return True
        plan = inquest.executable.plan
        if origin.holder and origin.holder.slot < plan.arguments:
            # The NaN may be the work of an upload that went unchecked.
            size = plan.parameters[origin.holder.slot].nbytes
            with contextlib.suppress(MemoryError):
                self._copier.check_next_upload(size)
                self.device.upload(np.zeros(size, U8))
        return any(x.details.get("unchecked_copies") for x in findings)


def _locations(call: Call) -> list[Location]:
    return [
        x for launch in call.executable.plan.launches[:3] for x in launch.fragment.locations()[:1]
    ]
