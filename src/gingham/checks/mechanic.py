"""Gives each launch a kernel that works, climbing a ladder of workarounds when one does not."""

from collections.abc import Callable, Mapping, Sequence

from gingham.base.dtypes import F32, widened
from gingham.base.errors import DeviceError, UnsupportedError
from gingham.base.messages import say_once
from gingham.checks.repairs import PACE_REPAIRS, Journal, Passes, Repairs
from gingham.checks.report import Report, finding
from gingham.checks.trial import Failure
from gingham.graph.fragment import Fragment
from gingham.graph.location import Location
from gingham.graph.nodes import ancestors
from gingham.kernels.generate import obstacle
from gingham.kernels.variant import (
    HOST,
    NO_BARRIERS,
    NO_OPTIMISATION,
    NO_VECTORS,
    OTHER_SCHEDULE,
    OWN_BUILT_IN,
    SPARE_GROUP,
    UNEDITED,
    Variant,
)  # fmt: skip
from gingham.passes.tiles import Tile
from gingham.runtime.building import Kernel
from gingham.runtime.device import Device, Pace
from gingham.runtime.executable import Executable
from gingham.runtime.plan import Launch

MOST_WITH_SOURCE = 20
RESHAPINGS = (SPARE_GROUP, OTHER_SCHEDULE, NO_BARRIERS, NO_VECTORS, NO_OPTIMISATION)
FOR_EVERY_KERNEL = {**dict.fromkeys((*OWN_BUILT_IN.values(), SPARE_GROUP), 1), NO_BARRIERS: 2}
"""Once so many kernels have needed one of these, the fault is the device's and all get it."""


