"""Finds a kernel that works where one does not, by climbing a ladder of workarounds.

Each rung adds a workaround to those below it, since a device may have several faults. Once the kernel
is right, those that it can do without are dropped. The top of the ladder is the host. What was found
is put on record, and the loader applies it from then on.
"""

from collections.abc import Callable, Sequence

from gingham.base.errors import DeviceError
from gingham.checks.history import History
from gingham.checks.oracle import Failure
from gingham.checks.reliability import Reliability
from gingham.checks.trial import Trial
from gingham.graph.fragment import Fragment
from gingham.graph.location import Location
from gingham.graph.nodes import ancestors
from gingham.kernels.variant import OWN_BUILT_IN, WITHOUT, Variant, Workaround
from gingham.runtime.compiled_kernel import CompiledKernel
from gingham.runtime.device import Device
from gingham.runtime.executable import Executable
from gingham.runtime.loader import NO_REPAIR, Loader
from gingham.runtime.planning import key_of
from gingham.runtime.program import Program
from gingham.runtime.repairs import COSTLY, HOW_TO_FORGET, SYNC_REPAIRS, SyncMode
from gingham.runtime.report import finding

RUN_AGAIN = "running it again"
MOST_WITH_SOURCE = 20
RETRIES = 3
"""A kernel is blamed only if it is wrong so many more times in a row."""
RESHAPINGS = (
    Workaround.SPARE_GROUP,
    Workaround.OTHER_SCHEDULE,
    Workaround.NO_BARRIERS,
    Workaround.NO_VECTORS,
    Workaround.NO_OPTIMISATION,
)
FOR_EVERY_KERNEL = dict.fromkeys(WITHOUT.values(), 1)
"""Once so many kernels have needed one of these, the fault is the device's and all get it."""
FOR_EVERY_KERNEL |= {Workaround.SPARE_GROUP: 1, Workaround.NO_BARRIERS: 2}
OnFault = Callable[[Fragment, CompiledKernel, Failure], None]


