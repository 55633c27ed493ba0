"""This process's devices, each opened at its first use. Importing this loads no compiler or driver."""

from __future__ import annotations

import functools
import os
import threading
from pathlib import Path
from typing import TYPE_CHECKING

from gingham.base.settings import Settings, read_settings
from gingham.devices.discovery import chosen, count_chosen
from gingham.engine.job import Job, MPIJob
from gingham.engine.observer import Observer

if TYPE_CHECKING:
    from gingham.devices.driver import DeviceInfo
    from gingham.engine.engine import Engine
    from gingham.runtime.report import Report

opened: dict[int, Engine] = {}
job = Job()
"""Replaced at start-up, if there are several devices or processes."""
observer = Observer()
"""A tool may replace it before any device is opened."""
_opening = threading.RLock()


def start(process: int, processes: int) -> None:
    global job
    devices = count_chosen(Settings(device=os.environ.get("GINGHAM_DEVICE", "").strip()))
    job = MPIJob(devices, process, processes) if processes > 1 else Job(devices)


def engine_of(device: int) -> Engine:
    """By its number in the job."""
    return engine(device - job.owners.index(job.process))


def engine(number: int = 0) -> Engine:
    if number not in opened:
        from gingham.engine import routes
        from gingham.engine.engine import Engine, open_driver

        with _opening:
            if number not in opened:
                settings, devices, shared = _choice()
                info = routes.working_route(devices[number], settings, number)
                name = job.name_of(info) if len(job.owners) > 1 else ""
                on_host = functools.partial(routes.note_host_share, info, settings, number)
                driver = open_driver(info, settings)
                opened[number] = Engine(settings, driver, shared.seen_by(name), observer, on_host)
    return opened[number]


def settled_report() -> Report:
    """Once every call so far has been judged."""
    for each in list(opened.values()):
        each.settle()
    return engine().report


@functools.cache
def _choice() -> tuple[Settings, list[DeviceInfo], Report]:
    from gingham.runtime.report import Report

    settings = read_settings()
    return settings, chosen(settings, job.turn), Report(_report_path(settings))


def _report_path(settings: Settings) -> Path | None:
    """Later processes of a job put their number before the suffix."""
    path, number = settings.report, job.process or job.turn
    return path.with_stem(f"{path.stem}.{number}") if path and number else path
