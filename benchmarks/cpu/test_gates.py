"""The kernels against their peers, and against the machine's limits. `gates.py` has the targets."""

import os
import subprocess
import sys
import time
from dataclasses import replace
from functools import cache

import pytest

import pykernels as pk
from benchmarks import work
from benchmarks.contest import OURS, ROUNDS, ratios_of
from benchmarks.cpu import conv_cases, gates, limits, matmul_cases, spmv_cases
from pykernels import _native


@pytest.fixture(scope="module")
def matmuls(measure, small):
    """Several gates read the same timings."""
    return cache(lambda: measure("matmul", matmul_cases.cases(small), "fma"))


def test_matmul(hold, matmuls):
    hold(gates.MATMUL, lambda: ratios_of(matmuls()), is_charted=True)


def test_thin_matmul(hold, matmuls):
    hold(
        gates.THIN_MATMUL,
        lambda: ratios_of(each for each in matmuls() if "thin" in each.kinds),
        is_charted=True,
    )


def test_large_matmul_nears_the_peak(hold, small):
    threads, rounds = pk.get_num_threads(), 1 if small else ROUNDS
    cases = matmul_cases.large_cases(small)
    hold(gates.FMA_PEAK, lambda: {c.name: limits.share_of_fma_peak(c, threads, rounds) for c in cases})


def test_avx2(hold, matmuls):
    if _native.current_isa() != "avx2" or not all("Haswell" in each for each in limits.blas_kernels()):
        assert os.environ.get("PYKERNELS_ISA") != "avx2", "OpenBLAS is not using its Haswell kernels"
        pytest.skip("it needs PYKERNELS_ISA=avx2 and OPENBLAS_CORETYPE=Haswell")
    hold(gates.AVX2, lambda: {each.name: each.seconds["NumPy"] / each.seconds[OURS] for each in matmuls()})


@pytest.mark.parametrize(("op", "beta"), gates.CONVOLUTIONS)
def test_conv(hold, measure, small, op, beta):
    gate, cases = gates.CONVOLUTIONS[op, beta], conv_cases.cases(op, beta, small)
    is_charted = beta == (op == "conv2d_backward_data")
    hold(gate, lambda: ratios_of(measure(gate.title, cases, "fma")), is_charted)


def test_filter_gradients_of_few_channels(hold, measure, small):
    gate = gates.FEW_CHANNELS
    hold(gate, lambda: ratios_of(measure(gate.title, conv_cases.few_channel_cases(small), "fma")))


def test_convolutions_of_one_channel(hold, measure, small):
    gate = gates.ONE_CHANNEL
    hold(gate, lambda: ratios_of(measure(gate.title, conv_cases.one_channel_cases(small), "fma")))


def test_beta_is_nearly_free(hold, measure, small):
    hold(
        gates.BETA,
        lambda: ratios_of(measure("beta=1 against beta=0", conv_cases.beta_cases(small), "fma")),
    )


def test_spmv(hold, measure, small, pytestconfig):
    cases = spmv_cases.cases(small, pytestconfig.getoption("matrices"))
    hold(gates.SPMV, lambda: ratios_of(measure("spmv", cases, "copy")), is_charted=True)


def test_unstructured_spmv(hold, measure, small):
    assert small or not spmv_cases.missing_peers(), "the gate needs the peers that `make bench` installs"
    gate, cases = gates.UNSTRUCTURED_SPMV, spmv_cases.unstructured(small)
    hold(gate, lambda: ratios_of(measure(gate.title, cases, "copy", rounds=3)), is_charted=True)


def test_a_large_band_nears_copy_bandwidth(hold, measure, small, machine_limits):
    def shares():
        outcomes = measure("spmv beyond the caches", spmv_cases.beyond_the_caches(small), "copy")
        return {each.name: each.rate / machine_limits["copy"] for each in outcomes}

    hold(gates.COPY_BANDWIDTH, shares)


def test_one_call(hold, measure):
    case = matmul_cases.case((8, 8, 8), "NN", "float32")
    hold(gates.ONE_CALL, lambda: ratios_of(measure("one call", [case], "fma", rounds=100)), is_charted=True)


@pytest.fixture
def busy_core():
    """Holds all our threads to two cores, and keeps one of those busy."""

    def confine(cores):
        for thread in os.listdir("/proc/self/task"):
            os.sched_setaffinity(int(thread), cores)

    cores = sorted(os.sched_getaffinity(0))
    with subprocess.Popen([sys.executable, "-c", "while True: pass"]) as process:
        os.sched_setaffinity(process.pid, cores[-1:])
        confine(cores[-2:])
        yield
        process.kill()
    confine(cores)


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


def test_a_slowed_kernel_fails_its_gate(hold, measure, small):
    if small:
        pytest.skip("it needs timings")
    case = matmul_cases.case((256, 256, 256), "NN", "float32")
    slowed = replace(case, ours=lambda: [case.ours() for _ in range(3)][-1])
    with pytest.raises(AssertionError, match=case.name):
        hold(
            gates.MATMUL._replace(title="slowed on purpose"),
            lambda: ratios_of(measure("slowed", [slowed], "fma")),
        )
