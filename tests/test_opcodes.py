"""An opcode in the table must have arithmetic on both back ends, or the build fails."""

import shutil
import subprocess
from pathlib import Path

import pytest

from tests.emulator.harness import find_nvcc

CSRC = Path(__file__).parents[1] / "csrc"


@pytest.mark.parametrize(("back_end", "missing"), [("cpu", "on_vectors"), ("cuda", "compute")])
def test_an_opcode_with_no_arithmetic_does_not_compile(tmp_path, back_end, missing):
    if back_end == "cpu":
        command = [
            "c++",
            "-fsyntax-only",
            "-DPK_ISA=generic",
            "-DPK_GENERIC",
            CSRC / "cpu/kernels/map_steps.cpp",
        ]
    elif nvcc := find_nvcc():
        command = [nvcc, "-ptx", "-arch=sm_80", "--expt-relaxed-constexpr", CSRC / "cuda/kernels/map.cu"]
    else:
        pytest.skip("there is no nvcc")
    table = shutil.copytree(CSRC, tmp_path / "csrc") / "core/opcodes.h"
    table.write_text(table.read_text().replace("  X(Add,", '  X(Cube, "cube", 1, Floats, None) X(Add,'))
    done = subprocess.run(
        [*command, "-std=c++17", f"-I{tmp_path / 'csrc'}"], cwd=tmp_path, capture_output=True, text=True
    )
    errors = [line for line in done.stderr.splitlines() if "error" in line and "detected" not in line]
    assert done.returncode
    assert errors
    assert all(missing in line for line in errors), done.stderr
