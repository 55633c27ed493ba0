"""Tells cffi how to compile the C that queues launches. Only setup.py uses this."""

from pathlib import Path

import cffi

PARTS = "src/gingham/devices/launch_loop", "src/gingham/devices/vulkan/dispatch"
header, source = ("\n".join(Path(f"{x}.{kind}").read_text() for x in PARTS) for kind in "hc")

builder = cffi.FFI()
builder.cdef(header)
builder.set_source("gingham.devices._launch_loop", f"#include <stdint.h>\n{header}\n{source}")
