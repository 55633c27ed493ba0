"""Reads and writes a flat storage through a tensor's strides.

A strided tensor is an address in index algebra. Reading it is a view, or a gather if its offset
changes from call to call. Writing gives the storage a new value: all of it, or an update of the old
one.
"""

import math

from gingham.base.dtypes import BOOL, I32, I64, U8, DType
from gingham.base.errors import NotOnDeviceError
from gingham.base.target import LARGEST_32_BIT
from gingham.frontends.pytorch.rules.table import Number
from gingham.frontends.pytorch.storage import DTYPES, Layout
from gingham.graph import nodes
from gingham.graph.index import Index, Var, combine, rejoin_digits
from gingham.graph.lowering import complex as complexes
from gingham.graph.lowering import numerics
from gingham.graph.lowering.complex import Complex, from_stored, is_complex, part_type, to_stored
from gingham.graph.nodes import Gather, Node, Update
from gingham.graph.sizes import are_equal, assume_at_most, example, is_symbolic
from gingham.graph.tensor import Tensor, coordinates, full


def dtype_of(layout: Layout) -> DType:
    if layout.dtype not in DTYPES or not are_equal(layout.nbytes % layout.dtype.itemsize, 0):
        raise NotOnDeviceError(f"gingham has no {layout.dtype}")
    return DTYPES[layout.dtype]


def flat_type(layout: Layout) -> tuple[DType, int]:
    """Of its storage, in which a complex number is two real ones."""
    dtype = part_type(dtype_of(layout))
    return dtype, layout.nbytes // dtype.itemsize


def reinterpreted(flat: Tensor, dtype: DType) -> Tensor:
    if flat.dtype == dtype:
        return flat
    source, target = flat.astype(U8) if flat.dtype == BOOL else flat, U8 if dtype == BOOL else dtype
    if (parts := target.itemsize // source.dtype.itemsize) > 1:
        source = source.reshape(source.size // parts, parts)
    result = numerics.bitcast(source, target).astype(dtype)
    return result.reshape(result.size)


def is_whole(layout: Layout) -> bool:
    """It reaches each element of its storage once."""
    size = math.prod(layout.shape)
    return are_equal(size * layout.dtype.itemsize, layout.nbytes) and not _may_overlap(layout)


def read(flat: Tensor, layout: Layout, offset: Number) -> complexes.Number:
    distinct = tuple(
        n if step or not n else 1 for n, step in zip(layout.shape, layout.strides, strict=True)
    )
    if offset.known is None and distinct != layout.shape and not layout.dtype.is_complex:
        x = read(
            flat, layout._replace(shape=distinct), offset
        )  # One gather serves all its expansions.
        assert isinstance(x, Tensor)
        return x.broadcast(layout.shape)
    shape, address, starts = _address(layout, offset)
    size = math.prod(shape)
    if not size:
        x = full(shape, 0, flat.dtype)
    elif starts:
        op = Gather(address, tuple(starts))
        x = Tensor(Node(op, [flat.node, *starts.values()], flat.dtype, size), shape)
    else:
        x = Tensor(nodes.view(flat.node, address, size), shape)
    return _with_signs(from_stored(x, dtype_of(layout)), layout)


def written(flat: Tensor, layout: Layout, offset: Number, value: complexes.Number) -> Tensor:
    if _may_overlap(layout):
        raise NotOnDeviceError("it writes to a tensor whose elements overlap")
    if is_whole(layout):
        return flattened(layout, value)
    stored, (_, address, starts) = to_stored(_with_signs(value, layout)), _address(layout, offset)
    if not stored.size:
        return flat
    operands = [flat.node, stored.node, *starts.values()]
    return Tensor(Node(Update(address, tuple(starts)), operands, flat.dtype, flat.size), flat.shape)


def flattened(layout: Layout, value: complexes.Number) -> Tensor:
    """The storage of a tensor that `is_whole`."""
    stored = to_stored(_with_signs(value, layout))
    order = _inner_to_outer(layout)[::-1]
    return stored.transpose(*order, *stored.other_axes(*order)).reshape(flat_type(layout)[1])


def _with_signs(x: complexes.Number, layout: Layout) -> complexes.Number:
    x = x.conjugate() if layout.conjugate and isinstance(x, Complex) else x
    return -x if layout.negative else x


def _inner_to_outer(layout: Layout) -> list[int]:
    """Its long axes, in the call at hand. `_may_overlap` assumes what it takes to keep that order."""
    long = (axis for axis, extent in enumerate(layout.shape) if extent != 1)
    return sorted(long, key=lambda x: (example(layout.strides[x]), example(layout.shape[x])))


def _may_overlap(layout: Layout) -> bool:
    span = 0
    for axis in _inner_to_outer(layout):
        step, extent = layout.strides[axis], layout.shape[axis]
        if step <= span and 0 not in layout.shape:
            return True
        span += step * (extent - 1)
    return False


def _address(layout: Layout, offset: Number) -> tuple[tuple[int, ...], Index, dict[Var, Node]]:
    """With an axis for a complex number's parts, and a variable for an offset that changes."""
    parts = 1 + is_complex(dtype_of(layout))
    shape = layout.shape + (2,) * (parts - 1)
    if 0 in shape:
        return shape, Index({}), {}
    steps = [x * parts for x in layout.strides] + [1] * (parts - 1)
    address = rejoin_digits(combine(zip(coordinates(shape), steps, strict=True)))
    room = (flat_type(layout)[1] - 1 - address.high) // parts
    if is_symbolic(room):
        assume_at_most(offset.known or 0, room)
    if offset.known is not None or not room:
        return shape, address + int(offset.known or 0) * parts, {}
    start = Var("offset", room + 1)
    value = offset.as_type(I32 if room < LARGEST_32_BIT else I64)
    return shape, address + start.index * parts, {start: value.node}