class Mechanic:
    def __init__(self, device: Device, report: Report) -> None:
        self.device, self.report = device, report
        self.repairs = Repairs(device.settings.cache_dir, device.info)
        self.journal = Journal(self.repairs.folder)
        self.passed = Passes(self.repairs.folder)
        self.tiles: Mapping[str, Tile] = {}
        """The tuner's choices, by fragment key."""
        self.on_fault: Callable[[Fragment, Kernel, Failure], None] = lambda *_: None
        self._unedited: set[str] = set()
        device.pace = max(device.pace, self.repairs.pace)

    def variant(self, fragment: Fragment) -> Variant:
        unused = set(OWN_BUILT_IN.values()) - set(_own_built_ins(fragment))
        workarounds = (self.repairs.everywhere - unused) | self._remembered(fragment)
        workarounds |= {UNEDITED} if fragment.key in self._unedited else set()
        return Variant(frozenset(workarounds), self.tiles.get(fragment.key))

    def _remembered(self, fragment: Fragment) -> set[str]:
        """What a kernel needs without the sentinel, it needs with it too."""
        known = self.repairs.kernels
        keys = (fragment.key, fragment.unwatched.key) if known else ()
        return set().union(*(known.get(key, ()) for key in keys))

    def equip(self, executable: Executable) -> list[Launch]:
        """Builds what the executable lacks, and returns the launches whose kernels changed."""
        while True:
            launches = [
                x for x in executable.plan.launches if not self._belongs_on_host(x.fragment)
            ]
            wanted = [(launch.fragment, self.variant(launch.fragment)) for launch in launches]
            kernels = dict(
                zip(
                    launches,
                    self.device.foundry.build(wanted) if self.device.foundry else [],
                    strict=True,
                )
            )
            broken = next((launch for launch, kernel in kernels.items() if kernel.failure), None)
            if broken is None:
                break
            failure = Failure(
                f"does not build: {_gist(kernels[broken].failure or '')}",
                details={"log": kernels[broken].failure},
            )
            self.repair("build-failure", broken.fragment, kernels[broken], failure, lambda _: True)
        changed = [
            x
            for x in executable.plan.launches
            if kernels.get(x) is not executable.kernels[x.number]
        ]
        for launch in changed:
            executable.install(launch, kernels.get(launch))
        return changed

    def _belongs_on_host(self, fragment: Fragment) -> bool:
        info, never = self.device.info, self.device.settings.host == "never"
        if fragment.key in self.journal.suspects:
            self._demote(fragment)
        if self.device.foundry is None:
            self.report.on_host.add("everything")
            return True
        if found := obstacle(fragment, info.target):
            node, need = found
            if never:
                remedy = "Use float32" if "float64" in need else "Use smaller arrays"
                raise UnsupportedError(
                    f"{node.location} needs {need}, which {info.name} lacks. {remedy}, or allow "
                    "the host with GINGHAM_HOST=allow."
                )
            say_once(f"{info.name} has no {need}, so kernels that need it run on the host, slowly.")
            self.report.on_host.add(f"kernels that need {need}")
            return True
        demoted = HOST in self._remembered(fragment)
        if demoted and never:
            raise DeviceError(
                f"{info.name} is known to fail at {_suspects(fragment)[0]}. {NO_REPAIR}"
            )
        if demoted:
            self.report.on_host.add(f"the kernel for {_suspects(fragment)[0].op}")
        return demoted

    def _demote(self, fragment: Fragment) -> None:
        """Nothing says why the process died, so every precaution is taken at once."""
        self.journal.suspects.discard(fragment.key)
        known = self.repairs.kernels.setdefault(fragment.key, set())
        repair = HOST if NO_OPTIMISATION in known else "the plainest kernel"
        known.update([HOST] if repair == HOST else [*_own_built_ins(fragment), *RESHAPINGS])
        self.repairs.save()
        locations = _suspects(fragment)
        text = f"an earlier run died while {self.device.info.name} ran {locations[0]}. It now gets {repair}."
        self.report.add(finding("build-failure", locations, repair, text))

    def repair(
        self,
        kind: str,
        fragment: Fragment,
        kernel: Kernel,
        failure: Failure,
        works: Callable[[Kernel], bool],
        note: str = "",
    ) -> Kernel | None:
        """A kernel for which `works` holds, or None for the host. Remembers and reports the choice."""
        self.on_fault(fragment, kernel, failure)
        found = self._climb(fragment, kernel, failure, works)
        added = sorted(found.variant.workarounds - kernel.variant.workarounds) if found else [HOST]
        hopeless = found is None and self.device.settings.host == "never"
        if kernel.edited:
            self._unedited.add(fragment.key)
            self.repairs.revision += 1
        elif not hopeless:
            self._remember(fragment, added)
        locations = _suspects(fragment, failure, added)
        repair = "none" if hopeless else ", ".join(added)
        subject = (
            f"the edited kernel {kernel.entry.name} for"
            if kernel.edited
            else f"on {self.device.info.name}, the kernel for"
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
        if len(self.report.findings) < MOST_WITH_SOURCE:
            details["kernel_source"] = kernel.source
        self.report.add(finding(kind, locations, repair, text, **details))
        if hopeless:
            raise DeviceError(text[0].upper() + text[1:])
        return found

    def _climb(
        self, fragment: Fragment, kernel: Kernel, failure: Failure, works: Callable[[Kernel], bool]
    ) -> Kernel | None:
        """Adds workarounds until the kernel is right, then drops those that it can do without.

        They add up, since a device may have several faults.
        """
        foundry = self.device.foundry
        assert foundry

        def tried(workarounds: Sequence[str]) -> Kernel | None:
            (candidate,) = foundry.build(
                [(fragment, Variant(kernel.variant.workarounds | set(workarounds)))]
            )
            return candidate if candidate.program and works(candidate) else None

        if kernel.edited:
            return tried([UNEDITED])
        always_own = {OWN_BUILT_IN[x] for x in self.device.info.target.dialect.lacking}
        rungs = [
            [x for x in _own_built_ins(fragment) if x not in always_own],
            *([x] for x in RESHAPINGS if x != NO_BARRIERS or kernel.has_barriers),
        ]
        if failure.unfinished:
            rungs.insert(0, rungs.pop(1))
        taken: list[str] = []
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

    def _remember(self, fragment: Fragment, workarounds: Sequence[str]) -> None:
        repairs = self.repairs
        repairs.kernels.setdefault(fragment.key, set()).update(workarounds)
        for workaround in set(workarounds) & FOR_EVERY_KERNEL.keys():
            if (
                sum(workaround in known for known in repairs.kernels.values())
                >= FOR_EVERY_KERNEL[workaround]
            ):
                repairs.everywhere.add(workaround)
        repairs.save()

    def slow_down(
        self, pace: Pace, problem: str, locations: Sequence[Location], note: str = ""
    ) -> None:
        """A race concerns the whole device."""
        if pace > self.device.pace:
            self.device.pace = self.repairs.pace = pace
            self.repairs.save()
            text = (
                f"{self.device.info.name} {problem}. Repaired by {PACE_REPAIRS[pace]}, which "
                f"is slower.{note}"
            )
            self.report.add(finding("race", locations, PACE_REPAIRS[pace], text))


NO_REPAIR = "No repair on the device works. Set GINGHAM_HOST=allow to run it on the host, or update the driver."


def _own_built_ins(fragment: Fragment) -> list[str]:
    used = (
        name
        for name, node in fragment.operations()
        if name in OWN_BUILT_IN and widened(node.dtype) == F32
    )
    return sorted({OWN_BUILT_IN[name] for name in used})


def _suspects(
    fragment: Fragment, failure: Failure | None = None, repairs: Sequence[str] = ()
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
    return list(dict.fromkeys(filter(None, ordered))) or [Location("copy")]


def _gist(log: str) -> str:
    lines = [line.strip() for line in log.splitlines() if line.strip()]
    return next(
        (line for line in lines if "error:" in line.lower()),
        lines[0] if lines else "no reason given",
    )[:160]
