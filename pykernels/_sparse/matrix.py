"""An unchanging sparse matrix, and its product with a vector."""

from __future__ import annotations

import os
from collections.abc import Sequence
from functools import cached_property, partial
from typing import IO, Any, Literal

import numpy as np
from numpy.typing import DTypeLike

from pykernels import _native
from pykernels._arrays.device_memory import copy_on_device
from pykernels._arrays.host import Array, in_library_of, is_on_gpu, readable
from pykernels._arrays.libraries import current_stream, device_view, library_of
from pykernels._call import call
from pykernels._cuda import LEGACY_STREAM, context_for, device_name
from pykernels._dtypes import DType, kind_of, wide_type
from pykernels._sparse.linear_operator import Operator
from pykernels._sparse.rows import Rows, from_csr, kernel_dtype
from pykernels._sparse.sources import from_any
from pykernels._sparse.specializing import checked_choice, why_code_would_lose


class SparseMatrix(Operator):
    """A private copy of a sparse matrix, which SciPy takes wherever it takes a `LinearOperator`.

    `m` is a SciPy, CuPy or PyTorch sparse matrix, or a dense array or nested list whose zeros are absent
    entries. As in SciPy, duplicate entries add and a stored zero still takes part in the product. With no
    `device`, it lives where `m` does.

    `specialize="auto"` looks for structure that a kernel can use, such as diagonals, and `False` keeps plain
    compressed rows. `True` compiles code for this matrix: rows of fewer than `threshold` entries, or else
    all, are written out with their indices and values as constants.
    """

    __array_ufunc__ = None  # NumPy must not treat this as an array of one object.
    _ASSIGNMENT_ADVICE = dict.fromkeys(
        ("data", "values", "indices", "indptr", "row", "col", "rows", "coords", "offsets", "T", "H"),
        "it is a private copy that never changes; make a new SparseMatrix, or give spmv other values=",
    ) | dict.fromkeys(("specialize", "threshold"), "give it to SparseMatrix(A, ...), which makes a new one")

    def __init__(
        self,
        m: Any,
        *,
        dtype: DTypeLike | None = None,
        device: str | None = None,
        specialize: bool | Literal["auto"] = "auto",
        threshold: int | None = None,
    ) -> None:
        Operator.__init__(self)
        context = None if device is None else context_for("SparseMatrix", device)
        self._choice = checked_choice(specialize, threshold)
        if isinstance(m, SparseMatrix):
            m = m._rows
        self._choice.check_size(tuple(getattr(m, "shape", ())), 0)  # Compressing allocates for each row.
        rows = m.converted(dtype) if isinstance(m, Rows) else from_any(m, dtype)
        self._choice.check_size(rows.shape, rows.nnz)
        self._rows: Rows = rows.settled(
            rows.context if device is None else context, finds_structure=self._choice.specialize == "auto"
        )
        self._code = self._choice.code_for(self._rows)
        self._product = spmv_operation(self, 1, 0)
        self._promoted: dict[np.dtype[Any], SparseMatrix] = {}

    @classmethod
    def from_csr(
        cls, data: Array, indices: Array, indptr: Array, shape: Sequence[int], **options: Any
    ) -> SparseMatrix:
        """From compressed rows. Within a row, columns may repeat and come in any order."""
        return cls(from_csr(data, indices, indptr, shape, options.pop("dtype", None)), **options)

    @classmethod
    def load(cls, path: str | os.PathLike[str] | IO[bytes] | IO[str], **options: Any) -> SparseMatrix:
        """From a Matrix Market file, which may be compressed, or one written by `scipy.sparse.save_npz`.

        An open file is read from where it stands to its end, and is left open.
        """
        from pykernels._sparse.files import name_of, read_matrix

        try:
            return cls(read_matrix(path), **options)
        except (ValueError, TypeError) as error:
            raise (TypeError if isinstance(error, TypeError) else ValueError)(
                f"SparseMatrix.load: cannot read {name_of(path)}: {error}"
            ) from None
        except MemoryError:
            raise MemoryError(f"SparseMatrix.load: there is not enough memory for {name_of(path)}") from None

    @property
    def shape(self) -> tuple[int, int]:
        """The numbers of rows and columns."""
        return self._rows.shape

    @property
    def nnz(self) -> int:
        """The number of stored entries."""
        return self._rows.nnz

    @property
    def dtype(self) -> np.dtype[Any]:
        """The NumPy type of its values."""
        return self._rows.dtype

    @property
    def device(self) -> str:
        """Where it lives: "cpu", or a GPU such as "cuda:0"."""
        return device_name(self._rows.context)

    @cached_property
    def T(self) -> SparseMatrix:
        """The transpose, built on first use and then kept."""
        return self._like(self._rows.transposed())

    @cached_property
    def H(self) -> SparseMatrix:
        """The conjugate transpose, built on first use and then kept."""
        return self._like(self._rows.transposed(conjugate=True)) if self.dtype.kind == "c" else self.T

    def matvec(self, x: Array) -> Array:
        """`A @ x` for a vector, or one vector a column. Types promote as in SciPy."""
        if type(x) is np.ndarray and x.dtype == self._rows.dtype:
            return _native.call(self._product, (x,), None)
        if is_on_gpu(x):
            return self._matvec_on_gpu(x)
        vector = readable("spmv", "x", x)
        matrix = self._promoted_for(vector.dtype)
        return in_library_of(
            x, _native.call(matrix._product, (vector.astype(matrix.dtype, copy=False),), None)
        )

    def __matmul__(self, x: Any) -> Any:
        return self.matvec(x) if type(x) is np.ndarray else self._times(x)

    def source(self) -> str:
        """The product as Python: the code that was generated for this matrix, or else the general loop."""
        return self._choice.source_for(self._rows)

    def to_scipy(self) -> Any:
        """A copy, as a `scipy.sparse.csr_array`. 16-bit values become float32."""
        return self._rows.to_scipy()

    def __repr__(self) -> str:
        rows, columns = self.shape
        return f"<SparseMatrix {rows}x{columns} {self.dtype}, {self.nnz} entries, on {self.device}>"

    def __reduce__(self) -> tuple[Any, ...]:
        make = partial(SparseMatrix.from_csr, device=self.device, **self._choice._asdict())
        return make, (*self._rows.arrays(), self.shape)

    def _like(self, rows: Rows) -> SparseMatrix:
        return SparseMatrix(rows, **self._choice._asdict())

    @cached_property
    def _written_out(self) -> SparseMatrix:
        return SparseMatrix(self, specialize=True)

    @cached_property
    def _pattern(self) -> _native.Sparse:
        return self._rows.native.pattern()

    @cached_property
    def _product_with_values(self) -> _native.Operation:
        return pattern_operation(self, 1, 0)

    def _scaled(self, ufunc: np.ufunc, number: Any) -> SparseMatrix:
        return self._like(self._rows.scaled(ufunc, number))

    def _with_entries(self, entries: Any) -> SparseMatrix:
        """From a SciPy matrix, on this one's device. A 16-bit type stays where float32 would."""
        dtype = self.dtype if entries.dtype == wide_type(self.dtype) else None
        return self._like(from_any(entries, dtype)._replace(context=self._rows.context))

    def _matvec_on_gpu(self, x: Array) -> Array:
        op = "spmv"
        stream = current_stream(op, x) or LEGACY_STREAM
        vector = device_view(op, "x", x, stream)
        matrix = self._promoted_for(vector.dtype)
        if matrix.dtype == vector.dtype:
            return spmv(matrix, x)
        # Its own library makes the copy, since only that knows how long a captured graph needs it.
        context = _native.context_of(op, ("x",), [vector], None)
        promoted = library_of(op, x).empty(op, context, vector.shape, matrix.dtype, None, stream)
        copy_on_device(op, device_view(op, "x", promoted, stream), vector, stream)
        return spmv(matrix, promoted, stream=stream)

    def _promoted_for(self, other: DType) -> SparseMatrix:
        if kind_of(other) not in "bqiufc":
            raise TypeError(f"spmv: x is {other}, but must hold numbers")
        if other == self.dtype:
            return self
        dtype = kernel_dtype(np.result_type(wide_type(self.dtype), wide_type(other)))
        if dtype == self.dtype:
            return self
        if dtype not in self._promoted:
            self._promoted[dtype] = self._like(self._rows.converted(dtype))
        return self._promoted[dtype]


