"""Makes sure that there is an OpenCL driver, and with --tests, the other programs that the tests use.

Root on Debian or Ubuntu gets PoCL. Anyone else gets Intel's CPU driver, inside the environment.
"""

import os
import platform
import shutil
import subprocess
import sys
from pathlib import Path

UV = Path(__file__).parents[1] / ".tools/bin/uv"
LAVAPIPE = Path(__file__).parents[1] / ".tools/lavapipe"
PROBE = "from gingham.devices.discovery import list_devices; exit(not list_devices([{!r}]))"
FOR_TESTS = {
    "oclgrind": "oclgrind",
    "mpirun": "openmpi-bin",
    "chromium": "chromium",
    "spirv-val": "spirv-tools",
}
VALIDATION = Path("/usr/share/vulkan/explicit_layer.d/VkLayer_khronos_validation.json")


def has_device(api: str = "opencl") -> bool:
    """Asked of a new process, since the OpenCL loader looks for drivers only once."""
    return subprocess.run([sys.executable, "-c", PROBE.format(api)]).returncode == 0


def apt_install(*packages: str) -> bool:
    if not shutil.which("apt-get") or os.geteuid():
        return False
    print(f"Installing {', '.join(packages)}", flush=True)
    subprocess.run(["apt-get", "update", "-qq"])
    command = ["apt-get", "install", "-y", "-qq", "--no-install-recommends", *packages]
    return subprocess.run(command, stdout=subprocess.DEVNULL).returncode == 0


def install_lavapipe() -> bool:
    """Debian 12's has no cooperative matrices, and its validator does not know them."""
    if not shutil.which("micromamba") or (sys.platform, platform.machine()) != ("linux", "x86_64"):
        return False
    print("Installing a newer lavapipe (300 MB) into .tools", flush=True)
    command = ["micromamba", "create", "-y", "-q", "-p", LAVAPIPE, "-c", "conda-forge"]
    return subprocess.run([*command, "mesa-lavapipe>=26.2", "spirv-tools"]).returncode == 0


def install_intel_wheels() -> None:
    import pyopencl

    print("Installing Intel's OpenCL driver for CPUs (proprietary, 800 MB) into .venv", flush=True)
    packages = ["intel-opencl-rt", "intel-cmplr-lib-rt"]
    subprocess.run([UV, "pip", "install", "--python", sys.executable, *packages], check=True)
    vendors = Path(pyopencl.__file__).with_name(".libs")  # pyopencl's loader looks here.
    vendors.mkdir(exist_ok=True)
    (vendors / "intel.icd").write_text(f"{sys.prefix}/lib/libintelocl.so\n")


if __name__ == "__main__":
    if not has_device():
        if not apt_install("pocl-opencl-icd") and (sys.platform, platform.machine()) == (
            "linux",
            "x86_64",
        ):
            install_intel_wheels()
        if not has_device():
            sys.exit("There is no OpenCL device. Install your GPU's OpenCL driver, or PoCL.")
    if "--tests" in sys.argv:
        missing = [package for program, package in FOR_TESTS.items() if not shutil.which(program)]
        missing += [] if has_device("webgpu") else ["mesa-vulkan-drivers", "libvulkan1"]
        missing += [] if VALIDATION.exists() else ["vulkan-validationlayers"]
        if missing and not apt_install(*missing):
            print(f"The tests that need these will be skipped: {', '.join(missing)}.")
        if not (LAVAPIPE / "bin/spirv-val").exists() and not install_lavapipe():
            print("Without micromamba, the tests on a driver with matrix units will be skipped.")
