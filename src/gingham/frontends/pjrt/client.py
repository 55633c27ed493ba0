"""PJRT's client, with the job's devices and their memories."""

import functools
from collections.abc import Sequence
from typing import Any

from gingham import __version__
from gingham.base.errors import GinghamError
from gingham.base.target import UNKNOWN_MEMORY
from gingham.engine import local
from gingham.frontends.jax_private import PLATFORM
from gingham.frontends.pjrt.api import ffi, lib, serves
from gingham.frontends.pjrt.handles import DEVICES, MEMORIES, answer, c_text, handles
from gingham.frontends.stablehlo import mlir

INT64_LIST = 2
CLIENT = ffi.new("void *[4]")


def _device(a: Any) -> int:
    return DEVICES.device_of(a.self)


def _kind(a: Any) -> str:
    own = local.job.own
    engine = local.opened.get(own.index(_device(a))) if _device(a) in own else None
    return engine.device.info.name if engine else PLATFORM


answer("Int", {
    "Client_ProcessIndex": lambda _: local.job.process,
    "DeviceDescription_Id": _device,
    "DeviceDescription_ProcessIndex": lambda a: local.job.owners[_device(a)],
    "Device_LocalHardwareId": lambda a: _device(a) - local.job.own[0],
    "Memory_Id": lambda a: MEMORIES.device_of(a.self),
    "Memory_Kind_Id": lambda _: 0,
})  # fmt: skip
answer("Bool", {"Device_IsAddressable": lambda a: _device(a) in local.job.own})
answer("Pointer", {
    "Device_GetDescription": lambda a: a.self,
    "Device_DefaultMemory": lambda a: MEMORIES[_device(a)],
})  # fmt: skip
answer("List", {
    "Client_PlatformName": lambda _: PLATFORM,
    "Client_PlatformVersion": lambda _: f"gingham {__version__}",
    "Client_Devices": lambda _: DEVICES.list_of(*range(len(local.job.owners))),
    "Client_AddressableDevices": lambda _: DEVICES.list_of(*local.job.own),
    "Client_AddressableMemories": lambda _: MEMORIES.list_of(*local.job.own),
    "DeviceDescription_Kind": _kind,
    "DeviceDescription_DebugString": lambda a: f"{PLATFORM}:{_device(a)}",
    "DeviceDescription_ToString": lambda a: f"GinghamDevice(id={_device(a)})",
    "Device_AddressableMemories": lambda a: MEMORIES.list_of(_device(a)),
    "Memory_DebugString": lambda _: "device",
    "Memory_ToString": lambda _: "device",
    "Memory_AddressableByDevices": lambda a: DEVICES.list_of(MEMORIES.device_of(a.self)),
})  # fmt: skip


@serves("Plugin_Initialize", "Self")
@serves("LoadedExecutable_Delete", "Self")
@serves("Client_UpdateGlobalProcessInfo", "Self")
def _nothing(_: Any) -> None:
    """Everything is set up on first use, and freed on destruction."""


@functools.cache
def _attributes() -> tuple[Any, Any]:
    """JAX then writes its programs in the very version that it can read back."""
    name, version = "stablehlo_current_version", ffi.new("int64_t[]", mlir.current_version())
    entry = (
        ffi.sizeof("NamedValue"),
        ffi.NULL,
        c_text(name),
        len(name),
        INT64_LIST,
        {"integers": version},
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
    a.items = ffi.NULL
    a.count = 0
    a.owner = ffi.NULL
    a.release = ffi.addressof(lib, "release_nothing")


@serves("Client_Create")
def _create_client(a: Any) -> None:
    a.client = CLIENT


def _look_up(a: Any, devices: Sequence[int]) -> None:
    if not 0 <= a.id < len(devices):
        raise GinghamError(f"gingham has no device {a.id}. List more in GINGHAM_DEVICE.")
    a.device = DEVICES[devices[a.id]]


serves("Client_LookupDevice", "Lookup")(lambda a: _look_up(a, range(len(local.job.owners))))
serves("Client_LookupAddressableDevice", "Lookup")(lambda a: _look_up(a, local.job.own))


@serves("Client_DefaultDeviceAssignment")
def _assign_devices(a: Any) -> None:
    count = a.replicas * a.partitions
    a.devices[0:count] = local.job.own[:1] if count == 1 else list(range(count))


@serves("Device_MemoryStats")
def _memory_stats(a: Any) -> None:
    (engine := local.engine_of(_device(a))).settle()
    handles.collect()
    pool = engine.device.pool
    # JAX hands over uninitialised memory, with more fields than gingham knows.
    first = ffi.offsetof("Device_MemoryStats_Args", "bytes_in_use")
    ffi.buffer(a, a.struct_size)[first:] = bytes(a.struct_size - first)
    a.bytes_in_use = pool.in_use
    a.peak, a.reserved = (pool.peak, True), (pool.reserved, True)
    a.limit = pool.target.memory_bytes, pool.target.memory_bytes != UNKNOWN_MEMORY
