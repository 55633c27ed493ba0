"""`gingham bundle`."""

import contextlib
import os
import sys
import tempfile
from collections.abc import Sequence
from pathlib import Path

import jax

from gingham.base.errors import GinghamError
from gingham.cli import output, script
from gingham.devices.discovery import list_devices
from gingham.diagnosis import bundle, page
from gingham.diagnosis.examination import EXERCISES
from gingham.engine import local


def make_bundle(
    path: Path | None, arguments: Sequence[str], target: Path, with_data: bool, as_json: bool
) -> int:
    """The fault must show again, so everything runs without the remembered repairs."""
    is_report = path is not None and path.suffix.lower() == ".json"
    if path and is_report:
        _aim_at(page.read_report(path))
    local.observer = recorder = bundle.FaultRecorder()
    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as folder:
        os.environ["GINGHAM_CACHE_DIR"] = folder
        os.environ.pop("GINGHAM_REPORT", None)
        if path and not is_report:
            with contextlib.redirect_stdout(sys.stderr):
                ending = script.run(path, arguments)
            if script.failed(ending) and not bundle.has_fault(local.engine().report):
                script.end_as(ending, path)
        else:
            with contextlib.suppress(jax.errors.JaxRuntimeError):
                for exercise in EXERCISES.values():
                    jax.block_until_ready(exercise())
        for engine in local.opened.values():
            engine.close()
    faulty = {x.device for x in local.engine().report.findings if x.blame == "device"}
    engine = max(local.opened.values(), key=lambda x: x.report.device in faulty)
    if found := bundle.smallest_script(engine, recorder.fault, with_data):
        output.write_file(target, found[0], path)
        text = f"Wrote {target}, which fails on {engine.device.info.name}. {found[1].about}"
    elif faulty:
        hint = " It may need the script's own numbers: try --with-data." * (not with_data)
        text = f"The fault does not show in a script that stands alone.{hint}"
    else:
        hint = " Name the script in which it showed." * (is_report or not path)
        text = f"{engine.device.info.name} showed no fault.{hint}"
    if as_json:
        output.as_json({"bundle": str(target) if found else None, "message": text})
    else:
        output.line(text)
    return 0 if found else output.FOUND


def _aim_at(content: dict[str, list[dict[str, str]]]) -> None:
    """Chooses the device that a report finds fault with, unless the user has named one."""
    faults = [x for x in content["findings"] if x["blame"] == "device"]
    if not faults:
        raise GinghamError(
            "This report finds no fault with a device, so there is nothing to bundle."
        )
    for device in content["devices"]:
        if device.get("id", "") == faults[0].get("device", ""):
            alike = [
                x for x in list_devices() if (x.api, x.name) == (device["api"], device["name"])
            ]
            if not alike:
                raise GinghamError(f"{device['name']} is not in this machine. Bundle where it is.")
            os.environ.setdefault("GINGHAM_DEVICE", alike[0].label)
