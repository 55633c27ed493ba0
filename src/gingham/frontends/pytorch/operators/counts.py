"""Handlers for results whose size depends on the data.

The script will ask for that size, so a mask must be read in any case, and the host counts it. All else stays
on the device. Distinct values are those that differ from their neighbour after a sort.
"""

from collections.abc import Sequence
from typing import Any

import torch

from gingham.frontends.pytorch.host import on_one_thread
from gingham.frontends.pytorch.operators import transfers
from gingham.frontends.pytorch.private import Tensor
from gingham.frontends.pytorch.storage import is_ours

aten = torch.ops.aten
MOST_COLUMNS = 8
"""Each takes a sort."""


def _ones_in(mask: Tensor) -> Tensor:
    with on_one_thread():
        return mask.nonzero()


def nonzero(x: Tensor) -> Tensor:
    return transfers.to_device(_ones_in(transfers.to_host(x if x.dtype == torch.bool else x != 0)))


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
        positions += [y.to(x.device) for y in _ones_in(index.cpu()).unbind(1)]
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


def _distinct(x: Tensor, dim: int | None, sorts: bool, inverts: bool, counts: bool) -> Any:
    """Elements, or slices along `dim`. Then each one's place among those, and how often they come."""
    if not x.numel() or x.is_complex() or not (dim is None or -x.dim() <= dim < x.dim()):
        return NotImplemented
    slices = x.flatten() if dim is None else x.movedim(dim, 0)
    rows, order = slices.reshape(len(slices), -1), torch.arange(len(slices), device=x.device)
    if sorts and rows.shape[1] > MOST_COLUMNS:
        return NotImplemented
    for column in rows.unbind(1)[::-1] if sorts else ():
        order = order[column[order].argsort(stable=True)]
    is_new = ((rows := rows[order]) != rows.roll(1, 0)).any(1)
    is_new[0] = True
    starts, inverse, sizes = is_new.nonzero()[:, 0], order.new_empty(0), order.new_empty(0)
    if inverts:
        inverse = torch.empty_like(order).index_copy_(0, order, is_new.cumsum(0) - 1)
        inverse = inverse.view(x.shape if dim is None else -1)
    if counts:
        sizes = starts.diff(append=starts.new_full([1], len(rows)))
    return slices[order[starts]].movedim(0, dim or 0), inverse, sizes


def unique(x: Tensor, _: bool = True, inverts: bool = False, counts: bool = False) -> Any:
    return _distinct(x, None, True, inverts, counts)


def unique_dim(
    x: Tensor, dim: int, _: bool = True, inverts: bool = False, counts: bool = False
) -> Any:
    return _distinct(x, dim, True, inverts, counts)


def unique_consecutive(
    x: Tensor, inverts: bool = False, counts: bool = False, dim: int | None = None
) -> Any:
    return _distinct(x, dim, False, inverts, counts)
