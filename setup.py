"""Builds gingham's two small C libraries, and has cffi parse their headers and Vulkan's.

The libraries link to nothing but the C library: Python hands them its own functions and the drivers'.
So they need no headers, and zig, which pip installs, builds them on any system for any other.
WHEEL_PLATFORM names that other one.
"""

import importlib.util
import os
import shutil
import subprocess
import sys
import sysconfig
import tempfile
from pathlib import Path

import cffi
from setuptools import Extension, setup
from setuptools.command.build_ext import build_ext

PLATFORM = os.environ.get("WHEEL_PLATFORM")
TARGET = {
    None: "native",
    "manylinux_2_17_x86_64": "x86_64-linux-gnu.2.17",
    "manylinux_2_17_aarch64": "aarch64-linux-gnu.2.17",
    "win_amd64": "x86_64-windows-gnu",
    "macosx_11_0_arm64": "aarch64-macos.11.0",
}[PLATFORM]
SUFFIX = {"win": ".dll", "mac": ".dylib"}.get((PLATFORM or sysconfig.get_platform())[:3], ".so")
LIBRARIES = {
    "gingham.frontends.pjrt._pjrt": ["frontends/pjrt/native.c"],
    "gingham.devices._launch_loop": ["devices/launch_loop.c", "devices/vulkan/dispatch.c"],
}


def declarations(module: str, *headers: str) -> cffi.FFI:
    """Parsing at each start would take a quarter of a second. This writes it down as plain Python."""
    ffi, text = cffi.FFI(), "\n".join(Path("src/gingham", x).read_text() for x in headers)
    ffi.cdef(text.replace("HEAD", "size_t struct_size; void *extension;"))
    ffi.set_source(f"gingham.{module}_api", None)
    return ffi


pjrt = declarations("frontends.pjrt._pjrt", "frontends/pjrt/pjrt.h")
loop = declarations("devices._launch_loop", "devices/launch_loop.h", "devices/vulkan/dispatch.h")
vulkan = declarations("devices._vulkan", "devices/vulkan/api.h")


class BuildLibraries(build_ext):
    def get_ext_filename(self, fullname: str) -> str:
        return str(Path(*fullname.split("."))) + SUFFIX

    def build_extension(self, ext: Extension) -> None:
        zig = [sys.executable, "-m", "ziglang", "cc", "-target", TARGET, "-mcpu=baseline"]
        compiler = zig if importlib.util.find_spec("ziglang") else ["cc"]  # As distributions build.
        path = Path(self.get_ext_fullpath(ext.name))
        path.parent.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory() as folder:  # A linker for Windows leaves more files.
            options = "-shared", "-fPIC", "-O2", "-s", "-o", (made := Path(folder, path.name))
            subprocess.run([*compiler, *options, *ext.sources], check=True)
            shutil.copy(made, path)


if __name__ == "__main__":  # cffi runs this file again.
    setup(
        ext_modules=[
            Extension(name, [f"src/gingham/{x}" for x in files])
            for name, files in LIBRARIES.items()
        ],
        cmdclass={"build_ext": BuildLibraries},
        cffi_modules=["setup.py:pjrt", "setup.py:loop", "setup.py:vulkan"],
        options={"bdist_wheel": {"py_limited_api": "cp311", "plat_name": PLATFORM}},
    )
