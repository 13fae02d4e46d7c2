"""`view[loop.index]`, against the same code run by NumPy in Python's own loop."""

import copy
import pickle
from contextlib import suppress

import numpy as np
import pytest

import pykernels as pk
import scheduler
from pykernels._internal import on_host
from tests.support.arrays import generators, pick
from tests.support.backends import Cpu
from tests.support.plans import normal, ops, program_with


def run_both(device, body, rounds, *shapes, **options):
    """`body(index, *arrays)` works in place, on views and on arrays alike."""
    arrays = [normal(*shape, seed=seed) for seed, shape in enumerate(shapes)]
    p = scheduler.Program()
    views = [p.state(str(number), array) for number, array in enumerate(arrays)]
    with p.loop(rounds) as loop:
        body(loop.index, *views)
    for index in range(rounds):
        body(index, *arrays)
    plan = pickle.loads(pickle.dumps(device.compile(p, **options)))
    scheduler.run(plan)
    for number, array in enumerate(arrays):
        np.testing.assert_allclose(np.array(plan.state[str(number)]), array, rtol=1e-12)
    return plan


def recurrence(i, a, b):
    a[1:][i] = a[i] * 0.5 + b[i]


def columns_and_parts(i, a, b):
    a[:, i] += b[::-1][i][1:5]
    a[2, i] = b[..., None, i].reshape(-1)[0]


def through_reshapes(i, a, b):
    a[i].reshape(-1)[...] = b[i].T.reshape(2, 3).reshape(-1)
    b[i].reshape(-1)[1:4] *= a[i].T.reshape(-1)[2:5]


def onto_itself(i, a, b):
    a[i] = a[0][::-1]
    b[i] = b[::-1][i]
    b[i][0] = 7


def with_a_product(i, a, b):
    b[...] = a[i] @ b


@pytest.mark.parametrize("optimize", [True, False])
@pytest.mark.parametrize(
    ("body", "shapes"),
    [
        (recurrence, [(5, 3), (9, 3)]),
        (recurrence, [(5,), (4,)]),
        (recurrence, [(5, 0), (4, 0)]),
        (recurrence, [(5, 9001), (4, 1)]),
        (columns_and_parts, [(4, 4), (5, 6)]),
        (through_reshapes, [(4, 2, 3), (4, 2, 3)]),
        (onto_itself, [(4, 4), (4, 2)]),
        (with_a_product, [(4, 3, 3), (3, 2)]),
    ],
)
def test_reads_and_writes_follow_the_round(device, body, shapes, optimize):
    plan = run_both(device, body, 4, *shapes, optimize=optimize)
    assert "table copied" not in plan.explain()


@pytest.mark.parametrize("part", [np.s_[:], np.s_[1:4]])
def test_a_write_through_any_reshape_reaches_the_table(device, part):
    p, table = program_with(donate=["a"], a=np.zeros((4, 2, 3)))
    with p.loop(4) as loop:
        table[loop.index].T.reshape(-1)[part] += np.arange(6.0)[part]
    p.output("y", table)
    expected = np.zeros(6)
    expected[part] = np.arange(6)[part]
    y = scheduler.run(device.compile(p), {"a": np.zeros((4, 2, 3))})["y"]
    np.testing.assert_array_equal(y, [expected.reshape(3, 2).T] * 4)


def test_a_reshape_that_needs_a_copy_is_of_one_round():
    plan = run_both(Cpu(), lambda i, a, b: b.__iadd__(a[i].T.reshape(-1)), 500, (500, 2, 3), (6,))
    assert plan.memory.arena < 1024


@pytest.mark.parametrize("dtype", ["bool", "float16", "int32", "complex128"])
def test_nested_loops_fill_a_table_in_any_order_of_axes(device, dtype):
    x = (normal(3, 5, 2) > 0).astype(dtype)
    p, view = program_with(x=x)
    y = p.buffer((2, 5, 3), dtype)
    with p.loop(3) as outer, p.loop(2) as inner:
        y[inner.index, :, outer.index] = view[outer.index][:, inner.index]
    p.output("y", y)
    np.testing.assert_array_equal(scheduler.run(device.compile(p), {"x": x})["y"], x.T, strict=True)


def test_beta_adds_onto_this_rounds_part_and_the_index_is_a_number(device):
    a, w = normal(3, 4, 2), normal(2, 2)
    p, view = program_with(donate=["a"], a=a)
    with p.loop(3) as loop:
        p.matmul(view[loop.index], w, view[loop.index], beta=2)
        view[loop.index] += p.cast(loop.index, "float64")
    p.output("y", view)
    y = scheduler.run(device.compile(p), {"a": a.copy()})["y"]
    np.testing.assert_allclose(y, a @ w + 2 * a + np.arange(3)[:, None, None])


