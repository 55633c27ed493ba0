"""What each StableHLO operation means, in terms of the lowerings."""

import functools
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

from jaxlib.mlir.dialects import stablehlo

from gingham.base.dtypes import BF16, F16, F32, DType, is_float
from gingham.base.errors import NotOnDeviceError, UnsupportedError
from gingham.frontends.jax_private import LU
from gingham.frontends.stablehlo import mlir
from gingham.graph import tensor
from gingham.graph.lowering import (
    contractions,
    control,
    generators,
    indexing,
    normalisation,
    numerics,
    pivoting,
    reductions,
    scatter,
    sorting,
    windows,
)  # fmt: skip
from gingham.graph.lowering.complex import from_parts, is_complex, part_type
from gingham.graph.lowering.normalisation import moments
from gingham.graph.lowering.windows import Window
from gingham.graph.tensor import Function, Shape, Tensor, apply


@dataclass
class Operation:
    """An MLIR operation, as a rule sees it."""

    raw: Any
    regions: list[Function]
    real: bool = False
    """The rule is making one part of a complex result."""
    devices: int = 1
    device_number: Tensor | None = None

    def __getitem__(self, name: str) -> Any:
        return self.raw.attributes[name]

    def __contains__(self, name: str) -> bool:
        return name in self.raw.attributes

    def integer(self, name: str, default: int = 0) -> int:
        return int(self[name].value) if name in self else default

    def integers(self, name: str, default: Sequence[int] = ()) -> list[int]:
        return mlir.integers(self[name]) if name in self else list(default)

    @property
    def types(self) -> list[mlir.TensorType]:
        types = mlir.result_types(self.raw)
        return [(shape, part_type(dtype) if self.real else dtype) for shape, dtype in types]

    @property
    def shape(self) -> Shape:
        return self.types[0][0]

    @property
    def dtype(self) -> DType:
        return self.types[0][1]


Rule = Callable[..., Any]
"""Takes the operation and then its operands, and gives its result or a sequence of them."""

ELEMENTWISE = """
    add subtract multiply divide remainder maximum minimum negate abs sign fma
    floor ceil round_nearest_even round_nearest_afz sqrt rsqrt cbrt exponential
    exponential_minus_one log log_plus_one tanh sine cosine tan atan2 select
    and or xor not shift_left shift_right_logical shift_right_arithmetic popcnt count_leading_zeros
""".split()
ANNOTATIONS = (
    "Sharding",
    "LayoutConstraint",
    "annotate_device_placement",
    "xla.sdy.FuncResultSharding",
)


def _elementwise(name: str, _: Operation, *operands: Tensor) -> Tensor:
    return apply(name, *operands)


def _batch_norm(name: str, op: Operation, x: Tensor, scale: Tensor, *others: Tensor) -> Any:
    axes, epsilon = x.other_axes(op.integer("feature_index")), float(op["epsilon"].value)
    statistics = {"inference": others[1:], "grad": others[:2]}.get(name) or moments(x, axes)
    mean, variance = (reductions.kept(y, x, axes) for y in statistics)
    inverse = apply("rsqrt", variance + epsilon)
    if name == "grad":
        y, *rest = normalisation.batch_norm_gradients(others[2], x, mean, inverse, scale, axes)
    else:
        y, rest = normalisation.batch_norm(x, mean, inverse, scale, others[0]), [mean, variance]
    return y if name == "inference" else [y, *(z.reshape(z.size) for z in rest)]


def _refuse_transfer(*_: object) -> Tensor:
    raise UnsupportedError("gingham has no channels to the host. Use jax.experimental.io_callback")


def _zero(op: Operation, *_: Tensor) -> Tensor:
    return tensor.full(op.shape, 0, op.dtype)


def _unchanged(_: Operation, *operands: Tensor) -> Sequence[Tensor]:
    return operands


