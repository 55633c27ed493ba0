"""Finds Vulkan's physical devices, and describes each as a target."""

import functools
from collections.abc import Iterable, Iterator
from typing import Any, NamedTuple

from gingham.base.target import FAR, Dialect, MatrixUnit, Target
from gingham.devices.driver import USUAL_UNITS, DeviceInfo, Kind
from gingham.devices.spirv.module import EXACT_FLOAT16
from gingham.devices.spirv.operations import LACKING
from gingham.devices.spirv.values import SUBGROUP_SCOPE
from gingham.devices.vulkan.api import COMPUTE_STAGE, NULL, ffi, listed, loader, new

VERSION = 1 << 22 | 2 << 12
"""Vulkan 1.2."""
KINDS = {2: Kind.DISCRETE, 4: Kind.CPU}
DEVICE_LOCAL, MAPPABLE, CACHED = 1, 2 | 4, 8
"""Properties of memory. What gingham maps is always coherent."""
COMPUTE_QUEUE = 2


class Feature(NamedTuple):
    structure: int
    place: int
    extension: str = ""


CORE = 1000059000
FEATURES = {
    "shaderFloat64": Feature(CORE, 39),
    "shaderInt64": Feature(CORE, 40),
    "storageBuffer16BitAccess": Feature(1000083000, 0),
    "storageBuffer8BitAccess": Feature(1000177000, 0),
    "shaderFloat16": Feature(1000082000, 0),
    "shaderInt8": Feature(1000082000, 1),
    "vulkanMemoryModel": Feature(1000211000, 0),
    "vulkanMemoryModelDeviceScope": Feature(1000211000, 1),
    "subgroupSizeControl": Feature(1000225002, 0, "VK_EXT_subgroup_size_control"),
    "computeFullSubgroups": Feature(1000225002, 1, "VK_EXT_subgroup_size_control"),
    "cooperativeMatrix": Feature(1000506000, 0, "VK_KHR_cooperative_matrix"),
    "cooperativeMatrixConversions": Feature(1000593000, 3, "VK_NV_cooperative_matrix2"),
    "cooperativeMatrixPerElementOperations": Feature(1000593000, 4, "VK_NV_cooperative_matrix2"),
    "shaderBFloat16Type": Feature(1000141000, 0, "VK_KHR_shader_bfloat16"),
    "shaderBFloat16CooperativeMatrix": Feature(1000141000, 2, "VK_KHR_shader_bfloat16"),
    "shaderFloatControls2": Feature(1000528000, 0, "VK_KHR_shader_float_controls2"),
    "timelineSemaphore": Feature(1000207000, 0),
    "bufferDeviceAddress": Feature(1000257000, 0),
}
"""All that a device has of these are enabled."""
REQUIRED = {"timelineSemaphore", "bufferDeviceAddress"}
NARROW_STORAGE = {"storageBuffer8BitAccess", "storageBuffer16BitAccess", "shaderInt64"}
"""Only a 64-bit integer can be cast to a pointer to narrow elements."""
OPEN_MATRICES = {"cooperativeMatrixConversions", "cooperativeMatrixPerElementOperations"}
FACTORS = {
    "float16": (0, 1, "shaderFloat16"),
    "bfloat16": (1000141000, 1, "shaderBFloat16CooperativeMatrix"),
    "int8": (3, 5, "shaderInt8"),
}
"""Vulkan's numbers for the type and for that of its totals, and the feature that it needs."""
USUAL_SUBGROUP, SHUFFLES = 32, 0x11
ALL_WIDTHS_ALIKE = 2
BUDGET = "VK_EXT_memory_budget"
UNIT_COUNTS = {
    "VK_NV_shader_sm_builtins": ("ShaderSMBuiltinsPropertiesNV", "shaderSMCount"),
    "VK_AMD_shader_core_properties2": ("ShaderCoreProperties2AMD", "activeComputeUnitCount"),
}


def feature_chain(names: Iterable[str], enabled: bool) -> dict[int, Any]:
    """Linked structures, by their type. The chain starts at CORE's."""
    chain = {CORE: ffi.new("Features *", [CORE])}
    for structure, place, _ in map(FEATURES.__getitem__, names):
        if structure not in chain:
            chain[structure] = ffi.new("Features *", [structure, chain[CORE].pNext])
            chain[CORE].pNext = chain[structure]
        chain[structure].has[place] = enabled
    return chain


