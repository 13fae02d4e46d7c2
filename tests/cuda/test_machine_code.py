"""What ptxas made of the kernels, which the emulator cannot see."""

import os
import re
import subprocess
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest

import pykernels as pk
from pykernels import _native
from pykernels._codegen.description import describe
from pykernels._codegen.ptx import as_ptx
from scheduler.selftest.cases import shipped_kernels
from tests.emulator.harness import find_nvcc
from tests.support.arrays import SCALE
from tests.support.machine_code import opcodes_in, run_tool

pytestmark = pytest.mark.skipif(_native.CUDA_VERSION is None, reason="built without CUDA")


@pytest.fixture(scope="module", params=["sm_90", "sm_80"][:SCALE])  # Each takes long to disassemble.
def opcodes(request, tmp_path_factory):
    """For each kernel, the set of its SASS opcodes."""
    folder = tmp_path_factory.mktemp("images")
    for name, image in _native.images().items():
        if request.param == "sm_90" or not name.startswith("hopper"):
            (folder / f"{name}.fatbin").write_bytes(image)
            run_tool("cuobjdump", "--extract-elf", request.param, f"{name}.fatbin", folder=folder)
    with ThreadPoolExecutor(len(os.sched_getaffinity(0))) as pool:
        found = pool.map(opcodes_in, folder.glob("*.cubin"))
        return {name: set(used) for kernels in found for name, used in kernels.items()}


def test_every_kernel_has_machine_code(opcodes, request):
    is_hopper = request.node.callspec.params["opcodes"] == "sm_90"
    assert opcodes.keys() == {
        name for name in shipped_kernels() if is_hopper or not name.startswith("hopper")
    }


def test_nothing_spills(opcodes):
    assert [
        name for name, used in opcodes.items() if any(each.startswith(("LDL", "STL")) for each in used)
    ] == []


def test_tensor_cores_are_used_where_meant_and_nowhere_else(opcodes, request):
    meant = {"float16": "HMMA.16816.F32", "bfloat16": "HMMA.16816.F32.BF16", "tf32": "HMMA.1688.F32.TF32"}
    meant["int8"] = "IMMA.16832.S8.S8"
    for name, used in opcodes.items():
        wanted = meant.get(name.split("_")[1]) if name.startswith("gemm") else None
        if name.startswith("gemm_float64_128x64"):
            wanted = {"sm_80": "DMMA.884", "sm_90": "DMMA.16x8x4"}[request.node.callspec.params["opcodes"]]
        if attention := re.match(r"attention_(?!join)(?:[a-z]+_)?(b?float16)", name):
            wanted = meant[attention[1]]
        if name.startswith("grouped_mma"):
            wanted = meant[name.split("_")[2]]
        if hopper := re.match(r"hopper_(b?)float16_\d+x(\d+)", name):
            wanted = f"HGMMA.64x{hopper[2]}x16.F32{'.BF16' * len(hopper[1])}"
            moves = {"UTMALDG.5D", "UTMALDG.4D.IM2COL", "UTMASTG.5D", "UTMASTG.4D.IM2COL", "STSM.16.M88.4"}
            assert {*moves, "ACQBULK"} <= used, name  # The last is the wait for the kernel before.
        assert {each for each in used if "MMA" in each.split(".")[0]} == ({wanted} if wanted else set()), name


def test_the_fast_kernels_copy_asynchronously_in_whole_chunks(opcodes):
    fast = [name for name in opcodes if re.search("gemm.*(strided|gathered)|attention_(?!join)", name)]
    assert fast
    for name in fast:
        assert any(re.match(r"LDGSTS\..*\.128", each) for each in opcodes[name]), name
        assert "float16" not in name or any(each.startswith("LDSM") for each in opcodes[name]), name


def test_ptxas_neither_serialises_wgmma_nor_ignores_setmaxnreg(tmp_path):
    """It says so with a C75xx message."""

    def messages(name):
        image = bytes(_native.images()[name])
        # The report that the build kept, if it is of this very image, spares assembling it again.
        for kept in Path(__file__).parents[2].glob(f"build/temp*/{name}.log"):
            if kept.with_suffix(".fatbin").read_bytes() == image:
                return kept.read_text()
        start = image.index(b".version")
        (source := tmp_path / f"{name}.ptx").write_bytes(image[start : image.index(b"\0", start)])
        options = [
            "-cubin",
            "-gencode=arch=compute_90a,code=sm_90a",
            "-Xptxas=-v",
            "-o",
            source.with_suffix(".cubin"),
        ]
        return subprocess.run(
            [find_nvcc(), *options, source], capture_output=True, text=True, check=True
        ).stderr

    images = ("hopper_bfloat16", "hopper_float16")[:SCALE]  # They are one source, and slow to assemble.
    report = "".join(map(messages, images))
    assert (
        report.count("Compiling entry function") == sum(k.startswith(images) for k in shipped_kernels()) > 0
    )
    traders = re.findall(r"entry function '\w+x256_.*?Used (\d+) registers", report, re.DOTALL)
    assert set(traders) == {"168"}  # What setmaxnreg relies on.
    assert re.findall(r"C75\d\d.*", report) == []


@pytest.mark.parametrize("dtype", ["float32", "float64", "int32", "int64", "complex64", "complex128"])
def test_ptxas_takes_the_code_generated_for_a_matrix(dtype, tmp_path):
    dense = np.tril(np.random.default_rng(0).integers(-2, 3, (40, 40)))
    (source := tmp_path / "spmv.ptx").write_text(
        as_ptx(describe(pk.SparseMatrix(dense, dtype=dtype)._rows.native, 20))[0]
    )
    command = [
        find_nvcc(),
        "-cubin",
        "-arch=sm_80",
        "-Xptxas=-v",
        "-o",
        tmp_path / "spmv.cubin",
        source,
    ]
    done = subprocess.run(command, capture_output=True, text=True)
    assert (done.returncode, " 0 bytes spill stores" in done.stderr) == (0, True), done.stderr
