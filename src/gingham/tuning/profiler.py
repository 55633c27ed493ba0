"""Times every launch on the device's own clock, and says how near each kernel is to the limits."""

import json
import time
from collections import defaultdict
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from rich.console import Console
from rich.table import Table
from rich.text import Text

from gingham.base.files import replace_file
from gingham.base.messages import printable, say
from gingham.devices.driver import KernelDriver
from gingham.graph.fragment import Fragment
from gingham.runtime.executor import Execution, Span
from gingham.runtime.program import Launch, Program
from gingham.tuning.ceilings import Ceilings

ROWS = 25
MOST_TRACED = 200_000


@dataclass
class KernelTimes:
    name: str
    fragment: Fragment
    seconds: float = 0.0
    launches: int = 0
    layers: dict[str, None] = field(default_factory=dict)


@dataclass
class ProgramTimes:
    calls: int = 0
    host_seconds: float = 0.0
    kernels: dict[str, KernelTimes] = field(default_factory=dict)

    @property
    def device_seconds(self) -> float:
        return sum(kernel.seconds for kernel in self.kernels.values())


@dataclass
class _TimedCall:
    execution: Execution
    launched: list[tuple[Launch, str, Any]] = field(default_factory=list)
    """Each with its kernel's name, and what the driver needs to time it."""
    host_seconds: float = 0.0


class Profiler:
    """Sees the calls that run freely. An audited call would only show the audit."""

    def __init__(self, driver: KernelDriver) -> None:
        self.driver = driver
        self.programs: dict[str, ProgramTimes] = defaultdict(ProgramTimes)
        self._unread: _TimedCall | None = None
        self._layers: dict[tuple[str, str, int], str] = {}
        self._trace: list[dict[str, Any]] = []

    def queue(self, execution: Execution, span: Span) -> None:
        if self._unread is None or self._unread.execution is not execution:
            self._collect()
            self._unread = _TimedCall(execution)
        began = time.perf_counter()
        for launch in execution.one_by_one(span):
            started = execution.launch(launch)
            if kernel := execution.executable.kernels[launch.number]:
                self._unread.launched.append((launch, kernel.entry.name, started))
        self._unread.host_seconds += time.perf_counter() - began

    def _collect(self) -> None:
        call, self._unread = self._unread, None
        if call is None:
            return
        self.driver.finish()
        program = call.execution.program
        total = self.programs[program.name]
        total.calls += 1
        total.host_seconds += call.host_seconds
        for launch, name, started in call.launched:
            begin, end = self.driver.interval(started)
            if name not in total.kernels:
                total.kernels[name] = KernelTimes(name, program.fragment(launch))
            times, layer = total.kernels[name], self._layer(program, launch)
            times.seconds += end - begin
            times.launches += 1
            times.layers[layer] = None
            self._note(layer, "device", begin, end - begin, kernel=name)
        for *_, started in call.launched[:1]:
            self._note(program.name, "host", self.driver.interval(started)[0], call.host_seconds)

    def _layer(self, program: Program, launch: Launch) -> str:
        if (key := (program.name, launch.kernel.watched, launch.number)) not in self._layers:
            location = program.fragment(launch).locations()[0]
            self._layers[key] = f"{location.layer} {location.op}".strip()
        return self._layers[key]

    def _note(self, name: str, track: str, begin: float, seconds: float, **details: str) -> None:
        if len(self._trace) < MOST_TRACED:
            event = {"name": name, "cat": track, "ph": "X", "ts": begin * 1e6, "dur": seconds * 1e6}
            self._trace.append({**event, "pid": 0, "tid": int(track == "host"), "args": details})

    def finish(self, path: Path, ceilings: Ceilings) -> None:
        """Prints the table, and writes the trace in Chrome's format, which Perfetto opens."""
        self._collect()
        origin = min((event["ts"] for event in self._trace), default=0)
        events = [{**event, "ts": event["ts"] - origin} for event in self._trace]
        for number, name in enumerate((self.driver.info.name, "host, launching")):
            events.append(
                {"name": "thread_name", "ph": "M", "pid": 0, "tid": number, "args": {"name": name}}
            )
        console = Console(stderr=True)
        console.width = console.width if console.is_terminal else 120
        total = sum(program.device_seconds for program in self.programs.values())
        for name, program in self.programs.items():
            if program.device_seconds > 0.05 * total:
                console.print(_table(name, program, ceilings))
        try:
            replace_file(path, json.dumps({"traceEvents": events}).encode())
        except OSError as error:
            say(
                f"cannot write the trace {path}: {error.strerror}. Set GINGHAM_PROFILE to a writable file."
            )
        else:
            say(f"open {path} at https://ui.perfetto.dev to see every launch.")


def _table(name: str, program: ProgramTimes, ceilings: Ceilings) -> Table:
    calls, kernels = program.calls, sorted(program.kernels.values(), key=lambda x: -x.seconds)
    title = (
        f"{name}, a call: {1e3 * program.device_seconds / calls:.3f} ms on the device, "
        f"{1e3 * program.host_seconds / calls:.3f} ms on the host for "
        f"{sum(x.launches for x in kernels) // calls} launches"
    )
    on_units = "".join(f", {n / 1e9:,.0f} in {x}" for x, n in ceilings.on_units.items())
    caption = (
        f"Measured ceilings: {ceilings.flops / 1e9:,.0f} GFLOP/s{on_units} and "
        f"{ceilings.bandwidth / 1e9:,.0f} GB/s."
    )
    table = Table("kernel", "layer", title=Text(printable(title)), caption=caption, box=None)
    for heading in ("launches", "ms", "share", "GFLOP/s", "GB/s", "of ceiling"):
        table.add_column(heading, justify="right")
    for kernel in kernels[:ROWS]:
        each = max(kernel.seconds / kernel.launches, 1e-9)
        flops, bandwidth = kernel.fragment.arithmetic / each, kernel.fragment.traffic / each
        first, *others = kernel.layers
        table.add_row(
            kernel.name,
            Text(printable(first) + (f" +{len(others)}" if others else "")),
            f"{kernel.launches / calls:.0f}",
            f"{1e3 * kernel.seconds / calls:.3f}",
            f"{kernel.seconds / program.device_seconds:.0%}",
            f"{flops / 1e9:,.0f}",
            f"{bandwidth / 1e9:,.0f}",
            f"{max(flops / ceilings.flops_for(kernel.fragment), bandwidth / ceilings.bandwidth):.0%}",
        )
    if rest := kernels[ROWS:]:
        seconds, launches = sum(x.seconds for x in rest), sum(x.launches for x in rest)
        table.add_row(
            f"{len(rest)} more",
            "",
            f"{launches / calls:.0f}",
            f"{1e3 * seconds / calls:.3f}",
            f"{seconds / program.device_seconds:.0%}",
        )
    return table
