"""The doctor's side that touches the driver. It runs in a process that may crash or hang.

python -m gingham.diagnosis.examination SECONDS AREA ...

It prints a line of JSON for each area, and others for its progress. SECONDS is for each test of the
hardware, or 0 to keep those short.
"""

import functools
import json
import os
import statistics
import sys
import time
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import jax
import numpy as np

from gingham.base.errors import GinghamError, OutOfMemoryError
from gingham.checks.reliability import OTHER_MEMORY, RUN_TWICE
from gingham.devices.driver import BuildError, KernelDriver
from gingham.diagnosis import exercises, reproducers, stress
from gingham.diagnosis.doctor import LOAD, MEMORY, SPEED
from gingham.engine import local
from gingham.kernels.variant import OWN_BUILT_IN, Workaround
from gingham.runtime.report import Finding

TOLERANCE = 1e-3
EXERCISES: dict[str, Callable[[], Any]] = {
    "built-ins": exercises.built_ins,
    "random numbers": exercises.random_numbers,
    "copies": exercises.copies,
    "barriers": exercises.barriers,
    "matmul": lambda: (exercises.matmul(), exercises.narrow_products()),
    "convolution": exercises.convolution,
    **{
        f"{name} training": functools.partial(exercises.training, name)
        for name in exercises.NETWORKS
    },
    "synchronisation": exercises.synchronisation,
}
REPRODUCERS: dict[str, tuple[Callable[[KernelDriver], reproducers.Reproducer], str]] = {
    "launches": (reproducers.many_groups, "the last items of a large launch did not run"),
    "barriers": (reproducers.barrier, "items read local memory before a barrier let them"),
    "loops": (reproducers.long_loop, "a loop in a kernel ends after {:,.0f} iterations"),
    "synchronisation": (
        reproducers.many_launches,
        f"{{:,.0f}} of {reproducers.MANY_LAUNCHES:,} launches ran",
    ),
}


def area_of(finding: Finding, examined: str) -> str:
    """A fault shows wherever it is first met. Its kind and its repair say what it is."""
    by_kind = {"transfer": "copies", "build-failure": "compiler"}
    by_repair: dict[object, str] = dict.fromkeys(OWN_BUILT_IN.values(), "built-ins")
    by_repair |= {OTHER_MEMORY: MEMORY, RUN_TWICE: MEMORY if examined == MEMORY else LOAD}
    by_repair |= {Workaround.NO_BARRIERS: "barriers", Workaround.SPARE_GROUP: "launches"}
    repaired = (area for repair, area in by_repair.items() if str(repair) in finding.repair)
    fallback = "synchronisation" if finding.kind == "race" else examined
    return by_kind.get(finding.kind) or next(repaired, fallback)


def _on(platform: str, function: Callable[[], Any]) -> list[Any]:
    with jax.default_device(jax.devices(platform)[0]):
        return list(map(np.asarray, jax.tree.leaves(function())))


def _problems(area: str) -> Iterator[str]:
    kernel_cache = local.engine().device.kernel_cache
    if area in REPRODUCERS and kernel_cache:
        make, problem = REPRODUCERS[area]
        if (value := make(kernel_cache.driver).wrong(kernel_cache.driver)) is not None:
            yield problem.format(value)
    if area in EXERCISES:
        for got, want in zip(*(_on(x, EXERCISES[area]) for x in ("gingham", "cpu")), strict=True):
            if not np.allclose(got, want, TOLERANCE, TOLERANCE * np.abs(want).mean()):
                yield "the results differ from the CPU's, even with the checks on"
                return


def _step_ms(platform: str) -> float:
    times: list[float] = []
    _on(platform, lambda: exercises.training("CNN", 24 if platform == "gingham" else 8, times))
    return 1e3 * statistics.median(times[len(times) // 2 :])


def _is_a_shortage(error: Exception) -> bool:
    return isinstance(error, MemoryError | OutOfMemoryError) or "RESOURCE_EXHAUSTED" in str(error)


def examine(area: str, seconds: float, progress: stress.Progress) -> dict[str, Any]:
    """Problems are pairs of an area, which may be another, and a text. Lack of room is none."""
    try:
        report, problems, times = local.engine().report, [], {}
    except MemoryError:
        return {"problems": [], "times": {}, "had_room": False}
    known, tested, had_room = len(report.findings), 0, True
    try:
        if area == SPEED:
            times = {"device_ms": _step_ms("gingham"), "cpu_ms": _step_ms("cpu")}
        elif area == LOAD:
            stress.run_under_load(local.engine(), seconds, progress)
        elif area == MEMORY and local.engine().device.kernel_cache:
            tested = stress.MemoryTest(local.engine()).run(seconds, progress)
        for problem in _problems(area):
            problems.append((area, problem))
        local.engine().settle()
    except (GinghamError, BuildError, MemoryError, jax.errors.JaxRuntimeError, ValueError) as error:
        if had_room := not _is_a_shortage(error):
            problems.append((area, str(error).splitlines()[0]))
    found = (x for x in report.findings[known:] if x.blame == "device")
    problems += [(area_of(x, area), x.message) for x in found]
    return {"problems": problems, "times": times, "memory_tested": tested, "had_room": had_room}


def serve(seconds: float, areas: Sequence[str]) -> None:
    answers, next_word = os.fdopen(os.dup(1), "w"), 0.0
    os.dup2(2, 1)  # Drivers print.

    def progress(share: float) -> None:
        nonlocal next_word
        if time.monotonic() >= next_word:
            next_word = time.monotonic() + 0.5
            print(json.dumps({"progress": min(share, 1)}), file=answers, flush=True)

    for area in areas:
        print(json.dumps(examine(area, seconds, progress)), file=answers, flush=True)


if __name__ == "__main__":
    serve(float(sys.argv[1]), sys.argv[2:])
