"""What the objects that JAX holds stand for: devices, buffers and executables."""

import functools
import itertools
import math
import threading
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from gingham.base.dtypes import DType
from gingham.base.errors import GinghamError
from gingham.frontends.pjrt.api import ffi, lib, serves
from gingham.frontends.stablehlo import mlir

_IN_PJRT_ORDER = """
    - bool i1 i2 i4 i8 u1 u2 u4 u8 f2 f4 f8 bfloat16 c8 c16
    float8_e5m2 float8_e4m3fn float8_e4m3b11fnuz float8_e5m2fnuz float8_e4m3fnuz int4 uint4 -
    int2 uint2 float8_e4m3 float8_e3m4 float8_e8m0fnu float4_e2m1fn
""".split()
TYPE_CODES: dict[DType, int] = {np.dtype(x): n for n, x in enumerate(_IN_PJRT_ORDER) if x != "-"}
MOST_AT_ONCE = 1 << 24
READY = ffi.addressof(lib, "ready_event")
DELETED = "This array has been deleted or donated. Keep a copy of any array that you need after donating it."


class Tokens:
    """Addresses that JAX only compares and hands back, one for each device of the job."""

    def __init__(self) -> None:
        self._tokens: dict[int, Any] = {}
        self._numbers: dict[Any, int] = {}
        self.list_of = functools.cache(self._list_of)

    def __getitem__(self, device: int) -> Any:
        if device not in self._tokens:
            self._tokens[device] = ffi.new("void *[4]")
            self._numbers[self._tokens[device]] = device
        return self._tokens[device]

    def device_of(self, token: Any) -> int:
        return self._numbers[token]

    def _list_of(self, *devices: int) -> tuple[Any, int]:
        return ffi.new("void *[]", [self[x] for x in devices]), len(devices)


DEVICES, MEMORIES = Tokens(), Tokens()


class Handles:
    """What each of JAX's buffers and executables stands for."""

    def __init__(self) -> None:
        self.objects: dict[int, Any] = {}
        self._firsts = itertools.count(step=MOST_AT_ONCE)
        self._retired = ffi.new("int64_t[4096]")
        self._lock = threading.RLock()

    def add(self, objects: Sequence[object]) -> int:
        """They get consecutive handles, of which this returns the first."""
        self.objects.update(enumerate(objects, first := next(self._firsts)))
        return first

    def collect(self) -> None:
        """Forgets what JAX is done with."""
        with self._lock:
            count = len(self._retired)
            while count == len(self._retired):
                count = lib.take_retired(self._retired, count)
                for handle in ffi.unpack(self._retired, count):
                    del self.objects[handle]

    def of_buffer(self, buffer: Any) -> Any:
        if buffer.deleted:
            raise GinghamError(DELETED)
        return self.objects[buffer.handle]


handles = Handles()


class Shapes:
    """Descriptions of buffers, in the forms that C wants."""

    def __init__(self, types: Sequence[mlir.TensorType], device: int) -> None:
        self.count = len(types)
        self.dims = ffi.new("int64_t[]", [extent for shape, _ in types for extent in shape])
        self.ranks = ffi.new("size_t[]", [len(shape) for shape, _ in types])
        self.codes = ffi.new("int[]", [TYPE_CODES[dtype] for _, dtype in types])
        self.buffers = ffi.new("Buffer[]", self.count)
        dims = self.dims
        for number, (shape, dtype) in enumerate(types):
            size = math.prod(shape) * dtype.itemsize
            self.buffers[number] = (
                0,
                TYPE_CODES[dtype],
                len(shape),
                dims,
                size,
                DEVICES[device],
                MEMORIES[device],
                False,
            )
            dims += len(shape)

    def make(self, contents: Sequence[object], out: Any) -> None:
        lib.new_buffers(self.buffers, self.count, handles.add(contents), out)


@functools.lru_cache(maxsize=256)
def shapes_of_one(shape: tuple[int, ...], dtype: DType, device: int) -> Shapes:
    return Shapes([(shape, dtype)], device)


@functools.cache
def c_text(text: str) -> Any:
    return ffi.new("char[]", text.encode())


def answer(layout: str, answers: dict[str, Callable[[Any], Any]]) -> None:
    """Registers functions that only fill in one value, one text or one list."""

    def fill(find: Callable[[Any], Any], a: Any) -> None:
        value = find(a)
        if isinstance(value, str):
            a.items, a.count = c_text(value), len(value.encode())
        elif isinstance(value, tuple):
            a.items, a.count = value
        else:
            a.value = value

    for name, find in answers.items():
        serves(name, layout)(functools.partial(fill, find))
