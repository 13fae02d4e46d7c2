"""`SparseMatrix` as an operator for SciPy and scikit-learn, against SciPy's own matrix."""

import itertools
import subprocess
import sys

import numpy as np
import pytest
import scipy.linalg.interpolative
import scipy.optimize
import scipy.sparse
import torch
from scipy.sparse import linalg

import pykernels as pk

SIZE = 40


def random_matrix(shape, dtype, seed=0):
    rng = np.random.default_rng(seed)
    dense = rng.standard_normal(shape) + 1j * rng.standard_normal(shape)
    dense = (dense if np.dtype(dtype).kind == "c" else dense.real) * (rng.random(shape) < 0.3)
    return scipy.sparse.csr_array((4 * dense if np.dtype(dtype).kind == "i" else dense).astype(dtype))


def definite(dtype):
    factor = random_matrix((SIZE, SIZE), dtype)
    return scipy.sparse.csr_array(factor @ factor.conj().T / SIZE + scipy.sparse.eye_array(SIZE))


B = np.random.default_rng(1).standard_normal((SIZE, 3))
b = B[:, 0].copy()
SOLVERS = ("cg", "cgs", "bicg", "bicgstab", "gmres", "lgmres", "gcrotmk", "qmr", "tfqmr")
ON_DEFINITE = {
    **{name: lambda A, name=name: getattr(linalg, name)(A, b, rtol=1e-10)[0] for name in SOLVERS},
    "preconditioner": lambda A: linalg.cg(A, b, M=A, rtol=1e-10)[0],
    "eigs": lambda A: np.sort(linalg.eigs(A, 3, v0=b)[0].real),
    "eigsh": lambda A: np.sort(linalg.eigsh(A, 3, v0=b)[0]),
    "lobpcg": lambda A: linalg.lobpcg(A, B.astype(A.dtype), maxiter=200, tol=1e-6)[0],
    "onenormest": lambda A: linalg.onenormest(A, t=SIZE - 1),
    "expm_multiply": lambda A: linalg.expm_multiply(-0.5j * A, B),
    "expm_multiply in steps": lambda A: linalg.expm_multiply(-A, b, 0, 2, 3, traceA=-A.diagonal().sum()),
    "operator algebra": lambda A: ((op := linalg.aslinearoperator(A)) ** 2 - op.H @ op.T / 3 + op * 2)(B),
}
ON_TALL = {
    "lsqr": lambda A: linalg.lsqr(A, b, atol=1e-12, btol=1e-12)[0],
    "lsmr": lambda A: linalg.lsmr(A, b.astype(A.dtype), atol=1e-12, btol=1e-12, maxiter=200)[0],
    **{
        f"svds by {solver}": lambda A, solver=solver: np.sort(
            linalg.svds(A, 2, solver=solver, maxiter=200)[1]
        )
        for solver in ("arpack", "lobpcg", "propack")
    },
}
ON_REAL = {
    "minres": lambda A: linalg.minres(A, b, rtol=1e-10)[0],
    "lsq_linear": lambda A: scipy.optimize.lsq_linear(A, b, (-0.5, 0.5), tol=1e-13, lsmr_tol=1e-13).x,
    "least_squares": lambda A: (
        scipy.optimize.least_squares(lambda x: A @ x - b, b, lambda x: A, gtol=1e-12).x
    ),
    **{
        method: lambda A, method=method: (
            scipy.optimize.minimize(
                lambda x: x @ A @ x / 2 - b @ x,
                b,
                method=method,
                jac=lambda x: A @ x - b,
                hess=lambda x: A,
                tol=1e-9,
            ).x
        )
        for method in ("Newton-CG", "trust-constr")
    },
    "newton_krylov": lambda A: scipy.optimize.newton_krylov(lambda x: A @ x - b, b, inner_M=A, f_tol=1e-9),
}


def assert_same_answer(function, matrix):
    np.testing.assert_allclose(function(pk.SparseMatrix(matrix)), function(matrix), rtol=1e-4, atol=1e-5)


@pytest.mark.filterwarnings("ignore:Trace of LinearOperator")
@pytest.mark.parametrize("dtype", ["float64", "complex128"])
@pytest.mark.parametrize("name", [*ON_DEFINITE, *ON_TALL])
def test_scipys_linear_algebra(name, dtype):
    matrix = definite(dtype) if name in ON_DEFINITE else random_matrix((SIZE, 25), dtype)
    assert_same_answer((ON_DEFINITE | ON_TALL)[name], matrix)


@pytest.mark.parametrize("name", ON_REAL)
def test_scipys_functions_of_real_matrices(name):
    assert_same_answer(ON_REAL[name], definite("float64"))


def test_interpolative_decompositions():
    matrix = random_matrix((SIZE, 25), "float64")
    norm = scipy.linalg.interpolative.estimate_spectral_norm(pk.SparseMatrix(matrix), its=200)
    assert norm == pytest.approx(np.linalg.norm(matrix.toarray(), 2), rel=1e-3)


