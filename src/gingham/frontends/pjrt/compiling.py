"""From the module that JAX hands over to something that can be called."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

from gingham.engine import local
from gingham.engine.engine import Engine
from gingham.engine.multi_device import MultiDeviceProgram
from gingham.frontends import jax_private
from gingham.frontends.stablehlo import mlir
from gingham.frontends.stablehlo.importer import Signature, donated_arguments, import_module
from gingham.frontends.stablehlo.partitioning import partition
from gingham.runtime.executable import Executable
from gingham.runtime.memory import Allocation
from gingham.runtime.planning import compile_graph
from gingham.runtime.program import Program


@dataclass(frozen=True)
class CompiledModule:
    name: str
    devices: Sequence[int]
    arguments: int
    result_types: Sequence[mlir.TensorType]
    donated: Sequence[int]
    run: Callable[[list[list[Allocation]]], list[list[Allocation]]]
    """Takes and gives a list for each of this process's devices."""
    executables: Sequence[Executable]
    """What one device runs."""
    partitioned: bytes = b""
    """The module for each of several devices, from which JAX learns how the results are sharded."""


def compile_module(code: bytes, options: bytes) -> CompiledModule:
    devices = jax_private.assigned_devices(options) if len(local.job.owners) > 1 else [0]
    if len(devices) > 1:
        return _for_several(mlir.parse_module(code), options, devices)
    engine = local.engine_of(devices[0])
    executable, signature = _for_one(engine, code)
    signature.announce(engine.report)
    return CompiledModule(
        executable.name,
        devices,
        len(executable.program.parameters),
        signature.result_types,
        signature.donated,
        lambda arguments: [engine.call(executable, arguments[0])],
        [executable],
    )


def _for_one(engine: Engine, code: bytes) -> tuple[Executable, Signature]:
    host = engine.device.settings.host
    if engine.observer.wants_graphs:
        module = import_module(source := mlir.parse_module(code), host == "allow")
        executable = engine.compile(module.graph, module.name)
        results = module.signature.result_types
        engine.observer.compiled(executable, module.graph, source, range(len(results)))
        return executable, module.signature

    def compile_() -> tuple[Program, Signature]:
        module = import_module(mlir.parse_module(code), host == "allow")
        return compile_graph(module.graph, module.name, engine.device.info.target), module.signature

    program, signature = engine.programs.get(host.encode() + code, compile_)
    return engine.load(program), signature


def _for_several(source: Any, options: bytes, devices: list[int]) -> CompiledModule:
    engine, donated = local.engine(), donated_arguments(source)
    split = partition(source, options)
    module = import_module(split.module, engine.device.settings.host == "allow", len(devices))
    module.signature.announce(engine.report)
    replicated = split.replicated_arguments, split.replicated_results
    program = MultiDeviceProgram(module.graph, module.name, devices, *replicated)
    first = min(program.engines, default=0)
    return CompiledModule(
        module.name,
        devices,
        len(module.graph.parameters) - 1,
        module.signature.result_types,
        donated,
        program.call,
        [x for (_, place), x in program.executables.items() if place == first],
        str(split.module).encode(),
    )
