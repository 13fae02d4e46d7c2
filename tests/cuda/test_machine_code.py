"""What ptxas made of the kernels, which the emulator cannot see."""

import os
import re
import shutil
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import pykernels as pk
from build_support import cuda_toolchain
from pykernels import _native
from pykernels._codegen.description import describe
from pykernels._codegen.ptx import as_ptx
from scheduler.selftest.cases import shipped_kernels
from tests.support.arrays import SCALE

pytestmark = pytest.mark.skipif(_native.CUDA_VERSION is None, reason="built without CUDA")
TOOLS = os.pathsep.join([*(f"{folder}/nvidia/cu13/bin" for folder in sys.path), os.environ["PATH"]])
OPCODE = re.compile(r"^ +/\*[0-9a-f]{4,}\*/ +(?:@!?\w+ )?([\w.]+)", re.MULTILINE)


@pytest.fixture(scope="module", params=["sm_90", "sm_80"][:SCALE])  # Each takes long to disassemble.
def opcodes(request, tmp_path_factory):
    """For each kernel, the set of its SASS opcodes."""
    cuobjdump = shutil.which("cuobjdump", path=TOOLS)
    assert cuobjdump, "install nvidia-cuda-cuobjdump and nvidia-cuda-nvdisasm"

    def disassemble(name, image):
        (path := folder / name).write_bytes(image)
        target = f"{request.param}a" if name.startswith("hopper") else request.param
        command = [cuobjdump, "--dump-sass", "--gpu-architecture", target, path]
        return subprocess.check_output(command, text=True, env=os.environ | {"PATH": TOOLS})

    folder, images = tmp_path_factory.mktemp("images"), _native.images()
    images = {
        name: image
        for name, image in images.items()
        if request.param == "sm_90" or not name.startswith("hopper")
    }
    with ThreadPoolExecutor(len(os.sched_getaffinity(0))) as pool:
        functions = "".join(pool.map(disassemble, images, images.values())).split("Function : ")[1:]
    return {function.split(maxsplit=1)[0]: set(OPCODE.findall(function)) for function in functions}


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
            [cuda_toolchain.find().nvcc, *options, source], capture_output=True, text=True, check=True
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
        cuda_toolchain.find().nvcc,
        "-cubin",
        "-arch=sm_80",
        "-Xptxas=-v",
        "-o",
        tmp_path / "spmv.cubin",
        source,
    ]
    done = subprocess.run(command, capture_output=True, text=True)
    assert (done.returncode, " 0 bytes spill stores" in done.stderr) == (0, True), done.stderr
