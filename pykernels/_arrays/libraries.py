"""For each library with GPU arrays: how to see one, its current stream, and how to make one."""

from __future__ import annotations

import operator
import sys
from collections.abc import Callable, Sequence

import numpy as np

from pykernels import _native
from pykernels._arrays.device import DeviceArray
from pykernels._arrays.device_memory import dense_strides, new_view
from pykernels._arrays.host import Array, checked_tensor_type, dlpack_capsule, is_tensor
from pykernels._arrays.immutable import is_of_immutable_library
from pykernels._cuda import LEGACY_STREAM, require_cuda
from pykernels._dtypes import DType

_DLPACK_CUDA = (2, 13)  # Device memory, and managed memory.

Shape = Sequence[int]
Order = Sequence[int] | None


class Library:
    """A library that we know only through the two protocols. Its results are DeviceArrays."""

    # Whether it might give an array's memory to another while our work on it is still in a stream.
    reuses_memory = True

    def stream(self, array: Array) -> int | None:
        interface = getattr(array, "__cuda_array_interface__", {})
        return interface.get("stream")

    def view(self, op: str, argument: str, array: Array, stream: int) -> _native.DeviceView:
        interface = getattr(array, "__cuda_array_interface__", None)
        if interface is None:
            return self._view_by_dlpack(op, argument, array, stream, False)
        view = _native.view_interface(op, argument, array, interface, self.reuses_memory)
        # With no stream named, only DLPack can order the producer's work before ours.
        if interface.get("stream") is None and hasattr(array, "__dlpack__"):
            return self._view_by_dlpack(op, argument, array, stream, view.is_read_only)
        return view

    def empty(
        self, op: str, context: _native.Context, shape: Shape, dtype: DType, order: Order, stream: int
    ) -> Array:
        if context.is_capturing(stream):
            raise RuntimeError(
                f"{op}: a result cannot be made during a graph capture; give an array to write"
            )
        return DeviceArray(new_view(_native.StreamOrder(context), shape, dtype, stream, order))

    def _view_by_dlpack(
        self, op: str, argument: str, array: Array, stream: int, is_read_only: bool
    ) -> _native.DeviceView:
        if (kind := array.__dlpack_device__()[0]) not in _DLPACK_CUDA:
            raise TypeError(
                f"{op}: {argument} is on a device of DLPack type {int(kind)}, but must be on CUDA"
            )
        capsule = dlpack_capsule(array, stream=stream)
        keeper, address, dtype, shape, strides, is_flagged = _native.read_capsule(op, argument, capsule)
        return _native.view_foreign(
            op,
            argument,
            keeper,
            address,
            dtype,
            shape,
            strides,
            1,
            is_read_only or bool(is_flagged),
            self.stream(array),
            True,
        )


class _Own(Library):
    def stream(self, array: Array) -> None:
        return None

    def view(self, op: str, argument: str, array: DeviceArray, stream: int) -> _native.DeviceView:
        return array._view  # noqa: SLF001


class _PyTorch(Library):
    def stream(self, array: Array) -> int:
        torch = sys.modules["torch"]
        # The public way makes a Stream object, which takes longer than a launch.
        if raw_stream := getattr(getattr(torch, "_C", None), "_cuda_getCurrentRawStream", None):
            return int(raw_stream(array.get_device())) or LEGACY_STREAM
        return int(torch.cuda.current_stream(array.device).cuda_stream) or LEGACY_STREAM

    def quick_form(self, array: Array) -> _native.DeviceView | None:
        try:
            return self.view("", "", array, 0) if array.is_cuda else None
        except (TypeError, ValueError):
            return None

    def view(self, op: str, argument: str, array: Array, stream: int) -> _native.DeviceView:
        dtype = checked_tensor_type(op, argument, array)
        layout = dtype, array.shape, array.stride(), dtype.itemsize
        return _native.view_foreign(
            op, argument, array, array.data_ptr(), *layout, False, self.stream(array), False
        )

    def empty(
        self, op: str, context: _native.Context, shape: Shape, dtype: DType, order: Order, stream: int
    ) -> Array:
        torch = sys.modules["torch"]
        strides = dense_strides(shape, 1, order)
        return torch.empty_strided(
            shape, strides, dtype=getattr(torch, dtype.name), device=f"cuda:{context.device}"
        )


class _CuPy(Library):
    reuses_memory = False  # Only on its current stream, which waits for ours.

    def empty(
        self, op: str, context: _native.Context, shape: Shape, dtype: DType, order: Order, stream: int
    ) -> Array:
        cupy = sys.modules["cupy"]
        with cupy.cuda.Device(context.device):
            if order is None:
                return cupy.empty(shape, dtype)
            return cupy.empty([shape[axis] for axis in order], dtype).transpose(np.argsort(order).tolist())


class _PyCuda(Library):
    reuses_memory = False  # Freeing waits for the device.

    def empty(
        self, op: str, context: _native.Context, shape: Shape, dtype: DType, order: Order, stream: int
    ) -> Array:
        """Always in C order, since its own kernels take nothing else."""
        return sys.modules["pycuda.gpuarray"].empty(tuple(shape), dtype)


OWN, _PYTORCH, _OTHER = _Own(), _PyTorch(), Library()
_BY_CLASS = (("cupy", "ndarray", _CuPy()), ("pycuda.gpuarray", "GPUArray", _PyCuda()))


# For each type that has been met: what `call_on_arrays` takes for an array, or None if it needs more care.
QUICK_FORMS: dict[type, Callable[[Array], object]] = {DeviceArray: operator.attrgetter("_view")}


def library_of(op: str, array: Array) -> Library:
    """For an array on a GPU."""
    if isinstance(array, DeviceArray):
        return OWN
    require_cuda(op)
    if is_tensor(array):
        QUICK_FORMS[type(array)] = _PYTORCH.quick_form
        return _PYTORCH
    for module, name, library in _BY_CLASS:
        if isinstance(array, getattr(sys.modules.get(module), name, ())):
            QUICK_FORMS[type(array)] = lambda array: array
            return library
    return _OTHER


def current_stream(op: str, array: Array) -> int | None:
    return library_of(op, array).stream(array)


def device_view(
    op: str, argument: str, array: Array, stream: int, *, written: bool = False
) -> _native.DeviceView:
    """For work on `stream`. After a write, call `mark_written`."""
    if not written and is_tensor(array):
        array = array.resolve_conj().resolve_neg()
    library = library_of(op, array)
    view = library.view(op, argument, array, stream)
    if view.device < 0 and hasattr(array, "__dlpack_device__"):  # An empty array has no address to ask about.
        view.device = array.__dlpack_device__()[1]
    if written and (view.is_read_only or (library is _OTHER and is_of_immutable_library(array))):
        raise ValueError(f"{op}: {argument} is read-only")
    return view
