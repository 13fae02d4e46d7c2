"""Many threads, a fork, many calls, and too little memory."""

import subprocess
import sys
import textwrap
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import scipy.sparse

import pykernels as pk
import scheduler

PRELUDE = """
import ctypes, gc, os, resource, sys
import numpy as np, pytest, pykernels as pk, scheduler

def program(matrix):
    p = scheduler.Program()
    x, w = p.input("x", (8, 8), "float32"), p.state("w", np.eye(8, dtype="f"))
    y = p.spmv(matrix, p.relu(x @ w))
    w -= 0 * p.gradients(p.sum(y), [w])[0]
    p.output("y", y)
    return p

a, matrix = np.ones((8, 8), "f"), pk.SparseMatrix(np.eye(8, dtype="f"))
"""


def script(text):
    command = [sys.executable, "-W", "ignore", "-c", PRELUDE + textwrap.dedent(text)]
    done = subprocess.run(command, capture_output=True, text=True, timeout=900)
    assert done.returncode == 0, done.stdout + done.stderr


def test_eight_threads_share_kernels_a_matrix_and_a_plan(device):
    rng, place = np.random.default_rng(0), np.asarray if device.device == "cpu" else pk.to_device
    source = scipy.sparse.random_array((40, 40), density=0.2, random_state=rng).ceil()
    matrix, w, p = device.sparse(source), rng.integers(-3, 4, (2, 1, 3, 3)).astype(float), scheduler.Program()
    runs = p.state("runs", np.zeros((), np.int64))
    runs += 1
    p.output("y", p.spmv(matrix, p.input("x", (40, 40), float)))
    p.output("run", runs)
    plan, shared_w = device.compile(p), place(w)

    def work(seed):
        x = np.random.default_rng(seed).integers(-3, 4, (40, 40)).astype(float)
        own, results = place(x), scheduler.run(plan, {"x": x})
        windows = np.lib.stride_tricks.sliding_window_view(x, (3, 3))
        for found, expected in (
            (results["y"], source @ x),
            (matrix.T @ own, source.T @ x),
            (pk.matmul(own, own), x @ x),
            (pk.conv2d(place(x[None, None]), shared_w), np.einsum("hwrs,kcrs->ckhw", windows, w)),
        ):
            np.testing.assert_array_equal(found, expected)
        return int(results["run"])

    count = 400 if device.device == "cpu" else 32
    with ThreadPoolExecutor(8) as pool:
        assert sorted(pool.map(work, range(count))) == list(range(1, count + 1))


def test_a_forked_child_runs_a_plan_that_its_parent_was_running():
    script("""
    import threading
    p = scheduler.Program()
    x = p.input("x", (200, 200), float)
    p.output("y", x @ x)
    plan, given = scheduler.compile(p), {"x": np.ones((200, 200))}
    threading.Thread(target=lambda: [scheduler.run(plan, given) for _ in range(300)]).start()
    for _ in range(10):
        if not (child := os.fork()):
            results = [scheduler.run(each, given)["y"] for each in (plan, scheduler.compile(p))]
            os._exit(0 if (np.array(results) == 200).all() else 1)
        assert os.waitpid(child, 0)[1] == 0
    """)


LEAKS = """
class Heap(ctypes.Structure):
    _fields_ = [(name, ctypes.c_size_t) for name in "a b c d mapped f g used i j".split()]

heap = ctypes.CDLL(None).mallinfo2
heap.restype = Heap

def held():
    sys._clear_type_cache()  # It keeps thousands of attribute names alive.
    gc.collect()
    if device != "cpu":  # Work that is still queued holds memory too.
        from tests.support import gpu
        gpu.driver().cuCtxSynchronize()
    return np.array([heap().used + heap().mapped, 64 * sys.getallocatedblocks(), 64 * sys.getrefcount(given)])

def assert_steady(action, count):
    \"""Caches settle, but the smallest block that is lost each time takes 32 bytes.\"""
    growths = []
    while len(growths) < 4 or min(growths) >= 24 * (count // 4):
        assert len(growths) < 16, growths
        before = held()
        for _ in range(count // 4):
            action()
        growths.append((held() - before).max())

def refused():
    try:
        pk.matmul(given, given, activation="none")
    except ValueError:
        pass

given, image = (a, a[None, None]) if device == "cpu" else map(pk.to_device, (a, a[None, None]))
for _ in range(0 if device == "cpu" else 4096):  # Fills the emulator's record of recent frees.
    pk.to_device(a)
matrix = pk.SparseMatrix(matrix, device=device)
plan = scheduler.compile(program(matrix), device)
for action in (
    lambda: pk.matmul(given, given),
    lambda: pk.conv2d(image, image, padding=1),
    lambda: matrix @ given,
    lambda: scheduler.run(plan, {"x": given}),
    lambda: given.__dlpack__(),
    refused,
):
    assert_steady(action, calls)
new_plan = lambda: scheduler.compile(program(pk.SparseMatrix(a)), device)
assert_steady(lambda: scheduler.run(new_plan(), {"x": given}), compiles)
"""


def test_calls_and_compiles_leak_nothing(device):
    calls, compiles = (8000, 400) if device.device == "cpu" else (1200, 80)
    script(f"device, calls, compiles = {device.device!r}, {calls}, {compiles}\n{LEAKS}")


@pytest.mark.large
def test_a_million_calls_and_ten_thousand_compiles_leak_nothing():
    script(f"device, calls, compiles = 'cpu', 1_000_000, 10_000\n{LEAKS}")


def test_running_out_of_memory_on_the_host_does_no_harm(tmp_path):
    script(f"""
    def large_plan():
        p = scheduler.Program()
        total, x = p.state("total", np.zeros((), "f")), p.input("x", (2**14, 1), "float32")
        total += p.sum(x @ x.T)
        return p, scheduler.compile(p)

    column, big = np.ones((2**14, 1), "f"), np.zeros((2**13, 2**13), "f")
    (p, plan), tall = large_plan(), pk.SparseMatrix.from_csr([], [], [0, 0], (1, 2**29))
    p.state("big", big)
    scheduler.compile(p).save({str(tmp_path / "plan")!r})
    pk.matmul(big[:500], big[:, :500]), tall.to_scipy()  # Starts the threads, and loads SciPy.
    used = int(open("/proc/self/statm").read().split()[0]) * os.sysconf("SC_PAGE_SIZE")
    resource.setrlimit(resource.RLIMIT_AS, (used + 2**27, -1))
    for attempt in (
        lambda: pk.matmul(column, column.T),
        lambda: pk.matmul(big, big, out=big),
        lambda: pk.conv2d(column[None, None], a[None, None, :1, :1], padding=(0, 2**14)),
        lambda: tall.T,
        lambda: scheduler.compile(p),
        lambda: scheduler.run(plan, {{"x": column}}),
        lambda: scheduler.load({str(tmp_path / "plan")!r}),
    ):
        with pytest.raises(MemoryError):
            attempt()
        assert (scheduler.run(scheduler.compile(program(matrix)), {{"x": pk.matmul(a, a)}})["y"] == 8).all()
    resource.setrlimit(resource.RLIMIT_AS, (-1, -1))
    assert plan.state["total"] == 0 and not big.any()
    scheduler.run(plan, {{"x": column}})
    assert plan.state["total"] == 2**28
    """)
