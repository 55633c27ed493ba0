"""Runs a user's script as Python would, and sums up what gingham did for it."""

import contextlib
import runpy
import sys
from collections.abc import Iterator, Sequence
from pathlib import Path

from gingham.base.errors import GinghamError
from gingham.base.forks import is_forked
from gingham.base.messages import percentage, say
from gingham.base.settings import read_settings
from gingham.devices.discovery import chosen
from gingham.engine import local
from gingham.frontends import keras2, pytorch
from gingham.frontends.tensorflow import version1
from gingham.runtime.report import (
    CALLS,
    CALLS_RUN_TWICE,
    FAILED_CHECKS,
    OPERATIONS_COMPARED,
    PROGRAMS_COMPARED,
    SEGMENTS_COMPARED,
    Report,
)


def run(script: Path | str, arguments: Sequence[str]) -> BaseException | None:
    """A string names a module. Returns what ended it early."""
    sys.argv = [str(script), *arguments]
    try:
        try:
            if isinstance(script, Path):
                sys.path[0] = str(script.resolve().parent)
                runpy.run_path(str(script), run_name="__main__")
            else:
                sys.path[0] = str(Path.cwd())
                runpy.run_module(script, run_name="__main__", alter_sys=True)
        except SystemExit:
            pytorch.finish()
            raise
        pytorch.finish()
    except BaseException as error:
        if isinstance(error, KeyboardInterrupt):
            sys.last_value = error  # So that the summary does not wait for a device that hangs.
        trace = error.__traceback__
        while trace and trace.tb_frame.f_globals.get("__name__") in (__name__, "runpy"):
            trace = trace.tb_next
        if isinstance(error, ImportError) and not trace:
            raise GinghamError(
                f"{error}. Check the name, and the folder that you are in."
            ) from None
        return error.with_traceback(trace)
    return None


def failed(ending: BaseException | None) -> bool:
    return bool(ending.code) if isinstance(ending, SystemExit) else ending is not None


def end_as(ending: BaseException | None, script: Path | str) -> None:
    """With the script's own exit code and traceback."""
    if isinstance(ending, Exception):
        if "GINGHAM_DEVICE" in str(ending):
            chosen(read_settings())  # Raises the cause, without JAX's traceback around it.
        sys.last_value = ending  # As Python leaves it, for whatever runs at exit.
        sys.excepthook(type(ending), ending, ending.__traceback__)
        named = script if isinstance(script, Path) else f"-m {script}"
        if version1.would_help(ending):
            say(f"this looks like a script for TensorFlow 1. Try `gingham run --tf1 {named}`.")
        elif keras2.would_help(ending):
            say(f"this looks like a script for Keras 2. Try `gingham run --keras2 {named}`.")
        sys.exit(1)
    if ending:
        raise ending


def summary() -> Iterator[str]:
    if is_forked():
        return
    if not local.opened:
        yield "nothing ran on a device. Gingham runs PyTorch, JAX, and the graphs of TensorFlow and Keras."
        return
    with contextlib.suppress(GinghamError):  # It has been reported as a finding.
        local.settled_report()
    report, infos = local.engine().report, (x.device.info for x in local.opened.values())
    yield f"ran on {', '.join(f'{x.name} ({x.label})' for x in infos)}."
    yield f"on the host: {', '.join(sorted(report.on_host)) or 'no operation of a compiled program'}."
    counts, repairs = report.counts, [x.repair for x in report.findings if x.blame == "device"]
    if read_settings().check == "off":
        yield "checked: nothing, since GINGHAM_CHECK=off."
    else:
        yield (
            f"checked: {percentage(report.verified)} of the work verified by running it twice "
            f"({counts[CALLS_RUN_TWICE]:,} of {counts[CALLS]:,} calls), "
            f"{counts['kernels audited']:,} kernels audited, {counts['copies checked']:,} copies verified."
            + f" {counts[FAILED_CHECKS]:,} {FAILED_CHECKS}."
            * bool(counts[FAILED_CHECKS])
        )
        yield from _comparisons(report)
    repairs += [f"{x} (remembered)" for device in report.devices for x in device["remembered"]]
    done = ", ".join(x for x in dict.fromkeys(repairs) if x != "none") or "nothing"
    unrepaired = " A fault could not be repaired." * ("none" in repairs)
    blamed = " A NaN or an infinity came from the model or its data." * any(
        x.blame == "model" for x in report.findings
    )
    yield f"repaired: {done}.{unrepaired}{blamed}"


def _comparisons(report: Report) -> Iterator[str]:
    kinds = {
        PROGRAMS_COMPARED: "whole programs",
        OPERATIONS_COMPARED: "single operations",
        SEGMENTS_COMPARED: "segments",
    }
    done = ", ".join(
        f"{report.counts[x]:,} {name}" for x, name in kinds.items() if report.counts[x]
    )
    if done or report.not_compared:
        left = ", ".join(sorted(report.not_compared)) or "nothing"
        yield f"compared with the framework's own CPU: {done or 'nothing'}. Not compared: {left}."
