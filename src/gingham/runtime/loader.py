"""Gives each launch of a program its kernel, with the workarounds and the tile that are on record."""

import functools
from collections.abc import Callable

from gingham.base.errors import DeviceError, UnsupportedError
from gingham.base.messages import say_once
from gingham.graph.fragment import Fragment
from gingham.kernels.generate import obstacle
from gingham.kernels.variant import WITHOUT, Variant, Workaround
from gingham.runtime.compiled_kernel import CompiledKernel
from gingham.runtime.device import Device
from gingham.runtime.executable import Executable
from gingham.runtime.kernel_cache import Request
from gingham.runtime.program import KernelKey, Launch, Program
from gingham.runtime.tuned_tiles import TunedTiles

MOST_EAGER_LAUNCHES, MOST_EAGER_WORK = 3, 1 << 24
MUCH = 1 / 4
"""Of a program's kernels."""
NO_REPAIR = "No repair on the device works. Set GINGHAM_HOST=allow to run it on the host, or update the driver."


class Loader:
    def __init__(self, device: Device, on_host: Callable[[str], None] | None = None) -> None:
        """`on_host` is told of a program much of which the device's faults have sent to the host."""
        self.device, self.report, self.repairs = device, device.report, device.repairs
        self.tiles = TunedTiles(device.settings.cache_dir, device.info)
        self._on_host = on_host

    def variant(self, key: KernelKey) -> Variant:
        unused = set(WITHOUT.values()) - {WITHOUT[name] for name in key.built_ins}
        workarounds = (self.repairs.everywhere - unused) | self._remembered(key)
        if key.watched in self.repairs.unedited:
            workarounds.add(Workaround.UNEDITED)
        return Variant(frozenset(workarounds), self.tiles.get(key.watched))

    def _remembered(self, key: KernelKey) -> set[Workaround]:
        """What a kernel needs without the sentinel, it needs with it too."""
        records = (self.repairs.kernels, self.repairs.provisional)
        keys = (key.watched, key.unwatched)
        return set().union(*(record.get(x, ()) for record in records for x in keys))

    def order(self, program: Program) -> None:
        """Has the workers begin on its kernels."""
        if cache := self.device.kernel_cache:
            cache.order([self._request(program, x) for x in self._on_device(program)])

    def _on_device(self, program: Program) -> list[Launch]:
        """The first launch of each kernel."""
        distinct = {x.kernel: x for x in reversed(program.launches)}
        return [x for x in reversed(distinct.values()) if self._runs_on_device(program, x)]

    def equip(
        self, executable: Executable, on_failure: Callable[[Fragment, CompiledKernel], None]
    ) -> None:
        """`on_failure` gets a kernel that does not build. It must put a repair on record, or raise."""
        program, cache = executable.program, self.device.kernel_cache
        distinct = {x.kernel for x in program.launches}
        while True:
            launches = self._on_device(program)
            built = cache.build([self._request(program, x) for x in launches]) if cache else []
            broken = [pair for pair in zip(launches, built, strict=True) if pair[1].failure]
            if not broken:
                break
            on_failure(program.fragment(broken[0][0]), broken[0][1])
        kernels = dict(zip((x.kernel for x in launches), built, strict=True))
        executable.install([kernels.get(x.kernel) for x in program.launches])
        failed = [x for x in distinct if x not in kernels and not x.needs] if cache else []
        if self._on_host and len(failed) > max(MUCH * len(distinct), 1):
            self._on_host(program.name)

    def _request(self, program: Program, launch: Launch) -> Request:
        key = launch.kernel.watched if self.device.checked else launch.kernel.unwatched
        variant = self.variant(launch.kernel)
        if variant == Variant() and self._is_eager(program) and launch.kernel.is_sweep:
            variant = Variant(generic=True)
        return Request(key, variant, functools.partial(program.fragment, launch))

    def _is_eager(self, program: Program) -> bool:
        """It looks like one small operation, and nobody is going to read its kernels."""
        if program.is_general:
            return False
        settings, cost = self.device.settings, program.cost
        is_small = cost.launches <= MOST_EAGER_LAUNCHES and cost.work <= MOST_EAGER_WORK
        return is_small and not (settings.dump or settings.load)

    def _runs_on_device(self, program: Program, launch: Launch) -> bool:
        info, never = self.device.info, self.device.settings.host == "never"
        if self.device.kernel_cache is None:
            self.report.on_host.add("everything")
        elif need := launch.kernel.needs:
            if never and (found := obstacle(program.fragment(launch), info.target)):
                remedy = "Use float32" if "float64" in need else "Use smaller arrays"
                raise UnsupportedError(
                    f"{found[0].location} needs {need}, which {info.name} lacks. {remedy}, or allow "
                    "the host with GINGHAM_HOST=allow."
                )
            say_once(f"{info.name} has no {need}, so kernels that need it run on the host, slowly.")
            self.report.on_host.add(f"kernels that need {need}")
        elif Workaround.HOST in self._remembered(launch.kernel):
            location = program.fragment(launch).locations()[0]
            if never:
                raise DeviceError(f"{info.name} is known to fail at {location}. {NO_REPAIR}")
            self.report.on_host.add(f"the kernel for {location.op}")
        else:
            return True
        return False
