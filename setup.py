"""Builds gingham's three small C libraries, and has cffi parse their headers and Vulkan's.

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
    None: "native-macos" if sys.platform == "darwin" else "native",  # The former needs no Xcode.
    "manylinux_2_17_x86_64": "x86_64-linux-gnu.2.17",
    "manylinux_2_17_aarch64": "aarch64-linux-gnu.2.17",
    "win_amd64": "x86_64-windows-gnu",
    "macosx_11_0_arm64": "aarch64-macos.11.0",
}[PLATFORM]
SUFFIX = {"win": ".dll", "mac": ".dylib"}.get((PLATFORM or sysconfig.get_platform())[:3], ".so")
FROM_C = "free", "malloc", "memcpy", "memset", "strcmp"
LIBRARIES = {
    "gingham.frontends.pjrt._pjrt": ["frontends/pjrt/native.c"],
    "gingham.frontends.pytorch._native": ["frontends/pytorch/native.c"],
    "gingham.devices._launch_loop": ["devices/launch_loop.c", "devices/vulkan/dispatch.c"],
}


def declarations(module: str, *headers: str) -> cffi.FFI:
    """Parsing at each start would take a quarter of a second. This writes it down as plain Python."""
    ffi, text = cffi.FFI(), "\n".join(Path("src/gingham", x).read_text() for x in headers)
    ffi.cdef(text.replace("HEAD", "size_t struct_size; void *extension;"))
    ffi.set_source(f"gingham.{module}_api", None)
    return ffi


pjrt = declarations("frontends.pjrt._pjrt", "frontends/pjrt/pjrt.h")
torch = declarations("frontends.pytorch._native", "frontends/pytorch/native.h")
loop = declarations("devices._launch_loop", "devices/launch_loop.h", "devices/vulkan/dispatch.h")
vulkan = declarations("devices._vulkan", "devices/vulkan/api.h")


def zig(*arguments: str | Path) -> None:
    subprocess.run([sys.executable, "-m", "ziglang", *arguments], check=True)


def build_dll(sources: list[str], library: Path) -> None:
    """`zig cc` would first spend minutes on a C runtime of its own, and does not run under Wine."""
    import ziglang

    headers, folder = Path(ziglang.__file__).with_name("lib"), library.parent
    options = "-target", "x86_64-windows-gnu", "-O2", "-nostdinc", "-isystem", headers / "include"
    options += "-isystem", headers / "libc/include/any-windows-any"
    objects = [folder / f"{Path(x).stem}.o" for x in sources]
    for source, made in zip(sources, objects, strict=True):
        zig("clang", *options, "-c", source, "-o", made)
    names, runtime = folder / "runtime.def", folder / "runtime.lib"
    names.write_text("\n".join(["LIBRARY ucrtbase.dll", "EXPORTS", *FROM_C]))
    zig("dlltool", "-m", "i386:x86-64", "-d", names, "-l", runtime)
    options = "-lldmingw", "-dll", "-noentry", "-export-all-symbols", f"-out:{library}"
    zig("lld-link", *options, *objects, runtime)


def build_for_unix(sources: list[str], library: Path) -> None:
    options = "-shared", "-fPIC", "-O2", "-s", "-o", library, *sources
    if SUFFIX == ".so":  # Or another library's variable of the same name could stand in for ours.
        options += ("-Wl,-Bsymbolic",)
    if importlib.util.find_spec("ziglang"):
        zig("cc", "-target", TARGET, "-mcpu=baseline", *options)
    else:  # As distributions build.
        subprocess.run(["cc", *options], check=True)


class BuildLibraries(build_ext):
    def get_ext_filename(self, fullname: str) -> str:
        return str(Path(*fullname.split("."))) + SUFFIX

    def build_extension(self, ext: Extension) -> None:
        path = Path(self.get_ext_fullpath(ext.name))
        path.parent.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory() as folder:
            build = build_dll if SUFFIX == ".dll" else build_for_unix
            build(ext.sources, made := Path(folder, path.name))
            shutil.copy(made, path)


if __name__ == "__main__":  # cffi runs this file again.
    setup(
        ext_modules=[
            Extension(name, [f"src/gingham/{x}" for x in files])
            for name, files in LIBRARIES.items()
        ],
        cmdclass={"build_ext": BuildLibraries},
        cffi_modules=["setup.py:pjrt", "setup.py:torch", "setup.py:loop", "setup.py:vulkan"],
        options={"bdist_wheel": {"py_limited_api": "cp311", "plat_name": PLATFORM}},
    )
