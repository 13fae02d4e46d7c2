import numpy as np
import pytest

import pykernels as pk
import scheduler
from examples import train_digits
from tests.support.plans import normal, ops, program_with

EACH_TYPE = pytest.mark.parametrize("dtype", ["float16", "bfloat16"])
X, W = normal(8, 16).astype("f4"), (normal(16, 16) / 4).astype("f4")


def operand_types(p, op):
    return [each.inputs[0].dtype.name for each in p._editor.commands if each.op == op]


@EACH_TYPE
def test_layers_become_one_kernel_each(device, dtype):
    p, x = program_with(x=X)
    hidden = p.relu(x @ W + W[0])
    p.output("y", p.relu(hidden @ W * 0.5 + hidden) @ W + W[1])
    plan = device.compile(scheduler.convert(p, dtype))
    assert ops(plan) == ["cast", "matmul", "matmul", "matmul"]
    assert [each.out.dtype.name for each in plan.commands] == [dtype, dtype, dtype, "float32"]
    exact = np.maximum(X @ W + W[0], 0)
    np.testing.assert_allclose(
        scheduler.run(plan, {"x": X})["y"], np.maximum(exact @ W / 2 + exact, 0) @ W + W[1], atol=0.06
    )


def test_norms_and_sums_do_not_overflow(device):
    p, x = program_with(x=X)
    z = x @ (W * 3000)
    centred = z - p.mean(z, 1, keepdims=True)
    p.output("y", centred / p.sqrt(p.mean(centred * centred, 1, keepdims=True) + 1e-12) @ W)
    p.output("total", p.sum(z * z))
    actual = scheduler.run(device.compile(scheduler.convert(p, "float16"), optimize=False), {"x": X})
    exact = X @ W * 3000.0
    np.testing.assert_allclose(
        actual["y"], (exact - exact.mean(1, keepdims=True)) / exact.std(1, keepdims=True) @ W, atol=1e-2
    )
    assert actual["total"] == pytest.approx((exact**2).sum(), rel=1e-3)


def test_a_total_round_a_loop_stays_wide():
    p, x = program_with(x=np.ones((1, 1), "f4"))
    total = x @ x
    with p.loop(999):
        total += x @ x
    p.output("y", total @ x)
    assert scheduler.run(scheduler.compile(scheduler.convert(p, "bfloat16")), {"x": [[1]]})["y"] == 1000


@EACH_TYPE
def test_state_gathers_updates_that_16_bits_would_lose(dtype):
    p, x = program_with(x=np.ones((1, 1), "f4"))
    w = p.state("w", np.ones((1, 1), "f4"))
    p.add(w, p.gradients(x @ w, [w])[0], alpha=-(2**-16), out=w)
    plan = scheduler.compile(scheduler.convert(p, dtype))
    for _ in range(4):
        scheduler.run(plan, {"x": [[1]]})
    np.testing.assert_array_equal(plan.state["w"], np.array([[1 - 2**-14]], "f4"), strict=True)


@EACH_TYPE
def test_keep_takes_ops_and_names_and_covers_their_gradients(dtype):
    p = train_digits.training_program(train_digits.initial_weights(np.random.default_rng(0)))
    q = scheduler.convert(p, dtype, keep=["stem", "matmul"])
    assert operand_types(q, "conv2d") == ["float32", *[dtype] * 5]
    assert operand_types(q, "conv2d_backward_filter") == [*[dtype] * 5, "float32"]
    assert set(operand_types(q, "matmul")) == set(operand_types(q, "cross_entropy")) == {"float32"}


@pytest.mark.parametrize("also_read_wide", [False, True])
def test_a_constant_that_does_not_fit(also_read_wide):
    p, x = program_with(x=np.ones(1, "f4"))
    big = p.constant(np.array([[1e6, -np.inf, 2]], "f4"), name="big")
    p.output("y", p.matmul(x, big, name="layer"))
    p.output("z", big * x if also_read_wide else x)
    with pytest.raises(
        ValueError, match=r"'big' holds 1e\+06, which is outside the range of float16.*clip=True"
    ):
        scheduler.convert(p, "float16")
    for options, first in (({"clip": True}, 65504), ({"keep": "layer"}, 1e6)):
        results = scheduler.run(scheduler.compile(scheduler.convert(p, "float16", **options)), {"x": [1]})
        assert results["y"].tolist() == [first, -np.inf, 2]
        assert results["z"].max() == (1e6 if also_read_wide else 1)


