"""Imported plans that depend on each other: training and evaluation, and the two parts of a step."""

import copy
import pickle
from functools import cache

import numpy as np
import pytest
import torch
from torch import nn

import scheduler
from tests.support.networks import Function, assert_same_state, step
from tests.support.plans import large_constants

pytestmark = pytest.mark.filterwarnings("error::RuntimeWarning")
INPUTS = {"x": torch.randn(6, 4, dtype=torch.float64, generator=torch.Generator().manual_seed(0))}
X = {"x": INPUTS["x"].numpy()}


def in_turn(**layers):
    def forward(m, x):
        for name in layers:
            x = getattr(m, name)(x)
        return (x - 1).square().mean()

    return Function(forward, **layers).double()


def new_model(seed=0):
    torch.manual_seed(seed)
    frozen = nn.Linear(4, 4).requires_grad_(False)
    return in_turn(frozen=frozen, trunk=nn.Linear(4, 4), norm=nn.BatchNorm1d(4), head=nn.Linear(4, 4))


def optimizer_for(model):
    return torch.optim.SGD(model.parameters(), lr=0.1, momentum=0.9)


@cache
def program(part):
    model = new_model()
    return scheduler.from_torch(model, INPUTS, optimizer=optimizer_for(model), part=part)


def evaluating(**layers):
    return scheduler.from_torch(in_turn(**layers).eval(), INPUTS)


def test_a_layer_with_another_name_is_named(device):
    training, model = device.compile(program("step")), new_model()
    with pytest.warns(
        RuntimeWarning, match=r"'last.weight', which has the values of 'head.weight'"
    ) as caught:
        device.compile(
            evaluating(frozen=model.frozen, trunk=model.trunk, last=model.head), share_state=training
        )
    assert "'frozen" not in str(caught[0].message)
    assert "'trunk" not in str(caught[0].message)


def test_other_weights_that_will_not_follow_are_named():
    training, model, fresh = scheduler.compile(program("step")), new_model(), new_model(1)
    plain = Function(lambda m, x: m.trunk(x) @ m.table, trunk=model.trunk)
    plain.table = model.head.weight.detach()
    cases = {
        r"'last.weight', which may be 'head.weight'": evaluating(trunk=fresh.trunk, last=fresh.head),
        r"'bn.running_mean', which may be 'norm.running_mean'": evaluating(trunk=model.trunk, bn=model.norm),
        r"'frozen.weight', .* other values": evaluating(frozen=fresh.frozen, trunk=fresh.trunk),
        r"has the values of 'head.weight'": scheduler.from_torch(plain, INPUTS),
        r"'last.weight'": scheduler.convert(evaluating(last=model.head), "bfloat16"),
    }
    for message, p in cases.items():
        with pytest.warns(RuntimeWarning, match=message):
            scheduler.compile(p, share_state=training)


def test_a_weight_that_is_tied_only_in_training_is_named():
    model, fresh = in_turn(trunk=nn.Linear(4, 4), head=nn.Linear(4, 4)), new_model()
    model.head.weight = model.trunk.weight
    training = scheduler.compile(scheduler.from_torch(model, INPUTS, optimizer=optimizer_for(model)))
    with pytest.warns(RuntimeWarning, match=r"'head.weight', whose layer uses 'trunk.weight'"):
        scheduler.compile(evaluating(trunk=fresh.trunk, head=fresh.head), share_state=training)


def test_a_part_of_the_model_with_frozen_layers_is_quiet():
    model, backward = new_model(), scheduler.compile(program("gradients"))
    update = scheduler.compile(program("update"), share_state=backward)
    converted = scheduler.compile(scheduler.convert(program("step"), "float16"))
    for name in ("frozen", "renamed"):
        p = evaluating(**{name: model.frozen, "trunk": model.trunk})
        for training in (scheduler.compile(program("step")), backward, update, converted)[
            : 3 + (name == "frozen")
        ]:
            assert set(scheduler.compile(p, share_state=training).state) == {"trunk.weight", "trunk.bias"}


def test_a_saved_evaluation_plan_follows_the_plan_that_it_is_loaded_with(tmp_path):
    model, training = new_model().eval(), scheduler.compile(program("step"))
    p = scheduler.from_torch(model, INPUTS)
    scheduler.compile(p).save(tmp_path / "plan")
    loaded = scheduler.load(tmp_path / "plan", share_state=training)
    scheduler.run(training, X)
    scheduler.to_torch(training, model)
    assert scheduler.run(loaded, X)["output"] == pytest.approx(model(INPUTS["x"]).item(), 1e-10)
    scheduler.compile(scheduler.convert(p, "bfloat16")).save(tmp_path / "plan")
    with pytest.raises(ValueError, match="as in a converted program"):
        scheduler.load(tmp_path / "plan", share_state=training)


