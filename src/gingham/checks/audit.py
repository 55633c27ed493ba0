"""Runs a call with some or all of its kernels on trial, and has the wrong ones repaired."""

from __future__ import annotations

import time
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, field

import numpy as np

from gingham.base.dtypes import is_float
from gingham.checks import blame, sampling
from gingham.checks.blame import Evidence, Origin, Origins
from gingham.checks.containment import is_a_bug, note_failed_check
from gingham.checks.mechanic import Mechanic
from gingham.checks.report import finding
from gingham.checks.trial import Failure, Staging, Trial
from gingham.graph.fragment import in_place
from gingham.graph.location import Argument
from gingham.runtime.building import Kernel
from gingham.runtime.device import Pace
from gingham.runtime.executable import Call
from gingham.runtime.plan import Held, HostStep, Launch, Step
from gingham.runtime.runner import Runner

# The reference's work, in operations on single elements. Each takes a few nanoseconds.
WORK_PER_CALL = 100_000_000
MOST_WORK_PER_KERNEL = 16_000_000
LEAST_WORK_PER_KERNEL = 1_000_000
FAMILIAR_WORK = 150_000

_random = np.random.default_rng(0)


@dataclass
class History:
    """What is known about one program."""

    calls: int = 0
    last_good: int = 0
    """The latest call that was audited throughout, with none unchecked before it."""
    unaudited: set[int] = field(default_factory=set)
    """Launches whose present kernels have not been on trial."""
    slips: Counter[int] = field(default_factory=Counter)
    """How often each launch was wrong once and then right. Any at all keeps the program audited."""
    revision: int = -1
    cursor: int = 0
    """The patrol's next launch."""
    explained_peak: int = 0

    def unchecked(self, call: int, consequence: str) -> str:
        if call <= self.last_good + 1:
            return ""
        span = (
            f"Calls {self.last_good + 1} to {call - 1} were"
            if call > self.last_good + 2
            else f"Call {call - 1} was"
        )
        return f" {span} not fully checked{consequence}; call {self.last_good} is the last known to be good."


LATE = ", and any wrong results there cannot be undone"


