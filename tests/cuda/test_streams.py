"""Order between streams, and the caller's graphs. The emulator runs the latest work first."""

from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import pykernels as pk
import scheduler
from tests.support import gpu
from tests.support.arrays import assert_close, wide
from tests.support.catalogue import values
from tests.support.plans import program_with

pytestmark = pytest.mark.gpu
A, B = np.array([[1.0, 2], [3, 4]]), np.array([[5.0, 6], [7, 8]])
PER_THREAD = 2


def test_our_arrays_keep_their_order_across_streams():
    total, identity = pk.to_device(np.zeros((2, 2))), pk.to_device(np.eye(2))
    for step, stream in enumerate(
        [gpu.new_stream(), None, PER_THREAD, gpu.new_stream(), 0, gpu.new_stream()]
    ):
        pk.matmul(pk.to_device(A * step), identity, total, beta=10, stream=stream)
    np.testing.assert_array_equal(total.numpy(), A * 12345)


def test_an_array_outlives_the_stream_that_made_it():
    stream = gpu.new_stream()
    product = pk.matmul(pk.to_device(A), pk.to_device(B), stream=stream)
    gpu.driver().cuStreamDestroy_v2(stream)
    assert product.numpy().tolist() == [[19, 22], [43, 50]]


@gpu.needs_emulator
def test_a_call_does_not_wait():
    a, b = pk.to_device(values((40, 8192), "float32")), pk.to_device(values((8192, 24), "float32"))
    with gpu.counting() as read:
        pk.matmul(a, b)
        calls = read().calls
    assert calls["cuLaunchKernel"] == 2
    assert [name for name in calls if "Synchronize" in name or "Memcpy" in name] == []


def test_a_capture_on_another_stream_records_the_call():
    a, b, c, stream = *map(pk.to_device, (A, B, A)), gpu.new_stream()
    pk.matmul(a, b, c)
    with gpu.captured(stream) as replay:
        pk.matmul(a, b, c, stream=stream)
    pk.matmul(a, b, c, alpha=0)
    pk.matmul(a, b, a, alpha=0, beta=2)
    replay()
    assert c.numpy().tolist() == [[38, 44], [86, 100]]


@pytest.mark.parametrize("engine", ["native", "cudnn"])
def test_calls_that_need_workspace_are_captured_cold(engine):
    x, w = values((1, 8, 40, 40), "float32"), values((8, 8, 1, 1), "float32")
    matrix = pk.SparseMatrix(np.ones((1, 3000)), device="cuda")
    image, filters, dw, ones, total = map(pk.to_device, (x, w, 0 * w, np.ones(3000), np.zeros(1)))
    stream = gpu.new_stream()
    with gpu.captured(stream) as replay:
        pk.conv2d_backward_filter(image, image, dw, beta=1, engine=engine, stream=stream)
        pk.spmv(matrix, ones, total, beta=1, stream=stream)
        del filters  # Freeing must not spoil the capture.
    replay(), replay()
    assert_close(dw.numpy()[:, :, 0, 0], 2 * np.einsum("nkhw,nchw->kc", wide(x), x), 3200)
    assert total.numpy() == 6000


def test_what_cannot_be_captured_says_so_and_spoils_nothing():
    p, x = program_with(x=A)
    p.output("y", x + 1)
    plan, a, stream = scheduler.compile(p, "cuda"), pk.to_device(A), gpu.new_stream()
    with gpu.captured(stream) as replay:
        with pytest.raises(RuntimeError, match="during a graph capture; give an array"):
            pk.matmul(a, a, stream=stream)
        with pytest.raises(RuntimeError, match="host memory cannot be copied"):
            scheduler.run(plan, {"x": A}, stream=stream)
        scheduler.run(plan, {"x": a}, outputs={"y": a}, stream=stream)
    replay()
    np.testing.assert_array_equal(a.numpy(), A + 1)


@pytest.mark.parametrize("has_exit", [False, True])
def test_a_whole_plan_with_a_loop_is_captured(has_exit):
    p, x = program_with(x=A)
    total = p.state("total", np.ones((2, 2)))
    with p.loop(50) as loop:
        total[...] = total * p.take_rows(x, [0, 0]) * 0.25
        loop.until(p.sum(total), below=0.1)
        if has_exit:
            loop.exit_if(p.sum(total) < 0.5)
            total *= 0.9
    p.output("rounds", loop.count)
    plan, on_cpu, stream = scheduler.compile(p, "cuda"), scheduler.compile(p), gpu.new_stream()
    given, rounds = pk.to_device(np.asfortranarray(A)), pk.to_device(np.array(0))
    with gpu.captured(stream) as replay:
        scheduler.run(plan, {"x": given}, outputs={"rounds": rounds}, stream=stream)
    for _ in range(2):
        replay()
        assert int(rounds) == scheduler.run(on_cpu, {"x": A})["rounds"]
        np.testing.assert_array_equal(plan.state["total"].numpy(), on_cpu.state["total"])


