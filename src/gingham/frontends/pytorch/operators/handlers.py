"""Operators that cannot simply be recorded, since they make storages, read values, or draw random keys.

A handler takes the operator's own arguments. If it returns NotImplemented, the operation goes on its way.
"""

import functools
from collections.abc import Callable, Hashable, Sequence
from typing import Any

import torch
from cachetools import LRUCache

from gingham.frontends.pytorch import private
from gingham.frontends.pytorch.operators import counts, random, transfers, updates
from gingham.frontends.pytorch.private import Tensor
from gingham.frontends.pytorch.recording.optimizers import is_making_state
from gingham.frontends.pytorch.recording.recorder import recorder
from gingham.frontends.pytorch.storage import (
    Cell,
    Layout,
    all_bytes,
    cell_of,
    new_storage,
    new_tensor,
    storage_over,
)
from gingham.graph.tensor import MOST_PIECES

aten = torch.ops.aten
LARGEST_CHAINED, FEW_LENGTHS = 1 << 16, 2
_list_lengths = LRUCache[Hashable, set[int]](256)


@functools.lru_cache(4096)
def _layout_of_empty(size: tuple[int, ...], dtype: torch.dtype, memory_format: Any) -> Layout:
    return Layout.of(
        aten.empty.memory_format(size, dtype=dtype, memory_format=memory_format, device="meta")
    )


def empty(size: Sequence[int], *, dtype: Any = None, memory_format: Any = None, **_: Any) -> Tensor:
    return new_tensor(
        _layout_of_empty(tuple(size), dtype or torch.get_default_dtype(), memory_format)
    )


def empty_strided(
    size: Sequence[int], strides: Sequence[int], *, dtype: Any = None, **_: Any
) -> Tensor:
    return new_tensor(
        Layout.of(aten.empty_strided.default(size, strides, dtype=dtype, device="meta"))
    )


def resize_(x: Tensor, size: Sequence[int], *, memory_format: Any = None) -> Tensor:
    """A storage cannot grow, so a larger tensor gets another. The two share a cell, which can."""
    if list(x.shape) == list(size) and memory_format is None:
        return x
    like = torch.empty(size, dtype=x.dtype, memory_format=memory_format, device="meta")
    storage, needed = x.untyped_storage(), (x.storage_offset() + like.numel()) * x.itemsize
    if like.numel() and needed > storage.nbytes():
        if (cell := cell_of(x)).nbytes:
            _grow(cell, needed, x.dtype)
            storage = storage_over(cell, storage.data_ptr())
        else:
            storage = new_storage(needed)
    return x.set_(storage, x.storage_offset(), like.shape, like.stride())


def _grow(cell: Cell, nbytes: int, dtype: torch.dtype) -> None:
    if nbytes > cell.nbytes:
        old = all_bytes(cell).view(torch.uint8 if cell.nbytes % dtype.itemsize else dtype)
        new = torch.cat([old, old.new_zeros((nbytes - cell.nbytes) // old.itemsize)])
        recorder.replace(cell, recorder.value_of(cell_of(new)))
        cell.grow(nbytes)


def zero_(x: Tensor) -> Any:
    """An optimizer's new state comes from the host, so that its first step is the same program as the next."""
    return x.copy_(torch.zeros_like(x, device="cpu")) if is_making_state() else NotImplemented


def arange(start: Any, end: Any, step: Any = 1, **options: Any) -> Any:
    """Positions that begin further on in each call are the same program."""
    if not all(type(x) is int for x in (start, end, step)):
        return made_on_host("arange")(start, end, step, **options)
    if not (start and (end - start) * step > 0):
        return NotImplemented
    count = len(range(start, end, step))
    return (torch.arange(count, device=private.NAME) * step + start).to(
        options.get("dtype") or torch.int64
    )


def cat(tensors: Sequence[Tensor], dim: int = 0) -> Any:
    """A long list is joined a few at a time, so that lists of any length take the same few operations.

    A tree of joins still has many forms. So small tensors whose number keeps changing are joined in a chain.
    """
    count, join = len(tensors), functools.partial(aten.cat.default, dim=dim)
    kinds = count > MOST_PIECES and {(x.dtype, x.shape, x.stride(), x.device) for x in tensors}
    if not kinds or len(kinds) > 1:
        return NotImplemented
    groups = [tensors[n : n + MOST_PIECES] for n in range(0, count, MOST_PIECES)]
    if count * tensors[0].numel() <= LARGEST_CHAINED:
        if len(lengths := _list_lengths.setdefault(kinds.pop(), set())) <= FEW_LENGTHS:
            lengths.add(count)
        if len(lengths) > FEW_LENGTHS:
            return functools.reduce(
                lambda *pair: join(pair), [*map(join, groups[:-1]), *groups[-1]]
            )
    return join(list(map(join, groups)))


def made_on_host(name: str) -> Callable[..., Any]:
    """For a table that depends on no tensor."""

    def make(*arguments: Any, **options: Any) -> Tensor:
        given = (x.cpu() if isinstance(x, torch.Tensor) else x for x in arguments)
        return transfers.to_device(getattr(aten, name)(*given, **options | {"device": "cpu"}))

    return make


def histc(x: Tensor, *options: Any) -> Any:
    """CUDA counts integers too, and mixtures of experts rely on that."""
    return NotImplemented if x.is_floating_point() else x.float().histc(*options).to(x.dtype)


def equal(a: Tensor, b: Tensor) -> bool:
    return bool(a.shape == b.shape and (a == b).all())


def unscale_(*_: Any) -> Any:
    recorder.note_scaling(True)
    return NotImplemented


SETTLED_BY_FACTS = "_to_copy", "copy_", "cat"
"""If one of these lets a call go on its way, it would do so for any equal call."""
HANDLERS: dict[str, Callable[..., Any]] = {
    "empty.memory_format": empty,
    "empty_strided": empty_strided,
    "resize_": resize_,
    "zero_": zero_,
    "set_": lambda x: x.set_(new_storage(0), 0, [0], [1]),
    "copy_": transfers.copy_,
    "_to_copy": transfers.to_copy,
    "_local_scalar_dense": transfers.item,
    "equal": equal,
    "allclose": lambda *arguments: bool(torch.isclose(*arguments).all()),
    "arange.start": arange,
    "arange.start_step": arange,
    "cat": cat,
    "index.Tensor": counts.index,
    "_index_put_impl_": counts.index_put_,
    "repeat_interleave.Tensor": counts.repeat_interleave,
    "_unique2": counts.unique,
    "histc": histc,
    "_fused_adam_.*": functools.partial(updates.fused_adam, False),
    "_fused_adamw_.*": functools.partial(updates.fused_adam, True),
    "_fused_sgd_.*": functools.partial(updates.with_like_strides, aten._fused_sgd_),
    "_fused_adagrad_.*": functools.partial(updates.with_like_strides, aten._fused_adagrad_),
    "_amp_foreach_non_finite_check_and_unscale_": unscale_,
    **{
        name: getattr(counts, name)
        for name in """nonzero index_put_ index_put masked_select bincount unique_dim
        unique_consecutive""".split()
    },
    **{
        f"{name}.*": made_on_host(name)
        for name in """linspace logspace range tril_indices triu_indices fft_fftfreq fft_rfftfreq
        kaiser_window""".split()
    },
    **{
        f"{name}.*": getattr(random, name)
        for name in """uniform_ normal_ exponential_ bernoulli_ bernoulli random_ randperm multinomial
        native_dropout""".split()
    },
}
