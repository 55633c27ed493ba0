"""Sparse tensors in the coordinate layout, each of which is a pair of dense ones.

Where a sparse tensor meets a dense one, the work is a gather and a scatter on the device. Otherwise every
step of a graph network or a sparse embedding would copy the dense one to the host. Arithmetic among sparse
tensors gives results of unknown size, and is left to torch's CPU.
"""

import functools
from collections.abc import Callable
from typing import Any

import torch

from gingham.frontends.pytorch import private
from gingham.frontends.pytorch.operators.fallback import run_unknown
from gingham.frontends.pytorch.private import Tensor, indices_of, values_of
from gingham.frontends.pytorch.storage import is_ours

STRUCTURE = """_sparse_coo_tensor_with_dims _sparse_coo_tensor_with_dims_and_tensors indices values _indices
    _values _nnz sparse_dim dense_dim is_coalesced _coalesced_ empty.memory_format empty_like clone copy_
    copy_sparse_to_sparse_ resize_as_sparse_ sparse_resize_ sparse_resize_and_clear_ zero_"""
"""These only pack and unpack the pair."""


def _are_usual(sparse: Tensor, *dense: Tensor) -> bool:
    """Otherwise the CPU serves, or names the mistake."""
    are_alike = all(is_ours(x) and x.dtype == sparse.dtype for x in (sparse, *dense))
    has_layouts = sparse.is_sparse and all(x.layout == torch.strided for x in dense)
    return are_alike and has_layouts and sparse.is_floating_point() and sparse.sparse_dim() > 0


def _mm(a: Tensor, b: Tensor) -> Any:
    if not (_are_usual(a, b) and a.sparse_dim() == a.dim() == b.dim() == 2 and a.size(1) == len(b)):
        return NotImplemented
    rows, columns = indices_of(a)
    terms = values_of(a)[:, None] * b.index_select(0, columns)
    return b.new_zeros(len(a), b.shape[1]).index_add(0, rows, terms)


def _addmm(x: Tensor, a: Tensor, b: Tensor, *, beta: Any = 1, alpha: Any = 1) -> Any:
    if not _are_usual(a, x) or (product := _mm(a, b)) is NotImplemented:
        return NotImplemented
    x = x.expand_as(product)
    return (product * alpha).add(x, alpha=beta) if beta else product * alpha


def _add_(x: Tensor, other: Any, *, alpha: Any = 1) -> Any:
    if not (isinstance(other, torch.Tensor) and _are_usual(other, x) and x.shape == other.shape):
        return NotImplemented
    return x.index_put_(tuple(indices_of(other)), values_of(other) * alpha, accumulate=True)


def _to_dense(x: Tensor, dtype: Any = None, *_: Any) -> Any:
    return NotImplemented if dtype else _add_(values_of(x).new_zeros(x.shape), x)


def _sparse_mask(x: Tensor, mask: Tensor) -> Any:
    if not (_are_usual(mask, x) and x.shape == mask.shape):
        return NotImplemented
    values_of(result := mask.clone()).copy_(x[tuple(indices_of(mask))])
    return result


KERNELS: dict[str, Callable[..., Any]] = {
    "mm": _mm,
    "addmm": _addmm,
    "add_.Tensor": _add_,
    "_to_dense": _to_dense,
    "sparse_mask": _sparse_mask,
}


def _run(name: str, *arguments: Any, **options: Any) -> Any:
    if (result := KERNELS[name](*arguments, **options)) is NotImplemented:
        return run_unknown(private.overload_named(f"aten::{name}"), *arguments, **options)
    return result


def register(aten: torch.library.Library) -> None:
    for name in STRUCTURE.split():
        kernel = private.cpu_kernel(private.overload_named(f"aten::{name}"), is_sparse=True)
        aten.impl(name, kernel, private.SPARSE_KEY)
    for name in KERNELS:
        aten.impl(name, functools.partial(_run, name), private.SPARSE_KEY)
    # Torch's own way to their `out` forms would pick the wrong layout.
    for name in ("mm", "addmm"):
        aten.impl(name, functools.partial(_run, name), private.COMPRESSED_KEY)
