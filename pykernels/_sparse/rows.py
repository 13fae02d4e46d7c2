"""Checked compressed rows, on the host or on a GPU, and the types that their values may have."""

from __future__ import annotations

import operator
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import DTypeLike, NDArray

from pykernels import _native
from pykernels._arrays.device_memory import compacted
from pykernels._arrays.host import Array, is_on_gpu
from pykernels._arrays.libraries import current_stream, device_view
from pykernels._arrays.transfer import on_host
from pykernels._cuda import LEGACY_STREAM
from pykernels._dtypes import NUMBERS, DType, as_dtype, kind_of, wide_type

OP = "SparseMatrix"


class Rows(NamedTuple):
    native: _native.Sparse
    shape: tuple[int, int]
    nnz: int
    dtype: DType
    context: _native.Context | None = None  # Where they belong, and after `settled` are. None is the host.
    is_built_there: bool = False  # As plain compressed rows, on a GPU.

    def settled(self, context: _native.Context | None, finds_structure: bool) -> Rows:
        """A matrix that was given on a GPU never goes through the host, which is where structure is found."""
        if self.is_built_there and context is self.context:
            return self._replace(is_built_there=False)
        if context is None:
            native = _native.sparse_to_host(self.native, finds_structure)
        else:
            native = _native.sparse_to_device(self.native, context, finds_structure)
        return Rows(native, self.shape, self.nnz, self.dtype, context)

    def arrays(self) -> tuple[NDArray[Any], NDArray[Any], NDArray[Any]]:
        """Copies of data, indices and indptr, on the host."""
        return self.native.arrays()

    def to_scipy(self) -> Any:
        """SciPy has no 16-bit types, so those become float32."""
        import scipy.sparse

        data, indices, indptr = self.arrays()
        return scipy.sparse.csr_array(
            (data.astype(wide_type(self.dtype), copy=False), indices, indptr), shape=self.shape
        )

    def converted(self, dtype: DTypeLike | None) -> Rows:
        if dtype is None or as_dtype(OP, "dtype", dtype, NUMBERS) == self.dtype:
            return self
        return from_csr(*self.arrays(), self.shape, dtype)._replace(context=self.context)

    def scaled(self, ufunc: np.ufunc, number: Any) -> Rows:
        """Types promote as in SciPy. A 16-bit type stays where float32 would."""
        data, indices, indptr = self.arrays()
        data = ufunc(data.astype(wide_type(self.dtype), copy=False), number)
        dtype = self.dtype if data.dtype == wide_type(self.dtype) else None
        return from_csr(data, indices, indptr, self.shape, dtype)._replace(context=self.context)

    def transposed(self, *, conjugate: bool = False) -> Rows:
        matrix = self.to_scipy().T.tocsr()
        data = matrix.data.conj() if conjugate else matrix.data
        return from_csr(data, matrix.indices, matrix.indptr, matrix.shape, self.dtype)._replace(
            context=self.context
        )


def from_csr(
    data: Array, indices: Array, indptr: Array, shape: Sequence[int], dtype: DTypeLike | None
) -> Rows:
    """The result lives where `data` does."""
    rows, columns = checked_shape(shape)
    if all(map(is_on_gpu, (data, indices, indptr))):
        return _from_device({"indptr": indptr, "indices": indices, "data": data}, rows, columns).converted(
            dtype
        )
    if any(map(is_on_gpu, (data, indices, indptr))):
        raise TypeError(f"{OP}: data, indices and indptr must all be on the cpu, or all on one GPU")
    values = converted(_checked_vector("data", on_host(OP, "data", data)), dtype)
    csr = _native.Sparse(rows, columns, _indices("indptr", indptr), _indices("indices", indices), values)
    return Rows(csr, (rows, columns), len(values), values.dtype)


def _from_device(arrays: dict[str, Array], rows: int, columns: int) -> Rows:
    stream = current_stream(OP, arrays["data"]) or LEGACY_STREAM
    views = [_checked_vector(name, device_view(OP, name, array, stream)) for name, array in arrays.items()]
    context = _native.context_of(OP, list(arrays), views, None)
    indptr, indices, data = (view if view.is_dense else compacted(OP, view, stream) for view in views)
    for name, view in (("indptr", indptr), ("indices", indices)):
        if view.dtype.kind != "i":
            raise TypeError(f"{OP}: {name} is {view.dtype}, but must hold integers")
    if data.dtype.kind == "b":
        data = compacted(OP, data, stream, kernel_dtype(data.dtype))
    csr = _native.csr_from_device(context, rows, columns, indptr, indices, data, stream)
    return Rows(csr, (rows, columns), data.shape[0], data.dtype, context, is_built_there=True)


def checked_shape(shape: Sequence[int]) -> tuple[int, int]:
    try:
        sizes = tuple(map(operator.index, shape))
    except TypeError:
        raise TypeError(f"{OP}: shape is {shape!r}, but must be two integers") from None
    if len(sizes) != 2 or not all(0 <= size < 2**60 for size in sizes):
        raise ValueError(f"{OP}: the shape is {sizes}, but must be two sizes from 0 to 2**60")
    return sizes[0], sizes[1]


def _checked_vector(argument: str, vector: Any) -> Any:
    if len(vector.shape) != 1:
        raise ValueError(f"{OP}: {argument} is {vector.shape}, but must have one dimension")
    return vector


def _indices(argument: str, array: Array) -> NDArray[np.int64]:
    vector = _checked_vector(argument, on_host(OP, argument, array))
    if vector.size and vector.dtype.kind not in "iu":
        raise TypeError(f"{OP}: {argument} is {vector.dtype}, but must hold integers")
    return np.ascontiguousarray(vector, dtype=np.int64)


def kernel_dtype(dtype: DType) -> DType:
    """The narrowest type that spmv takes and that holds every value of `dtype`."""
    if dtype in NUMBERS:
        return dtype
    for candidate in NUMBERS:
        if dtype.kind in "biufc" and np.can_cast(dtype, candidate) and dtype != np.uint64:
            return candidate
    raise TypeError(
        f"{OP}: no supported type holds every {dtype} value; give dtype=, or convert with .astype()"
    )


def converted(values: NDArray[Any], dtype: DTypeLike | None) -> NDArray[Any]:
    """Rounds to a narrower float if asked, but never loses a fraction, an imaginary part or a magnitude."""
    if dtype is None:
        return values.astype(kernel_dtype(values.dtype), copy=False)
    wanted = as_dtype(OP, "dtype", dtype, NUMBERS)
    if kind_of(values.dtype) not in "bqiufc":
        raise TypeError(
            f"{OP}: {values.dtype} values cannot make a matrix of dtype {wanted}; both must be numbers"
        )
    if wanted == values.dtype:
        return values
    values = values.astype(wide_type(values.dtype), copy=False)
    drops_imaginary = values.dtype.kind == "c" and wanted.kind != "c"
    with np.errstate(all="ignore"):
        result = (values.real if drops_imaginary else values).astype(wanted)
    lost = result != values if wanted.kind == "i" else np.isfinite(values) & ~np.isfinite(result)
    if drops_imaginary:
        lost |= values.imag != 0
    if lost.any():
        raise ValueError(f"{OP}: the value {values[lost][0]} does not fit dtype {wanted}")
    return result
