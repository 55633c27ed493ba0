"""Records a whole backward pass at once, if it is one that has been recorded before.

Autograd takes longer over a pass than the forward operations took, and in a steady step it only arrives at the
same steps again. Those follow from the pass's survey and from where its tensors lie on the tape: together, its
**facts**. So the steps are kept as an **excerpt** of the tape, with the places of the gradients that they
made. A later pass with equal facts gets that excerpt and such gradients, and its graph is then freed without
having run.

A survey costs a tenth of a pass. It is made only after a forward pass that has been seen before, and ever more
seldom while it leads to nothing.
"""

import dataclasses
import functools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from cachetools import LRUCache
from torch.autograd.graph import increment_version

from gingham.frontends.pytorch import private
from gingham.frontends.pytorch.private import NAME, Tensor
from gingham.frontends.pytorch.recording import repeats
from gingham.frontends.pytorch.recording.optimizers import PLAIN
from gingham.frontends.pytorch.recording.recorder import recorder
from gingham.frontends.pytorch.recording.signals import holding
from gingham.frontends.pytorch.recording.surveys import Survey, survey
from gingham.frontends.pytorch.recording.tape import Bookmark, Excerpt
from gingham.frontends.pytorch.storage import Cell, Layout, find_cell, new_tensor

MOST_FORWARD_PASSES, MOST_AFTER_ONE, LONGEST_PAUSE = 256, 4, 1024
RunBackward = Callable[[bool], object]
"""It is told whether to keep the graph."""


class _Gradient(NamedTuple):
    leaf: int
    """Its place among the survey's tensors."""
    slot: int
    layout: Layout
    offset: int
    is_whole: bool


class _Replay(NamedTuple):
    facts: tuple[Any, ...]
    excerpt: Excerpt
    gradients: list[_Gradient]
    accumulated: list[int]
    """The places of the older gradients that it adds to."""
    keys: list[tuple[int, int]]
    """Which of its numbers is which layer's random key."""


@dataclasses.dataclass
class _Sequels:
    """Of one forward pass."""

    replays: list[_Replay] = dataclasses.field(default_factory=list)
    misses: int = 0
    pause: int = 1
    """Passes that go without a survey."""


_sequels = LRUCache[int, _Sequels](MOST_FORWARD_PASSES)


class BackwardPass:
    def __init__(self, run: RunBackward, keeps_graph: bool) -> None:
        self._run, self._keeps_graph = run, keeps_graph
        self._lesson: _Lesson | None = None

    @holding
    def replay(self) -> bool:
        """False if it has yet to be run. No other pass may be under way, or begin."""
        tape = recorder.own_tape()
        sequels = _sequels.setdefault(tape.fingerprint(), _Sequels())
        if sequels.pause or tape.site is None:
            sequels.pause = max(sequels.pause - 1, 0)
            return False
        cells: list[Cell] = []
        found = survey(functools.partial(self._run, True))
        if found and (layouts := _layouts_in(found, cells)) and (start := tape.position(cells)):
            facts = found.graph, found.sizes, layouts, start[:-1], tape.site
            if known := next((x for x in sequels.replays if x.facts == facts), None):
                _apply(known, found, cells)
                sequels.misses = 0
                if not self._keeps_graph:
                    survey(functools.partial(self._run, False))
                return True
            self._lesson = _Lesson(found, facts, start, sequels.replays)
        sequels.misses += 1
        sequels.pause = min(1 << sequels.misses >> MOST_AFTER_ONE, LONGEST_PAUSE)
        return False

    def run(self) -> object:
        result = self._run(self._keeps_graph)
        if self._lesson:
            with recorder.lock:
                self._lesson.keep()
        return result


