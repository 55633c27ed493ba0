"""Registers, indices and the operations on them, as SPIR-V's ids.

An id is assigned once. So a register that the kernel assigns again is a variable, which is loaded
wherever it is used. Every driver's compiler makes registers of those again.
"""

from collections import ChainMap
from collections.abc import Collection

from gingham.base.dtypes import F16, F32, U32, DType, is_float, unsigned
from gingham.devices.spirv.module import EXACT_FLOAT16, SpirvModule
from gingham.devices.spirv.operations import INSTRUCTIONS
from gingham.devices.spirv.vocabulary import EXTENDED
from gingham.graph.index import Atom, Index, Quotient, Var
from gingham.kernels import ir
from gingham.kernels.ir import Literal, Operand, Register

SUBGROUP_SCOPE = 3


class Values:
    def __init__(
        self, module: SpirvModule, index_dtype: DType, assigned: Collection[Register]
    ) -> None:
        self.m, self.index_dtype, self._assigned = module, index_dtype, assigned
        self.unknown_zero = ""
        self._registers: dict[Register, str] = {}
        self._variables: dict[str, str] = {}
        self.known = ChainMap[object, str]()
        """What the open blocks have computed, the innermost first."""

    def type_of(self, operand: Operand) -> str:
        return self.m.type(operand.dtype, operand.lanes)

    def declare(self, register: Register, value: str) -> None:
        if register in self._assigned:
            self._registers[register] = self.m.variable(register.name, self.type_of(register))
            self.assign(register, value)
        else:
            self._registers[register] = value

    def assign(self, register: Register, value: str) -> None:
        self.m.emit("Store", self._registers[register], value)

    def define(self, variable: Var, value: str) -> None:
        self._variables[variable.name] = value

    def operand(self, operand: Operand, lanes: int = 1) -> str:
        m, lanes = self.m, max(lanes, operand.lanes)
        if isinstance(operand, Literal):
            return m.constant(operand.value, operand.dtype, lanes)
        value = self._registers[operand]
        if operand in self._assigned:
            value = m.value("Load", self.type_of(operand), value)
        return value if operand.lanes == lanes else self.pack(operand.dtype, [value] * lanes)

    def pack(self, dtype: DType, values: list[str]) -> str:
        if len(values) == 1:
            return values[0]
        return self.m.value("CompositeConstruct", self.m.type(dtype, len(values)), *values)

    def unpack(self, vector: str, dtype: DType, lanes: int) -> list[str]:
        if lanes == 1:
            return [vector]
        kind = self.m.type(dtype)
        return [self.m.value("CompositeExtract", kind, vector, n) for n in range(lanes)]

    def expression(self, let: ir.Let) -> str:
        m, result, kind = self.m, let.result, self.type_of(let.result)
        match let.op, let.operands:
            case "lane", [vector, Literal(number)]:
                return m.value("CompositeExtract", kind, self.operand(vector), int(number))
            case "shuffle_xor", [value, Literal(distance)]:
                m.capabilities.add("GroupNonUniformShuffle")
                given = m.constant(SUBGROUP_SCOPE), self.operand(value), m.constant(distance)
                return m.value("GroupNonUniformShuffleXor", kind, *given, name=result.name)
            case "pack", operands:
                return self.pack(result.dtype, list(map(self.operand, operands)))
        values, dtype = [self.operand(x, result.lanes) for x in let.operands], let.operands[0].dtype
        match let.op:
            case "move":
                return values[0]
            case "convert":
                return self.converted(values[0], dtype, result.dtype, result.lanes)
            case "to_float16" | "from_float16":
                convert = self._to_float16 if let.op == "to_float16" else self._from_float16
                each = self.unpack(values[0], dtype, result.lanes)
                return self.pack(result.dtype, list(map(convert, each)))
            case "unknown":
                return m.value("IAdd", kind, values[0], self.unknown_zero, name=result.name)
        instruction = INSTRUCTIONS[let.op].of(dtype)
        if instruction in EXTENDED:
            return m.value("ExtInst", kind, "%glsl", instruction, *values, name=result.name)
        return m.value(instruction, kind, *values, name=result.name)

    def _to_float16(self, value: str) -> str:
        """Its bits, as one of a pair, since 16-bit integers are a feature of their own."""
        m = self.m
        m.capabilities |= set(EXACT_FLOAT16)
        pair = [self.converted(x, F32, F16) for x in (value, m.constant(0, F32))]
        return m.value("Bitcast", m.type(U32), self.pack(F16, pair))

    def _from_float16(self, code: str) -> str:
        m = self.m
        m.capabilities |= set(EXACT_FLOAT16)
        pair = m.value("Bitcast", m.type(F16, 2), code)
        return self.converted(m.value("CompositeExtract", m.type(F16), pair, 0), F16, F32)

    def converted(self, value: str, source: DType, target: DType, lanes: int = 1) -> str:
        if source == target:
            return value
        old, new = ("F" if is_float(x) else "S" if x.kind == "i" else "U" for x in (source, target))
        if "F" in (old, new):
            instruction = "FConvert" if old == new else f"Convert{old}To{new}"
        elif source.itemsize == target.itemsize:
            instruction = "Bitcast"
        elif source.itemsize > target.itemsize:
            instruction = f"{new}Convert"
        elif (old, new) == ("U", "S"):  # UConvert gives only unsigned types.
            wide = self.converted(value, source, unsigned(target), lanes)
            return self.converted(wide, unsigned(target), target, lanes)
        else:
            instruction = f"{old}Convert"
        return self.m.value(instruction, self.m.type(target, lanes), value)

    def index(self, index: Index) -> str:
        """Neighbouring addresses share all but their last terms, so each partial sum is kept."""
        m, dtype, total = self.m, self.index_dtype, ""
        kind = m.type(dtype)
        for atom, factor in index.terms.items():
            term = self._atom(atom)
            if factor != 1:
                term = self._once("IMul", kind, term, m.constant(factor, dtype))
            total = self._once("IAdd", kind, total, term) if total else term
        if total and not index.offset:
            return total
        offset = m.constant(index.offset, dtype)
        return self._once("IAdd", kind, total, offset) if total else offset

    def _once(self, *instruction: str) -> str:
        if instruction not in self.known:
            self.known[instruction] = self.m.value(*instruction)
        return self.known[instruction]

    def _atom(self, atom: Atom) -> str:
        if isinstance(atom, Var):
            return self._variables[atom.name]
        # Dividends are never negative, and unsigned division is the cheaper kind.
        m, natural = self.m, unsigned(self.index_dtype)
        dividend = self._once("Bitcast", m.type(natural), self.index(atom.dividend))
        op = "UDiv" if isinstance(atom, Quotient) else "UMod"
        result = self._once(op, m.type(natural), dividend, m.constant(atom.divisor, natural))
        return self._once("Bitcast", m.type(self.index_dtype), result)
