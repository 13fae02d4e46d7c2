"""The kernels behind normalization, pooling and dropout, on awkward shapes, strides and values."""

import numpy as np
import pytest
import scipy.stats
import torch
from torch.nn import functional

import scheduler
from tests.support.arrays import FLOATS, epsilon, pick, random_values, wide
from tests.support.interpreter import Interpreter


def emit(p, op, *operands, **attributes):
    return p._emit(op, operands, None, None, **attributes)


def stored_anyhow(rng, p, array):
    """Often channels-last, and sometimes with gaps."""
    order = pick(rng, rng.permutation(array.ndim), [0, *range(2, array.ndim), 1][: array.ndim])
    step = pick(rng, 1, 1, 1, 2)
    stored = p.buffer(np.repeat(array.transpose(order), step, -1).shape, array.dtype, contiguous=True)
    p.copy(p.constant(np.repeat(array.transpose(order), step, -1)), out=stored)
    return stored[..., ::step].transpose(np.argsort(order))


def stacked(p, op, *operands, **attributes):
    first, second = p._editor.emit_all(op, operands, **attributes)
    both = p.buffer((2, *first.shape), first.dtype)
    both[0], both[1] = first, second
    return both


def results(backend, p, *views):
    for number, view in enumerate(views):
        p.output(str(number), view)
    return [np.asarray(each) for each in scheduler.run(backend.compile(p, disable="simplify")).values()]


def test_moments_and_centred_sums_over_any_axes_and_strides(backend):
    for rng in backend.generators(60):
        sizes = [pick(rng, 1, 5, 300, 1100), *(pick(rng, 1, 4, 7) for _ in range(rng.integers(3)))]
        shape, dtype, p = tuple(rng.permutation(sizes)), pick(rng, *FLOATS), scheduler.Program()
        axes = tuple(np.flatnonzero(rng.random(len(shape)) < 0.6).tolist())
        summed = "float64" if dtype == "float64" else "float32"
        x, dy = (random_values(rng, shape, dtype) for _ in range(2))
        mean = wide(x).mean(axes, keepdims=True).astype(summed)
        views = [stored_anyhow(rng, p, each) for each in (x, dy, x)]
        first, second, again = (view if dtype == summed else p.cast(view, summed) for view in views)
        moments, sums = results(
            backend,
            p,
            stacked(p, "moments", again, axis=axes),
            stacked(p, "centred_sums", first, second, mean),
        )
        x, dy, close = wide(x), wide(dy), {"rtol": 2 * epsilon(summed), "atol": 1e-11}
        np.testing.assert_allclose(
            moments, [x.mean(axes, keepdims=True), x.var(axes, keepdims=True)], **close
        )
        np.testing.assert_allclose(
            sums, [each.sum(axes, keepdims=True) for each in (dy, dy * (x - mean))], **close
        )


@pytest.mark.parametrize("axis", [0, 1])
def test_a_variance_survives_a_large_mean_and_special_values(backend, axis):
    x = 1e9 + np.random.default_rng(0).standard_normal((4, 200))
    x[1], x[2, 0], x[3, 77] = 0.1, np.inf, np.nan
    p = scheduler.Program()
    found, empty = results(
        backend,
        p,
        stacked(p, "moments", x if axis else x.T.copy(), axis=(axis,)).reshape(2, 4),
        stacked(p, "moments", np.ones((0, 2)), axis=(0,)),
    )
    np.testing.assert_allclose(
        found, [[x[0].mean(), 0.1, np.inf, np.nan], [x[0].var(), 0, np.nan, np.nan]], rtol=1e-12
    )
    assert np.isnan(empty).all()


