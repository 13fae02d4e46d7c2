"""Drivers, contexts and forks. Each case needs a process of its own."""

import importlib.util
import os
import subprocess
import sys
import textwrap
from pathlib import Path

import pytest

from pykernels import _native
from tests.emulator import counters
from tests.emulator.harness import RUN
from tests.support import gpu

pytestmark = pytest.mark.skipif(_native.CUDA_VERSION is None, reason="built without CUDA")
ROOT = Path(__file__).parents[2]
PRELUDE = """
import ctypes, os, threading
import numpy as np, pytest, pykernels as pk, scheduler
A, B = np.array([[1.0, 2], [3, 4]]), np.array([[5.0, 6], [7, 8]])
def product(**options):
    return pk.matmul(pk.to_device(A, **options), pk.to_device(B, **options)).numpy().tolist()
RIGHT = [[19, 22], [43, 50]]
"""


def python(*arguments, emulated=False, **settings):
    """With `settings` it runs on an emulator that has them. Otherwise it has this process's driver."""
    environment = os.environ | {
        f"PYKERNELS_EMULATOR_{name.upper()}": str(value) for name, value in settings.items()
    }
    command = [RUN] * bool(emulated or settings) + [sys.executable, *arguments]
    done = subprocess.run(command, env=environment, cwd=ROOT, capture_output=True, text=True, timeout=300)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


def script(text, **settings):
    return python("-c", PRELUDE + textwrap.dedent(text), **settings)


def test_importing_and_working_on_the_cpu_do_not_touch_cuda():
    script("pk.matmul(A, B); assert 'libcuda' not in open('/proc/self/maps').read()", emulated=True)


@pytest.mark.parametrize(
    ("settings", "cause"),
    [({"driver_version": 11080}, "too old: it supports CUDA 11.8"), ({"devices": 0}, "finds no GPU")],
)
def test_an_unusable_driver_says_why(settings, cause):
    script(
        f"""
        assert pk.devices() == ["cpu"]
        for attempt in (product, lambda: scheduler.compile(scheduler.Program(), "cuda")):
            with pytest.raises(RuntimeError, match="device is 'cuda', but .*{cause}"):
                attempt()
        """,
        **settings,
    )
    assert cause in python("-m", "pykernels", "info", **settings)


def test_no_driver_says_so(monkeypatch):
    if not counters.is_emulated() and not gpu.why_no_gpu():
        pytest.skip("this machine has a driver")
    monkeypatch.delenv("LD_LIBRARY_PATH", raising=False)
    assert "no CUDA driver was found" in python("-m", "pykernels", "info")
    script("with pytest.raises(RuntimeError, match='no CUDA driver was found'): product()")


def test_info_shows_what_was_built_and_found():
    report = subprocess.check_output(
        [RUN, "--arch", "sm_90", sys.executable, "-m", "pykernels", "info"], cwd=ROOT, text=True
    )
    assert f"built with CUDA {_native.CUDA_VERSION}" in report
    assert "sm_90, 132 multiprocessors" in report


@pytest.mark.gpu
def test_a_child_can_use_the_gpu_only_if_its_parent_has_not():
    script("""
        def in_child(action):
            if child := os.fork():
                assert os.waitpid(child, 0)[1] == 0
            else:
                action()
                raise SystemExit
        def works():
            assert product() == RIGHT
        def is_refused():
            with pytest.raises(RuntimeError, match="'spawn'"):
                product()
            assert pk.matmul(A, B).tolist() == RIGHT
        in_child(works)
        kept = pk.to_device(A)
        in_child(is_refused)
        works()
    """)


