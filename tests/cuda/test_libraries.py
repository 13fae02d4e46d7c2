"""CuPy's and PyTorch's arrays, streams and sparse matrices, and arrays known only by a protocol."""

import gc
import weakref

import numpy as np
import pytest
import scipy.sparse
import torch

import pykernels as pk
import scheduler
from tests.support import convolutions, gpu
from tests.support.arrays import FLOATS, assert_close, wide
from tests.support.catalogue import GEOMETRY, values
from tests.support.libraries import LIBRARIES, CuPyDouble, PyTorchDouble
from tests.support.plans import program_with

pytestmark = [pytest.mark.gpu, pytest.mark.filterwarnings("ignore:Sparse")]
A, B = values((24, 24), "float32"), values((24, 16), "float32")


@pytest.fixture(params=LIBRARIES)
def library(request, monkeypatch):
    return LIBRARIES[request.param](monkeypatch)


@pytest.mark.parametrize("dtype", FLOATS)
def test_results_come_back_in_the_callers_type(library, dtype):
    x, w = values((2, 8, 5, 5), dtype, (0, 2, 3, 1)), values((16, 8, 3, 3), dtype)
    y = pk.conv2d(library.put(x), library.put(w), **GEOMETRY)
    assert isinstance(y, library.array_type)
    assert_close(library.get(y), convolutions.forward(x, w, groups=1, **GEOMETRY), 72)


def test_work_goes_on_the_current_stream(library):
    with library.on_new_stream():
        squared = pk.matmul(library.put(A), library.put(A))
        assert_close(library.get(pk.matmul(squared, library.put(B))), wide(A) @ A @ B, 600)


def test_another_stream_is_ordered_with_the_current_one_both_ways(library):
    with library.on_new_stream() as other:
        pass
    with library.on_new_stream():
        a, b, out = map(library.put, (A, B, B))
        pk.matmul(a, b, out, alpha=0, beta=1)  # The first call on a type of array takes a longer road.
        pk.matmul(a, b, out, beta=1, stream=other)
        assert_close(library.get(out), wide(A) @ B + B, 24)


def test_it_mixes_with_our_own_arrays(library):
    with library.on_new_stream():
        theirs = pk.matmul(library.put(A), pk.to_device(B))
        ours = pk.matmul(pk.to_device(A), theirs)
        assert (isinstance(theirs, library.array_type), type(ours)) == (True, pk.DeviceArray)
        assert_close(ours.numpy(), wide(A) @ A @ B, 600)


def test_a_sparse_matrix_stays_on_the_gpu(library):
    matrix = scipy.sparse.csr_array(np.where(A > 0.5, A, 0))
    with library.on_new_stream():
        ours, x = pk.SparseMatrix(library.sparse(matrix)), library.put(B[:, 0].copy())
        assert (ours.device, ours.nnz) == ("cuda:0", matrix.nnz)
        assert_close(library.get(ours @ x), matrix @ wide(B[:, 0]), 24)
        assert_close(library.get(ours.rmatvec(library.put(wide(B)))), matrix.T @ wide(B), 24)


@gpu.needs_emulator
def test_nothing_but_a_summary_of_a_sparse_matrix_reaches_the_host(monkeypatch):
    matrix = PyTorchDouble(monkeypatch).sparse(scipy.sparse.csr_array(A))
    with gpu.counting() as read:
        pk.SparseMatrix(matrix)
        calls = read().calls
    assert (calls["cuMemcpyDtoHAsync"], calls["cuMemcpyHtoDAsync"]) == (1, 0)


def test_a_plan_takes_and_gives_its_arrays(library):
    p, a, b = program_with(a=A, b=B)
    p.output("y", p.tanh(a @ b))
    plan = scheduler.compile(p, "cuda")
    with library.on_new_stream():
        for a_given in (A, np.asfortranarray(A)):
            y = scheduler.run(plan, {"a": library.put(a_given), "b": B})["y"]
            assert isinstance(y, library.array_type)
            assert_close(library.get(y), np.tanh(wide(A) @ B), 24)


@pytest.mark.parametrize("name", ["pytorch-double", "pytorch"])
def test_autograd_is_never_silently_bypassed(name, monkeypatch):
    library = LIBRARIES[name](monkeypatch)
    a, out = library.put(A), library.put(A)
    version = out._version
    pk.matmul(a, a, out)
    assert out._version > version
    with pytest.raises(TypeError, match=r"a requires grad.*\.detach\(\)"):
        pk.matmul(a.requires_grad_(), out)
    with pytest.raises(TypeError, match="a is on cuda:0 but b is on the cpu"):
        pk.matmul(out, torch.ones(24, 24))


