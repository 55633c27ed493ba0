"""Walks a StableHLO module, inlining its functions, and builds one graph."""

import functools
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

from gingham.base.dtypes import BOOL, U32
from gingham.base.errors import NotOnDeviceError, UnsupportedError
from gingham.base.messages import say_once
from gingham.frontends.stablehlo import host_calls, mlir
from gingham.frontends.stablehlo.complex_rules import COMPLEX_RULES, EITHER_KIND
from gingham.frontends.stablehlo.rules import RULES, Operation, Rule
from gingham.graph.location import Location, argument_of, current_location
from gingham.graph.lowering.complex import (
    Complex,
    Number,
    from_parts,
    from_stored,
    is_complex,
    parts,
    stored_type,
    to_stored,
)
from gingham.graph.nodes import Graph, Node, Parameter
from gingham.graph.tensor import Function, Tensor, scalar
from gingham.runtime.report import Report

CALLEES = {"func.call": "callee", "stablehlo.composite": "decomposition"}
CONTROL = ("while", "case", "if")
MAY_MAKE_COMPLEX = ("complex", "convert", "iota", "fft", "case", "if", "dot", "dot_general")
Values = dict[Any, Any]
"""A `Number` for each, or a tuple of them."""
Locate = Callable[[str, Any, Location], Location]


@dataclass(frozen=True)
class Signature:
    """What a front end must know of a module, even when its program comes from the cache."""

    result_types: list[mlir.TensorType]
    donated: list[int]
    """The arguments that the caller gives up."""
    on_host: set[str]
    notices: list[str]

    def announce(self, report: Report) -> None:
        report.on_host.update(self.on_host)
        for notice in self.notices:
            say_once(notice)


@dataclass(frozen=True)
class ImportedModule:
    name: str
    graph: Graph
    """After the module's own results it may have one more, which keeps its side effects alive."""
    signature: Signature


class _LocatedError(UnsupportedError):
    """Already names its operation, so enclosing ones leave it alone."""


def import_module(
    module: Any, allow_host: bool = True, devices: int = 1, locate: Locate = Location
) -> ImportedModule:
    """On several devices, the graph has one more parameter: the number of the device."""
    functions = mlir.functions(module)
    main, here = functions["main"], current_location()
    entry = main.regions[0].blocks[0]
    try:
        types = mlir.argument_types(module)
    except UnsupportedError as error:
        raise UnsupportedError(f"Cannot run the {here}: {error}.") from None
    parameters, arguments = [], []
    for number, (shape, dtype) in enumerate(types):
        stored_shape, stored = stored_type(shape, dtype)
        named = argument_of(here, number, entry.arguments[number].location, stored_shape)
        parameters.append(Node(Parameter(number), (), stored, math.prod(stored_shape), named))
        arguments.append(from_stored(Tensor(parameters[-1], stored_shape), dtype))
    device_number = scalar(0, U32)
    if devices > 1:
        parameters.append(Node(Parameter(len(parameters)), (), U32, 1, here))
        device_number = Tensor(parameters[-1], ())
    importer = _ModuleImporter(functions, allow_host, devices, device_number, locate)
    results = importer.run(entry, {}, here, arguments)
    roots = [to_stored(x).node for x in results]
    roots += [] if importer.order.node.is_literal else [importer.order.node]
    _stamp(list(roots), here)
    attributes = module.operation.attributes
    name = attributes["sym_name"].value if "sym_name" in attributes else "main"
    result_types, donated = [(x.shape, x.dtype) for x in results], donated_arguments(module)
    signature = Signature(result_types, donated, importer.on_host, importer.notices)
    return ImportedModule(name, Graph(parameters, roots), signature)


def donated_arguments(module: Any) -> list[int]:
    main = mlir.functions(module)["main"]
    marks = main.attributes["arg_attrs"] if "arg_attrs" in main.attributes else []
    return [n for n, m in enumerate(marks) if "tf.aliasing_output" in m or "jax.buffer_donor" in m]


