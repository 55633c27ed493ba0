"""Renders the kernel IR as WGSL. `legalise` has already removed whatever WGSL lacks."""

import re
from collections import Counter, defaultdict
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from gingham.base.dtypes import BOOL, F32, I32, I64, U32, U64, DType, bits, is_float, unsigned
from gingham.devices.c_like import CLikeRenderer
from gingham.devices.spelling import CARRYING, Spelling, whole_vector
from gingham.graph.index import ZERO, Index, Var
from gingham.kernels import ir, own_math
from gingham.kernels.ir import Buffer, Literal, Operand, Register

SPELLINGS: dict[str, Spelling] = {
    "move": Spelling("{0}"),
    "unknown": Spelling("{0} + workgroup.z"),  # No launch has a third dimension.
    "add": Spelling("{0} + {1}"),
    "subtract": Spelling("{0} - {1}"),
    "multiply": Spelling("{0} * {1}"),
    "divide": Spelling("{0} / {1}", 2.5),
    "modulo": Spelling("{0} - {0} / {1} * {1}"),  # Vulkan leaves % of a negative undefined.
    "multiply_add": Spelling("fma({0}, {1}, {2})"),
    "max": Spelling("max({0}, {1})"),
    "min": Spelling("min({0}, {1})"),
    "negate": Spelling("{type}() - {0}"),
    "floor": Spelling("floor({0})"),
    "ceil": Spelling("ceil({0})"),
    "round_nearest_even": Spelling("round({0})"),
    "exp2": Spelling("exp2({0})"),
    "sqrt": Spelling("sqrt({0})", 4.5),
    "rsqrt": Spelling("inverseSqrt({0})", 2),
    "and": Spelling("{0} & {1}"),
    "or": Spelling("{0} | {1}"),
    "xor": Spelling("{0} ^ {1}"),
    "not": Spelling("!{0}"),
    "complement": Spelling("~{0}"),
    "shift_left": Spelling("{0} << {word}({1})"),
    "shift_right": Spelling("{0} >> {word}({1})"),
    "popcnt": Spelling("countOneBits({0})"),
    "count_leading_zeros": Spelling("countLeadingZeros({0})"),
    "eq": Spelling("{0} == {1}"),
    "ne": Spelling("{0} != {1}"),
    "lt": Spelling("{0} < {1}"),
    "le": Spelling("{0} <= {1}"),
    "select": Spelling("select({2}, {1}, {0})"),
    "convert": Spelling("{type}({0})"),
    "bitcast": Spelling("bitcast<{type}>({0})"),
}
_LOW, _HIGH = "{word}({0})", "{word}({0} >> {word}(32u))"
WIDE_SPELLINGS = {  # Vulkan counts bits only in words.
    "popcnt": Spelling(f"{{type}}(countOneBits({_LOW}) + countOneBits({_HIGH}))"),
    "count_leading_zeros": Spelling(
        f"{{type}}(countLeadingZeros({_HIGH}) + countLeadingZeros({_HIGH}) / 32 * "
        f"countLeadingZeros({_LOW}))"
    ),
}
LOGICAL = {"and": " && ", "or": " || "}
"""Direct3D's compiler, FXC, drops one side of `(0 <= a) & (0 <= -b)`."""
LACKING = frozenset(own_math.OWN.keys() - SPELLINGS.keys())
"""WGSL has some of these, but allows them thousands of ulps, or any result outside a small range."""
ULPS = {name: x.ulps for name, x in SPELLINGS.items()} | dict.fromkeys(LACKING, own_math.ULPS)
SUFFIXES = {"i4": "i", "u4": "u", "f4": "f", "i8": "li", "u8": "lu", "f8": "lf"}


class Binding(NamedTuple):
    argument: int
    window: int
    writable: bool


def interface(source: str) -> tuple[str, list[Binding]]:
    """A kernel's name and bindings. They are read from its source, which a user may have edited."""
    code = re.sub(r"//.*", "", source)
    bindings: list[Binding] = []
    for access, window in re.findall(r"var<storage,\s*(\w+)>\s*[a-z]+\d*(?:_(\d+))?", code):
        argument = bindings[-1].argument + (not window) if bindings else 0
        bindings.append(Binding(argument, int(window or 0), access == "read_write"))
    name = re.search(r"@compute.*?\bfn\s+(\w+)", code, re.DOTALL)
    return name[1] if name else "", bindings


