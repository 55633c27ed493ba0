"""What happens around a backward pass.

The tape runs as the pass ends, so that a failure of the step is raised by `backward()`, before any optimizer
sees it. The gradients are then as they were before the call.
"""

from collections.abc import Callable, Iterator
from typing import Any

import torch

from gingham.frontends.pytorch import private, unwinding
from gingham.frontends.pytorch.private import Tensor, replace
from gingham.frontends.pytorch.recording import authors, replays
from gingham.frontends.pytorch.recording.recorder import recorder
from gingham.frontends.pytorch.storage import find_cell

_under_way: set[replays.BackwardPass] = set()


def _grad(original: Callable[..., Any], *arguments: Any, **options: Any) -> Any:
    by = authors.current.authorship
    with (
        authors.writing_as(by if by.is_backward else authors.Authorship(by.author, True)),
        # A thread of autograd's own has no stack of the user's, and races with an outer pass.
        torch.autograd.set_multithreading_enabled(False),
    ):
        return unwinding.raising_it(original, *arguments, **options)


def _backward(original: Callable[..., Any], tensors: Any, *arguments: Any, **options: Any) -> None:
    roots = private.tree_leaves(tensors)
    try:
        for cell in filter(None, map(find_cell, roots)):
            recorder.failures.require_sound(cell)
        _grad(original, tensors, *arguments, **options)
        recorder.after_backward()
    except Exception:
        for leaf in _leaves(roots):
            grad = leaf.grad
            is_sparse = grad is not None and grad.is_sparse
            if (own := find_cell(private.values_of(grad) if is_sparse else grad)) and own.loss:
                leaf.grad = None
        raise


def _run_engine(original: Callable[..., Any], *arguments: Any, **options: Any) -> Any:
    roots, upstream, keeps, creates, inputs, *rest = arguments

    def run(keeps_graph: bool) -> Any:
        return original(roots, upstream, keeps_graph, creates, inputs, *rest, **options)

    backward = replays.BackwardPass(run, keeps)
    try:
        with recorder.lock:
            _under_way.add(backward)
            is_alone = len(_under_way) == 1
            is_usual = is_alone and replays.are_possible(
                creates, inputs, options["accumulate_grad"]
            )
            if is_usual and backward.replay():
                return ()
        return backward.run()
    finally:
        _under_way.discard(backward)


def _leaves(roots: list[Any]) -> Iterator[Tensor]:
    nodes = [getattr(x, "grad_fn", x) for x in roots]
    seen = set()
    while nodes:
        if hasattr(node := nodes.pop(), "next_functions") and node not in seen:
            seen.add(node)
            nodes += [x for x, _ in node.next_functions]
            if isinstance(leaf := getattr(node, "variable", None), torch.Tensor):
                yield leaf


def install() -> None:
    torch.autograd.set_multithreading_enabled(False)  # For whoever has imported those already.
    replace(torch.autograd, "grad", _grad)
    replace(torch.autograd, "backward", _backward)
    replace(torch.autograd, private.RUN_BACKWARD, _run_engine)
