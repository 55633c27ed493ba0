"""Runs each case of `operation_cases` in a tf.function, on TensorFlow's CPU and then on gingham.

The last line says what differs, what has no case, and how many cases ran where.
Arguments keep only the operations of those names.
"""

import json
import sys
from collections import Counter
from types import SimpleNamespace

import numpy as np
import tensorflow as tf
from operation_cases import CASES, Variable

import gingham
from gingham.engine import local
from gingham.frontends.tensorflow import placement, random, rewrites, segments

ERRORS = (tf.errors.OpError, ValueError, TypeError)
TOLERANCES = {"float16": 4e-3, "bfloat16": 3e-2}


def outcome(cases):
    """For each case, its results and then its variables. Or else the error."""

    def fresh(x):
        return tf.Variable(x.value) if isinstance(x, Variable) else tf.constant(x)

    def together(rows, work):
        """The extra work sends even the slightest operation to the device."""
        return [f(*row) for (f, _), row in zip(cases, rows, strict=True)], tf.sin(work)

    rows = [tf.nest.map_structure(fresh, row) for _, row in cases]
    try:
        results, _ = tf.function(together, autograph=False)(rows, tf.ones(2))
    except ERRORS as error:
        return error
    return [
        [
            x.numpy()
            for x in (*tf.nest.flatten(found), *(x for x in row if isinstance(x, tf.Variable)))
        ]
        for found, row in zip(results, rows, strict=True)
    ]


def is_refusal(error):
    """Of the inputs' values, by a kernel. Others are about types that the operation lacks."""
    return isinstance(error, tf.errors.OpError) and "OpKernel" not in str(error)


def difference(got, want, row):
    for ours, theirs in zip(got, want, strict=True):
        if (ours.shape, ours.dtype) != (theirs.shape, theirs.dtype):
            return f"{ours.dtype}{ours.shape} for {theirs.dtype}{theirs.shape}"
        if ours.dtype.kind in "biu":
            wrong = ours != theirs
        else:
            tolerance = TOLERANCES.get(ours.dtype.name, 1e-4)
            wide = [x.astype(np.complex128) for x in (ours, theirs)]
            wrong = ~np.isclose(*wide, tolerance, tolerance / 10, equal_nan=True)
        if wrong.any():
            inputs = [
                x[wrong][:4] for x in row if np.shape(x) == wrong.shape and hasattr(x, "dtype")
            ]
            first = f"{ours[wrong][:4]} for {theirs[wrong][:4]} from {inputs}"
            return f"{wrong.sum()} of {ours.dtype}{ours.shape}: {first}"
    return None


def goes_to_device(name):
    """By its type alone. One that only XLA has is no part of a program for the CPU."""
    from tensorflow.python.framework import kernels, op_def_registry

    definition = op_def_registry.get(name)
    has_cpu = {"CPU", "DEFAULT"} & {
        x.device_type for x in kernels.get_registered_kernels_for_op(name).kernel
    }
    op = SimpleNamespace(type=name)
    left = placement.SHAPED_BY_DATA | placement.OTHERWISE_IN_XLA | placement.DECOMPOSITIONS
    compiled = placement._is_compiled(name, definition.is_stateful) and not random.is_random(op)
    written = (
        name in rewrites.RULES
        or random._kind(op) in random.DRAWS
        or "ResourceSparseApply" in name
        or name in ("Bincount", "DenseBincount")
    )
    return bool(has_cpu) and (written or (compiled and name not in left))


def main():
    names = sys.argv[1:] or list(CASES)
    tf.config.optimizer.set_experimental_options({"disable_meta_optimizer": True})
    wanted = {name: [(case, outcome([case])) for case in CASES[name]] for name in names}
    gingham.use()
    on_cpu, detours = segments.Segment.on_cpu, []
    segments.Segment.on_cpu = lambda self, values: [detours.extend(self.ops), on_cpu(self, values)]
    counts, problems, on_host = Counter(), [], set()
    for name, cases in wanted.items():
        good = [(case, want[0]) for case, want in cases if isinstance(want, list)]
        if cases and not good:
            problems.append(f"{name}: TensorFlow runs none of its cases: {cases[0][1]}"[:400])
        pending = [good] * bool(good)
        while pending:
            detours.clear()
            batch = pending.pop()
            got = outcome([case for case, _ in batch])
            left = any(placement.is_work(op) or op.type == name for op in detours)
            if len(batch) > 1 and (left or not isinstance(got, list)):
                pending += [[x] for x in batch]
            elif not isinstance(got, list):
                problems.append(f"{name}: raises {got}"[:400])
            else:
                counts["answered by TensorFlow" if left else "answered by the device"] += len(batch)
                on_host.update([name] * left)
                for ours, (case, want) in zip(got, batch, strict=True):
                    if text := difference(ours, want, case[1]):
                        number = [id(x) for x in CASES[name]].index(id(case))
                        problems.append(f"{name} {number}: {text}")
        for number, (case, want) in enumerate(cases):
            if not isinstance(want, list) and is_refusal(want):
                counts["refused"] += 1
                if type(got := outcome([case])) is not type(want):
                    problems.append(
                        f"{name} {number}: gives {got!r:.100} and not {want.message[-200:]!r}"
                    )
    swept = [x for x in dir(tf.raw_ops) if x[0].isupper() and goes_to_device(x)]
    counts["operations"] = len(swept)
    missing = [x for x in swept if x not in CASES]
    elsewhere = local.engine().report.on_host - {"everything"}
    problems += [f"{x} runs on JAX's CPU" for x in elsewhere if x.islower() and " " not in x]
    problems += [x.message for x in local.settled_report().findings if x.blame == "device"]
    told = {"problems": problems, "missing": missing, "on_host": sorted(on_host), "counts": counts}
    print(json.dumps(told))


if __name__ == "__main__":
    main()
