"""Asks torch what a backward pass would depend on, without running it.

Torch has a place for a compiler of backward passes. It walks the graph in C++, and finds the compiler's
program by all that could change the pass: the nodes, their edges, what they have saved, and their hooks. Our
"program" is only an object that stands for such a graph, and "running" it returns the tensors that torch has
gathered.

A graph with a hook or with a script's own function has no survey, since only running it shows what it does.
"""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch

from gingham.base.interruptions import is_interruption
from gingham.frontends.pytorch import private
from gingham.frontends.pytorch.private import Tensor

MOST_GRAPHS = 64
"""Torch forgets none by itself."""
_graphs: list[None] = []
"""One for each that it has come to know since."""


class Layer(torch.autograd.Function):  # type: ignore[misc]
    """Its gradient follows from the tensors that it saves, its context's `settings`, and a random `key`."""


class Survey(NamedTuple):
    graph: object
    tensors: list[Tensor]
    """The gradient that it starts from, what the nodes have saved, and each leaf with its gradient so far."""
    sizes: list[int]
    scalars: list[Any]
    layers: list[Any]
    """The context of each `Layer`."""


_found: list[Survey] = []


class _Surveyor:
    """Torch leads it through a new graph, in which no gradient flows.

    A node's saved tensors are swapped for stand-ins meanwhile, so it may give up only between nodes. Torch 2.11
    never lets go of those, so they are emptied at the end.
    """

    def begin_capture(self, tensors: list[Tensor], *numbers: Any) -> tuple[Any, ...]:
        _graphs.append(None)
        self._stand_ins, self._is_plain = [x.detach() for x in tensors], True
        return "", self._stand_ins, *map(list, numbers[:2])

    def set_node_origin(self, _: str, __: int, context: Any) -> None:
        if not (self._is_plain and (context is None or _is_layer(context))):
            self._give_up()
        if context:
            context.set_materialize_grads(False)  # Its zeros would be recorded.

    def proxy_call_backward(self, _: Any, results: Sequence[Any], *rest: Any) -> tuple[None, ...]:
        rest[2].set_materialize_grads(True)
        return (None,) * len(results)

    def bind_function(self, name: str, function: object, is_custom: bool, *rest: Any) -> Any:
        self._is_plain &= not is_custom
        return name if is_custom else private.bind_backward_function(name, function, False, *rest)

    def unpack_hook(self, *_: int) -> Tensor:
        self._is_plain = False
        return torch.empty(0, device="cpu")

    def apply_functional(self, *arguments: Any) -> list[None]:
        return [None] * len(arguments[-1])

    def end_capture(self, _: object) -> tuple[Callable[..., list[Tensor]], object]:
        (self._empty if self._is_plain else self._give_up)()
        return _note, lambda: None

    def close(self) -> None:
        pass

    def _empty(self) -> None:
        for x in self._stand_ins:
            x.data = torch.empty(0, device="cpu")

    def _give_up(self, *_: object) -> None:
        self._empty()
        raise NotImplementedError

    validate_outputs = apply_functional
    pre_hook = post_hook = tensor_pre_hook = cpp_tensor_pre_hook = _give_up


def _is_layer(callback: object) -> bool:
    return issubclass(private.function_of(callback), Layer)


def _note(*parts: Any) -> list[Tensor]:
    if not all(map(_is_layer, parts[4])):  # A hook that follows a leaf's gradient shows only here.
        raise NotImplementedError
    _found.append(Survey(*parts[:5]))
    return []


def survey(run_backward: Callable[[], object]) -> Survey | None:
    """The graph is freed if that call would have freed it. No other pass may be under way."""
    if len(_graphs) > MOST_GRAPHS:
        private.forget_backward_graphs()
        _graphs.clear()
    try:
        with private.backward_compiler(_Surveyor), private.without_torch_functions():
            run_backward()
        return _found.pop()
    except Exception as error:
        if is_interruption(error):
            raise
        _graphs.append(None)
        return None
    finally:
        _found.clear()
