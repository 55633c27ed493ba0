"""Vulkan's functions and structures, through cffi."""

import ctypes
import functools
import importlib
import sys
import weakref
from collections.abc import Callable
from pathlib import Path
from typing import Any

from gingham.base.errors import DeviceError, DeviceFullError, DeviceLostError
from gingham.base.native import supply
from gingham.devices import native

LOADER = {"win32": "vulkan-1.dll", "darwin": "libvulkan.1.dylib"}.get(
    sys.platform, "libvulkan.so.1"
)
OUT_OF_MEMORY, DEVICE_LOST = {-1, -2, -10}, -4
"""Results. The host's memory, the device's, or its count of allocations may have run out."""
COMPUTE_STAGE = 0x20
STRUCTURE_TYPES = {
    "ApplicationInfo": 0,
    "InstanceCreateInfo": 1,
    "DeviceQueueCreateInfo": 2,
    "DeviceCreateInfo": 3,
    "SubmitInfo": 4,
    "MemoryAllocateInfo": 5,
    "SemaphoreCreateInfo": 9,
    "QueryPoolCreateInfo": 11,
    "BufferCreateInfo": 12,
    "ShaderModuleCreateInfo": 16,
    "PipelineCacheCreateInfo": 17,
    "PipelineShaderStageCreateInfo": 18,
    "ComputePipelineCreateInfo": 29,
    "PipelineLayoutCreateInfo": 30,
    "CommandPoolCreateInfo": 39,
    "CommandBufferAllocateInfo": 40,
    "CommandBufferInheritanceInfo": 41,
    "CommandBufferBeginInfo": 42,
    "MemoryBarrier": 46,
    "PhysicalDeviceProperties2": 1000059001,
    "PhysicalDeviceMemoryProperties2": 1000059006,
    "MemoryAllocateFlagsInfo": 1000060000,
    "PhysicalDeviceSubgroupProperties": 1000094000,
    "PhysicalDeviceShaderSMBuiltinsPropertiesNV": 1000154001,
    "PhysicalDeviceMaintenance3Properties": 1000168000,
    "PhysicalDeviceDriverProperties": 1000196000,
    "PhysicalDeviceFloatControlsProperties": 1000197000,
    "SemaphoreTypeCreateInfo": 1000207002,
    "TimelineSemaphoreSubmitInfo": 1000207003,
    "SemaphoreWaitInfo": 1000207004,
    "PhysicalDeviceSubgroupSizeControlProperties": 1000225000,
    "PipelineShaderStageRequiredSubgroupSizeCreateInfo": 1000225001,
    "PhysicalDeviceShaderCoreProperties2AMD": 1000227000,
    "PhysicalDeviceMemoryBudgetPropertiesEXT": 1000237000,
    "BufferDeviceAddressInfo": 1000244001,
    "CooperativeMatrixPropertiesKHR": 1000506001,
}

HEADER = Path(__file__).with_name("api.h")

ffi: Any = importlib.import_module("gingham.devices._vulkan_api").ffi
NULL = ffi.NULL
_pointees: weakref.WeakKeyDictionary[Any, object] = weakref.WeakKeyDictionary()


@functools.cache
def loader() -> Any:
    """Raises OSError where no driver has installed it."""
    supply(native.ffi, native.lib.vk, ctypes.CDLL(LOADER))
    return ffi.dlopen(LOADER)


def new(name: str, **fields: Any) -> Any:
    """A structure with its `sType`. It keeps alive what it points to, which cffi's own do not."""
    _pointees[made := ffi.new(f"{name} *", {"sType": STRUCTURE_TYPES[name], **fields})] = fields
    return made


def listed(kind: str, ask: Callable[[Any, Any], object]) -> list[Any]:
    """Asks once for the count, and once for the items."""
    ask(count := ffi.new("u32 *"), NULL)
    blank = {"sType": STRUCTURE_TYPES[kind]} if kind in STRUCTURE_TYPES else None
    items = ffi.new(f"{kind}[]", [blank] * count[0] if blank else count[0])
    ask(count, items)
    # Copies, since an item of an array does not keep the array alive.
    return [ffi.new(f"{kind} *", x)[0] for x in items[0 : count[0]]]


def check(result: int, device: str, action: str) -> int:
    if result >= 0:
        return result
    if result in OUT_OF_MEMORY:
        raise DeviceFullError
    if result == DEVICE_LOST:
        raise DeviceLostError.of(device)
    raise DeviceError(
        f"The Vulkan driver of {device} failed in {action}, with error {result}. Update the driver, "
        "or choose another way to the card from `gingham devices`."
    )
