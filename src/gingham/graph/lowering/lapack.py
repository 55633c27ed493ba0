"""Dense factorisations, which run on the host through LAPACK."""

from collections.abc import Callable, Sequence

import numpy as np
from scipy.linalg import get_lapack_funcs

from gingham.base.dtypes import Array


def _widened(matrices: Array) -> Array:
    return matrices.astype(np.complex128 if np.iscomplexobj(matrices) else np.float64)


def qr(matrices: Array) -> Sequence[Array]:
    """R above the diagonal and Householder reflectors below it, then the reflectors' scales."""
    transposed, scales = np.linalg.qr(_widened(matrices), mode="raw")
    return [transposed.swapaxes(-1, -2), scales]


def householder_product(reflectors: Array, scales: Array) -> Sequence[Array]:
    product = _widened(reflectors)
    if product.size:
        expand = get_lapack_funcs("orgqr", [product])
        for batch in np.ndindex(product.shape[:-2]):
            product[batch] = expand(product[batch], _widened(scales[batch]))[0]
    return [product]


CUSTOM_CALLS: dict[str, Callable[..., Sequence[Array]]] = {
    "Qr": qr,
    "ProductOfElementaryHouseholderReflectors": householder_product,
}
