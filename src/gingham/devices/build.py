"""Has cffi compile the C that queues launches, and parse Vulkan's header. Only setup.py uses this."""

from pathlib import Path

import cffi

PARTS = "src/gingham/devices/launch_loop", "src/gingham/devices/vulkan/dispatch"
header, source = ("\n".join(Path(f"{x}.{kind}").read_text() for x in PARTS) for kind in "hc")

builder = cffi.FFI()
builder.cdef(header)
builder.set_source("gingham.devices._launch_loop", f"#include <stdint.h>\n{header}\n{source}")

# Parsing at each start would take a quarter of a second. Without a source, cffi writes plain Python.
vulkan = cffi.FFI()
vulkan.cdef(Path("src/gingham/devices/vulkan/api.h").read_text())
vulkan.set_source("gingham.devices._vulkan_api", None)
