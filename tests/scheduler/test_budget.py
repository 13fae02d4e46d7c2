"""How far a memory budget reaches, what it costs, and how one that cannot be met is refused."""

import copy
import math
import pickle
import re
from unittest.mock import Mock

import numpy as np
import pytest

import scheduler
from scheduler.passes.recompute import eviction
from scheduler.planner import planning
from tests.support.plans import normal, ops

WIDTH = 16
X = normal(512, WIDTH).astype("f4")
LAYERS = {
    "plain": lambda p, y, w: p.tanh(y @ w),
    "residual": lambda p, y, w: y + p.relu(y @ w) * 0.01,
}


def training_program(layers, kind="plain"):
    p = scheduler.Program()
    y = p.input("x", X.shape, "float32")
    weights = [
        p.state(f"w{n}", np.linalg.qr(normal(WIDTH, WIDTH, seed=n))[0].astype("f4")) for n in range(layers)
    ]
    for w in weights:
        y = LAYERS[kind](p, y, w)
    for w, gradient in zip(weights, p.gradients(p.mean(y * y), weights), strict=True):
        w -= gradient
    return p


def room_for(activations, plain):
    return plain.memory.total - plain.memory.arena + int((activations + 0.5) * X.nbytes)


def refusal(p, memory_budget, **options):
    with pytest.raises(ValueError, match="is known to work") as caught:
        scheduler.compile(p, memory_budget=memory_budget, **options)
    return caught.value


def figure_in(error):
    return int(re.search(r"memory_budget=(\d+) is known", str(error))[1])


def stepped(plan):
    scheduler.run(plan, {"x": X})
    return np.array([plan.state[name] for name in sorted(plan.state)])


@pytest.mark.parametrize("kind", LAYERS)
def test_a_chain_needs_the_root_of_its_length_for_one_more_pass_and_its_logarithm_for_a_few(kind):
    layers = 64
    p = training_program(layers, kind)
    plain = scheduler.compile(p)
    expected = stepped(plain)
    assert plain.memory.arena >= layers * X.nbytes
    for activations, passes in ((2 * math.isqrt(layers), 1.1), (math.log2(layers) + 2, 2.5)):
        plan = scheduler.compile(p, memory_budget=room_for(activations, plain))
        assert plan.memory.total <= room_for(activations, plain)
        assert ops(plan).count("matmul") - ops(plain).count("matmul") <= passes * layers
        np.testing.assert_array_equal(stepped(plan), expected)


def test_a_stream_that_no_gradient_reads_gives_checkpoints_too():
    p, layers = scheduler.Program(), 64
    x = y = p.input("x", X.shape, "float32")
    for number in range(layers):
        y = y + np.sin(y @ (normal(WIDTH, WIDTH, seed=number) / 50).astype("f4"))
    p.output("slope", p.gradients(p.sum(y * y), [x])[0])
    plain = scheduler.compile(p)
    plan = scheduler.compile(p, memory_budget=room_for(16, plain))
    assert ops(plan).count("matmul") - ops(plain).count("matmul") <= 1.1 * layers
    np.testing.assert_array_equal(*(scheduler.run(each, {"x": X})["slope"] for each in (plan, plain)))


@pytest.mark.parametrize("share", [0, 0.5])
def test_the_search_is_near_linear_and_finishes_few_plans(monkeypatch, share):
    def prices_for(layers):
        calls, price = [], eviction._Cache._price
        with monkeypatch.context() as patch:
            patch.setattr(eviction._Cache, "_price", lambda *given: calls.append(None) or price(*given))
            patch.setattr(planning, "assemble", finishes := Mock(wraps=planning.assemble))
            if share:
                scheduler.compile(training_program(layers), memory_budget=int(share * layers * X.nbytes))
            else:
                refusal(training_program(layers), 0)
        assert finishes.call_count == 2 if share else finishes.call_count <= 3
        return len(calls)

    assert 0 < prices_for(96) < 8 * prices_for(24)


