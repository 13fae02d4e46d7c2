import platform
import re
from pathlib import Path

import numpy
import pytest
import scipy
import threadpoolctl
import torch

import pykernels as pk
from benchmarks import contest
from benchmarks.cpu import limits
from pykernels import _native

THREADS = 2


def machine():
    named = re.search(r"model name\s*: (.*)", Path("/proc/cpuinfo").read_text())
    return f"{named[1] if named else platform.machine()}, {_native.current_isa()}, {THREADS} threads"


@pytest.fixture(scope="session")
def machine_limits(report, small):
    pk.set_num_threads(THREADS)
    torch.set_num_threads(THREADS)
    threadpoolctl.threadpool_limits(THREADS)
    rounds = 1 if small else contest.ROUNDS
    found = {"fma": limits.fma_peak(THREADS, rounds), "copy": limits.copy_bandwidth(THREADS, rounds)}
    if not small:
        report += [
            machine(),
            f"NumPy {numpy.__version__}, SciPy {scipy.__version__}, "
            f"PyTorch {torch.__version__}, {limits.blas_kernels()}",
            f"limits: {found['fma'] / 1e9:.0f} GFLOP/s in float32, {found['copy'] / 1e9:.0f} GB/s copying",
            "",
        ]
    return found


@pytest.fixture(scope="session")
def measure(report, small, machine_limits):
    """Times the cases. Small ones are only checked."""

    def outcomes_of(title, cases, limit, rounds=contest.ROUNDS):
        if small:
            assert [contest.check(case) for case in cases]
            return []
        outcomes = [contest.compete(case, rounds) for case in cases]
        report.extend(contest.table(title, outcomes, machine_limits[limit]))
        return outcomes

    return outcomes_of


@pytest.fixture
def hold(benchmark, report, small, machine_limits):
    """Fails if the ratios that `find_ratios` gives are under the gate's floor."""

    def check(gate, find_ratios, is_charted=False):
        ratios = benchmark.pedantic(find_ratios, rounds=1)
        if small:
            return
        benchmark.extra_info.update(title=gate.title, ratios=ratios, is_charted=is_charted, machine=machine())
        report.extend([gate.summary(ratios), ""])
        assert not gate.faults(ratios)

    return check


@pytest.fixture
def chart_peaks(benchmark, machine_limits):
    """Gives what `find_peaks` does, which is each contender's bytes, and keeps that for the chart."""

    def record(title, find_peaks):
        peaks = benchmark.pedantic(find_peaks, rounds=1)
        benchmark.extra_info.update(title=title, peaks=peaks, is_charted=True, machine=machine())
        return peaks

    return record
