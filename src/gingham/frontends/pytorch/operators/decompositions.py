"""Rarer operators in terms of common ones, where torch has no decomposition of its own.

Their arguments have passed a rehearsal. One that raises leaves its operation to the CPU.
"""

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import linalg

from gingham.frontends.pytorch import private
from gingham.frontends.pytorch.operators.own import define, operators
from gingham.frontends.pytorch.private import Tensor

aten = torch.ops.aten
Function = Callable[..., Any]
DECOMPOSITIONS: dict[str, Function] = {}
MOST_PAIRS = 1 << 28


def decomposes(names: str) -> Callable[[Function], Function]:
    def register(function: Function) -> Function:
        DECOMPOSITIONS.update(dict.fromkeys(names.split(), function))
        return function

    return register


def _gradients(function: Function, g: Tensor, *operands: Tensor) -> Sequence[Tensor]:
    with private.with_autograd():
        leaves = [x.detach().clone().requires_grad_() for x in operands]
        found: Sequence[Tensor] = torch.autograd.grad(
            function(*leaves), leaves, g, materialize_grads=True
        )
    return found


def _of_torch(name: str) -> Any:
    return private.decomposition(private.overload_named(f"aten::{name}"))


# Linear systems


def _identity(like: Tensor) -> Tensor:
    return torch.eye(like.shape[-1], dtype=like.dtype, device=like.device).expand_as(like)


def _shape_of_order(swaps: Tensor, height: int) -> Tensor:
    return swaps.new_empty(*swaps.shape[:-1], height, dtype=torch.int64)


@define("(Tensor swaps, int height) -> Tensor", _shape_of_order)
def order_of_rows(swaps: Tensor, height: int) -> Tensor:
    """Where each row comes from, after LAPACK's exchanges."""
    factors = torch.empty(*swaps.shape[:-1], height, swaps.shape[-1], device="cpu")
    return torch.lu_unpack(factors, swaps, unpack_data=False)[0].argmax(-2)


@decomposes("lu_unpack")
def _lu_unpack(
    factors: Tensor, swaps: Tensor, has_data: bool = True, has_order: bool = True
) -> Any:
    height, steps = factors.shape[-2], min(factors.shape[-2:])
    eye = torch.eye(height, dtype=factors.dtype, device=factors.device)
    order = eye[operators.order_of_rows(swaps, height)].mT if has_order else eye[:0]
    return order, factors[..., :steps].tril(-1) + eye[:, :steps], factors[..., :steps, :].triu()


@decomposes("linalg_lu")
def _lu(a: Tensor, *, pivot: bool = True) -> Any:
    return _lu_unpack(*linalg.lu_factor_ex(a, pivot=pivot)[:2])


@decomposes("linalg_lu_solve")
def _lu_solve(
    factors: Tensor, swaps: Tensor, b: Tensor, *, left: bool = True, adjoint: bool = False
) -> Tensor:
    if not left:
        return _lu_solve(factors, swaps, b.mH, adjoint=not adjoint).mH
    shape = (*torch.broadcast_shapes(factors.shape[:-2], b.shape[:-2]), *b.shape[-2:])
    order = operators.order_of_rows(swaps, b.shape[-2])[..., None].expand(shape)
    solve = linalg.solve_triangular
    if adjoint:
        x = solve(factors.mH, solve(factors.mH, b, upper=False), upper=True, unitriangular=True)
        return x.scatter(-2, order, x)
    halfway = solve(factors, b.expand(shape).gather(-2, order), upper=False, unitriangular=True)
    return solve(factors, halfway, upper=True)


@functools.cache
def _factors_transpose(name: str) -> bool:
    """Whether the operator does so for a contiguous matrix, as its gradient then expects."""
    a = torch.tensor([[4.0, 2.0], [1.0, 3.0]], device="cpu")
    results = getattr(aten, name)(a, *[a] * ("solve" in name))
    return bool(results[1 + ("slog" in name)][0, 1] == 1)