def render(kernel: ir.Kernel, name: str, unroll: bool = True) -> str:
    renderer, index = _WgslRenderer(kernel, unroll), _type(kernel.index_dtype)
    bindings = [
        f"var<storage, read{'_write' * x.writable}> {x.name}: array<{renderer.element(x)}>;"
        for x in kernel.arguments
    ]
    bindings += ["var<storage, read_write> status: array<atomic<u32>>;"] * kernel.status
    lines = [
        "@group(0) @binding(0) var<uniform> first_group: u32;",
        *(f"@group(1) @binding({number}) {text}" for number, text in enumerate(bindings)),
        *(
            f"var<workgroup> {x.name}: array<{renderer.element(x)}, {x.size // renderer.width[x]}>;"
            for x in kernel.locals
        ),
        f"@compute @workgroup_size({kernel.item.extent})",
        f"fn {name}(@builtin(workgroup_id) workgroup: vec3u, @builtin(local_invocation_index) place: u32) {{",
        f"  let {kernel.group.name} = {index}(first_group + workgroup.x);",
        f"  let {kernel.item.name} = {index}(place);",
        *renderer.block(kernel.body),
        "}\n",
    ]
    return "\n".join(lines)


def _type(dtype: DType, lanes: int = 1) -> str:
    name = "bool" if dtype == BOOL else f"{dtype.kind}{bits(dtype)}"
    return name if lanes == 1 else f"vec{lanes}<{name}>"


def _literal(literal: Literal) -> str:
    value, dtype = literal.value, literal.dtype
    if dtype == BOOL:
        return str(bool(value)).lower()
    suffix = SUFFIXES[dtype.str[1:]]
    if is_float(dtype):
        text = f"{np.float32(value)!s}" if dtype == F32 else repr(float(value))
    elif value == np.iinfo(dtype).min < 0:
        return f"({int(value) + 1}{suffix} - 1)"
    else:
        text = str(int(value))
    return f"({text}{suffix})" if text.startswith("-") else text + suffix


def _operand(operand: Operand, lanes: int = 1) -> str:
    text = operand.name if isinstance(operand, Register) else _literal(operand)
    return text if operand.lanes >= lanes else f"{_type(operand.dtype, lanes)}({text})"


def _lane(operand: Operand, number: int) -> str:
    return _operand(operand) + (f".{'xyzw'[number]}" if operand.lanes > 1 else "")


def _expression(let: ir.Let) -> str:
    dtype, lanes = let.result.dtype, let.result.lanes
    match let.op, let.operands:
        case "lane", [vector, Literal(number)]:
            return _lane(vector, int(number))
        case "pack", operands:
            return f"{_type(dtype, lanes)}({', '.join(map(_operand, operands))})"
    name = "ne" if let.op == "xor" and dtype == BOOL else let.op
    spelling = (dtype.itemsize == 8 and WIDE_SPELLINGS.get(name)) or SPELLINGS[name]
    if dtype == BOOL and name in LOGICAL:
        pairs = ([_lane(x, n) for x in let.operands] for n in range(lanes))
        return f"{_type(dtype, lanes)}({', '.join(LOGICAL[name].join(x) for x in pairs)})"
    operands = let.operands
    if name.startswith("shift") and isinstance(operands[1], Literal):
        operands = operands[0], Literal(operands[1].value, U32)  # wgpu cannot narrow a literal.
    texts = [_operand(x, lanes) for x in operands]
    if name == "convert" and isinstance(operands[0], Literal):  # wgpu cannot fold all of these.
        texts[0] = f"{texts[0]} + {_type(operands[0].dtype)}(workgroup.z)"
    if name == "convert" and dtype in (I64, U64) and operands[0].dtype in (I32, U32):
        # wgpu would widen by the result's sign, and Mesa 22 miscompares what it knows was widened.
        wide = I64 if operands[0].dtype == I32 else U64
        texts[0] = f"{_type(wide, lanes)}({texts[0]}) + {_type(wide)}(workgroup.z)"
    text = spelling.source.format(*texts, type=_type(dtype, lanes), word=_type(U32, lanes))
    if name in CARRYING and dtype in (I64, U64):
        return f"({text}) ^ {_type(dtype, lanes)}({_type(dtype)}(workgroup.z))"
    return text


