"""Two kernels that test the hardware: one compares arrays, and one passes patterns through memory.

Each serves arrays of any size and type, many to a launch. A table has one row for each group, which
says in which array that group works, and on which 32-bit words. Both report through the status word
that the sentinel uses, with values above any that it can give.
"""

import enum
from collections.abc import Iterator, Sequence

from gingham.base.dtypes import I32, I64, U32
from gingham.base.target import LARGEST_32_BIT, Target, power_of_two_below
from gingham.graph.index import ZERO, Index, Var
from gingham.kernels import ir
from gingham.kernels.builder import Builder, Value
from gingham.kernels.legalise import legalise

CHUNK, ROW = 8192, 5
"""Words: the most that one group takes, and those in its row."""
MOST_ARRAYS, MOST_GROUPS = 32, 1 << 22
ALL_BITS = 0xFFFFFFFF


class ScanKind(enum.Enum):
    COMPARE = ir.DIFFERENCE
    """Takes pairs of arrays, and raises its alarm if any bit differs."""
    PATTERN = ir.BAD_PATTERN
    """Checks that each word holds the last pattern, and writes the next. Word n of a pattern is
    `n * factor ^ salt`. An extra argument holds a mask for the check, and both patterns' numbers."""

    @property
    def width(self) -> int:
        return 2 if self == ScanKind.COMPARE else 1


def reach_for(size: int, target: Target) -> int:
    """The words that a kernel must be able to address. Few values occur, so few kernels are built."""
    dialect = target.dialect
    words = dialect.bindings_for(size) * dialect.binding_bytes // 4
    return min(words, LARGEST_32_BIT) if size <= 4 * LARGEST_32_BIT else words


def places_for(kind: ScanKind, reach: int, target: Target) -> int:
    """How many arrays, or pairs, one launch takes."""
    free = (target.arguments - 4 + kind.width) // target.dialect.bindings_for(4 * reach)
    return min(free, MOST_ARRAYS) // kind.width


def rows_for(sizes: Sequence[int]) -> Iterator[tuple[int, int, int, int, int]]:
    """The array, the chunk, the first word in it and the end, and the bits that count."""
    for place, size in enumerate(sizes):
        words, rest = divmod(size, 4)
        for start in range(0, words, CHUNK):
            yield place, start // CHUNK, 0, min(words - start, CHUNK), ALL_BITS
        if rest:
            chunk, last = divmod(words, CHUNK)
            yield place, chunk, last, last + 1, (1 << 8 * rest) - 1
    yield from [(0, 0, 0, 0, 0)] * 2  # Some drivers skip a launch's last group.


def scan_kernel(kind: ScanKind, reach: int, target: Target) -> ir.Kernel:
    """It takes the arrays, a pair side by side, then a pattern's numbers, and then the rows."""
    k = Builder(I32 if reach <= LARGEST_32_BIT else I64)
    writes, places = kind == ScanKind.PATTERN, places_for(kind, reach, target)
    arrays = [ir.Buffer(f"array{n}", U32, reach, writes) for n in range(places * kind.width)]
    group = Var("group", min(MOST_GROUPS, target.dialect.binding_bytes // (4 * ROW)))
    numbers, rows = ir.Buffer("numbers", U32, 5), ir.Buffer("rows", U32, ROW * group.extent)
    item = Var("item", power_of_two_below(min(256, target.group_size)) if target.gpu else 1)
    place, chunk, first, end, mask = (k.load(rows, group.index * ROW + n) for n in range(ROW))
    base = k.define("chunk", chunk, reach // CHUNK) * CHUNK
    start, stop = k.define("first", first, CHUNK) + item.index, k.define("end", end, CHUNK + 1)
    if writes:
        mask, *patterns = (k.load(numbers, ZERO + n) for n in range(5))
    wrong = k.variable(k.literal(0, U32))

    def pattern(at: Index, factor: Value, salt: Value) -> Value:
        return k.position(at).astype(U32) * factor ^ salt

    for number in range(places):
        with k.when(place.eq(number)), k.loop("word", CHUNK, start, stop, item.extent) as word:
            array, at = arrays[number * kind.width], base + word
            expected = pattern(at, *patterns[:2]) if writes else k.load(arrays[2 * number + 1], at)
            wrong.set(wrong | k.load(array, at) ^ expected)
            if writes:
                k.store(array, at, pattern(at, *patterns[2:]))
    with k.when((wrong & mask).ne(0)):
        k.emit(ir.Atomic("max", ir.PEAK, ir.Literal(kind.value, U32)))
    with k.when(k.holds([0 - group.index, 0 - item.index])):
        k.emit(ir.Atomic("add", ir.LAUNCHES, ir.Literal(1, U32)))
    arguments = [*arrays, *[numbers] * writes, rows]
    return legalise(ir.Kernel(arguments, [], group, item, k.index_dtype, k.body, True), target)