def test_each_call_runs_on_the_device_of_its_arrays():
    script(
        """
        assert pk.devices() == ["cpu", "cuda:0", "cuda:1"]
        assert product(device="cuda:1") == product() == RIGHT
        from tests.support.gpu import OnlyDLPack
        empty = (OnlyDLPack(pk.to_device(np.ones(shape), "cuda:1")) for shape in ((2, 0), (0, 2)))
        assert pk.matmul(*empty).device == "cuda:1"
        first, second = pk.to_device(A), pk.to_device(pk.to_device(B), "cuda:1")
        assert pk.matmul(second, second).device == "cuda:1"
        with pytest.raises(TypeError, match="a is on cuda:0 but b is on cuda:1"):
            pk.matmul(first, second)
        p = scheduler.Program()
        p.output("y", pk.SparseMatrix(A, device="cuda:0") @ p.input("x", (2, 2), "float64"))
        plan = scheduler.compile(p, "cuda:1")
        assert scheduler.run(plan, {"x": second})["y"].numpy().tolist() == RIGHT
        with pytest.raises(TypeError, match="the plan is on cuda:1 but the input 'x' is on cuda:0"):
            scheduler.run(plan, {"x": first})
        """,
        devices=2,
    )


def test_memory_comes_back_and_running_out_of_it_does_no_harm():
    script(
        """
        large = np.zeros(2**20)
        for _ in range(50):
            pk.to_device(large)
        with pytest.raises(MemoryError, match="could not allocate 8388608 bytes on cuda:0"):
            [pk.to_device(large) for _ in range(5)]
        assert product() == RIGHT
        """,
        memory=2**25,
    )


OWN_CONTEXTS = """
from tests.emulator.harness import NON_BLOCKING, Driver
cuda = Driver(ctypes.CDLL("libcuda.so.1"))
cuda.cuInit(0)
"""


@pytest.mark.gpu
def test_an_array_of_a_destroyed_context_is_a_clear_error_and_gives_its_memory_back():
    program = """
        for _ in range(5):
            own = cuda.get("cuCtxCreate_v2", 0, 0)
            orphan = pk.to_device(np.zeros(2**20))
            cuda.cuCtxDestroy_v2(own)
            assert product() == RIGHT
            with pytest.raises(RuntimeError, match="context .* has been destroyed"):
                orphan.numpy()
            del orphan
    """
    script(OWN_CONTEXTS + textwrap.dedent(program), **({"memory": 2**25} if counters.is_emulated() else {}))


@pytest.mark.gpu
def test_memory_with_no_context_is_used_in_that_of_its_producers_stream():
    program = """
        from tests.support.gpu import Foreign
        own = cuda.get("cuCtxCreate_v2", 0, 0)
        ours, stream = pk.to_device(A), cuda.get("cuStreamCreate", NON_BLOCKING)
        foreign = Foreign(ours.__cuda_array_interface__["data"][0], A, stream=stream)
        cuda.cuCtxSynchronize()
        cuda.get("cuCtxPopCurrent_v2")
        assert pk.matmul(foreign, foreign).numpy().tolist() == (A @ A).tolist()
    """
    script(OWN_CONTEXTS + textwrap.dedent(program))


def test_a_card_that_reads_ordinary_host_memory_gets_the_values_of_the_call():
    script("on_card = pk.to_device(A); A[:] = 0; assert on_card.numpy().sum() == 10", pageable=1)


def test_a_card_with_no_memory_pools_says_so():
    script("assert pk.devices() == ['cpu']; pytest.raises(RuntimeError, product).match('allocator')", pools=0)


def test_other_cards_ignore_the_hopper_setting(monkeypatch):
    monkeypatch.setenv("PYKERNELS_HOPPER", "1")
    program = """
        p = scheduler.Program()
        p.output("y", p.input("a", (2048, 2048), "float16") @ p.input("b", (2048, 2048), "float16"))
        print(scheduler.compile(p, "cuda").explain())
    """
    assert "gemm_float16" in script(program, emulated=True)


def test_a_card_that_holds_one_large_tile_at_a_time_cuts_a_sum_into_fewer_parts():
    """sm_86, 89 and 120 have 99 KiB of shared memory a block."""
    program = """
        import re
        p = scheduler.Program()
        a = p.input("a", (640, 8192), "float32")
        p.output("y", a @ a.T)
        print(re.search(r"_128_strided_kk, k in (\\d+) parts", scheduler.compile(p, "cuda").explain())[1])
    """
    assert int(script(program, shared_bytes=99 << 10)) < int(script(program, shared_bytes=163 << 10))


