import re
from pathlib import Path

import numpy as np
import pytest

import pykernels as pk
import scheduler
from tests.support.arrays import generators
from tests.support.interpreter import Interpreter
from tests.support.plans import normal, ops, program_with
from tests.support.programs import RandomProgram

X, W = normal(4, 6).astype("f4"), normal(6, 5).astype("f4")


class Everything(scheduler.Converter):
    def __init__(self, source, dtype="float16"):
        super().__init__(source)
        self.dtype = dtype

    def input_type(self, command, index):
        return self.dtype if command.inputs[index].dtype.kind == "f" else None

    def output_type(self, command):
        return self.dtype if command.out.dtype.kind == "f" else None


def layer(role="state"):
    p, x = program_with(x=X)
    w = p.state("w", W) if role == "state" else p.constant(W, name="w")
    p.output("y", p.tanh(p.relu(x @ w)))
    return p


def result(p, **inputs):
    return scheduler.run(scheduler.compile(p), inputs or {"x": X})["y"]


def test_random_programs_keep_their_meaning():
    for rng in generators(100):
        made = RandomProgram(rng)
        reference = Interpreter(made.p)
        expected = reference.run(made.inputs)
        narrowed = Everything(made.p, "float32")
        narrowed.convert_buffer("v", "float32")
        for converter, error in ((scheduler.Converter(made.p), 1e-10), (narrowed, 1e-5)):
            plan = scheduler.compile(converter.convert())
            actual = scheduler.run(plan, {name: array.copy() for name, array in made.inputs.items()})
            for name, values in expected.items():
                assert actual[name].dtype == values.dtype
                np.testing.assert_allclose(actual[name], values, rtol=0, atol=error * reference.largest**2)


def test_the_hooks_come_in_order():
    calls = []

    class Watcher(Everything):
        def can_convert(self, command):
            return command.op == "matmul"

        def make_conversion(self, view, out, index):
            calls.append(f"{self.original.op} input {index} to {out.dtype}")
            super().make_conversion(view, out, index)

        def morph(self, command):
            calls.append(f"{command.op} in {command.out.dtype}")
            super().morph(command)

        def after_command(self, command):
            calls.append("after")

        def finish(self):
            calls.append("finish")
            self.program.output("extra", self.program.constant(np.ones(1)))

    assert "extra" in scheduler.run(scheduler.compile(Watcher(layer()).convert()), {"x": X})
    assert calls == [
        *("matmul input 0 to float16", "matmul input 1 to float16", "matmul in float16", "after"),
        *("relu input 0 to float32", "relu in float32", "after"),
        *("tanh in float32", "after", "finish"),
    ]


def test_the_source_and_its_plans_are_untouched():
    p = layer()
    plan, commands = scheduler.compile(p), repr(p._editor.commands)
    expected = scheduler.run(plan, {"x": X})["y"]
    converter = Everything(p)
    converter.convert_buffer("w")
    first, second = converter.convert(), converter.convert()
    first.output("more", first.buffer(0, "float32"))
    scheduler.compile(first).state["w"] = 0
    assert repr(p._editor.commands) == commands
    np.testing.assert_array_equal(scheduler.run(plan, {"x": X})["y"], expected)
    np.testing.assert_array_equal(result(p), expected)
    assert list(second._editor.outputs) == ["y"]
    assert not np.shares_memory(
        scheduler.Converter(p).convert()._editor.named["w"].initial, p._editor.named["w"].initial
    )


