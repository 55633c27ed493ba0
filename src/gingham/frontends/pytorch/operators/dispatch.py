"""The device's one kernel, which torch calls for every operator.

An operation takes the first of these ways that is open to it:

1. A handler, written with torch's own functions. Copies, random numbers and masks have these.
2. Its rule. It is then recorded.
3. Other operations: its form that does not write in place, or torch's decomposition of it.
4. Torch's CPU.
"""

from collections import Counter
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch.autograd.graph import increment_version

from gingham.frontends.pytorch import private
from gingham.frontends.pytorch.compiling.planner import plan_for
from gingham.frontends.pytorch.compiling.signatures import operator_named
from gingham.frontends.pytorch.operators.detours import (
    decomposition_of,
    in_turn,
    indirectly,
    into_outs,
)
from gingham.frontends.pytorch.operators.fallback import run_unknown
from gingham.frontends.pytorch.operators.handlers import HANDLERS, SETTLED_BY_FACTS
from gingham.frontends.pytorch.private import Tensor
from gingham.frontends.pytorch.recording.recorder import recorder
from gingham.frontends.pytorch.recording.repeats import in_front_of, in_front_of_view
from gingham.frontends.pytorch.recording.signals import holding
from gingham.frontends.pytorch.storage import Cell, Layout, cell_of, is_ours

LEFT_TO_TORCH = frozenset(
    """zeros ones full scalar_tensor empty_like zeros_like ones_like full_like new_empty new_zeros
    new_ones new_full new_empty_strided empty_permuted rand randn randint rand_like randn_like
    randint_like normal normal_functional stack repeat block_diag rot90 dist _euclidean_dist _trilinear
    slice_scatter select_scatter diagonal_scatter as_strided_scatter diagonal_backward
    masked_scatter_backward affine_grid_generator _pack_padded_sequence _unsafe_view unsafe_split
    unsafe_split_with_sizes _reshape_copy t_ transpose_ squeeze_ unsqueeze_ detach_ as_strided_ resize_as_
    lift is_same_size is_pinned sparse_dim dense_dim is_coalesced _linalg_check_errors _is_all_true
    _is_any_true _has_same_storage_numel _new_zeros_with_same_feature_meta _assert_tensor_metadata
    bartlett_window blackman_window hamming_window hann_window sparse_coo_tensor
    sparse_compressed_tensor""".split()
)
"""Torch has kernels for these that only call other operators."""
PLAIN_VIEWS = "view", "as_strided", "_reshape_alias"
"""Torch makes nearly all others from these."""
STRIDES_ONLY = (
    "set_.source_Storage",
    "set_.source_Storage_storage_offset",
    "set_.source_Tensor",
    "is_set_to",
)


def register(aten: torch.library.Library, everything: torch.library.Library) -> None:
    schemas = dict(private.operators())
    views = {
        schema.name
        for schema in schemas.values()
        if any(x.alias_info and not x.alias_info.is_write for x in schema.returns)
    }
    for name, schema in schemas.items():
        base, short = schema.name.removeprefix("aten::"), name.removeprefix("aten::")
        on_cpu = private.has_kernel(name, "CPU")
        if short in STRIDES_ONLY or (schema.name in views and on_cpu):
            kernel = private.cpu_kernel(private.overload_named(name))
            kernel = in_front_of_view(kernel, name) if short in PLAIN_VIEWS else kernel
            aten.impl(name, kernel, private.KEY)
        elif schema.name not in views and (
            on_cpu or not (base in LEFT_TO_TORCH or schema.name.removesuffix("_copy") in views)
        ):
            aten.impl(name, kernel_for(name), private.KEY)
    for key in (private.KEY, *private.OTHER_LAYOUT_KEYS):
        everything.fallback(run_unknown, key)


def kernel_for(name: str) -> Callable[..., Any]:
    short = name.partition("::")[2]
    handler = HANDLERS.get(short) or HANDLERS.get(f"{short.partition('.')[0]}.*")
    repeats = not handler or short in SETTLED_BY_FACTS

    @holding
    def kernel(*arguments: Any, **options: Any) -> Any:
        operator = operator_named(name)
        if operator.outs:
            return into_outs(operator, arguments, options)
        for place in operator.written_lists:  # Torch leaves the versions of these to the device.
            increment_version(arguments[place])
        if handler and (result := handler(*arguments, **options)) is not NotImplemented:
            return result
        if not (operator.rule or operator.is_in_place or decomposition_of(operator)):
            return indirectly(operator, None, arguments, options)  # Made-up values may be unsafe.
        cells: list[Cell] = []
        numbers: list[Any] = []
        plan = plan_for(operator, arguments, options, cells, numbers)
        if plan is None or plan.obstacle:
            return indirectly(operator, plan, arguments, options)
        if operator.written_lists and len(arguments[0]) > 1 and _share_storage(plan.writes, cells):
            return in_turn(operator, arguments, options)
        if operator.is_in_place and operator.returns and cells.count(cells[0]) > 1:
            _require_no_partial_overlap(*arguments)
        results = recorder.record(plan, cells, numbers, (arguments, options) if repeats else None)
        if not operator.returns:
            return None
        return arguments[0] if operator.is_in_place else plan.pack(results)

    return in_front_of(kernel, name)


def _share_storage(writes: Sequence[int], cells: Sequence[Cell]) -> bool:
    """A rule reads all its operands first, where torch goes through a list in turn."""
    if len(set(cells)) == len(cells):
        return False
    counts = Counter(cells)
    return any(counts[cells[x]] > 1 for x in writes)


def _require_no_partial_overlap(target: Tensor, *others: Any) -> None:
    """Torch's CPU tests this only for tensors without gaps."""

    def span(x: Tensor) -> range:
        is_dense = Layout.of(x).nbytes == x.nbytes and 0 not in x.stride()
        return range(x.data_ptr(), x.data_ptr() + x.nbytes * is_dense)

    for other in (x for x in others if is_ours(x) and cell_of(x) is cell_of(target)):
        ours, theirs = span(target), span(other)
        if ours != theirs and max(ours.start, theirs.start) < min(ours.stop, theirs.stop):
            raise RuntimeError(
                "unsupported operation: some elements of the input tensor and the written-to tensor "
                "refer to a single memory location. Please clone() the tensor before the operation."
            )
