"""Buffers for devices that address only whole words, and only so many of them at once.

Neighbouring items may store to one word. So a word that is not wholly one item's is changed with
atomics, which clear and set only that item's bits.
"""

import dataclasses
import functools
import operator
from collections.abc import Iterator

from gingham.base.dtypes import U32, bits, unsigned, widened
from gingham.base.target import Dialect, ceil_div
from gingham.graph.index import Index
from gingham.kernels import ir
from gingham.kernels.builder import Value
from gingham.kernels.formats import narrowed
from gingham.kernels.legalise.rewriter import Rewriter


class PackedWords(Rewriter):
    """8- and 16-bit elements lie as they do on the host, and are cut out of words and patched in."""

    tag = "w"

    def buffers_for(self, buffer: ir.Buffer) -> list[ir.Buffer]:
        if buffer.local or buffer.dtype.itemsize >= 4:
            return [buffer]
        return [dataclasses.replace(buffer, dtype=U32, size=ceil_div(buffer.nbytes, 4))]

    def rewrite(self, statement: ir.Statement) -> bool:
        if not isinstance(statement, ir.Load | ir.Store):
            return False
        buffer, k = statement.buffer, self.k
        (words,) = self.buffers[buffer]
        if words is buffer:
            return False
        width, dtype = bits(buffer.dtype), buffer.dtype
        per_word, mask = 32 // width, k.literal((1 << width) - 1, U32)
        lanes = (statement.result if isinstance(statement, ir.Load) else statement.value).lanes
        places = [divmod(statement.address + n, per_word) for n in range(lanes)]
        shifts = [k.position(part * width).astype(U32) for _, part in places]
        if isinstance(statement, ir.Load):
            loaded = {word: k.load(words, word) for word in dict(places)}
            parts = k.pack([loaded[at] >> x for (at, _), x in zip(places, shifts, strict=True)])
            self.declare(statement.result, narrowed(parts.bitcast(widened(dtype)), dtype))
            return True
        value = narrowed(self.value(statement.value).bitcast(U32), unsigned(dtype))
        for word in dict(places):
            mine = [n for n in range(lanes) if places[n][0] == word]
            new = functools.reduce(operator.or_, (value.lane(n) << shifts[n] for n in mine))
            if len(mine) == per_word:
                k.store(words, word, new)
            else:
                covered = functools.reduce(operator.or_, (mask << shifts[n] for n in mine))
                k.emit(ir.Patch(words, k.named(word), new.operand, covered.operand))
        return True


class Windows(Rewriter):
    """A buffer that is too large for one binding takes several, and each access picks its own."""

    tag = "b"

    def __init__(self, kernel: ir.Kernel, dialect: Dialect) -> None:
        self.dialect = dialect
        super().__init__(kernel)

    def buffers_for(self, buffer: ir.Buffer) -> list[ir.Buffer]:
        size = self.dialect.binding_bytes // buffer.dtype.itemsize
        later = (
            dataclasses.replace(buffer, name=f"{buffer.name}_{n}", size=size)
            for n in range(1, 1 if buffer.local else self.dialect.bindings_for(buffer.nbytes))
        )
        return [buffer, *later]

    def rewrite(self, statement: ir.Statement) -> bool:
        k = self.k
        if not isinstance(statement, ir.Access) or len(self.buffers[statement.buffer]) == 1:
            return False
        if isinstance(statement, ir.Load):
            values = []
            for _, address, lanes in _unbroken(statement.address, statement.result.lanes):
                values.append(k.variable(k.literal(0, statement.result.dtype), lanes))
                for window, inside in self._each_window(statement.buffer, address):
                    register = dataclasses.replace(statement.result, lanes=lanes)
                    k.emit(ir.Load(register, window, inside))
                    values[-1].set(self.value(register))
            self.declare(statement.result, k.pack(values))
            return True
        whole = self.value(statement.value)
        for first, address, lanes in _unbroken(statement.address, whole.lanes):
            value: Value = whole if lanes == whole.lanes else whole.lane(first)
            for window, inside in self._each_window(statement.buffer, address):
                k.emit(
                    dataclasses.replace(
                        statement, buffer=window, address=inside, value=value.operand
                    )
                )
        return True

    def _each_window(self, buffer: ir.Buffer, address: Index) -> Iterator[tuple[ir.Buffer, Index]]:
        """Yields inside a branch that is taken where the address lies in that window."""
        size = self.dialect.binding_bytes // buffer.dtype.itemsize
        for number, window in enumerate(self.buffers[buffer]):
            inside = address - number * size
            if inside.high >= 0 and inside.low < size:
                with self.k.when(self.k.holds([inside, size - 1 - inside])):
                    yield window, inside


def _unbroken(address: Index, lanes: int) -> list[tuple[int, Index, int]]:
    """The first lane, address and width of runs that no window's end can cut."""
    if address.is_multiple_of(lanes):
        return [(0, address, lanes)]
    return [(n, address + n, 1) for n in range(lanes)]