class _ModuleImporter:
    def __init__(
        self,
        functions: dict[str, Any],
        allow_host: bool,
        devices: int,
        device_number: Tensor,
        locate: Locate,
    ) -> None:
        self.functions, self.allow_host = functions, allow_host
        self.devices, self.device_number, self.locate = devices, device_number, locate
        self.on_host: set[str] = set()
        self.notices: list[str] = []
        self.order = scalar(False, BOOL)
        """Each side effect takes this value and makes the next, so none is dropped or reordered."""

    def run(
        self, block: Any, values: Values, caller: Location, arguments: Sequence[Number]
    ) -> Sequence[Number]:
        """The block's results. `values` holds those of the enclosing blocks, and gains its own."""
        values.update(zip(block.arguments, arguments, strict=True))
        *body, terminator = (view.operation for view in block.operations)
        for op in body:
            operands = [values[operand] for operand in op.operands]
            if op.name == "stablehlo.tuple":
                values[op.result] = tuple(operands)
            elif op.name == "stablehlo.get_tuple_element":
                values[op.result] = operands[0][op.attributes["index"].value]
            elif mlir.gives_tuple(op):
                values[op.result] = tuple(self._lower(op, operands, values, caller))
            else:
                results = self._lower(op, operands, values, caller)
                values.update(zip(op.results, results, strict=True))
        return [values[operand] for operand in terminator.operands]

    def _callee(self, op: Any) -> Any:
        return self._body(op.attributes[CALLEES[op.name]].value)

    def _body(self, function: str) -> Any:
        return self.functions[function].regions[0].blocks[0]

    def _lower(
        self, op: Any, operands: list[Number], values: Values, caller: Location
    ) -> Sequence[Number]:
        name = op.name.removeprefix("stablehlo.")
        if name == "composite" and op.attributes["name"].value in RULES:
            name = op.attributes["name"].value
        elif op.name in CALLEES:
            return self.run(
                self._callee(op), {}, self.locate("call", op.location, caller), operands
            )
        location = self.locate(name, op.location, caller)
        regions = [self._region(region.blocks[0], values, caller) for region in op.regions]
        regions += [self._region(self._body(x), {}, caller) for x in mlir.called_computations(op)]
        try:
            try:
                rule = _rule_for(location.op, op, operands)
                if location.op in CONTROL and self._has_effects(op):
                    lowered = self._in_order(Operation(op, regions), operands)
                else:
                    operation = Operation(op, regions, False, self.devices, self.device_number)
                    lowered = rule(operation, *operands)
            except NotOnDeviceError:
                lowered = self._on_host(op, operands, location)
        except _LocatedError:
            raise
        except UnsupportedError as error:
            raise _LocatedError(f"Cannot run {location}: {error}.") from None
        results = [lowered] if isinstance(lowered, Tensor | Complex) else lowered
        _stamp([x.node for x in (*parts(results), self.order)], location)
        return results

    def _region(self, block: Any, values: Values, caller: Location) -> Function:
        """As a function of real tensors, two for each complex value."""

        def function(*tensors: Tensor) -> list[Tensor]:
            arguments = from_parts(tensors, (mlir.tensor_type(x)[1] for x in block.arguments))
            return parts(self.run(block, values, caller, arguments))

        return function

    def _has_effects(self, op: Any) -> bool:
        blocks = [self._callee(op)] if op.name in CALLEES else [r.blocks[0] for r in op.regions]
        inner = (view.operation for block in blocks for view in block.operations)
        return host_calls.has_effect(op) or any(map(self._has_effects, inner))

    def _in_order(self, op: Operation, operands: list[Number]) -> list[Number]:
        """A loop or a branch that also takes and makes `order`."""
        before, is_loop = self.order, op.raw.name.endswith("while")

        def threaded(region: Function, *arguments: Tensor) -> list[Tensor]:
            *arguments_, self.order = arguments if is_loop else (before,)
            return [*region(*arguments_), self.order]

        regions: list[Function] = [functools.partial(threaded, region) for region in op.regions]
        rule = RULES[op.raw.name.removeprefix("stablehlo.")]
        *results, self.order = rule(
            Operation(op.raw, regions), *parts(operands), *[before] * is_loop
        )
        return from_parts(results, (dtype for _, dtype in op.types))

    def _on_host(self, op: Any, operands: list[Number], location: Location) -> list[Number]:
        function, types = host_calls.function_for(op, self.functions), Operation(op, []).types
        if not host_calls.is_expected(op):
            if not self.allow_host:
                raise UnsupportedError(
                    "gingham has no kernel for it. Set GINGHAM_HOST=allow to run it on JAX's CPU"
                )
            what = host_calls.target_of(op) or location
            self.notices.append(f"there is no kernel for {what}, so it runs on JAX's CPU.")
        if not host_calls.is_callback(op):
            self.on_host.add(host_calls.target_of(op) or location.op)
        if not host_calls.has_effect(op):
            return host_calls.call(function, operands, types)
        in_order = functools.partial(host_calls.in_order, function)
        *results, order = host_calls.call(in_order, [*operands, self.order], [*types, ((), BOOL)])
        (self.order,) = parts([order])
        return results


def _rule_for(name: str, op: Any, operands: Sequence[Number]) -> Rule:
    complex_result = name in MAY_MAKE_COMPLEX and any(
        is_complex(mlir.tensor_type(x)[1]) for x in op.results
    )
    is_real = not complex_result and all(isinstance(x, Tensor) for x in operands)
    if rule := EITHER_KIND.get(name) or (RULES if is_real else COMPLEX_RULES).get(name):
        return rule
    raise NotOnDeviceError


def _stamp(unmarked: list[Node], location: Location) -> None:
    """Gives a location to the nodes that a rule has just made, so that lowerings need not."""
    while unmarked:
        node = unmarked.pop()
        if node.location is None:
            node.location = location
            unmarked += node.operands
            for region in node.regions:
                unmarked += region.results
