"""A gradient's commands carry their layer's name and line, in a plan, its file, `explain` and `profile`."""

import inspect
import pickle
import re
from collections import Counter

import numpy as np
import pytest
import torch
from torch import nn

import scheduler

X = np.ones((8, 8), np.float32)


def line_of(function, text):
    lines, first = inspect.getsourcelines(function)
    return f"test_layer_names.py:{first + next(at for at, line in enumerate(lines) if text in line)}"


def by_hand():
    p = scheduler.Program()
    w, v = p.state("w", X), p.state("v", X)
    h = p.matmul(p.input("x", X.shape, "float32"), w, name="blocks.0.in")
    with p.loop(3):
        p.tanh(p.matmul(h, v, name="blocks.0.step"), out=h, name="blocks.1.squash")
    y = p.sum(p.matmul(h, w))
    for name, gradient in zip("wv", p.gradients(y, [w, v]), strict=True):
        p.output(name, gradient * 2)
    return p


class Model(nn.Module):
    def __init__(self):
        super().__init__()
        self.first, self.second = nn.Linear(8, 8), nn.Linear(8, 8)

    def forward(self, x):
        h = self.first(x).tanh()
        y = self.second(h)
        return y.square().sum()


def products(plan, phase):
    return Counter((c.name, c.source) for c in plan.commands if (c.op, c.phase) == ("matmul", phase))


@pytest.mark.parametrize("optimize", [True, False])
def test_a_program_built_by_hand(optimize, tmp_path):
    plan = scheduler.compile(by_hand(), optimize=optimize)
    assert set(products(plan, "backward")) == {
        ("blocks.0.in", line_of(by_hand, "blocks.0.in")),
        ("blocks.0.step", line_of(by_hand, "blocks.0.step")),
        (None, line_of(by_hand, "y = ")),
    }
    assert line_of(by_hand, "p.gradients") not in {c.source for c in plan.commands if c.phase == "backward"}
    plan.save(tmp_path / "plan")
    loaded = scheduler.load(tmp_path / "plan")
    assert [(c.name, c.source) for c in loaded.commands] == [(c.name, c.source) for c in plan.commands]
    assert loaded.buffers == plan.buffers


def test_a_gradient_is_named_after_its_value():
    p = scheduler.Program()
    w = p.state("w", X[:, :4])
    h = p.matmul(p.input("x", X.shape, "float32"), w, name="h")
    (gradient,) = p.gradients(p.sum(p.tanh(h)), [w])
    p.output("y", gradient + 1)
    sizes = {each.name: each.nbytes for each in scheduler.compile(p, optimize=False).buffers}
    assert (str(gradient), sizes["w.grad"], sizes["h.grad"]) == ("w.grad", 4 * w.size, 4 * h.size)


@pytest.mark.parametrize("way", ["from_torch", "TrainStep", "TrainStep in float16"])
def test_an_imported_model(way):
    model, x = Model(), torch.ones(8, 8)
    optimizer = torch.optim.Adam(model.parameters())
    if way == "from_torch":
        plan = scheduler.compile(scheduler.from_torch(model, {"x": x}, optimizer=optimizer))
    else:
        step = scheduler.TrainStep(model, optimizer, dtype="float16" if "16" in way else None)
        step(x)
        plan = step.plan
    first, second = ((name, line_of(Model.forward, f"self.{name}(")) for name in ("first", "second"))
    assert products(plan, "backward") == {first: 1, second: 2}
    assert re.search(rf"backward .*matmul.*; second; {second[1]}", plan.explain())
    writers = [c for c in plan.commands if any(out.buffer.name == "second.weight" for out in c.outs)]
    assert {each.name for each in writers} == {"second"}


def test_a_profile_is_totalled_by_layer_and_by_op(device):
    plan = device.compile(by_hand())
    profile = plan.profile({"x": X})

    def seconds(is_counted):
        return pytest.approx(sum(s for c, s in zip(plan.commands, profile, strict=True) if is_counted(c)))

    assert profile.by_op() == {
        op: seconds(lambda c, op=op: c.op == op) for op in {c.op for c in plan.commands}
    }
    assert profile.by_layer()["blocks.0.step"] == seconds(lambda c: c.name == "blocks.0.step")
    assert profile.by_layer(depth=2)["blocks.0"] == seconds(lambda c: str(c.name).startswith("blocks.0."))
    assert line_of(by_hand, "y = ") in profile.by_layer()
    for totals in (profile.by_op(), profile.by_layer(), profile.by_layer(1)):
        assert list(totals.values()) == sorted(totals.values(), reverse=True)
        assert sum(totals.values()) == pytest.approx(sum(profile))
        assert [line.split("%  ")[1] for line in str(totals).splitlines()[:-1]] == list(totals)
    assert f"# blocks.0.in; {line_of(by_hand, 'blocks.0.in')}" in str(profile)
    assert pickle.loads(pickle.dumps(profile)).by_layer() == profile.by_layer()
    with pytest.raises(ValueError, match="by_layer: depth is 0"):
        profile.by_layer(0)
    with pytest.raises(TypeError, match="by_layer: depth"):
        profile.by_layer("blocks")


@pytest.mark.parametrize(("seconds", "text"), [(0.0123456, "12,345.6 us"), (2.4338851, "2,433.89 ms")])
def test_a_long_profile_is_printed_in_milliseconds(seconds, text):
    profile = scheduler.Profile([seconds], scheduler.compile(by_hand()).commands[:1])
    for table in (profile, profile.by_op()):
        assert [text in line for line in str(table).splitlines()] == [True, True]
