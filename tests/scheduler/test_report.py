"""`plan.report`: what it says. test_report_page.py tries the page in a browser."""

import html
import re
from dataclasses import replace

import numpy as np
import pytest

import scheduler
from examples import train_digits
from scheduler.report import contents as report
from scheduler.report import notebook


def contents(plan):
    return report.contents(plan._compiled, plan.device)


def chain(length):
    """Each product needs the last and an earlier one, so no pass can drop, fuse or merge them."""
    rng, p = np.random.default_rng(0), scheduler.Program()
    values = [p.input("x", (64, 64), "float32")]
    for number in range(length):
        earlier = values[-1 - rng.integers(min(len(values), 12))]
        rows, depth = rng.integers(16, 65), len(earlier)
        values.append(p.matmul(values[-1].T[:rows, :8], earlier[depth - 8 :], name=f"v{number}"))
    p.output("y", values[-1] @ values[-1].T)
    return p


def nested_loops():
    p = scheduler.Program()
    x = p.input("x", (32, 32), "float32")
    v, w = p.exp(x, name="v"), p.matmul(x, x, name="w")
    with p.loop(100):
        t = p.matmul(v, w, name="t")
        with p.loop(3) as inner:
            inner.exit_if(t[0, 0] > 1)
            t += t @ t
        p.tanh(t, out=v)
    p.output("y", p.sum(v))
    return p


def digits():
    return train_digits.training_program(train_digits.initial_weights(np.random.default_rng(0)))


def deep_network():
    p = scheduler.Program()
    x = p.input("x", (512, 16), "float32")
    weights = [p.state(f"fc{n}.weight", np.eye(16, dtype=np.float32)) for n in range(12)]
    for number, w in enumerate(weights):
        x = p.matmul(x, w, activation="relu", name=f"fc{number}")
    p.output("loss", loss := p.sum(x * x))
    for w, gradient in zip(weights, p.gradients(loss, weights), strict=True):
        velocity = p.state(f"{w}.velocity", np.zeros((16, 16), np.float32))
        w -= p.add(gradient, velocity, alpha=0.9, out=velocity)
    return p


