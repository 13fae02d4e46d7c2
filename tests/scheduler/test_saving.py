"""Plans that are saved, loaded and pickled. test_loading.py has the files that must be refused."""

import copy
import dataclasses
import math
import multiprocessing
import os
import pickle
import re
import signal
import subprocess
import sys
import threading
import tracemalloc
from contextlib import ExitStack
from pathlib import Path

import numpy as np
import pytest

import pykernels as pk
import scheduler
from pykernels._cuda import has_cudnn
from pykernels._dtypes import DTYPES, NUMBERS
from scheduler.ir import OPS
from scheduler.planner.options import _NAMES, Options
from scheduler.storage import limits
from tests.scheduler.test_ops import CASES, differentiated
from tests.support import plan_files
from tests.support.arrays import generators, pick, random_values
from tests.support.attention import Reference
from tests.support.plan_files import split
from tests.support.plans import normal
from tests.support.programs import RandomProgram

FORMAT_1 = Path(__file__).with_name("format_1.plan")
SIGNATURES = {name: row.signature for name, row in OPS.items() if row.signature}
# What `explain` shows and a file does not keep: a loop's number, a bool's spelling and a matrix's device.
INCIDENTAL = re.compile(r"loop=\d+|value=(True|False|0|1)\)|entries, on [\w:]+")


@pytest.fixture
def path(tmp_path):
    return tmp_path / "saved.plan"


def reloaded(plan, path, device=None):
    plan.save(path)
    return scheduler.load(path, device or plan.device)


def outcome(plan, inputs=None):
    results = scheduler.run(plan, {name: array.copy() for name, array in (inputs or {}).items()})
    return {name: np.array(array) for name, array in [*results.items(), *plan.state.items()]}


def assert_same_bits(actual, expected):
    assert list(actual) == list(expected)
    for name in expected:
        got, wanted = np.asarray(actual[name]), np.asarray(expected[name])
        assert (got.shape, got.dtype, got.tobytes()) == (wanted.shape, wanted.dtype, wanted.tobytes()), name


def assert_round_trip(plan, path, inputs=None):
    """The loaded plan is the same plan, saves to the same file, and runs to the same bits."""
    loaded = reloaded(plan, path)
    assert INCIDENTAL.sub("", loaded.explain()) == INCIDENTAL.sub("", plan.explain())
    assert (loaded.memory, loaded.buffers, loaded.device) == (plan.memory, plan.buffers, plan.device)
    first = path.read_bytes()
    loaded.save(path)
    assert path.read_bytes() == first
    assert_same_bits(outcome(loaded, inputs), outcome(plan, inputs))
    return loaded


def counter(shape=(3,)):
    p = scheduler.Program()
    total = p.state("total", np.zeros(shape))
    total += 1
    p.output("sum", p.sum(total))
    return p


def convolution(engine="auto"):
    p = scheduler.Program()
    w = p.state("w", normal(4, 3, 2, 2))
    p.output("y", p.conv2d(p.constant(normal(2, 3, 5, 5)), w, engine=engine))
    w *= 0.5
    return p


def test_random_programs(device, path):
    for rng in generators(device.share(120)):
        made = RandomProgram(rng, differentiable=rng.random() < 0.3)
        if made.differentiable:
            (gradient,) = made.p.gradients(made.p.sum(made.readable()), [made.read_only["x"]])
            made.p.output("gradient", gradient)
        options = pick(
            rng, {}, {}, {"optimize": False}, {"disable": ["merge.left", "pack"]}, {"max_inplace_grad_add": 0}
        )
        plan = device.compile(made.p, **options)
        outcome(plan, made.inputs)
        assert assert_round_trip(plan, path, made.inputs)._compiled.options == plan._compiled.options


@pytest.mark.parametrize("name", CASES)
def test_every_op_and_its_gradient(name, path):
    for dtype in ("float32", "bfloat16"):
        assert_round_trip(scheduler.compile(differentiated(name, dtype)[0]), path)


