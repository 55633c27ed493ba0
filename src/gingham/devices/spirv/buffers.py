"""How a kernel reaches memory.

It binds nothing. Its push constants hold the address of a table, and the table holds the address of each
argument. So a recorded launch serves other buffers once the table is rewritten.

SPIR-V loads a vector only from an array of vectors. An address can be cast to any kind of array, so each
access to an argument takes the kind that suits it. A local array has one kind, which suits most accesses.
"""

import math
from collections import Counter
from collections.abc import Sequence

from gingham.base.dtypes import I64, U32, U64, DType
from gingham.base.target import FAR, ceil_div
from gingham.devices.spelling import whole_vector
from gingham.devices.spirv.values import Values
from gingham.graph.index import ZERO, Index
from gingham.kernels import ir
from gingham.kernels.ir import Buffer

GLOBAL = "PhysicalStorageBuffer"
DEVICE_SCOPE, QUEUE_FAMILY_SCOPE = 1, 5
ATOMICS = {"add": "AtomicIAdd", "max": "AtomicUMax"}


class Buffers:
    def __init__(self, values: Values, kernel: ir.Kernel, int64: bool) -> None:
        self.values, self.m, self._int64 = values, values.m, int64
        self._status = Buffer("status", U32, 2, writable=True)
        arguments = [*kernel.arguments, *[self._status] * kernel.status]
        self._numbers = {buffer: number for number, buffer in enumerate(arguments)}
        self._address_type = (U64, 1) if int64 else (U32, 2)
        self.first_group, self._table = self._push_constants()
        statements = list(ir.walk(kernel.body))
        self._patched = {x.buffer for x in statements if isinstance(x, ir.Patch)}
        self.width = {x: _best_width(x, statements) for x in kernel.locals}
        self._locals = {x: self._local(x) for x in kernel.locals}

    @property
    def is_ordered(self) -> bool:
        """Under Vulkan's own memory model, an access that other items must see says so."""
        return "VulkanMemoryModel" in self.m.capabilities

    def _push_constants(self) -> tuple[str, str]:
        m = self.m
        members = m.type(U32), m.type(*self._address_type)
        text = f"OpTypeStruct {members[1]} {members[0]}"
        kind = m.declare("%Launch", text, "Block", "0 Offset 0", "1 Offset 8")
        launch = m.global_variable("launch", "PushConstant", kind)

        def member(number: int, kind: str, name: str) -> str:
            pointer = m.pointer("PushConstant", kind)
            place = m.value("AccessChain", pointer, launch, m.constant(number))
            return m.value("Load", kind, place, name=name)

        return member(1, members[0], "first_group"), member(0, members[1], "table")

    def _address(self, buffer: Buffer) -> str:
        """Loaded where it is first needed. A kernel of many parts has no registers for all."""
        m, known = self.m, self.values.known
        if buffer not in known:
            number = m.constant(self._numbers[buffer])
            place = self._element(self._table, *self._address_type, False, number)
            kind = m.type(*self._address_type)
            known[buffer] = m.value("Load", kind, place, "Aligned 8", name=buffer.name)
        return known[buffer]

    def load_addresses(self, loop: ir.Loop) -> None:
        """Before the loop, since a compiler may not move a load out of a branch within it."""
        for statement in ir.walk(loop.body):
            if isinstance(statement, ir.Access | ir.LoadWords) and not statement.buffer.local:
                self._address(statement.buffer)

    def _local(self, buffer: Buffer) -> str:
        m, width = self.m, self.width[buffer]
        element, length = m.type(buffer.dtype, width), ceil_div(buffer.size, width)
        array = m.declare(f"{element}_by_{length}", f"OpTypeArray {element} {m.constant(length)}")
        return m.global_variable(buffer.name, "Workgroup", array)

    def _element(self, address: str, dtype: DType, lanes: int, writable: bool, index: str) -> str:
        m = self.m
        element, stride = m.type(dtype, lanes), lanes * dtype.itemsize
        array = m.declare(f"{element}s", f"OpTypeRuntimeArray {element}", f"ArrayStride {stride}")
        access = [] if writable else ["0 NonWritable", "0 Restrict"]
        name = f"{array}_{'out' if writable else 'in'}"
        block = m.declare(name, f"OpTypeStruct {array}", "Block", "0 Offset 0", *access)
        cast = "ConvertUToPtr" if self._int64 else "Bitcast"
        start = m.value(cast, m.pointer(GLOBAL, block), address)
        return m.value("AccessChain", m.pointer(GLOBAL, element), start, m.constant(0), index)

    def place(self, buffer: Buffer, address: Index, lanes: int = 1) -> str:
        """A pointer to one element, or to an aligned vector."""
        m, values = self.m, self.values
        if buffer.local:
            vector, within = divmod(address, self.width[buffer])
            path = [vector, within] if lanes < self.width[buffer] else [vector]
            pointer = m.pointer("Workgroup", m.type(buffer.dtype, lanes))
            return m.value("AccessChain", pointer, self._locals[buffer], *map(values.index, path))
        return self._in_argument(buffer, address // lanes, buffer.dtype, lanes)

    def _in_argument(self, buffer: Buffer, number: Index, dtype: DType, lanes: int) -> str:
        """A pointer into it, taken as an array of these vectors."""
        m, values = self.m, self.values
        start, index = self._address(buffer), values.index(number)
        if self._int64 and buffer.nbytes >= FAR:
            wide, stride = m.type(U64), m.constant(lanes * dtype.itemsize, I64)
            offset = m.value("IMul", wide, values.converted(index, values.index_dtype, I64), stride)
            start, index = m.value("IAdd", wide, start, offset), m.constant(0)
        return self._element(start, dtype, lanes, buffer.writable, index)

    def _pieces(self, access: ir.Load | ir.Store, lanes: int) -> list[tuple[str, int, list[str]]]:
        """A pointer, its lanes and its memory operands, for each instruction that the access takes."""
        buffer, width = access.buffer, whole_vector(access)
        if buffer in self._patched or (buffer.local and width != self.width[buffer]):
            width = 1
        if buffer.local:
            operands = ["NonPrivatePointer"] * self.is_ordered
        else:
            operands = [f"Aligned {width * buffer.dtype.itemsize}"]
        starts = range(0, lanes, width)
        return [(self.place(buffer, access.address + n, width), width, operands) for n in starts]

    def load(self, load: ir.Load) -> str:
        m, buffer, result, parts = self.m, load.buffer, load.result, []
        for place, lanes, operands in self._pieces(load, result.lanes):
            if buffer in self._patched:
                stored = self._atomic("AtomicLoad", place)
            else:
                stored = m.value("Load", m.type(buffer.dtype, lanes), place, *operands)
            parts.append(self.values.converted(stored, buffer.dtype, result.dtype, lanes))
        return self.values.pack(result.dtype, parts)

    def load_words(self, load: ir.LoadWords) -> str:
        words = load.result.lanes
        number = load.address // (4 * words // load.buffer.dtype.itemsize)
        place = self._in_argument(load.buffer, number, U32, words)
        return self.m.value("Load", self.m.type(U32, words), place, f"Aligned {4 * words}")

    def store(self, store: ir.Store) -> None:
        values, buffer, value = self.values, store.buffer, store.value
        pieces, whole = self._pieces(store, value.lanes), values.operand(value)
        parts = values.unpack(whole, value.dtype, len(pieces))
        for (place, lanes, operands), part in zip(pieces, parts, strict=True):
            stored = values.converted(part, value.dtype, buffer.dtype, lanes)
            if buffer in self._patched:
                self.m.emit("AtomicStore", place, *self._relaxed, stored)
            else:
                self.m.emit("Store", place, stored, *operands)

    def patch(self, patch: ir.Patch) -> None:
        place, operand = self.place(patch.buffer, patch.address), self.values.operand
        self._atomic("AtomicAnd", place, self.m.value("Not", self.m.type(U32), operand(patch.mask)))
        self._atomic("AtomicOr", place, operand(patch.value))

    def report(self, atomic: ir.Atomic) -> None:
        place = self.place(self._status, ZERO + atomic.word)
        self._atomic(ATOMICS[atomic.op], place, self.values.operand(atomic.value))

    @property
    def _relaxed(self) -> tuple[str, str]:
        scope = QUEUE_FAMILY_SCOPE if self.is_ordered else DEVICE_SCOPE
        return self.m.constant(scope), self.m.constant(0)

    def _atomic(self, op: str, place: str, *value: str) -> str:
        return self.m.value(op, self.m.type(U32), place, *self._relaxed, *value)


def _best_width(buffer: Buffer, statements: Sequence[ir.Statement]) -> int:
    """That of the vectors in a local array. A matrix must start with one."""
    lanes, most = Counter[int](), 4
    for x in statements:
        if isinstance(x, ir.Load | ir.Store) and x.buffer is buffer:
            lanes[whole_vector(x)] += whole_vector(x)
        elif isinstance(x, ir.LoadMatrix | ir.StoreMatrix) and x.buffer is buffer:
            most = math.gcd(most, x.pitch, x.address.offset, *x.address.terms.values())
    return min(max(lanes, key=lanes.__getitem__, default=1), most)
