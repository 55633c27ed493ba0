"""The block with which `gingham doctor` ends. It names no path, user or host, so anyone can post it."""

import importlib.metadata
import platform
from collections.abc import Iterator, Sequence
from typing import Any

import psutil

from gingham import __version__
from gingham.base.messages import amount
from gingham.cli import output
from gingham.devices.discovery import list_devices

PACKAGES = "jax", "keras", "pyopencl", "wgpu"
VERDICTS = {True: "healthy", False: "FAULTS", None: "not wholly examined"}


def show(results: Sequence[dict[str, Any]]) -> None:
    output.line("\nTo tell gingham's developers how this card did, paste this into a bug report:")
    for line in ("```", *_lines(results), "```"):
        output.line(line)


def _lines(results: Sequence[dict[str, Any]]) -> Iterator[str]:
    installed = {x.name.lower(): x.version for x in importlib.metadata.distributions()}
    versions = ", ".join(f"{x} {installed[x]}" for x in PACKAGES if x in installed)
    yield f"gingham {__version__}, Python {platform.python_version()}, {versions}"
    memory = amount(psutil.virtual_memory().total)
    yield f"{platform.platform(terse=True)}, {platform.machine()}, {memory}"
    for x in (devices := list_devices()):
        yield f"{x.label}: {x.name}, {x.route}, {x.driver.removeprefix(x.route).strip()}"
    yield from ["no device"] * (not devices)
    for result in results:
        # What went wrong is left out, since a driver's text may have a path in it.
        faulty = ", ".join(area for area, x in result["areas"].items() if x["problems"])
        yield f"examined {result['device']['id']}: {VERDICTS[result['healthy']]} {faulty}".strip()
        yield f"repairs: {', '.join(result['repairs_stored']) or 'none'}"
        if speed := result["speed"]:
            yield f"CNN step: {speed['device_ms']:.3g} ms, and {speed['cpu_ms']:.3g} ms on the CPU"
