"""Makes sure that there is an OpenCL driver, and with --oclgrind, the simulator that the tests use.

Root on Debian or Ubuntu gets PoCL. Anyone else gets Intel's CPU driver, inside the environment.
"""

import os
import platform
import shutil
import subprocess
import sys
from pathlib import Path

UV = Path(__file__).parents[1] / ".tools/bin/uv"
PROBE = "from gingham.devices.discovery import list_devices; exit(not list_devices())"


def has_device() -> bool:
    """Asked of a new process, since the OpenCL loader looks for drivers only once."""
    return subprocess.run([sys.executable, "-c", PROBE]).returncode == 0


def apt_install(package: str) -> bool:
    if not shutil.which("apt-get") or os.geteuid():
        return False
    print(f"Installing {package}", flush=True)
    subprocess.run(["apt-get", "update", "-qq"])
    command = ["apt-get", "install", "-y", "-qq", "--no-install-recommends", package]
    return subprocess.run(command, stdout=subprocess.DEVNULL).returncode == 0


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
    if "--oclgrind" in sys.argv and not shutil.which("oclgrind") and not apt_install("oclgrind"):
        print("Oclgrind is not installed, so the tests for races will be skipped.")
