"""PJRT's executables: compiling a module, describing it and calling it."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any

from gingham.base import jax_private
from gingham.base.errors import GinghamError, UnsupportedError
from gingham.engine import local
from gingham.graph.stablehlo import mlir
from gingham.pjrt.api import ffi, lib, serves, when_interrupted
from gingham.pjrt.handles import DELETED, DEVICES, READY, Shapes, answer, c_text, handles

# JAX makes a client for every platform, used or not. The compiler is imported only once it is.
if TYPE_CHECKING:
    from gingham.graph.stablehlo.importer import Module
    from gingham.runtime.memory import Allocation

    Run = Callable[[list[list[Allocation]]], list[list[Allocation]]]
    """Takes and gives a list for each of this process's devices."""


class Program:
    def __init__(self, module: Module, devices: Sequence[int], run: Run, text: bytes = b"") -> None:
        """`text` is the partitioned module, from which JAX learns how the results are sharded."""
        self.devices, self.run, self.text = devices, run, text
        self.own = [x for x in devices if x in local.job.own]
        self.logical_ids = ffi.new("LogicalId[]", [(0, devices.index(x)) for x in self.own])
        self.name = ffi.new("char[]", module.name.encode())
        self.types = Shapes(module.result_types, 0)
        self.results = [Shapes(module.result_types, device) for device in self.own]
        self.arguments = len(module.graph.parameters) - (len(devices) > 1)
        self.donated = ffi.new("int64_t[]", module.donated)
        count = max(self.types.count, self.arguments)
        self.memory_kinds = ffi.new("char *[]", [c_text("device")] * count)
        self.memory_kind_sizes = ffi.new("size_t[]", [len("device")] * count)


def _program(a: Any) -> Program:
    program: Program = handles.objects[ffi.cast("Executable *", a.self).handle]
    return program


@serves("Client_Compile")
def _compile(a: Any) -> None:
    module = mlir.parse_module(ffi.unpack(a.program.code, a.program.code_size))
    options = ffi.unpack(a.options, a.options_size)
    devices = jax_private.assigned_devices(options) if len(local.job.owners) > 1 else [0]
    handles.collect()
    program = (
        _spanning(module, options, devices) if len(devices) > 1 else _single(module, devices[0])
    )
    a.executable = lib.new_executable(handles.add([program]))


def _single(source: Any, device: int) -> Program:
    from gingham.graph.stablehlo.importer import import_module

    engine = local.engine_of(device)
    module = import_module(source, engine.device.settings.host == "allow")
    executable = engine.compile(module.graph, module.name)
    engine.watcher.compiled(executable, module.graph, source, range(len(module.result_types)))
    engine.report.on_host.update(module.on_host)
    return Program(module, [device], lambda arguments: [engine.call(executable, arguments[0])])


def _spanning(source: Any, options: bytes, devices: list[int]) -> Program:
    from gingham.engine.spanning import Spanning
    from gingham.graph.stablehlo.importer import donated_arguments, import_module
    from gingham.graph.stablehlo.partitioning import partition

    engine, donated = local.engine(), donated_arguments(source)
    split = partition(source, options)
    module = import_module(split.module, engine.device.settings.host == "allow", len(devices))
    module = dataclasses.replace(module, donated=donated)
    engine.report.on_host.update(module.on_host)
    replicated = split.replicated_arguments, split.replicated_results
    spanning = Spanning(module.graph, module.name, devices, *replicated)
    return Program(module, devices, spanning.call, str(split.module).encode())


@serves("LoadedExecutable_Execute")
def _execute(a: Any) -> None:
    handles.collect()
    program, count, objects = _program(a), a.argument_count, handles.objects
    if count != program.arguments:
        raise GinghamError(f"The program takes {program.arguments} arguments, but got {count}.")
    given, arguments, own = ffi.new("int64_t[]", count), [], range(len(program.own))
    for place in own:
        if not lib.read_handles(a.arguments[place], count, given):
            raise GinghamError(DELETED)
        arguments.append([objects[x] for x in ffi.unpack(given, count)])
    results = program.run(arguments) if arguments else []
    donated = program.donated
    if len(donated) and a.options.kept_count:
        donated = sorted(set(donated) - set(ffi.unpack(a.options.kept, a.options.kept_count)))
    for place in own:
        program.results[place].make(results[place][: program.types.count], a.results[place])
        lib.delete_buffers(a.arguments[place], donated, len(donated))
        if a.done:
            a.done[place] = READY


def _give_up_executing(a: Any, interruption: BaseException) -> None:
    """Nothing is donated. The program never sees these results, unless the interruption gets lost."""
    from gingham.runtime.memory import Allocation

    program = _program(a)
    for place, shapes in enumerate(program.results):
        shapes.make([Allocation(None, 0, interruption)] * shapes.count, a.results[place])
        if a.done:
            a.done[place] = READY


def _give_up_compiling(*_: object) -> None:
    raise GinghamError("Interrupted.")


when_interrupted("LoadedExecutable_Execute", _give_up_executing)
when_interrupted("Client_Compile", _give_up_compiling)


@serves("Executable_OptimizedProgram")
def _partitioned_text(a: Any) -> None:
    if not (text := _program(a).text):
        raise UnsupportedError("gingham has no HLO. Set GINGHAM_DUMP to see its kernels.")
    a.program.format, a.program.format_size, a.program.code_size = c_text("mlir"), 4, len(text)
    if a.program.code:
        ffi.memmove(a.program.code, text, len(text))


@serves("LoadedExecutable_GetExecutable", "Pointer")
def _share_executable(a: Any) -> None:
    a.value = lib.new_executable(handles.add([_program(a)]))


@serves("Executable_OutputDimensions", "Ragged")
def _output_dimensions(a: Any) -> None:
    results = _program(a).types
    a.count, a.items, a.sizes = results.count, results.dims, results.ranks


@serves("Executable_OutputMemoryKinds", "Ragged")
def _output_memory_kinds(a: Any) -> None:
    program = _program(a)
    a.count, a.items, a.sizes = (
        program.types.count,
        program.memory_kinds,
        program.memory_kind_sizes,
    )


@serves("Executable_ParameterMemoryKinds", "Ragged")
def _parameter_memory_kinds(a: Any) -> None:
    program = _program(a)
    a.count, a.items, a.sizes = (
        program.arguments,
        program.memory_kinds,
        program.memory_kind_sizes,
    )


answer("Bool", {"LoadedExecutable_IsDeleted": lambda _: False})
answer("Size", {
    "Executable_NumReplicas": lambda _: 1,
    "Executable_NumPartitions": lambda a: len(_program(a).devices),
    "Executable_NumOutputs": lambda a: _program(a).types.count,
    "Executable_SizeOfGeneratedCodeInBytes": lambda _: 0,
})  # fmt: skip
answer("List", {
    "Executable_Name": lambda a: (_program(a).name, len(_program(a).name) - 1),
    "Executable_OutputElementTypes": lambda a: (_program(a).types.codes, _program(a).types.count),
    "LoadedExecutable_AddressableDevices": lambda a: DEVICES.list_of(*_program(a).own),
    "LoadedExecutable_AddressableDeviceLogicalIds": lambda a: (_program(a).logical_ids, len(_program(a).own)),
})  # fmt: skip