def test_scikit_learns_products():
    dot = pytest.importorskip("sklearn.utils.extmath").safe_sparse_dot
    for function in (
        lambda A: dot(A.T, B),
        lambda A: dot(B.T, A, dense_output=True),
        lambda A: dot(b, A),
        lambda A: dot(A.T, scipy.sparse.csr_array(B)).toarray(),
        lambda A: dot(scipy.sparse.csr_array(B.T), A).toarray(),
    ):
        assert_same_answer(function, random_matrix((SIZE, 25), "float64"))


@pytest.mark.parametrize("dtype", ["int32", "int64", "float32", "float64", "complex64", "complex128"])
def test_results_and_their_types_are_scipys(dtype):
    matrix = random_matrix((5, 4), dtype)
    A, others = pk.SparseMatrix(matrix), "?bBhHiIlLefdFD"  # NumPy's letters for its types.

    def check(actual, expected):
        assert actual.dtype == expected.dtype
        np.testing.assert_allclose(actual, expected, rtol=1e-5, atol=1e-5)

    for other, block in itertools.product(others, [(), (1,), (3,)]):
        right, left = (
            np.arange(size * (block or (1,))[0]).reshape(size, *block).astype(other) for size in (4, 5)
        )
        check(A.dot(right), matrix @ right)
        check(left.T @ A, left.T @ matrix)
        check((A.rmatmat if block else A.rmatvec)(left), matrix.conj().T @ left)
    for number in (2, 0, 0.5, 1j, True, np.float32(3), np.float64(3), np.int64(3), np.array(0.5)):
        for scaled in (number * A, A * number, A.dot(number), -(-A * number)):
            assert isinstance(scaled, pk.SparseMatrix)
            check(scaled.toarray(), (matrix * number).toarray())
        check((A / (number + 1)).toarray(), matrix.toarray() / (number + 1))  # SciPy would widen float32.
    for k in range(-6, 6):
        check(A.diagonal(k), matrix.diagonal(k))
    check(A.H.toarray(), matrix.conj().T.toarray())


def test_on_any_device(device):
    matrix = random_matrix((SIZE, 25), "complex128")
    A, given = device.sparse(matrix), lambda x: x if device.device == "cpu" else pk.to_device(x)
    assert (2 * A).device == A.H.device == A.device
    np.testing.assert_allclose(np.asarray(given(B.T) @ (2 * A)), B.T @ (2 * matrix))
    np.testing.assert_allclose(np.asarray(A.rmatmat(given(B))), matrix.conj().T @ B)
    np.testing.assert_array_equal(A.toarray(), matrix.toarray())
    np.testing.assert_allclose(np.asarray(A @ given(np.ones(25, np.int8))), matrix.sum(1))


def test_duplicates_tensors_and_narrow_types():
    A = pk.SparseMatrix.from_csr([1.0, 2, 4], [0, 0, 1], [0, 3, 3], (2, 2), dtype="bfloat16")
    assert (A.diagonal().tolist(), A.toarray().tolist()) == ([3, 0], [[3, 4], [0, 0]])
    assert ((A / 2).dtype, (A / 2).nnz) == (A.dtype, 3)
    assert pk.SparseMatrix(np.eye(2, dtype=np.int8), dtype="float32").dtype == "float32"
    assert torch.equal(torch.ones(1, 2) @ A, torch.tensor([[3.0, 4]]))


def test_shapes_that_do_not_fit():
    A = pk.SparseMatrix(np.ones((2, 3)))
    with pytest.raises(
        ValueError, match=r"A is \(2, 3\), so x must be \(2,\) or \(k, 2\), but x is \(2, 3\)"
    ):
        np.ones((2, 3)) @ A
    with pytest.raises(ValueError, match=r"X is \(3,\), but must have two dimensions"):
        A.matmat(np.ones(3))


@pytest.mark.parametrize("dtype", ["float32", "complex128", "int32"])
def test_sums_with_scipys_matrices_and_the_conjugate(dtype):
    matrix = random_matrix((5, 5), dtype)
    A, dense = pk.SparseMatrix(matrix), matrix.toarray()
    for S in (
        0.5 * scipy.sparse.eye(5),
        random_matrix((5, 5), dtype, 1),
        scipy.sparse.eye_array(5, dtype="uint8"),
    ):
        D = S.toarray()
        for found, expected in (A + S, dense + D), (S + A, D + dense), (A - S, dense - D), (S - A, D - dense):
            assert (type(found), found.dtype) == (pk.SparseMatrix, expected.dtype)
            np.testing.assert_array_equal(found.toarray(), expected)
    np.testing.assert_array_equal(A.conj().toarray(), dense.conj())
    with pytest.raises(ValueError, match=r"A is \(5, 5\), but S is \(4, 4\)"):
        A - scipy.sparse.eye(4)
    with pytest.raises(TypeError, match="for a shift, add a multiple of"):
        A - 0.5


def test_scipys_solvers_are_imported_only_for_a_matrix():
    code = "import scheduler, sys; sys.exit('scipy.sparse.linalg' in sys.modules)"
    assert subprocess.run([sys.executable, "-c", code], check=False).returncode == 0
