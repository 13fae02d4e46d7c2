"""`share_state` between programs that are built by hand."""

import copy
import pickle

import numpy as np
import pytest

import scheduler

pytestmark = pytest.mark.filterwarnings("error::RuntimeWarning")
FIRST, SECOND, OTHER = np.random.default_rng(0).normal(size=(3, 4, 4))
X = {"x": np.ones((2, 4))}


def training_program():
    p = scheduler.Program()
    weights = {"first": p.state("first", FIRST), "second": p.state("second", SECOND)}
    y = p.input("x", (2, 4), "float64") @ weights["first"] @ weights["second"] @ p.state("frozen", OTHER)
    for (name, w), gradient in zip(weights.items(), p.gradients(p.sum(y), [*weights.values()]), strict=True):
        velocity = p.state(f"{name}.velocity", np.zeros((4, 4)))
        velocity += gradient
        w -= 0.1 * velocity
    return p


def evaluation_program(second):
    p = scheduler.Program()
    p.output("y", p.input("x", (2, 4), "float64") @ p.state("first", FIRST) @ second(p))
    return p


@pytest.mark.parametrize(
    ("second", "message"),
    [
        (lambda p: p.state("last", SECOND), "'last', which has the values of 'second'"),
        (lambda p: p.state("last", np.zeros((4, 4))), "'last', which may be 'second'"),
        (lambda p: p.constant(SECOND, name="second"), "'second', which is a constant here"),
        (lambda p: SECOND.T, r"a \(4, 4\) array, which has the values of 'second'"),
    ],
)
def test_a_weight_that_will_not_follow_is_named(device, second, message):
    training = device.compile(training_program())
    with pytest.warns(RuntimeWarning, match=message) as caught:
        device.compile(evaluation_program(second), share_state=training)
    assert len(caught) == 1
    assert "tests" in caught[0].filename


def test_it_is_named_if_the_training_plan_comes_second():
    evaluation = scheduler.compile(evaluation_program(lambda p: p.state("last", SECOND)))
    with pytest.warns(RuntimeWarning, match="'second', which may be 'last'"):
        scheduler.compile(training_program(), share_state=evaluation)


def test_a_copy_of_the_trained_values_is_known_by_them(device):
    training = device.compile(training_program())
    scheduler.run(training, X)
    with pytest.warns(RuntimeWarning, match="the values of 'second'"):
        device.compile(evaluation_program(lambda p: np.array(training.state["second"])), share_state=training)


def running_total(p):
    total = p.state("total", np.zeros((4, 4)))
    total += 1
    return total


@pytest.mark.parametrize(
    "second",
    [
        lambda p: np.eye(4),
        lambda p: p.constant(OTHER, name="frozen"),
        lambda p: p.state("renamed", OTHER),
        lambda p: p.state("second", SECOND) * p.state("mask", np.eye(4)),
        running_total,
    ],
)
def test_sharing_that_is_complete_is_quiet(second):
    training = scheduler.compile(training_program())
    evaluation = scheduler.compile(evaluation_program(second), share_state=training)
    assert np.shares_memory(evaluation.state["first"], training.state["first"])


def test_a_loaded_plan_shares_state(device, tmp_path):
    path, training = tmp_path / "plan", device.compile(training_program())
    device.compile(evaluation_program(lambda p: p.state("second", SECOND))).save(path)
    loaded = scheduler.load(path, device.device, share_state=training)
    scheduler.run(training, X)
    first, second = (np.asarray(training.state[name]) for name in ("first", "second"))
    assert not np.allclose(second, SECOND)
    np.testing.assert_allclose(scheduler.run(loaded, X)["y"], X["x"] @ first @ second)

    device.compile(evaluation_program(lambda p: p.state("last", SECOND))).save(path)
    with pytest.warns(RuntimeWarning, match="load: .*'last'"):
        scheduler.load(path, device.device, training)
    with pytest.raises(TypeError, match="load: share_state is a str"):
        scheduler.load(path, share_state="plan")
    device.compile(evaluation_program(lambda p: p.state("second", SECOND[:, :2]))).save(path)
    with pytest.raises(ValueError, match=r"load: .*'second' is \(4, 2\) float64 here, but \(4, 4\)"):
        scheduler.load(path, device.device, training)


def test_plans_that_are_pickled_together_say_that_they_no_longer_share():
    training = scheduler.compile(training_program())
    p = evaluation_program(lambda p: p.state("second", SECOND))
    evaluation = scheduler.compile(p, share_state=training)
    for duplicate in (lambda plans: pickle.loads(pickle.dumps(plans)), copy.deepcopy):
        with pytest.warns(RuntimeWarning, match="shared state such as 'first'"):
            duplicate([training, evaluation])
    for duplicate in (lambda plan: pickle.loads(pickle.dumps(plan)), copy.copy, copy.deepcopy) * 2:
        assert not np.shares_memory(duplicate(evaluation).state["first"], training.state["first"])
