"""TensorFlow's lists of arrays, which TensorArrays and the gradients of loops are made of.

To XLA a list is one buffer of a fixed length. That fits a TensorArray of a fixed size. A gradient's
list starts empty and takes one item in each trip, so it gets room for the most trips that there can
be, and its true length is kept beside it. Any other list that grows stays on the host.

Between segments, a list is TensorFlow's own. It enters and leaves the device as its stacked items.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from gingham.base.dtypes import Array
from gingham.frontends.tensorflow import loops, private
from gingham.frontends.tensorflow.private import Operation, Tensor, tf

CREATORS = ("EmptyTensorList", "TensorListReserve", "TensorListFromTensor")
"""These run beside their first user: a new list may have no shape yet, and so cannot be stacked."""
KEEP_LENGTH = ("Identity", "ZerosLike", "AddN")


@dataclass(frozen=True)
class Stack:
    """A list whose buffer may be longer than it. This is no tensor, so that an operation which
    would take the buffer for the list fails to trace, and is left to the host."""

    handle: Tensor
    length: Tensor


def grows_freely(op: Operation) -> bool:
    if op.type == "TensorListSetItem":
        return bool(op.get_attr("resize_if_index_out_of_bounds"))
    return op.type in loops.GROWTH and not loops.is_once_a_trip(op)


def length_of(handle: Tensor) -> Tensor:
    return tf.raw_ops.TensorListLength(input_handle=handle)


def as_stack(value: Tensor | Stack) -> Stack:
    return value if isinstance(value, Stack) else Stack(value, length_of(value))


def copy(op: Operation, inputs: Sequence[Any]) -> list[Any]:
    """As `private.copy`, among stacks."""
    stacks = [x for x in inputs if isinstance(x, Stack)]
    handles = [x.handle if isinstance(x, Stack) else x for x in inputs]
    if op.type == "EmptyTensorList":
        return [Stack(private.copy(op, inputs)[0], tf.constant(0))]
    if stacks and op.type == "IdentityN":
        return list(inputs)
    if stacks and op.type in KEEP_LENGTH:
        return [Stack(private.copy(op, handles)[0], stacks[0].length)]
    if op.type == "TensorListPushBack" and op.inputs[1].dtype == tf.variant:
        # An inner loop's list is an item of the outer one's. XLA aborts on one that may be unused yet.
        if not isinstance(inputs[1], Stack) or handles[1].op.type in CREATORS:
            raise TypeError("a TensorArray cannot be an item of another")
        return private.copy(op, [inputs[0], handles[1]])
    return private.copy(op, inputs)


def with_room(stack: Stack, items: Tensor | None) -> Stack:
    """If it is new and has no limit."""
    op = stack.handle.op
    if items is None or op.type != "EmptyTensorList" or tf.get_static_value(op.inputs[1]) != -1:
        return stack
    handle = tf.raw_ops.EmptyTensorList(
        element_shape=op.inputs[0],
        max_num_elements=tf.maximum(items, 1),
        element_dtype=op.get_attr("element_dtype"),
    )
    return Stack(handle, stack.length)


# Entering and leaving the device. `like` is the list in the user's graph.


def _item_shape(like: Tensor) -> Any:
    shape = private.item_spec(like).shape
    return -1 if shape.rank is None else np.array([-1 if n is None else n for n in shape], np.int32)


def stacked(handle: Tensor, like: Tensor) -> Tensor:
    return tf.raw_ops.TensorListStack(
        input_handle=handle,
        element_shape=_item_shape(like),
        element_dtype=private.item_spec(like).dtype,
    )


def unstacked(items: Tensor | Array, like: Tensor) -> Tensor:
    return tf.raw_ops.TensorListFromTensor(tensor=items, element_shape=_item_shape(like))