def test_plans_that_share_state_take_turns_across_streams_and_threads():
    p = scheduler.Program()
    count = p.state("count", np.zeros(300))
    count[...] = p.sqrt((count + 1) * (count + 1))
    first = scheduler.compile(p, "cuda")
    second = scheduler.compile(p, "cuda", share_state=first, optimize=False)
    streams = [gpu.new_stream(), gpu.new_stream(), PER_THREAD, None, gpu.new_stream()]
    with ThreadPoolExecutor(4) as pool:
        list(
            pool.map(
                lambda step: scheduler.run((first, second)[step % 2], stream=streams[step % 5]), range(100)
            )
        )
    assert (first.state["count"].numpy() == 100).all()


@pytest.mark.parametrize("stream", ["default", 1.5, -3, True])
def test_something_that_is_no_stream_is_refused(stream):
    with pytest.raises(TypeError, match="must be a handle, or a CuPy, PyTorch or PyCUDA stream"):
        pk.matmul(pk.to_device(A), pk.to_device(B), stream=stream)


def test_freeing_anything_leaves_a_capture_whole():
    p = scheduler.Program()
    p.output("y", pk.SparseMatrix(A) @ p.constant(B))
    doomed = [
        scheduler.compile(p, "cuda", disable="simplify"),
        pk.SparseMatrix(A, device="cuda"),
        pk.to_device(A),
    ]
    scheduler.run(doomed[0])
    doomed[2].__dlpack__()
    a, b, c = map(pk.to_device, (A, B, A))
    for stream in (gpu.new_stream(), gpu.driver().get("cuStreamCreate", 0)):
        lent = pk.to_device(A)
        assert lent.__cuda_array_interface__
        with gpu.captured(stream) as replay:
            del lent, doomed[:]
            pk.matmul(a, b, c, stream=stream)
        replay()
        assert c.numpy().tolist() == [[19, 22], [43, 50]]


def test_a_plans_own_graphs_let_other_threads_wait_for_the_device():
    p = scheduler.Program()
    count = p.state("count", np.zeros(3))
    for _ in range(200):
        count += 1

    def wait_for_device(_):
        gpu.driver().cuCtxSetCurrent(gpu.driver().get("cuDevicePrimaryCtxRetain", 0))
        gpu.driver().cuCtxSynchronize()

    plans = [scheduler.compile(p, "cuda") for _ in range(5)]
    with ThreadPoolExecutor(1) as pool:
        waits = pool.map(wait_for_device, range(2000))
        for plan in plans * 2:
            scheduler.run(plan)
        list(waits)
    assert all((plan.state["count"].numpy() == 400).all() for plan in plans)


def test_a_captured_run_goes_on_after_a_bad_index_which_is_still_reported():
    p, rows = program_with(rows=np.array([0, 5]))
    p.output("y", p.take_rows(A, rows))
    plan, stream = scheduler.compile(p, "cuda"), gpu.new_stream()
    given, y = pk.to_device(np.array([0, 5])), pk.to_device(0 * A)
    with gpu.captured(stream) as replay:
        scheduler.run(plan, {"rows": given}, outputs={"y": y}, stream=stream)
    replay()
    pk.spmv(pk.SparseMatrix([[1], [0]], device="cuda"), pk.to_device([1]), given)
    replay()
    np.testing.assert_array_equal(y.numpy(), A[::-1])
    with pytest.raises(ValueError, match="index 5 at position 1"):
        plan.synchronize()
    plan.synchronize()


def test_a_promoted_vector_is_never_captured_in_memory_that_we_free():
    matrix, x, stream = (
        pk.SparseMatrix(A, device="cuda"),
        pk.to_device(np.ones(2, np.float32)),
        gpu.new_stream(),
    )
    assert (matrix @ x).numpy().tolist() == [3, 7]
    foreign = gpu.Foreign(x.__cuda_array_interface__["data"][0], np.ones(2, np.float32), stream=stream)
    with gpu.captured(stream), pytest.raises(RuntimeError, match="during a graph capture"):
        matrix @ foreign


def test_a_call_that_needs_the_default_stream_spoils_no_other_capture():
    lent, own = pk.to_device(A), pk.to_device(A)
    lent.__dlpack__()
    blocking, side = gpu.driver().get("cuStreamCreate", 0), gpu.new_stream()
    with gpu.captured(blocking) as replay:
        pk.matmul(own, own, own, stream=blocking)
        with pytest.raises(RuntimeError, match="default stream cannot be used"):
            pk.matmul(lent, lent, lent, stream=side)
    replay()
    np.testing.assert_array_equal(own.numpy(), A @ A)
