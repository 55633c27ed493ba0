"""PJRT's client, devices, buffers and executables, in terms of the engine."""

from __future__ import annotations

import functools
import math
import threading
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any

import numpy as np

from gingham import __version__
from gingham.base.dtypes import Array, DType
from gingham.base.errors import GinghamError, UnsupportedError
from gingham.base.jax_private import PLATFORM
from gingham.base.settings import read_settings
from gingham.graph.location import current_location
from gingham.graph.stablehlo import mlir
from gingham.pjrt.api import ffi, lib, serves

# JAX makes a client for every platform, used or not. The compiler is imported only once it is.
if TYPE_CHECKING:
    from gingham.engine.engine import Engine
    from gingham.graph.stablehlo.importer import Module
    from gingham.runtime.executable import Executable

_IN_PJRT_ORDER = "bool i1 i2 i4 i8 u1 u2 u4 u8 f2 f4 f8 bfloat16 c8 c16".split()
TYPE_CODES: dict[DType, int] = {np.dtype(x): n for n, x in enumerate(_IN_PJRT_ORDER, start=1)}
DTYPES = {code: dtype for dtype, code in TYPE_CODES.items()}
OTHER_TYPES = {21: "int4", 22: "uint4", 24: "int2", 25: "uint2"}
INT64_LIST = 2

# JAX only compares these addresses and hands them back.
CLIENT, DEVICE, MEMORY = (ffi.new("void *[4]") for _ in range(3))
READY = ffi.addressof(lib, "ready_event")


_opening = threading.RLock()
_engine: Engine | None = None


def engine() -> Engine:
    global _engine
    if _engine is None:
        from gingham.engine.engine import Engine

        with _opening:
            _engine = _engine or Engine(read_settings())
    return _engine


class Handles:
    """What each of JAX's buffers and executables stands for."""

    def __init__(self) -> None:
        self.objects: dict[int, Any] = {}
        self._next = 0
        self._retired = ffi.new("int64_t[4096]")
        self._lock = threading.RLock()

    def add(self, objects: Sequence[object]) -> int:
        with self._lock:
            first, self._next = self._next, self._next + len(objects)
        self.objects.update(enumerate(objects, first))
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


DELETED = "This array has been deleted or donated. Keep a copy of any array that you need after donating it."
handles = Handles()


class Shapes:
    """Descriptions of buffers, in the forms that C wants."""

    def __init__(self, types: Sequence[mlir.TensorType]) -> None:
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
                DEVICE,
                MEMORY,
                False,
            )
            dims += len(shape)

    def make(self, contents: Sequence[object], out: Any) -> None:
        lib.new_buffers(self.buffers, self.count, handles.add(contents), out)


@functools.lru_cache(maxsize=256)
def _shapes_of_one(shape: tuple[int, ...], dtype: DType) -> Shapes:
    return Shapes([(shape, dtype)])


class Program:
    def __init__(self, module: Module, executable: Executable) -> None:
        self.executable = executable
        self.name = ffi.new("char[]", module.name.encode())
        self.results = Shapes(module.result_types)
        self.argument_handles = ffi.new("int64_t[]", len(module.graph.parameters))
        self.donated = ffi.new("int64_t[]", module.donated)
        count = max(self.results.count, len(self.argument_handles))
        self.memory_kinds = ffi.new("char *[]", [_text("device")] * count)
        self.memory_kind_sizes = ffi.new("size_t[]", [len("device")] * count)


def _program(a: Any) -> Program:
    program: Program = handles.objects[ffi.cast("Executable *", a.self).handle]
    return program


@functools.cache
def _text(text: str) -> Any:
    return ffi.new("char[]", text.encode())


def _answer(layout: str, answers: dict[str, Callable[[Any], Any]]) -> None:
    """Registers functions that only fill in one value, one text or one list."""

    def fill(answer: Callable[[Any], Any], a: Any) -> None:
        value = answer(a)
        if isinstance(value, str):
            a.items, a.count = _text(value), len(value.encode())
        elif isinstance(value, tuple):
            a.items, a.count = value
        else:
            a.value = value

    for name, answer in answers.items():
        serves(name, layout)(functools.partial(fill, answer))


