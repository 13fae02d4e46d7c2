import pickle
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import scipy.sparse

import pykernels as pk
from examples.conjugate_gradients import laplacian
from pykernels._codegen.description import LARGEST
from tests.support.arrays import generators, pick, random_values
from tests.support.sparse import random_csr

FIVE_STATES = [[1, 0, 0, 1, 0], [0, 0, 1, 0, 0], [0, 1, 0, 0, 0], [0, 0, 1, 1, 1], [0, 0, 1, 0, 1]]


def statements(A):
    lines = [line.strip() for line in A.source().splitlines()]
    return lines[lines.index("y = [0] * 5") + 1 : -1]


def test_the_two_programs_of_the_shonan_challenge():
    first = [
        "y[0] = x[0] + x[3]",
        "y[1] = x[2]",
        "y[2] = x[1]",
        "y[3] = x[2] + x[3] + x[4]",
        "y[4] = x[2] + x[4]",
    ]
    assert statements(pk.SparseMatrix(FIVE_STATES, specialize=True)) == first
    loop = ["for k in range(0, 3):", "y[3] += values[k] * x[columns[k]]"]
    assert statements(pk.SparseMatrix(FIVE_STATES, threshold=3)) == [*first[:3], *loop, first[4]]


@pytest.mark.parametrize("dtype", ["int64", "float64", "complex128"])
def test_the_source_is_python_that_gives_the_product(dtype):
    for rng in generators(10):
        data, *rest, shape = random_csr(rng, dtype, small=True)
        if dtype != "int64":
            data[:3] = [np.inf, -np.inf, np.nan][: len(data)]
        A, names = pk.SparseMatrix.from_csr(data, *rest, shape, threshold=pick(rng, 0, 3, 1000)), {}
        exec(A.source(), names)
        x = random_values(rng, shape[1], dtype)
        np.testing.assert_allclose(names["spmv"](x.tolist()), A @ x, atol=1e-12)


@pytest.mark.parametrize("threshold", [None, 0])
@pytest.mark.parametrize("dtype", ["float16", "float32", "float64", "complex64", "int32", "int64"])
def test_every_value_is_kept_exactly(device, dtype, threshold):
    if "int" in dtype:
        values = np.array([0, 1, -1, 3, np.iinfo(dtype).min, np.iinfo(dtype).max], dtype)
    else:
        limits = np.finfo(dtype)
        values = np.array(
            [0, 1, -1, 1 / 3, np.inf, -np.inf, np.nan, limits.max, limits.smallest_subnormal], dtype
        )
    count = len(values)
    A = device.from_csr(
        np.repeat(values, count),
        np.tile(range(count), count),
        np.arange(count**2 + 1),
        (count**2, count),
        threshold=threshold,
        specialize=True,
    )
    with np.errstate(all="ignore"):
        np.testing.assert_array_equal(device.spmv(A, values), np.outer(values, values).ravel(), strict=True)


def test_a_band_does_not_meet_the_infinities_beside_it(backend):
    matrix = scipy.sparse.csr_array(laplacian(40))
    x = np.random.default_rng(0).standard_normal(1600)
    x[[39, 800]] = np.inf
    A = backend.sparse(matrix)
    assert "stencils" in A.source()
    np.testing.assert_allclose(backend.spmv(A, x), matrix @ x, atol=1e-12)


def test_structure_takes_less_memory_than_compressed_rows(device):
    graph = scipy.sparse.random_array(
        (5000, 5000), density=0.004, random_state=np.random.default_rng(0)
    ).sign()
    for matrix, share in ((laplacian(200), 0.05), (graph, 0.25)):
        auto, plain = (device.sparse(matrix, specialize=each)._rows.native.nbytes for each in ("auto", False))
        assert auto < share * plain


@pytest.mark.gpu
def test_a_matrix_given_on_a_gpu_is_searched_only_on_request():
    matrix = scipy.sparse.csr_array(laplacian(40))
    A = pk.SparseMatrix.from_csr(
        *map(pk.to_device, (matrix.data, matrix.indices, matrix.indptr)), matrix.shape
    )
    assert "stencils" not in A.source()
    assert "stencils" in pk.SparseMatrix(A).source()


def test_the_choice_reaches_transposes_promotions_and_pickles():
    A, dense = pk.SparseMatrix(FIVE_STATES, threshold=3), np.array(FIVE_STATES)
    assert statements(A.T)[0] == "y[0] = x[0]"
    np.testing.assert_array_equal(A.T @ np.arange(5.0), dense.T @ np.arange(5.0))
    assert A.T._promoted[np.dtype(float)]._code is not None
    assert pickle.loads(pickle.dumps(A)).source() == A.source()
    assert "No code" in pk.SparseMatrix(A).source()


def test_a_large_matrix_is_refused_before_any_code_is_made(monkeypatch):
    monkeypatch.setattr("pykernels._sparse.specializing.describe", None)
    with pytest.raises(ValueError, match="has 1,000,000,000,000;"):
        pk.SparseMatrix(scipy.sparse.coo_array((10**12, 2)), specialize=True)
    for shape in ((LARGEST + 1, 1), (1, LARGEST + 1)):
        with pytest.raises(ValueError, match=r"at most 100,000 .* has 100,001; use specialize='auto'"):
            pk.SparseMatrix(scipy.sparse.csr_array(shape), specialize=True)


@pytest.mark.parametrize(
    ("options", "error", "message"),
    [
        ({"specialize": "yes"}, ValueError, "must be 'auto', True or False"),
        ({"specialize": False, "threshold": 3}, ValueError, "specialize is False"),
        ({"threshold": -1}, ValueError, "negative"),
        ({"threshold": 2.5}, TypeError, "whole number"),
        ({"threshold": True}, TypeError, "whole number"),
    ],
)
def test_bad_options(options, error, message):
    with pytest.raises(error, match=message):
        pk.SparseMatrix(FIVE_STATES, **options)


def test_threads_may_generate_code_at_once():
    def product(factor):
        return (pk.SparseMatrix(factor * np.array(FIVE_STATES), specialize=True) @ np.ones(5, int))[3]

    with ThreadPoolExecutor(8) as pool:
        assert list(pool.map(product, range(1, 33))) == [3 * factor for factor in range(1, 33)]


def test_a_child_may_generate_code_while_its_parent_was():
    script = (
        "import os, signal, threading, numpy as np, pykernels as pk\n"
        "make = lambda size: pk.SparseMatrix(np.full((size, size), 2), specialize=True)\n"
        "make(1)\n"
        "(thread := threading.Thread(target=lambda: [make(40) for _ in range(4)])).start()\n"
        "while thread.is_alive():\n"
        "    if not os.fork():\n"
        "        signal.alarm(20)\n"
        "        os._exit(int(make(1).matvec([3])[0]))\n"
        "    assert os.waitstatus_to_exitcode(os.wait()[1]) == 6\n"
    )
    subprocess.run([sys.executable, "-c", script], check=True)


def test_eager_calls_load_no_compiler_and_code_needs_no_toolchain():
    script = (
        "import sys, pykernels as pk\n"
        "A = pk.SparseMatrix([[1, 2], [3, 4]])\n"
        "A @ [1, 1], A.T @ [1.0, 1], A.source()\n"
        "print('llvmlite' in sys.modules, pk.SparseMatrix(A, specialize=True) @ [1, 1])"
    )
    environment = {"PATH": "", "PYTHONPATH": ":".join(sys.path)}
    printed = subprocess.run(
        [sys.executable, "-c", script], env=environment, capture_output=True, text=True, check=True
    )
    assert printed.stdout == "False [3 7]\n"
