"""Renders the kernel IR as OpenCL C 1.2."""

import math
from collections.abc import Iterator, Sequence

import numpy as np

from gingham.base.dtypes import BOOL, F32, F64, DType, is_float, signed, unsigned
from gingham.devices.spelling import Spelling, linear_sum
from gingham.graph.index import Atom, Index, Quotient, Var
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
KEYWORDS = {"barrier": "barrier(CLK_LOCAL_MEM_FENCE);", "break": "break;", "return": "return;"}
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
        *_Renderer(kernel.index_dtype).block(kernel.body, 1),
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


class _Renderer:
    def __init__(self, index_dtype: DType) -> None:
        self.index_dtype = index_dtype

    def index(self, index: Index) -> str:
        return linear_sum(index, self._atom, "L" * (self.index_dtype.itemsize == 8))

    def _atom(self, atom: Atom) -> str:
        if isinstance(atom, Var):
            return atom.name
        # Dividends are never negative, and unsigned division is the cheaper kind.
        symbol = "/" if isinstance(atom, Quotient) else "%"
        return f"({_type(unsigned(self.index_dtype))})({self.index(atom.dividend)}) {symbol} {atom.divisor}"

    def _place(self, buffer: Buffer, address: Index, lanes: int) -> str | None:
        """An lvalue, unless a vector may be misaligned."""
        element = f"{buffer.name}[{self.index(address)}]"
        if lanes == 1:
            return element
        space = "local" if buffer.local else "global" if buffer.writable else "global const"
        aligned = address.is_multiple_of(lanes) and lanes * buffer.dtype.itemsize <= (
            32 if buffer.local else 64
        )
        return f"*({space} {_type(buffer.dtype, lanes)} *)&{element}" if aligned else None

    def block(self, body: Sequence[ir.Statement], depth: int) -> Iterator[str]:
        indent = "  " * depth
        for statement in body:
            if isinstance(statement, ir.Loop):
                if statement.unroll:
                    yield f"{indent}#pragma unroll {statement.unroll}"
                name, start, stop = (
                    statement.variable.name,
                    self.index(statement.start),
                    self.index(statement.stop),
                )
                counting = f"{name} = {start}; {name} < {stop}; {name} += {statement.step}"
                yield f"{indent}for ({_type(self.index_dtype)} {counting}) {{"
            elif isinstance(statement, ir.If):
                yield f"{indent}if ({_operand(statement.condition)}) {{"
            else:
                yield indent + self._simple(statement)
                continue
            yield from self.block(statement.body, depth + 1)
            if isinstance(statement, ir.If) and statement.otherwise:
                yield f"{indent}}} else {{"
                yield from self.block(statement.otherwise, depth + 1)
            yield f"{indent}}}"

    def _simple(self, statement: ir.Statement) -> str:
        def declared(register: Register, text: str) -> str:
            return f"{_type(register.dtype, register.lanes)} {register.name} = {text};"

        match statement:
            case ir.Let(result):
                return declared(result, _expression(statement))
            case ir.Assign(variable, value):
                return f"{variable.name} = {_operand(value, variable.lanes)};"
            case ir.Position(result, index):
                return declared(result, self.index(index))
            case ir.Define(variable, source):
                text = self.index(source) if isinstance(source, Index) else _operand(source)
                return f"const {_type(self.index_dtype)} {variable.name} = {text};"
            case ir.Load(result, buffer, address):
                text = self._place(buffer, address, result.lanes) or (
                    f"vload{result.lanes}(0, &{buffer.name}[{self.index(address)}])"
                )
                return declared(
                    result,
                    text
                    if buffer.dtype == result.dtype
                    else _converted(text, result.dtype, result.lanes),
                )
            case ir.Store(buffer, address, value):
                text = _operand(value)
                text = (
                    text
                    if buffer.dtype == value.dtype
                    else _converted(text, buffer.dtype, value.lanes)
                )
                if place := self._place(buffer, address, value.lanes):
                    return f"{place} = {text};"
                return f"vstore{value.lanes}({text}, 0, &{buffer.name}[{self.index(address)}]);"
            case ir.Atomic(op, word, value):
                return f"atomic_{op}(&status[{word}], {_operand(value)});"
        assert isinstance(statement, ir.Keyword)
        return KEYWORDS[statement.word]
