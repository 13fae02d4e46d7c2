import numpy as np
import pytest
from numpy.lib.stride_tricks import as_strided

import pykernels as pk
from tests.support.arrays import (
    FLOATS,
    assert_close,
    by_contract,
    pick,
    random_scalars,
    random_values,
    wide,
)
from tests.support.products import check_product

A = np.array([[1.0, 2], [3, 4]])
B = np.array([[5.0, 6], [7, 8]])
EACH_TYPE = pytest.mark.parametrize("dtype", FLOATS)


@EACH_TYPE
def test_random_small_products(backend, dtype):
    for rng in backend.generators(400):
        m, k, n = (pick(rng, 0, 1, 1, 2, 16, 64, 136, *rng.integers(1, 80, 8)) for _ in range(3))
        batch = tuple(pick(rng, 1, 2, 3, 3, 5) for _ in range(pick(rng, 0, 0, 1, 2)))
        a_batch, b_batch = (
            tuple(pick(rng, size, size, 1) for size in batch)[pick(rng, 0, 0, 1) :] for _ in range(2)
        )
        a_shape = (k,) if rng.random() < 0.1 else (*a_batch, m, k)
        check_product(backend, rng, a_shape, (k,) if rng.random() < 0.1 else (*b_batch, k, n), dtype)


@EACH_TYPE
def test_random_products_of_many_blocks(backend, dtype):
    shapes = [
        (300, 1100, 330),
        (2500, 300, 70),
        (1, 700, 4500),
        (5, 2100, 600),
        (20, 9000, 24),
        (900, 40, 2300),
    ]
    for rng in backend.generators(36 if np.dtype(dtype).itemsize > 2 else 9):
        m, k, n = (size if size < 6 else size + rng.integers(20) for size in pick(rng, *shapes))
        check_product(backend, rng, *pick(rng, ((m, k), (k, n)), ((n, k), (k, m))), dtype)


@EACH_TYPE
def test_out_may_overlap_any_input(backend, dtype):
    for rng in backend.generators(100):
        size = int(rng.integers(1, 90))
        memory = random_values(rng, (size + 3, size + 3), dtype)
        corners = [memory[i : i + size, j : j + size] for i, j in rng.integers(0, 2, (3, 2))]
        a, b, out = (pick(rng, view, view, view.T, view[::-1]) for view in corners)
        options = random_scalars(rng)
        expected = by_contract(wide(a) @ wide(b), out, bias=wide(memory[1, :size]), **options)
        backend.matmul(a, b, out, bias=memory[1, :size], **options)
        assert_close(out, expected, size)


@EACH_TYPE
def test_few_rows_or_columns_in_every_layout_are_exact_on_whole_numbers(backend, dtype):
    for rng in backend.generators(30):
        few, k, many = rng.integers(1, 16), pick(rng, 40, 300, 2300) + rng.integers(20), rng.integers(50, 700)
        m, n = pick(rng, (few, many), (many, few), (pick(rng, 1, 2), many))
        a, b, out = (
            np.array(rng.integers(-3, 4, shape), dtype, order=pick(rng, "C", "F"))
            for shape in ((m, k), (k, n), (m, n))
        )
        bias = rng.integers(-3, 4, n).astype(dtype)
        expected = np.maximum(wide(a) @ wide(b) - wide(out) + wide(bias), 0).astype(dtype)
        np.testing.assert_array_equal(
            backend.matmul(a, b, out, beta=-1, bias=bias, activation="relu"), expected
        )


@pytest.mark.parametrize("threads", [3, 64, 300])
def test_many_more_threads_than_cores(threads):
    rng = np.random.default_rng(0)
    pk.set_num_threads(threads)
    for m, k, n in ((700, 300, 900), (1, 3000, 2000), (40, 30000, 40), (9000, 200, 3)):
        a, b = (rng.integers(-3, 4, shape).astype(np.float32) for shape in ((m, k), (k, n)))
        np.testing.assert_array_equal(pk.matmul(a, b), a @ b)


def test_a_repeated_call_sees_every_change_in_its_arrays():
    memory = np.random.default_rng(0).integers(-3, 4, (2, 12, 12)).astype(np.float64)
    for _ in range(2):
        for dtype in ("float32", "float64"):
            for choose_out in (
                lambda x: np.empty_like(x[0]),
                lambda x: x[0],
                lambda x: x[1].T,
                lambda x: x[1],
            ):
                x = memory.astype(dtype)
                np.testing.assert_array_equal(pk.matmul(x[0], x[1], choose_out(x)), memory[0] @ memory[1])
    with pytest.raises(ValueError, match="read-only"):
        pk.matmul(x[0], x[1], np.broadcast_to(x[1], (12, 12)))


def test_alpha_zero_reads_no_operand(backend):
    nans = np.full((2, 2), np.nan)
    assert backend.matmul(nans, nans, A.copy(), alpha=0, beta=2).tolist() == [[2, 4], [6, 8]]


def test_empty_sum_leaves_beta_and_bias(backend):
    out = np.full((2, 2), 7.0)
    backend.matmul(np.empty((2, 0)), np.empty((0, 2)), out, alpha=np.inf, beta=2, bias=np.array([1.0, 2]))
    assert out.tolist() == [[15, 16], [15, 16]]


