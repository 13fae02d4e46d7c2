"""Our own GPU array."""

from __future__ import annotations

from math import prod
from typing import Any

import numpy as np
from numpy.typing import DTypeLike, NDArray

from pykernels import _native
from pykernels._arrays.device_memory import compacted, download
from pykernels._cuda import LEGACY_STREAM
from pykernels._dtypes import DType

_DLPACK_HOST, _DLPACK_CUDA = (1, 0), 2
_DLPACK_NO_ORDERING = -1


class DeviceArray:
    """A minimal array on a GPU, made by `to_device` or as a result.

    Our calls on it happen in the order that they were made, whatever their streams. CuPy, PyTorch and others
    take it without a copy, through DLPack or the CUDA array interface.
    """

    __slots__ = ("__weakref__", "_view")
    __array_ufunc__ = None  # Arithmetic would silently happen on the host.

    def __init__(self, view: _native.DeviceView) -> None:
        if type(view).__name__ != "DeviceView":
            raise TypeError("a DeviceArray is made with pykernels.to_device(array)")
        self._view = view

    @property
    def shape(self) -> tuple[int, ...]:
        """The length of each axis."""
        return self._view.shape

    @property
    def strides(self) -> tuple[int, ...]:
        """The distance in bytes between neighbours along each axis."""
        return self._view.strides

    @property
    def dtype(self) -> DType:
        """The NumPy type of its elements."""
        return self._view.dtype

    @property
    def ndim(self) -> int:
        """The number of axes."""
        return len(self.shape)

    @property
    def size(self) -> int:
        """The number of elements."""
        return prod(self.shape)

    @property
    def nbytes(self) -> int:
        """The bytes that its elements take."""
        return self.size * self.dtype.itemsize

    @property
    def device(self) -> str:
        """The GPU that holds it, such as "cuda:0"."""
        return f"cuda:{self._view.device}"

    def numpy(self) -> NDArray[Any]:
        """A copy on the host, once the work on it has finished."""
        return download(self._view, LEGACY_STREAM)

    def __array__(self, dtype: DTypeLike | None = None, copy: bool | None = None) -> NDArray[Any]:
        if copy is False:
            raise ValueError("a DeviceArray cannot be seen from the host without a copy")
        return np.asarray(self.numpy(), dtype)

    def __float__(self) -> float:
        return float(self.numpy().item())

    def __int__(self) -> int:
        return int(self.numpy().item())

    def __bool__(self) -> bool:
        return bool(self.numpy())

    @property
    def __cuda_array_interface__(self) -> dict[str, Any]:
        self._view.lend(LEGACY_STREAM)
        return {
            "version": 3,
            "shape": self.shape,
            "typestr": self.dtype.str,
            "data": (self._view.address if self.size else 0, False),
            "strides": None if self._view.is_dense else self.strides,
            "stream": LEGACY_STREAM,
        }

    def __dlpack_device__(self) -> tuple[int, int]:
        return _DLPACK_CUDA, self._view.device

    def __dlpack__(
        self,
        *,
        stream: int | None = None,
        max_version: tuple[int, int] | None = None,
        dl_device: tuple[int, int] | None = None,
        copy: bool | None = None,
    ) -> object:
        if stream is not None and (not isinstance(stream, int) or stream < _DLPACK_NO_ORDERING):
            raise ValueError(f"__dlpack__: stream is {stream!r}, but must be None, -1 or a stream's handle")
        device = self.__dlpack_device__() if dl_device is None else (int(dl_device[0]), dl_device[1])
        is_copy = bool(copy) or device == _DLPACK_HOST
        if device not in (_DLPACK_HOST, self.__dlpack_device__()) or (is_copy and copy is False):
            raise BufferError("a DeviceArray is exported where it is, or as a copy on the host")
        exported: Any
        if device == _DLPACK_HOST:
            exported = self.numpy()
            address = exported.ctypes.data
        else:
            waiting = None if stream == _DLPACK_NO_ORDERING else stream or LEGACY_STREAM
            exported = compacted("__dlpack__", self._view, waiting or LEGACY_STREAM) if copy else self._view
            exported.lend(waiting)
            address = exported.address
        make = _native.make_versioned_capsule if max_version and max_version[0] >= 1 else _native.make_capsule
        return make(
            exported, address if self.size else 0, device, self.dtype, self.shape, exported.strides, is_copy
        )

    def __reduce__(self) -> tuple[Any, ...]:
        from pykernels._arrays.transfer import to_device  # It imports this module.

        return to_device, (self.numpy(), self.device)

    def __repr__(self) -> str:
        return f"<DeviceArray {self.shape} {self.dtype} on {self.device}>"
