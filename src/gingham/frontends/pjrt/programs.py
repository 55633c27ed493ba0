"""PJRT's executables: compiling a module, describing it and calling it."""

from typing import Any

from gingham.base.errors import GinghamError
from gingham.engine import local
from gingham.frontends.pjrt.api import ffi, lib, serves, when_interrupted
from gingham.frontends.pjrt.handles import DELETED, DEVICES, READY, Shapes, answer, c_text, handles


class LoadedProgram:
    """A compiled module, with its description in the forms that C wants."""

    def __init__(self, code: bytes, options: bytes) -> None:
        # JAX makes a client for every platform, used or not. The compiler is imported only once it is.
        from gingham.frontends.pjrt.compiling import compile_module

        self.code, self.options = code, options
        self.compiled = compiled = compile_module(code, options)
        self.devices, self.run, self.arguments = compiled.devices, compiled.run, compiled.arguments
        self.own = [x for x in self.devices if x in local.job.own]
        self.logical_ids = ffi.new("LogicalId[]", [(0, self.devices.index(x)) for x in self.own])
        self.name = ffi.new("char[]", compiled.name.encode())
        self.types = Shapes(compiled.result_types, 0)
        self.results = [Shapes(compiled.result_types, device) for device in self.own]
        self.donated = donated = ffi.new("int64_t[]", compiled.donated)
        self.outcomes = [
            ffi.new("Outcome *", (x.buffers, x.count, donated, len(donated))) for x in self.results
        ]
        self.given = ffi.typeof(f"int64_t[{max(self.arguments, 1)}]")
        count = max(self.types.count, self.arguments)
        self.memory_kinds = ffi.new("char *[]", [c_text("device")] * count)
        self.memory_kind_sizes = ffi.new("size_t[]", [len("device")] * count)
        self.lent: dict[str, Any] = {}
        """Memory that JAX has been pointed to."""

    def new_handle(self) -> Any:
        return lib.new_executable((handles.add([self]), len(self.devices), self.types.count))


def program_of(a: Any) -> LoadedProgram:
    program: LoadedProgram = handles.objects[ffi.cast("Executable *", a.self).handle]
    return program


def load(code: bytes, options: bytes) -> Any:
    handles.collect()
    return LoadedProgram(code, options).new_handle()


@serves("Client_Compile")
def _compile(a: Any) -> None:
    code = ffi.unpack(a.program.code, a.program.code_size)
    a.executable = load(code, ffi.unpack(a.options, a.options_size))


@serves("LoadedExecutable_Execute")
def _execute(a: Any) -> None:
    objects, arguments = handles.objects, []
    program: LoadedProgram = objects[a.self.handle]
    count, given = program.arguments, ffi.new(program.given)
    for place in range(len(program.own)):
        if obstacle := lib.start_call(a, place, count, given):
            _deal_with(obstacle, count, a)
        arguments.append([*map(objects.__getitem__, ffi.unpack(given, count))])
    for place, results in enumerate(program.run(arguments) if arguments else ()):
        first = handles.add(results[: program.types.count])
        lib.end_call(a, place, program.outcomes[place], first)


def _deal_with(obstacle: int, count: int, a: Any) -> None:
    if obstacle == lib.WRONG_COUNT:
        raise GinghamError(f"The program takes {count} arguments, but got {a.argument_count}.")
    if obstacle == lib.DELETED:
        raise GinghamError(DELETED)
    handles.collect()


def _give_up_executing(a: Any, interruption: BaseException) -> None:
    """Nothing is donated. The program never sees these results, unless the interruption gets lost."""
    from gingham.runtime.memory import Allocation

    program = program_of(a)
    for place, shapes in enumerate(program.results):
        shapes.make([Allocation(None, 0, interruption)] * shapes.count, a.results[place])
        if a.done:
            a.done[place] = READY


def give_up_compiling(*_: object) -> None:
    raise GinghamError("Interrupted.")


when_interrupted("LoadedExecutable_Execute", _give_up_executing)
when_interrupted("Client_Compile", give_up_compiling)


@serves("LoadedExecutable_GetExecutable", "Pointer")
def _share_executable(a: Any) -> None:
    a.value = program_of(a).new_handle()


@serves("Executable_OutputDimensions", "Ragged")
def _output_dimensions(a: Any) -> None:
    results = program_of(a).types
    a.count, a.items, a.sizes = results.count, results.dims, results.ranks


@serves("Executable_OutputMemoryKinds", "Ragged")
def _output_memory_kinds(a: Any) -> None:
    program = program_of(a)
    a.count = program.types.count
    a.items = program.memory_kinds
    a.sizes = program.memory_kind_sizes


@serves("Executable_ParameterMemoryKinds", "Ragged")
def _parameter_memory_kinds(a: Any) -> None:
    program = program_of(a)
    a.count, a.items, a.sizes = (program.arguments, program.memory_kinds, program.memory_kind_sizes)


answer("Bool", {"LoadedExecutable_IsDeleted": lambda _: False})
answer("Size", {"Executable_SizeOfGeneratedCodeInBytes": lambda _: 0})
answer("List", {
    "Executable_Name": lambda a: (program_of(a).name, len(program_of(a).name) - 1),
    "Executable_OutputElementTypes": lambda a: (program_of(a).types.codes, program_of(a).types.count),
    "LoadedExecutable_AddressableDevices": lambda a: DEVICES.list_of(*program_of(a).own),
    "LoadedExecutable_AddressableDeviceLogicalIds": lambda a: (ids := program_of(a).logical_ids, len(ids)),
})  # fmt: skip
