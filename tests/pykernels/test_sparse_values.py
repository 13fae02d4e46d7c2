"""`spmv` on a matrix's pattern, with other values."""

import numpy as np
import pytest
import scipy.sparse
import torch

import pykernels as pk
from tests.pykernels.test_sparse import DENSE, DTYPES
from tests.support.arrays import (
    assert_close,
    by_contract,
    pick,
    placed_input,
    placed_out,
    random_values,
    wide,
)
from tests.support.sparse import random_csr, structured_csr


@pytest.mark.parametrize("dtype", DTYPES)
def test_products_agree_with_scipy(backend, dtype):
    for rng in backend.generators(12):
        if (kind := pick(rng, "random", "structured", "structured", "generated")) == "structured":
            A = backend.from_csr(*structured_csr(rng, dtype))
        else:
            specialize = pick(rng, "auto", False) if kind == "random" or rng.random() < 0.7 else True
            A = backend.from_csr(*random_csr(rng, dtype, kind == "generated"), specialize=specialize)
        A = A.T if A.shape[1] < 5000 and rng.random() < 0.3 else A
        block = pick(rng, (), (), (), (3,), (37,) if A.nnz < 5000 else (2,))
        alpha, beta = pick(rng, 1, 1, -2, 0, 1j if "complex" in dtype else 3), pick(rng, 0, 0, 1, -2)
        x, values = (placed_input(rng, shape, dtype) for shape in ((A.shape[1], *block), (A.nnz,)))
        out, matrix = placed_out(rng, (A.shape[0], *block), dtype, beta), A.to_scipy()
        if A.nnz > 500 and not values.strides[0]:  # In a long row, terms that are all alike round worse.
            values = random_values(rng, A.nnz, dtype)
        product = scipy.sparse.csr_array((wide(values), matrix.indices, matrix.indptr), A.shape) @ wide(x)
        expected = by_contract(product, out.array, alpha, beta)
        assert backend.spmv(A, x, out.array, alpha=alpha, beta=beta, values=values) is out.array
        assert_close(out.array, expected, np.diff(matrix.indptr).max(initial=0))
        out.assert_nothing_else_written()


@pytest.mark.parametrize("dtype", ["int32", "float32", "float64", "complex128"])
@pytest.mark.parametrize("specialize", ["auto", False])
def test_rows_of_every_short_length(backend, dtype, specialize):
    rng = np.random.default_rng(0)
    indptr = np.cumsum([0, *rng.permutation([*np.repeat(range(80), 9), *[2, 3] * 2500])])
    values, x = (rng.integers(-9, 10, size).astype(dtype) for size in (indptr[-1], 50))
    pattern = rng.integers(50, size=len(values)), indptr
    A = backend.from_csr(np.ones_like(values), *pattern, (len(indptr) - 1, 50), specialize=specialize)
    expected = scipy.sparse.csr_array((values, *pattern), A.shape) @ x
    np.testing.assert_array_equal(backend.spmv(A, x, values=values), expected)


@pytest.mark.parametrize("specialize", ["auto", False, True])
def test_stored_zeros_and_duplicates_each_take_a_value(backend, specialize):
    A = backend.from_csr([0.0, np.nan, 1, 1], [1, 0, 0, 1], [0, 3, 3, 4], (3, 2), specialize=specialize)
    values = np.array([1.0, 2, 4, 0])
    np.testing.assert_array_equal(backend.spmv(A, np.array([10.0, 100]), values=values), [160, 0, 0])
    np.testing.assert_array_equal(backend.spmv(A, np.array([1, np.inf]), values=values), [np.inf, 0, np.nan])
    np.testing.assert_array_equal(backend.spmv(A.T, np.array([1.0, 2, 3]), values=values), [3, 4])
    np.testing.assert_array_equal(backend.spmv(A, np.array([10.0, 100])), [np.nan, 0, 100])


def test_out_may_overlap_x_and_the_values(backend):
    memory, A = np.arange(1.0, 301), backend.sparse(np.eye(300)[::-1])
    expected = memory * memory[::-1] + 2 * memory
    backend.spmv(A, memory, memory, beta=2, values=memory)
    np.testing.assert_array_equal(memory, expected)


def test_values_are_read_afresh_and_may_be_any_array():
    A, values = pk.SparseMatrix(DENSE), torch.ones(5, dtype=torch.float64)
    for scale in (1, 3):
        np.testing.assert_array_equal(
            pk.spmv(A, np.ones(3), values=values.fill_(scale)), scale * np.array([2, 0, 2, 1])
        )
    np.testing.assert_array_equal(pk.spmv(A, np.ones(3), values=[1.0, 2, 3, 4, 5]), [3, 0, 7, 5])


@pytest.mark.parametrize(
    ("values", "error", "message"),
    [
        (np.ones(4), ValueError, r"A has 5 stored entries, so values must be \(5,\), but values is \(4,\)"),
        (np.ones((5, 1)), ValueError, r"but values is \(5, 1\)"),
        (np.ones(()), ValueError, r"but values is \(\)"),
        (np.ones(5, np.float32), TypeError, "A is float64 but values is float32"),
        (np.ones(5, np.int64), TypeError, "A is float64 but values is int64"),
    ],
)
def test_a_wrong_length_or_type_writes_nothing(backend, values, error, message):
    out = np.full(4, 7.0)
    with pytest.raises(error, match=message):
        backend.spmv(backend.sparse(DENSE), np.ones(3), out, values=values)
    assert (out == 7).all()
