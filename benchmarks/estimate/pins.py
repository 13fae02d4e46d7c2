"""The counts that tests hold the kernels to. `make gpu-estimate ESTIMATE_OPTIONS=--pin` writes them anew."""

import csv
from pathlib import Path

from benchmarks.estimate import totals
from benchmarks.estimate.cases import CASES
from benchmarks.estimate.plans import compile_lazily, estimate
from benchmarks.estimate.workloads import training_step
from tests.support import networks

PATH = Path(__file__).with_suffix(".csv")
# The share by which each count may differ. Another nvcc writes other instructions, and so can change
# which blocks are sampled.
TOLERANCES = {"launches": 0, "bytes_moved": 0.03, "bytes_requested": 0.1, "instructions": 0.1}

Pins = dict[str, dict[str, int]]


def measure() -> Pins:
    """Each case, and each family of a step that has ResNet-50's kinds of layer and is quicker to count."""
    measured = {name: totals.overall([case.estimate()]) for name, case in CASES.items()}
    program, inputs = training_step(networks.resnet((2, 1), 64, 1000), (32, 3, 224, 224))
    families = totals.by_family(estimate(compile_lazily(program), inputs))
    measured |= {f"short ResNet step: {family}": families[family] for family in sorted(families)}
    return {name: {count: getattr(total, count) for count in TOLERANCES} for name, total in measured.items()}


def read(path: Path = PATH) -> Pins:
    with path.open(newline="") as file:
        return {row["name"]: {count: int(row[count]) for count in TOLERANCES} for row in csv.DictReader(file)}


def write(pins: Pins, path: Path = PATH) -> None:
    with path.open("w", newline="") as file:
        writer = csv.DictWriter(file, ["name", *TOLERANCES], lineterminator="\n")
        writer.writeheader()
        writer.writerows({"name": name, **counts} for name, counts in pins.items())


def differences(measured: Pins, pinned: Pins) -> list[str]:
    """A gain is one too, so that it is pinned before it can be lost again."""
    found = [f"{name}: no longer runs" for name in pinned if name not in measured]
    found += [f"{name}: not pinned" for name in measured if name not in pinned]
    return found + [
        f"{name}: {count} is {counts[count]:,}, but is pinned at {pinned[name][count]:,}"
        for name, counts in measured.items()
        for count, tolerance in TOLERANCES.items()
        if name in pinned and abs(counts[count] - pinned[name][count]) > tolerance * pinned[name][count]
    ]
