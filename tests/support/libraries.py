"""Each library whose GPU arrays we take, behind one face, and doubles for the two that need real hardware.

The doubles expose their memory as CuPy 14 and PyTorch 2.11 do, and their streams are the driver's own.
"""

import importlib.util
import sys
from contextlib import contextmanager
from types import SimpleNamespace

import numpy as np
import pytest
import torch

from pykernels import _native
from tests.emulator import counters
from tests.support import gpu


class Memory:
    """From the driver itself, so that nothing of ours keeps its order or its life."""

    def __init__(self, nbytes):
        self.address = gpu.driver().allocate(nbytes) if nbytes else 0

    def __del__(self):
        gpu.driver().cuMemFree_v2(self.address)


class Double:
    """Work goes on `current`, and nothing waits for it unless it is told to."""

    def __init__(self):
        self.current = 0

    @contextmanager
    def on_new_stream(self):
        self.current = gpu.new_stream()
        yield self.stream_object()
        gpu.driver().cuStreamSynchronize(self.current)
        self.current = 0

    def put(self, host):
        array = self.empty(host.shape, host.dtype, host.strides)
        gpu.driver().cuMemcpyHtoDAsync_v2(array.memory.address, host, host.nbytes, self.current)
        return array

    def get(self, array):
        host = np.empty_like(array.like)
        gpu.driver().cuMemcpyDtoHAsync_v2(host, array.memory.address, host.nbytes, self.current)
        return host

    def capsule(self, array, stream, max_version):
        assert stream not in (0, None)
        if stream not in (-1, self.current or 1):
            event = gpu.driver().get("cuEventCreate", 2)
            gpu.driver().cuEventRecord(event, self.current)
            gpu.driver().cuStreamWaitEvent(stream, event, 0)
        like, make = array.like, _native.make_versioned_capsule if max_version else _native.make_capsule
        return make(array.memory, array.memory.address, (2, 0), like.dtype, like.shape, like.strides, False)


def _layout(shape, dtype, strides=None):
    return np.ndarray(shape, dtype, np.empty(int(np.prod(shape)), dtype).view(np.uint8), strides=strides)


class CuPyDouble(Double):
    def __init__(self, monkeypatch):
        super().__init__()
        library = self

        class ndarray:
            def __init__(self, memory, like):
                self.memory, self.like, self.dtype = memory, like, like.dtype

            def transpose(self, axes):
                return ndarray(self.memory, self.like.transpose(axes))

            def __getitem__(self, prefix):
                return (
                    ndarray(self.memory, self.like[prefix])
                    if isinstance(prefix, slice)
                    else library.get(self)[prefix]
                )

            @property
            def __cuda_array_interface__(self):
                interface = gpu.Foreign(
                    self.memory.address, self.like, stream=library.current or 1
                ).__cuda_array_interface__
                return interface | ({"strides": None} if self.like.flags.c_contiguous else {})

            def __dlpack_device__(self):
                return 2, 0

            def __dlpack__(self, *, stream=None, max_version=None):
                return library.capsule(self, stream, max_version)

        self.array_type = ndarray
        cuda = SimpleNamespace(Device=lambda number: memoryview(b""))
        monkeypatch.setitem(
            sys.modules, "cupy", SimpleNamespace(ndarray=ndarray, empty=self.empty, cuda=cuda)
        )

    def empty(self, shape, dtype, strides=None):
        like = _layout(shape, dtype, strides)
        return self.array_type(Memory(like.nbytes), like)

    def stream_object(self):
        return SimpleNamespace(ptr=self.current)

    def sparse(self, matrix):
        parts = {name: self.put(getattr(matrix, name)) for name in ("data", "indices", "indptr")}
        members = parts | {
            "__module__": "cupyx.scipy.sparse._csr",
            "shape": matrix.shape,
            "tocsr": lambda self: self,
        }
        return type("csr_matrix", (), members)()


class PyTorchDouble(Double):
    """Real tensors with no memory of their own, which say that they are on a GPU."""

    class array_type(torch.Tensor):
        __torch_function__ = torch._C._disabled_torch_function_impl
        is_cuda = True

        def data_ptr(self):
            return self.memory.address

        def get_device(self):
            return 0

    def __init__(self, monkeypatch):
        super().__init__()
        self._empty_strided = torch.empty_strided
        monkeypatch.setattr(torch._C, "_cuda_getCurrentRawStream", lambda device: self.current, raising=False)
        monkeypatch.setattr(torch, "empty_strided", self._as_pytorch_asks)

    def _as_pytorch_asks(self, shape, strides, *, dtype, device):
        assert device == "cuda:0"
        dtype = np.dtype(str(dtype).removeprefix("torch."))
        return self.empty(shape, dtype, [stride * dtype.itemsize for stride in strides])

    def empty(self, shape, dtype, strides):
        like, torch_type = _layout(shape, dtype, strides), getattr(torch, dtype.name)
        meta = self._empty_strided(
            shape, [stride // like.itemsize for stride in strides], dtype=torch_type, device="meta"
        )
        tensor = torch.Tensor._make_subclass(self.array_type, meta)
        tensor.memory, tensor.like = Memory(like.nbytes), like
        return tensor

    def stream_object(self):
        return SimpleNamespace(cuda_stream=self.current)

    def sparse(self, matrix):
        parts = [
            self.put(part)
            for part in (matrix.data, matrix.indices.astype(np.int64), matrix.indptr.astype(np.int64))
        ]
        members = {
            "layout": torch.sparse_csr,
            "detach": lambda self: self,
            "dense_dim": lambda self: 0,
            "values": lambda self: parts[0],
            "col_indices": lambda self: parts[1],
            "crow_indices": lambda self: parts[2],
        }
        return torch.Tensor._make_subclass(
            type("Sparse", (self.array_type,), members), torch.empty(matrix.shape, device="meta")
        )


class RealCuPy:
    def __init__(self, monkeypatch):
        if counters.is_emulated() or not importlib.util.find_spec("cupy"):
            pytest.skip("needs CuPy and a real GPU")
        self.cupy = importlib.import_module("cupy")
        self.array_type, self.put = self.cupy.ndarray, self.cupy.asarray

    def get(self, array):
        return array.get(order="A")

    @contextmanager
    def on_new_stream(self):
        with self.cupy.cuda.Stream(non_blocking=True) as stream:
            yield stream
        stream.synchronize()

    def sparse(self, matrix):
        return importlib.import_module("cupyx.scipy.sparse").csr_matrix(matrix).tocoo()


class RealPyTorch:
    array_type = torch.Tensor

    def __init__(self, monkeypatch):
        if counters.is_emulated() or not torch.cuda.is_available():
            pytest.skip("needs PyTorch with a real GPU")

    def put(self, host):
        if host.dtype == "bfloat16":
            return torch.from_numpy(host.view(np.int16)).view(torch.bfloat16).cuda()
        return torch.from_numpy(host).cuda()

    def get(self, tensor):
        if tensor.dtype == torch.bfloat16:
            return tensor.cpu().view(torch.int16).numpy().view("bfloat16")
        return tensor.cpu().numpy()

    @contextmanager
    def on_new_stream(self):
        with torch.cuda.stream(stream := torch.cuda.Stream()):
            yield stream
        stream.synchronize()

    def sparse(self, matrix):
        return self.put(matrix.toarray()).to_sparse()


LIBRARIES = {
    "cupy-double": CuPyDouble,
    "pytorch-double": PyTorchDouble,
    "cupy": RealCuPy,
    "pytorch": RealPyTorch,
}