RULES: dict[str, Rule] = {
    **{name: functools.partial(_elementwise, name) for name in ELEMENTWISE},
    **{
        f"batch_norm_{x}": functools.partial(_batch_norm, x)
        for x in ("training", "inference", "grad")
    },
    "power": lambda _, base, exponent: numerics.power(base, exponent),
    "exp2": lambda _, x: apply("power", 2.0, x),
    "log2": lambda _, x: numerics.log2(x),
    "logistic": lambda _, x: numerics.logistic(x),
    "is_finite": lambda _, x: numerics.is_finite(x),
    "clamp": lambda _, *operands: numerics.clamp(*operands),
    "convert": lambda op, x: x.astype(op.dtype),
    "bitcast_convert": lambda op, x: numerics.bitcast(x, op.dtype),
    "reduce_precision": lambda op, x: numerics.reduce_precision(
        x, op.integer("exponent_bits"), op.integer("mantissa_bits")
    ),
    "iota": lambda op: tensor.iota(op.shape, op.integer("iota_dimension"), op.dtype),
    "reshape": lambda op, x: x.reshape(*op.shape),
    "broadcast_in_dim": lambda op, x: x.broadcast(op.shape, op.integers("broadcast_dimensions")),
    "transpose": lambda op, x: x.transpose(*op.integers("permutation")),
    "reverse": lambda op, x: x.reverse(op.integers("dimensions")),
    "concatenate": lambda op, *xs: tensor.concatenate(xs, op.integer("dimension")),
    "dynamic_slice": lambda op, x, *starts: indexing.dynamic_slice(x, starts, op.shape),
    "dynamic_update_slice": lambda _, x, new, *starts: indexing.dynamic_update_slice(
        x, new, starts
    ),
    "case": lambda op, selector: control.case(selector, op.regions),
    "if": lambda op, holds: control.case((~holds).astype(mlir.ELEMENT_TYPES["i32"]), op.regions),
    "map": lambda op, *operands: op.regions[0](*operands)[0],
    "set_dimension_size": lambda op, x, _: x.reshape(*op.shape),  # Only if the result's is fixed.
    "get_dimension_size": lambda op, x: tensor.scalar(x.shape[op.integer("dimension")], op.dtype),
    **dict.fromkeys(("create_token", "after_all", "replica_id"), _zero),
    "dot": lambda op, a, b: contractions.dot_general(a, b, ([], []), ([a.rank - 1], [0]), op.dtype),
    "sdy.manual_computation": lambda op, *operands: op.regions[0](*operands),
    **dict.fromkeys(("send", "recv", "infeed", "outfeed"), _refuse_transfer),
    LU: lambda _, x: pivoting.lu(x),
    "chlo.top_k": lambda op, x: sorting.top_k(x, op.shape[-1]),
    "optimization_barrier": lambda _, *operands: list(map(control.barrier, operands)),
    "sdy.sharding_constraint": _unchanged,
}


def rule(function: Rule) -> Rule:
    RULES[function.__name__.rstrip("_")] = function
    return function


@rule
def constant(op: Operation) -> Any:
    shape, dtype = op.types[0]
    values = mlir.constant_values(op.raw, shape, dtype)
    tensors = map(tensor.constant, (values.real, values.imag) if is_complex(dtype) else [values])
    return from_parts([x if x.shape == shape else x.broadcast(shape) for x in tensors], [dtype])


@rule
def compare(op: Operation, a: Tensor, b: Tensor) -> Tensor:
    if (
        "compare_type" in op
        and mlir.enumerator(op["compare_type"]) == "TOTALORDER"
        and is_float(a.dtype)
    ):
        a, b = numerics.total_order_key(a), numerics.total_order_key(b)
    direction = mlir.enumerator(op["comparison_direction"]).lower()
    mirrored = {"gt": "lt", "ge": "le"}
    return apply(mirrored[direction], b, a) if direction in mirrored else apply(direction, a, b)


@rule
def slice_(op: Operation, x: Tensor) -> Tensor:
    bounds = (op.integers(name) for name in ("start_indices", "limit_indices", "strides"))
    return x.slice(*map(range, *bounds))


