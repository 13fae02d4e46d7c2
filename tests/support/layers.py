"""Random convolution layers, and the check of all three kernels on one."""

import numpy as np

from tests.support import convolutions
from tests.support.arrays import (
    assert_close,
    by_contract,
    pick,
    placed_input,
    placed_out,
    random_scalars,
    random_types,
    wide,
)

CHANNELS_LAST, CHANNELS_FIRST = (0, 2, 3, 1), (0, 1, 2, 3)


def random_layer(rng, channels, filters, groups, batch, side):
    taps = pick(rng, (1, 1), (3, 3), (3, 3), tuple(rng.integers(1, 6, 2)))
    geometry = {
        "stride": pick(rng, (1, 1), (1, 1), (2, 2), tuple(rng.integers(1, 5, 2))),
        "padding": pick(rng, (0, 0), (1, 1), tuple(rng.integers(0, 5, 2))),
        "dilation": pick(rng, (1, 1), (1, 1), tuple(rng.integers(1, 4, 2))),
        "groups": groups,
    }
    least = [max(1, geometry["dilation"][i] * (taps[i] - 1) + 1 - 2 * geometry["padding"][i]) for i in (0, 1)]
    image = [size + pick(rng, 0, *rng.integers(side, size=5)) for size in least]
    return (batch, channels * groups, *image), (filters * groups, channels, *taps), geometry


def check_layer(backend, rng, x_shape, w_shape, geometry, dtype, slack=1, **settings):
    order = pick(rng, CHANNELS_LAST, CHANNELS_LAST, CHANNELS_FIRST, None)
    x, w = placed_input(rng, x_shape, dtype, order), placed_input(rng, w_shape, dtype, pick(rng, order, None))
    y = convolutions.forward(x, w, **geometry)
    dy = placed_input(rng, y.shape, dtype, order)
    out_type, bias_type = random_types(rng, dtype)
    bias = placed_input(rng, w_shape[:1], bias_type)
    extras = pick(rng, {}, {"bias": bias, "activation": pick(rng, None, "relu", "gelu")})
    dx = convolutions.backward_data(dy, w, x_shape, **geometry)
    dw = convolutions.backward_filter(dy, x, w_shape, **geometry)
    for kernel, inputs, result, terms, more in [
        (backend.conv2d, (x, w), y, np.prod(w_shape[1:]), extras),
        (backend.conv2d_backward_data, (dy, w), dx, w_shape[0] * np.prod(w_shape[2:]), {}),
        (backend.conv2d_backward_filter, (dy, x), dw, y.shape[0] * np.prod(y.shape[2:]), {}),
    ]:
        options = random_scalars(rng) | more
        out = placed_out(rng, result.shape, out_type, options["beta"], order)
        expected = by_contract(
            result, out.array, **options | {"bias": wide(bias)[:, None, None] if more else 0}
        )
        kernel(*inputs, out.array, **geometry, **options, **settings)
        # cuDNN may round its result to 16 bits before it adds `beta * out`.
        rounded_early = options["alpha"] * result if settings.get("engine") == "cudnn" else 0
        assert_close(out.array, expected, slack * (terms + 8) - 8, rounded_early)
        out.assert_nothing_else_written()
