"""Has a kernel read its symbolic sizes from a table, which leaves later passes only plain numbers.

Each size is computed once, as the kernel starts. An index that mentions one becomes ordinary integer
arithmetic. What is fixed stays in the text, so that vectors, tiles and divisions by it are as fast as ever.
"""

import dataclasses
import functools
import operator

from gingham.base.dtypes import I32, unsigned
from gingham.base.target import LARGEST_32_BIT
from gingham.graph.index import ZERO, Atom, Index, Quotient, Var
from gingham.graph.sizes import (
    Factor,
    highest,
    is_symbolic,
    known_divisor,
    lowest,
    number_of,
    terms_of,
)
from gingham.kernels import ir
from gingham.kernels.builder import Builder, Value
from gingham.kernels.legalise.rewriter import Rewriter

WIDEST_VECTOR = 16


class SizesFromTable(Rewriter):
    tag = "s"

    def __init__(self, kernel: ir.Kernel, table: ir.Buffer) -> None:
        super().__init__(kernel)
        self._table, self._top = table, Builder(kernel.index_dtype, "z")
        self._limit = LARGEST_32_BIT if kernel.index_dtype == I32 else 1 << 62
        # A build process tries each kernel on blank buffers.
        with self._top.when(self._top.load(table, ZERO).eq(0)):
            self._top.keyword("return")

    def rewritten(self) -> ir.Kernel:
        kernel = super().rewritten()
        return dataclasses.replace(kernel, body=self._top.body + kernel.body)

    def loop_like(self, loop: ir.Loop) -> ir.Loop:
        start, stop = self._plain(loop.start), self._plain(loop.stop)
        variable = self._variable(loop.variable)
        return dataclasses.replace(loop, variable=variable, start=start, stop=stop, body=[])

    def rewrite(self, statement: ir.Statement) -> bool:
        match statement:
            case ir.Position(result, index) if index.is_symbolic:
                statement = ir.Let(result, "move", (self._value(index).operand,))
            case ir.Define(variable, source):
                if isinstance(source, Index) and source.is_symbolic:
                    source = self._value(source).operand
                statement = ir.Define(self._variable(variable), source)
            case ir.Load() | ir.LoadWords() | ir.Store() | ir.LoadMatrix() | ir.StoreMatrix():
                statement = dataclasses.replace(statement, address=self._plain(statement.address))
        self.k.emit(statement)
        return True

    def _variable(self, variable: Var) -> Var:
        if not is_symbolic(variable.extent):
            return variable
        return Var(variable.name, min(highest(variable.extent), self._limit))

    def _renamed(self, index: Index) -> tuple[Index, dict[Atom, int]]:
        """Its terms that only have symbolic ranges, and the others."""
        fixed: dict[Atom, int] = {}
        moving: dict[Atom, int] = {}
        for atom, factor in index.terms.items():
            if isinstance(atom, Var) and not is_symbolic(factor):
                fixed[self._variable(atom)] = factor
            else:
                moving[atom] = factor
        return Index(fixed), moving

    def _plain(self, index: Index) -> Index:
        """For an address or a loop's end, which keeps its alignment."""
        if not index.is_symbolic:
            return index
        fixed, moving = self._renamed(index)
        if not (moving or is_symbolic(index.offset)):
            return fixed + index.offset
        unit = known_divisor(WIDEST_VECTOR, index.offset, *index.terms.values())
        units = Index({x: n // unit for x, n in index.terms.items()}, index.offset // unit)
        define = functools.partial(self.k.define, "index", extent=self._limit // unit)
        return self.k.once(units, lambda: define(self._value(units))) * unit

    def _value(self, index: Index) -> Value:
        fixed, moving = self._renamed(index)
        parts = [self._term(atom, factor) for atom, factor in moving.items()]
        if is_symbolic(index.offset):
            parts.append(self._size(index.offset))
        else:
            fixed += index.offset
        if fixed != ZERO or not parts:
            parts.append(self.k.position(fixed))
        return functools.reduce(operator.add, parts)

    def _term(self, atom: Atom, factor: int) -> Value:
        if isinstance(atom, Var):
            value = self.k.position(Index({self._variable(atom): 1}))
        else:
            name = "divide" if isinstance(atom, Quotient) else "modulo"
            value = _unsigned(name, self._value(atom.dividend), self._size(atom.divisor))
        return value if factor == 1 else value * self._size(factor)

    def _size(self, size: int) -> Value:
        return self.value(self._at_top(size).operand)

    def _at_top(self, size: int) -> Value:
        k = self._top

        def compute() -> Value:
            terms = (
                functools.reduce(operator.mul, map(self._factor, xs), k.literal(n, k.index_dtype))
                for xs, n in terms_of(size).items()
            )
            return functools.reduce(operator.add, terms)

        return k.once(size, compute) if is_symbolic(size) else k.literal(size, k.index_dtype)

    def _factor(self, factor: Factor) -> Value:
        def compute() -> Value:
            if not factor.function:
                return k.load(self._table, ZERO + number_of(factor)).astype(k.index_dtype)
            a, b = map(self._at_top, factor.operands)
            if factor.function == "max":
                return k.op("max", a, b)
            if lowest(factor.operands[0]) >= 0:
                return _unsigned("divide", a, b)
            quotient = _unsigned("divide", (a < 0).choose(~a, a), b)
            return (a < 0).choose(~quotient, quotient)

        return (k := self._top).once(factor, compute)


def _unsigned(name: str, a: Value, b: Value) -> Value:
    """The cheaper kind of division."""
    return a.k.op(name, *(x.bitcast(unsigned(a.dtype)) for x in (a, b))).bitcast(a.dtype)
