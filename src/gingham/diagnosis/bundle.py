"""Writes a fault as a script that needs only NumPy and the API's binding, and proves that it fails."""

import base64
import dataclasses
import subprocess
import sys
import tempfile
import textwrap
import zlib
from collections.abc import Iterator, Sequence
from pathlib import Path

import jinja2
import numpy as np

from gingham.base.dtypes import BF16, U32, Array, is_small
from gingham.base.errors import GinghamError
from gingham.checks.oracle import Failure
from gingham.devices.discovery import open_driver
from gingham.devices.driver import DeviceInfo
from gingham.devices.spirv.assembler import assemble
from gingham.diagnosis import reproducers
from gingham.diagnosis.reproducers import Reproducer
from gingham.diagnosis.shrinking import Fault, reproducers_for
from gingham.engine.engine import Engine
from gingham.engine.observer import Observed, Observer
from gingham.graph.fragment import Fragment
from gingham.kernels.formats import storage
from gingham.runtime.compiled_kernel import CompiledKernel
from gingham.runtime.executable import Executable
from gingham.runtime.report import Report

MOST_SPELLED_OUT = 64
LONGEST_RUN = 120
BINDINGS = {
    "opencl": ("an OpenCL", "pyopencl"),
    "webgpu": ("a WebGPU", "wgpu"),
    "vulkan": ("a Vulkan", "cffi"),
}
BARE = (
    reproducers.many_groups,
    reproducers.barrier,
    reproducers.long_loop,
    reproducers.many_launches,
)


class FaultFoundError(GinghamError):
    """Ends the script, which has shown what it was run for."""


class FaultRecorder(Observer):
    def __init__(self) -> None:
        self.fault: Fault | None = None

    def found_fault(self, fragment: Fragment, kernel: CompiledKernel, failure: Failure) -> None:
        if self.fault is None:
            inputs = [x.copy() for x in failure.inputs]
            self.fault = Fault(fragment, kernel.variant, inputs, failure.unfinished)

    def called(self, engine: Observed, executable: Executable, *_: object) -> None:
        if has_fault(executable.device.report):
            raise FaultFoundError("The device has shown a fault, so the script need not go on.")


def has_fault(report: Report) -> bool:
    return any(x.blame == "device" for x in report.findings)


def smallest_script(
    used: Engine, fault: Fault | None, with_data: bool
) -> tuple[str, Reproducer] | None:
    """The first that fails when it is run."""
    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as folder:
        info, path = used.device.info, Path(folder, "bundle.py")
        settings = dataclasses.replace(used.device.settings, cache_dir=Path(folder))
        engine = Engine(settings, open_driver(info), Report(None))
        try:
            for reproducer in _candidates(engine, used.report, fault, with_data):
                path.write_text(text := render(reproducer, engine), encoding="utf-8")
                if _fails(path):
                    return text, reproducer
        finally:
            engine.close()
    return None


def _candidates(
    engine: Engine, report: Report, fault: Fault | None, with_data: bool
) -> Iterator[Reproducer]:
    for size in [x.details["bytes"] for x in report.findings if "bytes" in x.details][:1]:
        yield from map(
            reproducers.round_trip, [*(1 << n for n in range(4, size.bit_length())), size]
        )
    if fault:
        yield from reproducers_for(fault, engine, with_data)
    if kernel_cache := engine.device.kernel_cache:
        yield from (make(kernel_cache.driver) for make in BARE)


def _fails(path: Path) -> bool:
    """A crash or a hang of the driver counts. A mistake in the script itself does not."""
    try:
        done = subprocess.run([sys.executable, path], capture_output=True, timeout=LONGEST_RUN)
    except subprocess.TimeoutExpired:
        return True
    return done.returncode not in (0, 1) or b"FAIL" in done.stdout


def render(reproducer: Reproducer, engine: Engine) -> str:
    templates = jinja2.Environment(
        loader=jinja2.PackageLoader(__package__), trim_blocks=True, keep_trailing_newline=True
    )
    templates.filters |= {"repr": repr, "array": _spelled}
    halves: Sequence[int] = [n for n, x in enumerate(reproducer.buffers) if x.dtype == BF16]
    template = templates.get_template("bundle.py.jinja")
    api, package = BINDINGS[(info := engine.device.info).api]
    vulkan = _for_vulkan(reproducer, info) if info.api == "vulkan" else {}
    return template.render(
        reproducer=reproducer, device=info, api=api, package=package, bfloat16=halves, **vulkan
    )


def _for_vulkan(reproducer: Reproducer, info: DeviceInfo) -> dict[str, object]:
    from gingham.devices.vulkan import api, cards

    card, shader = cards.cards()[info.number], assemble(reproducer.source)
    return {
        "declarations": api.HEADER.read_text(),
        "structure_types": api.STRUCTURE_TYPES,
        "features": {name: tuple(cards.FEATURES[name]) for name in sorted(card.features)},
        "subgroup": card.subgroup * shader.uses_subgroups,
        "code": np.frombuffer(shader.code, U32),
    }


def _spelled(values: Array) -> str:
    values = (
        values.view(storage(values.dtype))
        if values.dtype == BF16 or is_small(values.dtype)
        else values
    )
    if values.size <= MOST_SPELLED_OUT:
        return f"np.array([{', '.join(map(str, values))}], {values.dtype.name!r})"
    text = base64.b64encode(zlib.compress(values.tobytes(), 9)).decode()
    lines = "\n".join(f"        {line!r}" for line in textwrap.wrap(text, 88))
    return f"unpack(\n{lines},\n        {values.dtype.name!r},\n    )"
