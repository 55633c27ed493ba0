"""Operators that gingham adds to torch. Each has a rule, and a kernel of plain torch for the CPU."""

from collections.abc import Callable
from typing import Any, TypeVar

import torch

from gingham.frontends.pytorch import private

F = TypeVar("F", bound=Callable[..., Any])
library = torch.library.Library(private.NAME, "DEF")
operators = getattr(torch.ops, private.NAME)
NAMES: list[str] = []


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
