"""Holds a kernel's outputs to the reference. It needs no device, so any thread can do it.

A small kernel is compared everywhere. A large one is compared on a sample, and wherever its output
stands out. The sample depends only on the seed, so a repair is judged where its kernel failed.
"""

import itertools
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np

from gingham.base.dtypes import BOOL, U8, Array, DType, is_float, is_narrow_float
from gingham.base.threads import in_pieces, in_shares
from gingham.checks import sampling
from gingham.graph.fragment import Fragment, Part, in_place
from gingham.graph.nodes import Node, Scatter
from gingham.kernels import own_math
from gingham.reference.interpreter import Grid, Interpreter, Tolerance, blocks
from gingham.runtime.compiled_kernel import CompiledKernel
from gingham.runtime.device import Device
from gingham.runtime.memory import GUARD

SHOWN, PLOTTED, BANDS = 3, 40, 48
_seeds = itertools.count()


def poison_for(dtype: DType) -> int:
    """A byte that makes NaN of any float, and an unlikely integer."""
    return 0xFF if is_float(dtype) else 0xA5


@dataclass(frozen=True)
class Failure:
    text: str
    """Completes "The kernel ..."."""
    node: Node | None = None
    unfinished: bool = False
    details: dict[str, Any] = field(default_factory=dict)
    inputs: Sequence[Array] = ()
    """Valid until the next trial."""


def tolerance_for(device: Device, kernel: CompiledKernel | None, worst_case: bool) -> Tolerance:
    ulps = dict(device.kernel_cache.driver.ulps if device.kernel_cache else {})
    own = kernel.variant.own if kernel else ()
    return Tolerance(ulps | {x: max(ulps.get(x, 0), own_math.ULPS) for x in own}, worst_case)


@dataclass(frozen=True)
class Oracle:
    fragment: Fragment
    allowed: int
    """Bounds the reference's work."""
    seed: int = field(default_factory=_seeds.__next__)

    def overrun(self, written: Sequence[Array]) -> Failure | None:
        """From the bytes of each output, with its guard."""
        for node, data in zip(self.fragment.outputs, written, strict=True):
            if (data[-GUARD:] != poison_for(node.dtype)).any():
                return Failure("wrote past the end of its output", node)
        return None

    def compare(
        self, inputs: Sequence[Array], outputs: Sequence[Array], tolerance: Tolerance
    ) -> Failure | None:
        actual = dict(zip(self.fragment.outputs, outputs, strict=True))
        for part in self.fragment.parts:
            touched = {x: np.zeros(x.size, BOOL) for x, *_ in part.outputs if in_place(x)}
            for grid in self._grids(part, inputs, actual, touched, tolerance):
                expectations = Interpreter(part, inputs, grid, tolerance, actual).expect()
                for (node, *_), expected in zip(part.outputs, expectations, strict=True):
                    addresses, estimate, astray = expected
                    if astray:
                        touched[node][:] = True
                        continue
                    values = _comparable(actual[node]).take(addresses)
                    with np.errstate(all="ignore"):
                        admitted = estimate.admits(values)
                    if not admitted.all():
                        failure = _wrong_values(node, addresses, estimate.value, values, ~admitted)
                        return replace(failure, inputs=inputs)
                    if node in touched:
                        touched[node][addresses] = True
            for node, mask in touched.items():
                before = inputs[self.fragment.inputs.index(node.operands[0])]
                if (changed := _changed(before, actual[node], mask)).size:
                    old, new = before[changed], actual[node][changed]
                    return _wrong_values(node, changed, old, new, np.ones(changed.size, BOOL))
        return None

    def _grids(
        self,
        part: Part,
        inputs: Sequence[Array],
        actual: dict[Node, Array],
        touched: dict[Node, Array],
        tolerance: Tolerance,
    ) -> Iterator[Grid]:
        """What a scatter writes outside the sample is marked as `touched` here."""
        allowed, random = self.allowed // len(self.fragment.parts), np.random.default_rng(self.seed)
        leader = part.members[0].node
        if isinstance(leader.op, Scatter) and sampling.work(part) > allowed:
            rows, is_certain = sampling.rows_of_scatter(part, inputs, tolerance)
            table = touched[leader].reshape(-1, leader.op.width)
            table[rows[(rows >= 0) & (rows < len(table))] if is_certain else ...] = True
            return sampling.sample_runs(part, rows, allowed, random) if is_certain else iter(())
        chosen = sampling.sample(part, allowed, random)
        if not sampling.is_whole(part, chosen):
            extra = (sampling.grids_at(part, x, _conspicuous(actual[x.node])) for x in part.outputs)
            additions = zip(chosen, *itertools.chain(*extra), strict=True)
            chosen = tuple(
                places[0] if len(places[0]) == axis.extent else np.concatenate(places)
                for axis, places in zip(part.axes, additions, strict=False)
            )
        return blocks(part, chosen)


