import numpy as np
import pytest
import torch

import scheduler
from tests.support.plans import checked_plan, normal, ops, program_with

X = {"x": normal(3, 3), "w": normal(3, 3, seed=1)}


def gradients(p, y, wrt):
    for index, view in enumerate(p.gradients(y, wrt)):
        p.output(str(index), view)
    return list(scheduler.run(checked_plan(p, X), {name: a.copy() for name, a in X.items()}).values())


def leaves():
    return [torch.tensor(array, requires_grad=True) for array in X.values()]


def test_values_overwritten_in_place_are_kept_for_the_backward_pass():
    p, x, w = program_with(**X)
    h = x @ w
    p.tanh(h, out=h)
    h *= h
    h[1:] = h[:-1] * w[0]
    actual = gradients(p, p.sum(h * x), [x, w])

    tx, tw = leaves()
    squared = (tx @ tw).tanh() ** 2
    expected = torch.autograd.grad((torch.cat([squared[:1], squared[:-1] * tw[0]]) * tx).sum(), [tx, tw])
    np.testing.assert_allclose(actual, expected, atol=1e-12)


def test_an_update_before_the_call_does_not_change_the_gradient():
    p, x, w = program_with("w", **X)
    y = p.sum(p.tanh(x @ w))
    w *= 5
    tx, tw = leaves()
    np.testing.assert_allclose(gradients(p, y, [x, w]), torch.autograd.grad((tx @ tw).tanh().sum(), [tx, tw]))


def test_it_is_the_gradient_in_the_last_value_that_y_used():
    p, x, w = program_with("w", **X)
    w *= 5
    np.testing.assert_allclose(gradients(p, p.sum(x * w), [w, w[1:, 0]])[0], X["x"])


def test_two_training_steps_in_one_program():
    p, x, _ = program_with(**X)
    w, (tx, tw), labels = p.state("weights", X["w"]), leaves(), [0, 2, 1]
    for _ in range(2):
        w -= p.gradients(p.cross_entropy(x @ w, labels), [w])[0]
        tw = tw - torch.autograd.grad(torch.nn.functional.cross_entropy(tx @ tw, torch.tensor(labels)), tw)[0]
    plan = scheduler.compile(p)
    scheduler.run(plan, X)
    np.testing.assert_allclose(plan.state["weights"], tw.detach())


def test_a_gradient_can_be_differentiated():
    p, x, w = program_with(**X)
    (dx,) = p.gradients(p.sum(p.tanh(x @ w)), [x])
    tx, tw = leaves()
    (tdx,) = torch.autograd.grad((tx @ tw).tanh().sum(), tx, create_graph=True)
    np.testing.assert_allclose(gradients(p, p.sum(dx * dx), [w]), torch.autograd.grad((tdx**2).sum(), tw))


def test_results_are_separate_and_zero_where_y_does_not_depend_on_them():
    p, x, w = program_with(**X)
    unused = p.tanh(w)
    dx, dw, dunused = p.gradients(x + w, [x, w, unused], seed=x)
    dx *= 2
    for name, view in (("dx", dx), ("dw", dw), ("dunused", dunused)):
        p.output(name, view)
    np.testing.assert_array_equal(
        list(scheduler.run(checked_plan(p, X), X).values()), [2 * X["x"], X["x"], 0 * X["x"]]
    )


def test_only_what_wrt_needs_is_computed():
    p, x, w = program_with(**X)
    p.output("dw", *p.gradients(p.sum(p.tanh(x) @ w), [w]))
    assert ops(scheduler.compile(p, disable="simplify")) == ["tanh", "matmul", "sum", "copy", "matmul"]


def test_a_training_step_can_be_the_body_of_a_loop():
    def trained(repeat):
        p, x, _ = program_with(**X)
        w = p.state("weights", X["w"])
        repeat(p, lambda: p.add(w, *p.gradients(p.mean(p.tanh(x @ w)), [w]), alpha=-0.5, out=w))
        return checked_plan(p, X).state["weights"]

    def in_a_loop(p, step):
        with p.loop(3):
            step()

    np.testing.assert_allclose(trained(in_a_loop), trained(lambda p, step: [step() for _ in range(3)]))


def test_a_refusal_leaves_the_program_as_it_was():
    p, x, w = program_with(**X)
    h = p.copy(x)
    with p.loop(2):
        p.tanh(h, out=h)
    y, before = p.sum(h * w) + p.sum(np.abs(p.cast(x, "complex128"))), len(p._editor.commands)
    with pytest.raises(TypeError, match=r"test_gradients\.py.* is complex"):
        p.gradients(y, [x])
    assert len(p._editor.commands) == before
    np.testing.assert_allclose(gradients(p, y, [w])[0], np.tanh(np.tanh(X["x"])))


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda p, x: p.gradients(x, [x]), ValueError, "give a seed"),
        (lambda p, x: p.gradients(x, [x], seed=x[0]), ValueError, r"seed is \(3,\)"),
        (lambda p, x: p.gradients(p.sum(x), x), TypeError, "list"),
        (lambda p, x: p.gradients(p.sum(x), [p.cast(x, "int32")]), TypeError, "floating"),
        (lambda p, x: p.gradients(p.sum(x), [X["x"]]), TypeError, "must be a view"),
    ],
)
def test_bad_arguments_are_named(call, error, message):
    with pytest.raises(error, match=message):
        call(*program_with(x=X["x"]))
