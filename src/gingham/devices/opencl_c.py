"""Renders the kernel IR as OpenCL C 1.2."""

import math

import numpy as np

from gingham.base.dtypes import BOOL, F32, F64, DType, is_float, signed, unsigned
from gingham.devices.c_like import CLikeRenderer
from gingham.devices.spelling import Spelling
from gingham.graph.index import Index, Var
from gingham.graph.tensor import COMPARISONS
from gingham.kernels import ir
from gingham.kernels.ir import Buffer, Literal, Operand, Register

SPELLINGS: dict[str, Spelling] = {
    "move": Spelling("{0}"),
    "add": Spelling("{0} + {1}"),
    "subtract": Spelling("{0} - {1}"),
    "multiply": Spelling("{0} * {1}"),
    "divide": Spelling("{0} / {1}", 2.5),
    "modulo": Spelling("{0} % {1}"),
    # With AVX-512, PoCL's is wrong beside an infinite lane, or never returns.
    "remainder": Spelling("fmod({0}, {1})", vectors=False),
    "multiply_add": Spelling("mad({0}, {1}, {2})"),
    "fusable_multiply_add": Spelling("{0} * {1} + {2}"),  # PoCL never fuses mad().
    "fma": Spelling("fma({0}, {1}, {2})"),
    "max": Spelling("max({0}, {1})"),
    "min": Spelling("min({0}, {1})"),
    "negate": Spelling("-{0}"),
    "abs": Spelling("fabs({0})"),
    "floor": Spelling("floor({0})"),
    "ceil": Spelling("ceil({0})"),
    "round_nearest_even": Spelling("rint({0})"),
    "power": Spelling("pow({0}, {1})", 16),
    "sqrt": Spelling("sqrt({0})", 3),
    "rsqrt": Spelling("rsqrt({0})", 2),
    "cbrt": Spelling("cbrt({0})", 2),
    "exponential": Spelling("exp({0})", 3),
    "exponential_minus_one": Spelling("expm1({0})", 3),
    "log": Spelling("log({0})", 3),
    "log_plus_one": Spelling("log1p({0})", 2),
    "tanh": Spelling("tanh({0})", 5),
    # PoCL gets a small lane of these wrong when another lane is huge.
    "sine": Spelling("sin({0})", 4, vectors=False),
    "cosine": Spelling("cos({0})", 4, vectors=False),
    "tan": Spelling("tan({0})", 5, vectors=False),
    "atan2": Spelling("atan2({0}, {1})", 6),
    "and": Spelling("{0} & {1}"),
    "or": Spelling("{0} | {1}"),
    "xor": Spelling("{0} ^ {1}"),
    "not": Spelling("!{0}"),
    "complement": Spelling("~{0}"),
    "shift_left": Spelling("{0} << {1}"),
    "shift_right": Spelling("{0} >> {1}"),
    "popcnt": Spelling("popcount({0})"),
    "count_leading_zeros": Spelling("clz({0})"),
    "eq": Spelling("{0} == {1}"),
    "ne": Spelling("{0} != {1}"),
    "lt": Spelling("{0} < {1}"),
    "le": Spelling("{0} <= {1}"),
}
ULPS = {name: spelling.ulps for name, spelling in SPELLINGS.items()}
INTEGERS = {1: "char", 2: "short", 4: "int", 8: "long"}


def render(kernel: ir.Kernel, name: str) -> str:
    arguments = [
        f"global {'' if x.writable else 'const '}{_type(x.dtype)} *restrict {x.name}"
        for x in kernel.arguments
    ]
    arguments += ["global uint *status"] * kernel.status
    index = _type(kernel.index_dtype)
    first_group = f"get_global_offset(0) / {kernel.item.extent}"
    body = [
        *(
            f"  local {_type(x.dtype)} {x.name}[{x.size}] __attribute__((aligned(32)));"
            for x in kernel.locals
        ),
        f"  const {index} {kernel.group.name} = get_group_id(0) + {first_group};",
        f"  const {index} {kernel.item.name} = get_local_id(0);",
        *_OpenCLRenderer(kernel.index_dtype, "L" * (kernel.index_dtype.itemsize == 8)).block(
            kernel.body
        ),
    ]
    fusable = any(
        isinstance(x, ir.Let) and x.op == "fusable_multiply_add" for x in ir.walk(kernel.body)
    )
    lines = [
        # Fusing a*b+c in one kernel and not in another would make recomputed values differ. CPU
        # compilers fuse only within a statement, so there it is safe to allow.
        f"#pragma OPENCL FP_CONTRACT {'ON' if fusable else 'OFF'}",
        f"kernel __attribute__((reqd_work_group_size({kernel.item.extent}, 1, 1)))",
        f"void {name}(\n    " + ",\n    ".join(arguments) + ")\n{",
        *body,
        "}\n",
    ]
    text = "\n".join(lines)
    return "#pragma OPENCL EXTENSION cl_khr_fp64 : enable\n" + text if "double" in text else text


def _type(dtype: DType, lanes: int = 1) -> str:
    """A truth value is an int: 1 in a scalar and -1 in a vector, as OpenCL's comparisons give."""
    if is_float(dtype):
        name = "double" if dtype == F64 else "float"
    else:
        name = "int" if dtype == BOOL else "u" * (dtype.kind == "u") + INTEGERS[dtype.itemsize]
    return name if lanes == 1 else f"{name}{lanes}"


