"""Findings: one message each on stderr, and all of them in the JSON report."""

import copy
import dataclasses
import json
import threading
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from gingham import __version__
from gingham.base.files import replace_file
from gingham.base.messages import say, say_once
from gingham.devices.driver import DeviceInfo
from gingham.graph.location import Location

FORMAT_VERSION = 1
MOST_FINDINGS = 1000
FAILED_CHECKS = "checks that could not be made"
CALLS, CALLS_RUN_TWICE = "calls", "calls run twice"
PROGRAMS_COMPARED = "programs compared with torch"
OPERATIONS_COMPARED = "operations compared with torch"
PROGRAMS_UNFUSED = "programs run unfused"
SEGMENTS_COMPARED = "segments compared with TensorFlow"


@dataclass(frozen=True)
class Finding:
    kind: str
    blame: str
    ops: list[str]
    layer: str
    source: str
    repair: str
    message: str
    details: dict[str, Any] = field(default_factory=dict)
    device: str = ""
    """Its `id` among the report's devices, if there are several."""


def finding(
    kind: str,
    locations: Sequence[Location],
    repair: str,
    message: str,
    blame: str = "device",
    **details: Any,
) -> Finding:
    """The first location is the main suspect."""
    ops = list(dict.fromkeys(location.op for location in locations))
    layer, source = (locations[0].layer, locations[0].source) if locations else ("", "")
    return Finding(kind, blame, ops, layer, source, repair, message, details)


class Report:
    def __init__(self, path: Path | None) -> None:
        self.path = path
        self.devices: list[dict[str, Any]] = []
        self.findings: list[Finding] = []
        self.counts: Counter[str] = Counter()
        self.work: Counter[bool] = Counter()
        """Of all judged calls, by whether they ran twice with equal results."""
        self.on_host: set[str] = set()
        self.not_compared: set[str] = set()
        """What a framework's own CPU kernels could not repeat."""
        self.device, self._lock = "", threading.RLock()

    @property
    def verified(self) -> float:
        return self.work[True] / max(self.work.total(), 1)

    def seen_by(self, device: str) -> "Report":
        """The same report, in which whatever is added belongs to that device."""
        view = copy.copy(self)
        view.device = device
        return view

    def add_device(self, info: DeviceInfo, remembered: Sequence[str]) -> None:
        entry = {
            "id": self.device,
            "api": info.api,
            "name": info.name,
            "driver": info.driver,
            "remembered": list(remembered),
        }
        self.devices.append(entry)
        self.write()

    def add(self, new: Finding) -> None:
        """One fault often shows in many kernels. The user hears of the first."""

        def gist(x: Finding) -> tuple[str, ...]:
            if x.blame == "device":
                return x.device, x.kind, x.repair
            return x.ops[0], x.layer, x.source

        new = dataclasses.replace(new, device=self.device)
        with self._lock:
            repeated = any(gist(old) == gist(new) for old in self.findings)
            if not repeated:
                say(f"[{self.device}] {new.message}" if self.device else new.message)
            if not repeated or (new.blame == "device" and len(self.findings) < MOST_FINDINGS):
                self.findings.append(new)
                self.write()

    def write(self) -> None:
        if self.path is None:
            return
        content = {
            "version": FORMAT_VERSION,
            "gingham": __version__,
            "devices": self.devices,
            "findings": [dataclasses.asdict(x) for x in self.findings],
            "counts": dict(self.counts),
            "verified": self.verified,
            "on_host": sorted(self.on_host),
            "not_compared": sorted(self.not_compared),
        }
        try:
            replace_file(self.path, json.dumps(content, indent=1).encode())
        except OSError as error:
            say_once(
                f"cannot write the report {self.path}: {error.strerror}. Set GINGHAM_REPORT to a writable file."
            )
