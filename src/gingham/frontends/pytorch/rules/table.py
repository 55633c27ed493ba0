"""The table of rules, and the words that they are written in.

A rule takes the `AtenOp`, and then the operator's arguments in the order of its schema. It serves every
overload of its name, and the forms that work in place or on lists. Its result is reshaped or broadcast,
and converted, to what torch has said that the operator gives.

A scalar whose parameter's type admits a `Number`, as `Value` does, may change from call to call, and arrives as
one. Any other is compiled in.
"""

import dataclasses
import functools
import inspect
import math
from collections.abc import Callable, Sequence
from typing import Annotated, Any, NamedTuple, TypeAlias, TypeVar, get_args

import numpy as np
import torch

from gingham.base.dtypes import BOOL, F32, F64, I32, I64, Array, DType, is_float, widened
from gingham.base.errors import NotOnDeviceError
from gingham.frontends.pytorch.rules.tabulation import Tabulation
from gingham.frontends.pytorch.storage import DTYPES, TORCH_DTYPES
from gingham.graph.lowering.complex import Complex, is_complex, part_by_part, part_type
from gingham.graph.lowering.reductions import reduce_with
from gingham.graph.nodes import Node, Parameter
from gingham.graph.sizes import are_equal, is_symbolic
from gingham.graph.tensor import Shape, Tensor, apply, constant, full, scalar, where

F = TypeVar("F", bound=Callable[..., Any])
IN_RANGE = -(2**63)
"""A guard's value if no index is at fault."""


@dataclasses.dataclass(frozen=True, eq=False)
class Number:
    """A scalar, which takes the type of whatever it meets."""

    kind: Any
    """Its Python type, or its dtype if it was a tensor on the CPU."""
    argument: Callable[[DType], Tensor] | None = None
    known: Any = None

    def as_type(self, dtype: DType) -> Tensor:
        if self.argument is None:
            return cast(self.known, dtype)
        if dtype == F64:
            return self.argument(F64)
        is_real = self.kind is float or getattr(self.kind, "is_floating_point", False)
        if is_float(dtype) or (is_real and dtype == BOOL):
            return self.argument(F32).astype(dtype)
        return self.argument(I32 if dtype == I32 else I64).astype(dtype)


Value: TypeAlias = Tensor | Number | float
Exponent: TypeAlias = Annotated[Value, frozenset({-2, -1, -0.5, 0, 0.5, 1, 2, 3})]
"""With the values that are compiled in even so."""


def _leaves(hint: object) -> list[object]:
    return [y for x in get_args(hint) for y in _leaves(x)] or [hint]


class Complaint(NamedTuple):
    """The error that torch's CPU raises."""

    kind: type[Exception]
    text: str
    """With a place for the value at fault, and perhaps one for the `size`."""
    size: int = 0


class Limit(NamedTuple):
    """Each element must be from `low` to `high`, or be the `ignored` one."""

    low: int
    high: int
    ignored: int | None
    complaint: Complaint


@dataclasses.dataclass
class AtenOp:
    types: list[tuple[Shape, DType] | None]
    """Of its results."""
    strides: dict[int, Shape] = dataclasses.field(default_factory=dict)
    """Of each operand, by its identity."""
    allows_tf32: bool = False
    writes: list[tuple[Any, Any]] = dataclasses.field(default_factory=list)
    """Operands, and their new values."""
    guards: list[tuple[Complaint, Tensor]] = dataclasses.field(default_factory=list)
    limits: list[tuple[Tensor, Limit]] = dataclasses.field(default_factory=list)
    """The guards that the host can check too, if it knows the operand."""

    tabulations: list[tuple[Tabulation, list[Tensor]]] = dataclasses.field(default_factory=list)

    def tabulated(
        self, function: Callable[[Any], list[Array]], given: Any, count: int, may_widen: bool
    ) -> list[Tensor]:
        """Arrays of shape [width, count] that the host makes from sizes. They are constants if those are."""
        tabulation, arrays = Tabulation.of(function, given, may_widen)
        if tabulation is None:
            return list(map(constant, arrays))
        shape = tabulation.width, count
        tables = [Tensor(Node(Parameter(-1), (), x.dtype, math.prod(shape)), shape) for x in arrays]
        self.tabulations.append((tabulation, tables))
        return tables

    @property
    def shape(self) -> Shape:
        return next(filter(None, self.types))[0]

    @property
    def dtype(self) -> DType:
        return next(filter(None, self.types))[1]

    def forbid(
        self, is_wrong: Tensor, value: Tensor, kind: type[Exception], text: str, size: int = 0
    ) -> None:
        """The error is raised once the program has run."""
        if is_wrong.size:
            faults = where(is_wrong, apply("maximum", value.astype(I64), IN_RANGE + 1), IN_RANGE)
            worst = reduce_with("maximum", faults, range(faults.rank))
            self.guards.append((Complaint(kind, text, size), worst))

    def confine(self, x: Tensor, limit: Limit) -> None:
        value = x.astype(I64)
        is_wrong = (value < limit.low) | (value > limit.high)
        is_wrong = is_wrong if limit.ignored is None else is_wrong & value.ne(limit.ignored)
        self.forbid(is_wrong, value, *limit.complaint)
        self.limits.extend([(x, limit)] if x.size else [])


