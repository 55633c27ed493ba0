"""`gingham report`."""

from pathlib import Path

from gingham.cli import output
from gingham.diagnosis import page


def report(path: Path, target: Path | None, as_json: bool) -> None:
    content = page.read_report(path)
    output.write_file(
        target := target or path.with_suffix(".html"), page.render(content, path.name), path
    )
    verdict = page.verdict_of(content).text
    if as_json:
        output.as_json(
            {"verdict": verdict, "findings": len(content["findings"]), "page": str(target)}
        )
    else:
        output.line(f"{verdict} See {target}.")
