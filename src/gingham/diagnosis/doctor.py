"""Has a device examined area by area, in a process whose crash or hang is only one more result."""

import json
import os
import subprocess
import sys
import tempfile
import threading
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from gingham.base.settings import PREFIX, Settings
from gingham.devices.driver import DeviceInfo
from gingham.runtime.repairs import Repairs

SPEED, LOAD, MEMORY = "speed", "load", "memory"
EXAMINED = (
    "launches", "barriers", "loops", "copies", "built-ins", "random numbers", "matmul", "convolution",
    "Adam training", "CNN training", "LSTM training", SPEED, LOAD, "synchronisation", MEMORY,
)  # fmt: skip
AREAS = ("compiler", *(area for area in EXAMINED if area != SPEED))
"""The compiler is examined all along."""


@dataclass
class Diagnosis:
    problems: dict[str, list[str]] = field(default_factory=lambda: {area: [] for area in AREAS})
    repairs: list[str] = field(default_factory=list)
    times: dict[str, float] = field(default_factory=dict)
    """A small CNN's step, as `device_ms` and `cpu_ms`."""
    memory_tested: int = 0
    unexamined: list[str] = field(default_factory=list)
    """Areas for which too little memory was free."""

    def verdict(self, area: str) -> bool | None:
        """Whether it is sound, if that is known."""
        return False if self.problems[area] else None if area in self.unexamined else True


Tell = Callable[[str, float], None]
"""Takes the area that is being examined, and the share of it that is done."""


def diagnose(
    info: DeviceInfo, settings: Settings, timeout: float, tell: Tell, minutes: float = 0
) -> Diagnosis:
    """It starts without the remembered repairs, which would hide faults, and adds to them. The
    tests of load and of memory each take half of the `minutes`."""
    diagnosis = Diagnosis()
    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as folder:
        variables = {name: x for name, x in os.environ.items() if not name.startswith(PREFIX)}
        variables |= {
            "JAX_PLATFORMS": "gingham",
            "GINGHAM_DEVICE": info.label,
            "GINGHAM_CACHE_DIR": folder,
            "GINGHAM_BUILD_TIMEOUT": str(min(settings.build_timeout, timeout / 3)),
        }
        left = list(EXAMINED)
        while left:
            for answer in _answers(tuple(left), 30 * minutes, variables, timeout, tell):
                if (examined := left.pop(0)) != SPEED and not answer.get("had_room", True):
                    diagnosis.unexamined.append(examined)
                diagnosis.times |= answer["times"]
                diagnosis.memory_tested += answer.get("memory_tested", 0)
                for area, text in answer["problems"]:
                    diagnosis.problems[area if area != SPEED else "CNN training"].append(text)
        found = Repairs(Path(folder), info)
        if summary := found.summary():
            diagnosis.repairs = summary
            Repairs(settings.cache_dir, info).adopt(found)
    return diagnosis


def _answers(
    areas: Sequence[str], seconds: float, variables: dict[str, str], timeout: float, tell: Tell
) -> Iterator[dict[str, Any]]:
    """One for each area, up to that in which the process dies."""
    command = [sys.executable, "-P", "-m", "gingham.diagnosis.examination", str(seconds), *areas]
    with (
        tempfile.TemporaryFile() as log,
        subprocess.Popen(command, env=variables, stdout=subprocess.PIPE, stderr=log) as process,
    ):
        assert process.stdout
        try:
            for area in areas:
                answer = {"progress": 0.0}
                while "progress" in answer:
                    tell(area, answer["progress"])
                    (timer := threading.Timer(timeout, process.kill)).start()
                    answer = json.loads(process.stdout.readline() or "{}")
                    hung = timer.finished.wait(0 if answer else 0.2)
                    timer.cancel()
                if answer:
                    yield answer
                    continue
                log.seek(0)
                last = "".join(log.read().decode(errors="replace").strip().splitlines()[-1:])
                crash = f"the process crashed (exit status {process.wait()}). {last}".strip()
                text = f"there was no answer in {timeout:g} s" if hung else crash
                yield {"problems": [(area, text)], "times": {}}
                return
        finally:
            timer.cancel()
            process.kill()
