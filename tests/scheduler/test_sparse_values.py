"""Sparse products in programs: with given values, their gradients, and a dot product in their epilogue."""

from pathlib import Path

import numpy as np
import pytest
import scipy.sparse

import pykernels as pk
import scheduler
from tests.support.arrays import assert_close, pick, random_values, wide
from tests.support.plans import checked_plan, normal, ops, program_with
from tests.support.sparse import random_csr, structured_csr

PATTERN = [1, 0, 0, 2, 1], [0, 3, 3, 5]  # Unsorted, with a duplicate and an empty row.


def random_matrix(rng, dtype):
    """Ours, and SciPy's with the same entries."""
    data, *pattern, shape = pick(rng, random_csr, structured_csr)(rng, dtype)
    A = pk.SparseMatrix.from_csr(data, *pattern, shape, specialize=pick(rng, "auto", "auto", False))
    return A, scipy.sparse.csr_array((wide(data), *pattern), shape)


def with_gradients(A, block=()):
    p = scheduler.Program()
    x, values, dy = (
        p.input(name, shape, A.dtype)
        for name, shape in (("x", (A.shape[1], *block)), ("values", A.nnz), ("dy", (A.shape[0], *block)))
    )
    y = p.spmv(A, x, values=values, alpha=2)
    for name, view in zip(("y", "dx", "dvalues"), (y, *p.gradients(y, [x, values], seed=dy)), strict=True):
        p.output(name, view)
    return p


def expected_gradients(matrix, x, values, dy):
    x, dy = wide(x), wide(dy)
    matrix = scipy.sparse.csr_array((2 * wide(values), matrix.indices, matrix.indptr), matrix.shape)
    rows = np.repeat(np.arange(matrix.shape[0]), np.diff(matrix.indptr))
    dvalues = 2 * (dy[rows] * x[matrix.indices]).sum(tuple(range(1, x.ndim)))
    return {"y": matrix @ x, "dx": matrix.T @ dy, "dvalues": dvalues}


def inputs_for(rng, A, block=()):
    shapes = {"x": (A.shape[1], *block), "values": (A.nnz,), "dy": (A.shape[0], *block)}
    return {name: random_values(rng, shape, A.dtype.name) for name, shape in shapes.items()}


def test_gradients_agree_with_scipy(backend):
    for rng in backend.generators(24):
        A, matrix = random_matrix(rng, pick(rng, "float16", "bfloat16", "float32", "float64"))
        block = pick(rng, (), (), (0,), (1,), (3,), (70,) if A.nnz + A.shape[1] < 5000 else (2,))
        inputs = inputs_for(rng, A, block)
        results = scheduler.run(backend.compile(with_gradients(A, block)), inputs)
        terms = max(70, np.diff(matrix.indptr).max(initial=0), np.bincount(matrix.indices).max(initial=0))
        for name, expected in expected_gradients(matrix, **inputs).items():
            assert_close(results[name], expected, terms)


def test_gradients_add_up_and_take_any_layout(device):
    A, inputs = pk.SparseMatrix.from_csr(np.ones(5), *PATTERN, (3, 3)), {"x": normal(6, 3), "v": normal(10)}
    p, x, v = program_with(**inputs)
    y = p.spmv(A, p.spmv(A, x.T, values=v[::-2]), values=v[::-2])
    first = p.gradients(p.sum(y) + p.sum(y.T @ A * x), [x, v])
    for at, gradient in enumerate([*first, *p.gradients(p.sum(first[0]) + p.dot(first[1], v), [x, v])]):
        p.output(str(at), gradient)
    checked_plan(p, inputs, device=device.device)


