"""Operators that cannot simply be recorded, since they make storages, read values, or draw random keys.

A handler takes the operator's own arguments. If it returns NotImplemented, the operation goes on its way.
"""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import torch

from gingham.frontends.pytorch import private
from gingham.frontends.pytorch.operators import random, transfers, updates
from gingham.frontends.pytorch.private import Tensor
from gingham.frontends.pytorch.recording.optimizers import is_making_state
from gingham.frontends.pytorch.recording.recorder import recorder
from gingham.frontends.pytorch.storage import (
    Cell,
    Layout,
    all_bytes,
    cell_of,
    is_ours,
    new_storage,
    new_tensor,
    storage_over,
)

aten = torch.ops.aten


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


def made_on_host(name: str) -> Callable[..., Any]:
    """For a table that depends on no tensor."""

    def make(*arguments: Any, **options: Any) -> Tensor:
        given = (x.cpu() if isinstance(x, torch.Tensor) else x for x in arguments)
        return transfers.to_device(getattr(aten, name)(*given, **options | {"device": "cpu"}))

    return make


# Results whose size depends on the data. The mask must be read in any case, so the host counts it.


def nonzero(x: Tensor) -> Tensor:
    return transfers.to_device(transfers.to_host(x if x.dtype == torch.bool else x != 0).nonzero())


def _is_mask(index: Tensor | None) -> bool:
    return index is not None and index.dtype in (torch.bool, torch.uint8)


def _as_positions(x: Tensor, indices: Sequence[Tensor | None]) -> list[Tensor | None] | None:
    """With masks as the positions of their ones, all on the device. None if they are so already."""
    if not any(_is_mask(y) or not (y is None or is_ours(y)) for y in indices):
        return None
    positions: list[Tensor | None] = []
    for index in indices:
        if index is None or not _is_mask(index):
            positions.append(index if index is None else index.to(x.device))
            continue
        if x.shape[len(positions) :][: index.dim()] != index.shape:
            raise IndexError(
                f"The shape of the mask {list(index.shape)} does not match the shape of the indexed "
                f"tensor {list(x.shape)} at index {len(positions)}"
            )
        positions += [y.to(x.device) for y in index.cpu().nonzero().unbind(1)]
    return positions


def index(x: Tensor, indices: Sequence[Tensor | None]) -> Any:
    _require_on_device(x)
    return (
        NotImplemented
        if (found := _as_positions(x, indices)) is None
        else aten.index.Tensor(x, found)
    )


def index_put_(
    x: Tensor, indices: Sequence[Any], values: Tensor, accumulates: bool = False, *_: Any
) -> Any:
    _require_on_device(x)
    mask, *others = indices
    is_scalar = isinstance(values, torch.Tensor) and values.numel() == 1 and values.dtype == x.dtype
    if (
        is_scalar
        and not (others or accumulates)
        and _is_mask(mask)
        and x.shape[: mask.dim()] == mask.shape
    ):
        spread = mask.to(x.device, torch.bool).view(*mask.shape, *[1] * (x.dim() - mask.dim()))
        return x.masked_fill_(spread, values.reshape(()))
    if (found := _as_positions(x, indices)) is None:
        return NotImplemented
    return aten.index_put_.default(x, found, values, accumulates)


def _require_on_device(x: Tensor) -> None:
    if not is_ours(x):
        raise RuntimeError(
            f"indices should be either on cpu or on the same device as the indexed tensor ({x.device})"
        )


def index_put(x: Tensor, *arguments: Any) -> Tensor:
    return aten.index_put_.default(x.clone(), *arguments)


def masked_select(x: Tensor, mask: Tensor) -> Any:
    if mask.dtype != torch.bool:
        return NotImplemented
    x, mask = torch.broadcast_tensors(x, mask)
    return x.flatten()[mask.flatten()]


def repeat_interleave(counts: Tensor, **options: Any) -> Tensor:
    return transfers.to_device(aten.repeat_interleave.Tensor(counts.cpu(), **options))


def bincount(x: Tensor, weights: Tensor | None = None, least: int = 0) -> Any:
    is_plain = x.dim() == 1 and x.numel() and not x.is_floating_point() and least >= 0
    if not is_plain or (
        weights is not None and (weights.shape != x.shape or not weights.is_floating_point())
    ):
        return NotImplemented
    lowest, highest = torch.stack(x.aminmax()).tolist()
    if lowest < 0:
        return NotImplemented
    x = x.long()
    terms = torch.ones_like(x) if weights is None else weights
    terms = terms.double() if terms.itemsize == 2 else terms
    return terms.new_zeros(max(highest + 1, least)).index_add(0, x, terms)


def histc(x: Tensor, *options: Any) -> Any:
    """CUDA counts integers too, and mixtures of experts rely on that."""
    return NotImplemented if x.is_floating_point() else x.float().histc(*options).to(x.dtype)


def equal(a: Tensor, b: Tensor) -> bool:
    return bool(a.shape == b.shape and (a == b).all())


def unscale_(*_: Any) -> Any:
    recorder.note_scaling(True)
    return NotImplemented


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
    "nonzero": nonzero,
    "index.Tensor": index,
    "index_put_": index_put_,
    "_index_put_impl_": index_put_,
    "index_put": index_put,
    "masked_select": masked_select,
    "repeat_interleave.Tensor": repeat_interleave,
    "bincount": bincount,
    "histc": histc,
    "_fused_adam_.*": functools.partial(updates.fused_adam, False),
    "_fused_adamw_.*": functools.partial(updates.fused_adam, True),
    "_fused_sgd_.*": functools.partial(updates.with_like_strides, aten._fused_sgd_),
    "_fused_adagrad_.*": functools.partial(updates.with_like_strides, aten._fused_adagrad_),
    "_amp_foreach_non_finite_check_and_unscale_": unscale_,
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
