"""Parts an operation into its sizes and its **form**, which is all the rest.

Extents, strides and integer arguments are all sizes. But 0, 1 and -1 belong to the form, as does a sign, since
they decide what is empty and what broadcasts.
"""

import weakref
from collections.abc import Callable, Hashable
from typing import Any

import torch

from gingham.graph.sizes import SMALLEST, Symbolic


class Form:
    """There is one object for each, so that thousands can be compared quickly."""

    __slots__ = ("__weakref__",)


_forms = weakref.WeakValueDictionary[Hashable, Form]()


def form_for(skeleton: Hashable) -> Form:
    return _forms.setdefault(skeleton, Form())


def mapped(x: Any, change: Callable[[int], int]) -> Any:
    """The same tuples and lists, with each size in them changed."""
    kind = type(x)
    if kind is int:
        return change(x) if x > 1 else -change(-x) if x < -1 else x
    if kind is tuple or kind is torch.Size:
        return tuple([mapped(y, change) for y in x])
    if isinstance(x, tuple):
        return tuple.__new__(kind, [mapped(y, change) for y in x])
    if kind is list:
        return [mapped(y, change) for y in x]
    return change(x) if kind is Symbolic else x


def parted(x: Any) -> tuple[Hashable, tuple[int, ...]]:
    """Its skeleton, which is the same for all of one form, and its sizes."""
    sizes: list[int] = []

    def take(size: int) -> int:
        sizes.append(size)
        return SMALLEST

    return mapped(x, take), tuple(sizes)