def test_arrays_of_every_type_and_size_keep_their_bits(device, path):
    rng, p = np.random.default_rng(0), scheduler.Program()
    for dtype in DTYPES:
        for shape in ((), (0,), (2, 0, 3), (5, 7)):
            bits = rng.integers(2 if dtype.kind == "b" else 256, size=math.prod(shape) * dtype.itemsize)
            array = bits.astype(np.uint8).view(dtype).reshape(shape)
            state = p.state(f"state {dtype} {shape}", array)
            p.output(f"constant {dtype} {shape}", p.constant(array))
            p.output(f"finite {dtype} {shape}", p.cast(p.isfinite(state), dtype))
    assert_round_trip(device.compile(p), path)


def test_an_empty_program(device, path):
    assert_round_trip(device.compile(scheduler.Program()), path)


def test_numbers_in_attributes_are_exact(device, path):
    values = {
        "float64": [math.nan, -math.nan, math.inf, -math.inf, -0.0, 5e-324, 0.1, 10**300, np.float32(0.1)],
        "int64": [2**63 - 1, -(2**63), 2**53 + 1, 3.0],
        "complex128": [complex(-0.0, math.nan), complex(-math.inf, 0.1), 1j],
        "bool": [True, False],
    }
    p = scheduler.Program()
    for dtype, numbers in values.items():
        for index, number in enumerate(numbers):
            p.output(f"{dtype} {index}", p.fill(p.buffer(2, dtype), number))
            if dtype != "bool":
                p.output(f"{dtype} {index} scaled", p.copy(np.ones(2, dtype), alpha=number))
    p.output("product", p.matmul(normal(2, 2), normal(2, 2), tf32=np.False_, out_dtype=float))
    p.output("rows", p.take_rows(normal(2, 2), [1, 1 - 2**63], padding_index=1 - 2**63))
    p.output("far", p.constant(normal(4))[:: 10**30])
    with p.loop(2**62) as loop:
        loop.until(loop.count, below=math.inf)
    p.output("rounds", loop.count)
    assert_round_trip(device.compile(p), path)


def test_names_are_any_text(path):
    names = ["", "é名🙂", "a/../b\\c", "line\nbreak\r\u2028", "nul\0", '"', "\udc80", "\ud83d\ude42", "🙂"]
    p = scheduler.Program()
    for name in names:
        p.output(name, p.add(p.input(name, 2, "float64"), p.state(f"s{name}", normal(2)), name=name))
    loaded = assert_round_trip(scheduler.compile(p), path, dict.fromkeys(names, normal(2)))
    assert [command.name or "" for command in loaded.commands] == names


def test_sparse_matrices_are_stored_once_from_any_device(device, path):
    rng, p = np.random.default_rng(0), scheduler.Program()
    for dtype in NUMBERS:
        # Unsorted, with a duplicate and an empty row.
        A = device.from_csr(random_values(rng, 4, dtype), [2, 0, 2, 1], [0, 3, 3, 4], (3, 4))
        x = p.constant(random_values(rng, 4, dtype))
        p.output(str(dtype), A @ (A.T @ (A @ x)))
    p.output("empty", pk.SparseMatrix(np.zeros((0, 2))) @ p.constant(normal(2)))
    for place in {"cpu", device.device}:
        assert_round_trip(scheduler.compile(p, place), path)
    records, _ = plan_files.split(path.read_bytes())
    assert sum(record["kind"] == "matrix" for record in records) == 2 * len(NUMBERS) + 1


def test_loops_with_a_training_step_inside(device, path):
    p = scheduler.Program()
    w, inner_rounds = p.state("w", normal(3)), p.buffer((), "int64")
    with p.loop(0) as never:
        w += 1
    with p.loop(50) as outer:
        with p.loop(2) as inner:
            loss = p.sum(w * w)
            p.add(w, p.gradients(loss, [w])[0], alpha=-0.1, out=w)
        inner_rounds[...] = inner.count
        outer.until(p.dot(w, w), below=1e-3)
    for name, view in {"never": never.count, "outer": outer.count, "inner": inner_rounds}.items():
        p.output(name, view)
    assert_round_trip(device.compile(p), path)


def test_only_a_donated_input_may_be_written(path):
    p = scheduler.Program()
    x = p.input("x", 3, "float64", donate=True)
    x += p.input("y", 3, "float64")
    loaded, frozen = reloaded(scheduler.compile(p), path), np.broadcast_to(1.0, 3)
    scheduler.run(loaded, {"x": normal(3), "y": frozen})
    with pytest.raises(ValueError, match="the input 'x'"):
        scheduler.run(loaded, {"x": frozen, "y": frozen})