class Card:
    def __init__(self, instance: int, handle: int) -> None:
        self.instance, self.handle, vk = instance, handle, loader()
        self.properties = new("PhysicalDeviceProperties2")
        vk.vkGetPhysicalDeviceProperties2(handle, self.properties)
        self.name = _text(self.properties.deviceName)
        ask = functools.partial(vk.vkEnumerateDeviceExtensionProperties, handle, NULL)
        self.extensions = {_text(x.extensionName) for x in listed("ExtensionProperties", ask)}
        ask = functools.partial(vk.vkGetPhysicalDeviceQueueFamilyProperties, handle)
        self.families = listed("QueueFamilyProperties", ask)

    @property
    def kind(self) -> Kind:
        return KINDS.get(self.properties.deviceType, Kind.INTEGRATED)

    @property
    def is_usable(self) -> bool:
        computes = any(x.queueFlags & COMPUTE_QUEUE for x in self.families)
        return computes and self.properties.apiVersion >= VERSION and REQUIRED <= self.features

    @functools.cached_property
    def features(self) -> set[str]:
        known = {name: x for name, x in FEATURES.items() if x.extension in {"", *self.extensions}}
        chain = feature_chain(known, False)
        loader().vkGetPhysicalDeviceFeatures2(self.handle, chain[CORE])
        found = {name for name, x in known.items() if chain[x.structure].has[x.place]}
        # The model alone would forbid the atomics of kernels that do not use it.
        return found if "vulkanMemoryModelDeviceScope" in found else found - {"vulkanMemoryModel"}

    def ask(self, topic: str) -> Any:
        answer = new(f"PhysicalDevice{topic}")
        query = new("PhysicalDeviceProperties2", pNext=answer)
        loader().vkGetPhysicalDeviceProperties2(self.handle, query)
        return answer

    def memory(self, budget: Any = NULL) -> Any:
        answer = new("PhysicalDeviceMemoryProperties2", pNext=budget)
        loader().vkGetPhysicalDeviceMemoryProperties2(self.handle, answer)
        return answer

    def room_in(self, heap: int) -> float:
        """What this process may still take, beside all others. Past it, drivers spill to the host."""
        if BUDGET not in self.extensions:
            return float("inf")
        self.memory(budget := new("PhysicalDeviceMemoryBudgetPropertiesEXT"))
        return int(budget.heapBudget[heap] - budget.heapUsage[heap])

    @property
    def maps_all_memory(self) -> bool:
        """It has a resizable BAR. Otherwise the host sees a small window, which is a heap by itself."""
        memory, wanted = self.memory(), DEVICE_LOCAL | MAPPABLE
        own = [
            (memory.memoryHeaps[x.heapIndex].size, x.propertyFlags & wanted == wanted)
            for x in memory.memoryTypes[0 : memory.memoryTypeCount]
            if x.propertyFlags & DEVICE_LOCAL
        ]
        return bool(max(own)[1])

    @property
    def units(self) -> int:
        """Compute units, or 0 if it does not say."""
        counts = (UNIT_COUNTS[x] for x in UNIT_COUNTS if x in self.extensions)
        return next((getattr(self.ask(x), field) for x, field in counts), 0)

    def describe(self, number: int) -> DeviceInfo:
        limits, about = self.properties, self.ask("DriverProperties")
        kind, int64 = self.kind, "shaderInt64" in self.features
        units, memory = self.units or USUAL_UNITS[kind], self.memory()
        heaps = memory.memoryHeaps[0 : memory.memoryHeapCount]
        size = max(x.size for x in heaps if x.flags & DEVICE_LOCAL)
        largest = self.ask("Maintenance3Properties").maxMemoryAllocationSize
        target = Target(
            gpu=True,  # Drivers for CPUs run a group's items in vector lanes, as a GPU does.
            units=units,
            group_size=min(
                limits.maxComputeWorkGroupInvocations, limits.maxComputeWorkGroupSize[0]
            ),
            local_bytes=limits.maxComputeSharedMemorySize,
            emulated_barriers=kind == Kind.CPU,
            float64=int64 and "shaderFloat64" in self.features,
            buffer_bytes=min(largest, size if int64 else min(size, FAR)),
            memory_bytes=size,
            dialect=self._dialect(),
        )
        route = _text(about.driverName)
        driver = f"{route} {_text(about.driverInfo)}".strip()
        extras = self.subgroup, BUDGET in self.extensions
        return DeviceInfo(
            "vulkan",
            number,
            self.name,
            driver,
            target,
            units,
            kind,
            limits.vendorID,
            route,
            *extras,
        )

    def _dialect(self) -> Dialect:
        return Dialect(
            ieee=False,
            float_controls="shaderFloatControls2" in self.features
            and all(self.ask("FloatControlsProperties").SignedZeroInfNanPreserve),
            sinks_branches=True,
            int64="shaderInt64" in self.features,
            narrow_storage=NARROW_STORAGE <= self.features,
            lacking=LACKING,
            float16=self._converts_float16(),
            subgroup=self.subgroup,
            matrix_units=tuple(self._matrix_units()),
            opens_matrices=OPEN_MATRICES <= self.features,
        )

    def _converts_float16(self) -> bool:
        # Not so for bfloat16: Vulkan leaves its rounding open, and NVIDIA truncates.
        controls = self.ask("FloatControlsProperties")
        return (
            "shaderFloat16" in self.features
            and ALL_WIDTHS_ALIKE not in list(controls.independence)
            and all(getattr(controls, mode)[0] for mode in EXACT_FLOAT16)
        )

    @functools.cached_property
    def subgroup(self) -> int:
        """The size that kernels ask for, or 0 if they cannot count on one."""
        if not {"subgroupSizeControl", "computeFullSubgroups"} <= self.features:
            return 0
        sizes, about = self.ask("SubgroupSizeControlProperties"), self.ask("SubgroupProperties")
        size = min(max(USUAL_SUBGROUP, sizes.minSubgroupSize), sizes.maxSubgroupSize)
        is_usable = (
            sizes.requiredSubgroupSizeStages & about.supportedStages & COMPUTE_STAGE
            and about.supportedOperations & SHUFFLES == SHUFFLES
            and size * sizes.maxComputeWorkgroupSubgroups >= 256
        )
        return int(size) if is_usable else 0

    def _matrix_units(self) -> Iterator[MatrixUnit]:
        """For each type, the largest shape that some tile takes."""
        needed = {"cooperativeMatrix", "vulkanMemoryModel", *NARROW_STORAGE}
        if not (self.subgroup and needed <= self.features):
            return
        name = b"vkGetPhysicalDeviceCooperativeMatrixPropertiesKHR"
        ask = ffi.cast(
            "GetCooperativeMatrixProperties", loader().vkGetInstanceProcAddr(self.instance, name)
        )
        offers = listed("CooperativeMatrixPropertiesKHR", functools.partial(ask, self.handle))
        for factors, (narrow, wide, feature) in FACTORS.items():
            shapes = [
                (x.MSize, x.NSize, x.KSize)
                for x in offers
                if (x.AType, x.BType, x.CType, x.ResultType) == (narrow, narrow, wide, wide)
                and (x.scope, x.saturatingAccumulation) == (SUBGROUP_SCOPE, False)
                and {x.MSize, x.NSize} <= {8, 16}
                and x.KSize in (8, 16, 32)
            ]
            if shapes and feature in self.features:
                rows, columns, depth = max(shapes)
                yield MatrixUnit(factors, rows, columns, depth, self.subgroup)


def _text(characters: Any) -> str:
    return str(ffi.string(characters).decode(errors="replace"))


@functools.cache
def cards() -> list[Card]:
    """Older ones are left to the other APIs."""
    try:
        vk = loader()
    except OSError:
        return []
    about, instance = new("ApplicationInfo", apiVersion=VERSION), ffi.new("Handle *")
    too_old = not hasattr(vk, "vkWaitSemaphores")
    if too_old or vk.vkCreateInstance(
        new("InstanceCreateInfo", pApplicationInfo=about), NULL, instance
    ):
        return []
    handles = listed("Handle", functools.partial(vk.vkEnumeratePhysicalDevices, instance[0]))
    return [card for x in handles if (card := Card(instance[0], x)).is_usable]


def list_devices() -> list[DeviceInfo]:
    return [card.describe(number) for number, card in enumerate(cards())]
