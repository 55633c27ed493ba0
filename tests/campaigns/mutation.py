"""Damages generated kernels, and counts how many of the harmful ones the audit catches.

    python -m tests.campaigns.mutation MUTANTS_PER_KERNEL [small] [large] [narrow]

The narrow programs run through Vulkan, and are meant for a driver with matrix units.
Harm is judged without the reference: a mutant's whole output is compared with the healthy kernel's.
"""

import collections
import dataclasses
import random
import sys
from unittest import mock

import jax.numpy as jnp
import numpy as np

from gingham.base.dtypes import is_float
from gingham.checks.audit import Audit
from gingham.checks.audit_cache import AuditCache
from gingham.checks.oracle import Oracle
from gingham.checks.trial import Trial
from gingham.graph.index import Index, Remainder
from gingham.kernels import ir
from gingham.kernels.generate import generate
from gingham.runtime.rendering import rendered
from tests.helpers.cases import CASES, adam_step, attention, batch_norm, convolution, with_gradients
from tests.helpers.harness import normal, on, using_engine

# Large enough that the audit sees only a sample.
LARGE = {
    "large matmul": (with_gradients(jnp.matmul), normal(1500, 700), normal(700, 1100)),
    "large convolution": convolution((16, 56, 56, 32), (3, 3, 32, 64), (1, 1)),
    "large batch normalisation": (with_gradients(batch_norm), normal(300, 200, 96), normal(96)),
    "large attention": (
        with_gradients(attention),
        normal(64, 256, 32),
        normal(64, 256, 32, seed=1),
    ),
    "large optimizer": (
        adam_step,
        *(normal(2000, 1500, seed=n) / 40 for n in range(3)),
        normal(64, 2000),
    ),
}


def narrowed(case, dtype):
    return case[0], *((x * (9 if dtype == np.int8 else 1)).astype(dtype) for x in case[1:])


PRODUCT = with_gradients(lambda a, b: jnp.maximum(a @ b + 1, 0)), normal(150, 104), normal(104, 70)
NARROW = {
    "float16 product": narrowed(PRODUCT, np.float16),
    "bfloat16 product": narrowed(PRODUCT, jnp.bfloat16),
    "int8 product": narrowed((jnp.matmul, *PRODUCT[1:]), np.int8),
    "float16 convolution": narrowed(
        convolution((4, 14, 14, 16), (3, 3, 16, 24), (1, 1)), np.float16
    ),
    "large float16 product": narrowed((jnp.matmul, *LARGE["large matmul"][1:]), np.float16),
}
OTHER_OPERATOR = {
    "add": "subtract", "subtract": "add", "multiply": "add", "divide": "multiply", "lt": "le", "le": "lt",
    "eq": "ne", "ne": "eq", "and": "or", "or": "and", "xor": "or", "shift_left": "shift_right",
    "sqrt": "rsqrt", "rsqrt": "sqrt", "exponential": "exponential_minus_one", "negate": "move",
}  # fmt: skip
HARM = 1e-3


def wrong_index(statement, rng):
    if isinstance(statement, ir.Load | ir.Store):
        address = statement.address
        if address.terms and rng.random() < 0.5:
            return dataclasses.replace(
                statement, address=address + Index({rng.choice(list(address.terms)): 1})
            )
        return dataclasses.replace(statement, address=address + rng.choice([-1, 1, 4]))


def wrong_constant(statement, rng):
    if isinstance(statement, ir.Let) and statement.op not in (
        "lane",
        "divide",
        "modulo",
        "min",
        "max",
    ):
        for place, x in enumerate(statement.operands):
            if isinstance(x, ir.Literal) and x.dtype != bool and abs(x.value) < 2**31 - 1:
                value = (x.value * 1.004 or 0.01) if is_float(x.dtype) else x.value + 1
                operands = list(statement.operands)
                operands[place] = ir.Literal(value, x.dtype)
                return dataclasses.replace(statement, operands=tuple(operands))


def wrong_operator(statement, rng):
    if isinstance(statement, ir.Let) and statement.op in OTHER_OPERATOR:
        return dataclasses.replace(statement, op=OTHER_OPERATOR[statement.op])


def wrong_bound(statement, rng):
    if isinstance(statement, ir.Loop):
        return dataclasses.replace(statement, stop=statement.stop - statement.step)
    if isinstance(statement, ir.Position):
        return dataclasses.replace(statement, index=statement.index + rng.choice([-1, 1]))