def test_state_is_saved_as_it_is_now_whatever_its_strides(device, path):
    plan = device.compile(convolution())
    assert not np.asarray(plan.state["w"]).flags.c_contiguous
    plan.state["w"] = normal(4, 3, 2, 2, seed=1)
    scheduler.run(plan)
    assert_round_trip(plan, path)
    assert plan_files.split(path.read_bytes())[1][0] == (normal(4, 3, 2, 2, seed=1) / 2).tobytes()


def test_shared_state_becomes_the_loaded_plans_own(device, path):
    training, p = device.compile(convolution()), scheduler.Program()
    p.output("w", p.state("w", np.zeros((4, 3, 2, 2))))
    evaluation = device.compile(p, share_state=training)
    scheduler.run(training)
    loaded = reloaded(evaluation, path)
    scheduler.run(training)
    np.testing.assert_array_equal(scheduler.run(loaded)["w"], normal(4, 3, 2, 2) / 2)


def test_a_save_never_sees_half_a_run(device, path):
    p = scheduler.Program()
    for index in range(8):
        state = p.state(str(index), np.zeros(2000))
        state += 1
    plan, done = device.compile(p), threading.Event()
    sharer = device.compile(p, share_state=plan)

    def keep_running():
        while not done.wait(0.0001):
            scheduler.run(sharer)

    thread = threading.Thread(target=keep_running)
    thread.start()
    try:
        for _ in range(15):
            assert np.ptp(list(reloaded(plan, path, "cpu").state.values())) == 0
    finally:
        done.set()
        thread.join()


def test_large_arrays_are_not_copied_needlessly(path):
    p, values = scheduler.Program(), normal(2, 64, 128, 128)
    p.output("y", p.conv2d(p.state("image", values), normal(1, 64, 1, 1)))
    plan = scheduler.compile(p)
    assert not plan.state["image"].flags.c_contiguous
    tracemalloc.start()
    try:
        plan.save(path)
        saving = tracemalloc.get_traced_memory()[1]
        loaded = scheduler.load(path)
        loading = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert saving < 0.2 * values.nbytes
    assert loading < 2.2 * values.nbytes  # The program's copy and the plan's, as after `compile`.
    np.testing.assert_array_equal(loaded.state["image"], values)


# Other devices and processes.


@pytest.mark.gpu
def test_plans_move_between_devices(path):
    for first, second in (("cuda", "cpu"), ("cpu", "cuda:0")):
        plan = scheduler.compile(convolution(), first, tune=True)
        scheduler.run(plan)
        loaded = reloaded(plan, path, second)
        assert (loaded.device, loaded._compiled.options.tune) == (second, True)
        assert scheduler.load(path).device == "cpu"
        np.testing.assert_allclose(outcome(loaded)["y"], outcome(plan)["y"], atol=1e-12)


@pytest.mark.gpu
def test_a_save_reports_a_bad_index_that_stopped_a_run(path):
    p = scheduler.Program()
    state = p.state("state", normal(3))
    state += p.take_rows(state, p.input("rows", 3, "int64"))
    plan = scheduler.compile(p, "cuda")
    scheduler.run(plan, {"rows": pk.to_device(np.array([0, 1, 3]))})
    with pytest.raises(ValueError, match="index 3"):
        plan.save(path)
    assert not os.listdir(path.parent)
    np.testing.assert_array_equal(reloaded(plan, path).state["state"], normal(3))


def test_the_cpu_runs_a_cudnn_convolution_itself(path):
    plan = scheduler.compile(convolution())
    plan.save(path)
    records, arrays = plan_files.split(path.read_bytes())
    next(each for each in records if each.get("op") == "conv2d")["attributes"]["engine"] = "cudnn"
    path.write_bytes(plan_files.joined(records, arrays))
    loaded = scheduler.load(path)
    assert "conv2d by cuDNN: the plan is on the CPU" in loaded.explain()
    loaded.save(path)
    assert plan_files.split(path.read_bytes())[0] == records
    assert_same_bits(outcome(loaded), outcome(plan))