def _factored(name: str, a: Tensor, checks: bool = False) -> tuple[Any, ...]:
    if a.is_complex():
        raise NotImplementedError
    is_turned = a.is_contiguous() and _factors_transpose(name)
    return is_turned, *linalg.lu_factor_ex(a.mT if is_turned else a, check_errors=checks)


@decomposes("_linalg_solve_ex")
def _solve(a: Tensor, b: Tensor, *, left: bool = True, check_errors: bool = False) -> Any:
    is_turned, factors, swaps, info = _factored("_linalg_solve_ex", a, check_errors)
    is_vector = b.dim() == 1 or b.shape == a.shape[:-1]
    x = _lu_solve(factors, swaps, b[..., None] if is_vector else b, left=left, adjoint=is_turned)
    return x[..., 0] if is_vector else x, factors, swaps, info


@decomposes("linalg_inv_ex")
def _inverse(a: Tensor, *, check_errors: bool = False) -> Any:
    factors, swaps, info = linalg.lu_factor_ex(a, check_errors=check_errors)
    return _lu_solve(factors, swaps, _identity(a)), info


def _signed_diagonal(name: str, a: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """Its product is the determinant."""
    _, factors, swaps, _ = _factored(name, a)
    diagonal, stays = factors.diagonal(0, -2, -1), torch.arange(a.shape[-1], device=a.device) + 1
    return diagonal.where(swaps == stays, -diagonal), factors, swaps


@decomposes("_linalg_det")
def _determinant(a: Tensor) -> Any:
    diagonal, *rest = _signed_diagonal("_linalg_det", a)
    return diagonal.prod(-1), *rest


@decomposes("_linalg_slogdet")
def _log_determinant(a: Tensor) -> Any:
    diagonal, *rest = _signed_diagonal("_linalg_slogdet", a)
    return diagonal.sgn().prod(-1), diagonal.abs().log().sum(-1), *rest


@decomposes("triangular_solve")
def _triangular_solve(
    b: Tensor, a: Tensor, upper: bool = True, turns: bool = False, is_unit: bool = False
) -> Any:
    x = linalg.solve_triangular(
        a.mT if turns else a, b, upper=upper != turns, unitriangular=is_unit
    )
    return x, a.expand(*x.shape[:-2], *a.shape[-2:])


@decomposes("linalg_cholesky_ex")
def _cholesky_ex(a: Tensor, *, upper: bool = False, check_errors: bool = False) -> Any:
    """Only LAPACK can say where a matrix fails, so success is read at once."""
    factor, succeeds = operators.cholesky_factor(a.mT if upper else a)
    if not succeeds:
        raise NotImplementedError
    return factor.mT if upper else factor, a.new_zeros(a.shape[:-2], dtype=torch.int32)


@define(
    "(Tensor a) -> (Tensor, Tensor)",
    lambda a: (a.new_empty(a.shape), a.new_empty((), dtype=torch.bool)),
)
def cholesky_factor(a: Tensor) -> tuple[Tensor, Tensor]:
    """Zeros, unless it succeeds for the whole batch."""
    factor, info = linalg.cholesky_ex(a)
    return factor.where(succeeds := ~info.any(), 0).contiguous(), succeeds


decomposes("cholesky")(lambda a, upper=False: _cholesky_ex(a, upper=upper)[0])
decomposes("cholesky_inverse")(lambda x, upper=False: torch.cholesky_solve(_identity(x), x, upper))


# Layers


@decomposes("adaptive_max_pool2d adaptive_max_pool3d")
def _adaptive_max_pool(x: Tensor, size: Sequence[int]) -> Any:
    """A short window repeats its last element."""
    places = torch.zeros(1, 1, dtype=torch.int64, device="cpu")
    for extent, count in zip(x.shape[-len(size) :], size, strict=True):
        bounds = torch.arange(count + 1, device="cpu")[:, None] * extent
        first, last = bounds[:-1] // count, (bounds[1:] - 1) // count
        taps = (first + torch.arange(int((last - first).max()) + 1, device="cpu")).minimum(last)
        places = (
            (places[:, None, :, None] * extent + taps[None, :, None, :]).flatten(2).flatten(0, 1)
        )
    places = places.to(x.device)
    values, taps = x.flatten(-len(size))[..., places].max(-1)
    winners = places[torch.arange(len(places), device=x.device), taps]
    return values.unflatten(-1, size), winners.unflatten(-1, size)


def _unpooled(rank: int, g: Tensor, x: Tensor, *rest: Any) -> Tensor:
    flat = x.new_zeros(x.shape).flatten(-rank)
    return flat.scatter_add(-1, rest[-1].flatten(-rank), g.flatten(-rank)).view(x.shape)


for _rank in (2, 3):
    _names = f"adaptive_max_pool{_rank}d_backward fractional_max_pool{_rank}d_backward"
    decomposes(_names)(functools.partial(_unpooled, _rank))


@decomposes("grid_sampler_2d_backward")
def _grid_sampler_backward(g: Tensor, x: Tensor, grid: Tensor, *options: Any) -> Any:
    return _gradients(
        lambda *leaves: _of_torch("grid_sampler_2d")(*leaves, *options[:3]), g, x, grid
    )


@decomposes("_weight_norm_interface_backward")
def _weight_norm_backward(g: Tensor, direction: Tensor, size: Tensor, _: Tensor, dim: int) -> Any:
    return _gradients(lambda v, n: v * (n / torch.norm_except_dim(v, 2, dim)), g, direction, size)


@decomposes("multi_margin_loss_backward")
def _multi_margin_backward(g: Tensor, x: Tensor, *rest: Any) -> Tensor:
    return _gradients(lambda leaf: _of_torch("multi_margin_loss")(leaf, *rest), g, x)[0]


@decomposes("_cdist_forward")
def _distances(a: Tensor, b: Tensor, order: float, *_: Any) -> Tensor:
    if a.numel() * b.shape[-2] > MOST_PAIRS:
        raise NotImplementedError
    return linalg.vector_norm(a[..., None, :] - b[..., None, :, :], order, -1)


@decomposes("_cdist_backward")
def _distances_backward(g: Tensor, a: Tensor, b: Tensor, order: float, distances: Tensor) -> Tensor:
    """Where several coordinates tie for the greatest difference, torch gives each the whole gradient."""
    if a.numel() * b.shape[-2] > MOST_PAIRS or not order:
        raise NotImplementedError
    apart, distances = a[..., None, :] - b[..., None, :, :], distances[..., None]
    share = (
        apart.abs() == distances if math.isinf(order) else (apart.abs() / distances) ** (order - 1)
    )
    return (g[..., None] * apart.sign() * share).where(apart != 0, 0).sum(-2)


def _pairs(x: Tensor) -> tuple[Tensor, ...]:
    return tuple(torch.triu_indices(len(x), len(x), 1, device=x.device))


decomposes("_pdist_forward")(lambda x, order=2: _distances(x, x, order)[_pairs(x)])


@decomposes("_pdist_backward")
def _pair_distances_backward(g: Tensor, x: Tensor, order: float, distances: Tensor) -> Tensor:
    g, distances = (x.new_zeros(len(x), len(x)).index_put(_pairs(x), y) for y in (g, distances))
    return _distances_backward(g + g.T, x, x, order, distances + distances.T)


@decomposes("histc")
def _histogram(x: Tensor, bins: int = 100, low: float = 0, high: float = 0) -> Tensor:
    low, high = torch.stack(x.aminmax()).tolist() if low == high else (low, high)
    if not -math.inf < low < high < math.inf:
        raise NotImplementedError
    x = x.flatten().to(torch.promote_types(x.dtype, torch.float32))
    places = ((x - low) * bins / (high - low)).long().clamp(0, bins - 1)
    return places.new_zeros(bins).index_add(0, places, ((x >= low) & (x <= high)).long())
