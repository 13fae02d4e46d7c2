"""Every shipped kernel runs, and the main loops use memory as they were meant to."""

import functools
import re

import numpy as np
import pytest

import pykernels as pk
from scheduler.selftest.cases import shipped_kernels
from tests.emulator import counters
from tests.support import catalogue, gpu

pytestmark = pytest.mark.gpu
TILED = dict(catalogue.tiled_cases())
CASES = TILED | dict(catalogue.hopper_cases()) | dict(catalogue.other_cases())


@functools.cache
def kernels_run_by(name):
    """Runs the case, and so checks it, once for both tests below."""
    catalogue.prefer("")
    with gpu.counting() as read:
        CASES[name]()
        return {name for name, kernel in read().kernels.items() if kernel.launches}


@pytest.mark.parametrize("name", CASES)
def test_small_case(name):
    if counters.is_emulated():
        kernels_run_by(name)
    else:
        CASES[name]()


@gpu.needs_emulator
def test_the_cases_run_every_shipped_kernel():
    executed = set().union(*map(kernels_run_by, CASES))
    assert len(executed) > 100
    assert {name for name in shipped_kernels() if gpu.has_hopper() or "hopper" not in name} == executed


@gpu.needs_emulator
@pytest.mark.parametrize("name", TILED)
def test_main_loops_have_no_bank_conflicts_and_waste_no_sectors(name):
    with gpu.counting() as read:
        TILED[name]()
        kernels = {
            name: kernel
            for name, kernel in read().kernels.items()
            if name.startswith("gemm") and kernel.launches
        }
    assert kernels
    for kernel_name, kernel in kernels.items():
        assert re.search("strided|gathered", kernel_name)
        last_copy = max(access.line for access in kernel.accesses if access.opcode.startswith("cp.async"))
        epilogue = min(a.line for a in kernel.accesses if a.line > last_copy and a.opcode.startswith("st."))
        main_loop = [access for access in kernel.accesses if access.loop_depth and access.line < epilogue]
        assert {access.space for access in main_loop} == {"global", "shared"}
        assert any(access.opcode.startswith(("ldmatrix", "ld.shared")) for access in main_loop)
        assert [access for access in main_loop if access.bank_conflicts] == []
        assert [access for access in kernel.accesses if access.wasted_sectors] == []


@gpu.needs_emulator
def test_beta_costs_one_read_of_out_and_zero_costs_none():

    dy, w, dx = (
        pk.to_device(catalogue.values(shape, "float16", (0, 2, 3, 1)))
        for shape in ((2, 64, 8, 8), (64, 32, 3, 3), (2, 32, 16, 16))
    )
    traffic = {}
    for beta in (0, 1):
        gpu.context().assume_multiprocessors(1)
        gpu.context().prefer_kernel("", False)  # What TMA moves is not counted.
        with gpu.counting() as read:
            pk.conv2d_backward_data(dy, w, dx, stride=2, padding=1, beta=beta)
            accesses = [
                a for kernel in read().kernels.values() for a in kernel.accesses if a.space == "global"
            ]
        traffic[beta] = np.array(
            [
                sum(a.bytes_requested for a in accesses if a.opcode.startswith(kind))
                for kind in ("ld.", "st.", "cp.")
            ]
        )
    assert traffic[0][:2].tolist() == [0, dx.nbytes]
    assert (traffic[1] - traffic[0]).tolist() == [dx.nbytes, 0, 0]
    # Each of the nine taps is fetched by one phase alone, so none multiplies by zeros.
    tiles_of_pixels = 2
    assert traffic[0][2] <= 9 * dy.nbytes + 2 * tiles_of_pixels * w.nbytes
