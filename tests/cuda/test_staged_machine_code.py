"""What ptxas makes of staged expressions. On a card the driver compiles them with the same assembler."""

import subprocess

import numpy as np
import pytest

import scheduler
from pykernels import _native
from pykernels._codegen.map_ptx import Kernel
from scheduler.ops.staged import loop_nest
from scheduler.program import editor_of
from tests.emulator.harness import find_nvcc
from tests.support.elementwise import every_elementwise_op
from tests.support.machine_code import opcodes_in

pytestmark = pytest.mark.skipif(_native.CUDA_VERSION is None, reason="built without CUDA")


def kernels_of(p, monkeypatch):
    """The stage pass is the same on every device, so a CPU plan that compiles nothing will do."""
    monkeypatch.setattr(
        "scheduler.devices.cpu.staged_for_host", lambda *given: _native.prepare(_native.reserve(), [], [])
    )
    return [Kernel(loop_nest(command)[0]) for command in scheduler.compile(p).commands if command.staging]


def assembled(kernel, folder):
    """Its SASS opcodes for an H100, in order."""
    source, image = folder / "staged.ptx", folder / "staged.cubin"
    source.write_text(kernel.source())
    subprocess.run([find_nvcc(), "-cubin", "-arch=sm_90", "-o", image, source], check=True)
    (opcodes,) = opcodes_in(image).values()
    return [each for each in opcodes if each != "NOP"]


@pytest.mark.parametrize("dtype", ["int32", "int64", "float32", "float64"])
def test_it_takes_every_opcode(dtype, tmp_path, monkeypatch):
    for name in ("_LEAST_ELEMENTS", "_LONGEST_CHUNK"):  # One copy of each is enough.
        monkeypatch.setattr(f"pykernels._codegen.map_ptx.{name}", 1)
    kernels = kernels_of(every_elementwise_op((2**15 + 1,), dtype), monkeypatch)
    assert kernels
    for kernel in kernels:
        assert not any(each.startswith(("LDL", "STL")) for each in assembled(kernel, tmp_path))


@pytest.mark.parametrize("dtype", ["float16", "bfloat16", "float64"])
@pytest.mark.parametrize("shape", [(2**15,), (2**15 + 2,), (2**15 + 1,), (3, 2**31)])
def test_it_takes_narrow_types_bools_and_sums(dtype, shape, tmp_path, monkeypatch):
    p = scheduler.Program()
    x, mask = p.input("x", shape, dtype), p.input("mask", shape[-1], bool)
    y = p.where(mask, x, 0)
    for name, view in {"y": y, "is_positive": y > 0, "total": p.sum(y)}.items():
        p.output(name, view)
    (kernel,) = kernels_of(p, monkeypatch)
    assert "SHFL.BFLY" in assembled(kernel, tmp_path)


@pytest.mark.parametrize("channels", [64, 24])
@pytest.mark.parametrize(("is_gradient", "most"), [(False, 15), (True, 20)])
def test_batch_norm_is_bound_by_memory(is_gradient, most, channels, tmp_path, monkeypatch):
    """The code is straight, so its length is what each thread issues."""
    p = scheduler.Program()
    x, dy = (p.cast(p.input(name, (128, 56, 56, channels), "bfloat16"), np.float32) for name in ("x", "dy"))
    mean, scale, bias, slope = (p.input(name, (1, 1, 1, channels), np.float32) for name in "abcd")
    y = editor_of(p).emit("normalize", (x, mean, scale, bias))
    p.output("y", p.cast(y + dy * slope if is_gradient else p.relu(y), "bfloat16"))
    (kernel,) = kernels_of(p, monkeypatch)
    opcodes = assembled(kernel, tmp_path)
    assert len(opcodes) <= most * kernel.chunk * kernel.units_a_thread
    accesses = {each for each in opcodes if each.startswith(("LDG", "STG", "LDS", "STS", "LDL", "STL"))}
    assert accesses == {"LDG.E.128", "STG.E.128"}
