"""A report as one HTML page, which needs no script and no network."""

import json
import linecache
import math
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

import jinja2

from gingham.base.errors import GinghamError
from gingham.base.messages import percentage
from gingham.runtime.report import FAILED_CHECKS, FORMAT_VERSION

TEXT_FIELDS = ("kind", "blame", "layer", "source", "repair")
CONTEXT = 2
LARGEST_SOURCE = 4 << 20


def read_report(path: Path) -> dict[str, Any]:
    remedy = "Name a file that GINGHAM_REPORT wrote"
    try:
        report: dict[str, Any] = json.loads(path.read_bytes())
        if (version := report["version"]) != FORMAT_VERSION and "findings" in report:
            raise GinghamError(
                f"{path} is a report of version {version!r}. Update gingham to read it."
            )
        texts = [x[key] for x in report["findings"] for key in TEXT_FIELDS]
        texts += [x[key] for x in report["devices"] for key in ("api", "name", "driver")]
        if not all(isinstance(x, str) for x in texts):
            raise TypeError
    except OSError as error:
        raise GinghamError(f"Cannot read {path}: {error.strerror}. {remedy}.") from None
    except (ValueError, RecursionError) as error:
        raise GinghamError(f"{path} is cut short, or is not JSON ({error}). {remedy}.") from None
    except (KeyError, TypeError):
        raise GinghamError(f"{path} is not a report of gingham's. {remedy}.") from None
    return report


class Headline(NamedTuple):
    tone: str
    text: str


def verdict_of(report: dict[str, Any]) -> Headline:
    faults = [x for x in report["findings"] if x["blame"] == "device"]
    if any(x["repair"] == "none" for x in faults):
        return Headline("bad", "The device went wrong, and gingham could not repair it.")
    if len(faults) < len(report["findings"]):
        also = " The device also went wrong, and was repaired." * bool(faults)
        return Headline("warn", f"The model made a NaN or an infinity, as it would on a CPU.{also}")
    if faults:
        return Headline("warn", "The device went wrong, and gingham repaired it.")
    if not report.get("counts", {"unknown": 1}):
        return Headline(
            "none", "Nothing was checked: the checks were off, or nothing ran on the device."
        )
    if report.get("counts", {}).get(FAILED_CHECKS):
        return Headline("warn", "Some checks could not be made. The others found nothing wrong.")
    return Headline("good", "The checks found nothing wrong.")


def excerpt(source: str) -> list[tuple[int, str, bool]]:
    """The lines around a finding's, if that Python file is on this machine."""
    file, _, line = source.rpartition(":")
    path = Path(file)
    try:
        if not (
            line.isdecimal() and path.suffix == ".py" and 0 < path.stat().st_size < LARGEST_SOURCE
        ):
            return []
    except (OSError, ValueError):
        return []
    numbers = range(max(int(line) - CONTEXT, 1), int(line) + CONTEXT + 1)
    lines = ((n, linecache.getline(file, n)) for n in numbers)
    return [(n, text.rstrip(), n == int(line)) for n, text in lines if text]


@dataclass(frozen=True)
class Plot:
    """Places run from 0 to 1."""

    points: list[tuple[float, float, bool, str]]
    """Each one's place, whether it is wrong, and its label."""
    ticks: list[tuple[float, str]]
    logarithmic: bool


def plot_of(details: dict[str, Any]) -> Plot | None:
    """Expected values across, and actual ones up. NaN and infinity are drawn at the top."""
    columns = [details.get(key, []) for key in ("expected", "actual")]
    samples = details.get("samples") or [(*pair, True) for pair in zip(*columns, strict=True)]
    finite = [float(x) for sample in samples for x in sample[:2] if math.isfinite(float(x))]
    if not finite:
        return None
    sizes = [abs(x) for x in finite if x] or [1.0]
    unit = min(sizes) if max(sizes) > 1e3 * min(sizes) else 0

    def scaled(x: float) -> float:
        return math.asinh(x / unit) if unit else x

    low, high = scaled(min(finite)), scaled(max(finite))
    low, high = (low - 1, high + 1) if low == high else (low, high)

    def place(text: str) -> float:
        return 0.9 * (scaled(float(text)) - low) / (high - low) if math.isfinite(float(text)) else 1

    marks = [low + (high - low) * n / 3 for n in range(4)]
    ticks = [(0.3 * n, f"{math.sinh(x) * unit if unit else x:.3g}") for n, x in enumerate(marks)]
    ticks += [(1.0, "NaN, ∞")] * (len(finite) < 2 * len(samples))
    points = [(place(a), place(b), wrong, f"expected {a}, got {b}") for a, b, wrong in samples]
    return Plot(points, ticks, bool(unit))


def render(report: dict[str, Any], name: str) -> str:
    templates = jinja2.Environment(loader=jinja2.PackageLoader(__package__), autoescape=True)
    templates.globals |= {
        "excerpt": excerpt,
        "plot_of": plot_of,
        "percentage": percentage,
        "zip": zip,
    }
    try:
        template = templates.get_template("report.html.jinja")
        return template.render(report=report, name=name, verdict=verdict_of(report))
    except (ValueError, TypeError, AttributeError, ArithmeticError, jinja2.UndefinedError) as error:
        raise GinghamError(
            f"{name} is damaged ({error}). Run the program again for a new one."
        ) from None