@rule
def pad(op: Operation, x: Tensor, fill: Tensor) -> Tensor:
    low, high, gap = map(op.integers, ("edge_padding_low", "edge_padding_high", "interior_padding"))
    return x.pad(fill, list(zip(low, high, gap, strict=True)))


@rule
def dot_general(op: Operation, left: Tensor, right: Tensor) -> Tensor:
    axes = stablehlo.DotDimensionNumbers(op["dot_dimension_numbers"])
    batch = axes.lhs_batching_dimensions, axes.rhs_batching_dimensions
    summed = axes.lhs_contracting_dimensions, axes.rhs_contracting_dimensions
    if "algorithm" in op:
        algorithm = stablehlo.DotAlgorithm(op["algorithm"])
        if algorithm.num_primitive_operations == 1:
            left = _rounded(left, algorithm.lhs_precision_type)
            right = _rounded(right, algorithm.rhs_precision_type)
    return contractions.dot_general(left, right, batch, summed, op.dtype, _allows_tf32(op))


def _allows_tf32(op: Operation) -> bool:
    """As on CUDA, unless the program asks for the highest precision, or for an algorithm."""
    is_highest = "precision_config" in op and "HIGHEST" in str(op["precision_config"])
    return not (is_highest or "algorithm" in op)


def _rounded(factor: Tensor, precision: Any) -> Tensor:
    """To the type that a product asks for, if that is one which matrix units may take."""
    dtype = mlir.ELEMENT_TYPES.get(str(precision), F32)
    return factor.astype(dtype) if factor.dtype == F32 and dtype in (F16, BF16) else factor


def _windows(op: Operation, sizes: Sequence[int], spacing: str, input_spacing: str) -> list[Window]:
    ones = [1] * len(sizes)
    padding = op.integers("padding", [0, 0] * len(sizes))
    columns = [sizes, op.integers("window_strides", ones), padding[::2], padding[1::2]]
    return list(map(Window, *columns, op.integers(spacing, ones), op.integers(input_spacing, ones)))


@rule
def convolution(op: Operation, x: Tensor, kernel: Tensor) -> Tensor:
    axes = stablehlo.ConvDimensionNumbers(op["dimension_numbers"])
    x = x.transpose(
        axes.input_batch_dimension, *axes.input_spatial_dimensions, axes.input_feature_dimension
    )
    kernel = kernel.transpose(
        *axes.kernel_spatial_dimensions,
        axes.kernel_input_feature_dimension,
        axes.kernel_output_feature_dimension,
    ).reverse([axis for axis, flipped in enumerate(op.integers("window_reversal")) if flipped])
    result = contractions.convolve(
        x,
        kernel,
        _windows(op, kernel.shape[:-2], "rhs_dilation", "lhs_dilation"),
        op.integer("feature_group_count"),
        op.integer("batch_group_count"),
        op.dtype,
        features_outermost=all(
            axes.input_feature_dimension < a for a in axes.input_spatial_dimensions
        ),
        batch_innermost=axes.input_batch_dimension == x.rank - 1,
        allows_tf32=_allows_tf32(op),
    )
    order = [
        axes.output_batch_dimension,
        *axes.output_spatial_dimensions,
        axes.output_feature_dimension,
    ]
    return result.broadcast(op.shape, order)