def test_pytorch_takes_our_arrays_and_captures_our_calls(monkeypatch):
    library = LIBRARIES["pytorch"](monkeypatch)
    np.testing.assert_array_equal(library.get(torch.from_dlpack(pk.to_device(A))), A)
    a, b, graph = library.put(A), library.put(B), torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        out = pk.matmul(a, b)
    a *= 2
    graph.replay()
    assert_close(library.get(out), 2 * wide(A) @ B, 48)


def test_cupy_takes_our_arrays(monkeypatch):
    library = LIBRARIES["cupy"](monkeypatch)
    for take in (library.cupy.asarray, library.cupy.from_dlpack):
        np.testing.assert_array_equal(library.get(take(pk.to_device(A.T))), A.T)


@pytest.mark.parametrize("is_old", [False, True])
def test_dlpack_alone_is_enough(monkeypatch, is_old):
    library = CuPyDouble(monkeypatch)
    with library.on_new_stream():
        result = pk.matmul(
            *(gpu.OnlyDLPack(array, is_old=is_old) for array in (library.put(A.T), pk.to_device(B)))
        )
        assert_close(result.numpy(), wide(A).T @ B, 24)


def test_an_unknown_librarys_array_is_held_until_the_work_is_done():
    ours = pk.to_device(A)
    foreign = gpu.Foreign(ours.__cuda_array_interface__["data"][0], A, keep=ours)
    is_alive = weakref.ref(foreign)
    result = pk.matmul(foreign, pk.to_device(B))
    del foreign
    assert is_alive()
    assert_close(result.numpy(), wide(A) @ B, 24)
    gpu.driver().cuCtxSynchronize()
    result.numpy()
    gc.collect()
    assert not is_alive()


def test_an_interface_that_cannot_be_right_is_refused():
    ours = pk.to_device(A)
    for change, error, message in (
        ({"data": (A.ctypes.data, False)}, ValueError, "driver does not know its address"),
        ({"typestr": "<u4"}, TypeError, "a is uint32"),
        ({"typestr": "<V2"}, TypeError, "not a supported type"),
        ({"strides": (4,)}, ValueError, "strides"),
        ({"shape": (-2, 2)}, ValueError, "has the shape"),
        ({"stream": -1}, ValueError, "stream -1"),
        ({"mask": ours}, TypeError, "mask"),
    ):
        foreign = gpu.Foreign(ours.__cuda_array_interface__["data"][0], A)
        foreign.__cuda_array_interface__ |= change
        with pytest.raises(error, match=message):
            pk.matmul(foreign, ours)


def test_what_the_interface_says_holds_when_the_data_come_by_dlpack():
    ours = pk.to_device(A[:, :24].copy())
    both = gpu.OnlyDLPack(ours, is_old=True)
    interface = ours.__cuda_array_interface__ | {"stream": None}
    both.__cuda_array_interface__ = interface | {"data": (interface["data"][0], True)}
    with pytest.raises(ValueError, match="out is read-only"):
        pk.matmul(ours, ours, both)
    both.__cuda_array_interface__ = interface | {"mask": ours}
    with pytest.raises(TypeError, match="mask"):
        pk.matmul(both, ours)


@pytest.mark.parametrize("stream", [None, 1, -1])
def test_dlpack_gives_a_copy_on_request(stream):
    ours = pk.to_device(A.T)
    capsule = ours.__dlpack__(stream=stream, max_version=(1, 0), copy=True)
    keeper, address, dtype, shape, strides, is_flagged = pk._native.read_capsule("test", "a", capsule)
    copy = gpu.Foreign(address, np.empty(shape, dtype), stream=1, keep=keeper)
    pk.matmul(pk.to_device(A.T), pk.to_device(np.eye(len(A), dtype=dtype)), ours, alpha=2)
    assert (strides, is_flagged) == (copy.__cuda_array_interface__["strides"], True)
    np.testing.assert_array_equal(pk.to_device(copy).numpy(), A.T)
    np.testing.assert_array_equal(np.from_dlpack(ours, device="cpu"), 2 * A.T)
    for keywords in ({"dl_device": (1, 0), "copy": False}, {"dl_device": (2, 7)}):
        with pytest.raises(BufferError):
            ours.__dlpack__(**keywords)
    with pytest.raises(ValueError, match="stream is -2"):
        ours.__dlpack__(stream=-2)


def test_an_empty_array_is_exported_with_no_address():
    p = scheduler.Program()
    p.state("full", np.ones(3))
    p.state("empty", np.ones(0))
    empty = scheduler.compile(p, "cuda").state["empty"]
    assert empty.__cuda_array_interface__["data"][0] == 0
    assert pk._native.read_capsule("test", "a", empty.__dlpack__())[1] == 0
