"""Time a file's workloads on several platforms in one run.

    python side_by_side.py FILE [--only NAME ...] [--sides cuda gingham ...] [--wait SECONDS]
                                [--seconds SECONDS] [--mean] [--save results.json]

A side is a JAX platform, with any settings after commas: `gingham,GINGHAM_CHECK=off`. Every process
builds and warms up at once, and they are then timed one at a time. So `first_s` is inflated by the
crowd: run FILE alone for that figure. Ratios are to the first side. A workload that is not warm
after `--wait` seconds is a failure. Ratios are of medians, which hide stalls: use `--mean` and a longer
`--seconds` for the cost of the checks.
"""

import argparse
import json
import os
import select
import statistics
import subprocess
import sys
import time
from pathlib import Path

import jax
import numpy as np

rng = np.random.default_rng(0)
IS_ONCE = sys.argv[1:2] == ["--once"]


def normal(*shape, dtype=np.float32, scale=1.0):
    return jax.device_put((rng.standard_normal(shape, np.float32) * scale).astype(dtype))


def integers(high, *shape):
    return jax.device_put(rng.integers(0, high, shape, np.int32))


def calling(function, *arguments):
    compiled = jax.jit(function)
    return lambda: compiled(*arguments)


def measure(name, build):
    started = time.perf_counter()
    unit = build()
    first = jax.block_until_ready(unit())
    first_s = time.perf_counter() - started
    # Past the densest of any early checks.
    for warmed in range(20):
        jax.block_until_ready(unit())
        if warmed > 1 and time.perf_counter() > started + first_s + 15:
            break
    if os.environ.get("TAKE_TURNS"):
        print("warm", flush=True)
        input()
    times, stop = [], time.perf_counter() + float(os.environ.get("TAKE_TURNS", 1.5))
    while len(times) < 3 or time.perf_counter() < stop:
        started = time.perf_counter()
        jax.block_until_ready(unit())
        times.append(time.perf_counter() - started)
    return {
        "workload": name,
        "device": jax.devices()[0].device_kind,
        "ms": round(statistics.median(times) * 1e3, 3),
        "mean_ms": round(statistics.mean(times) * 1e3, 3),
        "first_s": round(first_s, 1),
        "answer": float(np.abs(np.asarray(jax.tree.leaves(first)[0], np.float64)).mean()),
        "peak_mib": (jax.devices()[0].memory_stats() or {}).get("peak_bytes_in_use", 0) >> 20,
    }


def main(workloads):
    if sys.argv[1:] == ["--list"]:
        return print(*workloads)
    for name in sys.argv[1 + IS_ONCE :] or workloads:
        if IS_ONCE:
            jax.block_until_ready(workloads[name]()())
            print(name, "has run", flush=True)
        else:
            print(json.dumps(measure(name, workloads[name])), flush=True)


def start(file, name, side, seconds):
    platform, *settings = side.split(",")
    env = os.environ | {
        "JAX_PLATFORMS": platform,
        "TAKE_TURNS": str(seconds),
        "XLA_PYTHON_CLIENT_PREALLOCATE": "false",
    }
    env |= dict(setting.split("=") for setting in settings)
    return subprocess.Popen([sys.executable, file, name], env=env, text=True, stdin=-1, stdout=-1)


def answer(process, seconds):
    if select.select([process.stdout], [], [], max(seconds, 0))[0] and (
        line := process.stdout.readline()
    ):
        return line
    process.kill()
    return None


def compare(options):
    names = (
        options.only
        or subprocess.check_output([sys.executable, options.file, "--list"], text=True).split()
    )
    running = {
        (name, side): start(options.file, name, side, options.seconds)
        for name in names
        for side in options.sides
    }
    deadline = time.monotonic() + options.wait
    warm = [key for key, process in running.items() if answer(process, deadline - time.monotonic())]
    results = {}
    for key in warm:
        print(file=running[key].stdin, flush=True)
        if line := answer(running[key], options.seconds + 30):
            results[key] = json.loads(line)
            print(key[1], line, end="", flush=True)
    failed = len(results) < len(running)
    peer, *others = options.sides
    figure = "mean_ms" if options.mean else "ms"
    for side in others:
        ratios = {
            n: results[n, side][figure] / results[n, peer][figure]
            for n in names
            if {(n, side), (n, peer)} <= results.keys()
        }
        print(*(f"{n} {ratios[n]:.2f}" if n in ratios else f"{n} FAILED" for n in names), sep=", ")
        mean = statistics.geometric_mean(ratios.values())
        print(f"{side}: {mean:.2f} times {peer} on {len(ratios)} of {len(names)}")
    if options.save:
        saved = {
            side: {n: results[n, side] for n in names if (n, side) in results}
            for side in options.sides
        }
        options.save.write_text(json.dumps(saved, indent=1) + "\n")
    return failed


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("file")
    parser.add_argument("--only", nargs="+")
    parser.add_argument("--sides", nargs="+", default=["cuda", "gingham"])
    parser.add_argument("--wait", type=float, default=300)
    parser.add_argument("--seconds", type=float, default=1.5)
    parser.add_argument("--mean", action="store_true")
    parser.add_argument("--save", type=Path)
    sys.exit(compare(parser.parse_args()))
