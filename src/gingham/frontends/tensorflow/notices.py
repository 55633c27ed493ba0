"""Tells the user what stays on TensorFlow's CPU, in the terms of their own program."""

import functools
import re
from collections.abc import Iterable

from gingham.base.messages import say_once
from gingham.frontends import notices
from gingham.frontends.tensorflow.private import BACKWARD, FORWARD, Operation
from gingham.graph.location import is_framework

KERAS_STEPS = re.compile(r"(one|multi)_step_on_\w+|(train|test|predict)_function")


def tell_what_stays() -> None:
    say_once(
        "TensorFlow's graphs (tf.function, Keras and sessions) run on the device. Eager operations, "
        "input pipelines and text stay on TensorFlow's CPU, since only graphs of arrays can be compiled."
    )


def title_of(function: str) -> str:
    """TensorFlow and Keras have names of their own for what the user knows by another."""
    if half := re.fullmatch(rf"({FORWARD}|{BACKWARD})(.*)_\d+", function):
        return "the gradient of " * (half[1] == BACKWARD) + title_of(half[2])
    return "a Keras model's step" if KERAS_STEPS.fullmatch(function) else function


def source_of(ops: Iterable[Operation]) -> str:
    """The user's innermost line, for the first that has one. A loaded graph has none."""
    frames = (x for op in ops for x in reversed(op.traceback or []))
    return next((f"{x.filename}:{x.lineno}" for x in frames if not is_framework(x.filename)), "")


def place_of(ops: Iterable[Operation]) -> str:
    source = source_of(ops)
    return source and f" at {source}"


stays_on_cpu = functools.partial(notices.stays_on_cpu, "TensorFlow")


def operation_stays_on_cpu(op: Operation, why: str, allowed: bool = False) -> None:
    stays_on_cpu(f"TensorFlow's {op.type}", why, f' "{op.name}"{place_of([op])}', allowed)
