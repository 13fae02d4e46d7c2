"""Elementwise work, norms and stencils. `make bench-elementwise` runs these."""

import numpy as np
import pytest

from benchmarks import work
from benchmarks.contest import ratios_of
from benchmarks.cpu import elementwise_cases, gates
from benchmarks.cpu.conftest import THREADS
from benchmarks.cpu.elementwise_cases import CASES, IN_CACHE, OUT_OF_CACHE

SMALL = [(48, 768)]


@pytest.fixture
def numba_cases():
    pytest.importorskip("numba").set_num_threads(THREADS)
    return pytest.importorskip("benchmarks.cpu.numba_cases")


def test_in_cache(hold, measure, small):
    cases = (case(shape) for case in CASES for shape in (SMALL if small else IN_CACHE))
    hold(gates.ELEMENTWISE_IN_CACHE, lambda: ratios_of(measure("in cache", cases, "copy")))


@pytest.fixture(scope="module")
def out_of_cache(measure, small):
    cases = (case(shape) for case in CASES for shape in OUT_OF_CACHE)
    return [] if small else measure("out of cache", cases, "copy")


def test_out_of_cache(hold, out_of_cache):
    hold(gates.ELEMENTWISE_OUT_OF_CACHE, lambda: ratios_of(out_of_cache))


def test_share_of_copy_bandwidth(hold, out_of_cache, machine_limits):
    hold(
        gates.ELEMENTWISE_BANDWIDTH,
        lambda: {each.name: each.rate / machine_limits["copy"] for each in out_of_cache},
    )


def test_other_chains(hold, measure, small):
    cases = elementwise_cases.other_chains(SMALL[0] if small else IN_CACHE[-1])
    hold(gates.OTHER_CHAINS, lambda: ratios_of(measure("other chains", cases, "copy")))


def test_wave(hold, measure, small, numba_cases):
    sizes = [(64, 20)] if small else [(128, 1000), (512, 200), (2048, 20)]
    cases = (numba_cases.wave(*size, dtype) for dtype in (np.float32, np.float64) for size in sizes)
    hold(gates.WAVE, lambda: ratios_of(measure("wave stencil", cases, "copy")))


def test_conjugate_gradients(hold, measure, small, numba_cases):
    cases = (numba_cases.solver(name, matrix) for name, matrix in work.meshes(small))
    hold(gates.SOLVER, lambda: ratios_of(measure("solver", cases, "copy", rounds=3)))