def history_program(fills):
    p, x = program_with(x=np.array([3.0, 2, 1, 0, 5]))
    history = p.buffer(5, "float64")
    if fills:
        p.fill(history, -1)
    with p.loop(5) as loop:
        history[loop.index] = 2 * x[loop.index]
        loop.until(history[loop.index], below=3)
    p.output("history", history)
    return p


def test_until_leaves_the_later_parts_alone(device):
    plan = device.compile(history_program(fills=True))
    for _ in range(3):
        assert scheduler.run(plan, {"x": np.array([3.0, 2, 1, 0, 5])})["history"].tolist() == [
            6,
            4,
            2,
            -1,
            -1,
        ]
    with pytest.raises(ValueError, match="`until` may end the loop that writes it; fill it first"):
        device.compile(history_program(fills=False))


def test_unwritten_parts_are_found_as_a_run_in_numpy_finds_them():
    outcomes = []
    for rng in generators(400):
        p, known = scheduler.Program(), np.zeros((6, 6), bool)
        table, total = p.buffer((6, 6), "float64"), p.fill(p.buffer((), "float64"), 0)
        start = pick(rng, np.s_[0], np.s_[:, 0], np.s_[:2], np.s_[3:], np.s_[:0])
        table[start], known[start] = 1, True
        frames = [
            lambda a: a,
            lambda a: a[1:],
            lambda a: a[::-1],
            lambda a: a.T,
            lambda a: a[:, 1:],
            lambda a: a[2:],
        ]
        steps = [
            (pick(rng, *frames), rng.random() < 0.5, rng.random() < 0.3) for _ in range(rng.integers(1, 4))
        ]
        final = pick(rng, np.s_[:0], np.s_[:4, :4], np.s_[1:3])
        with p.loop(4) as loop:
            for frame, writes, is_nested in steps:
                with p.loop(4 if is_nested else 1) as inner:
                    key = (loop.index, inner.index) if is_nested else loop.index
                    p.fill(frame(table)[key], 1) if writes else p.add(
                        total, p.sum(frame(table)[key]), out=total
                    )
        p.output("total", total + p.sum(table[final]))

        reads = []
        for index in range(4):
            for frame, writes, is_nested in steps:
                part = frame(known)[index, : 4 if is_nested else None]
                part.fill(True) if writes else reads.extend(part)
        reads.extend(known[final].ravel())
        found = None
        with suppress(ValueError):
            found = scheduler.run(scheduler.compile(p))["total"]
        assert found == (len(reads) if all(reads) else None)
        outcomes.append(all(reads))
    assert 50 < sum(outcomes) < len(outcomes) - 50


def test_a_training_step_takes_its_batch_by_the_index(device):
    batches, w = normal(3, 4, 2), normal(3, 2)
    p, x = program_with(x=batches)
    weights, slopes = p.state("w", w), p.buffer(batches.shape, "float64")
    with p.loop(3) as loop:
        y = x[loop.index] @ weights[loop.index]
        dw, dx = p.gradients(p.dot(y, y), [weights, x[loop.index]])
        weights -= 0.1 * dw
        slopes[loop.index] = dx
    p.output("dx", slopes)
    plan = device.compile(p)
    dx, y = scheduler.run(plan, {"x": batches})["dx"], np.einsum("rnc,rc->rn", batches, w)
    np.testing.assert_allclose(dx, 2 * y[:, :, None] * w[:, None])
    np.testing.assert_allclose(np.array(plan.state["w"]), w - 0.2 * np.einsum("rnc,rn->rc", batches, y))


@pytest.mark.parametrize("uses_a_part", [False, True])
def test_a_gradient_in_one_round_of_a_table(uses_a_part):
    p, start = scheduler.Program(), normal(300, 4)
    table = p.state("table", start)
    with p.loop(300) as loop:
        row = table[loop.index]
        (slope,) = p.gradients(p.sum(row * row) + (row[0] if uses_a_part else 0), [row])
        row -= 0.25 * slope
    plan = scheduler.compile(p)
    scheduler.run(plan)
    np.testing.assert_allclose(plan.state["table"], start / 2 - [0.25 * uses_a_part, 0, 0, 0])
    assert uses_a_part or plan.memory.arena < start.nbytes / 4


def test_until_sees_the_index_of_the_round_that_has_ended():
    p = scheduler.Program()
    with p.loop(4) as loop:
        loop.until(loop.index, below=1)
    p.output("rounds", loop.count)
    assert scheduler.run(scheduler.compile(p))["rounds"] == 1


def test_a_gradient_passes_through_a_write():
    p, x = program_with(x=normal(3))
    slopes = p.buffer((3, 3), "float64")
    with p.loop(3) as loop:
        y = p.copy(x)
        y[loop.index] = 5 * x[0]
        (slopes[loop.index],) = p.gradients(p.sum(y), [x])
    p.output("slopes", slopes)
    found = scheduler.run(scheduler.compile(copy.deepcopy(p)), {"x": normal(3)})["slopes"]
    assert found.tolist() == [[5, 1, 1], [6, 0, 1], [6, 1, 0]]


