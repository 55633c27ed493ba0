"""What the renderers for languages like C share: the nesting of statements, and how an index is written.

A language fills in its types, its declarations, and its ways to reach memory.
"""

import abc
from collections.abc import Iterator, Sequence
from typing import ClassVar

from gingham.base.dtypes import DType
from gingham.graph.index import Atom, Index, Quotient, Var
from gingham.kernels import ir


class CLikeRenderer(abc.ABC):
    BARRIER: ClassVar[str]
    IF: ClassVar[str]
    """With a place for the condition."""

    def __init__(self, index_dtype: DType, suffix: str) -> None:
        """`suffix` gives a number the indices' type."""
        self.index_dtype, self._suffix = index_dtype, suffix

    @abc.abstractmethod
    def operand(self, operand: ir.Operand, lanes: int = 1) -> str: ...

    @abc.abstractmethod
    def expression(self, let: ir.Let) -> str: ...

    @abc.abstractmethod
    def divided(self, dividend: str, symbol: str, divisor: int) -> str:
        """A dividend is never negative, and unsigned division is the cheaper kind."""

    @abc.abstractmethod
    def declaration(self, register: ir.Register, value: str) -> str: ...

    @abc.abstractmethod
    def definition(self, variable: Var, value: str, is_index: bool) -> str: ...

    @abc.abstractmethod
    def loop_headings(self, loop: ir.Loop, start: str, stop: str) -> list[str]:
        """The body follows each."""

    @abc.abstractmethod
    def load(self, load: ir.Load) -> str: ...

    @abc.abstractmethod
    def write(self, statement: ir.Store | ir.Patch | ir.Atomic) -> str: ...

    def index(self, index: Index) -> str:
        parts = [
            f"{'-' if n < 0 else '+'} {self._atom(atom)}{f' * {abs(n)}{self._suffix}' * (abs(n) != 1)}"
            for atom, n in index.terms.items()
        ]
        if index.offset or not parts:
            parts.append(f"{'-' if index.offset < 0 else '+'} {abs(index.offset)}{self._suffix}")
        return " ".join(parts).removeprefix("+ ")

    def _atom(self, atom: Atom) -> str:
        if isinstance(atom, Var):
            return atom.name
        symbol = "/" if isinstance(atom, Quotient) else "%"
        return self.divided(self.index(atom.dividend), symbol, atom.divisor)

    def block(self, body: Sequence[ir.Statement], indent: str = "  ") -> Iterator[str]:
        for x in body:
            if isinstance(x, ir.Loop):
                for heading in self.loop_headings(x, self.index(x.start), self.index(x.stop)):
                    yield from (indent + line for line in heading.splitlines())
                    yield from self.block(x.body, indent + "  ")
                    yield indent + "}"
            elif isinstance(x, ir.If):
                yield f"{indent}{self.IF.format(self.operand(x.condition))} {{"
                yield from self.block(x.body, indent + "  ")
                if x.otherwise:
                    yield indent + "} else {"
                    yield from self.block(x.otherwise, indent + "  ")
                yield indent + "}"
            else:
                yield indent + self._simple(x)

    def _simple(self, statement: ir.Statement) -> str:
        match statement:
            case ir.Let(result):
                return self.declaration(result, self.expression(statement))
            case ir.Assign(variable, value):
                return f"{variable.name} = {self.operand(value, variable.lanes)};"
            case ir.Position(result, index):
                return self.declaration(result, self.index(index))
            case ir.Define(variable, source):
                text = self.index(source) if isinstance(source, Index) else self.operand(source)
                return self.definition(variable, text, isinstance(source, Index))
            case ir.Load(result):
                return self.declaration(result, self.load(statement))
            case ir.Store() | ir.Patch() | ir.Atomic():
                return self.write(statement)
        assert isinstance(statement, ir.Keyword)
        return self.BARRIER if statement.word == "barrier" else f"{statement.word};"
