"""Matrix registers for a device without subgroups, so that any card's shapes can be tested on any driver.

The elements of a total are dealt out to the items that would form the subgroup. Factors stay in local memory,
where each item reads the ones that its own elements need.
"""

import dataclasses

import numpy as np

from gingham.base.dtypes import U32, bits, widened
from gingham.base.target import MatrixUnit
from gingham.graph.index import Index
from gingham.kernels import ir
from gingham.kernels.builder import Value
from gingham.kernels.formats import decode, narrowed
from gingham.kernels.legalise import legalise
from gingham.kernels.legalise.rewriter import Rewriter


class ExpandedMatrices(Rewriter):
    tag = "x"

    def __init__(self, kernel: ir.Kernel) -> None:
        super().__init__(kernel)
        self._totals: dict[ir.Matrix, list[Value]] = {}
        self._factors: dict[ir.Matrix, ir.LoadMatrix] = {}

    def rewritten(self) -> ir.Kernel:
        return dataclasses.replace(super().rewritten(), subgroup=0)

    def rewrite(self, statement: ir.Statement) -> bool:
        k = self.k
        match statement:
            case ir.LoadWords(result, buffer, address):
                self.declare(
                    result, k.pack([self._word(buffer, address, n) for n in range(result.lanes)])
                )
            case ir.ClearMatrix(total):
                zero = k.literal(0, widened(np.dtype(total.unit.factors)))
                self._totals[total] = [k.variable(zero) for _ in self._places(total.unit)]
            case ir.LoadMatrix(result):
                self._factors[result] = statement
            case ir.MultiplyMatrices(total, left, right):
                with k.loop("term", total.unit.depth) as term:
                    for own, (row, column) in self._elements(total):
                        own.set(
                            own + self._factor(left, row, term) * self._factor(right, column, term)
                        )
            case ir.StoreMatrix(buffer, address, pitch, total):
                for own, (row, column) in self._elements(total):
                    k.store(buffer, address + row * pitch + column, own.bitcast(U32))
            case _:
                return False
        return True

    def _places(self, unit: MatrixUnit) -> list[tuple[Index, Index]]:
        mate, area = self.kernel.item.index % unit.items, unit.rows * unit.columns
        return [divmod(mate + n, unit.columns) for n in range(0, area, unit.items)]

    def _elements(self, total: ir.Matrix) -> list[tuple[Value, tuple[Index, Index]]]:
        return list(zip(self._totals[total], self._places(total.unit), strict=True))

    def _word(self, buffer: ir.Buffer, address: Index, number: int) -> Value:
        count, width, word = 4 // buffer.dtype.itemsize, bits(buffer.dtype), self.k.literal(0, U32)
        for n in range(count):
            part = self.k.load(buffer, address + number * count + n).bitcast(U32)
            word |= (part & (1 << width) - 1) << n * width
        return word

    def _factor(self, matrix: ir.Matrix, line: Index, term: Index) -> Value:
        k, load, dtype = self.k, self._factors[matrix], np.dtype(matrix.unit.factors)
        row, within = (line, term) if load.along_terms else (term, line)
        word, place = divmod(within, 4 // dtype.itemsize)

        def read() -> Value:
            whole = k.load(load.buffer, load.address + row * load.pitch + word)
            stored = whole >> k.position(place * bits(dtype)).astype(U32) & (1 << bits(dtype)) - 1
            return narrowed(decode(stored, dtype).bitcast(widened(dtype)), dtype)

        return k.once((matrix, line, term), read)


def legalise_with_units(kernel, target, *rest):
    is_lacking = kernel.subgroup and not target.dialect.subgroup
    return legalise(ExpandedMatrices(kernel).rewritten() if is_lacking else kernel, target, *rest)
