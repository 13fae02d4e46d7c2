import numpy as np
import pytest

import pykernels as pk
from tests.support import convolutions
from tests.support.arrays import (
    FLOATS,
    assert_close,
    generators,
    pick,
    random_values,
)
from tests.support.layers import CHANNELS_LAST, check_layer, random_layer

EACH_TYPE = pytest.mark.parametrize("dtype", FLOATS)


@EACH_TYPE
def test_random_small_layers(backend, dtype):
    for rng in backend.generators(200):
        channels, filters = (
            pick(rng, 0, 1, 1, 3, 8, 16, 16, 24, 32, *rng.integers(1, 40, 8)) for _ in range(2)
        )
        layer = random_layer(rng, channels, filters, pick(rng, 1, 1, 2, 3), pick(rng, 0, *[1, 2, 3] * 4), 10)
        check_layer(backend, rng, *layer, dtype)


@EACH_TYPE
def test_random_depthwise_layers(backend, dtype):
    for rng in backend.generators(60):
        groups = pick(rng, 2, 16, 64, int(rng.integers(2, 150)))
        check_layer(
            backend, rng, *random_layer(rng, 1, pick(rng, 1, 1, 1, 2), groups, pick(rng, 1, 3), 18), dtype
        )


@EACH_TYPE
def test_random_layers_of_many_blocks(backend, dtype):
    for rng in backend.generators(10 if np.dtype(dtype).itemsize > 2 else 4):
        channels, filters, side = pick(rng, (150, 290, 12), (304, 136, 12), (3, 64, 70), (33, 20, 50))
        check_layer(backend, rng, *random_layer(rng, channels, filters, 1, 3, side), dtype)


def test_random_layers_of_few_channels_on_larger_images(backend):
    """Their filter gradients read the image in place, and with few filters vectors run along its rows."""
    for rng in backend.generators(24):
        channels, filters = pick(rng, (1, 1), (1, 3), (3, 2), (1, 16), (16, 1), (8, 16), (20, 32), (36, 24))
        layer = random_layer(rng, channels, filters, pick(rng, 1, 1, 3), pick(rng, 1, 2), 50)
        check_layer(backend, rng, *layer, pick(rng, "float32", "float64"))


def test_padding_takes_part_where_it_meets_an_infinity(backend):
    """Kernels may leave out its products with finite values."""
    for rng in backend.generators(6):
        channels, filters, side = pick(rng, (64, 128, 7), (128, 32, 9), (32, 32, 20), (1, 1, 20))
        geometry = {"stride": (1, 1), "padding": (1, 1), "dilation": (1, 1), "groups": 1}
        x, w, dy = (
            rng.integers(1, 4, shape).astype("float32").transpose(0, 3, 1, 2)
            for shape in ((2, side, side, channels), (filters, 3, 3, channels), (2, side, side, filters))
        )
        corner = (pick(rng, 0, -1), pick(rng, 0, -1))
        w[rng.integers(filters), rng.integers(channels), corner[0], corner[1]] = np.inf
        dy[1, rng.integers(filters), corner[0], corner[1]] = np.inf
        with np.errstate(invalid="ignore"):
            y = convolutions.forward(x, w, **geometry)
            dw = convolutions.backward_filter(dy, x, w.shape, **geometry)
        assert np.isnan(y).any()
        assert np.isnan(dw).any()
        np.testing.assert_array_equal(backend.conv2d(x, w, **geometry), y)
        np.testing.assert_array_equal(backend.conv2d_backward_filter(dy, x, np.zeros_like(w), **geometry), dw)


