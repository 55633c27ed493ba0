"""Keeps variables on the device between steps, and hands them back whenever TensorFlow looks."""

from __future__ import annotations

import threading
import weakref
from collections.abc import Iterable
from typing import TYPE_CHECKING, Any

import numpy as np

from gingham.base.dtypes import DType
from gingham.engine import local
from gingham.frontends.tensorflow import private
from gingham.frontends.tensorflow.flow import READERS
from gingham.frontends.tensorflow.private import Tensor, tf

if TYPE_CHECKING:
    from gingham.runtime.memory import Allocation

Type = tuple[tuple[int, ...], DType]
lock = threading.RLock()


class Resident:
    """The device's copy of a variable. It lives as long as any handle that gingham has seen."""

    def __init__(self) -> None:
        self.allocation: Allocation | None = None
        self.type: Type | None = None
        self.ahead = False
        """TensorFlow's own copy is out of date."""
        self.shared = False
        """An input pipeline may use it at any time, so it goes back after every step."""
        self.writes = 0

    def load(self, handle: Tensor) -> Allocation:
        if self.allocation is None:
            values = read(handle)
            self.allocation, self.type = local.engine().upload(values), (values.shape, values.dtype)
            local.engine().report.counts["variables copied"] += 1
        return self.allocation

    def store(self, allocation: Allocation, type_: Type) -> None:
        self.allocation, self.type, self.ahead = allocation, type_, True
        self.writes += 1

    def release(self, handle: Tensor, changes: bool) -> None:
        """Before TensorFlow uses the variable."""
        with lock:
            allocation, writes = self.allocation, self.writes
            if self.ahead and allocation and self.type:
                (shape, dtype), engine = self.type, local.engine()
                values = engine.fetch(allocation, dtype, int(np.prod(shape))).reshape(shape)
                self.ahead = False
                write(handle, values)
                engine.report.counts["variables copied"] += 1
            self.allocation, self.writes = None if changes else allocation, writes + changes


_by_name: weakref.WeakValueDictionary[str, Resident] = weakref.WeakValueDictionary()


def resident(handle: Tensor) -> Resident:
    if (found := getattr(handle, "_gingham_resident", None)) is None:
        with lock:
            name = private.resource_name(handle)
            found = handle._gingham_resident = _by_name.setdefault(name, Resident())
    return found


def distinct(handles: Iterable[Tensor]) -> list[Tensor]:
    """A function may be given one variable twice."""
    return list({resident(x): x for x in handles}.values())


def numbering(handles: Iterable[Tensor]) -> list[int]:
    """Where each is among the distinct ones."""
    numbers: dict[Resident, int] = {}
    return [numbers.setdefault(resident(x), len(numbers)) for x in handles]


def read(handle: Tensor) -> np.ndarray[Any, Any]:
    with private.eagerly():
        return np.asarray(
            tf.raw_ops.ReadVariableOp(resource=handle, dtype=private.value_type(handle))
        )


def write(handle: Tensor, values: Any) -> None:
    with private.eagerly():
        tf.raw_ops.AssignVariableOp(resource=handle, value=tf.constant(values))


def before_operation(op_type: str, inputs: Iterable[Any]) -> None:
    """TensorFlow is about to run this operation, or the function of this name, itself."""
    for given in inputs:
        kind = type(given)
        if kind is private.EagerTensor:
            if given.dtype is tf.resource:
                own = resident(given)
                own.shared |= "Dataset" in op_type
                own.release(given, changes=op_type not in READERS)
        elif kind is list or kind is tuple:
            if given and not isinstance(given[0], int | float):
                before_operation(op_type, given)
        elif isinstance(given, private.ResourceVariable):
            # TensorFlow reads it with no operation.
            before_operation("ReadVariableOp", [given.handle])
