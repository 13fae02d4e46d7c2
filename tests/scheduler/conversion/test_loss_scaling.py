import numpy as np
import pytest

import scheduler

ONE = np.ones((1, 1), "f4")


def loss_of(p, x, w, weight):
    return p.sum((x @ w) @ ONE * weight)


def training(seed=None):
    """The gradient is `x * weight`."""
    p = scheduler.Program()
    x, weight, w = p.input("x", (1, 1), "float32"), p.input("weight", (), "float32"), p.state("w", ONE)
    steps, velocity = p.state("steps", np.int64(0)), p.state("velocity", 0 * ONE)
    (gradient,) = p.gradients(loss_of(p, x, w, weight), [w], seed=seed and seed(weight))
    p.matmul(gradient, ONE, out=velocity, beta=0.5, name="exact")
    w -= velocity
    steps += 1
    p.output("gradient", gradient)
    return p


def converted(p, device=scheduler):
    return device.compile(
        scheduler.convert(p, "float16", keep=[c.name for c in p._editor.commands if c.name])
    )


def state(plan, *names):
    return [np.array(plan.state[name]).item() for name in names]


def step(plan, weight):
    return scheduler.run(plan, {"x": ONE, "weight": weight})["gradient"].item()


def test_a_gradient_too_small_for_float16_survives(device):
    assert step(converted(training(), device), 2**-30) == 2**-30


def test_a_step_that_overflows_changes_only_the_scale(device):
    plan, names = (
        converted(training(), device),
        ("w", "velocity", "steps", "loss_scale", "loss_scale.skipped_steps"),
    )
    assert step(plan, 1) == 1
    assert state(plan, *names) == [0, 1, 1, 4096, 0]
    for skipped in (1, 2):
        assert step(plan, 32) == np.inf
        assert state(plan, *names) == [0, 1, 1, 4096 / 2**skipped, skipped]
    assert step(plan, 32) == 32
    assert state(plan, *names) == [-32.5, 32.5, 2, 1024, 2]


def test_the_scale_grows_and_stays_within_its_limits():
    plan = converted(training())
    for _ in range(499):
        step(plan, 0)
    assert state(plan, "loss_scale") == [4096]
    step(plan, 0)
    assert state(plan, "loss_scale", "loss_scale.good_steps") == [8192, 0]
    plan.state["loss_scale"], plan.state["loss_scale.good_steps"] = 2**24, 499
    step(plan, 0)
    assert state(plan, "loss_scale") == [2**24]
    for _ in range(45):
        step(plan, np.nan)
    assert state(plan, "loss_scale", "w") == [2**-14, 1]


def test_a_seed_that_is_also_a_forward_value_is_scaled_only_as_the_seed():
    assert step(converted(training(seed=lambda weight: weight)), 2**-15) == 2**-30


def test_each_round_of_a_loop_is_a_step(device):
    p = scheduler.Program()
    weights, w = p.input("weights", (3,), "float32"), p.state("w", ONE)
    history, runs = p.state("history", np.zeros(3, "f4")), p.state("runs", np.int64(0))
    with p.loop(3) as loop:
        (gradient,) = p.gradients(loss_of(p, p.constant(ONE), w, weights[loop.index]), [w])
        w -= gradient
        history[loop.index] = gradient[0, 0]
    runs += 1
    plan = converted(p, device)
    scheduler.run(plan, {"weights": [1, 1e9, 2]})
    assert np.array(plan.state["history"]).tolist() == [1, 0, 2]
    assert state(plan, "w", "runs", "loss_scale") == [-2, 0, 2048]
    scheduler.run(plan, {"weights": [1, 1, 1]})
    assert state(plan, "w", "runs") == [-5, 1]


def test_a_gradient_that_is_differentiated_again_is_not_scaled():
    p = scheduler.Program()
    x, w = p.input("x", (1, 1), "float32"), p.state("w", ONE / 2)
    (slope,) = p.gradients(p.sum(p.tanh(x @ w) @ w), [x])
    w -= p.gradients(p.sum(slope * slope), [w])[0]
    plans = scheduler.compile(p), converted(p)
    for plan in plans:
        scheduler.run(plan, {"x": ONE})
    assert state(plans[1], "w") == pytest.approx(state(plans[0], "w"), abs=1e-3)
    assert [name for name in plans[1].state if name.endswith("skipped_steps")] == ["loss_scale.skipped_steps"]


def test_two_gradients_have_a_scale_each():
    p = scheduler.Program()
    x, weights = p.input("x", (1, 1), "float32"), p.input("weights", (2,), "float32")
    for name, weight in zip("vw", weights, strict=True):
        w = p.state(name, ONE)
        w -= p.gradients(loss_of(p, x, w, weight), [w])[0]
    plan = converted(p)
    scheduler.run(plan, {"x": ONE, "weights": [3, 1e9]})
    assert state(plan, "v", "w", "loss_scale", "loss_scale2") == [-2, 1, 4096, 2048]


def test_gradients_that_are_only_outputs_add_no_state():
    p = scheduler.Program()
    x = p.input("x", (1, 1), "float32")
    p.output("gradient", p.gradients(loss_of(p, x, ONE, 1000), [x])[0])
    runs, total = p.state("runs", np.int64(0)), p.copy(0 * ONE)
    with p.loop(2):
        total += p.gradients(loss_of(p, x, ONE, 1000), [x])[0]
    runs += 1
    p.output("total", total)
    plan = converted(p)
    assert list(plan.state) == ["runs"]
    assert scheduler.run(plan, {"x": ONE})["total"] == 2000
    assert scheduler.run(plan, {"x": ONE})["gradient"] == 1000


def test_it_follows_another_converter_and_is_added_once():
    once = scheduler.convert(scheduler.Converter(training()).convert(), "float16", keep="exact")
    plan = converted(once)
    assert step(plan, 2**-30) == 2**-30
    assert "loss_scale2" not in plan.state


@pytest.mark.parametrize("is_donated", [False, True])
def test_weights_that_are_not_state_are_guarded_too(is_donated):
    p = scheduler.Program()
    weights, w = p.input("weights", (3,), "float32"), p.input("w", (1, 1), "float32", donate=is_donated)
    w, velocity = w if is_donated else p.copy(w), p.copy(0 * ONE)
    with p.loop(3) as loop:
        velocity += p.gradients(loss_of(p, p.constant(ONE), w, weights[loop.index]), [w])[0]
        w -= velocity
    p.output("trained", w)
    assert (
        scheduler.run(converted(p), {"weights": [2**-30, 1e9, 2**-30], "w": 0 * ONE})["trained"]
        == -3 * 2**-30
    )


@pytest.mark.parametrize("scale", [0, np.inf, np.nan])
def test_a_useless_scale_only_skips_a_step(scale):
    plan = converted(training())
    plan.state["loss_scale"] = scale
    step(plan, 1)
    assert state(plan, "w") == [1]
    assert step(plan, 1) == 1


def test_its_names_must_be_free():
    p = training()
    p.state("loss_scale", ONE)
    with pytest.raises(ValueError, match=r"convert: loss scaling needs .* rename \['loss_scale'\]"):
        converted(p)