@pytest.mark.gpu
def test_a_gpu_in_a_new_process_keeps_cudnn(path):
    if not has_cudnn():
        pytest.skip("needs cuDNN")
    plan = scheduler.compile(convolution("cudnn"), "cuda")
    plan.save(path)
    script = "import scheduler, sys; print(scheduler.load(sys.argv[1], 'cuda').explain(), end='')"
    assert subprocess.check_output([sys.executable, "-c", script, path], text=True) == plan.explain()


@pytest.mark.parametrize("duplicate", [copy.copy, copy.deepcopy, lambda p: pickle.loads(pickle.dumps(p))])
def test_a_copy_keeps_its_device_and_has_its_own_state(device, duplicate):
    plan = device.compile(counter())
    scheduler.run(plan)
    twin = duplicate(plan)
    assert twin.device == plan.device
    assert [float(scheduler.run(each)["sum"]) for each in (twin, twin, plan)] == [6, 9, 6]


def test_a_pickle_is_never_moved_to_another_device():
    rebuild, (data, _) = scheduler.compile(counter()).__reduce__()
    with pytest.raises((RuntimeError, ValueError), match="load: "):
        rebuild(data, "cuda:999")


def test_a_plan_goes_to_a_spawned_worker_and_back():
    plan = scheduler.compile(counter())
    scheduler.run(plan)
    with multiprocessing.get_context("spawn").Pool(1) as pool:
        assert pool.apply(scheduler.run, (plan,))["sum"] == 6
        assert scheduler.run(pool.apply(copy.copy, (plan,)))["sum"] == 6


# The file.


def test_a_kill_during_a_save_leaves_the_old_file_whole(path):
    scheduler.compile(counter(2**18)).save(path)
    old = path.read_bytes()
    script = """if True:
        import resource, scheduler, signal, sys
        plan = scheduler.load(sys.argv[1])
        scheduler.run(plan)
        signal.signal(signal.SIGXFSZ, signal.SIG_DFL)  # The system now kills it at the limit.
        resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
        resource.setrlimit(resource.RLIMIT_FSIZE, (2**20, 2**20))
        plan.save(sys.argv[1])
    """
    assert subprocess.run([sys.executable, "-c", script, path], check=False).returncode == -signal.SIGXFSZ
    assert path.read_bytes() == old


def test_a_plan_past_the_limits_is_not_saved(path):
    p = scheduler.Program()
    total = p.state("total", normal(3))

    def add_in_loops(depth):
        with ExitStack() as stack:
            for _ in range(depth):
                stack.enter_context(p.loop(1))
            total[...] += 1

    add_in_loops(limits.LOOP_DEPTH.most)
    assert_round_trip(scheduler.compile(p), path)
    old = path.read_bytes()
    add_in_loops(limits.LOOP_DEPTH.most + 1)
    with pytest.raises(ValueError, match=r"save: .* 65 nested loops, but the limit is 64"):
        scheduler.compile(p).save(path)
    assert (path.read_bytes(), os.listdir(path.parent)) == (old, [path.name])


def test_bad_arguments(path):
    plan = scheduler.compile(counter())
    for function in (plan.save, scheduler.load):
        with pytest.raises(TypeError, match="path is a int"):
            function(1)
        with pytest.raises(FileNotFoundError, match="absent"):
            function(path / "absent")
        with pytest.raises(IsADirectoryError):
            function(path.parent)
    with pytest.raises(ValueError, match="load: device is 'gpu'"):
        reloaded(plan, path, "gpu")


def test_format_1_keeps_opening(device):
    """Never write this file again. It holds every record and step of format 1.

    Beside each output, the state `expected NAME` has what that output was when the file was made.
    """
    plan = scheduler.load(FORMAT_1, device.device)
    results = scheduler.run(plan, {"x": np.arange(6.0).reshape(2, 3), "donated": np.ones(3)})
    assert len(results) == 12
    for name, result in results.items():
        np.testing.assert_allclose(result, plan.state[f"expected {name}"], rtol=1e-9, atol=1e-12, strict=True)
    assert np.asarray(plan.state["runs"]) == 3


def test_format_1_keeps_opening_with_layers(device):
    """Nor this one, which has the ops of imported models, int8, loop.index and the options for memory."""
    plan = scheduler.load(FORMAT_1.with_name("format_1_layers.plan"), device.device)
    results = scheduler.run(plan)
    assert len(results) == 6
    for name, result in results.items():
        np.testing.assert_allclose(result, plan.state[f"expected {name}"], rtol=1e-4, atol=1e-5, strict=True)


