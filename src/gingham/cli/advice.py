"""What to install or change on this system, so that gingham can use its GPU."""

import contextlib
import os
import platform
import sys
from collections.abc import Iterator, Sequence
from pathlib import Path

from gingham.devices.discovery import CLOVER
from gingham.devices.driver import DeviceInfo, Kind
from gingham.devices.families import AMD, INTEL, NVIDIA

MAKERS = {AMD: "AMD", INTEL: "Intel", NVIDIA: "NVIDIA"}
NO_GPU = 0
# By distribution: how to install, and then what for each maker, or for a machine without a GPU.
PACKAGES = {
    "ubuntu": ("sudo apt install", {
        AMD: "mesa-vulkan-drivers", INTEL: "intel-opencl-icd mesa-vulkan-drivers", NO_GPU: "pocl-opencl-icd",
    }),
    "debian": ("sudo apt install", {
        AMD: "mesa-vulkan-drivers", INTEL: "intel-opencl-icd mesa-vulkan-drivers", NO_GPU: "pocl-opencl-icd",
        NVIDIA: "nvidia-driver nvidia-opencl-icd",
    }),
    "fedora": ("sudo dnf install", {
        AMD: "mesa-vulkan-drivers", INTEL: "intel-compute-runtime mesa-vulkan-drivers", NO_GPU: "pocl",
    }),
    "arch": ("sudo pacman -S", {
        AMD: "vulkan-radeon", INTEL: "intel-compute-runtime vulkan-intel", NO_GPU: "pocl",
        NVIDIA: "nvidia-utils opencl-nvidia",
    }),
}  # fmt: skip


def advice(devices: Sequence[DeviceInfo], root: Path = Path("/")) -> list[str]:
    if sys.platform == "linux":
        return list(_for_linux(devices, root))
    if any(x.kind > Kind.CPU for x in devices):
        return []
    if sys.platform == "darwin":
        return ["No GPU was found. Metal is part of macOS, but a virtual machine may not have it."]
    return ["No GPU was found. Install the graphics driver from AMD, Intel or NVIDIA, and restart."]


def _for_linux(devices: Sequence[DeviceInfo], root: Path) -> Iterator[str]:
    nodes = [*root.glob("dev/dri/renderD*"), *root.glob("dev/kfd"), *root.glob("dev/nvidiactl")]
    if closed := [x for x in nodes if not os.access(x, os.R_OK | os.W_OK)]:
        group = str(closed[0].stat().st_gid)
        with contextlib.suppress(KeyError):
            group = closed[0].group()
        yield (
            f"You may not use {closed[0]}. Run `sudo usermod -aG {group} $USER`, and log in again."
        )
        return
    missing = _makers(root) - {x.vendor for x in devices if x.kind and x.route != CLOVER}
    for maker in sorted(missing):
        if nodes:
            yield f"There is a GPU by {MAKERS[maker]} without a usable driver. {_install(maker)}"
        else:
            yield (
                f"There is a GPU by {MAKERS[maker]}, but /dev has no file for it. Load its kernel "
                "driver; in a container, pass `--device /dev/dri`, or `--gpus all` for NVIDIA."
            )
    if not missing and not any(x.api == "opencl" or x.kind > Kind.CPU for x in devices):
        yield f"No GPU was found. A driver for the CPU will do for trying gingham. {_install(NO_GPU)}"


def _makers(root: Path) -> set[int]:
    """Of the display controllers on the PCI bus."""
    found = set()
    for card in root.glob("sys/bus/pci/devices/*"):
        with contextlib.suppress(OSError, ValueError):
            if (card / "class").read_text().startswith("0x03"):
                found.add(int((card / "vendor").read_text(), 16))
    return found & MAKERS.keys()


def _install(maker: int) -> str:
    with contextlib.suppress(OSError):
        release = platform.freedesktop_os_release()
        for name in (release["ID"], *release.get("ID_LIKE", "").split()):
            if (name, maker) == ("ubuntu", NVIDIA):
                return "Run `sudo ubuntu-drivers install`."
            if name in PACKAGES and maker in PACKAGES[name][1]:
                return f"Run `{PACKAGES[name][0]} {PACKAGES[name][1][maker]}`."
    what = {NVIDIA: "NVIDIA's driver", NO_GPU: "PoCL"}.get(maker, "Mesa's Vulkan driver")
    return f"Install {what} with your package manager."