def wrong_matrix(statement, rng):
    if isinstance(statement, ir.LoadMatrix) and rng.random() < 0.5:
        return dataclasses.replace(statement, along_terms=not statement.along_terms)
    if isinstance(statement, ir.LoadMatrix | ir.StoreMatrix):
        return dataclasses.replace(statement, pitch=statement.pitch - 4)


def rewritten(body, change):
    result = []
    for statement in map(change, body):
        if isinstance(statement, ir.Loop | ir.If):
            statement = dataclasses.replace(statement, body=rewritten(statement.body, change))
        if isinstance(statement, ir.If):
            statement = dataclasses.replace(
                statement, otherwise=rewritten(statement.otherwise, change)
            )
        result.append(statement)
    return result


def confined(statement):
    """A stray address wraps around, so that a mutant cannot end the campaign."""
    if isinstance(statement, ir.Load | ir.LoadWords | ir.Store):
        return dataclasses.replace(
            statement, address=Index({Remainder(statement.address, statement.buffer.size): 1})
        )
    return statement


def mutant(code, rng):
    kinds = [wrong_index, wrong_constant, wrong_operator, wrong_bound]
    while True:
        mutation = rng.choice(kinds + [wrong_matrix] * bool(code.subgroup))
        options = [(x, changed) for x in ir.walk(code.body) if (changed := mutation(x, rng))]
        if options:
            old, new = rng.choice(options)
            body = rewritten(code.body, lambda x: confined(new if x is old else x))  # noqa: B023
            return mutation.__name__, dataclasses.replace(code, body=body)


def harmed(healthy, mutated):
    """Some element is off by a thousandth of its own size plus the array's typical size."""
    if not is_float(healthy.dtype):
        return healthy.tobytes() != mutated.tobytes()
    healthy, mutated = healthy.astype(float), mutated.astype(float)
    typical = np.abs(healthy[np.isfinite(healthy)]).mean() if np.isfinite(healthy).any() else 0
    return not np.allclose(mutated, healthy, HARM, HARM * typical, equal_nan=True)


def campaign(limits, cases, per_kernel, seed=0):
    """Counts by (mutation, outcome)."""
    counts, rng, examine, seen = collections.Counter(), random.Random(seed), Audit.examine, set()

    def examine_mutants(audit, execution, launch, notable=True):
        executable, device = execution.executable, execution.device
        kernel, kernel_cache = executable.kernels[launch.number], device.kernel_cache
        if launch.kernel not in seen and not executable.name.startswith("the test of"):
            seen.add(launch.kernel)
            execution.synchronise()
            oracle = Oracle(fragment := executable.program.fragment(launch), audit.allowed)
            trial = Trial(executable, launch, execution.table, oracle)
            assert trial.attempt(kernel) is None
            healthy = [x.copy() for x in trial.outputs]
            code = generate(fragment, device.info.target, kernel.variant, checked=True)
            for _ in range(per_kernel):
                kind, damaged = mutant(code, rng)
                candidate = rendered(kernel_cache.driver, fragment, kernel.variant, damaged)
                candidate.program = kernel_cache.driver.compile([candidate.source], optimise=True)
                trial.run(candidate)
                harmful = any(map(harmed, healthy, trial.outputs))
                outcome = (
                    "harmless"
                    if not harmful
                    else "caught"
                    if trial.attempt(candidate)
                    else "missed"
                )
                counts[kind, outcome] += 1
                if outcome == "missed":
                    print("missed:", kind, "in", *fragment.locations()[:1], flush=True)
            trial.restore()
        return examine(audit, execution, launch, notable)

    with (
        using_engine(limits),
        mock.patch.object(Audit, "examine", examine_mutants),
        mock.patch.object(AuditCache, "recall", return_value=[0]),
    ):
        for case in cases:
            on("gingham", *case)
    return counts


if __name__ == "__main__":
    schedules = "cpu", "gpu"
    groups = {
        "small": (CASES, schedules),
        "large": (LARGE, schedules),
        "narrow": (NARROW, ["vulkan"]),
    }
    for title in sys.argv[2:] or groups:
        cases, targets = groups[title]
        counts = sum(
            (campaign(x, cases.values(), int(sys.argv[1])) for x in targets), collections.Counter()
        )
        totals = collections.Counter()
        for (_, outcome), count in counts.items():
            totals[outcome] += count
        print(title, dict(totals), sorted(counts.items()), flush=True)
