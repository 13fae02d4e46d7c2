"""Time and memory at ten times the usual size, against ten times those at the usual size."""

import subprocess
import sys

import pytest

from benchmarks.cpu import growth

MOST_TIME, MOST_MEMORY = 20, 12  # The usual sizes partly fit the caches, and the large ones do not.


def measured(work, scale):
    command = [sys.executable, "-m", "benchmarks.cpu.growth", work, str(scale)]
    return [*map(float, subprocess.check_output(command).split())]


@pytest.mark.parametrize("work", growth.WORK)
def test_growth(work, report, small, tmp_path):
    if small:
        assert growth.WORK[work](0.002, tmp_path)() is not None
        return
    (seconds, nbytes), (more_seconds, more_bytes) = (measured(work, scale) for scale in (1, 10))
    report.append(
        f"{work}: {seconds:.3f} s and {nbytes / 2**20:.0f} MiB grow by {more_seconds / seconds:.1f} and "
        f"{more_bytes / nbytes:.1f}"
    )
    assert more_seconds < MOST_TIME * seconds
    assert more_bytes < MOST_MEMORY * nbytes
