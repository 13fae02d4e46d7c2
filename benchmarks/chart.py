"""Draws the README's chart from the JSON files that `make bench` and `make bench-models` write."""

import json
import sys
from collections import defaultdict
from pathlib import Path

import numpy as np
from matplotlib import rc_context
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from benchmarks.contest import OURS, geometric_mean

WIN, LOSS, PEER = "#2a7ab9", "#c8553d", "#a0a6ad"
Rows = dict[str, dict[str, float]]  # Each title's figures, by case or by contender.


def medians(results: list[dict], key: str) -> Rows:
    """A figure that was measured in several runs is its median."""
    found = defaultdict(lambda: defaultdict(list))
    for result in results:
        for case, figure in result.get(key, {}).items():
            found[result["title"]][case].append(figure)
    return {title: {case: np.median(each) for case, each in row.items()} for title, row in found.items()}


def draw_speed(axes: Axes, rows: Rows) -> None:
    for place, row in enumerate(rows.values()):
        ratios, mean = sorted(row.values()), geometric_mean(row.values())
        heights = place + np.random.default_rng(0).uniform(-0.18, 0.18, len(ratios)) * (len(ratios) > 1)
        colours = [WIN if ratio >= 1 else LOSS for ratio in ratios]
        axes.scatter(ratios, heights, s=14, c=colours, alpha=0.7, linewidths=0)
        axes.plot([mean, mean], [place - 0.3, place + 0.3], color="black")
    axes.axvline(1, color="grey", linewidth=1, zorder=0)
    axes.set_xscale("log", base=2)
    axes.xaxis.set_major_formatter("{x:g}")
    labels = [f"{title}: {geometric_mean(row.values()):.2f}" for title, row in rows.items()]
    axes.set_yticks(range(len(rows)), labels)
    axes.set_xlabel("The fastest peer's time over ours.\nA dot is a case, and a bar the geometric mean.")


def draw_memory(axes: Axes, rows: Rows) -> None:
    bars = [(title, name, peak / 2**20) for title, row in rows.items() for name, peak in row.items()]
    labels = [f"{title}: {name}" for title, name, _ in bars]
    colours = [WIN if name == OURS else PEER for _, name, _ in bars]
    axes.bar_label(axes.barh(labels, [mib for *_, mib in bars], color=colours), fmt="{:,.0f}", padding=3)
    axes.set_xlabel("The whole process's peak memory, in MiB")


def draw(runs: list[Path], picture: Path) -> None:
    results = [each["extra_info"] for run in runs for each in json.loads(run.read_text())["benchmarks"]]
    results = [each for each in results if each.get("is_charted")]
    machines = {each["machine"] for each in results}
    if len(machines) != 1:
        raise SystemExit(f"the chart needs results from one machine, but these are from {sorted(machines)}")
    panels = [(draw_speed, medians(results, "ratios")), (draw_memory, medians(results, "peaks"))]
    panels = [(draw_panel, rows) for draw_panel, rows in panels if rows]
    heights = [len(rows) if each is draw_speed else sum(map(len, rows.values())) for each, rows in panels]
    figure = Figure(figsize=(8.5, 1.6 + 0.28 * sum(heights)), layout="constrained")
    figure.suptitle(machines.pop(), fontsize="medium")
    column = figure.subplots(len(panels), squeeze=False, height_ratios=heights)[:, 0]
    for axes, (draw_panel, rows) in zip(column, panels, strict=True):
        draw_panel(axes, rows)
        axes.invert_yaxis()
        axes.spines[["top", "right"]].set_visible(False)
    with rc_context({"svg.fonttype": "none", "svg.hashsalt": "speed"}):
        figure.savefig(picture, metadata={"Date": None, "Creator": None})


if __name__ == "__main__":
    draw(list(map(Path, sys.argv[1:-1])), Path(sys.argv[-1]))
