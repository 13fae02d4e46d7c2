"""`loop.exit_if`. Random programs with exits are in test_random_programs.py."""

import itertools
import pickle

import numpy as np
import pytest

import pykernels as pk
import scheduler
from examples.conjugate_gradients import laplacian
from tests.scheduler.test_random_programs import assert_agree, outcome, well_behaved_programs
from tests.support.arrays import generators, pick
from tests.support.interpreter import Interpreter


def results_of(plan, **inputs):
    return {name: np.asarray(values).tolist() for name, values in scheduler.run(plan, inputs).items()}


def test_a_round_ends_where_an_exit_stands_and_is_not_counted(device):
    p = scheduler.Program()
    first, second, steps = p.input("first", (), "int64"), p.input("second", (), "int64"), p.copy(np.zeros(3))
    with p.loop(40) as loop:
        steps[0] += 1
        loop.exit_if(loop.index >= first)
        steps[1] += 1
        loop.exit_if(loop.index >= second)
        steps[2] += 1
    p.output("steps", steps)
    p.output("rounds", loop.count)
    plan = device.compile(p)
    for first, second, steps, rounds in (
        (0, 0, [1, 0, 0], 0),
        (5, 2, [3, 3, 2], 2),
        (99, 99, [40, 40, 40], 40),
        (39, 99, [40, 39, 39], 39),
        (17, 17, [18, 17, 17], 17),
    ):
        assert results_of(plan, first=first, second=second) == {"steps": steps, "rounds": rounds}


def test_a_loop_ends_long_before_its_limit_and_until_still_counts_its_round(device):
    p = scheduler.Program()
    x, least = p.copy(1.0), p.input("least", (), "float64")
    with p.loop(10**12) as loop:
        loop.until(x, below=0.01)
        x *= 0.5
        loop.exit_if(x < least)
    p.output("rounds", loop.count)
    plan = device.compile(p)
    assert [results_of(plan, least=least)["rounds"] for least in (0.1, 0.0, 0.1)] == [3, 7, 3]


@pytest.mark.parametrize("depth", [0, 1, 2])
def test_an_exit_leaves_its_own_loop_and_all_inside_it(device, depth):
    p = scheduler.Program()
    stop_at, steps = p.input("stop_at", (), "int64"), p.copy(np.zeros(4, np.int64))
    with p.loop(3) as outer:
        with p.loop(3) as middle:
            middle.exit_if(np.equal(outer.index, 0))  # Before the other exit has ever been tested.
            with p.loop(3) as inner:
                steps[0] += 1
                (outer, middle, inner)[depth].exit_if(np.equal(steps[0], stop_at))
                steps[1] += 1
            steps[2] += 1
        steps[3] += 1
    p.output("steps", steps)
    plan = device.compile(p)

    def expected(stop_at):
        steps = [0] * 4
        for i in range(3):
            for _ in range(3 * bool(i)):
                has_left = False
                for _ in range(3):
                    steps[0] += 1
                    if has_left := steps[0] == stop_at:
                        break
                    steps[1] += 1
                if has_left and depth == 0:
                    return steps
                if has_left and depth == 1:
                    break
                steps[2] += 1
            steps[3] += 1
        return steps

    for stop_at in (1, 5, 9, 18, 99):
        assert results_of(plan, stop_at=stop_at)["steps"] == expected(stop_at)


def test_an_exit_in_a_loop_that_is_empty_or_fails_to_build_does_nothing():
    p = scheduler.Program()
    x = p.copy(0.0)
    with p.loop(3) as outer:
        x += 1
        with p.loop(0):
            outer.exit_if(x > 0)
        with pytest.raises(ZeroDivisionError), p.loop(2), p.loop(2):  # noqa: PT012
            outer.exit_if(x > 0)
            raise ZeroDivisionError
        x += 10
    p.output("x", x)
    assert results_of(scheduler.compile(p)) == {"x": 33}


