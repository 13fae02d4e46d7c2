"""The 16-bit and int8 products. Which gates apply depends on the processor's instructions."""

import re
from dataclasses import replace
from pathlib import Path

import pytest

from benchmarks.cpu import gates, precision_cases
from benchmarks.cpu.precision_cases import FLOAT32, PYTORCH
from pykernels import _native

WORK = {"matmul": precision_cases.matmuls, "convolution": precision_cases.convolutions}
EACH_WORK = pytest.mark.parametrize("work", WORK)


def uses(flags):
    return _native.current_isa() in ("avx512", "neon") and re.search(
        rf"\b({flags})\b", Path("/proc/cpuinfo").read_text()
    )


@pytest.fixture
def hold_to(hold, measure, small):
    def check(gate, work, dtype, peer):
        title = f"{dtype} {work} against {peer}"
        cases = (replace(case, to_host=precision_cases.to_host) for case in WORK[work](dtype, peer, small))
        hold(
            gate._replace(title=title),
            lambda: {each.name: each.ratio for each in measure(title, cases, "fma")},
        )

    return check


@EACH_WORK
def test_float16(hold_to, work):
    hold_to(gates.SIXTEEN_BITS, work, "float16", FLOAT32)


@EACH_WORK
def test_bfloat16(hold_to, work):
    hold_to(gates.SIXTEEN_BITS, work, "bfloat16", PYTORCH if uses("avx512_bf16|bf16") else FLOAT32)


@EACH_WORK
def test_int8(hold_to, work):
    has_quads = work == "matmul" and uses("avx512_vnni|asimddp")
    hold_to(gates.INT8_WITH_VNNI if has_quads else gates.INT8, work, "int8", FLOAT32)
