"""The kernel IR: structured statements over typed scalars and short vectors.

Registers hold only bool, 32-bit and 64-bit values, and no operation here has an undefined case that
the templates can reach. Narrow types and XLA's edge cases are spelled out before this level, so a
renderer is little more than a table.
"""

from __future__ import annotations

import enum
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field

from gingham.base.dtypes import DType
from gingham.base.target import MatrixUnit
from gingham.graph.index import Index, Var

LAUNCHES, PEAK = 0, 1
"""The status buffer's words: a count of launches, and the largest exponent bits stored."""
INFINITY_BITS = 0x7F800000
DIFFERENCE, BAD_PATTERN = 1 << 31, (1 << 31) + 1
"""Peaks that no number gives: two runs differed, or memory did not hold a test pattern."""


@dataclass(frozen=True, eq=False)
class Register:
    name: str
    dtype: DType
    lanes: int = 1


@dataclass(frozen=True, eq=False)
class Literal:
    value: float
    dtype: DType
    lanes: int = 1


Operand = Register | Literal
"""A scalar operand of a vector operation stands for itself in every lane."""


@dataclass(eq=False)
class Buffer:
    name: str
    dtype: DType
    size: int
    writable: bool = False
    local: bool = False

    @property
    def nbytes(self) -> int:
        return self.size * self.dtype.itemsize


@dataclass(frozen=True)
class Let:
    """`op` is a row of the renderers' tables, or `move`, `convert`, `bitcast`, `pack` or `lane`."""

    result: Register
    op: str
    operands: tuple[Operand, ...]


@dataclass(frozen=True)
class Assign:
    variable: Register
    value: Operand


@dataclass(frozen=True)
class Position:
    """Turns an index into a value."""

    result: Register
    index: Index


@dataclass(frozen=True)
class Define:
    """Turns a value, or an index whose range is better known than it shows, into a variable."""

    variable: Var
    value: Operand | Index


@dataclass(frozen=True)
class Load:
    """Of consecutive elements, widened to the register's type."""

    result: Register
    buffer: Buffer
    address: Index


@dataclass(frozen=True)
class LoadWords:
    """Of narrow elements as they lie, several to each of the register's words. It is aligned."""

    result: Register
    buffer: Buffer
    address: Index


@dataclass(frozen=True)
class Store:
    buffer: Buffer
    address: Index
    value: Operand


@dataclass(frozen=True)
class Patch:
    """Stores only the bits under `mask`, while other items may be storing the word's others."""

    buffer: Buffer
    address: Index
    value: Operand
    mask: Operand


@dataclass(frozen=True)
class Atomic:
    """`add` or `max`, on a word of the status buffer."""

    op: str
    word: int
    value: Operand


@dataclass(frozen=True)
class Loop:
    variable: Var
    start: Index
    stop: Index
    step: int
    unroll: int
    """Trips to spell out. One forbids that, and zero leaves it to the compiler."""
    body: list[Statement] = field(default_factory=list)


@dataclass(frozen=True)
class If:
    condition: Operand
    body: list[Statement] = field(default_factory=list)
    otherwise: list[Statement] = field(default_factory=list)


@dataclass(frozen=True)
class Keyword:
    """`barrier`, `break` or `return`."""

    word: str


class Role(enum.IntEnum):
    LEFT = 0
    RIGHT = 1
    TOTAL = 2


@dataclass(frozen=True, eq=False)
class Matrix:
    """A register that a subgroup holds together. All its items must run each statement about it."""

    name: str
    unit: MatrixUnit
    role: Role


@dataclass(frozen=True)
class ClearMatrix:
    """Declares a total, which starts at zero."""

    total: Matrix


@dataclass(frozen=True)
class LoadMatrix:
    """Of factors from local memory, which must not change until they have been multiplied.

    The buffer, the address and the pitch are in words. A pitch is the step from one line to the next, or
    if the factors do not lie `along_terms`, from one term to the next.
    """

    result: Matrix
    buffer: Buffer
    address: Index
    pitch: int
    along_terms: bool


@dataclass(frozen=True)
class MultiplyMatrices:
    """Adds their product to the total."""

    total: Matrix
    left: Matrix
    right: Matrix


@dataclass(frozen=True)
class StoreMatrix:
    """Of a total's bits to local memory, row by row."""

    buffer: Buffer
    address: Index
    pitch: int
    total: Matrix


@dataclass(frozen=True)
class LocateElements:
    """Of those that this item holds in any total: the row of each, or else the column."""

    results: tuple[Register, ...]
    like: Matrix
    axis: int


@dataclass(frozen=True)
class ReadElements:
    """Those of a total that this item holds."""

    results: tuple[Register, ...]
    total: Matrix


@dataclass(frozen=True)
class MakeFactors:
    """A left operand, from values that lie as a total's elements do, and that its type can hold."""

    result: Matrix
    values: tuple[Operand, ...]


Access = Load | Store | Patch
OnElements = LocateElements | ReadElements | MakeFactors
OnMatrices = ClearMatrix | LoadMatrix | MultiplyMatrices | StoreMatrix | OnElements
Control = Loop | If | Keyword
Statement = Let | Assign | Position | Define | Access | LoadWords | Atomic | OnMatrices | Control


@dataclass(frozen=True)
class Kernel:
    """Launched as `group.extent` groups of `item.extent` items."""

    arguments: Sequence[Buffer]
    locals: Sequence[Buffer]
    group: Var
    item: Var
    index_dtype: DType
    body: list[Statement]
    status: bool
    """It takes the status buffer after its other arguments."""
    constants: tuple[int, ...] = ()
    """If there are any, the last of `arguments` is a table that must hold them."""
    subgroup: int = 0
    """If it uses subgroups, their size. Consecutive items form one."""


def walk(body: Sequence[Statement]) -> Iterator[Statement]:
    for statement in body:
        yield statement
        if isinstance(statement, Loop | If):
            yield from walk(statement.body)
        if isinstance(statement, If):
            yield from walk(statement.otherwise)