_DEVICES, _MEMORIES = ffi.new("void *[]", [DEVICE]), ffi.new("void *[]", [MEMORY])
_LOGICAL_IDS = ffi.new("LogicalId[1]")
_ZERO = (
    "Client_ProcessIndex DeviceDescription_Id DeviceDescription_ProcessIndex Device_LocalHardwareId "
    "Memory_Id Memory_Kind_Id"
)
_answer("Int", dict.fromkeys(_ZERO.split(), lambda _: 0))
_answer(
    "Bool", {"Device_IsAddressable": lambda _: True, "LoadedExecutable_IsDeleted": lambda _: False}
)
_answer(
    "Size",
    {
        "Executable_NumReplicas": lambda _: 1,
        "Executable_NumPartitions": lambda _: 1,
        "Executable_NumOutputs": lambda a: _program(a).results.count,
        "Executable_SizeOfGeneratedCodeInBytes": lambda _: 0,
    },
)
_answer(
    "Pointer", {"Device_GetDescription": lambda _: DEVICE, "Device_DefaultMemory": lambda _: MEMORY}
)
_answer("List", {
    "Client_PlatformName": lambda _: PLATFORM,
    "Client_PlatformVersion": lambda _: f"gingham {__version__}",
    "Client_Devices": lambda _: (_DEVICES, 1),
    "Client_AddressableDevices": lambda _: (_DEVICES, 1),
    "Client_AddressableMemories": lambda _: (_MEMORIES, 1),
    "DeviceDescription_Kind": lambda _: _engine.device.info.name if _engine else PLATFORM,
    "DeviceDescription_DebugString": lambda _: f"{PLATFORM}:0",
    "DeviceDescription_ToString": lambda _: "GinghamDevice(id=0)",
    "Device_AddressableMemories": lambda _: (_MEMORIES, 1),
    "Memory_DebugString": lambda _: "device",
    "Memory_ToString": lambda _: "device",
    "Memory_AddressableByDevices": lambda _: (_DEVICES, 1),
    "Executable_Name": lambda a: (_program(a).name, len(_program(a).name) - 1),
    "Executable_OutputElementTypes": lambda a: (_program(a).results.codes, _program(a).results.count),
    "LoadedExecutable_AddressableDevices": lambda _: (_DEVICES, 1),
    "LoadedExecutable_AddressableDeviceLogicalIds": lambda _: (_LOGICAL_IDS, 1),
})  # fmt: skip


@serves("Plugin_Initialize", "Self")
@serves("LoadedExecutable_Delete", "Self")
def _nothing(_: Any) -> None:
    """Everything is set up on first use, and freed on destruction."""


@functools.cache
def _attributes() -> tuple[Any, Any]:
    """JAX then writes its programs in the very version that it can read back."""
    name, version = "stablehlo_current_version", ffi.new("int64_t[]", mlir.current_version())
    entry = (
        ffi.sizeof("NamedValue"),
        ffi.NULL,
        _text(name),
        len(name),
        INT64_LIST,
        version,
        len(version),
    )
    return ffi.new("NamedValue[]", [entry]), version


@serves("Plugin_Attributes")
def _plugin_attributes(a: Any) -> None:
    a.items, a.count = _attributes()[0], 1


@serves("DeviceDescription_Attributes")
def _no_attributes(a: Any) -> None:
    a.items, a.count = ffi.NULL, 0


@serves("Device_GetAttributes", "Owned")
@serves("LoadedExecutable_GetDeviceAssignment", "Owned")
def _nothing_owned(a: Any) -> None:
    a.items, a.count, a.owner, a.release = (
        ffi.NULL,
        0,
        ffi.NULL,
        ffi.addressof(lib, "release_nothing"),
    )


@serves("Client_Create")
def _create_client(a: Any) -> None:
    a.client = CLIENT


@serves("Client_LookupDevice", "Lookup")
@serves("Client_LookupAddressableDevice", "Lookup")
def _look_up_device(a: Any) -> None:
    if a.id:
        raise GinghamError(f"gingham has one device, and no device {a.id}.")
    a.device = DEVICE


@serves("Client_DefaultDeviceAssignment")
def _assign_devices(a: Any) -> None:
    a.devices[0 : a.count] = [0] * a.count


@serves("Device_MemoryStats")
def _memory_stats(a: Any) -> None:
    engine().settle()
    handles.collect()
    pool = engine().device.pool
    a.bytes_in_use = pool.reserved - pool.idle
    a.peak, a.limit, a.reserved = (
        (x, True) for x in (pool.peak, pool.target.memory_bytes, pool.reserved)
    )


def _host_array(
    address: Any, shape: Sequence[int], dtype: DType, strides: Sequence[int] = ()
) -> Array:
    """The caller's memory, not a copy."""
    if 0 in shape:
        return np.empty(shape, dtype)
    if not strides:
        return np.frombuffer(ffi.buffer(address, math.prod(shape) * dtype.itemsize), dtype)
    reaches = [stride * (extent - 1) for stride, extent in zip(strides, shape, strict=True)]
    before = -sum(reach for reach in reaches if reach < 0)
    memory = ffi.buffer(
        ffi.cast("char *", address) - before, sum(map(abs, reaches)) + dtype.itemsize
    )
    return np.ndarray(shape, dtype, memory, before, strides)


