"""An operator's schema, and the signature of one call of it.

A call has three parts. Its **cells** are the storages that it uses. Its **numbers** are whatever may change
without a new program: scalars, and each tensor's offset. The **signature** is all the rest, as a tuple
that can be hashed. For `x.add(y, alpha=0.1)` they are

    cells      x's, y's
    numbers    0, 0, 0.1
    signature  add.Tensor, the default dtype, (x's layout, y's layout), (("alpha", float),)
"""

import enum
import functools
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import torch

from gingham.frontends.pytorch import private
from gingham.frontends.pytorch.private import Overload
from gingham.frontends.pytorch.rules import table
from gingham.frontends.pytorch.storage import Cell, Layout, cell_of
from gingham.graph.sizes import SMALLEST

Signature = tuple["Operator", object, tuple[Any, ...], tuple[tuple[str, Any], ...]]
Describer = Callable[[Any, list[Cell], list[Any]], Any]
PARALLEL = "_foreach_", "_amp_foreach_", "_fused_adam", "_fused_sgd", "_fused_adagrad", "fused_adam"
PRECISIONS = {
    **dict.fromkeys(("convolution", "_convolution", "convolution_backward"), "conv"),
    **dict.fromkeys(("mm", "bmm", "addmm", "baddbmm"), "matmul"),
}


def setting_for(name: str) -> Callable[[], object]:
    """It gives the one of torch's settings that an operator heeds."""
    kind = PRECISIONS.get(name.removeprefix("aten::"))
    return private.precisions[kind] if kind else torch.get_default_dtype


class Mark(enum.Enum):
    HOST_ARRAY = enum.auto()
    """A tensor on another device, which is more than a scalar."""


def _plain(x: Any, _: object, __: object) -> Any:
    return tuple(x) if type(x) is list else x


def _padding(amounts: Sequence[int], _: object, __: object) -> tuple[tuple[int, int], ...]:
    """Each as the difference of two sizes, so that 0, 1 and negative amounts all have one form."""
    return tuple([(SMALLEST + max(n, 0), SMALLEST + max(-n, 0)) for n in amounts])


def _ignored(*_: object) -> None:
    return None


def _fixed(x: Any, *_: object) -> Any:
    """1, 1.0 and True are equal, and give results of three types."""
    return None if x is None else (type(x), x)


def _number(x: Any, _: list[Cell], numbers: list[Any]) -> Any:
    if x is None:
        return None
    numbers.append(x)
    return type(x)


def _either(fixed: frozenset[float], x: Any, cells: list[Cell], numbers: list[Any]) -> Any:
    return _fixed(x) if x in fixed else _number(x, cells, numbers)


def _tensor(x: Any, cells: list[Cell], numbers: list[Any]) -> Any:
    if not isinstance(x, torch.Tensor):
        return _number(x, cells, numbers)
    try:
        cell = x.untyped_storage().cell
    except (AttributeError, NotImplementedError):  # A sparse tensor has no storage.
        if x.device.type == private.NAME and x.layout == torch.strided:
            cell_of(x)
        if x.dim() or not x.is_cpu:
            return Mark.HOST_ARRAY
        numbers.append(x.item())
        return x.dtype
    cells.append(cell)
    numbers.append(x.storage_offset())
    dtype = x.dtype
    return x.shape, x.stride(), dtype, cell.nbytes, dtype.is_complex and x.is_conj(), x.is_neg()


def _each(describe: Describer, xs: Any, cells: list[Cell], numbers: list[Any]) -> Any:
    return tuple([describe(x, cells, numbers) for x in xs])


class SchemaArgument:
    def __init__(self, raw: Any, fixed: frozenset[float] | None) -> None:
        """Its values that are compiled in, if it is a scalar. None is all."""
        kind = str(raw.type)
        self.name: str = raw.name
        self.default = raw.default_value
        self.is_written = bool(raw.alias_info and raw.alias_info.is_write)
        self.is_out: bool = raw.is_out
        self.is_positional = not raw.kwarg_only
        self.kind, self.is_list = kind, kind.startswith("List")
        self.item: Describer = _plain
        if "Tensor" in kind:
            self.item = _tensor
        elif "number" in kind or kind in ("float", "Optional[float]"):
            self.item = _fixed if fixed is None else _number
            self.item = functools.partial(_either, fixed) if fixed else self.item
        elif kind in ("int", "List[int]") and fixed is not None:
            self.item = _number
        elif "Generator" in kind:
            self.item = _ignored
        elif self.name == "pad" and kind == "List[int]":
            self.item = _padding
        is_many = self.is_list and self.item not in (_plain, _padding)
        self.describe: Describer = functools.partial(_each, self.item) if is_many else self.item

    def rebuild(
        self, part: Any, tensor: Callable[[Layout, str], Any], number: Callable[[Any], Any]
    ) -> Any:
        def item(x: Any) -> Any:
            if isinstance(x, tuple):
                return x[1] if len(x) == 2 else tensor(Layout(tuple(x[0]), *x[1:]), self.name)
            return None if x is None else number(x)

        if self.item is _padding:
            return [added - removed for added, removed in part]
        if self.item is _plain:
            return list(part) if isinstance(part, tuple) else part
        return list(map(item, part)) if self.is_list else item(part)