class Rule(NamedTuple):
    function: Callable[..., Any]
    takes_complex: bool
    is_foreach: bool = False
    has_settings: bool = False
    """Its floats, such as an epsilon, are compiled in until they change."""

    def fixed_values(self, number: int) -> frozenset[float] | None:
        """Those of that argument that are compiled in, or None for all. A star stands for all the rest."""
        _, *parameters = inspect.signature(self.function, eval_str=True).parameters.values()
        kinds = (
            _leaves(parameters[min(number, len(parameters) - 1)].annotation) if parameters else []
        )
        if Number not in kinds:
            return None
        return next((x for x in kinds if isinstance(x, frozenset)), frozenset())

    def lower(self, op: AtenOp, arguments: Sequence[Any], in_place: bool) -> list[Any]:
        if self.is_foreach:
            count = max(len(x) for x in arguments if isinstance(x, list))
            single, results = self._replace(is_foreach=False), []
            for n in range(count):
                own = [x[n] if isinstance(x, list) else x for x in arguments]
                results += single.lower(
                    dataclasses.replace(op, types=op.types[n : n + 1]), own, in_place
                )
            return results
        operands = [y for x in arguments for y in (x if isinstance(x, list) else [x])]
        has_complex = any(isinstance(x, Complex) for x in operands)
        if (
            has_complex or any(x and is_complex(x[1]) for x in op.types)
        ) and not self.takes_complex:
            raise NotOnDeviceError("gingham has no kernel for it in complex numbers")
        if in_place and not isinstance(target := arguments[0], list):
            if not isinstance(target, Tensor | Complex):
                raise NotOnDeviceError("it writes to a tensor on the CPU")
            op = dataclasses.replace(op, types=[(target.shape, target.dtype)])
            if (value := self.function(op, *arguments)) is not None:
                op.writes.append((target, value))
            return []
        if op.types and not any(x and math.prod(x[0]) for x in op.types):
            return [None] * len(op.types)
        value = self.function(op, *arguments)
        return [] if value is None else list(value) if isinstance(value, list | tuple) else [value]


RULES: dict[str, Rule] = {}


def rule(
    names: str = "", takes_complex: bool = False, has_settings: bool = False
) -> Callable[[F], F]:
    """For the operators with these names, or with the function's own. A name may have an overload."""

    def register(function: F) -> F:
        for name in names.split() or [function.__name__.removesuffix("_")]:
            RULES[name] = Rule(function, takes_complex, has_settings=has_settings)
        return function

    return register


