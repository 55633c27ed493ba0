"""The makers' compilers, without their cards. Each says what a kernel takes of a compute unit."""

import os
import pickle
import re
import shutil
import subprocess
import sys
import tempfile
from collections.abc import Sequence
from multiprocessing.pool import ThreadPool
from pathlib import Path
from typing import NamedTuple

from debian13 import PROJECT, inside, provide
from provide_driver import UV, apt_install

from gingham.base.target import Dialect, Target
from gingham.devices import opencl_c, wgsl
from gingham.devices.driver import DeviceInfo, Kind
from gingham.devices.families import APPLE, INTEL, with_family
from gingham.devices.spirv import renderer
from gingham.kernels.ir import Kernel

HOME = PROJECT / ".tools/vendors"
LIST = """
import pickle, sys
from gingham.devices import discovery
pickle.dump(discovery.list_devices(sys.argv[1:]), sys.stdout.buffer)
"""
COMPILE = """
import pickle, sys
from gingham.devices import discovery
info, sources = pickle.load(sys.stdin.buffer)
driver = discovery.open_driver(info)
for source in sources:
    print("KERNEL", file=sys.stderr, flush=True)
    driver.compile([source], True)
"""
TRANSLATE = """
import { readFileSync } from "fs";
import * as naga from "naga-wasm";
for (const source of readFileSync(0, "utf8").split("\\0"))
  if (!naga.translate({ source, from: "wgsl", to: "msl" }).includes("kernel void")) process.exit(1);
"""


class Usage(NamedTuple):
    spills: bool = False
    registers: int = 0
    waves: int = 0
    """On a SIMD, where the compiler says."""


def _output(command: Sequence[str | Path], given: bytes = b"", **options: object):
    done = subprocess.run(command, input=given, capture_output=True, **options)
    if done.returncode:
        sys.exit(f"{(done.stdout + done.stderr).decode(errors='replace')[-3000:]}\nFAILED")
    return done


class Radv:
    """Mesa's Vulkan driver for AMD, on a kernel interface that pretends to have the card."""

    def __init__(self, chip: str) -> None:
        provide("python3", "mesa-vulkan-drivers", "mesa-drm-shim", "mesa-opencl-icd")
        if not (site := HOME / "site").exists():
            options = "-q", "--python", sys.executable, "--python-version", "3.13", "--target", site
            _output([UV, "pip", "install", *options, "cffi", "ml-dtypes", "pyopencl"])
        self.variables = {
            "LD_PRELOAD": "libamdgpu_noop_drm_shim.so",
            "AMDGPU_GPU_ID": chip,
            "RADV_DEBUG": "shaderstats,nocache",
            "VK_DRIVER_FILES": "/usr/share/vulkan/icd.d/radeon_icd.json",
            "PYTHONPATH": f"{site}:{PROJECT}/src",
            "PYTHONDONTWRITEBYTECODE": "1",
        }
        (self.info,) = self.devices("vulkan")

    def devices(self, *apis: str) -> list[DeviceInfo]:
        return pickle.loads(_output(inside("python3", "-c", LIST, *apis, **self.variables)).stdout)

    def compile(self, kernels: Sequence[Kernel]) -> list[Usage]:
        sources = [renderer.render(x, "k", self.info.target.dialect, unroll=True) for x in kernels]
        command = inside("python3", "-c", COMPILE, **self.variables)
        log = _output(command, pickle.dumps((self.info, sources))).stderr.decode()
        found = (dict(re.findall(r"^(.+): (\d+)$", x, re.M)) for x in log.split("KERNEL")[1:])
        return [
            Usage(int(x["Scratch size"]) > 0, int(x["VGPRs"]), int(x["Subgroups per SIMD"]))
            for x in found
        ]


class Ocloc:
    """Intel's OpenCL compiler."""

    def __init__(self, chip: str, execution_units: int, kind: Kind) -> None:
        if not shutil.which("ocloc") and not apt_install("intel-opencl-icd"):
            sys.exit("Install Intel's ocloc.")
        target = Target(True, execution_units, 256, 64 << 10, float64=False, buffer_bytes=4 << 30)
        self.chip = chip
        self.info = with_family(DeviceInfo("opencl", 0, chip, "", target, 0, kind, INTEL))

    def compile(self, kernels: Sequence[Kernel]) -> list[Usage]:
        sources = [opencl_c.render(x, f"k{n}_") for n, x in enumerate(kernels)]
        batches = ["\n".join(sources[n : n + 20]) for n in range(0, len(sources), 20)]
        with ThreadPool(os.cpu_count()) as pool:
            log = "".join(pool.map(self._log, batches, 1))
        spilled = set(map(int, re.findall(r"kernel k(\d+)_ .*spilled", log)))
        return [Usage(n in spilled) for n in range(len(kernels))]

    def _log(self, source: str) -> str:
        with tempfile.TemporaryDirectory() as folder:
            Path(folder, "k.cl").write_text(source)
            command = "ocloc", "compile", "-device", self.chip, "-file", "k.cl"
            return _output(command, cwd=folder).stdout.decode()


class Metal:
    """Naga, with which wgpu translates WGSL. Apple's own compiler runs only on macOS."""

    def __init__(self) -> None:
        if not shutil.which("npm") and not apt_install("npm"):
            sys.exit("Install npm.")
        if not (HOME / "node_modules/naga-wasm").exists():
            _output(["npm", "install", "--prefix", HOME, "naga-wasm@30.1.0"])
        dialect = Dialect(False, narrow_storage=False, lacking=wgsl.LACKING, binding_bytes=1 << 31)
        target = Target(True, 8, 1024, arguments=29, float64=False, dialect=dialect)
        card = DeviceInfo("webgpu", 0, "Apple M1", "", target, 0, Kind.INTEGRATED, APPLE, "Metal")
        self.info = with_family(card)

    def compile(self, kernels: Sequence[Kernel]) -> list[Usage]:
        sources = "\0".join(wgsl.render(x, "k") for x in kernels)
        _output(["node", "--input-type=module", "-e", TRANSLATE], sources.encode(), cwd=HOME)
        return [Usage()] * len(kernels)