class Repairer:
    def __init__(
        self, device: Device, loader: Loader, reliability: Reliability, on_fault: OnFault
    ) -> None:
        self._device, self._report, self._repairs = device, device.report, device.repairs
        self._loader, self._reliability, self._on_fault = loader, reliability, on_fault
        self.skips = 0
        """How often the device has lost launches."""

    def equip(self, executable: Executable) -> None:
        """Gives it its kernels, and mends those that do not build."""
        self._loader.equip(executable, self._mend_build)

    def avoid_crashes(self, program: Program) -> None:
        """Nothing says why an earlier run crashed in a kernel, so every precaution is taken at once."""
        for launch in program.launches:
            if (key := launch.kernel.watched) in self._device.journal.suspects:
                self._device.journal.suspects.discard(key)
                known = self._repairs.kernels.setdefault(key, set())
                again = Workaround.NO_OPTIMISATION in known
                own = (WITHOUT[x] for x in launch.kernel.built_ins)
                known.update([Workaround.HOST] if again else [*own, *RESHAPINGS])
                self._repairs.crashed.add(key)
                self._repairs.save()
                repair = str(Workaround.HOST) if again else "the plainest kernel"
                locations = program.fragment(launch).locations()
                text = (
                    f"an earlier run crashed while {self._device.info.name} ran {locations[0]}. "
                    f"It now gets {repair}. {HOW_TO_FORGET}"
                )
                self._report.add(finding("build-failure", locations, repair, text))

    def _mend_build(self, fragment: Fragment, kernel: CompiledKernel) -> None:
        """A full disk or a killed compiler fails a build too. That fails any kernel, and passes."""
        log, cache = kernel.failure or "", self._device.kernel_cache
        assert cache
        failure = Failure(f"does not build: {_gist(log)}", details={"log": log})
        lasting = cache.compiler_works()
        found = self._climb(fragment, kernel, failure, lambda _: True) if lasting else None
        lasting = lasting and bool(found or cache.compiler_works())
        if not cache.builds_after_all(kernel):
            note = " No other kernel builds either, so see whether a disk is full." * (not lasting)
            self._apply("build-failure", fragment, kernel, failure, found, note, lasting)

    def mend(
        self, trial: Trial, kernel: CompiledKernel, failure: Failure, history: History, call: int
    ) -> CompiledKernel | None:
        """A kernel that has passed the trial, or None for the host. Results before `call` are out."""
        executable, number = trial.executable, trial.launch.number
        note, slips = history.unchecked(call), history.slips[number]
        if found := trial.bad_output():
            buffer, bad = found
            locations = trial.fragment.locations()
            raise self._reliability.bad_memory([buffer], bad, locations, history.unrepeated(call))
        # A kernel with barriers that keeps slipping has a race, and owes its good runs to luck.
        may_race = slips >= 2 and kernel.has_barriers
        if not may_race and any(not trial.attempt(kernel, again=True) for _ in range(RETRIES)):
            self.note_slip(trial, failure, history, call)
            return kernel

        def works(candidate: CompiledKernel) -> bool:
            return not any(trial.attempt(candidate, again=True) for _ in range(3 if slips else 1))

        better = self._climb(trial.fragment, kernel, failure, works)
        self._apply("wrong-result", trial.fragment, kernel, failure, better, note, not may_race)
        history.slips.pop(number, None)
        self.equip(executable)
        # The search may have ended on a candidate that failed, and left its results behind.
        if (new := executable.kernels[number]) and (failure_now := trial.attempt(new)):
            return self.mend(trial, new, failure_now, history, call)
        return new

    def note_slip(self, trial: Trial, failure: Failure, history: History, call: int) -> None:
        history.slips[trial.launch.number] += 1
        if (kernel := trial.executable.kernels[trial.launch.number]) and kernel.has_barriers:
            history.put_on_probation(call)
        locations = trial.fragment.locations()
        problem = (
            f"ran the kernel for {locations[0]}, which {failure.text}, but was right when run again"
        )
        self._reliability.note_fault(
            problem, locations, history.unrepeated(call), **failure.details
        )

    def _apply(
        self,
        kind: str,
        fragment: Fragment,
        kernel: CompiledKernel,
        failure: Failure,
        found: CompiledKernel | None,
        note: str,
        lasting: bool,
    ) -> None:
        """Puts the search's outcome on record, and reports it. Later runs know only a `lasting` fault."""
        self._on_fault(fragment, kernel, failure)
        new = found.variant.workarounds - kernel.variant.workarounds if found else [Workaround.HOST]
        added = sorted(new, key=str)
        hopeless = found is None and self._device.settings.host == "never"
        if kernel.edited:
            self._repairs.drop_edit(fragment.key)
        elif lasting and not hopeless:
            self._remember(fragment, added)
            note += f" {HOW_TO_FORGET}" * bool(COSTLY.intersection(added))
        elif not hopeless:
            self._repairs.add_provisional(fragment.key, added)
        locations = _suspects(fragment, failure, added)
        repair = "none" if hopeless else ", ".join(map(str, added))
        subject = (
            f"the edited kernel {kernel.entry.name} for"
            if kernel.edited
            else f"on {self._device.info.name}, the kernel for"
        )
        outcome = (
            NO_REPAIR
            if hopeless
            else "It now runs on the host."
            if found is None
            else f"Repaired with {repair}."
        )
        text = f"{subject} {locations[0]} {failure.text}. {outcome}{note}"
        details = failure.details | {"kernel": kernel.entry.name}
        if len(self._report.findings) < MOST_WITH_SOURCE:
            details["kernel_source"] = kernel.source
        self._report.add(finding(kind, locations, repair, text, **details))
        if hopeless:
            raise DeviceError(text[0].upper() + text[1:])

    def _climb(
        self,
        fragment: Fragment,
        kernel: CompiledKernel,
        failure: Failure,
        works: Callable[[CompiledKernel], bool],
    ) -> CompiledKernel | None:
        kernel_cache = self._device.kernel_cache
        assert kernel_cache

        def tried(workarounds: Sequence[Workaround]) -> CompiledKernel | None:
            variant = Variant(kernel.variant.workarounds | set(workarounds))
            (candidate,) = kernel_cache.build([kernel_cache.request(fragment, variant)])
            return candidate if candidate.program and works(candidate) else None

        if kernel.edited:
            return tried([Workaround.UNEDITED])
        built_ins = key_of(fragment, target := self._device.info.target).built_ins
        rungs = [
            sorted({WITHOUT[x] for x in built_ins if x not in target.dialect.lacking}, key=str),
            *([x] for x in RESHAPINGS if x != Workaround.NO_BARRIERS or kernel.has_barriers),
        ]
        if failure.unfinished:
            rungs.insert(0, rungs.pop(1))
        taken: list[Workaround] = []
        for rung in rungs:
            if new := [x for x in rung if x not in kernel.variant]:
                taken += new
                if best := tried(taken):
                    for workaround in list(taken if len(new) > 1 else taken[:-1]):
                        fewer = [x for x in taken if x != workaround]
                        if fewer and (simpler := tried(fewer)):
                            taken, best = fewer, simpler
                    return best
        return None

    def _remember(self, fragment: Fragment, workarounds: Sequence[Workaround]) -> None:
        repairs = self._repairs
        repairs.kernels.setdefault(fragment.key, set()).update(workarounds)
        for workaround in set(workarounds) & FOR_EVERY_KERNEL.keys():
            if (
                sum(workaround in known for known in repairs.kernels.values())
                >= FOR_EVERY_KERNEL[workaround]
            ):
                repairs.everywhere.add(workaround)
        repairs.save()

    def note_skip(self, sync: SyncMode, problem: str, locations: Sequence[Location]) -> None:
        """One launch that seems lost may be a glitch, or a flip in the count. A second is a race."""
        self.skips += 1
        if self.skips > 1:
            return self.slow_down(sync, problem, locations)
        text = f"{self._device.info.name} {problem}. It was run again, and no result is affected."
        self._report.add(finding("race", locations, RUN_AGAIN, text))

    def slow_down(
        self, sync: SyncMode, problem: str, locations: Sequence[Location], note: str = ""
    ) -> None:
        """A race concerns the whole device."""
        if sync > self._device.sync:
            self._repairs.sync = sync
            self._repairs.save()
            text = (
                f"{self._device.info.name} {problem}. Repaired by {SYNC_REPAIRS[sync]}, which "
                f"is slower.{note} {HOW_TO_FORGET}"
            )
            self._report.add(finding("race", locations, SYNC_REPAIRS[sync], text))


def _suspects(
    fragment: Fragment, failure: Failure | None = None, repairs: Sequence[Workaround] = ()
) -> list[Location]:
    """The fragment's locations, the most likely first: a replaced built-in, or what led to the wrong output."""
    replaced = [
        node.location for name, node in fragment.operations() if OWN_BUILT_IN.get(name) in repairs
    ]
    behind = (
        {node.location for node in ancestors([failure.node])} if failure and failure.node else set()
    )
    ordered = [
        *replaced,
        *sorted(fragment.locations(), key=lambda location: location not in behind),
    ]
    return list(dict.fromkeys(filter(None, ordered)))


def _gist(log: str) -> str:
    lines = [line.strip() for line in log.splitlines() if line.strip()]
    return next(
        (line for line in lines if "error:" in line.lower()),
        lines[0] if lines else "no reason given",
    )[:160]