def linear_rule(names: str = "", scalars_are_places: bool = False) -> Callable[[F], F]:
    """As `rule`, for an operator that does the same to both parts of complex numbers."""

    def register(function: F) -> F:
        @functools.wraps(function)
        def by_parts(op: AtenOp, *arguments: Any) -> Any:
            operands = [y for x in arguments for y in (x if isinstance(x, list) else [x])]
            has_complex = any(isinstance(x, Complex) for x in operands)
            has_real = any(
                (isinstance(x, Number) and not scalars_are_places)
                or (isinstance(x, Tensor) and is_float(x.dtype))
                for x in operands
            )
            if is_complex(op.dtype) != has_complex or (has_complex and has_real):
                raise NotOnDeviceError("it mixes real and complex numbers")
            if not has_complex:
                return function(op, *arguments)
            real = dataclasses.replace(op, types=[(op.shape, part_type(op.dtype))])
            return part_by_part(function, real, *arguments)

        rule(names or function.__name__.removesuffix("_"), takes_complex=True)(by_parts)
        return function

    return register


def find(name: str, overload: str) -> Rule | None:
    base = name if name.endswith("__") else name.removesuffix("_")
    if found := RULES.get(f"{base}.{overload}") or RULES.get(base):
        return found
    single = RULES.get(f"each_{base[9:]}") or RULES.get(base[9:])
    return single._replace(is_foreach=True) if single and base.startswith("_foreach_") else None


# Types


def cast(x: Value, dtype: DType) -> Tensor:
    if isinstance(x, Number):
        return x.as_type(dtype)
    if not isinstance(x, Tensor):
        if is_symbolic(x):
            return scalar(x, dtype)
        with np.errstate(all="ignore"):
            return constant(np.array(x).astype(dtype))
    if is_float(x.dtype) and dtype.kind in "iu" and dtype.itemsize < 4:
        return x.astype(I32).astype(dtype)  # Torch wraps where a conversion would saturate.
    return x.astype(dtype)


def fitted(x: Value | Complex, shape: Shape, dtype: DType) -> Tensor | Complex:
    def fit(part: Value) -> Tensor:
        if not math.prod(shape):
            return full(shape, 0, part_type(dtype))
        y = cast(part, part_type(dtype))
        return y.reshape(*shape) if are_equal(y.size, math.prod(shape)) else y.broadcast(shape)

    if is_complex(dtype):
        return x.map(fit) if isinstance(x, Complex) else Complex.of(fit(x))
    if isinstance(x, Complex):
        return fit(x.real.ne(0) | x.imag.ne(0) if dtype == BOOL else x.real)
    return fit(x)


def is_value(x: object) -> bool:
    return isinstance(x, Tensor | Number | int | float)


def promoted(*operands: Value) -> DType:
    """Torch's common type: arrays outrank tensors of no dimensions, and those outrank Python's numbers.

    A lower rank counts only if it is of a higher kind, such as a float beside integers.
    """
    python = {bool: torch.bool, int: torch.int64, float: torch.get_default_dtype()}
    ranks: list[list[torch.dtype]] = [[], [], []]
    for x in operands:
        if isinstance(x, Tensor):
            ranks[not x.rank].append(TORCH_DTYPES[x.dtype])
        else:
            kind = x.kind if isinstance(x, Number) else type(x)
            ranks[1 + (kind in python)].append(python.get(kind, kind))
    common = (DTYPES[functools.reduce(torch.promote_types, x)] for x in ranks if x)
    return max(common, key=lambda x: (is_float(x), x != BOOL))


def working_type(dtype: DType) -> DType:
    """Halves are computed in float32, and rounded once. Booleans are counted in integers."""
    return widened(dtype) if is_float(dtype) else I32 if dtype == BOOL else dtype


def wide(x: Tensor) -> Tensor:
    return x.astype(working_type(x.dtype))


def require_alike(*operands: Tensor | None) -> None:
    """For a mistake that torch's meta device lets pass. The CPU then names it."""
    if len({x.dtype for x in operands if x is not None}) > 1:
        raise NotOnDeviceError("its operands differ in type")


# Axes


def axes_of(x: Tensor, dims: int | Sequence[int] | None) -> list[int]:
    """None and no axes both mean all."""
    listed = [dims] if isinstance(dims, int) else dims or range(x.rank)
    return sorted(axis % x.rank for axis in listed if x.rank)


def at_least_1d(x: Tensor) -> Tensor:
    return x if x.rank else x.reshape(1)


def per_axis(values: Sequence[int], rank: int) -> list[int]:
    """One number may stand for all of an image's axes."""
    return list(values) * (rank if len(values) == 1 else 1)
