"""Rewrites a kernel without whatever its target lacks, so that a renderer stays a table."""

from gingham.base.target import Target
from gingham.kernels import ir
from gingham.kernels.legalise.floats import ControlledFloats, StrictFloats
from gingham.kernels.legalise.integers import PairedIntegers
from gingham.kernels.legalise.memory import PackedWords, Windows


def legalise(kernel: ir.Kernel, target: Target, optimised: bool = True) -> ir.Kernel:
    """A compiler that may not optimise is not trusted with float controls either."""
    dialect = target.dialect
    if not dialect.ieee:
        floats = ControlledFloats if dialect.float_controls and optimised else StrictFloats
        kernel = floats(kernel).rewritten()
    if not dialect.int64:
        kernel = PairedIntegers(kernel).rewritten()
    if not dialect.narrow_storage:
        kernel = PackedWords(kernel).rewritten()
    if any(dialect.bindings_for(buffer.nbytes) > 1 for buffer in kernel.arguments):
        kernel = Windows(kernel, dialect).rewritten()
    return kernel
