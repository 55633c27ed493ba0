"""Finds WebGPU's adapters, and describes each as a target."""

import functools
import platform
from typing import Any

from wgpu.backends import wgpu_native

from gingham.base.target import UNKNOWN_MEMORY, Dialect, Target, power_of_two_below
from gingham.devices import wgsl
from gingham.devices.driver import USUAL_UNITS, DeviceInfo, Kind

ffi: Any = wgpu_native.ffi
lib: Any = wgpu_native.lib

BACK_ENDS = {
    lib.WGPUBackendType_Vulkan: "Vulkan",
    lib.WGPUBackendType_Metal: "Metal",
    lib.WGPUBackendType_D3D12: "Direct3D 12",
}
KINDS = {lib.WGPUAdapterType_DiscreteGPU: Kind.DISCRETE, lib.WGPUAdapterType_CPU: Kind.CPU}
MOST_BINDINGS = {"Metal": 29}
"""Metal's 31 include the uniform and wgpu's own table of sizes."""


def text_of(view: Any) -> str:
    return str(ffi.unpack(view.data, view.length).decode(errors="replace")) if view.data else ""


@functools.cache
def adapters() -> list[Any]:
    extras = ffi.new("WGPUInstanceExtras *")
    extras.chain.sType = lib.WGPUSType_InstanceExtras
    extras.backends = 0b1101  # Vulkan, Metal and Direct3D 12.
    descriptor = ffi.new("WGPUInstanceDescriptor *", [ffi.addressof(extras.chain)])
    instance = lib.wgpuCreateInstance(descriptor)
    found = ffi.new(
        "WGPUAdapter[]", lib.wgpuInstanceEnumerateAdapters(instance, ffi.NULL, ffi.NULL)
    )
    lib.wgpuInstanceEnumerateAdapters(instance, ffi.NULL, found)
    return list(found)


def list_devices() -> list[DeviceInfo]:
    return [_describe(number, adapter) for number, adapter in enumerate(adapters())]


def limits_of(adapter: Any) -> Any:
    lib.wgpuAdapterGetLimits(adapter, limits := ffi.new("WGPULimits *"))
    return limits


def _describe(number: int, adapter: Any) -> DeviceInfo:
    lib.wgpuAdapterGetInfo(adapter, about := ffi.new("WGPUAdapterInfo *"))
    limits, route = limits_of(adapter), BACK_ENDS[about.backendType]
    kind = KINDS.get(about.adapterType, Kind.INTEGRATED)
    int64 = bool(lib.wgpuAdapterHasFeature(adapter, lib.WGPUNativeFeature_ShaderInt64))
    target = Target(
        gpu=True,  # Drivers for CPUs run a group's items in vector lanes, as a GPU does.
        units=USUAL_UNITS[kind],
        group_size=min(limits.maxComputeInvocationsPerWorkgroup, limits.maxComputeWorkgroupSizeX),
        local_bytes=limits.maxComputeWorkgroupStorageSize,
        emulated_barriers=kind == Kind.CPU,
        arguments=min(limits.maxStorageBuffersPerShaderStage, MOST_BINDINGS.get(route, 128)),
        float64=int64 and bool(lib.wgpuAdapterHasFeature(adapter, lib.WGPUNativeFeature_ShaderF64)),
        buffer_bytes=min(limits.maxBufferSize, 1 << 36),
        memory_bytes=UNKNOWN_MEMORY,
        dialect=Dialect(
            ieee=False,
            int64=int64,
            narrow_storage=False,
            lacking=wgsl.LACKING,
            binding_bytes=power_of_two_below(limits.maxStorageBufferBindingSize),
        ),
    )
    name, width = text_of(about.device), about.subgroupMinSize
    driver = driver_version(route, text_of(about.vendor), text_of(about.description))
    return DeviceInfo("webgpu", number, name, driver, target, 0, kind, about.vendorID, route, width)


def driver_version(route: str, vendor: str, description: str) -> str:
    """For Direct3D, wgpu has it in the vendor's place. Metal's is that of the system."""
    own = {"Direct3D 12": vendor, "Metal": platform.mac_ver()[0]}.get(route, "")
    return " ".join(filter(None, [route, own, description]))
