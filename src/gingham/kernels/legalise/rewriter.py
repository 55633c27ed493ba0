"""What the legalising passes share: a copy of a kernel, made one statement at a time."""

import dataclasses
from collections.abc import Sequence
from typing import ClassVar

from gingham.kernels import ir
from gingham.kernels.builder import Builder, Value


class Rewriter:
    tag: ClassVar[str]
    """Keeps the names that this pass makes apart from all others."""

    def __init__(self, kernel: ir.Kernel) -> None:
        self.kernel, self.k = kernel, Builder(kernel.index_dtype, self.tag)
        self.buffers = {x: self.buffers_for(x) for x in (*kernel.arguments, *kernel.locals)}

    def buffers_for(self, buffer: ir.Buffer) -> list[ir.Buffer]:
        return [buffer]

    def rewrite(self, statement: ir.Statement) -> bool:
        """Emits what takes the statement's place, or says that it can stay."""
        raise NotImplementedError

    def loop_like(self, loop: ir.Loop) -> ir.Loop:
        """With an empty body."""
        return dataclasses.replace(loop, body=[])

    def rewritten(self) -> ir.Kernel:
        self._copy(self.kernel.body)
        arguments, locals_ = (
            [new for old in buffers for new in self.buffers[old]]
            for buffers in (self.kernel.arguments, self.kernel.locals)
        )
        return dataclasses.replace(
            self.kernel, arguments=arguments, locals=locals_, body=self.k.body
        )

    def _copy(self, body: Sequence[ir.Statement]) -> None:
        k = self.k
        for statement in body:
            if isinstance(statement, ir.Loop):
                k.emit(loop := self.loop_like(statement))
                with k.inside(loop.body):
                    self._copy(statement.body)
            elif isinstance(statement, ir.If):
                with k.when(self.value(statement.condition)):
                    self._copy(statement.body)
                with k.otherwise():
                    self._copy(statement.otherwise)
            elif not self.rewrite(statement):
                k.emit(statement)

    def value(self, operand: ir.Operand) -> Value:
        return Value(self.k, operand)

    def declare(self, register: ir.Register, value: Value) -> None:
        self.k.emit(ir.Let(register, "move", (value.operand,)))
