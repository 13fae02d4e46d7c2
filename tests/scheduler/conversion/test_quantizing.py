import numpy as np
import pytest

import scheduler
from tests.support import convolutions
from tests.support.arrays import by_contract, pick
from tests.support.layers import random_layer
from tests.support.plans import normal, ops, program_with

X, W = normal(8, 16).astype("f4"), (normal(16, 16) / 4).astype("f4")


def in_int8(p, **inputs):
    return scheduler.convert(p, "int8", calibration=iter([inputs]))


def rounded(values, axes=None):
    step = np.abs(values).max(axes, keepdims=True).astype(float) / 127
    return np.rint(values / step) * step


def test_random_layers_equal_the_product_of_their_rounded_operands(backend):
    for rng in backend.generators(30):
        x_shape, w_shape, geometry = random_layer(
            rng, pick(rng, 2, 16, 35), pick(rng, 1, 5, 70), pick(rng, 1, 2), 2, 8
        )
        image, filters, bias = (rng.standard_normal(shape) for shape in (x_shape, w_shape, w_shape[:1]))
        filters *= 10.0 ** rng.integers(-3, 1, (len(filters), 1, 1, 1))
        image = np.rint(image * 127 / np.abs(image).max()) / 32  # So that no value is near a tie.
        image, filters, bias = (each.astype("f4") for each in (image, filters, bias))
        product = convolutions.forward(rounded(image), rounded(filters, (1, 2, 3)), **geometry)
        old, options = (
            rng.standard_normal(product.shape, "f4"),
            {"alpha": pick(rng, 1, -2), "beta": pick(rng, 0, 0.5)},
        )
        options["activation"] = pick(rng, None, "relu", "gelu")
        p, x = program_with(x=image)
        p.output("y", p.conv2d(x, filters, p.copy(old), bias=bias, **geometry, **options))
        y = scheduler.run(backend.compile(in_int8(p, x=image)), {"x": image})["y"]
        expected = by_contract(product, old, bias=bias[:, None, None], **options)
        np.testing.assert_allclose(y, expected, rtol=1e-5, atol=1e-5)


@pytest.mark.parametrize("activation", [None, "relu", "gelu"])
@pytest.mark.parametrize("shape", [(1, 16, 16), (50, 33, 70), (6, 9000, 5)])
def test_the_epilogue_requantizes_as_a_separate_command_would(backend, activation, shape):
    (rows, depth, columns), batch = shape, normal(*shape[:2]).astype("f4")
    p, x = program_with(x=batch)
    hidden = p.matmul(
        x, normal(depth, columns).astype("f4"), bias=np.ones(columns, "f4"), activation=activation
    )
    p.output("y", hidden @ normal(columns, rows).astype("f4"))
    fused, apart = (backend.compile(in_int8(p, x=batch), disable=off) for off in ((), "fuse"))
    assert ops(fused) == ["quantize", "quantized_matmul", "quantized_matmul"]
    assert ops(apart).count("quantize") == 2
    np.testing.assert_array_equal(*(scheduler.run(plan, {"x": 1.2 * batch})["y"] for plan in (fused, apart)))


def test_a_separate_bias_and_relu_join_the_epilogue(device, tmp_path):
    p, x = program_with(x=X)
    p.output("y", p.relu(x @ p.state("w", W) + W[0]) @ W.T)
    device.compile(in_int8(p, x=X)).save(tmp_path / "plan")
    plan = scheduler.load(tmp_path / "plan", device=device.device)
    assert ops(plan) == ["quantize", "quantized_matmul", "quantized_matmul"]
    assert not plan.state
    assert [each.nbytes for each in plan.buffers if each.name == "w"] == [W.size]
    np.testing.assert_allclose(
        scheduler.run(plan, {"x": X})["y"], np.maximum(X @ W + W[0], 0) @ W.T, atol=0.1
    )
    with pytest.raises(ValueError, match=r"made constants of \['w'\]"):
        device.compile(in_int8(p, x=X), share_state=device.compile(p))


