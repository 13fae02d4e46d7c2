"""Turns each form in which users hold a sparse matrix into compressed rows, on the device where it lives.

The matrix's own library does any reordering. SciPy trusts indices, so they are checked before it sees them.
"""

import os
import sys
from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import DTypeLike, NDArray

from pykernels import _native
from pykernels._arrays.host import PLAIN_VALUES, checked_tensor_type, is_on_gpu, is_tensor, readable
from pykernels._arrays.libraries import device_view
from pykernels._arrays.transfer import on_host
from pykernels._cuda import LEGACY_STREAM
from pykernels._dtypes import wide_type
from pykernels._sparse.rows import OP, Rows, checked_shape, converted, from_csr


def from_any(matrix: Any, dtype: DTypeLike | None) -> Rows:
    import scipy.sparse

    if scipy.sparse.issparse(matrix):
        return _from_scipy(matrix, dtype)
    if type(matrix).__module__.startswith("cupyx.") and hasattr(matrix, "tocsr"):
        return _from_compressed(matrix.tocsr(), matrix.shape, dtype)
    if is_tensor(matrix) and str(matrix.layout) != "torch.strided":
        return _from_torch(matrix, dtype)
    if is_on_gpu(matrix):
        context = _native.context_of(OP, ("m",), [device_view(OP, "m", matrix, LEGACY_STREAM)], None)
        return _from_dense(on_host(OP, "m", matrix), dtype)._replace(context=context)
    if not isinstance(matrix, PLAIN_VALUES) and not hasattr(matrix, "__dlpack__"):
        hint = "; read a file with SparseMatrix.load" if isinstance(matrix, (str, os.PathLike)) else ""
        raise TypeError(
            f"{OP}: m is a {type(matrix).__name__}, but must be a SciPy, CuPy or PyTorch sparse matrix, "
            f"or a dense array or nested list{hint}"
        )
    try:
        dense = readable(OP, "m", matrix)
    except ValueError as error:
        raise ValueError(f"{OP}: the rows of m must all have the same length ({error})") from None
    return _from_dense(dense, dtype)


def _from_dense(dense: NDArray[Any], dtype: DTypeLike | None) -> Rows:
    checked_shape(dense.shape)
    rows, columns = np.nonzero(dense)
    return _from_coordinates(dense[rows, columns], rows, columns, dense.shape, dtype)


def _from_compressed(matrix: Any, shape: Sequence[int], dtype: DTypeLike | None) -> Rows:
    used = slice(0, int(matrix.indptr[-1]))  # There may be spare room after the entries.
    return from_csr(matrix.data[used], matrix.indices[used], matrix.indptr, shape, dtype)


def _from_scipy(matrix: Any, dtype: DTypeLike | None) -> Rows:
    rows, columns = checked_shape(matrix.shape)
    if matrix.format == "csr":
        return _from_compressed(matrix, (rows, columns), dtype)
    if matrix.format == "csc":
        return _from_compressed(matrix, (columns, rows), dtype).transposed()
    if matrix.format == "bsr":
        matrix = matrix.copy()
        matrix.check_format(full_check=True)
    entries = matrix.tocoo()
    return _from_coordinates(entries.data, entries.row, entries.col, (rows, columns), dtype)


def _from_torch(tensor: Any, dtype: DTypeLike | None) -> Rows:
    checked_shape(tensor.shape)
    if tensor.dense_dim():
        raise ValueError(f"{OP}: m has dense dimensions, but both of its dimensions must be sparse")
    if tensor.requires_grad and sys.modules["torch"].is_grad_enabled():
        checked_tensor_type(OP, "m", tensor)  # Raises.
    tensor = tensor.detach()
    if str(tensor.layout) != "torch.sparse_csr":
        tensor = tensor.to_sparse_coo()
        if not tensor.is_cuda:
            rows, columns = readable(OP, "m", tensor._indices())
            return _from_coordinates(readable(OP, "m", tensor._values()), rows, columns, tensor.shape, dtype)
        tensor = tensor.coalesce().to_sparse_csr()
    return from_csr(tensor.values(), tensor.col_indices(), tensor.crow_indices(), tensor.shape, dtype)


def _from_coordinates(
    data: NDArray[Any],
    rows: NDArray[Any],
    columns: NDArray[Any],
    shape: Sequence[int],
    dtype: DTypeLike | None,
) -> Rows:
    import scipy.sparse

    for noun, indices, size in (("row", rows, shape[0]), ("column", columns, shape[1])):
        if (outside := indices[(indices < 0) | (indices >= size)]).size:
            raise ValueError(f"{OP}: an entry is in {noun} {outside[0]}, outside the range [0, {size})")
    values = converted(data, dtype)
    entries: Any = (values.astype(wide_type(values.dtype), copy=False), (rows, columns))
    matrix = scipy.sparse.coo_array(entries, shape=(shape[0], shape[1])).tocsr()
    return from_csr(matrix.data, matrix.indices, matrix.indptr, shape, values.dtype)
