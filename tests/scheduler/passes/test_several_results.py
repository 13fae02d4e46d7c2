"""What each pass must get right about a command with two results. Random programs have them too."""

from dataclasses import replace

import numpy as np
import pytest

import scheduler
from scheduler.verify import verify
from tests.scheduler.passes.test_recompute import least_budget
from tests.support.plans import checked_plan, normal, ops, program_with

X, Z = normal(5, 4), normal(1, 4)


def moments(p, x, *outs):
    return p._editor.emit_all("moments", [x], outs, axis=(0,))


def outputs(p, *views):
    for number, view in enumerate(views):
        p.output(f"y{number}", view)


def test_out_is_the_first_of_outs(device):
    p, x = program_with(x=X)
    outputs(p, *moments(p, x))
    plan = device.compile(p)
    (command,) = plan.commands
    assert command.out is command.outs[0]
    assert repr(command) == "y0, y1 = moments(x, axis=(0,))"
    mean, variance = scheduler.run(plan, {"x": X}).values()
    np.testing.assert_allclose([mean[0], variance[0]], [X.mean(0), X.var(0)], rtol=1e-12)


@pytest.mark.parametrize("used", [[], [0], [1]])
def test_it_is_dropped_only_if_no_result_is_needed(used):
    p, x = program_with(x=X)
    results = moments(p, x)
    outputs(p, x * 2, *(p.exp(results[each]) for each in used))
    assert ("moments" in ops(checked_plan(p, {"x": X}))) == bool(used)


def test_a_second_result_in_state_keeps_a_loop():
    p, x = program_with(x=X)
    with p.loop(2):
        moments(p, x, p.buffer((1, 4), "float64"), p.state("variance", Z))
    assert "moments" in ops(checked_plan(p, {"x": X}))


def test_both_results_of_constants_are_folded():
    p, x = program_with(x=X)
    mean, variance = moments(p, p.constant(X))
    outputs(p, x * mean + variance)
    assert ops(checked_plan(p, {"x": X})) == ["fused"]


@pytest.mark.parametrize("overwritten", [None, 0, 1])
def test_a_repeat_is_shared_only_while_both_results_are_intact(overwritten):
    p, x = program_with(x=X)
    first = moments(p, x)
    if overwritten is not None:
        p.tanh(first[overwritten], out=first[overwritten])
    second = moments(p, x)
    outputs(p, first[0] * second[1], first[1] - second[0] * 3)
    assert ops(checked_plan(p, {"x": X})).count("moments") == (1 if overwritten is None else 2)


def test_a_repeat_that_swaps_its_results():
    p, x = program_with(x=X)
    mean, variance = moments(p, x)
    outputs(p, mean * 2, variance * 3)
    moments(p, x, variance, mean)
    p.output("swapped", mean - variance)
    checked_plan(p, {"x": X})


@pytest.mark.parametrize("source", [0, 1])
def test_one_result_is_not_merged_into_the_other(source):
    p, x = program_with(x=X)
    results = moments(p, x)
    results[1 - source][...] = results[source]
    outputs(p, results[1 - source] @ x.T)
    checked_plan(p, {"x": X}, disable=["fuse", "simplify"])


def test_results_in_one_reshape_that_needs_a_copy():
    p, x = program_with(x=X)
    image = p.state("image", normal(1, 3, 2, 2))
    outputs(p, p.conv2d(image, normal(2, 3, 1, 1)))  # So that layout puts its channels last.
    rows = image.reshape(12)
    moments(p, x, rows[None, :4], rows[None, 6:10])
    checked_plan(p, {"x": X})


def test_results_that_overlap_the_input_or_go_by_round(device):
    p = scheduler.Program()
    x, table = p.state("x", X), p.state("table", np.zeros((2, 1, 4)))
    with p.loop(2) as loop:
        moments(p, x, x[:1], table[loop.index])
    plan, expected = device.compile(p), X.copy()
    scheduler.run(plan)
    for found in np.asarray(plan.state["table"]):
        np.testing.assert_allclose(found[0], expected.var(0), rtol=1e-12)
        expected[0] = expected.mean(0)
    np.testing.assert_allclose(plan.state["x"], expected, rtol=1e-12)


def test_a_second_result_starts_a_table_that_a_loop_fills():
    p, x = program_with(x=X)
    table = p.buffer((3, 1, 4), "float64")
    mean, _ = moments(p, x, p.buffer((1, 4), "float64"), table[0])
    with p.loop(2) as loop:
        table[1:][loop.index] = mean
    outputs(p, table * 2)
    found = scheduler.run(scheduler.compile(p), {"x": X})["y0"]
    np.testing.assert_allclose(found[:, 0] / 2, [X.var(0), X.mean(0), X.mean(0)], rtol=1e-12)


