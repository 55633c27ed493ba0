"""Parts an operation into its sizes and its **form**, which is all the rest.

Extents, strides and integer arguments are all sizes. But 0, 1 and -1 belong to the form, as does a sign, since
they decide what is empty and what broadcasts.
"""

import weakref
from collections.abc import Callable, Hashable, Iterator, Sequence
from typing import Any

import torch

from gingham.graph.sizes import SMALLEST, Symbolic, evaluator

NESTED = tuple, list


class Form:
    """There is one object for each, so that thousands can be compared quickly."""

    __slots__ = ("__weakref__",)


_forms = weakref.WeakValueDictionary[Hashable, Form]()


def form_for(skeleton: Hashable) -> Form:
    return _forms.setdefault(skeleton, Form())


def mapped(x: Any, change: Callable[[int], int]) -> Any:
    """The same tuple or list, with each size in it changed."""
    parts = [
        (change(y) if y > 1 else -change(-y) if y < -1 else y)
        if (kind := type(y)) is int
        else mapped(y, change)
        if isinstance(y, NESTED)
        else change(y)
        if kind is Symbolic
        else y
        for y in x
    ]
    return parts if type(x) is list else tuple.__new__(_kind_of(x), parts)


def _kind_of(x: tuple[Any, ...]) -> type[tuple[Any, ...]]:
    return tuple if type(x) is torch.Size else type(x)


def parted(x: Any) -> tuple[Hashable, tuple[int, ...]]:
    """Its skeleton, which is the same for all of one form, and its sizes in the order of `mapped`."""
    skeleton: list[Any] = []
    sizes: list[int] = []
    _part(x, skeleton.append, sizes.append)
    return tuple(skeleton), tuple(sizes)


def _part(x: Any, keep: Callable[[Any], None], take: Callable[[int], None]) -> None:
    for y in x:
        if (kind := type(y)) is int:
            if y > 1:
                take(y)
                y = SMALLEST
            elif y < -1:
                take(-y)
                y = -SMALLEST
        elif kind is Symbolic:
            take(y)
            y = SMALLEST
        elif isinstance(y, NESTED):
            keep(tuple)
            _part(y, keep, take)
            y = ...
        keep(y)


def paths_in(x: Any) -> Iterator[tuple[int, ...]]:
    """The subscripts that lead to each of its sizes."""
    for n, y in enumerate(x):
        if isinstance(y, NESTED):
            yield from ((n, *rest) for rest in paths_in(y))
        elif type(y) is int and abs(y) >= SMALLEST:
            yield (n,)


def builder(x: Any) -> Callable[[Sequence[int]], Any]:
    """From the symbols' values to the same with plain sizes, many times as fast as `mapped`."""
    sizes: list[int] = []
    scope: dict[str, Any] = {"new": tuple.__new__}

    def named(value: object) -> str:
        scope[name := f"c{len(scope)}"] = value
        return name

    def spelled(y: Any) -> str:
        if type(y) is Symbolic:
            sizes.append(y)
            return f"v[{len(sizes) - 1}]"
        before = len(sizes)
        parts = "".join(f"{spelled(z)}," for z in y) if isinstance(y, NESTED) else ""
        if len(sizes) == before:
            return named(y)
        if isinstance(y, list):
            return f"[{parts}]"
        return f"({parts})" if _kind_of(y) is tuple else f"new({named(type(y))}, ({parts}))"

    build, values_at = eval(f"lambda v: {spelled(x)}", scope), evaluator(sizes)
    return lambda symbols: build(values_at(symbols))