def spmv(
    A: SparseMatrix,
    x: Array,
    out: Array | None = None,
    *,
    alpha: complex = 1,
    beta: complex = 0,
    stream: object = None,
    values: Array | None = None,
) -> Array:
    """`out = alpha * (A @ x) + beta * out`. The arrays must be of `A`'s type, and may overlap.

    `values` take the place of `A`'s own, in the order of `A.to_scipy().data`.
    """
    if not isinstance(A, SparseMatrix):
        raise not_a_matrix(A)
    plain = type(alpha) is int and type(beta) is int and alpha == 1 and beta == 0
    if values is not None:
        operation = A._product_with_values if plain else pattern_operation(A, alpha, beta)
        return call("spmv", operation, ("x", "values"), (x, values), out, stream)
    operation = A._product if plain else spmv_operation(A, alpha, beta)
    return call("spmv", operation, ("x",), (x,), out, stream)


def spmv_operation(matrix: SparseMatrix, alpha: complex, beta: complex) -> _native.Operation:
    return _native.spmv(matrix._rows.native, matrix._code, alpha, beta)


def pattern_operation(
    matrix: SparseMatrix, alpha: complex, beta: complex, *, gradient: bool = False
) -> _native.Operation:
    """The product of x and values, or else the gradient in those values, from dy and x."""
    return _native.spmv_on_pattern(matrix._pattern, gradient, alpha, beta)


def rows_of(matrix: SparseMatrix) -> Rows:
    return matrix._rows


def options_of(matrix: SparseMatrix) -> dict[str, Any]:
    """`specialize` and `threshold`, as the constructor takes them."""
    return matrix._choice._asdict()


def moved_to(matrix: SparseMatrix, context: _native.Context | None) -> SparseMatrix:
    return matrix._like(matrix._rows._replace(context=context))


def with_generated_code(matrix: SparseMatrix) -> SparseMatrix | str:
    """Or else the reason why that would be no faster. The matrix is on the host."""
    return why_code_would_lose(matrix._rows) or matrix._written_out


def not_a_matrix(given: object) -> TypeError:
    return TypeError(
        f"spmv: A is a {type(given).__name__}, but must be a pykernels.SparseMatrix; wrap it in one"
    )
