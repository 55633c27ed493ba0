"""Writes kernel IR from ordinary Python. Python's loops unroll; the builder's reach the device."""

from __future__ import annotations

import contextlib
import functools
import itertools
import math
from collections import Counter
from collections.abc import Callable, Hashable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, TypeVar, cast

from gingham.base.dtypes import BOOL, F32, I32, U32, DType, widened
from gingham.base.target import MatrixUnit, ceil_div
from gingham.graph.index import ZERO, Index, Var, combine
from gingham.graph.sizes import is_symbolic, lowest, surely_at_most, surely_less
from gingham.graph.tensor import COMPARISONS
from gingham.kernels import ir
from gingham.kernels.ir import Buffer, Literal, Register

T = TypeVar("T")


def lane(lanes: int) -> Var:
    """An index that mentions this variable stands for a vector of positions."""
    return Var("lane", lanes)


def lane_of(index: Index) -> Var | None:
    return next((variable for variable in index.variables if variable.name == "lane"), None)


def each_lane(index: Index, variable: Var) -> list[Index]:
    return [index.substitute({variable: ZERO + n}) for n in range(variable.extent)]


def for_all_lanes(condition: Index) -> Index:
    """Without the lane, if its sign can change only from one run to the next."""
    if (variable := lane_of(condition)) and condition.stride(variable) in (1, -1):
        ends = [condition.substitute({variable: ZERO + n}) for n in (0, variable.extent - 1)]
        least = ends[condition.stride(variable) == -1]
        if least.is_multiple_of(variable.extent):
            return least
    return condition


def _operator(name: str, mirrored: bool = False) -> Callable[[Value, Value | float], Value]:
    def method(self: Value, other: Value | float) -> Value:
        return self.k.op(name, other, self) if mirrored else self.k.op(name, self, other)

    return method


@dataclass(frozen=True, eq=False)
class Value:
    k: Builder
    operand: ir.Operand

    @property
    def dtype(self) -> DType:
        return self.operand.dtype

    @property
    def lanes(self) -> int:
        return self.operand.lanes

    @property
    def known(self) -> float | None:
        return self.operand.value if isinstance(self.operand, Literal) else None

    def astype(self, dtype: DType) -> Value:
        return self if dtype == self.dtype else self.k.op("convert", self, dtype=dtype)

    def bitcast(self, dtype: DType) -> Value:
        return self if dtype == self.dtype else self.k.op("bitcast", self, dtype=dtype)

    def choose(self, if_true: Value | float, if_false: Value | float) -> Value:
        return self.k.op("select", self, if_true, if_false)

    def lane(self, number: int) -> Value:
        return (
            self
            if self.lanes == 1
            else self.k.op("lane", self, self.k.literal(number, I32), dtype=self.dtype, lanes=1)
        )

    def set(self, value: Value) -> None:
        assert isinstance(self.operand, Register)
        self.k.emit(ir.Assign(self.operand, value.operand))

    def __neg__(self) -> Value:
        return self.k.op("negate", self)

    def __invert__(self) -> Value:
        return self.k.op("not" if self.dtype == BOOL else "complement", self)

    eq, ne = _operator("eq"), _operator("ne")
    __lt__, __gt__ = _operator("lt"), _operator("lt", mirrored=True)
    __le__, __ge__ = _operator("le"), _operator("le", mirrored=True)
    __add__, __radd__ = _operator("add"), _operator("add", mirrored=True)
    __sub__, __rsub__ = _operator("subtract"), _operator("subtract", mirrored=True)
    __mul__, __rmul__ = _operator("multiply"), _operator("multiply", mirrored=True)
    __truediv__, __rtruediv__ = _operator("divide"), _operator("divide", mirrored=True)
    __and__, __or__, __xor__ = _operator("and"), _operator("or"), _operator("xor")
    __lshift__, __rshift__ = _operator("shift_left"), _operator("shift_right")