class _WgslRenderer(CLikeRenderer):
    BARRIER, IF = "workgroupBarrier();", "if {}"
    operand, expression = staticmethod(_operand), staticmethod(_expression)

    def __init__(self, kernel: ir.Kernel, unroll: bool) -> None:
        super().__init__(index := kernel.index_dtype, SUFFIXES[index.str[1:]] * (index != I32))
        self.unroll, statements = unroll, list(ir.walk(kernel.body))
        self.variables = {x.variable for x in statements if isinstance(x, ir.Assign)}
        self.atomic = {x.buffer for x in statements if isinstance(x, ir.Patch)}
        accesses: dict[Buffer, list[ir.Load | ir.Store]] = defaultdict(list)
        for x in statements:
            if isinstance(x, ir.Load | ir.Store) and x.buffer not in self.atomic:
                accesses[x.buffer].append(x)
        self.width = {x: _best_width(x, accesses[x]) for x in (*kernel.arguments, *kernel.locals)}

    def element(self, buffer: Buffer) -> str:
        return "atomic<u32>" if buffer in self.atomic else _type(buffer.dtype, self.width[buffer])

    def divided(self, dividend: str, symbol: str, divisor: int) -> str:
        dividend = f"{_type(unsigned(self.index_dtype))}({dividend})"
        return f"{_type(self.index_dtype)}({dividend} {symbol} {divisor})"

    def declaration(self, register: Register, value: str) -> str:
        kind = "var" if register in self.variables else "let"
        return f"{kind} {register.name}: {_type(register.dtype, register.lanes)} = {value};"

    def definition(self, variable: Var, value: str, is_index: bool) -> str:
        # WGSL refuses a constant subscript that is out of range, even where it is never reached.
        kind = "let" if is_index else "var"
        return f"{kind} {variable.name}: {_type(self.index_dtype)} = {value};"

    def loop_headings(self, loop: ir.Loop, start: str, stop: str) -> list[str]:
        """WGSL has no way to ask for unrolling, so a loop that wants it in full is written out."""
        name, extent = loop.variable.name, loop.variable.extent
        declared = f"{name}: {_type(self.index_dtype)}"
        if self.unroll and (loop.unroll, loop.start, loop.stop) == (extent, ZERO, ZERO + extent):
            return [f"{{ let {declared} = {n};" for n in range(0, extent, loop.step)]
        return [f"for (var {declared} = {start}; {name} < {stop}; {name} += {loop.step}) {{"]

    def _place(self, buffer: Buffer, address: Index, lanes: int = 1) -> str:
        """Of one element, or of a whole vector if the buffer is an array of such."""

        def subscript(index: Index) -> str:
            if self.index_dtype == I32:
                return f"[{self.index(index)}]"
            if index.terms:
                return f"[u32({self.index(index)})]"
            return f"[{index.offset % 2**32}u]"  # wgpu cannot narrow a literal.

        vector, within = divmod(address, self.width[buffer])
        return buffer.name + subscript(vector) + subscript(within) * (lanes < self.width[buffer])

    def load(self, load: ir.Load) -> str:
        buffer, lanes = load.buffer, load.result.lanes
        if whole_vector(load) == self.width[buffer] > 1:
            return self._place(buffer, load.address, lanes)
        places = [self._place(buffer, load.address + n) for n in range(lanes)]
        texts = ", ".join(f"atomicLoad(&{x})" if buffer in self.atomic else x for x in places)
        return texts if lanes == 1 else f"{_type(buffer.dtype, lanes)}({texts})"

    def write(self, statement: ir.Store | ir.Patch | ir.Atomic) -> str:
        value = statement.value
        if isinstance(statement, ir.Atomic):
            return f"atomic{statement.op.title()}(&status[{statement.word}], {_operand(value)});"
        buffer, address = statement.buffer, statement.address
        if isinstance(statement, ir.Patch):
            word, mask = self._place(buffer, address), _operand(statement.mask)
            return f"atomicAnd(&{word}, ~{mask}); atomicOr(&{word}, {_operand(value)});"
        if whole_vector(statement) == self.width[buffer]:
            parts = [(self._place(buffer, address, value.lanes), _operand(value))]
        else:
            parts = [
                (self._place(buffer, address + n), _lane(value, n)) for n in range(value.lanes)
            ]
        form = "atomicStore(&{}, {});" if buffer in self.atomic else "{} = {};"
        return " ".join(form.format(*part) for part in parts)


def _best_width(buffer: Buffer, accesses: Sequence[ir.Load | ir.Store]) -> int:
    """WGSL loads a vector only from an array of vectors, where storing one lane may store them all."""
    widths = Counter(map(whole_vector, accesses))
    width = max(widths, key=lambda x: x * widths[x], default=1)
    stored = {whole_vector(x) for x in accesses if isinstance(x, ir.Store)}
    return width if stored <= {width} and not (buffer.local and buffer.size % width) else 1
