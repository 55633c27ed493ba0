"""The one timing loop. A suite is a file that hands its workloads to `main`.

    python benchmarks/SUITE.py [NAME ...]    prints one JSON line for each

A workload builds itself, and returns a function that does one step and waits for its result. `first_s` is
the first step's time. `warm_s` adds the warming up, which goes past the early checks. The steps after that are
timed one by one.
"""

import argparse
import json
import statistics
import time

WARM_STEPS, WARM_SECONDS, FEWEST_STEPS = 30, 60, 3

parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
parser.add_argument("names", nargs="*")
parser.add_argument("--list", action="store_true", help="print the names")
parser.add_argument("--once", action="store_true", help="run one step, as for GINGHAM_CHECK=strict")
parser.add_argument("--seconds", type=float, default=3, help="how long to time each")
parser.add_argument("--steps", type=int, help="time so many, as processes in step must")
parser.add_argument("--take-turns", action="store_true", help="once warm, wait for a line on stdin")


def times_of(step, seconds, most=None, fewest=1):
    times, stop = [], time.perf_counter() + seconds
    while len(times) != most and (len(times) < fewest or time.perf_counter() < stop):
        started = time.perf_counter()
        step()
        times.append(time.perf_counter() - started)
    return times


def measure(build, options):
    step, started = build(), time.perf_counter()
    answer = step()
    found = {"answer": answer, "first_s": round(time.perf_counter() - started, 1)}
    if options.once:
        return found
    found["warm_steps"] = len(
        times_of(step, WARM_SECONDS, WARM_STEPS, WARM_STEPS * bool(options.steps) or 1)
    )
    found["warm_s"] = round(time.perf_counter() - started, 1)
    if options.take_turns:
        print("warm", flush=True)
        input()
    times = times_of(step, options.seconds, options.steps, options.steps or FEWEST_STEPS)
    median, mean = (round(f(times) * 1e3, 3) for f in (statistics.median, statistics.mean))
    return found | {"ms": median, "mean_ms": mean}


def main(workloads, summarise):
    """`summarise` takes the first step's result. It gives an `answer`, the `device` and its `peak_mib`."""
    options = parser.parse_args()
    if unknown := set(options.names) - set(workloads):
        parser.error(f"there is no workload {unknown.pop()}. Use any of: {' '.join(workloads)}")
    if options.list:
        return print(*workloads)
    for name in options.names or workloads:
        found = measure(workloads[name], options)
        print(json.dumps({"workload": name} | found | summarise(found["answer"])), flush=True)