def random_pooling(rng, limits):
    """The window, the stride and the dilation are each under their limit."""
    window, stride, dilation = (tuple(rng.integers(1, limit, 2).tolist()) for limit in limits)
    return window, {
        "stride": stride,
        "padding": tuple(int(rng.integers(taps // 2 + 1)) for taps in window),
        "dilation": dilation,
        "ceil_mode": pick(rng, False, True),
    }


def test_max_pooling_and_its_gradient_break_ties_as_pytorch_does(backend):
    for rng in backend.generators(60):
        window, geometry = random_pooling(rng, (4, 4, 4))
        dtype, p = pick(rng, *FLOATS), scheduler.Program()
        x = rng.integers(-2, 3, (pick(rng, 1, 2), pick(rng, 1, 3, 8, 40), *rng.integers(7, 10, 2))).astype(
            float
        )
        x.flat[rng.integers(x.size, size=6)] = [np.nan, np.inf, -np.inf] * 2
        expected = functional.max_pool2d(tensor := torch.tensor(x, requires_grad=True), window, **geometry)
        dy = rng.integers(-4, 5, expected.shape).astype(dtype)
        view = stored_anyhow(rng, p, x.astype(dtype))
        y = emit(p, "max_pool2d", view, window=window, **geometry)
        found = results(
            backend,
            p,
            y,
            emit(p, "max_pool2d_backward", view, stored_anyhow(rng, p, dy), window=window, **geometry),
        )
        np.testing.assert_array_equal(wide(found[0]), expected.detach())
        np.testing.assert_array_equal(
            wide(found[1]), *torch.autograd.grad(expected, tensor, torch.tensor(wide(dy)))
        )


def test_max_pooling_of_long_channels_first_rows(backend):
    for rng in backend.generators(16):
        window, geometry = random_pooling(rng, (5, 3, 3))
        dtype, p = pick(rng, *FLOATS), scheduler.Program()
        x = rng.choice(
            [-1, -0.0, 0.0, 1], (2, 3, pick(rng, 9, 35), rng.integers(12, 90)), p=[0.5, 0.2, 0.2, 0.1]
        )
        x.flat[rng.integers(x.size, size=6)] = [np.nan, np.inf, -np.inf] * 2
        expected = functional.max_pool2d(torch.tensor(x), window, **geometry).numpy()
        p.output("y", emit(p, "max_pool2d", p.input("x", x.shape, dtype), window=window, **geometry))
        found = wide(scheduler.run(backend.compile(p), {"x": x.astype(dtype)})["y"])
        np.testing.assert_array_equal(found, expected)
        np.testing.assert_array_equal(np.signbit(found[found == 0]), np.signbit(expected[expected == 0]))


def test_random_numbers_are_uniform_independent_and_the_same_everywhere(backend):
    p = scheduler.Program()
    found = results(
        backend, p, *(emit(p, "uniform", np.array(key), count=20_001) for key in (0, 1, -(2**63)))
    )
    np.testing.assert_array_equal(found, [*Interpreter(p).run({}).values()])
    assert all(scipy.stats.kstest(each, "uniform").pvalue > 0.001 for each in found)
    assert np.abs(np.corrcoef([*found, np.roll(found[0], 1), np.roll(found[1], 1)]) - np.eye(5)).max() < 0.03
    assert found[0][0] == (0xE220A8397B1DCDAF >> 40) / 2**24  # SplitMix64's first number from a state of 0.


def test_a_dropout_mask_is_the_same_in_any_layout(backend):
    for rng in backend.generators(20):
        shape = (*(pick(rng, 1, 2, 5, 16, 37) for _ in range(rng.integers(3))), pick(rng, 1, 16, 600))
        p, chance, key = scheduler.Program(), pick(rng, 0.1, 0.5), rng.integers(-(2**63), 2**63 - 1, ())
        order = rng.permutation(len(shape))
        stored = p.buffer([shape[axis] for axis in order], bool, contiguous=True)
        out = stored.transpose(*np.argsort(order).tolist())[..., :: pick(rng, 1, -1)]
        p._emit("dropout_mask", (p.input("key", (), "int64"),), out, None, shape=shape, chance=chance)
        p.output("kept", out)
        found = scheduler.run(backend.compile(p, optimize=False), {"key": key})["kept"]
        np.testing.assert_array_equal(found, Interpreter(p).run({"key": key})["kept"])


@pytest.mark.parametrize("chance", [0.1, 0.5])
def test_dropout_is_independent_along_rows_columns_and_keys(chance):
    p = scheduler.Program()
    masks = (emit(p, "dropout_mask", np.array(key), shape=(512, 1024), chance=chance) for key in (7, 8))
    for number, mask in enumerate(masks):
        p.output(str(number), mask)
    first, second = scheduler.run(scheduler.compile(p)).values()
    for axis, count in enumerate(first.shape):  # Neither clumped nor more even than chance would have it.
        scores = ((~first).sum(axis) - count * chance) / np.sqrt(count * chance * (1 - chance))
        assert abs(scores.mean()) < 0.15
        assert 0.9 < scores.std() < 1.1
    others = [second, *(np.roll(first, shift, axis) for shift in (1, 2, 3, 16, 256) for axis in (0, 1))]
    assert max(abs(np.corrcoef(first.ravel(), other.ravel())[0, 1]) for other in others) < 0.007


def test_a_clamp_keeps_nan(backend):
    p, x = scheduler.Program(), np.array([np.nan, -np.inf, 0.5, np.inf] * 9, np.float32)
    (found,) = results(backend, p, emit(p, "clamp", x, low=-1, high=2, closed=True))
    np.testing.assert_array_equal(found, np.clip(x, -1, 2))