def _comparable(values: Array) -> Array:
    return values.view(U8) if values.dtype == BOOL else values


def _conspicuous(values: Array) -> set[int]:
    """Places worth a look whatever the sample holds: the extremes, a NaN, and any poison left."""
    poison = int.from_bytes([poison_for(values.dtype)] * values.itemsize)
    patterns = values.view(f"u{values.itemsize}")

    def best(find: Callable[[Array], Any], array: Array) -> int:
        places = in_shares(lambda share: share.start + int(find(array[share])), array.size)
        return int(places[find(array[places])])

    if is_narrow_float(values.dtype):
        # NumPy compares these one by one. Among floats of one sign, the bits are in order of size,
        # with NaN and then poison last. Signed and unsigned bits each put one sign above the other.
        views = patterns, values.view(f"i{values.itemsize}")
        return {best(find, x) for find in (np.argmax, np.argmin) for x in views}
    places = [best(find, _comparable(values)) for find in (np.argmax, np.argmin)]
    if not is_float(values.dtype) or np.isnan(values[places[0]]):
        places.append(best(lambda x: np.argmax(x == poison), patterns))
    return set(places)


def _changed(before: Array, after: Array, excepted: Array) -> Array:
    old, new = (x.view(f"u{x.itemsize}") for x in (before, after))

    def within(share: slice) -> Array:
        places = share.start + np.flatnonzero(old[share] != new[share])
        return np.asarray(places[~excepted[places]])

    return np.concatenate(in_pieces(within, old.size))


def _wrong_values(
    node: Node, addresses: Array, expected: Array, actual: Array, is_wrong: Array
) -> Failure:
    """The arrays hold all that was compared."""
    addresses, expected, actual, is_wrong = map(np.ravel, (addresses, expected, actual, is_wrong))

    def some(among: Array, count: int) -> Array:
        places = np.flatnonzero(among)
        steps = np.linspace(0, places.size - 1, min(count, places.size))
        return places.take(np.unique(steps.astype(int)))

    def texts(values: Array) -> list[str]:
        with np.errstate(all="ignore"):
            return list(
                map(str, _comparable(values.astype(U8 if values.dtype == U8 else node.dtype)))
            )

    shown, plotted = some(is_wrong, SHOWN), np.r_[some(~is_wrong, PLOTTED), some(is_wrong, PLOTTED)]
    right, wrong, count = texts(expected[shown]), texts(actual[shown]), min(BANDS, node.size)
    bands = addresses.astype(np.int64) * count // node.size
    details = {
        "elements": addresses[shown].tolist(),
        "expected": right,
        "actual": wrong,
        "size": node.size,
        "samples": list(
            zip(
                texts(expected[plotted]),
                texts(actual[plotted]),
                is_wrong[plotted].tolist(),
                strict=True,
            )
        ),
        "bands": np.transpose(
            [np.bincount(x, minlength=count) for x in (bands, bands[is_wrong])]
        ).tolist(),
    }
    return Failure(
        f"gave {', '.join(wrong)} where {', '.join(right)} is expected", node, details=details
    )