class Builder:
    def __init__(
        self,
        index_dtype: DType,
        tag: str = "",
        converts_float16: bool = False,
        rolled: bool = False,
    ) -> None:
        self.rolled = int(rolled)
        """A loop is unrolled only where a template asks for it."""
        self.index_dtype, self.converts_float16 = index_dtype, converts_float16
        self.codes: dict[tuple[ir.Operand, DType], Value] = {}
        """The stored bits of each decoded float, so that it need not be encoded again."""
        self.body: list[ir.Statement] = []
        self.locals: dict[tuple[DType, int], Buffer] = {}
        self.subgroup = 0
        """The size that the kernel relies on, if any."""
        self._locals_in_use: Counter[DType] = Counter()
        self._block = self.body
        self._numbers = (f"{tag}{number}" for number in itertools.count())
        self._known: dict[Hashable, Any] = {}

    def emit(self, statement: ir.Statement) -> None:
        self._block.append(statement)

    # Values

    def knows(self, key: Hashable) -> bool:
        return key in self._known

    def once(self, key: Hashable, make: Callable[[], T]) -> T:
        """What `make` returned for this key, if that is still in scope."""
        if key not in self._known:
            made = make()
            self._known[key] = made
        result: T = self._known[key]
        return result

    def literal(self, value: float, dtype: DType) -> Value:
        if is_symbolic(value):
            return self.position(ZERO + cast(int, value)).astype(dtype)
        return Value(self, Literal(value, dtype))

    def op(
        self, name: str, *operands: Value | float, dtype: DType | None = None, lanes: int = 0
    ) -> Value:
        """Plain numbers take the type of the last value."""
        last = next(x for x in reversed(operands) if isinstance(x, Value))
        inputs = tuple(
            (x if isinstance(x, Value) else self.literal(x, last.dtype)).operand for x in operands
        )
        if dtype is None:
            dtype = BOOL if name in COMPARISONS else last.dtype
        result = self._register(dtype, lanes or max(x.lanes for x in inputs))
        self.emit(ir.Let(result, name, inputs))
        return Value(self, result)

    def pack(self, values: Sequence[Value]) -> Value:
        return self.op("pack", *values, lanes=len(values)) if len(values) > 1 else values[0]

    def variable(self, initial: Value, lanes: int = 0) -> Value:
        return self.op("move", initial, lanes=lanes)

    def outermost_variable(self, initial: Value, lanes: int) -> Value:
        register = self._register(initial.dtype, lanes)
        self.body.insert(0, ir.Let(register, "move", (initial.operand,)))
        return Value(self, register)

    def _register(self, dtype: DType, lanes: int = 1) -> Register:
        return Register(f"v{next(self._numbers)}", dtype, lanes)

    # Indices

    def position(self, index: Index) -> Value:
        if variable := lane_of(index):
            if (stride := index.stride(variable)) is None:
                return self.pack([self.position(x) for x in each_lane(index, variable)])
            steps = [self.literal(n * stride, self.index_dtype) for n in range(variable.extent)]
            return self.position(index - variable.index * stride) + self.pack(steps)
        if not (index.terms or index.is_symbolic):
            return self.literal(index.offset, self.index_dtype)
        register = self._register(self.index_dtype)
        self.emit(ir.Position(register, self.named(index)))
        return Value(self, register)

    def define(self, name: str, value: Value | Index, extent: int) -> Index:
        """An index for a value that is known to lie in 0 <= value < extent wherever it is used."""
        if isinstance(value, Index) and value.holds and surely_less(value.high, extent):
            return value
        variable = Var(f"{name}{next(self._numbers)}", extent)
        source = (
            self.named(value)
            if isinstance(value, Index)
            else value.astype(self.index_dtype).operand
        )
        self.emit(ir.Define(variable, source))
        return variable.index

    def at_most(self, name: str, index: Index, highest: int) -> Index:
        if surely_at_most(index.high, highest):
            return index
        return self.define(name, self.op("min", self.position(index), highest), highest + 1)

    def holds(self, conditions: Sequence[Index]) -> Value | None:
        """Whether none is negative, or None if that is certain."""
        tests = [self.position(condition) >= 0 for condition in conditions if not condition.holds]
        for test in tests[1:]:
            tests[0] &= test
        return tests[0] if tests else None

    def named(self, index: Index) -> Index:
        """The same index, with each quotient and remainder computed once and named."""
        if all(isinstance(atom, Var) for atom in index.terms):
            return index

        def name(atom: Any) -> Index:
            if isinstance(atom, Var):
                return Index({atom: 1})
            inner = Index({type(atom)(self.named(atom.dividend), atom.divisor): 1})
            variable = Var(f"at{next(self._numbers)}", atom.high + 1)
            self.emit(ir.Define(variable, inner))
            return Index({variable: 1})

        named = [(self.once(x, functools.partial(name, x)), n) for x, n in index.terms.items()]
        return combine(named, index.offset)

    # Memory

    def local(self, dtype: DType, size: int) -> Buffer:
        self._locals_in_use[dtype] += 1
        fresh = Buffer(f"shared{len(self.locals)}", dtype, size, writable=True, local=True)
        buffer = self.locals.setdefault((dtype, self._locals_in_use[dtype]), fresh)
        buffer.size = max(buffer.size, size)
        return buffer

    def release_locals(self) -> int:
        """Lets code for other groups share the local buffers, and says how many were in use."""
        count = self._locals_in_use.total()
        self._locals_in_use.clear()
        return count

    def load(self, buffer: Buffer, address: Index) -> Value:
        variable = lane_of(address)
        if variable and address.stride(variable) != 1:
            return self.pack([self.load(buffer, x) for x in each_lane(address, variable)])
        register = self._register(widened(buffer.dtype), variable.extent if variable else 1)
        self.emit(
            ir.Load(register, buffer, self.named(address - variable.index if variable else address))
        )
        return Value(self, register)

    def store(self, buffer: Buffer, address: Index, value: Value) -> None:
        variable = lane_of(address)
        if variable is None:
            self.emit(ir.Store(buffer, self.named(address), value.operand))
        elif address.stride(variable) == 1:
            value = value if value.lanes > 1 else self.variable(value, variable.extent)
            self.emit(ir.Store(buffer, self.named(address - variable.index), value.operand))
        else:
            for number, single in enumerate(each_lane(address, variable)):
                self.store(buffer, single, value.lane(number))

    def load_words(self, buffer: Buffer, address: Index, words: int) -> Value:
        self.emit(ir.LoadWords(register := self._register(U32, words), buffer, self.named(address)))
        return Value(self, register)

    # Subgroups

    def matrix(self, unit: MatrixUnit, role: ir.Role) -> ir.Matrix:
        self.subgroup = unit.items
        return ir.Matrix(f"m{next(self._numbers)}", unit, role)

    def cleared(self, unit: MatrixUnit) -> ir.Matrix:
        self.emit(ir.ClearMatrix(total := self.matrix(unit, ir.Role.TOTAL)))
        return total

    def places_in(self, unit: MatrixUnit) -> list[tuple[Index, Index]]:
        """The row and the column of each element of a total that this item holds."""
        axes = []
        for axis, extent in enumerate((unit.rows, unit.columns)):
            found = tuple(self._register(I32) for _ in range(unit.held))
            self.emit(ir.LocateElements(found, self.matrix(unit, ir.Role.TOTAL), axis))
            axes.append([self.define("place", Value(self, x), extent) for x in found])
        return list(zip(*axes, strict=True))

    def elements_of(self, total: ir.Matrix) -> list[Value]:
        found = tuple(self._register(F32) for _ in range(total.unit.held))
        self.emit(ir.ReadElements(found, total))
        return [Value(self, x) for x in found]

    def factors(self, unit: MatrixUnit, values: Sequence[Value]) -> ir.Matrix:
        made = self.matrix(unit, ir.Role.LEFT)
        self.emit(ir.MakeFactors(made, tuple(x.operand for x in values)))
        return made

    def exchanged(self, value: Value, distance: int, subgroup: int) -> Value:
        """The value of the item whose number differs from this one's by the bit `distance`."""
        self.subgroup = subgroup
        return self.op("shuffle_xor", value, self.literal(distance, U32), dtype=value.dtype)

    # Control

    def keyword(self, word: str) -> None:
        self.emit(ir.Keyword(word))

    def barrier(self, items: int) -> None:
        """For a group of so many items."""
        if items > 1:
            self.keyword("barrier")

    @contextlib.contextmanager
    def shared_out(self, name: str, count: int, item: Index, unroll: int = 0) -> Iterator[Index]:
        """Each number below `count`, for one of the group's items."""
        items = item.high + 1
        with self.loop("turn", ceil_div(count, items), unroll=unroll * (items > 1)) as turn:
            with self.below(name, turn * items + item, count) as number:
                yield number

    @contextlib.contextmanager
    def inside(self, block: list[ir.Statement]) -> Iterator[None]:
        outer, known = self._block, len(self._known)
        self._block = block
        yield
        self._block = outer
        while len(self._known) > known:
            self._known.popitem()

    @contextlib.contextmanager
    def loop(
        self,
        name: str,
        extent: int,
        start: Index = ZERO,
        stop: Index | None = None,
        step: int = 1,
        unroll: int = 0,
    ) -> Iterator[Index]:
        """A loop whose variable stays below `extent`, and below `stop` if that is given."""
        if extent == 1 and start == ZERO and (stop is None or lowest(stop.low) > 0):
            yield ZERO
            return
        stop = ZERO + extent if stop is None else self.at_most("stop", stop, extent)
        variable = Var(f"{name}{next(self._numbers)}", extent)
        statement = ir.Loop(
            variable, self.named(start), self.named(stop), step, unroll or self.rolled
        )
        self.emit(statement)
        with self.inside(statement.body):
            yield variable.index

    @contextlib.contextmanager
    def unrolled(self, name: str, extent: int, most: int) -> Iterator[Index]:
        """A loop of which no more than so many trips are spelled out."""
        inner = math.gcd(extent, most)
        with self.loop("stretch", extent // inner, unroll=1) as stretch:
            with self.loop(name, inner, unroll=inner) as within:
                yield stretch * inner + within

    @contextlib.contextmanager
    def when(self, condition: Value | None) -> Iterator[None]:
        if condition is None:
            yield
            return
        statement = ir.If(condition.operand)
        self.emit(statement)
        with self.inside(statement.body):
            yield

    def otherwise(self) -> contextlib.AbstractContextManager[None]:
        """The other branch of the `when` that has just ended."""
        last = self._block[-1]
        assert isinstance(last, ir.If)
        return self.inside(last.otherwise)

    @contextlib.contextmanager
    def below(self, name: str, index: Index, extent: int) -> Iterator[Index]:
        """Runs only where 0 <= index < extent, and gives an index that knows it."""
        with self.when(self.holds([index, extent - 1 - index])):
            yield self.define(name, index, extent)