def _halves(operands: Sequence[Tensor]) -> tuple[Sequence[Tensor], Sequence[Tensor]]:
    return operands[: len(operands) // 2], operands[len(operands) // 2 :]


@rule
def reduce(op: Operation, *operands: Tensor) -> list[Tensor]:
    return reductions.reduce(*_halves(operands), op.integers("dimensions"), op.regions[0])


def _pooling_windows(op: Operation) -> list[Window]:
    return _windows(op, op.integers("window_dimensions"), "window_dilations", "base_dilations")


@rule
def reduce_window(op: Operation, *operands: Tensor) -> list[Tensor]:
    return windows.reduce_window(*_halves(operands), _pooling_windows(op), op.regions[0])


@rule
def select_and_scatter(op: Operation, x: Tensor, source: Tensor, initial: Tensor) -> Tensor:
    return windows.select_and_scatter(x, source, initial, _pooling_windows(op), *op.regions)


@rule
def gather(op: Operation, x: Tensor, indices: Tensor) -> Tensor:
    axes = stablehlo.GatherDimensionNumbers(op["dimension_numbers"])
    layout = indexing.Indexing(
        axes.offset_dims,
        axes.collapsed_slice_dims,
        axes.operand_batching_dims,
        axes.start_indices_batching_dims,
        axes.start_index_map,
        axes.index_vector_dim,
    )
    return indexing.gather(x, indices, layout, op.integers("slice_sizes"), op.shape)


@rule
def scatter_(op: Operation, *operands: Tensor) -> list[Tensor]:
    axes = stablehlo.ScatterDimensionNumbers(op["scatter_dimension_numbers"])
    layout = indexing.Indexing(
        axes.update_window_dims,
        axes.inserted_window_dims,
        axes.input_batching_dims,
        axes.scatter_indices_batching_dims,
        axes.scattered_dims_to_operand_dims,
        axes.index_vector_dim,
    )
    count = len(operands) // 2
    arrays, indices, updates = operands[:count], operands[count], operands[count + 1 :]
    return scatter.scatter(arrays, indices, updates, layout, op.regions[0])


@rule
def rng_bit_generator(op: Operation, state: Tensor) -> Sequence[Tensor]:
    is_threefry = mlir.enumerator(op["rng_algorithm"]) == "THREE_FRY"
    if state.dtype.itemsize != 8 or (is_threefry and state.size != 2):
        raise NotOnDeviceError
    return (generators.threefry if is_threefry else generators.philox)(state, *op.types[1])


@rule
def sort(op: Operation, *operands: Tensor) -> list[Tensor]:
    return _sorted(op, operands, op.integer("dimension", -1))


def _sorted(op: Operation, operands: Sequence[Tensor], axis: int) -> list[Tensor]:
    ordered = sorting.sort([x.move_axis(axis, -1) for x in operands], op.regions[0], op.shape[axis])
    return [x.move_axis(-1, axis) for x in ordered]


@rule
def while_(op: Operation, *initial: Tensor) -> list[Tensor]:
    """Values that the body passes through unchanged are captured instead of carried."""
    block = op.raw.regions[1].blocks[0]
    returned = block.operations[len(block.operations) - 1].operands
    kept = [
        returned[n] == argument
        for n, argument in enumerate(block.arguments)
        for _ in range(1 + is_complex(mlir.tensor_type(argument)[1]))
    ]
    changing = [n for n in range(len(initial)) if n >= len(kept) or not kept[n]]

    def everything(carried: Sequence[Tensor]) -> list[Tensor]:
        new = dict(zip(changing, carried, strict=True))
        return [new.get(n, value) for n, value in enumerate(initial)]

    def body(*carried: Tensor) -> list[Tensor]:
        results = op.regions[1](*everything(carried))
        return [results[n] for n in changing]

    def condition(*carried: Tensor) -> Sequence[Tensor]:
        return op.regions[0](*everything(carried))

    return everything(control.while_loop(condition, body, [initial[n] for n in changing]))


@rule
def custom_call(op: Operation, *operands: Tensor) -> Sequence[Tensor]:
    target = op["call_target_name"].value
    if target == "ApproxTopK" and op.regions:
        return _top_k(op, _halves(operands)[0])
    if target not in ANNOTATIONS:
        raise NotOnDeviceError
    return operands


def _top_k(op: Operation, operands: Sequence[Tensor]) -> list[Tensor]:
    """The exact answer meets any target for recall."""
    axis = int(op["mhlo.backend_config"]["reduction_dim"].value)
    return _sorted(op, operands, axis)
