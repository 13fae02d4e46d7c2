import signal
import threading

import numpy as np
import pytest

import pykernels as pk
import scheduler
from tests.support.plans import checked_plan, normal, program_with


@pytest.mark.parametrize(
    ("build", "error", "message"),
    [
        (lambda p, x: p.input("x", 2, "float32"), ValueError, "'x' is already taken"),
        (lambda p, x: p.input("y", (None, 2), "float32"), TypeError, "only integers"),
        (lambda p, x: p.input("y", (-1, 2), "float32"), ValueError, "none negative"),
        (lambda p, x: p.input("y", (2**40, 2**40), "float32"), ValueError, "too large"),
        (lambda p, x: p.input("y", 2, "uint16"), TypeError, "uint16, but must be one of"),
        (lambda p, x: p.state("s", np.array(["a"])), TypeError, "must be one of"),
        (lambda p, x: p.relu(x, out=x), ValueError, "donate=True"),
        (lambda p, x: p.fill(p.constant(np.ones(2)), 0), ValueError, "constant"),
        (lambda p, x: x + np.ones(3), TypeError, "float32 but .* is float64"),
        (lambda p, x: x + x.T, ValueError, r"\(2, 3\) and x.T is \(3, 2\)"),
        (lambda p, x: x * 1e300, ValueError, "does not fit float32"),
        (lambda p, x: x * 1j, TypeError, "complex"),
        (lambda p, x: x + "1", TypeError, "str"),
        (lambda p, x: p.cast(x, "int32") * 0.5, ValueError, "whole number"),
        (lambda p, x: p.cast(x, "int32") / 2, TypeError, "floating"),
        (lambda p, x: x @ x, ValueError, "3 columns must match b's 2 rows"),
        (lambda p, x: p.matmul(x, x.T, beta=1), ValueError, "give the out"),
        (lambda p, x: p.add(x, x, alpha=x[0, 0]), TypeError, "fixed at compile time"),
        (lambda p, x: p.relu(x, out=p.buffer(3, "float32")), ValueError, r"out is \(3,\)"),
        (lambda p, x: p.relu(x, out=p.buffer((2, 3), "float64")), TypeError, "out is float64"),
        (lambda p, x: p.relu(x, out=np.ones((2, 3))), TypeError, "must be a view"),
        (lambda p, x: p.sum(x, 2), ValueError, "axis is 2"),
        (lambda p, x: p.max(x[:0], 0), ValueError, "empty axis"),
        (lambda p, x: p.where(x, x, 0), TypeError, "bool"),
        (lambda p, x: p.dot(x, x), ValueError, "vectors"),
        (lambda p, x: p.take_rows(x, [0, 2]), ValueError, r"index 2 is outside the range \[0, 2\)"),
        (lambda p, x: p.take_rows(x, [0.5]), TypeError, "integer"),
        (lambda p, x: p.cross_entropy(x, [0, 1, 2]), ValueError, r"labels is \(3,\)"),
        (lambda p, x: p.spmv(np.eye(2), x), TypeError, "SparseMatrix"),
        (lambda p, x: scheduler.Program().relu(x), ValueError, "another program"),
        (lambda p, x: scheduler.compile(p, disable=["merging"]), ValueError, "'merging', but the passes are"),
        (lambda p, x: scheduler.compile(p, device="tpu"), ValueError, "'tpu'"),
        (lambda p, x: scheduler.compile(p, optimize=False, memory_budget=1), ValueError, "optimize=False"),
    ],
)
def test_bad_input_is_named_where_it_is_given(build, error, message):
    with pytest.raises(error, match=message):
        build(*program_with(x=np.ones((2, 3), np.float32)))


def test_arrays_are_copied_and_plans_are_independent():
    initial, p = np.ones(3), scheduler.Program()
    s = p.state("s", initial)
    s += p.constant(initial)
    initial[:] = 9
    first, second = scheduler.compile(p), scheduler.compile(p)
    s += 100
    scheduler.run(first)
    np.testing.assert_array_equal([first.state["s"], second.state["s"]], [[2] * 3, [1] * 3])


def test_an_output_is_what_its_view_holds_at_the_end():
    inputs = {"x": normal(3)}
    p, x = program_with(**inputs)
    t = p.copy(x)
    for name, view in (("t", t), ("again", t), ("part", t[1:]), ("x", x)):
        p.output(name, view)
    t += 1
    results = scheduler.run(checked_plan(p, inputs), inputs)
    np.testing.assert_array_equal([results["t"], results["again"]], [inputs["x"] + 1] * 2)
    assert not any(np.shares_memory(a, b) for a in results.values() for b in results.values() if a is not b)


@pytest.mark.parametrize(
    ("start", "rounds", "count"), [(1.0, 100, 4), (1.0, 2, 2), (0.0, 9, 1), (np.nan, 9, 1), (1.0, 0, 0)]
)
def test_until_is_tested_after_each_round(start, rounds, count):
    p = scheduler.Program()
    value = p.state("value", np.array(start))
    with p.loop(rounds) as loop:
        loop.until(value, below=0.125)
        value *= 0.5
    p.output("count", loop.count)
    plan = scheduler.compile(p)
    assert scheduler.run(plan)["count"] == count
    np.testing.assert_array_equal(plan.state["value"], start * 0.5**count)


def test_a_buffer_made_in_a_loop_does_not_outlive_it():
    p, x = program_with(x=normal(3))
    with p.loop(2):
        inner = p.relu(x)
        with pytest.raises(ValueError, match="still open"):
            scheduler.compile(p)
    for use in (p.relu, lambda view: p.output("y", view)):
        with pytest.raises(ValueError, match="out="):
            use(inner)


def test_an_interrupt_stops_an_endless_loop():
    p = scheduler.Program()
    rounds = p.state("rounds", np.array(0))
    with p.loop(2**62):
        rounds += 1
    plan = scheduler.compile(p)

    def interrupt_once_running():
        while not plan.state["rounds"]:
            pass
        signal.raise_signal(signal.SIGINT)

    before = signal.signal(signal.SIGINT, signal.default_int_handler)
    threading.Thread(target=interrupt_once_running).start()
    with pytest.raises(KeyboardInterrupt):
        scheduler.run(plan)
    signal.signal(signal.SIGINT, before)
    plan.state["rounds"] = 0  # The plan is not left locked.


def test_a_comparison_of_views_is_never_taken_for_a_value():
    p = scheduler.Program()
    s = p.state("s", np.ones(2))
    for mistake in (lambda: s == 1, lambda: s != np.ones(2), lambda: p.where(s == s[::-1], s, 0)):
        with pytest.raises(TypeError, match="=="):
            mistake()


def test_a_sparse_matrix_times_a_view_is_spmv():
    p = scheduler.Program()
    p.output("y", pk.SparseMatrix([[1.0, 2], [0, 3]]) @ p.constant(np.ones(2)))
    assert scheduler.run(scheduler.compile(p))["y"].tolist() == [3, 3]


def test_comparing_views_is_never_a_silent_false():
    p = scheduler.Program()
    a, b = (p.input(name, 3, "int64") for name in "ab")
    for mistake in (lambda: a * (a == b), lambda: a + (a != b), lambda: a == [1, 2, 3]):
        with pytest.raises(TypeError, match="=="):
            mistake()


def test_a_plans_commands_cannot_change_what_it_saves():
    p = scheduler.Program()
    p.add(total := p.state("total", np.zeros(2)), 1.0, out=total)
    with pytest.raises(TypeError):
        scheduler.compile(p).commands[0].attributes["alpha"] = 5
