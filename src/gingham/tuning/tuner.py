"""Tries a short list of tiles for each contraction, on its real inputs, and remembers the fastest."""

import contextlib
import json
import time
from collections import Counter
from collections.abc import Iterator, Mapping

from rich.console import Console
from rich.progress import track

from gingham.base.files import Cache, digest
from gingham.checks.audit import Auditor, History
from gingham.checks.mechanic import Mechanic
from gingham.graph.fragment import Fragment, in_place
from gingham.graph.nodes import Contract
from gingham.kernels.variant import Variant
from gingham.passes.tiles import EFFICIENCY, Tile, estimated_cycles, ranked_tiles
from gingham.runtime.building import Kernel
from gingham.runtime.device import Device
from gingham.runtime.executable import Call
from gingham.runtime.plan import Launch
from gingham.runtime.runner import LostLaunchError, Runner
from gingham.tuning.timing import seconds_of

FORMAT_VERSION = 1
CANDIDATES = 5
FRAGMENTS_AT_ONCE = 8
MARGIN = 0.98
"""A candidate must beat the default by more than the noise."""


class TunedTiles(Mapping[str, Tile]):
    """The winners for one device, by fragment key. Each is a cache entry of its own."""

    def __init__(self, device: Device) -> None:
        self._cache = Cache(device.settings.cache_dir / "tuning" / digest(device.info.identity))
        self._read: dict[str, Tile | None] = {}

    def __getitem__(self, key: str) -> Tile:
        if key not in self._read:
            stored = json.loads(self._cache.get(key) or "{}")
            tile = Tile(*stored["tile"]) if stored.get("version") == FORMAT_VERSION else None
            self._read[key] = tile if tile in EFFICIENCY else None
        if (found := self._read[key]) is None:
            raise KeyError(key)
        return found

    def __setitem__(self, key: str, tile: Tile) -> None:
        self._read[key] = tile
        self._cache.put(key, json.dumps({"version": FORMAT_VERSION, "tile": tile}).encode())

    def __iter__(self) -> Iterator[str]:
        return (key for key, tile in self._read.items() if tile)

    def __len__(self) -> int:
        return sum(1 for _ in self)


class Tuner:
    def __init__(self, mechanic: Mechanic, tiles: TunedTiles, seconds: float) -> None:
        self.mechanic, self.tiles, self.seconds = mechanic, tiles, seconds
        self.target = mechanic.device.info.target

    def tune(self, call: Call) -> None:
        """Spends what is left of the budget on this call's contractions, the costliest first."""
        cost: Counter[str] = Counter()
        fragments = {}
        for launch in call.executable.plan.launches:
            fragment = launch.fragment
            if call.executable.kernels[launch.number] and (tiles := self._candidates(fragment)):
                fragments[fragment.key] = fragment
                cost[fragment.key] += int(estimated_cycles(_op(fragment), tiles[0], self.target))
        keys = [key for key, _ in cost.most_common()]
        rounds = [keys[n : n + FRAGMENTS_AT_ONCE] for n in range(0, len(keys), FRAGMENTS_AT_ONCE)]
        if not rounds or self.seconds <= 0:
            return
        for chosen in track(
            rounds, "gingham: tuning", console=Console(stderr=True), transient=True
        ):
            if self.seconds > 0:
                started = time.perf_counter()
                self._contest(call, [fragments[key] for key in chosen])
                self.seconds -= time.perf_counter() - started
        self.mechanic.equip(call.executable)

    def _candidates(self, fragment: Fragment) -> list[Tile]:
        node = fragment.parts[0].contraction
        repeatable = not any(map(in_place, fragment.outputs))
        if (
            node is None
            or len(fragment.parts) > 1
            or not self.target.gpu
            or not repeatable
            or fragment.key in self.tiles
        ):
            return []
        return ranked_tiles(_op(fragment), node.dtype, self.target)[:CANDIDATES]

    def _contest(self, call: Call, fragments: list[Fragment]) -> None:
        foundry = self.mechanic.device.foundry
        assert foundry
        wanted = [
            (fragment, Variant(self.mechanic.variant(fragment).workarounds, tile))
            for fragment in fragments
            for tile in self._candidates(fragment)
        ]
        entrants: dict[str, list[Kernel]] = {}
        for (fragment, _), kernel in zip(wanted, foundry.build(wanted), strict=True):
            if kernel.program:
                entrants.setdefault(fragment.key, []).append(kernel)
        contest = _Contest(call, self.mechanic, entrants, self.tiles)
        with contextlib.suppress(LostLaunchError):  # The call's own audit will deal with that.
            contest.run()
        self.mechanic.device.status.reset()


class _Contest(Auditor):
    """Runs the call, and stops at each contraction that has entrants."""

    def __init__(
        self, call: Call, mechanic: Mechanic, entrants: dict[str, list[Kernel]], tiles: TunedTiles
    ) -> None:
        super().__init__(call, mechanic, History())
        self.entrants, self.tiles = entrants, tiles

    def launch(self, launch: Launch) -> None:
        if kernels := self.entrants.pop(launch.fragment.key, None):
            trial = self.trial(launch)
            seconds = {kernel: seconds_of(self, launch, kernel) for kernel in kernels}
            seconds[kernels[0]] *= MARGIN
            for kernel in sorted(kernels, key=seconds.__getitem__):
                if kernel.variant.tile and not trial.attempt(kernel, again=True):
                    self.tiles[launch.fragment.key] = kernel.variant.tile
                    break
            trial.restore()
        Runner.launch(self, launch)


def _op(fragment: Fragment) -> Contract:
    op = fragment.parts[0].members[0].node.op
    assert isinstance(op, Contract)
    return op