def assert_trains(backward, update):
    model, twin = new_model(), new_model()
    optimizer = optimizer_for(twin)
    for _ in range(2):
        loss = scheduler.run(backward, X)["output"]
        scheduler.run(update)
        assert loss == pytest.approx(step(twin, optimizer, INPUTS), 1e-9)
    scheduler.to_torch(update, model)
    assert_same_state(model, twin)


@pytest.mark.parametrize("order", [("gradients", "update"), ("update", "gradients")])
def test_the_parts_of_a_step_are_joined_in_either_order(device, order, tmp_path):
    first = device.compile(program(order[0]))
    compiled = dict(zip(order, (first, device.compile(program(order[1]), share_state=first)), strict=True))
    for part, plan in compiled.items():
        plan.save(tmp_path / part)
    first = scheduler.load(tmp_path / order[0], device.device)
    second = scheduler.load(tmp_path / order[1], device.device, share_state=first)
    loaded = dict(zip(order, (first, second), strict=True))
    for plans in (pickle.loads(pickle.dumps(compiled)), copy.deepcopy(compiled), loaded, compiled):
        assert_trains(plans["gradients"], plans["update"])


def test_an_update_that_nothing_gives_gradients_says_so(device, tmp_path):
    backward = device.compile(program("gradients"))
    update = device.compile(program("update"), share_state=backward)
    scheduler.run(backward, X)
    update.save(tmp_path / "update")
    loaded, looked_at = (scheduler.load(tmp_path / "update", device.device) for _ in range(2))
    assert np.asarray(looked_at.state["gradients"]).any()
    for alone in (loaded, looked_at, pickle.loads(pickle.dumps(update)), device.compile(program("update"))):
        with pytest.warns(RuntimeWarning, match="no plan of part='gradients'.*share_state=") as caught:
            scheduler.run(alone)
        assert caught[0].filename == __file__
    scheduler.run(update)
    scheduler.run(copy.copy(backward), X)
    with pytest.warns(RuntimeWarning, match="has made no new gradients"):
        scheduler.run(update)


def test_parts_that_are_saved_between_their_runs_go_on_with_the_update():
    backward = scheduler.compile(program("gradients"))
    update = scheduler.compile(program("update"), share_state=backward)
    scheduler.run(backward, X)
    loaded, _ = pickle.loads(pickle.dumps((update, backward)))
    for plan in (update, loaded):
        scheduler.run(plan)
    np.testing.assert_array_equal(loaded.state["head.weight"], update.state["head.weight"])


@pytest.mark.parametrize("is_assigned", [True, False])
def test_gradients_may_be_handed_over_by_hand(is_assigned):
    backward, update = (scheduler.compile(program(part)) for part in ("gradients", "update"))
    twin = new_model()
    optimizer = optimizer_for(twin)
    for _ in range(2):
        assert scheduler.run(backward, X)["output"] == pytest.approx(step(twin, optimizer, INPUTS), 1e-9)
        if is_assigned:
            update.state["gradients"] = backward.state["gradients"]
        else:
            update.state["gradients"][...] = backward.state["gradients"]
        scheduler.run(update)
        for name in update.state.keys() & backward.state.keys():
            backward.state[name] = update.state[name]


@pytest.mark.parametrize("dtype", [None, "bfloat16"])
def test_inference_plans_hold_one_copy_of_the_weights(dtype):
    def imported(model, rows):
        p = scheduler.from_torch(model, {"x": torch.empty(rows, 128)})
        return scheduler.convert(p, dtype) if dtype else p

    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(128, 256), nn.BatchNorm1d(256), nn.ReLU(), nn.Linear(256, 128))
    model(x := torch.randn(300, 128))
    first = scheduler.compile(imported(model.eval(), 300))
    second = scheduler.compile(imported(nn.Sequential(model), 1), share_state=first)  # Under other names.
    assert large_constants(first, second) == large_constants(first) <= 2 * model[0].weight.nbytes
    for plan in (second, copy.copy(second)):
        found = scheduler.run(plan, {"x": x[:1]})["output"]
        torch.testing.assert_close(found, model(x[:1]), rtol=0, atol=0.05 if dtype else 1e-5)
    if not dtype:
        with pytest.raises(ValueError, match="nothing would be shared"):
            scheduler.compile(imported(nn.Linear(128, 256), 1), share_state=first)