@serves("Client_BufferFromHostBuffer")
def _upload(a: Any) -> None:
    if a.type not in DTYPES:
        name = OTHER_TYPES.get(a.type, "float8 and narrower")
        place = f" at {source}" if (source := current_location().source) else ""
        raise UnsupportedError(
            f"gingham cannot hold the {name} array{place}. Cast it to one of {', '.join(map(str, TYPE_CODES))}."
        )
    shape, dtype = tuple(ffi.unpack(a.dims, a.rank)) if a.rank else (), DTYPES[a.type]
    strides = ffi.unpack(a.byte_strides, a.stride_count) if a.stride_count else ()
    values = np.ascontiguousarray(_host_array(a.data, shape, dtype, strides))
    handles.collect()
    _shapes_of_one(shape, dtype).make([engine().upload(values)], ffi.addressof(a, "buffer"))
    a.done = READY


@serves("Buffer_ToHostBuffer")
def _download(a: Any) -> None:
    buffer = a.self
    if not a.destination:
        a.size = buffer.bytes
        return
    dtype = DTYPES[buffer.type]
    values = _host_array(a.destination, [buffer.bytes // dtype.itemsize], dtype)
    engine().download(handles.of_buffer(buffer), values)
    order = (
        ffi.unpack(a.layout.minor_to_major, a.layout.rank)[::-1]
        if a.layout and a.layout.rank > 1
        else []
    )
    if order != sorted(order):
        values[:] = values.reshape(ffi.unpack(buffer.dims, buffer.rank)).transpose(order).ravel()
    a.done = READY


@serves("Buffer_ReadyEvent", "Pointer")
def _wait(a: Any) -> None:
    engine().wait(handles.of_buffer(ffi.cast("Buffer *", a.self)))
    a.value = READY


@serves("Buffer_CopyToDevice", "Copy")
@serves("Buffer_CopyToMemory", "Copy")
def _copy(a: Any) -> None:
    """Arrays are never written, so a copy shares its original's memory."""
    original = ffi.cast("Buffer *", a.self)
    lib.new_buffers(
        original, 1, handles.add([handles.of_buffer(original)]), ffi.addressof(a, "copy")
    )


@serves("Client_Compile")
def _compile(a: Any) -> None:
    from gingham.graph.stablehlo.importer import import_module

    code = ffi.unpack(a.program.code, a.program.code_size)
    handles.collect()
    module = import_module(mlir.parse_module(code), engine().device.settings.host == "allow")
    program = Program(module, engine().compile(module.graph, module.name))
    a.executable = lib.new_executable(handles.add([program]))


@serves("LoadedExecutable_GetExecutable", "Pointer")
def _share_executable(a: Any) -> None:
    a.value = lib.new_executable(handles.add([_program(a)]))


@serves("Executable_OutputDimensions", "Ragged")
def _output_dimensions(a: Any) -> None:
    results = _program(a).results
    a.count, a.items, a.sizes = results.count, results.dims, results.ranks


@serves("Executable_OutputMemoryKinds", "Ragged")
def _output_memory_kinds(a: Any) -> None:
    program = _program(a)
    a.count, a.items, a.sizes = (
        program.results.count,
        program.memory_kinds,
        program.memory_kind_sizes,
    )


@serves("Executable_ParameterMemoryKinds", "Ragged")
def _parameter_memory_kinds(a: Any) -> None:
    program = _program(a)
    a.count, a.items, a.sizes = (
        len(program.argument_handles),
        program.memory_kinds,
        program.memory_kind_sizes,
    )


@serves("LoadedExecutable_Execute")
def _execute(a: Any) -> None:
    driver, objects = engine(), handles.objects
    with driver.lock:
        handles.collect()
        program, buffers, count = objects[a.self.handle], a.arguments[0], a.argument_count
        if count != len(program.argument_handles):
            raise GinghamError(
                f"The program takes {len(program.argument_handles)} arguments, but got {count}."
            )
        if not lib.read_handles(buffers, count, program.argument_handles):
            raise GinghamError(DELETED)
        results = driver.call(
            program.executable, [objects[x] for x in ffi.unpack(program.argument_handles, count)]
        )
        program.results.make(results[: program.results.count], a.results[0])
    if a.done:
        a.done[0] = READY
    donated = program.donated
    if len(donated) and a.options.kept_count:
        donated = sorted(set(donated) - set(ffi.unpack(a.options.kept, a.options.kept_count)))
    lib.delete_buffers(buffers, donated, len(donated))