def test_the_reference_agrees_with_pytorch():
    torch = pytest.importorskip("torch")
    for rng in generators(30):
        x_shape, w_shape, geometry = random_layer(rng, 3, 2, 2, 2, 6)
        x, w = (
            torch.tensor(random_values(rng, shape, "float64"), requires_grad=True)
            for shape in (x_shape, w_shape)
        )
        y = torch.nn.functional.conv2d(x, w, **geometry)
        dy = random_values(rng, y.shape, "float64")
        dx, dw = torch.autograd.grad(y, (x, w), torch.tensor(dy))
        x, w = x.detach().numpy(), w.detach().numpy()
        assert_close(convolutions.forward(x, w, **geometry), y.detach().numpy(), 100)
        assert_close(convolutions.backward_data(dy, w, x_shape, **geometry), dx.numpy(), 100)
        assert_close(convolutions.backward_filter(dy, x, w_shape, **geometry), dw.numpy(), 100)


def test_out_may_be_the_image(backend):
    rng = np.random.default_rng(0)
    geometry = {"stride": (1, 1), "padding": (1, 1), "dilation": (1, 1), "groups": 1}
    x, w = random_values(rng, (2, 20, 9, 9), "float32"), random_values(rng, (20, 20, 3, 3), "float32")
    expected = x + convolutions.forward(x, w, **geometry)
    assert_close(backend.conv2d(x, w, x, beta=1, **geometry), expected, 180)
    expected = x + convolutions.backward_data(x, w, x.shape, **geometry)
    assert_close(backend.conv2d_backward_data(x, w, x, beta=1, **geometry), expected, 2000)


def row(*values):
    return np.array(values, float).reshape(1, 1, 1, -1)


def test_new_result_follows_the_layout_of_the_operands(backend):
    x, w = np.ones((2, 5, 5, 3)).transpose(0, 3, 1, 2), np.ones((4, 3, 3, 3))
    assert backend.conv2d(x, w).transpose(CHANNELS_LAST).flags.c_contiguous
    assert backend.conv2d(np.ascontiguousarray(x), w).flags.c_contiguous


X, W, DY = np.ones((1, 4, 5, 5)), np.ones((6, 4, 3, 3)), np.ones((1, 6, 3, 3))


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda: pk.conv2d(X[0], W), ValueError, "four dimensions"),
        (lambda: pk.conv2d(X, W[:, :3]), ValueError, "4 channels must be the filter's 3"),
        (lambda: pk.conv2d(X, W[:, :1], groups=4), ValueError, "multiple of groups=4"),
        (lambda: pk.conv2d(X, W, groups=0), ValueError, "groups is 0"),
        (lambda: pk.conv2d(X, W, stride=0), ValueError, "stride is 0"),
        (lambda: pk.conv2d(X, W, stride=1.5), TypeError, "stride has the value 1.5"),
        (lambda: pk.conv2d(X, W, stride=(1, 1, 1)), ValueError, "an int or a pair"),
        (lambda: pk.conv2d(X, W, padding=(0, -1)), ValueError, r"padding is \(0, -1\)"),
        (lambda: pk.conv2d(X, W, padding="same"), TypeError, "padding is 'same'"),
        (lambda: pk.conv2d(X, W, dilation=3), ValueError, "larger than the image"),
        (lambda: pk.conv2d(X, W, bias=np.ones(4)), ValueError, "one value per output channel"),
        (lambda: pk.conv2d(X, W, engine="fast"), ValueError, "engine is 'fast'"),
        (lambda: pk.conv2d_backward_data(DY, W), ValueError, "give out or input_shape"),
        (
            lambda: pk.conv2d_backward_data(DY, W, input_shape=(1, 4, 6, 6)),
            ValueError,
            r"need dy of \(1, 6, 4, 4\)",
        ),
        (
            lambda: pk.conv2d_backward_data(DY, W, X[..., 1:].copy(), input_shape=X.shape),
            ValueError,
            "out is",
        ),
        (lambda: pk.conv2d_backward_filter(DY, X), ValueError, "give out or filter_shape"),
        (lambda: pk.conv2d_backward_filter(DY, X, filter_shape=(6, 4, -3, 3)), ValueError, "negative"),
    ],
)
def test_bad_arguments_name_their_cause(call, error, message):
    with pytest.raises(error, match=message):
        call()