def allowance(launches: Sequence[Launch], total: int) -> int:
    """The work for each kernel, such that small kernels leave what they do not need to large ones."""
    needs = sorted(sum(map(sampling.work, launch.fragment.parts)) for launch in launches)
    for served, need in enumerate(needs):
        if need * (len(needs) - served) > total:
            return min(
                max(total // (len(needs) - served), LEAST_WORK_PER_KERNEL), MOST_WORK_PER_KERNEL
            )
        total -= need
    return MOST_WORK_PER_KERNEL


class Auditor(Runner):
    """Tries every kernel. In a loop, that is on the first two trips and the last, unless `every_trip`."""

    def __init__(
        self, call: Call, mechanic: Mechanic, history: History, every_trip: bool = False
    ) -> None:
        super().__init__(call)
        self.mechanic, self.history, self.every_trip = mechanic, history, every_trip
        self.staging = Staging()
        self.notable_trip = True
        self.first_trials = self.repaired = 0
        self.lenient = not every_trip and call.number == 1
        """Kernels that have passed before, in this run or an earlier one, get a smaller sample."""
        self._allowed = 0

    def run(self) -> None:
        self.staging.reserve(self.device.driver, self.executable.plan.launches)
        super().run()
        self.staging = Staging()

    def wants(self, launch: Launch) -> bool:
        return self.notable_trip or self.every_trip or launch.number in self.history.unaudited

    def allowed_work(self) -> int:
        self._allowed = self._allowed or allowance(self._distinct(), WORK_PER_CALL)
        return self._allowed if self.notable_trip else LEAST_WORK_PER_KERNEL

    def _distinct(self) -> Sequence[Launch]:
        launches = self.executable.plan.launches
        return list({x.fragment.key: x for x in launches}.values()) if self.lenient else launches

    def run_trip(self, steps: Sequence[Step], trip: int, trips: int | None) -> None:
        outer = self.notable_trip
        # Where the end is not known in advance, ever rarer trips stand in for the last.
        self.notable_trip = outer and (
            trip < 2 or (trip == trips - 1 if trips else trip.bit_count() == 1)
        )
        self.run_steps(steps)
        self.notable_trip = outer

    def launch(self, launch: Launch) -> None:
        if self.executable.kernels[launch.number] and self.wants(launch):
            self.examine(launch)
        else:
            super().launch(launch)

    def trial(self, launch: Launch, familiar: bool = False) -> Trial:
        self.synchronise()
        allowed = FAMILIAR_WORK if familiar else self.allowed_work()
        return Trial(self, launch, allowed, self.staging, self.mechanic.journal, _random, familiar)

    def examine(self, launch: Launch) -> Trial:
        history, kernel = self.history, self.executable.kernels[launch.number]
        passed = self.mechanic.passed
        familiar = bool(kernel and self.lenient and kernel.source in passed)
        trial = self.trial(launch, familiar)
        self.mechanic.report.counts["kernels audited"] += 1
        self.first_trials += launch.number in history.unaudited
        failure = None
        try:
            failure = trial.attempt(kernel) if kernel else None
            if kernel and failure:
                self.repaired += 1
                kernel = self._mend(trial, kernel, failure)
            elif kernel and self.notable_trip and not familiar:
                passed.add(kernel.source)
        except Exception as error:
            if not is_a_bug(error):
                raise
            self.status.reset()
            if failure:  # It stays convicted, so the host does its work in every call.
                history.slips[launch.number], kernel = 2, None
            elif kernel and trial.run(kernel):
                raise
            note_failed_check(error, self.mechanic.report)
        history.unaudited.discard(launch.number)
        if kernel is None:
            trial.restore()
            self.run_on_host(launch)
        self.peak = max(self.peak, trial.peak if kernel else 0)
        if trial.lost_launches:
            self.mechanic.slow_down(
                Pace.CONFIRMED,
                "skips launches even when each is awaited",
                launch.fragment.locations(),
            )
        return trial

    def _mend(self, trial: Trial, kernel: Kernel, failure: Failure) -> Kernel | None:
        launch, history = trial.launch, self.history
        note = history.unchecked(self.call.number, LATE)
        locations = launch.fragment.locations()
        # A kernel that slips twice may owe its good runs to luck, so it must pass several times.
        runs = 3 if history.slips[launch.number] else 1
        if history.slips[launch.number] < 2 and not trial.attempt(kernel, again=True):
            history.slips[launch.number] += 1
            text = (
                f"on {self.device.info.name}, the kernel for {locations[0]} "
                f"{failure.text}, but was right when run again. "
                f"From now on every call of {self.executable.name} is audited, which is slow.{note}"
            )
            self.mechanic.report.add(
                finding("race", locations, "audit every call", text, **failure.details)
            )
            return kernel

        def works(candidate: Kernel) -> bool:
            return not any(trial.attempt(candidate, again=True) for _ in range(runs))

        if history.slips[launch.number] and not kernel.has_barriers:
            if any(not trial.attempt(kernel, again=True) for _ in range(runs)):
                return kernel
        found = self.mechanic.repair("wrong-result", launch.fragment, kernel, failure, works, note)
        history.slips.pop(launch.number, None)
        history.unaudited.update(x.number for x in self.mechanic.equip(self.executable))
        kernel_now = self.executable.kernels[launch.number] if found else None
        # The search may have ended on a candidate that failed, and left its results behind.
        if kernel_now and (failure_now := trial.attempt(kernel_now)):
            return self._mend(trial, kernel_now, failure_now)
        return kernel_now


class Patrol(Auditor):
    """Tries kernels that are new, and the next few in rotation while its time lasts."""

    def __init__(self, call: Call, mechanic: Mechanic, history: History, seconds: float) -> None:
        super().__init__(call, mechanic, history)
        self.seconds, self.spent = seconds, 0.0
        self._skip = self.history.cursor
        self._seen = 0

    run = Runner.run

    def wants(self, launch: Launch) -> bool:
        """The rotation counts launches as they happen, so it reaches every trip of a loop."""
        self._seen += 1
        due = self._seen > self._skip and self.spent < self.seconds
        if due:
            self.history.cursor = self._seen
        return due or launch.number in self.history.unaudited

    def allowed_work(self) -> int:
        return LEAST_WORK_PER_KERNEL

    def examine(self, launch: Launch) -> Trial:
        self.synchronise()
        started = time.perf_counter()
        trial = super().examine(launch)
        self.spent += time.perf_counter() - started
        return trial

    @property
    def round_complete(self) -> bool:
        return self.history.cursor >= self._seen


class Inquest(Auditor):
    """An audit that also keeps track of where each NaN and infinity came from."""

    def __init__(
        self, call: Call, mechanic: Mechanic, history: History, every_trip: bool = False
    ) -> None:
        super().__init__(call, mechanic, history, every_trip)
        self.lenient = False
        self._origins: dict[int, Origins] = {}
        """By the identity of the buffer, since loops move buffers between slots."""
        self._last: dict[int, list[Origins]] = {}
        self.given_non_finite = False

    def run(self) -> None:
        plan = self.executable.plan
        for slot, node in enumerate(plan.parameters):
            if is_float(node.dtype):
                found = blame.given(slot, self.read(Held(slot, node.dtype, node.size)))
                self.given_non_finite |= bool(found)
                if isinstance(node.location, Argument):  # Else an earlier stage has made it.
                    self._origins.setdefault(id(self.table[slot]), found)
        for slot, values in plan.constants.items():
            if values.size > 1:
                self._origins[id(self.table[slot])] = blame.given(slot, values)
        super().run()

    def launch(self, launch: Launch) -> None:
        buffers = [id(self.table[held.slot]) for held in launch.outputs]
        if not self.wants(launch) and not any(map(in_place, launch.fragment.outputs)):
            # A trip that would go unaudited is looked into only if it shows something new.
            Runner.launch(self, launch)
            self.synchronise()
            kinds = [blame.kinds_in(self.read(held)) for held in launch.outputs]
            last = self._last.get(launch.number, [{}] * len(kinds))
            if all(new.keys() <= old.keys() for new, old in zip(kinds, last, strict=True)):
                for buffer, new, old in zip(buffers, kinds, last, strict=True):
                    self._origins[buffer] = {kind: old[kind] for kind in new}
                return
        trial = self.examine(launch)
        kernel = self.executable.kernels[launch.number]
        outputs = trial.outputs if kernel else list(map(self.read, launch.outputs))
        upstream = [self._origins.get(id(self.table[held.slot]), {}) for held in launch.inputs]
        tolerance = trial.tolerance(kernel, worst_case=True)
        self._last[launch.number] = blame.explain(
            Evidence(launch.fragment, trial.inputs, upstream, tolerance), outputs
        )
        self._origins.update(zip(buffers, self._last[launch.number], strict=True))

    def call_host(self, step: HostStep) -> None:
        super().call_host(step)
        inherited = {
            k: x
            for held in step.inputs
            for k, x in self._origins.get(id(self.table[held.slot]), {}).items()
        }
        self._origins.update(
            {id(self.table[held.slot]): inherited for held in step.outputs.values()}
        )

    @property
    def origin(self) -> Origin | None:
        """The earliest of those that reached a result."""
        executable = self.call.executable
        found = (
            x
            for slot, result in enumerate(self.call.fresh, executable.plan.arguments)
            for x in self._origins.get(id(result.buffer), {}).values()
            if x and x.is_news and (x.result == "nan" or slot not in executable.intermediates)
        )
        return min(found, key=lambda origin: origin.age, default=None)
