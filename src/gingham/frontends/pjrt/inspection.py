"""What JAX's `Compiled` offers beside a call: its text, its cost, its memory and its serialised form.

The serialised form is the module and its options, so it loads on any device and in any later release.
Loading it is quick because of the program cache.
"""

import contextvars
import struct
from typing import Any

import wrapt

from gingham.base.errors import GinghamError, UnsupportedError
from gingham.frontends import jax_private
from gingham.frontends.pjrt.api import ffi, lib, serves, when_interrupted
from gingham.frontends.pjrt.handles import c_text
from gingham.frontends.pjrt.programs import give_up_compiling, load, program_of
from gingham.frontends.stablehlo import mlir

HEADER = struct.Struct("<8sIQQ")
"""The magic, the format's version, and the sizes of the module and the options that follow."""
MAGIC, FORMAT_VERSION = b"gingham\0", 1
FLOAT = 3
_user_asks = contextvars.ContextVar("user_asks", default=False)


@wrapt.patch_function_wrapper("jax.stages", "Compiled.as_text")  # type: ignore[untyped-decorator]
def _as_text(original: Any, _: Any, arguments: Any, options: Any) -> Any:
    (context := contextvars.copy_context()).run(_user_asks.set, True)
    return context.run(original, *arguments, **options)


@serves("Executable_OptimizedProgram")
def _text(a: Any) -> None:
    """JAX asks several times in every compile, and can do without. Converting the module is slow."""
    program = program_of(a)
    if not (program.compiled.partitioned or _user_asks.get()):
        raise UnsupportedError("gingham gives its HLO only to `as_text`.")
    text = program.compiled.partitioned or str(mlir.parse_module(program.code)).encode()
    a.program.format, a.program.format_size, a.program.code_size = c_text("mlir"), 4, len(text)
    if a.program.code:
        ffi.memmove(a.program.code, text, len(text))


@serves("Executable_GetCostAnalysis", "DeviceDescription_Attributes")
def _cost(a: Any) -> None:
    """As in XLA, a loop's body counts once."""
    program = program_of(a)
    each = [x.program for x in program.compiled.executables]
    fragments = [x.fragment(launch) for x in each for launch in x.launches]
    figures = {
        "flops": sum(x.arithmetic for x in fragments),
        "bytes accessed": sum(x.traffic for x in fragments),
        "launches": len(fragments),
    }
    rows = [
        (ffi.sizeof("NamedValue"), ffi.NULL, c_text(name), len(name), FLOAT, {"real": value}, 1)
        for name, value in figures.items()
    ]
    a.count, a.items = len(rows), program.lent.setdefault("cost", ffi.new("NamedValue[]", rows))


@serves("Executable_GetCompiledMemoryStats")
def _memory(a: Any) -> None:
    """A donated argument is kept until its call is judged, so no result shares its memory."""
    program = program_of(a)
    executables = program.compiled.executables
    first = ffi.offsetof("Executable_GetCompiledMemoryStats_Args", "code")
    ffi.buffer(a, a.struct_size)[first:] = bytes(a.struct_size - first)
    a.code = sum(len(x.source) for x in {k for each in executables for k in each.kernels} if x)
    a.arguments = sum(x.nbytes for each in executables[:1] for x in each.program.parameters)
    a.results = sum(x.bytes for x in program.types.buffers)
    a.scratch = max((sum(x.program.scratch) for x in executables), default=0)
    a.peak = a.arguments + a.results + a.scratch


@serves("Executable_Serialize", "Owned")
def _serialise(a: Any) -> None:
    program = program_of(a)
    code, options = program.code, program.options
    if jax_private.CALLBACK.encode() in code:
        raise UnsupportedError(
            f"{program.compiled.name} cannot be serialised, since its Python callbacks exist only in "
            "this process."
        )
    if "serialised" not in program.lent:
        header = HEADER.pack(MAGIC, FORMAT_VERSION, len(code), len(options))
        program.lent["serialised"] = ffi.from_buffer(header + code + options)
    a.items, a.count = program.lent["serialised"], len(program.lent["serialised"])
    a.owner, a.release = ffi.NULL, ffi.addressof(lib, "release_nothing")


@serves("Executable_DeserializeAndLoad")
def _deserialise(a: Any) -> None:
    content = ffi.unpack(a.content, a.size)
    magic, version, code_size, options_size = HEADER.unpack_from(content.ljust(HEADER.size))
    if magic != MAGIC or len(content) != HEADER.size + code_size + options_size:
        raise GinghamError(
            "This is not a whole executable of gingham's. Compile the function again."
        )
    if version > FORMAT_VERSION:
        raise GinghamError("A later gingham wrote this executable. Update, or compile it again.")
    code, options = content[HEADER.size :][:code_size], content[HEADER.size + code_size :]
    a.executable = load(code, ffi.unpack(a.options, a.options_size) if a.options else options)


when_interrupted("Executable_DeserializeAndLoad", give_up_compiling)
