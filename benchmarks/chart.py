"""Draws the README's chart from the JSON files that `make bench` writes."""

import json
import sys
from pathlib import Path

import numpy as np
from matplotlib import rc_context
from matplotlib.figure import Figure

from benchmarks.contest import geometric_mean


def charted_rows(results: Path) -> list[dict]:
    run = json.loads(results.read_text())
    rows = [each["extra_info"] for each in run["benchmarks"] if each["extra_info"].get("is_charted")]
    if not rows:
        raise SystemExit(f"{results} has no timings; run `make bench` first")
    return rows


def draw(runs: list[Path], picture: Path) -> None:
    """Each case is its median over the runs."""
    rows = []
    for alike in zip(*map(charted_rows, runs), strict=True):
        medians = {case: np.median([row["ratios"][case] for row in alike]) for case in alike[0]["ratios"]}
        rows.append(alike[0] | {"ratios": medians})
    figure = Figure(figsize=(8, 1.1 + 0.4 * len(rows)), layout="constrained")
    axes = figure.subplots()
    for place, row in enumerate(rows):
        ratios, mean = sorted(row["ratios"].values()), geometric_mean(row["ratios"].values())
        heights = place + np.random.default_rng(0).uniform(-0.18, 0.18, len(ratios)) * (len(ratios) > 1)
        colours = ["#2a7ab9" if ratio >= 1 else "#c8553d" for ratio in ratios]
        axes.scatter(ratios, heights, s=14, c=colours, alpha=0.7, linewidths=0)
        axes.plot([mean, mean], [place - 0.3, place + 0.3], color="black")
    axes.axvline(1, color="grey", linewidth=1, zorder=0)
    axes.set_xscale("log", base=2)
    axes.xaxis.set_major_formatter("{x:g}")
    labels = [f"{row['title']}: {geometric_mean(row['ratios'].values()):.2f}" for row in rows]
    axes.set_yticks(range(len(rows)), labels)
    axes.invert_yaxis()
    axes.set_xlabel("The fastest peer's time over ours. A dot is a case, and a bar the geometric mean.")
    axes.set_title(rows[0]["machine"], loc="left", fontsize="medium")
    axes.spines[["top", "right"]].set_visible(False)
    with rc_context({"svg.fonttype": "none", "svg.hashsalt": "speed"}):
        figure.savefig(picture, metadata={"Date": None, "Creator": None})


if __name__ == "__main__":
    draw(list(map(Path, sys.argv[1:-1])), Path(sys.argv[-1]))