class _Lesson:
    """Watches autograd run a pass. It holds no saved tensor, which would then have to be stored."""

    def __init__(
        self, found: Survey, facts: tuple[Any, ...], start: Bookmark, replays: list[_Replay]
    ) -> None:
        self._facts, self._start, self._replays = facts, start, replays
        self._interventions = recorder.interventions
        self._layers = {x.key: n for n, x in enumerate(found.layers) if x.key}
        places = {id(x): n for n, x in enumerate(found.tensors)}
        leaves = (x for x in found.tensors if x.is_leaf and x.requires_grad)
        self._leaves = [(x, places[id(x)], x.grad, places.get(id(x.grad))) for x in leaves]

    def keep(self) -> None:
        """If the pass has done nothing but add to the tape."""
        tape, gradients, accumulated = recorder.own_tape(), [], []
        excerpt = self._interventions == recorder.interventions and tape.excerpt(self._start)
        if not excerpt:
            return
        for leaf, place, old, place_of_old in self._leaves:
            x, cell = leaf.grad, find_cell(leaf.grad)
            slot = cell.slot if cell and cell.tape is tape.mark else -1
            if x is old:
                accumulated += [place_of_old] if place_of_old and slot in excerpt.written else []
            elif cell and slot in excerpt.slots and slot not in excerpt.joining:
                layout = Layout(tuple(x.shape), x.stride(), x.dtype, cell.nbytes)
                gradients.append(
                    _Gradient(place, slot, layout, x.storage_offset(), layout == Layout.of(x))
                )
            else:
                return
        keys = [(n, self._layers[x]) for n, x in enumerate(excerpt.numbers) if x in self._layers]
        self._replays.insert(0, _Replay(self._facts, excerpt, gradients, accumulated, keys))
        del self._replays[MOST_AFTER_ONE:]


def _layouts_in(found: Survey, cells: list[Cell]) -> bytes | None:
    """With its numbers and settings. Adds to `cells`."""
    if not {*map(type, found.tensors)} <= {*PLAIN}:
        return None
    on_host, ours = ([x for x in found.tensors if x.is_cpu == y] for y in (True, False))
    if any(x.dim() or x.requires_grad for x in on_host):
        return None
    numbers = [x.settings for x in found.layers], found.scalars, [x.item() for x in on_host]
    return repeats.describe(("", _settings), ours, {"": numbers}, cells)


def _settings() -> list[object]:
    """Those of torch's that a backward pass heeds."""
    narrow = torch.is_autocast_enabled(NAME) and private.autocast_dtype(NAME)
    return [narrow, torch.get_default_dtype(), *(x() for x in private.precisions.values())]


def _apply(known: _Replay, found: Survey, cells: list[Cell]) -> None:
    numbers = known.excerpt.numbers[:]
    for place, layer in known.keys:
        numbers[place] = found.layers[layer].key
    wholes: dict[int, Tensor] = {}
    with private.without_modes():
        made = [_made(x, wholes) for x in known.gradients]
        results = {slot: x.untyped_storage().cell for slot, x in wholes.items()}
        recorder.repeat(known.excerpt._replace(numbers=numbers), cells, results)
        for gradient, x in zip(known.gradients, made, strict=True):
            found.tensors[gradient.leaf].grad = x
    increment_version([found.tensors[n] for n in known.accumulated])


def _made(gradient: _Gradient, wholes: dict[int, Tensor]) -> Tensor:
    """Several may share a storage, as those of joined weights do."""
    _, slot, layout, offset, is_whole = gradient
    if is_whole and slot not in wholes:
        return wholes.setdefault(slot, new_tensor(layout))
    if slot not in wholes:
        wholes[slot] = new_tensor(Layout((layout.nbytes,), (1,), torch.uint8, layout.nbytes))
    storage = wholes[slot].untyped_storage()
    return private.tensor_over(storage, layout.dtype, offset, layout.shape, layout.strides)


def are_possible(create_graph: bool, inputs: Sequence[Any], accumulates: bool) -> bool:
    is_watched = torch.is_anomaly_enabled() or private.is_profiling()
    return accumulates and not (create_graph or inputs or is_watched or private.is_transformed())
