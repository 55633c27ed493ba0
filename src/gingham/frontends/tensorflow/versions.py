"""A segment's executables: one for each set of shapes that it has met lately.

An integer input may decide a shape, and XLA then needs its value. Which ones do is found by trying.
After a failed export, all small integer inputs are baked in. Only when one of them is the sole reason
for a new version is an export tried without it, so those that never change cost nothing.
"""

import functools
from collections import OrderedDict
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from gingham.base.dtypes import Array
from gingham.base.errors import UnsupportedError
from gingham.base.messages import say_once
from gingham.checks.baseline import epsilon
from gingham.checks.containment import is_a_bug
from gingham.engine import local
from gingham.frontends.notices import gingham_failed
from gingham.frontends.stablehlo.importer import import_module
from gingham.frontends.tensorflow import variables
from gingham.frontends.tensorflow.export import Exported, ObstacleError, export
from gingham.frontends.tensorflow.locations import TensorFlowLocation
from gingham.frontends.tensorflow.private import Tensor, tf
from gingham.frontends.tensorflow.segments import Segment
from gingham.graph.nodes import Graph
from gingham.runtime.executable import Executable

MOST_KEPT = 128
MANY = 32
"""So many compilations of one segment earn a hint."""
LARGEST_BAKED = 16
SHAPES = ("Shape", "ShapeN", "Size", "Rank", "BroadcastGradientArgs", "ConcatOffset")


@dataclass
class Version:
    """The executable takes the arrays that are not baked in, the variables and the replay's own
    state. It returns the outputs and then whichever of the latter two it changes."""

    executable: Executable
    baked: frozenset[int]
    state: list[Tensor]
    changed: list[int]
    types: list[variables.Type]
    flag: int | None
    """Which result the guards set."""
    operations: int
    precision: float
    """The epsilon of the coarsest type that it computes in."""
    comparable: bool
    """It is meant to give the answers of TensorFlow's CPU kernels."""


class _VersionKey(NamedTuple):
    shapes: object
    values: frozenset[tuple[int, bytes]]


class Versions:
    def __init__(self, segment: Segment) -> None:
        self.segment, self.compiled = segment, 0
        self._kept: OrderedDict[_VersionKey, Version | ObstacleError] = OrderedDict()
        self._needed = {
            n for n, x in enumerate(segment.tensors) if x.dtype == tf.bool and x.shape.rank == 0
        } | {n for n, x in enumerate(segment.tensors) if x.op.type in SHAPES}
        """Switches, and what is known to decide a shape."""
        self._baked = frozenset(self._needed)

    def get(self, arrays: dict[int, Array], handles: Sequence[Tensor]) -> Version:
        if (key := self._key(arrays, handles)) not in self._kept:
            try:
                found: Version | ObstacleError = self._compile(arrays, handles)
            except ObstacleError as obstacle:
                found = obstacle
            self._kept[key := self._key(arrays, handles)] = found
            if len(self._kept) > MOST_KEPT:
                self._kept.popitem(last=False)
        self._kept.move_to_end(key)
        if isinstance(found := self._kept[key], ObstacleError):
            raise ObstacleError(found.culprit, found.reason)
        return found

    def _key(self, arrays: dict[int, Array], handles: Sequence[Tensor]) -> _VersionKey:
        shapes = (
            *(x.shape for x in arrays.values()),
            *(variables.resident(x).type for x in handles),
            *variables.numbering(handles),
        )
        return _VersionKey(
            shapes, frozenset((n, arrays[n].tobytes()) for n in self._baked_in(arrays))
        )

    def _baked_in(self, arrays: dict[int, Array]) -> frozenset[int]:
        return frozenset(n for n in self._baked if arrays[n].size <= LARGEST_BAKED)

    def _export(self, arrays: dict[int, Array], handles: Sequence[Tensor]) -> Exported:
        attempt = functools.partial(export, self.segment, arrays, handles=handles)
        key, exported = self._key(arrays, handles), None
        alike = next((x for x in reversed(self._kept) if x.shapes == key.shapes), key)
        for number in sorted({n for n, _ in key.values - alike.values} - self._needed):
            try:
                exported = attempt(self._baked_in(arrays) - {number})
                self._baked -= {number}
            except ObstacleError:
                self._needed.add(number)
        try:
            return exported or attempt(self._baked_in(arrays))
        except ObstacleError:
            small = {
                n
                for n, x in arrays.items()
                if self.segment.tensors[n].dtype.is_integer and x.size <= LARGEST_BAKED
            }
            if small <= self._baked:
                raise
        exported = attempt(self._baked_in(arrays) | small)
        self._baked |= small
        return exported

    def _compile(self, arrays: dict[int, Array], handles: Sequence[Tensor]) -> Version:
        try:
            version = self._load(self._export(arrays, handles), arrays, handles)
        except UnsupportedError as error:
            raise ObstacleError(None, str(error).rstrip(".")) from None
        except Exception as error:
            if isinstance(error, ObstacleError) or not is_a_bug(error):
                raise
            raise ObstacleError(None, gingham_failed(error)) from None
        self.compiled += 1
        if self.compiled == MANY:
            say_once(
                f"{self.segment.context.title} has been compiled for {MANY} sets of shapes, and each "
                "new one takes time. Padding its inputs to fewer sizes would make it faster."
            )
        return version

    def _load(
        self, exported: Exported, arrays: dict[int, Array], handles: Sequence[Tensor]
    ) -> Version:
        engine, replay, baked = local.engine(), exported.replay, self._baked_in(arrays)
        locate = functools.partial(TensorFlowLocation, originals=replay.originals)
        module = import_module(
            exported.source, engine.device.settings.host == "allow", locate=locate
        )
        module.signature.announce(engine.report)
        graph, every = module.graph, [*variables.distinct(handles), *exported.state]
        first = len(arrays) - len(baked)
        outputs = [x for x in self.segment.outputs for _ in range(1 + (x.dtype == tf.variant))]
        count = len(outputs)
        if len(graph.parameters) != first + len(every):
            raise UnsupportedError("XLA has changed its arguments")
        changed = [
            n
            for n in range(len(every))
            if graph.results[count + n] is not graph.parameters[first + n]
        ]
        kept = [*range(count), *(count + n for n in changed)]
        graph = Graph(graph.parameters, [graph.results[n] for n in kept])
        intermediates = [n for n, x in enumerate(outputs) if not self.segment.is_final(x)]
        executable = engine.compile(graph, self.segment.context.name, intermediates)
        # Under jit_compile, TensorFlow's own answer is that of XLA's CPU.
        engine.observer.compiled(
            executable, graph, exported.source if replay.met_jit else None, kept
        )
        dtypes = {x.dtype.base_dtype for op in replay.originals for x in op.outputs}
        return Version(
            executable,
            baked,
            exported.state,
            changed,
            [module.signature.result_types[n] for n in kept],
            next((count + n for n, x in enumerate(changed) if every[x] is replay.flag), None),
            len(replay.originals),
            max((epsilon(np.dtype(x.as_numpy_dtype)) for x in dtypes if x.is_floating), default=0),
            not replay.met_jit,
        )