def test_what_an_exit_skips_cannot_meet_a_bad_index(device):
    p = scheduler.Program()
    table, total = p.input("table", (4,), "float64"), p.state("total", np.array(0.0))
    with p.loop(40) as loop:
        loop.exit_if(2 * loop.index >= p.input("limit", (), "int64"))
        total += table[2 * loop.index]
    plan = device.compile(p)
    scheduler.run(plan, {"table": np.arange(1.0, 5), "limit": 4})
    plan.synchronize()
    with pytest.raises(ValueError, match="index 4"):  # noqa: PT012
        scheduler.run(plan, {"table": np.arange(1.0, 5), "limit": 5})
        plan.synchronize()
    assert float(plan.state["total"]) == 8


@pytest.mark.parametrize(
    ("condition", "error", "message"),
    [
        (lambda x: x[0], TypeError, "is float64, but must be bool"),
        (lambda x: x > 0, ValueError, "must have one element; use np.any"),
        (lambda x: x[0] == x[1], TypeError, "np.equal"),
        (lambda x: np.array(True), TypeError, "must be a view of this program"),
        (lambda x: scheduler.Program().input("c", (), bool), ValueError, "another program"),
    ],
)
def test_a_wrong_condition_is_refused(condition, error, message):
    p = scheduler.Program()
    x = p.input("x", (2,), "float64")
    with p.loop(3) as loop, pytest.raises(error, match=f"^exit_if: .*{message}"):
        loop.exit_if(condition(x))


def test_an_exit_must_be_inside_its_loop():
    p = scheduler.Program()
    condition = p.input("c", (), bool)
    with p.loop(3) as loop:
        pass
    with p.loop(3), pytest.raises(ValueError, match="its loop has ended"):
        loop.exit_if(condition)


def filled_by_rounds(p, is_before, is_indexed, exits, read):
    """An inner loop writes part or all of a row of the table, before or after its exit."""
    table, total = p.buffer((3, 3), "float64"), p.copy(0.0)
    table[0] = 1
    with p.loop(2) as outer:
        with p.loop(3) as inner:
            row = table[1:][outer.index]
            for step in ("write", "exit") if is_before else ("exit", "write"):
                if step == "write":
                    row[inner.index if is_indexed else ...] = 2
                elif exits:
                    inner.exit_if(total > 100)
            if read == "at once":
                total += row[inner.index]
        if read == "in the same round":
            total += table[1:][outer.index].sum()
        if read == "in the next round":
            total += table[outer.index].sum()
    p.output("total", total + table.sum() if read == "afterwards" else total)


@pytest.mark.parametrize("read", ["at once", "in the same round", "in the next round", "afterwards"])
def test_what_an_exit_may_leave_unwritten_cannot_be_read(read):
    for is_before, is_indexed, exits in itertools.product((False, True), repeat=3):
        p = scheduler.Program()
        filled_by_rounds(p, is_before, is_indexed, exits, read)
        if not exits or read == "at once" or (is_before and not is_indexed):
            assert results_of(scheduler.compile(p))["total"] == Interpreter(p).run({})["total"]
        else:
            with pytest.raises(ValueError, match="never written, since `exit_if` may end the loop"):
                scheduler.compile(p)


def test_an_output_must_be_written_before_the_first_exit():
    p = scheduler.Program()
    x, y = p.input("x", (), "float64"), p.buffer((), "float64")
    with p.loop(3) as loop:
        loop.exit_if(x > 0)
        y[...] = x
    p.output("y", y)
    with pytest.raises(ValueError, match="output 'y' is never written, since `exit_if` may end"):
        scheduler.compile(p)


def test_plans_with_exits_are_saved_converted_and_held_to_a_budget():
    for made, expected, tolerance in well_behaved_programs(generators(8), exits=True):
        plan = scheduler.compile(scheduler.Converter(made.p).convert(), disable="merge")
        try:
            plan = scheduler.compile(made.p, disable="merge", memory_budget=plan.memory.total - 1)
        except ValueError as error:
            assert "budget" in str(error)  # noqa: PT017
        assert_agree(outcome(pickle.loads(pickle.dumps(plan)), made.inputs), expected, tolerance)