def test_format_1_keeps_opening_with_several_results(device):
    """Nor this one, which also has sin and cos. A new op needs a new file like it, saved once."""
    plan = scheduler.load(FORMAT_1.with_name("format_1_results.plan"), device.device)
    x = np.asarray(plan.state["x"])
    expected = [np.sin(x.mean(0, keepdims=True)), np.cos(x.var(0, keepdims=True))]
    np.testing.assert_allclose(list(map(np.asarray, scheduler.run(plan).values())), expected, rtol=1e-12)


def test_format_1_keeps_opening_with_attention(device):
    """Nor this one. Its dropout must keep its very bits, so the last line has them."""
    plan = scheduler.load(FORMAT_1.with_name("format_1_attention.plan"), device.device)
    operands = {name: np.array(plan.state[name]) for name in ("q", "k", "v", "mask")}
    y, dq, dk, dv, dmask, kept = map(np.asarray, scheduler.run(plan).values())
    reference, dy = Reference(**operands, causal=True, scale=0.5, kept=kept / 0.75), np.ones_like(y)
    expected = reference.y(), *reference.gradients(dy), reference.mask_gradient(dy, (3, 5))
    for actual, wanted in zip((y, dq, dk, dv, dmask), expected, strict=True):
        reference.check(actual, wanted)
    assert np.flatnonzero(~kept).tolist() == [6, 7, 17, 21, 25, 27, 29]


def test_format_1_keeps_opening_with_exits(device):
    """Nor this one, which halves x until its largest element is under 1, and counts the rounds."""
    plan = scheduler.load(FORMAT_1.with_name("format_1_exits.plan"), device.device)
    x, rounds = map(np.asarray, scheduler.run(plan, {"x": np.array([3.0, 20.0])}).values())
    assert (x.tolist(), rounds) == ([3 / 32, 20 / 32], 4)


def test_format_1_keeps_opening_with_a_loops_gradient(device):
    """Nor this one, which squares x three times."""
    plan, x = scheduler.load(FORMAT_1.with_name("format_1_tapes.plan"), device.device), np.array([0.5, -1.25])
    np.testing.assert_allclose(np.asarray(scheduler.run(plan, {"x": x})["slope"]), 8 * x**7)


@pytest.mark.parametrize(("name", "outputs"), [("attributes", 26), ("options", 3)])
def test_format_1_keeps_opening_with_what_is_optional(device, name, outputs):
    """Nor these, whose expected values came from NumPy and PyTorch. The second disables every pass."""
    plan = scheduler.load(FORMAT_1.with_name(f"format_1_{name}.plan"), device.device)
    results = scheduler.run(plan)
    assert len(results) == outputs
    for output, result in results.items():
        expected = plan.state[f"expected {output}"]
        np.testing.assert_allclose(result, expected, rtol=1e-6, atol=1e-9, strict=True, err_msg=output)


def test_pickles_of_the_first_release_keep_opening():
    """That release pickled a plan, a sparse matrix, and the function that rebuilds a DeviceArray."""
    plan, matrix, to_device = pickle.loads(FORMAT_1.with_name("release_1.pickle").read_bytes())
    assert scheduler.run(plan)["sum"] == 6
    np.testing.assert_array_equal(matrix @ np.ones(2), [1, 5])
    assert to_device is pk.to_device


def kept_records(kind):
    files = (split(path.read_bytes())[0] for path in FORMAT_1.parent.glob("format_1*.plan"))
    return [record for records in files for record in records if record["kind"] == kind]


def test_the_kept_files_hold_every_op_and_attribute():
    held = {}
    for record in kept_records("command"):
        held.setdefault(record["op"], set()).update(record["attributes"])
    assert held == {op: set(signature.attributes) for op, signature in SIGNATURES.items()}


def test_the_kept_files_hold_every_option_and_name_of_a_pass():
    """`load` refuses a name in `disable` that it does not know, so no pass may lose its name."""
    given = [record["options"] for record in kept_records("plan")]
    assert set().union(*given) == {field.name for field in dataclasses.fields(Options)}
    assert set().union(*(each["disable"] for each in given)) == set(_NAMES)
