"""What each family of GPUs is like inside, which no API tells. The cost models choose tiles by it.

NVIDIA's figures were fitted to an H200. The others come from their makers' manuals, and from what
their compilers make of gingham's kernels (`make test-vendors`). None of those has been timed.
"""

import re
from dataclasses import replace

from gingham.base.target import ComputeUnit
from gingham.devices.driver import DeviceInfo, Kind

AMD, APPLE, INTEL, NVIDIA = 0x1002, 0, 0x8086, 0x10DE
"""As PCI numbers them. Metal gives none for Apple."""
GCN = ComputeUnit(
    lanes=64,
    item_registers=72,
    local_bytes=64 << 10,
    busy_items=1024,
    least_items=1024,
    unrolled_terms=2,
)
"""AMD's, up to Vega. Each of four SIMDs needs four waves of 64 items to hide its waits."""
RDNA = ComputeUnit(
    lanes=64,
    item_registers=144,
    local_bytes=64 << 10,
    busy_items=512,
    least_items=256,
    unrolled_terms=4,
    matrix_products=256,
)
SUBSLICE = ComputeUnit(
    lanes=64,
    registers=57_344,
    item_registers=104,
    local_bytes=64 << 10,
    busy_items=448,
    least_items=256,
    unrolled_terms=4,
    matrix_products=1024,
)
"""Intel's: eight execution units that share local memory, each with seven threads of 4 KiB of registers."""
EXECUTION_UNITS = 8
APPLE_CORE = ComputeUnit(
    registers=53_248,
    item_registers=144,
    local_bytes=60 << 10,
    busy_items=768,
    least_items=256,
    unrolled_terms=4,
)
FOR_DATA_CENTRES = r"NVIDIA G?[ABH][128]00\b"
APPLE_CORES = {"Pro": 16, "Max": 32, "Ultra": 64, "": 8}


def with_family(info: DeviceInfo) -> DeviceInfo:
    unit, count = _family(info)
    if info.route == "Direct3D 12":
        unit = _for_fxc(unit)
    return info.refined(replace(info.target, unit=unit, units=count))


def _for_fxc(unit: ComputeUnit) -> ComputeUnit:
    """Microsoft's compiler takes a minute for a kernel of 5,000 lines, which would count as a hang."""
    return unit._replace(
        item_registers=min(unit.item_registers, 104),
        least_items=max(unit.least_items, 256),
        unrolled_terms=1,
    )


def _family(info: DeviceInfo) -> tuple[ComputeUnit, int]:
    unit, count = ComputeUnit(), info.target.units
    if info.kind == Kind.CPU:
        return unit, count
    if info.vendor == AMD:
        is_rdna = info.narrowest_subgroup == 32 or re.search(r"gfx1\d{3}|navi", info.name.lower())
        unit = RDNA if is_rdna else GCN
    elif info.vendor == INTEL:  # Its OpenCL counts execution units.
        unit, count = SUBSLICE, max(count // EXECUTION_UNITS, 1) if info.api == "opencl" else count
    elif info.vendor == NVIDIA:  # Its cards for the home have units of a quarter of that rate.
        unit = unit._replace(splits_float32=bool(re.search(FOR_DATA_CENTRES, info.name)))
    elif info.name.startswith("Apple"):
        by_name = next(cores for word, cores in APPLE_CORES.items() if word in info.name)
        unit, count = APPLE_CORE, count if info.api == "opencl" else by_name
    return unit, count