class Operator:
    def __init__(self, overload: Overload) -> None:
        schema = private.schema_of(overload)
        self.overload, self.schema = overload, schema
        self.name: str = schema.name.partition("::")[2]
        self.full_name: str = overload.name()
        self.setting = setting_for(self.full_name)
        self.is_aten: bool = schema.name.startswith("aten::")
        self.is_in_place = self.name.endswith("_") and not self.name.endswith("__")
        has_outs = any(x.is_out for x in schema.arguments)
        is_known = self.is_aten or schema.name.startswith(f"{private.NAME}::")
        self.rule = table.find(self.name, schema.overload_name) if is_known else None
        self.rule = None if has_outs else self.rule
        fixed = self.rule.fixed_values if self.rule else lambda _: None
        self.arguments = [SchemaArgument(x, fixed(n)) for n, x in enumerate(schema.arguments)]
        self.outs = [x.name for x in self.arguments if x.is_out]
        self.is_parallel = self.name.startswith(PARALLEL)
        """It does the same for each place in its lists of tensors."""
        self.written_lists = [n for n, x in enumerate(self.arguments) if x.is_written and x.is_list]
        self.returns = bool(schema.returns)
        self.generator = next(
            (n for n, x in enumerate(self.arguments) if "Generator" in x.kind), None
        )
        has_settings = bool(self.rule and self.rule.has_settings)
        kinds = (int, float) if has_settings else (int,)
        moving = (
            n + 1
            for n, x in enumerate(self.arguments)
            if x.item is _number and type(x.default) in kinds and x.is_positional
        )
        self._defaults = [x.default for x in self.arguments[: max(moving, default=0)]]
        """Torch leaves out a number that has its default, which would make that value another program."""
        self._describers = [x.describe for x in self.arguments]
        self._named = {x.name: x for x in self.arguments}

    def __repr__(self) -> str:
        return str(self.overload)

    @functools.cached_property
    def functional(self) -> Overload | None:
        """The overload that returns what this one writes in place, or to its `out`."""
        wanted = [(x.name, x.kind) for x in self.arguments if not x.is_out]
        packet = getattr(torch.ops.aten, self.name.removesuffix("_" * self.is_in_place), None)
        for variant in packet.overloads() if packet and self.is_aten else ():
            schema = private.schema_of(overload := getattr(packet, variant))
            if not schema.is_mutable and wanted == [
                (x.name, str(x.type)) for x in schema.arguments
            ]:
                return overload
        return None

    def signature(
        self,
        arguments: Sequence[Any],
        options: Mapping[str, Any],
        cells: list[Cell],
        numbers: list[Any],
    ) -> Signature:
        """Adds to `cells` and `numbers`."""
        if len(arguments) < len(self._defaults):
            arguments = [*arguments, *self._defaults[len(arguments) :]]
        given, describers = [], self._describers
        for n, x in enumerate(arguments):  # Quicker than a comprehension over `zip`.
            given.append(describers[n](x, cells, numbers))
        if not options:
            return self, self.setting(), tuple(given), ()
        named = [(k, self._named[k].describe(x, cells, numbers)) for k, x in options.items()]
        return self, self.setting(), tuple(given), tuple(named)

    def call_of(
        self,
        signature: Signature,
        tensor: Callable[[Layout, str], Any],
        number: Callable[[Any], Any],
    ) -> tuple[list[Any], dict[str, Any]]:
        """The reverse of `signature`. It asks for tensors and numbers in the order that they were added.

        `tensor` is also told the argument's name, and `number` its Python type, or its dtype if it was a
        tensor on the CPU.
        """
        _, _, given, named = signature
        pairs = zip(self.arguments, given, strict=False)
        arguments = [argument.rebuild(part, tensor, number) for argument, part in pairs]
        return arguments, {k: self._named[k].rebuild(part, tensor, number) for k, part in named}

    def in_order(self, arguments: Sequence[Any], options: Mapping[str, Any]) -> list[Any]:
        """All its arguments, with defaults for those that were left out."""
        rest = self.arguments[len(arguments) :]
        return [*arguments, *(options.get(x.name, x.default) for x in rest)]

    def written(self, arguments: Sequence[Any], options: Mapping[str, Any]) -> Iterator[Any]:
        """The tensors that its schema says it writes."""
        for argument, x in zip(self.arguments, self.in_order(arguments, options), strict=True):
            if argument.is_written and x is not None:
                yield from x if argument.is_list else [x]


@functools.cache
def operator_named(name: str) -> Operator:
    return Operator(private.overload_named(name))
