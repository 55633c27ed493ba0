"""Tells cffi how to compile launch_loop.c. Only setup.py uses this."""

from pathlib import Path

import cffi

header, source = (Path(f"src/gingham/devices/launch_loop.{x}").read_text() for x in "hc")

builder = cffi.FFI()
builder.cdef(header)
builder.set_source("gingham.devices._launch_loop", f"#include <stdint.h>\n{header}\n{source}")
