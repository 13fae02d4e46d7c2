import pickle

import numpy as np
import pytest
import scipy.sparse
import scipy.sparse.linalg
import torch

import pykernels as pk
from tests.support.arrays import (
    FLOATS,
    assert_close,
    by_contract,
    pick,
    placed_input,
    placed_out,
    wide,
)
from tests.support.sparse import random_csr, structured_csr

DTYPES = [*FLOATS, "int32", "int64", "complex64", "complex128"]
DENSE = np.array([[1.0, 0, 2], [0, 0, 0], [0, -3, 4], [5, 0, 0]])


@pytest.fixture(params=["auto", False, True, 2])
def options(request):
    return {"threshold": 2} if request.param == 2 else {"specialize": request.param}


def check_product(backend, rng, A, data, indices, indptr):
    dtype, shape = A.dtype.name, A.shape
    block = pick(rng, (), (), (), (3,), (37,) if A.nnz < 5000 else (2,))
    alpha, beta = pick(rng, 1, 1, -2, 0, 1j if "complex" in dtype else 3), pick(rng, 0, 0, 1, -2)
    x, out = placed_input(rng, (shape[1], *block), dtype), placed_out(rng, (shape[0], *block), dtype, beta)
    product = scipy.sparse.csr_array((wide(data), indices, indptr), shape) @ wide(x)
    expected = by_contract(product, out.array, alpha, beta)
    assert backend.spmv(A, x, out.array, alpha=alpha, beta=beta) is out.array
    assert_close(out.array, expected, np.diff(indptr).max(initial=0))
    out.assert_nothing_else_written()


@pytest.mark.parametrize("dtype", DTYPES)
def test_products_agree_with_scipy(backend, dtype):
    for rng in backend.generators(40):
        *arrays, shape = random_csr(rng, dtype)
        A = backend.from_csr(*arrays, shape, specialize=pick(rng, "auto", False))
        check_product(backend, rng, A, *arrays)


@pytest.mark.parametrize("dtype", DTYPES)
def test_structured_matrices_agree_with_scipy_and_keep_their_rows(backend, dtype):
    forms = set()
    for rng in backend.generators(30):
        *arrays, shape = structured_csr(rng, dtype)
        A = backend.from_csr(*arrays, shape)
        forms.add(A._rows.native.form.partition(",")[0])
        check_product(backend, rng, A, *arrays)
        for kept, given in zip(A._rows.arrays(), arrays, strict=True):
            np.testing.assert_array_equal(kept, given)
    assert "pieces" in forms


@pytest.mark.parametrize("dtype", DTYPES)
def test_generated_code_agrees_with_scipy(device, dtype):
    for rng in device.generators(12):
        *arrays, shape = random_csr(rng, dtype, small=True)
        A = device.from_csr(*arrays, shape, specialize=True, threshold=pick(rng, None, None, 0, 3, 50))
        for _ in range(4):
            check_product(device, rng, A, *arrays)


@pytest.mark.parametrize("dtype", ["int32", "int64", "float32", "complex128"])
@pytest.mark.parametrize("specialize", ["auto", False])
def test_rows_of_every_short_length(backend, dtype, specialize):
    rng, indptr = np.random.default_rng(0), np.cumsum([0, *np.repeat(range(80), 9), *[2] * 9000])
    data, x = (rng.integers(-9, 10, size).astype(dtype) for size in (indptr[-1], 50))
    matrix = scipy.sparse.csr_array((data, rng.integers(50, size=len(data)), indptr), (len(indptr) - 1, 50))
    np.testing.assert_array_equal(backend.spmv(backend.sparse(matrix, specialize=specialize), x), matrix @ x)


def test_out_may_be_x(backend, options):
    dense = np.random.default_rng(0).standard_normal((30, 30) if True in options.values() else (300, 300))
    x = dense[0].copy()
    backend.spmv(backend.sparse(dense, **options), x, x[::-1], beta=1)
    np.testing.assert_allclose(x[::-1], dense @ dense[0] + dense[0, ::-1])


