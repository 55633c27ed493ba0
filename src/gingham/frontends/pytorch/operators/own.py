"""Operators that gingham adds to torch. Each has a rule, and a kernel of plain torch for the CPU.

A layer that is one operator has another for its gradient, and that has no derivative itself. For anything
beyond a first derivative, such a layer falls back on plain operations.
"""

from collections.abc import Callable, Sequence
from typing import Any, TypeVar

import torch

from gingham.frontends.pytorch import private
from gingham.frontends.pytorch.private import Tensor

F = TypeVar("F", bound=Callable[..., Any])
library = torch.library.Library(private.NAME, "DEF")
operators = getattr(torch.ops, private.NAME)
NAMES: list[str] = []


def is_first_order(*upstream: Tensor) -> bool:
    """In a backward pass: its gradients will be neither differentiated nor batched."""
    return not (torch.is_grad_enabled() or private.is_transformed(*upstream))


def plain_gradients(
    function: Callable[..., Any], operands: Sequence[Tensor], upstream: Sequence[Tensor]
) -> list[Tensor | None]:
    """In a backward pass: computes a layer again in plain operations, and leaves the rest to autograd."""
    keeps_graph = torch.is_grad_enabled()
    with torch.enable_grad(), private.without_autocast():
        own = [x.view_as(x) for x in operands]  # One operand may be made of another, or be it.
        wanted = [x for x in own if x.requires_grad]
        found = iter(
            torch.autograd.grad(
                function(*own), wanted, upstream, create_graph=keeps_graph, allow_unused=True
            )
        )
    return [next(found) if x.requires_grad else None for x in own]


def define(signature: str, shapes: Callable[..., Any]) -> Callable[[F], F]:
    """The function is the CPU's kernel, and `shapes` the meta device's."""

    def register(function: F) -> F:
        library.define((name := function.__name__) + signature)
        library.impl(name, function, "CPU")
        library.impl(name, shapes, "Meta")
        library.impl(name, torch.library.fallthrough_kernel, "Autograd")
        NAMES.append(f"{private.NAME}::{name}")
        return function

    return register