@pytest.mark.parametrize(
    "product",
    [
        lambda x, w: x @ w.T,
        lambda x, w: (w @ x.T).T,
        lambda x, w: w @ x[0],
        lambda x, w: x.reshape(2, 4, 16) @ (w * 2).T / 2,
        lambda x, w: x @ w.T + (x @ w)[:, :1] * 0,
    ],
)
def test_each_channel_of_a_weight_has_its_own_scale(product):
    sizes = 10.0 ** -(np.arange(16) ** 0.7)
    weights = (W * sizes[:, None]).astype("f4")
    p, x = program_with(x=X)
    p.output("y", product(x, p.state("w", weights)))
    y = scheduler.run(scheduler.compile(in_int8(p, x=X)), {"x": X})["y"]
    np.testing.assert_allclose(y / sizes, product(X, weights) / sizes, atol=0.06)


def test_the_range_is_the_widest_of_all_batches_and_values_beyond_it_saturate():
    p, x = program_with(donate=["x"], x=np.ones((1, 1)))
    x *= 2
    p.output("y", x @ np.ones((1, 1)))
    batches = [{"x": np.array([[value]])} for value in (1.0, -63.5, 2.0)]
    plan = scheduler.compile(scheduler.convert(p, "int8", calibration=batches))
    assert batches[0]["x"] == 1
    for given, expected in ((1.2, 2), (1.25, 2), (1.75, 4), (500, 127), (-np.inf, -127), (np.nan, 0)):
        assert scheduler.run(plan, {"x": [[given]]})["y"] == pytest.approx(expected)


def test_what_stays_in_floating_point():
    inputs = {"x": X, "long": np.ones(133_145, "f4"), "image": normal(1, 4, 3, 3).astype("f4")}
    p, x, long, image = program_with(**inputs)
    for name, view in {
        "named": p.matmul(x, W, name="head"),
        "zeros": (x * 0) @ W,
        "empty": x[:0] @ W,
        "long": long @ long,
        "depthwise": p.conv2d(image, np.ones((4, 1, 3, 3), "f4"), groups=4),
    }.items():
        p.output(name, view)
    converted = scheduler.convert(p, "int8", keep=["head"], calibration=[inputs])
    assert [each.op for each in converted._editor.commands] == [each.op for each in p._editor.commands]


def test_mistakes_are_named():
    p, x = program_with(x=X)
    p.output("y", x @ W)
    for calibration, error, message in [
        (None, ValueError, "needs calibration="),
        ({"x": X}, TypeError, "a list of dicts"),
        ([], ValueError, "calibration is empty"),
        ([X], TypeError, "item 0 of calibration.*must be a dict"),
        ([{"x": X}, {"x": X[:2]}], ValueError, r"item 1 of calibration.*\(2, 16\)"),
        ([{"x": X * np.nan}], ValueError, "matmul at .* read an infinity or NaN in x"),
    ]:
        with pytest.raises(error, match=message):
            scheduler.convert(p, "int8", calibration=calibration)
    p.gradients(p.sum(x @ W), [x])
    with pytest.raises(ValueError, match="for inference"):
        in_int8(p, x=X)


def test_int8_is_stored_and_cast_but_not_added(device):
    values = np.array([[-300.5, -127.9, np.nan, 1.9, 127.5, np.inf] * 3], "f4")
    p, x = program_with(x=values)
    small = p.cast(x, "int8")
    p.output("y", p.cast(p.take_rows(p.where(p.isfinite(x), small, 5), [0, 0]), "float16"))
    p.output("product", small @ small.T)
    results = scheduler.run(device.compile(p), {"x": values})
    assert results["y"].tolist() == [[-128, -127, 5, 1, 127, 5] * 3] * 2
    assert results["product"] == 3 * (128**2 + 3 * 127**2 + 1)
    for action in (
        lambda: small + small,
        lambda: -small,
        lambda: p.sum(small),
        lambda: p.take_rows(x, small),
    ):
        with pytest.raises(TypeError, match=r"is int8, but must be of .*wider integer type"):
            action()