def budgeted():
    """With the plan that has no budget."""
    plain = scheduler.compile(deep_network())
    return scheduler.compile(deep_network(), memory_budget=plain.memory.total * 2 // 3), plain


def checkpointed():
    p = scheduler.Program()
    rate, heat = p.input("rate", (256,), "float64"), p.copy(np.ones(256))
    with p.loop(200):
        heat[...] = np.sin(rate * heat)
    p.output("slope", p.gradients(p.sum(heat), [rate])[0])
    return scheduler.compile(p, memory_budget="120KiB", disable="stage")


def with_merges():
    """The softmax works in the product's buffer, and the last product is added onto that."""
    p = scheduler.Program()
    x = p.input("x", (32, 32), "float32")
    shares = p.softmax(p.matmul(x, x, name="scores"), name="shares")
    total = p.add(shares, p.matmul(x, x.T, name="term"), name="total")
    p.output("y", p.matmul(total, x, name="last"))
    return p


def in_arena(plan):
    return [buffer for buffer in plan.buffers if buffer.offset is not None]


def with_records(plan, *records):
    plan._compiled = plan._compiled._replace(listing=replace(plan._compiled.listing, records=records))
    return plan


# Without a browser.


@pytest.mark.parametrize("program", [lambda: chain(20), nested_loops, digits])
def test_the_arena_is_compared_with_what_is_live_as_written(program):
    plain = scheduler.compile(program(), disable="layout", optimize=False)
    temporaries = [b for b in plain.buffers if b.role == "temporary"]
    live = [sum(b.nbytes for b in temporaries if b.start <= at < b.end) for at in range(len(plain.commands))]
    assert contents(scheduler.compile(program()))["asWritten"] == max(live) < plain.memory.arena


@pytest.mark.parametrize("optimize", [True, False])
@pytest.mark.parametrize("program", [digits, nested_loops])
def test_the_peak_is_the_lower_bound_and_all_memory_is_accounted_for(program, optimize, device):
    plan = device.compile(program(), optimize=optimize)
    found = contents(plan)
    assert found["live"][found["peak"]] == max(found["live"]) == plan.memory.lower_bound
    assert sum(part["nbytes"] for part in found["parts"]) == plan.memory.total
    gaps = plan.memory.arena - plan.memory.lower_bound
    assert sum(b["nbytes"] for b in found["buffers"] if b["isAtPeak"]) + gaps == plan.memory.total


def test_state_and_gradients_belong_to_their_layers(device):
    found = contents(device.compile(deep_network()))
    (line,) = {each["source"] for each in found["commands"] if each["layer"]}
    held = {b["name"]: b["values"][b["shown"]] for b in found["buffers"]}
    for name, kind in (
        ("fc3.weight", "state"),
        ("fc3.weight.velocity", "optimizer"),
        ("fc2.grad", "backward"),
    ):
        assert (held[name]["kind"], held[name]["layer"], held[name]["source"]) == (kind, "fc3", line)


def test_a_value_is_not_called_recomputed_for_what_later_takes_its_buffer():
    p = scheduler.Program()
    x, w = p.input("x", (256, 256), "float32"), p.state("w", np.eye(256, dtype=np.float32))
    for number in range(8):
        x = p.gelu(p.matmul(x, w, name=f"fc{number}"), name=f"act{number}")
    p.output("y", p.gradients(p.sum(x), [w])[0])
    plan = scheduler.compile(p, memory_budget=scheduler.compile(p).memory.total * 3 // 4)
    found = contents(plan)
    marked = [value["at"] for b in found["buffers"] for value in b["values"] if value["kind"] == "recomputed"]
    layers = [each.name if each.phase == "forward" else None for each in plan.commands]
    assert sorted(marked) == [at for at, name in enumerate(layers) if name and name in layers[:at]] != []


def test_checkpoints_and_their_tapes_are_forward_values():
    found = contents(checkpointed())
    tapes = [b for b in found["buffers"] if ":tape" in b["name"]]
    assert {value["kind"] for b in tapes for value in b["values"]} == {"forward"}
    assert max(found["parts"], key=lambda part: part["nbytes"])["kind"] == "forward"


def test_a_loop_shows_its_exits():
    plan = scheduler.compile(nested_loops())
    at = [command.op for command in plan.commands].index("exit_if")
    assert [(each["rounds"], each["exits"]) for each in contents(plan)["loops"]] == [
        (3, [at]),
        (100, []),
    ]


def test_namesakes_keep_their_own_shapes():
    p = scheduler.Program()
    p.output("x", p.sum(p.input("x", (3, 5), "float32"), axis=0))
    buffers = contents(scheduler.compile(p))["buffers"]
    types = {b["role"]: b["type"] for b in buffers if b["name"] == "x"}
    assert types == {"input": "(3, 5) float32", "output": "(5,) float32"}


def test_a_notebook_gets_a_table_when_the_page_is_too_large(monkeypatch):
    plan = scheduler.compile(digits())
    whole = plan._repr_html_()
    assert html.escape(repr(plan)) in whole
    for limit in (len(whole) // 2, 100):
        monkeypatch.setattr(notebook, "_MOST_BYTES", limit)
        short = plan._repr_html_()
        assert ("<iframe" in whole, "<iframe" in short, "plan.report(path)" in short) == (True, False, True)
        assert f"{plan.memory.total:,} bytes" in short


def test_the_page_is_one_file_and_always_the_same(tmp_path):
    for name in ("a.html", "b.html"):
        scheduler.compile(nested_loops()).report(str(tmp_path / name))
    first, second = (path.read_text(encoding="utf-8") for path in tmp_path.iterdir())
    assert first == second
    assert not re.search(r"https?:|\bsrc=|\bhref=|url\(|@import", first)


def test_a_plan_too_large_to_run_has_a_report(tmp_path):
    p = scheduler.Program()
    y = p.exp(p.input("x", (2**20, 2**20), "float32"))
    p.output("y", p.sum(y, axis=0) + p.sum(y, axis=1))
    scheduler.compile(p).report(tmp_path / "plan.html")
    assert str(2**42) in (tmp_path / "plan.html").read_text(encoding="utf-8")


def test_bad_paths(tmp_path):
    plan = scheduler.compile(chain(2))
    with pytest.raises(TypeError, match="report: path is a int"):
        plan.report(1)
    with pytest.raises(FileNotFoundError, match=r"report: .*absent"):
        plan.report(tmp_path / "absent" / "plan.html")
    assert not list(tmp_path.iterdir())


# In a browser.
