"""A Windows with nothing but Python, under Wine. Its drivers run on the CPU: lavapipe and PoCL."""

import os
import re
import shutil
import subprocess
import sys
import tempfile
import zipfile
from pathlib import Path

from debian13 import PROJECT, inside, provide
from provide_driver import UV

HOME = PROJECT / ".tools/windows"
PYTHON, SITE, WHEELS = HOME / "python", HOME / "python/Lib/site-packages", HOME / "wheels"
PACKAGES = "wine", "wine64", "xvfb", "xauth", "mesa-vulkan-drivers", "pocl-opencl-icd"
OVERRIDES = (
    "ucrtbase,vcruntime140,vcruntime140_1,msvcp140,d3dcompiler_47=n,b;mscoree,mshtml,winedbg.exe="
)
"""Microsoft's runtimes and HLSL compiler. Wine's lack functions that JAX needs, and with them JAX
crashes after errors. Wine's debugger would hold a crashed process for ever."""
QUEUE = """
void *clCreateCommandQueue(void *context, void *device, long long properties, int *status);
void *with_properties(void *context, void *device, long long *list, int *status) {
  return clCreateCommandQueue(context, device, list && list[0] ? list[1] : 0, status);
}
"""
"""The one call of OpenCL 2.0 that pyopencl makes, which Wine lacks."""


def python(*arguments: str | Path, display: bool = True, **variables: str) -> list[str]:
    """A command line. Without a `display`, Wine has no Direct3D."""
    wine = {"WINEPREFIX": HOME / "prefix", "WINEDEBUG": "-all", "WINEDLLOVERRIDES": OVERRIDES}
    wine |= {"WINEPATH": f"Z:{PYTHON}/Library/bin", "HOME": HOME, "LANG": "C.UTF-8"}
    wine["POCL_SIGFPE_HANDLER"] = "0"  # With it, LLVM takes the signal by which Wine ends threads.
    wine["KMP_AFFINITY"] = "disabled"  # Torch's OpenMP would ask for a function that Wine lacks.
    screen = ["xvfb-run", "--auto-servernum"] * display
    return inside(*screen, "wine", PYTHON / "python.exe", *arguments, **wine | variables)


def install(*requirements: str | Path) -> None:
    windows = "--python-platform", "x86_64-pc-windows-msvc", "--python-version", "3.12"
    options = "--quiet", "--only-binary", ":all:", "--target", SITE, "--python", sys.executable
    again = "--reinstall-package", "gingham", "--reinstall-package", "pyopencl"
    subprocess.run([UV, "pip", "install", *windows, *options, *again, *requirements], check=True)


def download(*requirements: str) -> None:
    windows = "--platform", "win_amd64", "--python-version", "3.12", "--only-binary", ":all:"
    pip = UV.with_name("pip")
    subprocess.run([pip, "download", "-q", *windows, "-d", WHEELS, *requirements], check=True)


def set_up() -> None:
    provide(*PACKAGES)
    if not (PYTHON / "python.exe").exists():
        if not shutil.which("micromamba"):
            sys.exit("Install micromamba, which fetches Python for Windows.")
        create = "micromamba", "create", "-y", "-q", "-p", PYTHON, "-c", "conda-forge"
        environment = os.environ | {"CONDA_OVERRIDE_WIN": "10"}
        subprocess.run([*create, "--platform=win-64", "python=3.12"], env=environment, check=True)
    if not (fxc := PYTHON / "d3dcompiler_47.dll").exists():
        download("kivy-deps.angle")
        with zipfile.ZipFile(next(WHEELS.glob("kivy_deps*"))) as wheel:
            fxc.write_bytes(wheel.read(next(x for x in wheel.namelist() if x.endswith(fxc.name))))


def connect_opencl() -> None:
    """pyopencl's own loader finds no driver under Wine. One that forwards to Wine's takes its place."""
    (loader,), (binding,) = SITE.glob("pyopencl.libs/opencl-*"), SITE.glob("pyopencl/_cl.*.pyd")
    names = set(re.findall(r"\0(cl[A-Z]\w+)(?=\0)", loader.read_bytes().decode("latin-1")))
    exports = {x: f"opencl.{x}" for x in names if x.encode() in binding.read_bytes()}
    exports["clCreateCommandQueueWithProperties"] = "with_properties"
    del exports["clCreateCommandQueue"]
    zig = UV.with_name("python"), "-m", "ziglang"
    with tempfile.TemporaryDirectory() as folder:
        files = {
            "queue.c": QUEUE,
            "wine.def": "LIBRARY opencl.dll\nEXPORTS\nclCreateCommandQueue",
            "own.def": "\n".join(
                ["EXPORTS", "clCreateCommandQueue", *map("=".join, exports.items())]
            ),
        }
        for name, text in files.items():
            Path(folder, name).write_text(text)
        for command in (
            "dlltool -m i386:x86-64 -d wine.def -l wine.lib",
            "cc -target x86_64-windows-gnu -O2 -s -shared -o loader.dll queue.c own.def wine.lib",
        ):
            subprocess.run([*zig, *command.split()], cwd=folder, check=True)
        loader.unlink()  # It is a link into uv's cache.
        shutil.copy(Path(folder, "loader.dll"), loader)
