"""Draws what `side_by_side.py --save` wrote, as gingham's time over its peer's.

python benchmarks/chart.py benchmarks/everyday.json docs/everyday.svg
"""

import json
import statistics
import sys
from pathlib import Path

from matplotlib import pyplot
from side_by_side import ratios as ratios_of

if __name__ == "__main__":
    results = json.loads(Path(sys.argv[1]).read_text())
    _, (side, ours) = results.items()
    ratios = dict(sorted(ratios_of(results, side).items(), key=lambda x: -x[1]))
    mean, device = statistics.geometric_mean(ratios.values()), next(iter(ours.values()))["device"]
    pyplot.rcParams["svg.fonttype"] = "none"
    figure, axes = pyplot.subplots(figsize=(7, 4.4), layout="constrained", facecolor="white")
    bars = axes.barh(list(ratios), list(ratios.values()))
    axes.bar_label(bars, fmt="%.2f", padding=3, bbox={"color": "white", "pad": 1})
    axes.axvline(1, color="black", linewidth=1, zorder=0)
    axes.set(
        title=f"{device}, checks on: geometric mean {mean:.2f}",
        xlabel="gingham's time over JAX CUDA's (lower is better)",
    )
    axes.spines[["top", "right"]].set_visible(False)
    figure.savefig(sys.argv[2], metadata={"Date": None})