@pytest.mark.parametrize(
    ("mistake", "error", "message"),
    [
        (lambda p, a, loop: a[1:][loop.index], ValueError, "3 rounds, but that axis of a has only 2"),
        (lambda p, a, loop: a[loop.index, loop.index], ValueError, "each loop once"),
        (lambda p, a, loop: a[loop.index :], TypeError, r"view\[1:\]\[loop.index\]"),
        (lambda p, a, loop: a[: loop.index], TypeError, "whole index"),
        (lambda p, a, loop: np.ones(3)[loop.index], TypeError, "p.constant"),
        (lambda p, a, loop: a[0, 0, loop.index], IndexError, r"\(0, 0, loop.index\) is for more axes"),
        (lambda p, a, loop: [1, 2, 3][loop.index], TypeError, "p.constant"),
        (lambda p, a, loop: p.fill(a[loop.index], 0), ValueError, "never written"),
        (lambda p, a, loop: p.fill(loop.count, 9), ValueError, "only that loop may write"),
        (lambda p, a, loop: p.fill(loop.index.reshape(1), 9), ValueError, "only that loop may write"),
        (lambda p, a, loop: p.output("y", a[loop.index]), ValueError, "outside its loop"),
        (
            lambda p, a, loop: p._emit("read_round", (a[1:], loop.count), None, None),
            ValueError,
            "an axis for each",
        ),
        (
            lambda p, a, loop: p._emit("read_round", (a, p.copy(loop.count)), None, None),
            ValueError,
            "an axis for each",
        ),
    ],
)
def test_mistakes(mistake, error, message):
    p, a = program_with(a=normal(3, 3))
    with p.loop(3) as loop, pytest.raises(error, match=message):
        mistake(p, a, loop)


def test_the_index_may_be_computed_with_or_stand_beside_arrays(device):
    def step(i, a, ring, picks, seen):
        ring[i % 2] += a[i + 1]
        seen[i] = a[i, picks[i]] + a[picks[i], :, i].T[0] * (i > 0)
        a[i, picks[i]] = ring[(i + 1) % 2, 0, 0]

    arrays = {
        "a": normal(4, 4, 3),
        "ring": normal(2, 4, 3),
        "picks": np.array([[0, 3, 1], [2, -1, 0], [1, 0, 2]]),
    }
    arrays["seen"] = np.zeros((3, 3, 3))
    p = scheduler.Program()
    views = [p.state(*item) for item in arrays.items()]
    with p.loop(3) as loop:
        step(loop.index, *views)
    plan = device.compile(p)
    scheduler.run(plan)
    for i in range(3):
        step(i, *arrays.values())
    for name, expected in arrays.items():
        np.testing.assert_allclose(on_host("test", name, plan.state[name]), expected, rtol=1e-12)


def test_the_index_ends_with_its_loop():
    p, a = program_with(a=normal(3, 3))
    with p.loop(3) as loop:
        row = a[loop.index]
    for view in (row, loop.index):
        with pytest.raises(ValueError, match=r"outside its loop.*out="):
            p.copy(view)
        with p.loop(3), pytest.raises(ValueError, match="outside its loop"):
            p.copy(view)


def powers(A, rounds):
    p, x = program_with(x=normal(A.shape[0]))
    v = p.copy(x)
    with p.loop(rounds):
        p.spmv(A, v, out=v, alpha=0.5, beta=0.5)
    p.output("v", v)
    return p


@pytest.mark.parametrize(
    ("options", "rounds", "disable", "on_cpu", "on_gpu"),
    [
        ({}, 1000, (), True, False),
        ({}, 999, (), False, False),
        ({}, 1000, "specialize", False, False),
        ({"specialize": False}, 1000, (), False, False),
        ({"threshold": 3}, 2, (), True, True),
    ],
)
def test_which_loops_get_generated_code_also_once_saved(device, options, rounds, disable, on_cpu, on_gpu):
    dense = np.abs(normal(6, 6)) * (normal(6, 6, seed=1) > 0) / 3
    plan = device.compile(powers(pk.SparseMatrix(dense, **options), rounds), disable=disable)
    expected = np.linalg.matrix_power((dense + np.eye(6)) / 2, rounds) @ normal(6)
    for each in (plan, pickle.loads(pickle.dumps(plan))):
        kernel = each._compiled.assembly.kernels[ops(each).index("spmv")]
        assert ("generated" in kernel) == (on_cpu if device.device == "cpu" else on_gpu)
        for _ in range(2):
            np.testing.assert_allclose(scheduler.run(each, {"x": normal(6)})["v"], expected, rtol=1e-9)