def test_only_stored_entries_take_part(backend, options):
    A = backend.from_csr([0.0, 1, 1], [0, 1, 1], [0, 2, 3, 3], (3, 2), **options)
    np.testing.assert_array_equal(backend.spmv(A, np.array([np.inf, 2]), np.full(3, np.nan)), [np.nan, 2, 0])
    np.testing.assert_array_equal(backend.spmv(A, np.full(2, np.nan), np.ones(3), alpha=0, beta=2), [2, 2, 2])


def test_an_infinite_alpha_spares_only_empty_rows(backend, options):
    A = backend.sparse([[1.0, -1], [0, 0], [2, 0]], **options)
    np.testing.assert_array_equal(backend.spmv(A, np.ones(2), alpha=np.inf), [np.nan, 0, np.inf])


@pytest.mark.filterwarnings("ignore:Sparse")
@pytest.mark.parametrize(
    "form",
    [
        *(
            getattr(scipy.sparse, f"{name}_array")
            for name in ("csr", "csc", "coo", "bsr", "dia", "dok", "lil")
        ),
        scipy.sparse.csr_matrix,
        np.asfortranarray,
        np.ndarray.tolist,
        torch.tensor,
        lambda dense: torch.tensor(dense).to_sparse(),
        lambda dense: torch.tensor(dense).to_sparse_csr(),
        lambda dense: torch.tensor(dense).to_sparse_csc(),
        lambda dense: pickle.loads(pickle.dumps(pk.SparseMatrix(dense))),
    ],
)
def test_every_form_of_a_matrix_is_taken(form):
    A = pk.SparseMatrix(form(DENSE))
    assert (A.shape, A.nnz, A.dtype) == ((4, 3), 5, "float64")
    np.testing.assert_array_equal(A @ np.eye(3), DENSE)
    np.testing.assert_array_equal(A.T.to_scipy().toarray(), DENSE.T)


def test_a_matrix_never_changes(options):
    source = scipy.sparse.csr_array(DENSE)
    A = pk.SparseMatrix(source, **options)
    source.data[:] = A.to_scipy().data[:] = 0
    np.testing.assert_array_equal(A @ np.ones(3), DENSE.sum(axis=1))


def test_operators_promote_but_spmv_is_strict():
    A, x = pk.SparseMatrix(DENSE.astype(np.float32)), np.array([1j, 2, 3])
    np.testing.assert_array_equal(A @ x, DENSE @ x, strict=True)
    np.testing.assert_array_equal(
        pk.SparseMatrix(1j * DENSE).rmatvec([1, 2, 3, 4]), -1j * DENSE.T @ [1, 2, 3, 4]
    )
    with pytest.raises(TypeError, match="A is float32 but x is complex128"):
        pk.spmv(A, x)


def test_scipys_solvers_accept_it():
    dense = DENSE.T @ DENSE + np.eye(3)
    solution, failed = scipy.sparse.linalg.cg(pk.SparseMatrix(dense), np.ones(3), rtol=1e-12)
    assert not failed
    np.testing.assert_allclose(dense @ solution, 1)


@pytest.mark.parametrize(
    ("indices", "indptr", "message"),
    [
        ([3, 0], [0, 1, 2], "3"),
        ([-1, 0], [0, 1, 2], "-1"),
        ([0, 0], [0, 2, 1], "indptr"),
        ([0, 0], [1, 1, 2], "indptr"),
        ([0, 0], [0, 2], "indptr"),
        ([0], [0, 1, 2], "indices"),
    ],
)
def test_bad_indices_are_refused_when_the_matrix_is_built(indices, indptr, message):
    with pytest.raises(ValueError, match=message):
        pk.SparseMatrix.from_csr([1.0, 2.0], indices, indptr, (2, 3))


def test_dtype_never_loses_a_value():
    for dense, dtype in (
        ([[0.5]], "int32"),
        ([[1j]], "float64"),
        ([[1e300]], "float32"),
        ([[2**40]], "int32"),
    ):
        with pytest.raises(ValueError, match="does not fit"):
            pk.SparseMatrix(dense, dtype=dtype)