@pytest.mark.parametrize(
    ("product", "message"),
    [
        (lambda p, x: x @ (W * 1e-10), "holds nothing larger than .*, which is 0 in float16"),
        (lambda p, x: x @ p.state("w", W * 1e6), "the state 'w' holds"),
        (lambda p, x: p.spmv(pk.SparseMatrix(W * 1e6), x.T), "the matrix of spmv"),
        (lambda p, x: (x @ W + p.constant(W[0] * 1e6, name="b")) @ W, "'b' holds"),
    ],
)
def test_other_stored_values_that_do_not_fit(product, message):
    p, x = program_with(x=X)
    p.output("y", product(p, x))
    with pytest.raises(ValueError, match=message):
        scheduler.convert(p, "float16")


def test_numbers_that_16_bits_cannot_hold_stay_as_they_are():
    p, x = program_with(x=X)
    p.output("y", (x @ (W * 1e4) * 1e-9) * 1e5 @ W)
    y = scheduler.run(scheduler.compile(scheduler.convert(p, "float16")), {"x": X})["y"]
    np.testing.assert_allclose(y, X @ W @ W, atol=1e-2)


@EACH_TYPE
def test_a_training_step_follows_float32_and_survives_saving(device, dtype, tmp_path):
    rng = np.random.default_rng(0)
    p = train_digits.training_program(train_digits.initial_weights(rng), batch=4)
    inputs = {"images": rng.standard_normal((4, 1, 8, 8), "f4"), "labels": np.arange(4), "rate": 0.01}
    device.compile(scheduler.convert(p, dtype)).save(tmp_path / "plan")
    exact, narrow = scheduler.compile(p), scheduler.load(tmp_path / "plan", device=device.device)
    losses = [scheduler.run(plan, inputs)["loss"] for plan in (exact, narrow)]
    assert losses[1] == pytest.approx(losses[0], rel=1e-2)
    for name, values in exact.state.items():
        assert np.linalg.norm(np.array(narrow.state[name]) - values) < 0.2 * np.linalg.norm(values), name
    assert ("loss_scale" in narrow.state) == (dtype == "float16")


@pytest.mark.parametrize("way", ["beta", "add", "decay"])
def test_an_unrolled_total_stays_wide(way):
    p, x = program_with(x=np.ones((1, 1), "f4"))
    total = x @ x
    for _ in range(383):
        total = (
            p.matmul(x, x, total, beta=1)
            if way == "beta"
            else (total * x if way == "decay" else total) + x @ x
        )
    p.output("y", total @ x)
    assert scheduler.run(scheduler.compile(scheduler.convert(p, "bfloat16")), {"x": [[1]]})["y"] == 384


@pytest.mark.parametrize("dtype", ["float16", "bfloat16", "int8"])
def test_a_float64_total_keeps_its_digits(dtype):
    p, x = program_with(x=np.ones((1, 1)))
    p.output("y", p.matmul(x, x, p.state("total", np.full((1, 1), 1e9)), beta=1))
    plan = scheduler.compile(scheduler.convert(p, dtype, calibration=[{"x": [[1]]}]))
    assert scheduler.run(plan, {"x": [[1]]})["y"] == 1e9 + 1


def test_what_only_float32_ops_read_is_not_narrowed():
    p, x = program_with(x=X)
    h = x @ (W * 400)
    masked = p.where(np.arange(8)[:, None] > 0, h, -1e9)
    weights = p.exp(masked - p.max(masked, 1, keepdims=True))
    p.output("norm", h / p.sqrt(h * h + 1) @ W)
    p.output("padding", (weights / p.sum(weights, 1, keepdims=True) @ W)[0])
    actual = scheduler.run(scheduler.compile(scheduler.convert(p, "float16"), optimize=False), {"x": X})
    np.testing.assert_allclose(actual["norm"], X @ W / np.hypot(X @ W, 1 / 400) @ W, atol=0.05)
    np.testing.assert_allclose(actual["padding"], W.mean(0), atol=1e-3)
