"""Tries a short list of tiles for each contraction, on its real inputs, and remembers the fastest.

The cost model cannot know all that a driver's compiler will do, so its candidates are timed. The
costliest contractions go first, since the time is limited, and a winner must pass the audit.
"""

import contextlib
import time
from collections import Counter
from collections.abc import Sequence

from rich.console import Console
from rich.progress import track

from gingham.checks.audit import MOST_WORK_PER_KERNEL
from gingham.checks.oracle import Oracle
from gingham.checks.trial import Trial
from gingham.graph.fragment import Fragment, in_place
from gingham.graph.nodes import Contract
from gingham.kernels.variant import Variant
from gingham.passes import matrix_tiles
from gingham.passes.matrix_tiles import MatrixTile
from gingham.passes.tiles import Tile, ranked_tiles
from gingham.runtime.compiled_kernel import CompiledKernel
from gingham.runtime.executable import Call
from gingham.runtime.executor import Execution, LostLaunchError
from gingham.runtime.loader import Loader
from gingham.runtime.program import KernelKey, Launch
from gingham.tuning.timing import seconds_of

CANDIDATES = 5
FRAGMENTS_AT_ONCE = 8
MARGIN = 0.98
"""A candidate must beat the default by more than the noise."""


class Tuner:
    def __init__(self, loader: Loader, seconds: float) -> None:
        self.loader, self.tiles = loader, loader.tiles
        self.target, self.seconds = loader.device.info.target, seconds

    def tune(self, call: Call) -> None:
        """Spends what is left of the budget on this call's contractions, the costliest first."""
        program, fragments = call.program, {}
        cost: Counter[KernelKey] = Counter()
        for launch in program.launches:
            fragment = program.fragment(launch)
            if call.executable.kernels[launch.number] and self._candidates(fragment):
                fragments[launch.kernel] = fragment
                cost[launch.kernel] += launch.kernel.work
        keys = [key for key, _ in cost.most_common()]
        rounds = [keys[n : n + FRAGMENTS_AT_ONCE] for n in range(0, len(keys), FRAGMENTS_AT_ONCE)]
        if not rounds or self.seconds <= 0:
            return
        for chosen in track(
            rounds, "gingham: tuning", console=Console(stderr=True), transient=True
        ):
            if self.seconds > 0:
                started = time.perf_counter()
                self._contest(call, {key: fragments[key] for key in chosen})
                self.seconds -= time.perf_counter() - started

    def _candidates(self, fragment: Fragment) -> Sequence[Tile | MatrixTile]:
        node = fragment.parts[0].contraction
        repeatable = not any(map(in_place, fragment.outputs))
        if (
            node is None
            or [part.kind for part in fragment.parts] != ["contract"]
            or not self.target.gpu
            or not repeatable
            or fragment.key in self.tiles
        ):
            return []
        if unit := self.target.dialect.unit_for(node.operands[0].dtype.name):
            return matrix_tiles.ranked_tiles(_op(fragment), unit, self.target)[:CANDIDATES]
        return ranked_tiles(_op(fragment), node.dtype, self.target)[:CANDIDATES]

    def _contest(self, call: Call, fragments: dict[KernelKey, Fragment]) -> None:
        """Runs the call, and stops at the first launch of each of these contractions."""
        cache = self.loader.device.kernel_cache
        assert cache
        wanted = [
            (key, cache.request(fragment, Variant(self.loader.variant(key).workarounds, tile)))
            for key, fragment in fragments.items()
            for tile in self._candidates(fragment)
        ]
        entrants: dict[KernelKey, list[CompiledKernel]] = {}
        for (key, _), kernel in zip(wanted, cache.build([x for _, x in wanted]), strict=True):
            if kernel.program:
                entrants.setdefault(key, []).append(kernel)
        execution = Execution(call)
        with contextlib.suppress(LostLaunchError):  # The call's own audit will deal with that.
            for launch in (x for span in execution.spans() for x in execution.one_by_one(span)):
                if kernels := entrants.pop(launch.kernel, None):
                    self._choose(execution, launch, fragments[launch.kernel], kernels)
                execution.launch(launch)
        self.loader.device.status.reset()

    def _choose(
        self,
        execution: Execution,
        launch: Launch,
        fragment: Fragment,
        kernels: list[CompiledKernel],
    ) -> None:
        """The fastest that is right. The first is the default."""
        execution.synchronise()
        oracle = Oracle(fragment, MOST_WORK_PER_KERNEL)
        trial = Trial(execution.executable, launch, execution.table, oracle)
        seconds = {kernel: seconds_of(execution, launch, kernel) for kernel in kernels}
        seconds[kernels[0]] *= MARGIN
        for kernel in sorted(kernels, key=seconds.__getitem__):
            if kernel.variant.tile and not trial.attempt(kernel, again=True):
                self.tiles[fragment.key] = kernel.variant.tile
                break
        trial.restore()


def _op(fragment: Fragment) -> Contract:
    op = (fragment.general or fragment).parts[0].members[0].node.op
    assert isinstance(op, Contract)
    return op