@pytest.mark.parametrize("saved_dtype", [None, "bfloat16"])
def test_any_budget_from_enough_up_is_met(saved_dtype):
    p = training_program(12)
    error, plain = refusal(p, 0, saved_dtype=saved_dtype), scheduler.compile(p).memory.total
    assert figure_in(error) == error.enough == refusal(p, error.enough // 2, saved_dtype=saved_dtype).enough
    assert error.enough < plain / 2
    for budget in (error.enough, error.enough + 1, error.enough + X.nbytes, plain - 1):
        assert scheduler.compile(p, memory_budget=budget, saved_dtype=saved_dtype).memory.total <= budget


def test_explain_says_what_the_budget_cost():
    p = training_program(12)
    plain = scheduler.compile(p)
    plan = scheduler.compile(p, memory_budget=(budget := room_for(7, plain)))
    before, after = (sum(c.row.cost(c) for c in each.commands) for each in (plain, plan))
    records = plan._compiled.listing.records
    (whole,) = (each.figures for each in records if each.pass_name == "budget")
    parts = [each.figures for each in records if each.pass_name == "recompute"]
    assert whole == {
        "budget": budget,
        "total_without": plain.memory.total,
        "operations_without": before,
        "operations": after - before,
    }
    assert sum(each["operations"] for each in parts) == after - before > 0
    assert {each["bytes"] for each in parts} == {X.nbytes}
    summary = plan.explain().splitlines()[2]
    assert all(f"{figure:,}" in summary for figure in (budget, plain.memory.total, after - before))
    assert f"({X.nbytes:,} bytes) is dropped, and made again by matmul once" in plan.explain()
    assert "costs 0 more" in scheduler.compile(p, memory_budget="1GiB").explain()
    assert "budget is" not in plain.explain()


def test_the_error_pickles_and_copies():
    error = refusal(training_program(3), 0)
    error.label = "mine"
    for other in (pickle.loads(pickle.dumps(error)), copy.copy(error), copy.deepcopy(error)):
        assert (type(other), other.args, other.enough) == (type(error), error.args, figure_in(error))
        assert other.label == "mine"


def language_model(rows, layers, classes=4096, width=64):
    """Its embedding is tied to its last product."""
    p, rng = scheduler.Program(), np.random.default_rng(0)
    ids = p.input("ids", rows, "int64")
    table = p.state("table", (normal(classes, width) / 8).astype("f4"))
    weights = [p.state(f"w{n}", (normal(width, width, seed=n) / 8).astype("f4")) for n in range(layers)]
    y = p.take_rows(table, ids)
    for w in weights:
        y = p.tanh(y @ w)
    loss = p.cross_entropy(y @ table.T, ids)
    for w, gradient in zip([table, *weights], p.gradients(loss, [table, *weights]), strict=True):
        w -= p.tanh(gradient)
    return p, {"ids": rng.integers(classes, size=rows)}


def assert_same_step(plan, plain, inputs):
    for each in (plan, plain):
        scheduler.run(each, inputs)
    for name in plain.state:
        np.testing.assert_allclose(plan.state[name], plain.state[name], atol=1e-5)


def test_a_tight_budget_takes_the_loss_in_smaller_chunks():
    p, inputs = language_model(1024, 2)
    plain = scheduler.compile(p)
    plan = scheduler.compile(p, memory_budget=plain.memory.total - plain.memory.arena * 2 // 3)
    assert ops(plan).count("cross_entropy_backward") > ops(plain).count("cross_entropy_backward") == 2
    assert_same_step(plan, plain, inputs)


def test_a_tied_gradient_that_is_larger_than_the_logits_waits_for_its_last_term(monkeypatch):
    for name in ("_LEAST_ROWS", "_LEAST_BYTES"):
        monkeypatch.setattr(f"scheduler.passes.chunk.rewriting.{name}", 1)
    rows, layers, classes, width = 16, 32, 512, 64
    p, inputs = language_model(rows, layers, classes, width)
    plan = scheduler.compile(p)
    assert ops(plan).count("cross_entropy_backward") == 2
    assert plan.memory.lower_bound < 4 * (classes * width + layers * rows * width * 3 // 4)
    assert_same_step(plan, scheduler.compile(p, optimize=False), inputs)
