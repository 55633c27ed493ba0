"""Makes one kernel serve every size of a small operation.

Eager code meets new sizes all the time, and a build takes thousands of times as long as the launch.
Sizes reach a kernel only as numbers: factors, offsets and divisors in its indices, and literals. This
pass moves all of them into a table that the kernel reads, so that what is left is the same text for
every size. It pays with a few loads, and with divisions that the compiler cannot simplify.
"""

import dataclasses

import numpy as np

from gingham.base.dtypes import I32, U32
from gingham.base.target import LARGEST_32_BIT
from gingham.graph.index import ZERO, Atom, Index, Quotient, Var
from gingham.kernels import ir
from gingham.kernels.builder import Value
from gingham.kernels.legalise.rewriter import Rewriter


class LiftedConstants(Rewriter):
    tag = "g"

    def __init__(self, kernel: ir.Kernel) -> None:
        super().__init__(kernel)
        self._words: list[int] = []
        self._table = ir.Buffer("constants", U32, 0)

    def rewritten(self) -> ir.Kernel:
        kernel = super().rewritten()
        self._table.size = len(self._words)
        arguments = [*kernel.arguments, self._table]
        return dataclasses.replace(kernel, arguments=arguments, constants=tuple(self._words))

    def loop_like(self, loop: ir.Loop) -> ir.Loop:
        start, stop = self._variable(loop.start), self._variable(loop.stop)
        return dataclasses.replace(loop, start=start, stop=stop, body=[])

    def rewrite(self, statement: ir.Statement) -> bool:
        match statement:
            case ir.Let(_, op, operands) if op != "lane":
                statement = dataclasses.replace(
                    statement, operands=tuple(map(self._lifted, operands))
                )
            case ir.Position(result, index):
                statement = ir.Let(result, "move", (self._value(index).operand,))
            case ir.Define(variable, Index() as index):
                statement = ir.Define(variable, self._value(index).operand)
            case ir.Load() | ir.Store() if not statement.buffer.local:
                statement = dataclasses.replace(
                    statement, address=self._variable(statement.address)
                )
        self.k.emit(statement)
        return True

    def _lifted(self, operand: ir.Operand) -> ir.Operand:
        """Equal numbers get a word each, since they may be equal only at this size."""
        if not isinstance(operand, ir.Literal) or operand.dtype.itemsize != 4:
            return operand
        self._words.append(int(np.array(operand.value).astype(operand.dtype).view(U32)))
        return self.k.load(self._table, ZERO + len(self._words) - 1).bitcast(operand.dtype).operand

    def _number(self, value: int) -> Value:
        return self.value(self._lifted(ir.Literal(value, I32)))

    def _value(self, index: Index) -> Value:
        total = self._number(index.offset)
        for atom, factor in sorted(index.terms.items(), key=lambda term: term[0].text):
            total = total + self._atom(atom) * self._number(factor)
        return total

    def _atom(self, atom: Atom) -> Value:
        if isinstance(atom, Var):
            return self.k.position(Index({atom: 1}))
        operands = (
            x.bitcast(U32) for x in (self._value(atom.dividend), self._number(atom.divisor))
        )
        return self.k.op("divide" if isinstance(atom, Quotient) else "modulo", *operands).bitcast(
            I32
        )

    def _variable(self, index: Index) -> Index:
        return self.k.define("index", self._value(index), LARGEST_32_BIT)
