"""`gingham compare`."""

import contextlib
import dataclasses
import sys
from collections.abc import Sequence
from pathlib import Path

from gingham.base.errors import GinghamError
from gingham.cli import output, script
from gingham.diagnosis.comparison import Comparer
from gingham.engine import local


def compare(path: Path, arguments: Sequence[str], steps: int | None, as_json: bool) -> int:
    local.observer = comparison = Comparer(steps)
    with contextlib.redirect_stdout(sys.stderr if as_json else sys.stdout):
        ending = script.run(path, arguments)
    divergence, calls = comparison.divergence, comparison.calls.total()
    skipped = sorted(comparison.skipped)
    if not divergence and script.failed(ending) and not isinstance(ending, KeyboardInterrupt):
        script.end_as(ending, path)
    if not calls:
        raise GinghamError(
            f"There was nothing to compare: {path} ran no program on one device without callbacks."
        )
    if as_json:
        output.as_json({
            "agree": not divergence,
            "parting": divergence and dataclasses.asdict(divergence),
            "calls": dict(+comparison.calls),
            "largest_difference": comparison.largest,
            "not_compared": skipped,
        })  # fmt: skip
    elif divergence:
        layer = f', in layer "{divergence.layer}"' if divergence.layer else ""
        place = f" ({divergence.source})" if divergence.source else ""
        step = f"step {divergence.step} of {divergence.program}"
        text = f"The device and the CPU first part at {step}{layer}{place}:"
        output.line(text, "bold red")
        output.line(divergence.message)
    else:
        output.line(
            f"The device and the CPU agree on {calls:,} calls of {len(+comparison.calls)} programs. "
            f"The largest difference is {comparison.largest:.1e} of a result's size.",
            "bold green",
        )
    if skipped and not as_json:
        output.line(f"Not compared, for their callbacks or several devices: {', '.join(skipped)}.")
    return output.FOUND if divergence else 0
