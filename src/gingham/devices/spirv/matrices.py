"""Matrix registers, as SPV_KHR_cooperative_matrix has them, and SPV_NV_cooperative_matrix2 opens them."""

import dataclasses

import numpy as np

from gingham.base.dtypes import BF16, F32, I8, I32, U32, widened
from gingham.devices.spirv.buffers import Buffers
from gingham.devices.spirv.values import SUBGROUP_SCOPE
from gingham.graph.index import Index
from gingham.kernels import ir
from gingham.kernels.ir import Role

ROW_MAJOR, COLUMN_MAJOR = 0, 1
CAPABILITIES = {BF16: {"BFloat16CooperativeMatrixKHR"}, I8: {"Int8"}}
SIGNED = "|".join(f"Matrix{x}SignedComponentsKHR" for x in ("A", "B", "C", "Result"))


class Matrices:
    """Totals are variables, and factors are values."""

    def __init__(self, buffers: Buffers) -> None:
        self.buffers, self.values, self.m = buffers, buffers.values, buffers.m
        self._ids: dict[ir.Matrix, str] = {}

    def _type(self, matrix: ir.Matrix) -> str:
        m, unit, dtype = self.m, matrix.unit, np.dtype(matrix.unit.factors)
        m.capabilities |= CAPABILITIES.get(dtype, set())
        component = m.type(widened(dtype) if matrix.role == Role.TOTAL else dtype)
        rows = unit.depth if matrix.role == Role.RIGHT else unit.rows
        columns = unit.depth if matrix.role == Role.LEFT else unit.columns
        numbers = " ".join(map(m.constant, (SUBGROUP_SCOPE, rows, columns, matrix.role)))
        name = f"%{matrix.role.name.lower()}_matrix"
        return m.declare(name, f"OpTypeCooperativeMatrixKHR {component} {numbers}")

    def _place(self, buffer: ir.Buffer, address: Index, pitch: int, layout: int) -> list[str]:
        """A pointer, and the operands that follow it. The pitch counts the array's own elements."""
        width = self.buffers.width[buffer]
        numbers = map(self.m.constant, (layout, pitch // width))
        return [self.buffers.place(buffer, address, width), *numbers, "NonPrivatePointer"]

    def _zeros(self, total: ir.Matrix) -> str:
        zero = self.m.constant(0, widened(np.dtype(total.unit.factors)))
        return self.m.declare("%zeros", f"OpConstantComposite {self._type(total)} {zero}")

    def _coordinate(self, axis: int) -> str:
        """A function from an element's row, column and value to one of the first two."""
        m, name = self.m, f"%coordinate{axis}"
        real, whole = m.type(F32), m.type(U32)
        signature = m.declare("%per_element", f"OpTypeFunction {real} {whole} {whole} {real}")
        m.functions += [
            f"{name} = OpFunction {real} None {signature}",
            *(f"{name}_{n} = OpFunctionParameter {x}" for n, x in enumerate((whole, whole, real))),
            f"{name}_entry = OpLabel",
            f"  {name}_result = OpConvertUToF {real} {name}_{axis}",
            f"  OpReturnValue {name}_result",
            "OpFunctionEnd",
        ]
        return name

    def emit(self, statement: ir.OnMatrices) -> None:
        m, ids, values = self.m, self._ids, self.values
        match statement:
            case ir.ClearMatrix(total):
                ids[total] = m.variable(total.name, self._type(total))
                m.emit("Store", ids[total], self._zeros(total))
            case ir.LoadMatrix(result, buffer, address, pitch, along_terms):
                layout = ROW_MAJOR if along_terms == (result.role == Role.LEFT) else COLUMN_MAJOR
                place, kind = self._place(buffer, address, pitch, layout), self._type(result)
                ids[result] = m.value("CooperativeMatrixLoadKHR", kind, *place, name=result.name)
            case ir.MultiplyMatrices(total, left, right):
                kind, signs = self._type(total), [SIGNED] * (total.unit.factors == I8.name)
                operands = ids[left], ids[right], m.value("Load", kind, ids[total]), *signs
                m.emit("Store", ids[total], m.value("CooperativeMatrixMulAddKHR", kind, *operands))
            case ir.StoreMatrix(buffer, address, pitch, total):
                pointer, *rest = self._place(buffer, address, pitch, ROW_MAJOR)
                value = m.value("Load", self._type(total), ids[total])
                m.emit("CooperativeMatrixStoreKHR", pointer, value, *rest)
            case ir.LocateElements(results, like, axis):
                m.capabilities.add("CooperativeMatrixPerElementOperationsNV")
                given = self._type(like), self._zeros(like), self._coordinate(axis)
                places = m.value("CooperativeMatrixPerElementOpNV", *given)
                for n, x in enumerate(values.unpack(places, F32, len(results))):
                    values.declare(results[n], values.converted(x, F32, I32))
            case ir.ReadElements(results, total):
                whole = m.value("Load", self._type(total), ids[total])
                for n, x in enumerate(values.unpack(whole, F32, len(results))):
                    values.declare(results[n], x)
            case ir.MakeFactors(result, elements):
                m.capabilities.add("CooperativeMatrixConversionsNV")
                like = dataclasses.replace(result, role=Role.TOTAL)
                kind, whole = self._type(like), self._zeros(like)
                for n, x in enumerate(map(values.operand, elements)):
                    whole = m.value("CompositeInsert", kind, x, whole, n)
                ids[result] = m.value("FConvert", self._type(result), whole, name=result.name)