@pytest.mark.parametrize("activation", [None, "relu", "gelu"])
def test_nan_stays_in_its_own_row(backend, activation):
    a = np.ones((9, 70), np.float32)
    a[4, 3] = np.nan
    result = backend.matmul(a, np.ones((70, 70), np.float32), activation=activation)
    assert np.isnan(result[4]).all()
    assert (np.delete(result, 4, axis=0) == 70).all()


def test_long_sum_keeps_growing(backend):
    ones = np.broadcast_to(np.float32(1), (1, 2**24 + 4096))
    pk.set_num_threads(1)
    assert backend.matmul(ones, ones.T).item() == 2**24 + 4096


def test_offsets_past_32_bits():
    memory = np.zeros(2**31 + 64, np.float32)  # Only the pages that are touched take memory.
    a = as_strided(memory, (2, 2), (4 * 2**31, 4))
    a[...] = A
    out = as_strided(memory[8:], (2, 2), a.strides)
    assert pk.matmul(a, B.astype(np.float32), out).tolist() == [[19, 22], [43, 50]]


def test_same_bits_every_time(backend):
    rng = np.random.default_rng(0)
    a, b = random_values(rng, (20, 30000), "float32"), random_values(rng, (30000, 30), "float32")
    pk.set_num_threads(7)
    assert len({backend.matmul(a, b).tobytes() for _ in range(10)}) == 1


def test_sixteen_bit_sums_are_kept_and_scaled_in_float32(backend):
    ones, large = np.ones(4096, np.float16), np.full((2, 2), 256, np.float16)
    assert backend.matmul(ones, ones) == 4096
    assert (backend.matmul(large, large, alpha=0.25) == 32768).all()
    np.testing.assert_array_equal(
        backend.matmul(large, large, out_dtype="float32"), np.full((2, 2), 2**17, "float32"), strict=True
    )


def test_float32_is_not_cut_to_tf32_unless_asked(backend):
    a = np.full((64, 64), 1 + 2**-11 + 2**-20, np.float32)
    assert (backend.matmul(a, np.eye(64, dtype=np.float32)) == a).all()
    rounded = 1 + 2**-10 if backend.device == "cuda" else a
    assert (backend.matmul(a, np.eye(64, dtype=np.float32), tf32=True) == rounded).all()


def test_batches_of_many_dimensions(backend):
    for rng in backend.generators(12):
        batch = rng.integers(2, 4, 6)
        a_batch, b_batch = (np.where(rng.random(6) < 0.3, 1, batch) for _ in range(2))
        check_product(backend, rng, (*a_batch, 3, 8), (*b_batch, 8, pick(rng, 2, 8)), "float32")


def test_interleaved_out_is_no_overlap_with_itself(backend):
    out = as_strided(np.zeros(8), (3, 2), (16, 24))
    assert backend.matmul(np.eye(3), np.arange(6.0).reshape(3, 2), out).tolist() == [[0, 1], [2, 3], [4, 5]]


@pytest.mark.parametrize(
    ("arguments", "error", "message"),
    [
        ({"b": np.ones((3, 2))}, ValueError, r"a is \(2, 2\) and b is \(3, 2\)"),
        ({"a": np.ones((3, 2, 2)), "b": np.ones((4, 2, 2))}, ValueError, "do not broadcast"),
        ({"a": np.array(1.0)}, ValueError, "at least one dimension"),
        ({"a": np.ones((1,) * 17)}, ValueError, "17 dimensions"),
        ({"b": B.astype("float32")}, TypeError, "a is float64 but b is float32"),
        (
            {"a": A.astype("int64"), "b": B.astype("int64")},
            TypeError,
            "must be int8, float16, bfloat16, float32 or",
        ),
        ({"a": A.astype(">f8")}, TypeError, "byte order"),
        ({"a": A.astype(object)}, TypeError, "a is object"),
        ({"a": "text"}, TypeError, "a is a str"),
        ({"a": np.ma.masked_equal(A, 1)}, TypeError, "masked"),
        ({"bias": np.ones(3)}, ValueError, "one value per column"),
        ({"bias": np.ones(2, "float32")}, TypeError, "bias is float32"),
        ({"out": np.ones((2, 3))}, ValueError, r"out is \(2, 3\)"),
        ({"out": np.ones((2, 2), "float32")}, TypeError, "out is float32"),
        ({"out": [[0.0, 0], [0, 0]]}, TypeError, "out is a list"),
        ({"out": np.broadcast_to(1.0, (2, 2))}, ValueError, "read-only"),
        ({"out": as_strided(np.ones(4), (2, 2), (8, 8))}, ValueError, "overlaps itself"),
        ({"out": as_strided(np.ones(4), (2, 2), (0, 8))}, ValueError, "overlaps itself"),
        ({"out": None, "beta": 1}, ValueError, "give the out"),
        ({"alpha": "2"}, TypeError, "alpha is '2'"),
        ({"alpha": 1j}, TypeError, "alpha is complex"),
        ({"alpha": np.complex64(1j)}, TypeError, "alpha is complex"),
        ({"activation": "swish"}, ValueError, "'swish'"),
        ({"out_dtype": "float32"}, TypeError, "out_dtype is float32"),
        ({"stream": 1}, ValueError, "takes no stream"),
    ],
)
def test_bad_arguments_raise_before_writing(device, arguments, error, message):
    if device.device == "cuda" and message in ("masked", "takes no stream"):
        pytest.skip("it is about the CPU")
    out = np.full((2, 2), 7.0)
    with pytest.raises(error, match=message):
        device.matmul(**{"a": A, "b": B, "out": out} | arguments)
    assert (out == 7).all()
