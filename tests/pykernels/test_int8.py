"""int8 products are exact, so each is compared bit for bit with int64 NumPy."""

import numpy as np
import pytest

import pykernels as pk
from tests.support import convolutions
from tests.support.arrays import Placed, pick
from tests.support.layers import CHANNELS_LAST, random_layer


def bytes_like(rng, shape, order=None):
    values = pick(rng, rng.integers(-128, 128, shape), rng.choice([-128, 127], shape))
    return Placed(rng, np.asarray(values, np.int8), order).array


def check(call, rng, operands, product, channels, bias_shape, order=None, **options):
    def whole(shape):
        return Placed(
            rng, rng.integers(-(2**31), 2**31, shape).astype(np.int32), order if shape[1:] else None
        )

    alpha, beta = pick(rng, 1, 1, 0, -3, 2**20 + 1), pick(rng, 0, 0, 1, -7)
    activation, out = pick(rng, None, "relu"), whole(product.shape)
    bias = whole((channels,)).array if rng.random() < 0.5 else None
    total = (
        alpha * product
        + beta * out.array.astype(np.int64)
        + (0 if bias is None else bias.reshape(bias_shape))
    )
    expected = np.asarray(total).astype(np.int32)
    call(*operands, out.array, alpha=alpha, beta=beta, bias=bias, activation=activation, **options)
    np.testing.assert_array_equal(out.array, np.maximum(expected, 0) if activation else expected)
    out.assert_nothing_else_written()


def check_matmul(backend, rng, a_shape, b_shape):
    a, b = bytes_like(rng, a_shape), bytes_like(rng, b_shape)
    product = (a.astype(float) @ b.astype(float)).astype(np.int64)
    check(backend.matmul, rng, (a, b), product, b_shape[-1], -1)


def test_random_small_products(backend):
    for rng in backend.generators(250):
        m, k, n = (pick(rng, 0, 1, 1, 2, 16, 64, 136, *rng.integers(1, 80, 8)) for _ in range(3))
        a_batch, b_batch = (pick(rng, (), (), (3,), (2, 1)) for _ in range(2))
        check_matmul(backend, rng, (k,) if rng.random() < 0.1 else (*a_batch, m, k), (*b_batch, k, n))


def test_random_products_of_many_blocks(backend):
    for rng in backend.generators(10):
        shape = pick(rng, (110, 4200, 70), (700, 150, 130), (1, 700, 900), (20, 19000, 24))
        m, k, n = (size if size < 6 else size + rng.integers(20) for size in shape)
        check_matmul(backend, rng, *pick(rng, ((m, k), (k, n)), ((n, k), (k, m))))


def test_random_layers(backend):
    for rng in backend.generators(120):
        channels, filters = (pick(rng, 0, 1, 1, 3, 8, 16, 32, 70, *rng.integers(1, 40, 4)) for _ in range(2))
        x_shape, w_shape, geometry = random_layer(
            rng, channels, filters, pick(rng, 1, 1, 3), pick(rng, 1, 2), 10
        )
        if rng.random() < 0.2:
            x_shape, w_shape, geometry = random_layer(rng, 1, 1, pick(rng, 2, 16, 70), 2, 10)
        order = pick(rng, CHANNELS_LAST, CHANNELS_LAST, None)
        x, w = bytes_like(rng, x_shape, order), bytes_like(rng, w_shape, order)
        product = convolutions.forward(x, w, **geometry).astype(np.int64)
        check(backend.conv2d, rng, (x, w), product, len(w), (-1, 1, 1), order, **geometry)


@pytest.mark.parametrize("rows", [1, 9])
def test_a_long_sum_wraps_round(backend, rows):
    a = np.full((rows, 2**17 + 3), -128, np.int8)
    np.testing.assert_array_equal(
        backend.matmul(a, a.T), np.full((rows, rows), 3 * 2**14 - 2**31, "i4"), strict=True
    )


def test_tensors_of_pytorch():
    torch = pytest.importorskip("torch")
    a = torch.full((2, 3), 100, dtype=torch.int8)
    assert torch.equal(pk.matmul(a, a.T), torch.full((2, 2), 30000, dtype=torch.int32))


@pytest.mark.parametrize(
    ("arguments", "error", "message"),
    [
        ({"b": np.ones((2, 2), "f4")}, TypeError, "a is int8 but b is float32"),
        ({"bias": np.ones(2, "i1")}, TypeError, "bias is int8, but with int8 operands it must be int32"),
        ({"bias": np.ones(2, "f4")}, TypeError, "bias is float32"),
        ({"out": np.ones((2, 2), "i1")}, TypeError, "out is int8, but int8 operands give int32"),
        ({"out": np.ones((2, 2), "f4")}, TypeError, "out is float32"),
        ({"alpha": 0.5}, ValueError, "whole number"),
        ({"beta": 2**31}, ValueError, "fits int32"),
        ({"activation": "gelu"}, TypeError, "only 'relu'"),
    ],
)
def test_bad_arguments(device, arguments, error, message):
    ones = np.ones((2, 2), np.int8)
    with pytest.raises(error, match=message):
        device.matmul(**{"a": ones, "b": ones, "out": np.ones((2, 2), np.int32)} | arguments)


def test_gradients_do_not_take_it(device):
    x = np.ones((1, 1, 1, 1), np.int8)
    with pytest.raises(TypeError, match="are int8, but must be float16"):
        device.conv2d_backward_data(x, x, input_shape=x.shape)
