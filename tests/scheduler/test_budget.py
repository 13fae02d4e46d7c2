"""A memory budget that cannot be met."""

import copy
import pickle
import re
from unittest.mock import Mock

import numpy as np
import pytest

import scheduler
from scheduler.passes.recompute import rewriting, search
from scheduler.planner import budget, floor
from tests.support.arrays import generators, pick
from tests.support.programs import RandomProgram

WEIGHTS, ACTIVATION = np.eye(8, dtype="f4"), np.ones((256, 8), "f4")


def training_program(layers):
    p = scheduler.Program()
    y = p.input("x", ACTIVATION.shape, "float32")
    weights = [p.state(f"w{number}", WEIGHTS) for number in range(layers)]
    for w in weights:
        y = p.tanh(y @ w)
    for w, gradient in zip(weights, p.gradients(p.sum(y), weights), strict=True):
        w -= gradient
    return p


def refusal(p, memory_budget, **options):
    with pytest.raises(ValueError, match="is known to work") as caught:
        scheduler.compile(p, memory_budget=memory_budget, **options)
    return caught.value


def figure_in(error):
    return int(re.search(r"memory_budget=(\d+) is known", str(error))[1])


@pytest.mark.parametrize("spare", [-1, ACTIVATION.nbytes])
def test_a_hopeless_budget_is_refused_without_a_search(monkeypatch, spare):
    monkeypatch.setattr(search, "Replay", trials := Mock(wraps=rewriting.Replay))
    p = training_program(250)
    error = refusal(p, 250 * WEIGHTS.nbytes + spare)
    assert figure_in(error) == scheduler.compile(p).memory.total
    assert "enough" in repr(error)
    assert pickle.loads(pickle.dumps(error)).enough == figure_in(error)
    assert trials.call_count == 0


@pytest.mark.parametrize("saved_dtype", [None, "bfloat16"])
def test_enough_is_what_the_search_would_have_found(monkeypatch, saved_dtype):
    p = training_program(12)
    searched = refusal(p, 0, saved_dtype=saved_dtype)
    monkeypatch.setattr(budget, "_MOST_COMMANDS_TO_SEARCH_IN_VAIN", 0)
    error = refusal(p, 0, saved_dtype=saved_dtype)
    assert figure_in(error) >= searched.enough
    assert (error.enough, str(error)) == (searched.enough, str(searched))
    plan = scheduler.compile(p, memory_budget=searched.enough, saved_dtype=saved_dtype)
    assert plan.memory.total <= searched.enough < scheduler.compile(p).memory.total


def test_the_error_pickles_and_copies():
    error = refusal(training_program(3), 0)
    error.label = "mine"
    for other in (pickle.loads(pickle.dumps(error)), copy.copy(error), copy.deepcopy(error)):
        assert (type(other), other.args, other.enough) == (type(error), error.args, figure_in(error))
        assert other.label == "mine"


def test_no_plan_is_under_the_floor(monkeypatch):
    floors = []
    monkeypatch.setattr(budget, "_MOST_COMMANDS_TO_SEARCH_IN_VAIN", 0)
    monkeypatch.setattr(
        budget, "least_total", lambda each: floors.append(floor.least_total(each)) or floors[-1]
    )
    for rng in generators(25):
        made = RandomProgram(rng, differentiable=rng.random() < 0.6)
        made.add_commands(10)
        made.p.output("y", y := sum(made.p.sum(made.readable()) for _ in range(4)))
        if made.differentiable:
            made.p.output("slope", made.p.gradients(y, [made.read_only["x"]])[0])
        error = refusal(made.p, 0, disable=pick(rng, [], ["simplify"], ["simplify", "fuse"]))
        assert 0 < floors[-1] <= error.enough
