"""The kernels against their peers, and against the machine's limits. `gates.py` has the floors."""

import os
import subprocess
import sys
import time
from dataclasses import replace
from functools import cache

import pytest

import pykernels as pk
from benchmarks import contest, work
from benchmarks.contest import OURS
from benchmarks.cpu import conv_cases, gates, limits, matmul_cases, spmv_cases
from pykernels import _native


def ratios_of(outcomes):
    return {outcome.name: outcome.ratio for outcome in outcomes}


@pytest.fixture(scope="module")
def matmuls(measure, small):
    """Several gates read the same timings."""
    return cache(lambda: measure("matmul", matmul_cases.cases(small), gates.MATMUL.target.least, "fma"))


def test_matmul(hold, matmuls):
    hold(gates.MATMUL, lambda: ratios_of(matmuls()), is_charted=True)


def test_thin_matmul(hold, matmuls):
    hold(
        gates.THIN_MATMUL,
        lambda: ratios_of(each for each in matmuls() if "thin" in each.kinds),
        is_charted=True,
    )


def test_large_matmul_nears_the_peak(hold, matmuls, machine_limits):
    hold(
        gates.FMA_PEAK,
        lambda: {o.name: o.rate / machine_limits["fma"] for o in matmuls() if "large" in o.kinds},
    )


def test_avx2(hold, matmuls):
    if _native.current_isa() != "avx2" or not all("Haswell" in each for each in limits.blas_kernels()):
        pytest.skip("it needs PYKERNELS_ISA=avx2 and OPENBLAS_CORETYPE=Haswell")
    hold(gates.AVX2, lambda: {each.name: each.seconds["NumPy"] / each.seconds[OURS] for each in matmuls()})


@pytest.mark.parametrize(("op", "beta"), gates.CONVOLUTIONS)
def test_conv(hold, measure, small, op, beta):
    gate, cases = gates.CONVOLUTIONS[op, beta], conv_cases.cases(op, beta, small)
    is_charted = beta == (op == "conv2d_backward_data")
    hold(gate, lambda: ratios_of(measure(gate.title, cases, gate.target.least, "fma")), is_charted)


def test_beta_is_nearly_free(hold, measure, small):
    hold(
        gates.BETA,
        lambda: ratios_of(measure("beta=1 against beta=0", conv_cases.beta_cases(small), 0.9, "fma")),
    )


@pytest.fixture(scope="module")
def spmvs(measure, small, pytestconfig):
    cases = spmv_cases.cases(small, pytestconfig.getoption("matrices"))
    return cache(lambda: measure("spmv", cases, gates.SPMV.target.least, "copy"))


def test_spmv(hold, spmvs):
    hold(gates.SPMV, lambda: ratios_of(spmvs()), is_charted=True)


def test_large_spmv_nears_copy_bandwidth(hold, spmvs, machine_limits):
    hold(
        gates.COPY_BANDWIDTH, lambda: {each.name: each.rate / machine_limits["copy"] for each in spmvs()[-2:]}
    )


def test_one_call(hold, measure):
    case = matmul_cases.case((8, 8, 8), "NN", "float32")
    hold(gates.ONE_CALL, lambda: ratios_of(measure("one call", [case], 1, "fma")), is_charted=True)


@pytest.fixture
def busy_core():
    with subprocess.Popen([sys.executable, "-c", "while True: pass"]) as process:
        os.sched_setaffinity(process.pid, [max(os.sched_getaffinity(0))])
        yield
        process.kill()


def gain_of_two_threads(call, rounds):
    """Of mean times, since a best round would hide every wait for the busy core."""
    totals = {1: 0.0, 2: 0.0}
    for threads in [1, 2] * rounds:
        pk.set_num_threads(threads)
        calls, start = 0, time.perf_counter()
        while (elapsed := time.perf_counter() - start) < 0.05:
            call()
            calls += 1
        totals[threads] += elapsed / calls
    return totals[1] / totals[2]


def test_a_busy_core(hold, small, busy_core):
    cases = [matmul_cases.case((40 if small else size,) * 3, "NN", "float32") for size in (64, 256, 1000)]
    cases += [conv_cases.case("conv2d", work.Layer(4 if small else 28, 128, 128, 3), 8, 0)]
    cases += [spmv_cases.case(name, matrix) for name, matrix in work.large_matrices(small)]
    hold(
        gates.BUSY_CORE,
        lambda: {each.name: gain_of_two_threads(each.ours, 1 if small else 8) for each in cases},
    )


def test_a_slowed_kernel_fails_its_gate():
    """Always timed. The margin is so wide that no machine's noise can matter."""
    case = matmul_cases.case((64, 64, 64), "NN", "float32")
    slowed = replace(case, ours=lambda: [case.ours() for _ in range(200)][-1])
    faults = gates.MATMUL.faults(ratios_of([contest.compete(slowed, rounds=2)]))
    assert [fault.partition(" is ")[0] for fault in faults] == [
        f"matmul: {case.name}",
        "matmul: the geometric mean",
    ]
    assert gates.MATMUL.faults({case.name: gates.MATMUL.target.mean + 0.01}) == []
