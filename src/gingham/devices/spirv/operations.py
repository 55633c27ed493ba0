"""The instruction for each elementwise operation."""

from typing import NamedTuple

from gingham.base.dtypes import BOOL, DType, is_float
from gingham.kernels import own_math


class Instructions(NamedTuple):
    """By the type of the first operand."""

    floats: str = ""
    signed: str = ""
    unsigned: str = ""
    truths: str = ""
    ulps: float = 0
    """The error that Vulkan allows."""

    def of(self, dtype: DType) -> str:
        if is_float(dtype):
            return self.floats
        return self.truths if dtype == BOOL else self.signed if dtype.kind == "i" else self.unsigned


def _bitwise(name: str, truths: str = "") -> Instructions:
    return Instructions("", name, name, truths)


INSTRUCTIONS = {
    "add": Instructions("FAdd", "IAdd", "IAdd"),
    "subtract": Instructions("FSub", "ISub", "ISub"),
    "multiply": Instructions("FMul", "IMul", "IMul"),
    "divide": Instructions("FDiv", "SDiv", "UDiv", ulps=2.5),
    "modulo": Instructions(unsigned="UMod"),
    "multiply_add": Instructions("Fma"),
    "max": Instructions("FMax", "SMax", "UMax"),
    "min": Instructions("FMin", "SMin", "UMin"),
    "negate": Instructions("FNegate", "SNegate", "SNegate"),
    "floor": Instructions("Floor"),
    "ceil": Instructions("Ceil"),
    "round_nearest_even": Instructions("RoundEven"),
    "exp2": Instructions("Exp2"),
    "sqrt": Instructions("Sqrt", ulps=4.5),
    "rsqrt": Instructions("InverseSqrt", ulps=2),
    "and": _bitwise("BitwiseAnd", "LogicalAnd"),
    "or": _bitwise("BitwiseOr", "LogicalOr"),
    "xor": _bitwise("BitwiseXor", "LogicalNotEqual"),
    "not": Instructions(truths="LogicalNot"),
    "complement": _bitwise("Not"),
    "shift_left": _bitwise("ShiftLeftLogical"),
    "shift_right": Instructions("", "ShiftRightArithmetic", "ShiftRightLogical"),
    "popcnt": _bitwise("BitCount"),
    "highest_bit": Instructions(unsigned="FindUMsb"),
    "eq": Instructions("FOrdEqual", "IEqual", "IEqual", "LogicalEqual"),
    "ne": Instructions("FUnordNotEqual", "INotEqual", "INotEqual", "LogicalNotEqual"),
    "lt": Instructions("FOrdLessThan", "SLessThan", "ULessThan"),
    "le": Instructions("FOrdLessThanEqual", "SLessThanEqual", "ULessThanEqual"),
    "select": Instructions(truths="Select"),
    "bitcast": Instructions("Bitcast", "Bitcast", "Bitcast"),
}
LACKING = frozenset(own_math.OWN.keys() - INSTRUCTIONS.keys())
"""Vulkan has some of these, but allows them thousands of ulps, or any result outside a small range."""
ULPS = {name: x.ulps for name, x in INSTRUCTIONS.items()} | dict.fromkeys(LACKING, own_math.ULPS)
