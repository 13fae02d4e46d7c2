"""engine="cudnn". On the emulator this tests our calls, against a stand-in, and not cuDNN."""

import json
import os
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

import pykernels as pk
import scheduler
from build_support import cuda_toolchain
from tests.emulator import counters
from tests.support import convolutions, gpu
from tests.support.arrays import FLOATS, generators, pick, wide
from tests.support.backends import Gpu
from tests.support.catalogue import GEOMETRY, values
from tests.support.layers import check_layer, random_layer
from tests.support.plans import program_with

pytestmark = pytest.mark.gpu
HERE = Path(__file__).parent
X, W = values((2, 8, 6, 6), "float32"), values((8, 8, 3, 3), "float32") / 8


@pytest.fixture
def wheel():
    found = [path for folder in sys.path if (path := Path(folder) / "nvidia/cudnn").exists()]
    return found[0] if found else pytest.skip("needs nvidia-cudnn-cu13")


def check_random_layers(dtype, count):
    for rng in generators(count):
        channels, filters = (pick(rng, 0, 1, 3, 8, 8, 16) for _ in range(2))
        layer = random_layer(rng, channels, filters, pick(rng, 1, 1, 2), 2, 7)
        # Some of cuDNN's algorithms transform their operands, which costs accuracy.
        check_layer(Gpu(), rng, *layer, dtype, slack=1 if counters.is_emulated() else 50, engine="cudnn")


@pytest.mark.parametrize("dtype", FLOATS)
def test_it_keeps_the_kernel_contract(dtype):
    check_random_layers(dtype, 40)


def test_our_declarations_agree_with_its_headers(wheel):
    includes = [
        f"-I{folder}"
        for folder in (HERE.parents[1] / "csrc", wheel / "include", cuda_toolchain.find().include)
    ]
    subprocess.run(
        ["g++", "-std=c++17", "-fsyntax-only", "-w", *includes, HERE / "cudnn_declarations.cpp"], check=True
    )


@gpu.needs_emulator
def test_the_real_library_accepts_every_kind_of_descriptor_that_we_build(wheel):
    for dtype in FLOATS:
        check_random_layers(dtype, 40)
    pk.conv2d(pk.to_device(X), pk.to_device(W), engine="cudnn", tf32=True)
    problems = counters.cudnn_problems()
    assert len({(x[0], x[1]) for x, *_ in problems}) == 8  # Four types in two formats.
    assert {conv[-1] for *_, conv in problems} == {0, 1, 3}
    x, w, y, conv = problems[0]
    planted = [[x, w, [*y[:-1], y[-1] + 1], conv], [x, w, y, [-1, *conv[1:]]]]
    rejected = subprocess.check_output(
        [sys.executable, HERE / "judge_descriptors.py", wheel / "lib/libcudnn.so.9"],
        input=json.dumps(problems + planted).encode(),
        env={name: value for name, value in os.environ.items() if name != "LD_LIBRARY_PATH"},
    )
    assert json.loads(rejected) == planted


@gpu.needs_emulator
def test_beta_is_cudnns_own_and_dense_operands_are_not_copied():
    x, w = (values(array.shape, "float16", (0, 2, 3, 1)) for array in (X, W))
    dy, filters, dx = map(pk.to_device, (x, w, x))
    with gpu.counting() as read:
        pk.conv2d_backward_data(dy, filters, dx, padding=1, beta=1, engine="cudnn")
        calls = read().calls
    assert (calls["cudnnConvolutionBackwardData"], calls["cuLaunchKernel"]) == (1, 0)
    expected = x + convolutions.backward_data(x, w, x.shape, groups=1, **GEOMETRY)
    np.testing.assert_allclose(wide(dx.numpy()), expected, rtol=1e-3, atol=1e-4)


def residual_step(engine):
    p, x, labels = program_with(x=X, labels=np.array([1, 5]))
    w = p.state("w", W)
    h = p.relu(p.conv2d(x, p.constant(W), padding=1, engine=engine))
    y = h + p.conv2d(h, w, padding=1, engine=engine)
    branch = p.conv2d(p.relu(p.conv2d(y, W, padding=1, engine=engine)), W, padding=1, engine=engine)
    loss = p.cross_entropy(p.mean(y + branch, (2, 3)), labels)
    w -= p.gradients(loss, [w])[0]
    p.output("loss", loss)
    return p


@pytest.mark.parametrize("disable", [(), "addto"])
def test_both_engines_train_alike_with_addto_and_without(disable):
    reference = scheduler.compile(residual_step("auto"), optimize=False)
    plans = {
        engine: scheduler.compile(residual_step(engine), "cuda", disable=disable)
        for engine in ("auto", "cudnn")
    }
    for plan in [reference, *plans.values()] * 3:
        scheduler.run(plan, {"x": X, "labels": [1, 5]})
    for engine, plan in plans.items():
        np.testing.assert_allclose(plan.state["w"].numpy(), reference.state["w"], atol=1e-5)
        assert ("cudnn algorithm" in plan.explain()) == (engine == "cudnn")
        accumulating = {command.op for command in plan.commands if command.attributes.get("beta")}
        assert accumulating == (
            set() if disable else {"conv2d", "conv2d_backward_data", "conv2d_backward_filter"}
        )


def test_a_converter_may_choose_the_engine_before_cudnn_is_loaded():
    program = """
import numpy as np, scheduler
class WithCudnn(scheduler.Converter):
    def morph(self, command):
        super().morph(command.with_attributes(engine="cudnn") if "engine" in command.attributes else command)
p = scheduler.Program()
x = p.input("x", (1, 2, 3, 3), "float32")
p.output("y", p.conv2d(x, x))
print(scheduler.run(scheduler.compile(WithCudnn(p).convert(), "cuda"), {"x": np.ones(x.shape, x.dtype)})["y"])
"""
    assert subprocess.check_output([sys.executable, "-c", program], cwd=HERE.parents[1]) == b"[[[[18.]]]]\n"


@gpu.needs_emulator
def test_its_workspace_is_in_the_arena():
    p, x = program_with(x=X)
    p.output("y", p.conv2d(x, x[:, :, :3, :3], engine="cudnn"))
    plan = scheduler.compile(p, "cuda")
    (workspace,) = (buffer for buffer in plan.buffers if buffer.role == "workspace")
    assert plan.memory.arena >= workspace.nbytes >= 2 * 2 * 8 * 9 * 4


def test_a_bad_label_stops_cudnns_write_to_state_too():
    plan = scheduler.compile(residual_step("cudnn"), "cuda")
    assert any(c.out.buffer.role == "state" and c.op == "conv2d_backward_filter" for c in plan.commands)
    with pytest.raises(ValueError, match="label 8"):
        scheduler.run(plan, {"x": X, "labels": [1, 8]})
    np.testing.assert_array_equal(plan.state["w"].numpy(), W)


def test_the_cpu_refuses_it():
    with pytest.raises(ValueError, match="engine is 'cudnn', which needs a GPU"):
        pk.conv2d(X, W, engine="cudnn")
