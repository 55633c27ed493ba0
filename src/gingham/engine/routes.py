"""Picks a way to a card that works. A route is an API with its driver, and most cards have several.

A driver can list a card and yet build nothing for it. So before its first use, a route runs a small
program in a process of its own. One that fails where another passes is avoided for a week. So is one that
has sent much of a user's program to the host, from the next run on: the arrays are on it by then.
"""

import contextlib
import enum
import pickle
import subprocess
import tempfile
import time
from pathlib import Path

from gingham.base.files import replace_file
from gingham.base.messages import say, say_once
from gingham.base.processes import own_module
from gingham.base.settings import Settings
from gingham.devices import discovery
from gingham.devices.driver import DeviceInfo
from gingham.runtime.repairs import HOW_TO_FORGET, RETRY_AFTER, folder_for

START_UP = 30
"""Seconds that a trial has, beyond those for one build."""


class RouteOutcome(enum.IntEnum):
    """As its process's exit status. Any other is a failure."""

    PASSED = 0
    UNDECIDED = 75


def _record(info: DeviceInfo, settings: Settings) -> Path:
    """Empty if the route works, and otherwise says what it does wrong."""
    return folder_for(settings.cache_dir, info) / "route-1.txt"


def known_fault(info: DeviceInfo, settings: Settings) -> str | None:
    """None if it has yet to be tried, and empty if it works."""
    with contextlib.suppress(OSError):
        path = _record(info, settings)
        fault = path.read_text("utf-8", "replace")
        if not fault or time.time() < path.stat().st_mtime + RETRY_AFTER:
            return fault
    return None


def _remember(info: DeviceInfo, settings: Settings, fault: str) -> None:
    with contextlib.suppress(OSError):
        replace_file(_record(info, settings), fault.encode(errors="replace"))


def _fault(info: DeviceInfo, settings: Settings) -> str:
    if (known := known_fault(info, settings)) is not None:
        return known
    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as folder:
        own = Settings(host="never", cache_dir=Path(folder), build_timeout=settings.build_timeout)
        command, variables = own_module("gingham.engine.route_trial")
        try:
            status = subprocess.run(
                command,
                input=pickle.dumps((info, own)),
                env=variables,
                stdout=subprocess.DEVNULL,
                stderr=subprocess.DEVNULL,
                timeout=min(settings.build_timeout + START_UP, 1e6),
            ).returncode
        except subprocess.TimeoutExpired:
            return "hangs on a small test program"
    if status == RouteOutcome.PASSED:
        _remember(info, settings, "")
    return "cannot build and run a small test program" * (status not in list(RouteOutcome))


def working_route(first: DeviceInfo, settings: Settings, number: int) -> DeviceInfo:
    """`first` is the `number`th of the chosen devices. It stays if it was named, or nothing else works."""
    if discovery.is_pinned(settings, first, number) or not (fault := _fault(first, settings)):
        return first
    failed = {first: fault}
    for other in discovery.next_routes(settings, first):
        if not failed.setdefault(other, _fault(other, settings)):
            for route in failed.keys() - {other}:
                if known_fault(route, settings) is None:
                    _remember(route, settings, failed[route])
            say(
                f"{_named(first)} {fault}, so {_named(other)} is used instead. "
                f"GINGHAM_DEVICE={first.label} uses it anyway. {HOW_TO_FORGET}"
            )
            return other
    return first


def note_host_share(info: DeviceInfo, settings: Settings, number: int, program: str) -> None:
    """The route's faults have sent much of that program to the host."""
    others = discovery.next_routes(settings, info, same_card=True)
    if better := next((x for x in others if not known_fault(x, settings)), None):
        is_pinned = discovery.is_pinned(settings, info, number)
        if not is_pinned:
            _remember(info, settings, "has sent much of a program to the host")
        remedy = f"Try GINGHAM_DEVICE={better.label}" if is_pinned else "Run it again"
        say_once(
            f"{_named(info)} has sent much of {program} to the host, which is slow. "
            f"{remedy}, and {_named(better)} is used instead."
        )


def _named(info: DeviceInfo) -> str:
    return f"{info.name} through {info.route} ({info.label})"
