"""Compiles every default kernel for an RX 580, and lists those that spill or use scratch memory.

python benchmarks/gfx803.py resnet50 transformer      (needs Debian's clang-15 and libclc-15)
"""

import re
import subprocess
import sys

from capture import training_step
from workloads import WORKLOADS

from gingham.base.target import Target
from gingham.devices.opencl_c import render
from gingham.frontends.stablehlo.importer import import_module
from gingham.frontends.stablehlo.mlir import parse_module
from gingham.kernels.generate import generate
from gingham.kernels.variant import Variant
from gingham.runtime.planning import compile_graph

RX_580 = Target(
    units=36, group_size=256, local_bytes=32 << 10, buffer_bytes=4 << 30, memory_bytes=8 << 30
)
CLANG = """
    clang-15 -cl-std=CL1.2 -target amdgcn-mesa-mesa3d -mcpu=gfx803 -O3 -Xclang -mlink-builtin-bitcode
    -Xclang /usr/lib/clc/polaris10-amdgcn-mesa-mesa3d.bc -Rpass-analysis=kernel-resource-usage
    -S -o /dev/null -x cl -
""".split()


def resources(source):
    log = subprocess.run(CLANG, input=source, capture_output=True, text=True, check=True).stderr
    return {
        name: int(n) for name, n in re.findall(r"remark: +([A-Za-z ]+?)(?: \[.*?\])?: (\d+)", log)
    }


def check(code):
    program = compile_graph(import_module(parse_module(code)).graph, "step", RX_580)
    fragments = list(map(program.fragment, {x.kernel: x for x in program.launches}.values()))
    used = [resources(render(generate(x, RX_580, Variant(), checked=True), "k")) for x in fragments]
    bad = [
        (x, r)
        for x, r in zip(fragments, used, strict=True)
        if r["ScratchSize"] or r["SGPRs Spill"] or r["VGPRs Spill"]
    ]
    for fragment, usage in bad:
        print(" ", fragment.locations()[0], len(fragment.arguments), "buffers", usage)
    print(
        f"{len(used)} kernels, {len(bad)} with spills or scratch; at most "
        f"{max(r['VGPRs'] for r in used)} vector registers and "
        f"{max(r['LDS Size'] for r in used)} bytes of local memory"
    )
    return len(bad)


if __name__ == "__main__":
    steps = (training_step(WORKLOADS[name][0](), WORKLOADS[name][1]) for name in sys.argv[1:])
    sys.exit(bool(sum(map(check, steps))))