@pytest.mark.parametrize("role", ["state", "constant"])
def test_convert_buffer_changes_the_declared_type(role):
    class Halving(Everything):
        def convert_array(self, name, array, dtype):
            return super().convert_array(name, array / 2, dtype)

    converter = Halving(layer(role))
    converter.convert_buffer("w")
    converter.convert_buffer("x")
    plan = scheduler.compile(converter.convert())
    assert [each.nbytes for each in plan.buffers if each.role == role] == [W.nbytes // 2]
    y = scheduler.run(plan, {"x": X.astype("f2")})["y"]
    assert y.dtype == np.float32
    np.testing.assert_allclose(y, np.tanh(np.maximum(X @ W / 2, 0)), atol=3e-3)
    assert ops(plan).count("cast") == 1


def test_commands_that_want_the_old_type_of_a_buffer_get_it():
    p = scheduler.Program()
    total, table = p.state("total", np.float32(1)), p.state("table", np.ones(3, "f4"))
    with p.loop(3) as loop:
        total += table[loop.index]
        table[loop.index] = total
        loop.until(total, below=-1)
    p.output("y", table)
    converter = scheduler.Converter(p)
    for name in ("total", "table"):
        converter.convert_buffer(name, "float16")
    plan = scheduler.compile(converter.convert())
    np.testing.assert_array_equal(scheduler.run(plan)["y"], np.array([2, 3, 4], "f4"), strict=True)
    assert plan.state["table"].dtype == np.float16


def test_a_sparse_matrix_follows_its_vector():
    p, x = program_with(x=X)
    p.output("y", p.spmv(pk.SparseMatrix(W.T), x.T))
    converted = Everything(p).convert()
    assert {
        each.attributes["matrix"].dtype.name for each in converted._editor.commands if each.op == "spmv"
    } == {"float16"}
    np.testing.assert_allclose(result(converted), W.T @ X.T, atol=1e-2)


def test_the_new_program_can_be_extended():
    p, x = program_with(x=X)
    with p.loop(2):
        p.tanh(x)
    y = p.sum(x * x)
    converter = Everything(p)
    q = converter.convert()
    (gradient,) = q.gradients(converter.view(y), [converter.view(x)])
    with q.loop(2):
        gradient *= 2
    q.output("y", gradient)
    np.testing.assert_allclose(result(q), 8 * X, rtol=2e-3)


def test_the_converter_in_the_manual():
    page = (Path(__file__).parents[3] / "docs/precision.md").read_text()
    image, filters = normal(2, 3, 5, 5).astype("f4"), normal(4, 3, 1, 1).astype("f4")
    p, x = program_with(x=image)
    p.output("y", p.tanh(p.conv2d(x, p.state("w", filters), bias=np.ones(4, "f4"))))
    names = {"scheduler": scheduler, "p": p}
    exec(re.findall(r"```python\n(.*?)```", page, re.S)[-1], names)
    z = np.einsum("nchw,kc->nkhw", image, filters[:, :, 0, 0]) + 1
    np.testing.assert_allclose(result(names["converted"], x=image), z / np.sqrt(1 + z * z), atol=3e-2)
    assert names["converted"]._editor.named["w"].dtype == "bfloat16"


def test_mistakes_are_named():
    class Lopsided(scheduler.Converter):
        def input_type(self, command, index):
            return "float16" if index else None

    class Careless(Everything):
        def convert_array(self, name, array, dtype):
            return array

    class Late(scheduler.Converter):
        def finish(self):
            self.convert_buffer("w", "float16")

    p, careless = layer(), Careless(layer())
    careless.convert_buffer("w")
    for action, error, message in [
        (
            Lopsided(p).convert,
            TypeError,
            r"matmul at test_converter.py:\d+ cannot take the types.*float16",
        ),
        (Everything(p, "float8").convert, TypeError, "input_type for matmul .* is 'float8'"),
        (careless.convert, TypeError, r"for 'w' it gave \(6, 5\) float32, but must give \(6, 5\) float16"),
        (lambda: Late(p).view(p._editor.commands[0].out), RuntimeError, "no new program"),
        (lambda: scheduler.convert(p, "float16", clip="no"), TypeError, "clip is 'no'"),
        (Late(p).convert, RuntimeError, "before convert"),
        (lambda: Everything(p).convert_buffer("v"), ValueError, "no input, constant or state named 'v'"),
        (lambda: scheduler.Converter(p).convert_buffer("w"), ValueError, "give a dtype"),
        (lambda: scheduler.Converter(scheduler.compile(p)), TypeError, "source is a Plan"),
        (lambda: scheduler.convert(p, "float32"), TypeError, "must be one of float16, bfloat16, int8"),
        (
            lambda: scheduler.convert(p, "float16", keep=["matmull"]),
            ValueError,
            "'matmull', which is neither",
        ),
        (lambda: scheduler.convert(p, "float16", keep=[3]), TypeError, "keep holds"),
    ]:
        with pytest.raises(error, match=message):
            action()
    with p.loop(2), pytest.raises(ValueError, match="still open"):
        scheduler.convert(p, "float16")
