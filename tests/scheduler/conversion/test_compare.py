import numpy as np
import pytest

import scheduler
from examples import train_digits
from tests.support.plans import normal, program_with

X, W = normal(8, 16).astype("f4"), (normal(16, 16) / 4).astype("f4")


def three_layers(gain):
    p, x = program_with(x=X)
    hidden = p.matmul(p.relu(p.matmul(x, W * 100, name="first")), W * gain, name="second")
    p.output("y", p.matmul(p.tanh(hidden), W, name="third"))
    return p


def test_a_planted_overflow_is_found_though_the_result_hides_it(device):
    p = three_layers(1e4)
    half = scheduler.convert(p, "float16")
    assert np.isfinite(scheduler.run(device.compile(half), {"x": X})["y"]).all()
    table = scheduler.compare(p, half, {"x": X}, device=device.device)
    assert [row.op for row in table] == ["matmul", "relu", "matmul", "tanh", "matmul"]
    assert [row.name for row in table if row.overflows] == [table.first_overflow.name] == ["second"]
    assert table.first_overflow.largest > 65504
    assert ["'second'" in line for line in str(table).splitlines() if "first overflow" in line] == [True]
    assert scheduler.compare(p, scheduler.convert(p, "bfloat16"), {"x": X}).first_overflow is None


@pytest.mark.parametrize("bytes_at_once", [1, 2**28])
def test_the_errors_are_the_real_ones(monkeypatch, bytes_at_once):
    monkeypatch.setattr("scheduler.conversion.comparison._BYTES_AT_ONCE", bytes_at_once)
    p = three_layers(0.01)
    first = scheduler.compare(p, scheduler.convert(p, "float16"), {"x": X})[0]
    exact = X @ (W * 100)
    rounded = (X.astype("f2").astype("f4") @ (W * 100).astype("f2").astype("f4")).astype("f2")
    assert (first.dtype, first.largest) == (np.float16, pytest.approx(np.abs(exact).max()))
    assert first.error == pytest.approx(np.abs(rounded - exact).max() / first.largest, rel=1e-2)
    assert [row.error for row in scheduler.compare(p, p, {"x": X})] == [0] * 5


def test_an_operand_that_overflows_as_it_is_read():
    p, x = program_with(x=X)
    p.output("y", p.matmul(x, np.abs(W), activation="relu"))
    assert (
        scheduler.compare(p, scheduler.convert(p, "float16"), {"x": X * 0 - 1e5}).first_overflow.number == 0
    )


def test_an_infinity_of_the_original_is_no_overflow():
    p, x = program_with(x=X)
    p.output("y", p.exp(p.where(X > 0, x @ W, -np.inf)) @ W)
    assert scheduler.compare(p, scheduler.convert(p, "float16"), {"x": X}).first_overflow is None


def test_in_a_loop_the_first_in_time_is_marked():
    p, x = program_with(x=np.ones((1, 1), "f4"))
    v = p.copy(x)
    with p.loop(9):
        small = p.matmul(v, x / 8, name="shrinks")
        p.matmul(p.matmul(small, x * 800, name="grows"), x / 8, out=v)
    p.output("y", v)
    assert scheduler.compare(p, scheduler.convert(p, "float16"), {"x": [[1]]}).first_overflow.name == "grows"


def test_int8_overflows_where_it_saturates():
    p = three_layers(0.01)
    small = scheduler.convert(p, "int8", calibration=[{"x": X}])
    assert scheduler.compare(p, small, {"x": X}).first_overflow is None
    assert scheduler.compare(p, small, {"x": 2 * X}).first_overflow.name == "first"


def test_scaled_gradients_are_compared_at_their_true_size():
    rng = np.random.default_rng(0)
    p = train_digits.training_program(train_digits.initial_weights(rng), batch=2)
    inputs = {"images": rng.standard_normal((2, 1, 8, 8), "f4"), "labels": [3, 4], "rate": 0.01}
    table = scheduler.compare(p, scheduler.convert(p, "float16"), inputs)
    assert len(table) == len(p._editor.commands)
    assert table.first_overflow is None
    assert 0 < np.median([row.error for row in table]) < 0.01


def test_mistakes_are_named():
    p = three_layers(1)
    half = scheduler.convert(p, "float16")
    with pytest.raises(ValueError, match="must have been converted from program"):
        scheduler.compare(half, p, {"x": X})
    with pytest.raises(TypeError, match="converted is a Plan"):
        scheduler.compare(p, scheduler.compile(half), {"x": X})
    with pytest.raises(ValueError, match="'x'"):
        scheduler.compare(p, half, {})


def test_a_loop_that_fills_a_table():
    p, x = program_with(x=X)
    table = p.buffer(X.shape, "float32")
    with p.loop(len(X)) as loop:
        table[loop.index] = x[loop.index] @ W
    p.output("y", p.relu(table))
    rows = scheduler.compare(p, scheduler.convert(p, "float16"), {"x": X})
    assert rows[-1].op == "relu"
    assert 0 < rows[-1].error < 1e-3


def test_a_command_that_a_converter_drops_has_no_row():
    class WithoutRelu(scheduler.Converter):
        def morph(self, command):
            if command.op != "relu":
                super().morph(command)

    p, x = program_with(x=X)
    y = x @ W
    p.output("y", p.relu(y, out=y) * 2)
    rows = scheduler.compare(p, WithoutRelu(p).convert(), {"x": X})
    assert [(row.op, row.error > 0) for row in rows] == [("matmul", False), ("mul", True)]
