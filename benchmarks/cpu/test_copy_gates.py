"""No copy that is not needed: what whole processes take, beside what their plans say that they take."""

import json
import subprocess
import sys

import pytest

from benchmarks.cpu import copies

MIB = 2**20
SPARE_IN_TRAINING = 200 * MIB  # For the traced graph, the commands, generated code and threads' scratch.
SPARE_SHARE = 0.6  # Of the weights, in inference. It is under 1, so that a second copy cannot hide in it.


@pytest.fixture
def measured(report, small, tmp_path):
    def figures_of(work):
        if small:
            return copies.WORK[work](True, tmp_path)
        command = [sys.executable, "-m", "benchmarks.cpu.copies", work, tmp_path]
        figures = json.loads(subprocess.check_output(command))
        report.append(f"{work}, in MiB: {', '.join(f'{key} {n / MIB:.0f}' for key, n in figures.items())}")
        return figures

    return figures_of


def test_a_step(measured, small):
    """While they are kept, the module and the program each hold the weights, but no zeros."""
    dropped, eager = measured("step, dropped"), measured("eager step")
    if small:
        return
    kept = measured("step, kept")
    assert dropped["peak"] < eager["peak"]
    assert dropped["peak"] - dropped["start"] < dropped["plans"] + SPARE_IN_TRAINING
    assert kept["peak"] - kept["start"] < kept["plans"] + 2 * kept["weights"] + SPARE_IN_TRAINING


def test_two_plans_and_a_loaded_one(measured, small):
    two, loaded = measured("two plans"), measured("loaded plan")
    if small:
        return
    spare = SPARE_SHARE * two["weights"]
    assert two["end"] - two["start"] < two["plans"] + spare
    assert two["saving"] < spare
    assert loaded["peak"] - loaded["start"] < loaded["plans"] + spare