def _literal(literal: Literal) -> str:
    value, dtype = literal.value, literal.dtype
    if dtype == BOOL:
        return str(int(value))
    if not is_float(dtype):
        suffix = "u" * (dtype.kind == "u") + "L" * (dtype.itemsize == 8)
        if value == np.iinfo(dtype).min < 0:
            return f"({int(value) + 1}{suffix} - 1)"
        return f"{int(value)}{suffix}" if value >= 0 else f"({int(value)}{suffix})"
    if math.isfinite(value):
        text = f"{np.float32(abs(value))!s}f" if dtype == F32 else repr(abs(float(value)))
    else:
        text = "INFINITY" if math.isinf(value) else "NAN"
        text = text if dtype == F32 else f"(double){text}"
    return f"(-{text})" if math.copysign(1, value) < 0 else text


def _operand(operand: Operand, lanes: int = 1) -> str:
    text = operand.name if isinstance(operand, Register) else _literal(operand)
    if operand.lanes >= lanes:
        return text
    return f"({_type(operand.dtype, lanes)})({'-' * (operand.dtype == BOOL)}{text})"


def _lane(operand: Operand, number: int) -> str:
    if operand.lanes == 1:
        return _operand(operand)
    return f"{'-' * (operand.dtype == BOOL)}{_operand(operand)}.s{number:x}"


def _converted(text: str, dtype: DType, lanes: int) -> str:
    return f"convert_{_type(dtype, lanes)}({text})" if lanes > 1 else f"({_type(dtype)})({text})"


def _expression(let: ir.Let) -> str:
    dtype, lanes, operands = let.result.dtype, let.result.lanes, let.operands
    texts = [_operand(x, lanes) for x in operands]
    wide = lanes > 1 and operands[-1].dtype.itemsize == 8
    match let.op, operands:
        case "convert", _:
            return _converted(texts[0], dtype, lanes)
        case "bitcast", _:
            return f"as_{_type(dtype, lanes)}({texts[0]})"
        case "lane", [vector, Literal(number)]:
            return _lane(vector, int(number))
        case "pack", _:
            signed_texts = ("-" * (dtype == BOOL) + _operand(x) for x in operands)
            return f"({_type(dtype, lanes)})({', '.join(signed_texts)})"
        case "select", [condition, _, _]:
            test = _operand(condition)
            test = _converted(test, signed(dtype), lanes) if wide and condition.lanes > 1 else test
            return f"{test} ? {texts[1]} : {texts[2]}"
    spelling = SPELLINGS[let.op]
    if lanes > 1 and not spelling.vectors:
        singles = (spelling.source.format(*(_lane(x, n) for x in operands)) for n in range(lanes))
        return f"({_type(dtype, lanes)})({', '.join(singles)})"
    text = spelling.source.format(*texts)
    return _converted(text, BOOL, lanes) if wide and let.op in COMPARISONS else text


class _OpenCLRenderer(CLikeRenderer):
    BARRIER, IF = "barrier(CLK_LOCAL_MEM_FENCE);", "if ({})"
    operand, expression = staticmethod(_operand), staticmethod(_expression)

    def divided(self, dividend: str, symbol: str, divisor: int) -> str:
        return f"({_type(unsigned(self.index_dtype))})({dividend}) {symbol} {divisor}"

    def declaration(self, register: Register, value: str) -> str:
        return f"{_type(register.dtype, register.lanes)} {register.name} = {value};"

    def definition(self, variable: Var, value: str, is_index: bool) -> str:
        return f"const {_type(self.index_dtype)} {variable.name} = {value};"

    def loop_headings(self, loop: ir.Loop, start: str, stop: str) -> list[str]:
        name, pragma = loop.variable.name, f"#pragma unroll {loop.unroll}\n" * bool(loop.unroll)
        counting = f"{name} = {start}; {name} < {stop}; {name} += {loop.step}"
        return [f"{pragma}for ({_type(self.index_dtype)} {counting}) {{"]

    def _place(self, buffer: Buffer, address: Index, lanes: int) -> str | None:
        """An lvalue, unless a vector may be misaligned."""
        element = f"{buffer.name}[{self.index(address)}]"
        if lanes == 1:
            return element
        space = "local" if buffer.local else "global" if buffer.writable else "global const"
        widest = 32 if buffer.local else 64
        aligned = address.is_multiple_of(lanes) and lanes * buffer.dtype.itemsize <= widest
        return f"*({space} {_type(buffer.dtype, lanes)} *)&{element}" if aligned else None

    def load(self, load: ir.Load) -> str:
        buffer, dtype, lanes = load.buffer, load.result.dtype, load.result.lanes
        place = self._place(buffer, load.address, lanes)
        text = place or f"vload{lanes}(0, &{self._place(buffer, load.address, 1)})"
        return text if buffer.dtype == dtype else _converted(text, dtype, lanes)

    def write(self, statement: ir.Store | ir.Patch | ir.Atomic) -> str:
        text, lanes = _operand(statement.value), statement.value.lanes
        if isinstance(statement, ir.Atomic):
            return f"atomic_{statement.op}(&status[{statement.word}], {text});"
        assert isinstance(statement, ir.Store)
        buffer, address = statement.buffer, statement.address
        text = (
            text if buffer.dtype == statement.value.dtype else _converted(text, buffer.dtype, lanes)
        )
        if place := self._place(buffer, address, lanes):
            return f"{place} = {text};"
        return f"vstore{lanes}({text}, 0, &{self._place(buffer, address, 1)});"