def training_loop(rng):
    """Spelled attention, a loss in chunks, their gradients and an update, with an exit at a random place."""
    p = scheduler.Program()
    weights = [p.state(f"w{n}", rng.standard_normal((8, 8)) / 3) for n in range(4)]
    x, labels = p.constant(rng.standard_normal((2, 12, 8))), p.constant(rng.integers(8, size=24))
    kept = [p.copy(np.zeros(shape)) for shape in ((2, 12, 8), (), (8, 8))]
    with p.loop(3) as loop:
        is_time = np.equal(loop.index, pick(rng, 0, 1, 1))
        q, k, v = (x @ w for w in weights[:3])
        p.matmul(p.softmax(q @ k.transpose(0, 2, 1)), v, out=kept[0])
        kept[1][...] = loss = p.cross_entropy(p.relu(kept[0]).reshape(24, 8) @ weights[3], labels)
        gradients = p.gradients(loss, weights)
        kept[2][...] = gradients[2]
        for w, gradient in zip(weights, gradients, strict=True):
            w -= 0.1 * gradient
        loop.exit_if(is_time)
        commands = p._editor.commands
        first = next(at for at, each in enumerate(commands) if each.out.buffer is is_time.buffer)
        commands.insert(rng.integers(first + 1, len(commands)), commands.pop())
    for number, view in enumerate(kept):
        p.output(f"y{number}", view)
    return p


def test_a_training_step_may_be_left_anywhere(device, monkeypatch):
    for name in ("_LEAST_ROWS", "_LEAST_BYTES"):
        monkeypatch.setattr(f"scheduler.passes.chunk.rewriting.{name}", 1)
    ops = set()
    for rng in generators(device.share(10)):
        p = training_loop(rng)
        plan, reference = device.compile(p), Interpreter(p)
        expected = reference.run({}) | reference.named("state")
        assert_agree(
            {name: np.array(a) for name, a in {**scheduler.run(plan), **plan.state}.items()}, expected, 1e-10
        )
        ops.update(command.op for command in plan.commands)
    assert {"attention", "attention_backward"} <= ops


@pytest.mark.parametrize("dtype", ["float16", "bfloat16"])
def test_a_converted_loop_still_compares_with_a_tiny_number(dtype):
    p = scheduler.Program()
    x, w = p.copy(p.input("x", (4, 4), "float32")), p.constant(np.eye(4, dtype=np.float32) / 2)
    with p.loop(100) as loop:
        loop.exit_if(np.linalg.norm(x @ w) ** 2 < 1e-8)
        x[...] = x @ w
    p.output("rounds", loop.count)
    converted, inputs = scheduler.convert(p, dtype), {"x": np.ones((4, 4), np.float32)}
    assert results_of(scheduler.compile(converted), **inputs) == {"rounds": 15}
    assert scheduler.compare(p, converted, inputs).first_overflow is None


def test_an_exit_is_explained_and_profiled(device):
    p = scheduler.Program()
    x = p.state("x", np.ones(4))
    with p.loop(30) as loop:
        loop.exit_if(x[0] > 100)
        x *= 2
    plan = device.compile(p)
    assert "= exit_if(" in plan.explain()
    is_timed = {
        command.op: seconds > 0 for command, seconds in zip(plan.commands, plan.profile(), strict=True)
    }
    assert is_timed == {"loop": False, "gt": True, "exit_if": False, "mul": True, "end_loop": False}


def test_a_round_makes_the_same_passes_over_memory_as_with_until(device):
    def passes(has_exit):
        p, A = scheduler.Program(), pk.SparseMatrix(laplacian(30))
        b = p.input("b", (900,), "float64")
        x, r, d, square = np.zeros_like(b), b.copy(), b.copy(), b @ b
        with p.loop(1000) as loop:
            loop.exit_if(square < 1e-9) if has_exit else loop.until(square, below=1e-9)
            q = A @ d
            alpha = square / (d @ q)
            r -= alpha * q
            new_square = r @ r
            x += alpha * d
            d[...] = r + new_square / square * d
            square[...] = new_square
        p.output("x", x)
        plan = device.compile(p)
        large = (each for each in plan.commands if each.scope and max(v.size for v in each.views) > 1)
        return [(each.op, len(each.outs), bool(each.staging)) for each in large]

    assert passes(has_exit=True) == passes(has_exit=False)
    # On the CPU the product forms `d @ q` too.
    assert len(passes(has_exit=True)) == (3 if device.device == "cpu" else 4)
