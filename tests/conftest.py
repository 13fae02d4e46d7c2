import ctypes
import gc
import os
from pathlib import Path

import pytest

import pykernels as pk
from pykernels import _native
from tests.support import backends, gpu, sanitizing

# The Hopper kernels' verdict is kept out of the user's home, and shared by all the tests' processes.
os.environ["XDG_CACHE_HOME"] = str(Path(__file__).parents[1] / "build/cache")

ON_GPU = pytest.param("cuda", marks=pytest.mark.gpu)


@pytest.fixture(params=[*_native.usable_isas(), ON_GPU])
def backend(request):
    """Runs a test on each instruction set that this machine has, and on the GPU."""
    before = _native.current_isa()
    _native.select_isa(before if request.param == "cuda" else request.param)
    yield backends.Gpu() if request.param == "cuda" else backends.Cpu()
    _native.select_isa(before)


@pytest.fixture(params=_native.usable_isas())
def cpu(request):
    """The same, without the GPU."""
    before = _native.current_isa()
    _native.select_isa(request.param)
    yield backends.Cpu()
    _native.select_isa(before)


@pytest.fixture(params=["cpu", ON_GPU])
def device(request):
    """Only the best instruction set, and the GPU."""
    return backends.Gpu() if request.param == "cuda" else backends.Cpu()


@pytest.fixture(autouse=True)
def restore_machine(request):
    uses_gpu = request.node.get_closest_marker("gpu")
    if uses_gpu:
        gpu.require()
    threads = pk.get_num_threads()
    yield
    pk.set_num_threads(threads)
    if uses_gpu:
        gpu.context().assume_multiprocessors(0)
        gpu.context().prefer_kernel("")


@pytest.fixture(scope="session", autouse=True)
def sanitize_generated_code():
    """Only where AddressSanitizer is loaded, as in `make test-sanitize`."""
    process = ctypes.CDLL(None)
    with pytest.MonkeyPatch.context() as patch:
        if hasattr(process, "__asan_loadN"):
            sanitizing.watch_generated_code(patch, process["__asan_loadN"], process["__asan_storeN"])
        yield


def pytest_collection():
    gc.disable()  # What the tests import stays, so looking for garbage in it is a waste of time.


def pytest_itemcollected(item):
    if item.get_closest_marker("gpu"):
        gpu.COLLECTED.add(item.nodeid)


def pytest_collection_finish():
    gc.freeze()  # Or each full collection would scan all that PyTorch and the rest have imported.
    gc.set_threshold(20_000)  # Most of what a trace or a compile makes is then gone before it is scanned.
    gc.enable()


def pytest_addoption(parser):
    parser.addoption("--matrices", type=Path, help="a folder of Matrix Market files to check against SciPy")