def test_a_second_result_fills_what_a_copied_reshape_left_unwritten():
    p, x = program_with(x=X)
    table = p.buffer((2, 4), "float64")
    table.T.reshape(8)[::2] = x[0]
    moments(p, x, p.buffer((1, 4), "float64"), table[1:])
    outputs(p, table * 2)
    found = scheduler.run(scheduler.compile(p), {"x": X})["y0"]
    np.testing.assert_allclose(found / 2, [X[0], X.var(0)], rtol=1e-12)


def test_a_write_to_state_does_not_cross_a_stop():
    rows = np.array([9])
    p, x, indices = program_with(x=normal(500, 4), rows=rows)
    wide = p.exp(x)
    picked = p.take_rows(p.tanh(x), indices)
    mean, _ = moments(p, wide, p.buffer((1, 4), "float64"), p.state("variance", Z))
    outputs(p, picked + mean)
    plan = scheduler.compile(p)
    with pytest.raises(ValueError, match="index 900"):
        scheduler.run(plan, {"x": normal(500, 4), "rows": rows * 100})
    np.testing.assert_array_equal(plan.state["variance"], Z)


@pytest.mark.parametrize("dropped", [0, 1])
def test_recomputing_one_result_leaves_the_other_as_it_now_is(dropped):
    given = normal(2, 4096)
    p, x = program_with(x=given)
    outs = [p.buffer((1, 4096), "float64"), p.state("other", np.zeros((1, 4096)))]
    moments(p, x, *(outs[::-1] if dropped else outs))
    waiting, other = outs
    other *= p.sum(waiting)
    wide = p.exp(x * p.max(other) * 1e-6)
    outputs(p, p.sum(waiting * p.sum(wide @ wide.T)))
    plan = checked_plan(p, {"x": given}, memory_budget=least_budget(scheduler.compile, p))
    assert ops(plan).count("moments") == 2


def test_one_repeat_gives_back_both_results():
    given = normal(2, 4096)
    p, x = program_with(x=given)
    mean, variance = moments(p, x)
    wide = p.exp(x * p.max(mean * variance) * 1e-6)
    outputs(p, p.sum(mean * p.sum(wide @ wide.T) * variance))
    plan = checked_plan(p, {"x": given}, memory_budget=least_budget(scheduler.compile, p))
    assert ops(plan).count("moments") == 2


@pytest.mark.parametrize("used", [[0], [1], [0, 1]])
def test_the_gradient_through_either_result(used):
    p, x = program_with(x=X)
    results = moments(p, x)
    outputs(p, *p.gradients(sum(p.sum(results[each] * Z) for each in used), [x]))
    slopes = [np.broadcast_to(Z / len(X), X.shape), 2 * Z * (X - X.mean(0)) / len(X)]
    found = scheduler.run(scheduler.compile(p), {"x": X})["y0"]
    np.testing.assert_allclose(found, sum(slopes[each] for each in used), rtol=1e-12)


def test_compare_sees_an_overflow_in_the_second_result():
    class Narrow(scheduler.Converter):
        def input_type(self, command, index):
            return "float32"

        def output_type(self, command):
            return "float32"

    p, x = program_with(x=X)
    outputs(p, *moments(p, x))
    assert scheduler.compare(p, Narrow(p).convert(), {"x": X * 1e25}).first_overflow.op == "moments"
    assert scheduler.compare(p, Narrow(p).convert(), {"x": X}).first_overflow is None


def test_bad_results_are_refused():
    p, x = program_with(x=X)
    both = p.buffer((1, 6), "float64")
    with pytest.raises(ValueError, match=r"moments: its results .* overlap"):
        moments(p, x, both[:, :4], both[:, 2:])
    with pytest.raises(ValueError, match="moments: it has 2 results, but is given 1"):
        moments(p, x, both[:, :4])
    with pytest.raises(ValueError, match=r"moments: out is the input x.*never written"):
        moments(p, x, both[:, :4], x[:1])
    assert not p._editor.commands


def test_verify_catches_results_that_share_memory():
    p, x = program_with(x=X)
    mean, variance = moments(p, x)
    outputs(p, mean + 1)
    _, _, listing, assembly = scheduler.compile(p, optimize=False)._compiled
    verify(listing, assembly.arena)
    with pytest.raises(RuntimeError, match=f"over the bytes of ({mean}|{variance})"):
        verify(
            listing, replace(assembly.arena, buffer_offsets=dict.fromkeys(assembly.arena.buffer_offsets, 0))
        )
    first, *rest = listing.commands
    with pytest.raises(RuntimeError, match="which is not outside its result"):
        verify(
            replace(listing, commands=(first.on(first.inputs, first.out, first.out), *rest)), assembly.arena
        )
