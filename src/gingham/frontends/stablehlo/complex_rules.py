"""What operations mean when an operand or a result is complex."""

import dataclasses
import functools
from collections.abc import Sequence

from gingham.frontends.stablehlo import mlir
from gingham.frontends.stablehlo.collective_rules import COLLECTIVE_RULES
from gingham.frontends.stablehlo.rules import RULES, Operation, Rule
from gingham.graph.lowering import complex, fourier, numerics, triangular
from gingham.graph.lowering.complex import (
    Complex,
    Number,
    from_parts,
    from_stored,
    is_complex,
    parts,
    to_stored,
)
from gingham.graph.tensor import Tensor

PART_BY_PART = """
    add subtract select reshape broadcast_in_dim transpose reverse slice pad concatenate
    dynamic_slice dynamic_update_slice gather
""".split()
AS_TWO_OPERANDS = """
    while case if reduce reduce_window scatter optimization_barrier sdy.sharding_constraint
    sdy.manual_computation
""".split()


def _real(op: Operation) -> Operation:
    return dataclasses.replace(op, real=True)


def _part_by_part(rule: Rule, op: Operation, *operands: Number) -> Number:
    return complex.part_by_part(rule, _real(op), *operands)


def _as_two_operands(rule: Rule, op: Operation, *operands: Number) -> list[Number]:
    return from_parts(rule(op, *parts(operands)), (dtype for _, dtype in op.types))


def _bilinear(rule: Rule, op: Operation, a: Number, b: Number) -> Complex:
    return complex.bilinear(functools.partial(rule, _real(op)), Complex.of(a), Complex.of(b))


def _convert(op: Operation, x: Number) -> Number:
    if is_complex(op.dtype):
        return Complex.of(complex.each_part(x, lambda part: part.astype(_real(op).dtype)))
    return parts([x])[0].astype(op.dtype)


def _compare(op: Operation, a: Complex, b: Complex) -> Tensor:
    direction = mlir.enumerator(op["comparison_direction"])
    if direction in ("EQ", "NE"):
        return a.eq(b) if direction == "EQ" else ~a.eq(b)
    before = a.precedes(b) if direction.startswith("L") else b.precedes(a)
    return before | a.eq(b) if direction.endswith("E") else before


def _sort(op: Operation, *operands: Number) -> list[Number]:
    dtypes = [x.dtype for x in operands]

    def less(*candidates: Tensor) -> Sequence[Tensor]:
        pairs = zip(*(from_parts(candidates[side::2], dtypes) for side in (0, 1)), strict=True)
        return op.regions[0](*parts(x for pair in pairs for x in pair))

    return _as_two_operands(RULES["sort"], dataclasses.replace(op, regions=[less]), *operands)


def _fft(op: Operation, x: Number) -> Number:
    kind, lengths = mlir.enumerator(op["fft_type"]), op.integers("fft_length")
    if isinstance(x, Tensor):
        return fourier.rfft(x, lengths)
    if kind == "IRFFT":
        return fourier.irfft(x, lengths)
    return fourier.fft(x, range(-len(lengths), 0), inverse=kind == "IFFT")


def _triangular_solve(op: Operation, a: Number, b: Number) -> Number:
    left, lower, unit = (bool(op.integer(name)) for name in ("left_side", "lower", "unit_diagonal"))
    if (transpose := mlir.enumerator(op["transpose_a"])) != "NO_TRANSPOSE":
        a, lower = triangular.transposed(a, conjugate=transpose == "ADJOINT"), not lower
    return triangular.solve(a, b, left, lower, unit)


def _function(name: str, _: Operation, *operands: Number) -> Number:
    return complex.FUNCTIONS[name](*map(Complex.of, operands))


EITHER_KIND: dict[str, Rule] = {
    "real": functools.partial(_function, "real"),
    "imag": functools.partial(_function, "imag"),
    "cholesky": lambda op, a: triangular.cholesky(a, bool(op.integer("lower"))),
    "triangular_solve": _triangular_solve,
    "constant": RULES["constant"],
    "mhlo.copy": RULES["sdy.sharding_constraint"],
    **COLLECTIVE_RULES,
}
COMPLEX_RULES: dict[str, Rule] = {
    **{name: functools.partial(_function, name) for name in complex.FUNCTIONS},
    **{name: functools.partial(_part_by_part, RULES[name]) for name in PART_BY_PART},
    **{name: functools.partial(_as_two_operands, RULES[name]) for name in AS_TWO_OPERANDS},
    **{
        name: functools.partial(_bilinear, RULES[name])
        for name in ("dot", "dot_general", "convolution")
    },
    "complex": lambda _, real, imag: Complex(real, imag),
    "iota": lambda op: Complex.of(RULES["iota"](_real(op))),
    "convert": _convert,
    "bitcast_convert": lambda op, x: from_stored(
        numerics.bitcast(to_stored(x), _real(op).dtype), op.dtype
    ),
    "compare": _compare,
    "sort": _sort,
    "fft": _fft,
}
