"""Tells cffi how to compile native.c. Only setup.py uses this."""

from pathlib import Path

import cffi

HERE = Path("src/gingham/frontends/pjrt")
HEAD = "size_t struct_size; void *extension;"
declarations = (HERE / "pjrt.h").read_text().replace("HEAD", HEAD)

builder = cffi.FFI()
builder.cdef(declarations)
builder.set_source(
    "gingham.frontends.pjrt._native",
    f"#include <stdbool.h>\n#include <stdint.h>\n{declarations}\n{(HERE / 'native.c').read_text()}",
)
