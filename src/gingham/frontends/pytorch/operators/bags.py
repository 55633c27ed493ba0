"""`embedding_bag` as a lookup and a segmented reduction, whose gradients autograd knows already."""

from typing import Any

import torch
from torch.nn import functional

from gingham.frontends.pytorch import private
from gingham.frontends.pytorch.private import Tensor
from gingham.frontends.pytorch.storage import is_ours

SUM, MEAN, MAX = range(3)


def embedding_bag(
    table: Tensor,
    rows: Tensor,
    offsets: Tensor,
    by_frequency: bool = False,
    mode: int = SUM,
    is_sparse: bool = False,
    weights: Tensor | None = None,
    has_last_offset: bool = False,
    padding: int | None = None,
) -> Any:
    """The results after the first serve only torch's own gradient, and are empty."""
    if by_frequency or not _is_usual(table, rows, offsets, mode, weights):
        options = by_frequency, mode, is_sparse, weights, has_last_offset, padding
        plainly = private.composite_kernel(torch.ops.aten.embedding_bag.padding_idx)
        return plainly(table, rows, offsets, *options)
    count, offsets = len(offsets) - has_last_offset, offsets.long()
    private.require(
        (offsets[0] == 0) & (offsets[-1] <= len(rows)),
        "offsets must begin with 0, and cannot be greater than the input's length",
    )
    places = torch.arange(len(rows), device=rows.device)
    # Padding, and whatever follows the last offset, goes into a spare bag.
    bags = torch.searchsorted(offsets, places, right=True).sub(1).clamp(min=0)
    bags = bags if padding is None else bags.masked_fill(rows == padding % len(table), count)
    terms = functional.embedding(rows, table, padding, sparse=is_sparse)
    terms = terms.to(torch.promote_types(terms.dtype, torch.float32))
    terms = terms if weights is None else terms * weights[:, None]
    zeros = terms.new_zeros(count + 1, table.shape[1])
    if mode == MAX:
        terms = terms.where(_is_first_maximum(terms.detach(), bags, zeros), 0)
    totals = zeros.index_add(0, bags, terms)
    if mode == MEAN:
        sizes = bags.new_zeros(count + 1).index_add(0, bags, torch.ones_like(bags))
        totals = totals / sizes.clamp(min=1)[:, None]
    return totals[:count].to(table.dtype, copy=True), *(rows.new_empty(0) for _ in range(3))


def _is_first_maximum(terms: Tensor, bags: Tensor, zeros: Tensor) -> Tensor:
    """Of equal terms, the first gets the whole gradient. A NaN counts only at the head of its bag."""

    def among_bag(x: Tensor, how: str) -> Tensor:
        spread = bags[:, None].expand_as(terms)
        return zeros.to(x.dtype).scatter_reduce(0, spread, x, how, include_self=False)[bags]

    places = torch.arange(len(terms), device=terms.device)[:, None].expand_as(terms)
    heads = among_bag(places, "amin") == places
    terms = terms.where(~terms.isnan(), torch.where(heads, torch.inf, -torch.inf))
    return among_bag(places.where(terms == among_bag(terms, "amax"), len(terms)), "amin") == places


def _is_usual(table: Tensor, rows: Tensor, offsets: Tensor, mode: int, weights: Any) -> bool:
    """Otherwise torch's own steps serve, or name the mistake."""
    are_positions = (
        is_ours(x) and x.dim() == 1 and len(x) and x.dtype in (torch.int32, torch.int64)
        for x in (rows, offsets)
    )
    fits = weights is None or (mode, weights.dtype, weights.shape) == (SUM, table.dtype, rows.shape)
    return all(are_positions) and fits and table.dim() == 2 and table.is_floating_point()
