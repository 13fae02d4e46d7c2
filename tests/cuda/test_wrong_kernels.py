"""Tuning and the self-test, on a copy of the package in whose PTX some kernels have been spoiled."""

import re

import pytest

from pykernels import _native, _selftest
from pykernels._selftest import Fault
from tests.support.spoiling import HOPPER_FAULTS, run_python, spoiled_copy

pytestmark = pytest.mark.skipif(_native.CUDA_VERSION is None, reason="built without CUDA")
TRAPS, MISCOUNTS = "gemm_float32_64_strided_kn", "hopper_float16_64x64_tma_kn"
TRAPS_IN_FLOAT32, LACKS_REGISTERS = "hopper_bfloat16_128x128_tma_kn", "hopper_bfloat16_128x256_tma_kk"
TRAPS_IN_TUNING = """
import numpy as np, scheduler
p = scheduler.Program()
p.output("y", p.constant(np.ones((64, 64), np.float32)) @ np.ones((64, 64), np.float32))
scheduler.compile(p, "cuda", tune=True, disable="simplify")
"""
WANTS_REGISTERS = """
import numpy as np, scheduler
from pykernels import _native
_native.context_for_device(0).assume_multiprocessors(1)
p = scheduler.Program()
p.output("y", p.input("a", (128, 64), "bfloat16") @ p.input("b", (256, 64), "bfloat16").T)
print(scheduler.compile(p, "cuda", tune=True, disable="simplify").explain())
"""
TUNING = """
import numpy as np, pytest, scheduler
a, b = np.random.default_rng(0).integers(-2, 3, (2, 256, 256)).astype(np.float16)
p = scheduler.Program()
p.output("y", p.constant(a) @ b)
with pytest.warns(RuntimeWarning, match="gave a wrong result"):
    plan = scheduler.compile(p, "cuda", tune=True, disable="simplify")
np.testing.assert_array_equal(scheduler.run(plan)["y"].numpy(), a @ b)
print(plan.explain())
"""


@pytest.fixture(scope="module")
def python(tmp_path_factory):
    faults = {
        TRAPS: (rb"cp\.async\.commit_group;", b"trap;"),
        TRAPS_IN_FLOAT32: (rb"st\.global\.v2\.[bfu]32[^;]*;", b"trap;"),
        LACKS_REGISTERS: (rb"\.minnctapersm 1", b".minnctapersm 2"),
        MISCOUNTS: HOPPER_FAULTS["wrong result"],
    }
    folder = spoiled_copy(tmp_path_factory.mktemp("spoiled"), faults)
    return lambda *arguments: run_python(folder, folder, *arguments, PYKERNELS_HOPPER="1")


def test_the_selftest_names_just_the_spoiled_kernels(python):
    done = python("-m", "pykernels", "selftest")
    failures = dict(re.findall(r"FAILED (\w+): (.*)", done.stdout))
    assert (done.returncode, failures.keys()) == (1, {TRAPS, MISCOUNTS, TRAPS_IN_FLOAT32, LACKS_REGISTERS}), (
        done.stdout
    )
    assert "CUDA_ERROR" in failures[TRAPS]
    assert "results are wrong" in failures[MISCOUNTS]
    assert "with a float32 out" in failures[TRAPS_IN_FLOAT32]
    assert "80 registers" in failures[LACKS_REGISTERS]
    assert done.stdout.rindex("FAILED") < done.stdout.index("kernels are right")
    right, total = map(int, re.search(r"(\d+) of (\d+) kernels are right", done.stdout).groups())
    assert right == total - 4 > 170


def test_tuning_refuses_a_wrong_kernel(python):
    done = python("-c", TUNING)
    assert done.returncode == 0, done.stderr
    assert re.search(f"refused .* matmul by {MISCOUNTS}: its result is wrong", done.stdout)
    assert MISCOUNTS not in done.stdout.split("\ntune:")[0]


def test_a_trap_in_tuning_names_the_kernel_and_the_line(python):
    message = python("-c", TRAPS_IN_TUNING).stderr.splitlines()[-1]
    assert re.search(f"{TRAPS} for matmul at <string>:4 .*CUDA_ERROR.*context is lost.*selftest", message)


def test_tuning_leaves_out_a_kernel_that_lacks_registers(python):
    done = python("-c", WANTS_REGISTERS)
    assert re.search(f"refused .*{LACKS_REGISTERS} was compiled with 80 registers", done.stdout), done.stderr


def test_the_selftest_reports_a_fault_before_it_goes_on(monkeypatch):
    reported = []

    def messages(device, group, first):
        yield from ({"starting": "spoiled", "number": 0}, {"fault": "wrong", "used": ["spoiled"]})
        assert reported == [Fault("spoiled", "wrong")]
        yield {"finished": True}

    monkeypatch.setattr(_selftest, "_messages", messages)
    assert list(_selftest.check(0, "others", reported.append).faults) == ["spoiled"]
