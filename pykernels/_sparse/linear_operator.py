"""What SciPy expects of a linear operator, made of a matrix's products and its transpose."""

from __future__ import annotations

import numbers
from functools import cache
from typing import TYPE_CHECKING, Any

import numpy as np
from numpy.typing import NDArray

from pykernels._arrays.device import DeviceArray
from pykernels._arrays.host import Array, is_on_gpu, is_tensor, readable
from pykernels._arrays.libraries import device_view
from pykernels._cuda import LEGACY_STREAM
from pykernels._errors import WarnsOfAssignment


class Operator(WarnsOfAssignment):
    """From its first instance on, this is also a `scipy.sparse.linalg.LinearOperator`.

    That gives it sums, powers and products with other operators.
    """

    if TYPE_CHECKING:  # What the matrix supplies.

        @property
        def shape(self) -> tuple[int, int]: ...
        @property
        def dtype(self) -> np.dtype[Any]: ...
        @property
        def T(self) -> Any: ...
        @property
        def H(self) -> Any: ...
        def matvec(self, x: Array) -> Array: ...
        def __matmul__(self, x: Any) -> Any: ...
        def to_scipy(self) -> Any: ...
        def _scaled(self, ufunc: np.ufunc, number: Any) -> Any: ...
        def _with_entries(self, entries: Any) -> Any: ...

    def __init__(self) -> None:
        _scipys_operator()

    @property
    def ndim(self) -> int:
        """The number of axes, which is always 2."""
        return 2

    def rmatvec(self, x: Array) -> Array:
        """The conjugate transpose times `x`."""
        return self.H.matvec(x)

    def matmat(self, X: Array) -> Array:
        """`A @ X`, for one vector a column."""
        if _is_scipy_sparse(X):
            return self.to_scipy() @ X
        if np.ndim(X) != 2:
            raise ValueError(f"matmat: X is {tuple(np.shape(X))}, but must have two dimensions")
        return self.matvec(X)

    def rmatmat(self, X: Array) -> Array:
        """The conjugate transpose times `X`."""
        return self.H.matmat(X)

    def dot(self, x: Any) -> Any:
        """`A @ x`, or a multiple of `A` if `x` is a number."""
        return self._scaled(np.multiply, x) if _is_number(x) else self @ x

    def transpose(self) -> Any:
        """The transpose, `A.T`."""
        return self.T

    def adjoint(self) -> Any:
        """The conjugate transpose, `A.H`."""
        return self.H

    def conj(self) -> Any:
        """The complex conjugate. A real matrix is its own."""
        return self._with_entries(self.to_scipy().conj()) if self.dtype.kind == "c" else self

    conjugate = conj

    def diagonal(self, k: int = 0) -> NDArray[Any]:
        """The entries `(i, i + k)`, on the host."""
        found: NDArray[Any] = self.to_scipy().diagonal(k)
        return found

    def toarray(self) -> NDArray[Any]:
        """A dense copy, on the host."""
        dense: NDArray[Any] = self.to_scipy().toarray()
        return dense

    def _times(self, x: Any) -> Any:
        """`A @ x`, for anything that is not a plain array."""
        if isinstance(x, _scipys_operator()):
            return _scipys_operator().dot(self, x)
        if _is_view(x) or _opts_out_of_numpy(x):
            return NotImplemented
        return self.matmat(x) if _is_scipy_sparse(x) else self.matvec(x)

    def __rmatmul__(self, x: Any) -> Any:
        if _is_scipy_sparse(x):
            return x @ self.to_scipy()
        x = x if is_on_gpu(x) or is_tensor(x) else readable("spmv", "x", x)
        shape, rows = tuple(x.shape), self.shape[0]
        if len(shape) not in (1, 2) or shape[-1] != rows:
            raise ValueError(
                f"x @ A: A is {self.shape}, so x must be ({rows},) or (k, {rows}), but x is {shape}"
            )
        return self.T.matvec(x) if len(shape) == 1 else _flipped(self.T.matvec(_flipped(x)))

    def __mul__(self, x: Any) -> Any:
        return NotImplemented if _is_view(x) else self.dot(x)

    def __rmul__(self, x: Any) -> Any:
        if _is_view(x):
            return NotImplemented
        return self._scaled(np.multiply, x) if _is_number(x) else self.__rmatmul__(x)

    def __truediv__(self, number: Any) -> Any:
        return self._scaled(np.divide, number) if _is_number(number) else NotImplemented

    def __add__(self, x: Any) -> Any:
        if _is_scipy_sparse(x):
            if x.shape != self.shape:
                raise ValueError(f"A + S: A is {self.shape}, but S is {x.shape}")
            return self._with_entries(self.to_scipy() + x)
        if _is_number(x) or isinstance(x, np.ndarray):
            raise TypeError(
                "a SparseMatrix can be added only to a sparse matrix or an operator; for a shift, add a "
                "multiple of scipy.sparse.eye(n), and for a dense sum use A.toarray()"
            )
        return _scipys_operator().__add__(self, x) if isinstance(x, _scipys_operator()) else NotImplemented

    __radd__ = __add__

    def __sub__(self, x: Any) -> Any:
        is_unsigned = _is_scipy_sparse(x) and x.dtype.kind in "bu"
        return self.__add__(-(x.astype(np.result_type(x.dtype, np.int8)) if is_unsigned else x))

    def __rsub__(self, x: Any) -> Any:
        return (-self).__add__(x)

    def __neg__(self) -> Any:
        return self._scaled(np.multiply, -1)

    # The names that SciPy's own methods and operators call.

    def _matvec(self, x: Array) -> Array:
        return self.matvec(x)

    def _rmatvec(self, x: Array) -> Array:
        return self.rmatvec(x)

    _matmat, _rmatmat, _adjoint, _transpose = matmat, rmatmat, adjoint, transpose


@cache
def _scipys_operator() -> Any:
    """It becomes a base only now, since `import pykernels` must not load SciPy."""
    from scipy.sparse.linalg import LinearOperator

    Operator.__bases__ = WarnsOfAssignment, LinearOperator
    return LinearOperator


def _flipped(matrix: Array) -> Array:
    if not isinstance(matrix, DeviceArray):
        return matrix.T
    view = device_view("spmv", "x", matrix, LEGACY_STREAM)
    return DeviceArray(view.part(view.dtype, view.shape[::-1], view.strides[::-1], 0))


def _is_number(x: object) -> bool:
    is_scalar_array = isinstance(x, (np.ndarray, np.generic)) and not x.shape and x.dtype.kind in "biufc"
    return is_scalar_array or isinstance(x, (numbers.Integral, float, complex))


def _is_scipy_sparse(x: object) -> bool:
    from scipy.sparse import issparse

    return bool(issparse(x))


def _is_view(x: object) -> bool:
    """Of a program. Its own operators add the product to that."""
    return hasattr(type(x), "defers_sparse_products")


def _opts_out_of_numpy(x: object) -> bool:
    """That is how a class asks for its reflected operators to be called."""
    return getattr(type(x), "__array_ufunc__", True) is None and hasattr(x, "__rmatmul__")