def test_a_bad_hopper_setting_is_not_blamed_on_the_device(monkeypatch):
    monkeypatch.setenv("PYKERNELS_HOPPER", "true")
    script(
        """with pytest.raises(ValueError, match="^PYKERNELS_HOPPER is 'true'"): product()""", emulated=True
    )


def test_cudnn_says_how_to_install_it(monkeypatch):
    monkeypatch.setenv("PYKERNELS_CUDNN", "no-such-library.so")
    script(
        """
        image = pk.to_device(np.ones((1, 1, 2, 2)))
        with pytest.raises(RuntimeError, match=r"'cudnn', but .*pip install 'pykernels\\[cudnn\\]'"):
            pk.conv2d(image, image, engine="cudnn")
        """,
        emulated=True,
    )


needs_pycuda = pytest.mark.skipif(not importlib.util.find_spec("pycuda"), reason="needs PyCUDA")


@pytest.mark.gpu
@needs_pycuda
def test_pycuda_drives_the_kernels_in_its_own_context_and_stream():
    script("""
        import scipy.sparse
        from tests.support import convolutions
        early = pk.to_device(A)
        import pycuda.autoinit, pycuda.driver
        from pycuda import gpuarray
        stream, rng = pycuda.driver.Stream(), np.random.default_rng(0)
        put = lambda array: gpuarray.to_gpu_async(array, stream=stream)

        result = pk.matmul(put(A), put(B), stream=stream)
        assert type(result) is gpuarray.GPUArray and result.get().tolist() == RIGHT

        dy, w, dx = (rng.standard_normal(shape) for shape in ((2, 8, 3, 3), (8, 4, 3, 3), (2, 4, 6, 6)))
        expected = dx + convolutions.backward_data(dy, w, dx.shape, (2, 2), (1, 1), (1, 1), 1)
        for engine in ("native", "cudnn"):
            options = {"stride": 2, "padding": 1, "beta": 1, "engine": engine, "stream": stream}
            out = pk.conv2d_backward_data(put(dy), put(w), put(dx), **options)
            np.testing.assert_allclose(out.get(), expected)

        rows = scipy.sparse.csr_array(A)
        parts = map(gpuarray.to_gpu, (rows.data, rows.indices, rows.indptr))
        matrix = pk.SparseMatrix.from_csr(*parts, rows.shape)
        assert pk.spmv(matrix, put(B), stream=stream).get().tolist() == RIGHT

        p = scheduler.Program()
        p.output("y", p.spmv(matrix, p.input("x", (2, 2), "float64")))
        plan = scheduler.compile(p, "cuda")
        assert scheduler.run(plan, {"x": put(B)}, stream=stream)["y"].get().tolist() == RIGHT

        a, b, out = map(gpuarray.to_gpu, (A, B, A))
        thread = threading.Thread(target=pk.matmul, args=(a, b, out))
        thread.start(), thread.join()
        assert out.get().tolist() == product() == RIGHT
        assert pk.matmul(early, early).numpy().tolist() == (A @ A).tolist()
        assert pycuda.driver.Context.get_current() == pycuda.autoinit.context
        with pytest.raises(ValueError, match="a and b belong to different CUDA contexts"):
            pk.matmul(early, b)
        with pytest.raises(ValueError, match="stream belongs to another"):
            pk.matmul(early, early, stream=stream)
    """)


@pytest.mark.gpu
@pytest.mark.parametrize("library", ["pycuda", "cupy", "torch"])
def test_each_librarys_example_runs(library):
    if not importlib.util.find_spec(library) or (library != "pycuda" and counters.is_emulated()):
        pytest.skip(f"needs {library}" + " and a real GPU" * (library != "pycuda"))
    assert "agree" in python("-m", f"examples.from_{library}")