def test_saving_and_converting(device, tmp_path):
    A = pk.SparseMatrix.from_csr(
        np.full(5, 1e30, np.float32), *PATTERN, (3, 3)
    )  # Its own do not fit float16.
    p, inputs = with_gradients(A, (4,)), inputs_for(np.random.default_rng(0), A, (4,))
    for program, tolerance in ((p, 1e-5), (scheduler.convert(p, "float16"), 2e-2)):
        device.compile(program).save(tmp_path / "saved.plan")
        results = scheduler.run(scheduler.load(tmp_path / "saved.plan", device.device), inputs)
        for name, expected in expected_gradients(A.to_scipy(), **inputs).items():
            np.testing.assert_allclose(results[name], expected, atol=tolerance)


def test_format_1_keeps_opening(device):
    """The file has `with_gradients` of this matrix, and is never written again."""
    A = pk.SparseMatrix.from_csr(np.ones(5), *PATTERN, (3, 3))
    plan = scheduler.load(Path(__file__).with_name("format_1_values.plan"), device.device)
    inputs = inputs_for(np.random.default_rng(0), A)
    for name, expected in expected_gradients(A.to_scipy(), **inputs).items():
        np.testing.assert_allclose(scheduler.run(plan, inputs)[name], expected)


def test_a_wrong_length_or_type_is_refused_at_once():
    A, (p, x) = pk.SparseMatrix(np.eye(3)), program_with(x=normal(3))
    with pytest.raises(
        ValueError, match=r"spmv: A has 3 stored entries, so values must be \(3,\), but values is \(2,\)"
    ):
        p.spmv(A, x, values=x[1:])
    with pytest.raises(TypeError, match="spmv: A is float64 but values is float32"):
        p.spmv(A, x, values=x.astype("float32"))


def test_values_may_change_in_a_loop_that_would_generate_code():
    A, inputs = pk.SparseMatrix.from_csr(np.ones(5), *PATTERN, (3, 3)), {"x": normal(3), "v": normal(5)}
    p, x, v = program_with(**inputs)
    x, v = p.copy(x), p.copy(v)
    with p.loop(1000):
        p.spmv(A, x, x, values=v, alpha=1e-3, beta=1)
        v *= 0.99
    p.output("y", x)
    assert "code is generated for <Sparse" not in checked_plan(p, inputs).explain()


def test_a_dot_product_of_the_result_runs_in_the_epilogue(backend):
    for rng in backend.generators(30):
        A, matrix = random_matrix(rng, dtype := pick(rng, "float32", "float64"))
        inputs = inputs_for(rng, A) | {"w": random_values(rng, A.shape[0], dtype)}
        p, x, values, earlier, w = program_with(**inputs)
        alpha, beta = pick(rng, 1, -2), pick(rng, 0, 0, 3)
        if has_values := rng.random() < 0.5:
            matrix.data = wide(inputs["values"])
        y = p.spmv(A, x, p.copy(earlier), alpha=alpha, beta=beta, values=values if has_values else None)
        p.output("y", y)
        p.output("dot", p.dot(*pick(rng, (y, w), (w, y))))
        plan = backend.compile(p)
        results = scheduler.run(plan, inputs)
        expected = alpha * (matrix @ wide(inputs["x"])) + beta * wide(inputs["dy"])
        assert_close(results["y"], expected, np.diff(matrix.indptr).max(initial=0))
        terms = wide(results["y"]) * inputs["w"]
        assert abs(results["dot"] - terms.sum()) <= 20 * np.finfo(dtype).eps * np.abs(terms).sum()
        if A.shape[0] > 1:
            assert ("dot" in ops(plan)) == (backend.device != "cpu")


@pytest.mark.parametrize(
    "partner",
    [
        lambda p, y, w: y,
        lambda p, y, w: y[::-1],
        lambda p, y, w: w[::-1],
        lambda p, y, w: p.add(w, y, out=w),
        lambda p, y, w: p.add(w, y, out=y),
    ],
)
def test_a_dot_product_that_cannot_join_is_still_right(partner):
    A, inputs = pk.SparseMatrix(normal(5, 5)), {"x": normal(5)}
    p, x = program_with(**inputs)
    w, y = p.exp(x), A @ x
    p.output("dot", p.dot(y, partner(p, y, w)))
    checked_plan(p, inputs)
