"""The one runner. It times a suite on several sides in one run, and prints a table.

    python benchmarks/side_by_side.py benchmarks/torch_jobs.py --sides cuda gingham gingham,GINGHAM_CHECK=off

A side is `cuda`, `cpu` or `gingham`, with any variables after commas. All processes build and warm up at
once, and are then timed one at a time. So the crowd inflates `first_s`: run a suite alone for that figure.
Ratios are to the first side, and of means, since medians hide stalls.
"""

import argparse
import json
import os
import re
import select
import statistics
import subprocess
import sys
import time
from pathlib import Path

from rich import box
from rich.console import Console
from rich.table import Table

SIDES = {
    "cuda": {"JAX_PLATFORMS": "cuda", "XLA_PYTHON_CLIENT_PREALLOCATE": "false"},
    "cpu": {"JAX_PLATFORMS": "cpu", "CUDA_VISIBLE_DEVICES": ""},
    "gingham": {"JAX_PLATFORMS": "gingham", "GINGHAM_TORCH": "on"},
}


def variables_of(side):
    platform, *settings = re.split(r",(?=\w+=)", side)
    return os.environ | SIDES[platform] | dict(x.split("=", 1) for x in settings)


def line_from(process, seconds):
    if select.select([process.stdout], [], [], max(seconds, 0))[0]:
        return process.stdout.readline()
    return process.kill()


def run(names, options):
    """Gives a side, a name and its figures, for each process that has lasted."""
    command = [sys.executable, options.suite, "--take-turns", "--seconds", str(options.seconds)]
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
    running = {
        (side, name): subprocess.Popen([*command, name], env=variables_of(side), **pipes)
        for name in names
        for side in options.sides
    }
    deadline = time.monotonic() + options.wait
    for key in [key for key, x in running.items() if line_from(x, deadline - time.monotonic())]:
        print(file=running[key].stdin, flush=True)
        if line := line_from(running[key], options.seconds + options.wait):
            print(key[0], line, end="", file=sys.stderr, flush=True)
            yield *key, json.loads(line)
        running[key].wait()


def ratios(results, side):
    peer = next(iter(results.values()))
    return {n: x["mean_ms"] / peer[n]["mean_ms"] for n, x in results[side].items() if n in peer}


def show(names, results):
    table = Table("ms a step (ratio), peak MiB", *results, box=box.MARKDOWN)
    each = {side: ratios(results, side) for side in results}

    def cell(side, name):
        if name not in each[side]:
            return "failed"
        found = results[side][name]
        return f"{found['mean_ms']:,.4g} ({each[side][name]:.2f}), {found['peak_mib']:,}"

    for name in names:
        table.add_row(name, *(cell(side, name) for side in results))
    means = (f"{statistics.geometric_mean(x.values()):.2f}" if x else "" for x in each.values())
    table.add_row("Geometric mean", *means)
    Console(width=240, markup=False).print(table)


def main():
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter
    )
    parser.add_argument("suite")
    parser.add_argument("--only", nargs="+", metavar="NAME")
    parser.add_argument("--sides", nargs="+", default=["cuda", "gingham"])
    parser.add_argument("--seconds", type=float, default=3, help="how long to time each")
    parser.add_argument("--wait", type=float, default=300, help="seconds in which all must be warm")
    parser.add_argument(
        "--crowd", type=int, default=8, help="workloads that share the card at once"
    )
    parser.add_argument("--save", type=Path, help="a JSON file, for chart.py")
    options = parser.parse_args()
    listing = [sys.executable, options.suite, "--list"]
    names = options.only or subprocess.check_output(listing, text=True).split()
    results = {side: {} for side in options.sides}
    for first in range(0, len(names), options.crowd):
        for side, name, found in run(names[first : first + options.crowd], options):
            results[side][name] = found
    show(names, results)
    if options.save:
        options.save.write_text(json.dumps(results, indent=1) + "\n")
    return any(len(x) < len(names) for x in results.values())


if __name__ == "__main__":
    sys.exit(main())
