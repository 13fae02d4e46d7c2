"""Gradients through loops, against PyTorch's through Python's loops."""

import pickle

import numpy as np
import pytest
import torch

import scheduler
from scheduler.ops.composed.recurrent import lstm_cell
from tests.support.plans import checked_plan, normal, program_with

INSIDE = np.s_[1:-1, 1:-1]
FIELD = {"c": 0.5 + 0.1 * normal(24, 25), "start": normal(24, 25, seed=1)}
FIELD_BYTES = FIELD["c"].nbytes


def with_gradients(build, inputs):
    p, *views = program_with(**inputs)
    y = build(p, *views)
    for name, view in zip(["y", *inputs], [y, *p.gradients(y, views)], strict=True):
        p.output(name, view)
    return p


def pytorchs(function, inputs):
    tensors = [torch.tensor(array, requires_grad=True) for array in inputs.values()]
    y = function(*tensors)
    found = [y.detach(), *torch.autograd.grad(y, tensors, materialize_grads=True)]
    return {name: each.numpy() for name, each in zip(["y", *inputs], found, strict=True)}


def assert_gives(plan, inputs, expected, tolerance=1e-9):
    found = scheduler.run(plan, inputs)
    for name, values in expected.items():
        np.testing.assert_allclose(found[name], values, atol=tolerance * np.abs(values).max(), err_msg=name)


def laplacian(u):
    return u[:-2, 1:-1] + u[2:, 1:-1] + u[1:-1, :-2] + u[1:-1, 2:] - 4 * u[INSIDE]


def wave(p, c, start, steps, last=None):
    u, before, stiffness = start.copy(), start.copy(), c * c
    with p.loop(steps) as loop:
        after = 2 * u[INSIDE] - before[INSIDE] + stiffness[INSIDE] * laplacian(u) / 2
        before[...] = u
        if last is not None:
            loop.exit_if(loop.index >= last)
        u[INSIDE] = after
    return np.sum(u * before)


def wave_program(steps, **options):
    return with_gradients(lambda *views: wave(*views, steps, **options), FIELD)


def pytorchs_wave(steps, exits=False):
    def function(c, u):
        before = u
        for _ in range(steps):
            after = u.clone()
            after[INSIDE] = 2 * u[INSIDE] - before[INSIDE] + (c * c)[INSIDE] * laplacian(u) / 2
            before, u = u, after
        return torch.sum(u * (u if exits else before))

    return pytorchs(function, FIELD)


SEQUENCE = {"x": normal(7, 2, 3), "w_ih": normal(16, 3), "w_hh": normal(16, 4), "bias": normal(16)}


def lstm(p, x, w_ih, w_hh, bias):
    h, c = (p.fill(p.buffer((2, 4), x.dtype), 0) for _ in range(2))
    shown = p.buffer((7, 2, 4), x.dtype)
    with p.loop(7) as loop:
        h[...], c[...] = lstm_cell(x[loop.index], h, c, w_ih, w_hh, bias)
        shown[loop.index] = h
    return np.sum(shown * shown)


def pytorchs_lstm(x, w_ih, w_hh, bias):
    state, total = (torch.zeros(2, 4, dtype=x.dtype),) * 2, 0
    for row in x:
        state = torch.lstm_cell(row, state, w_ih, w_hh, bias, 0 * bias)
        total = total + torch.sum(state[0] ** 2)
    return total


def test_a_recurrent_layer(device):
    assert_gives(device.compile(with_gradients(lstm, SEQUENCE)), SEQUENCE, pytorchs(pytorchs_lstm, SEQUENCE))


def test_a_wave_in_generated_code(device):
    plan = device.compile(wave_program(67))
    assert_gives(plan, FIELD, pytorchs_wave(67))
    if device.device == "cpu":  # Its kernels use the tape where it lies, and the adjoint is one gather.
        passes = [each for each in plan.commands if each.scope and each.out.size > 1]
        assert [each.op for each in passes] == ["staged", "copy", "copy", "staged", "staged"]


def test_only_what_is_needed_is_saved_and_more_rounds_add_no_commands():
    short, long = (scheduler.compile(wave_program(steps), disable="stage") for steps in (10, 10**6))
    assert len(short.commands) == len(long.commands)
    assert long.memory.total == pytest.approx(10**6 * 22 * 23 * 8, rel=1e-4)
    p, c, start = program_with(**FIELD)
    p.output("g", p.gradients(wave(p, c, start, 10**6), [start])[0])  # The wave is linear in its start.
    assert scheduler.compile(p, disable="stage").memory.total < 10 * FIELD_BYTES


def test_the_commands_before_an_exit_count(device):
    assert_gives(device.compile(wave_program(9, last=4)), FIELD, pytorchs_wave(4, exits=True))
    assert_gives(device.compile(wave_program(9, last=0)), FIELD, pytorchs_wave(0, exits=True))


@pytest.mark.parametrize("ending", ["until", "exit_if"])
def test_a_square_root_that_ends_when_it_has_converged(device, ending):
    p, a = program_with(a=np.array(2.0))
    root = a.copy()
    with p.loop(100) as loop:
        step = (root - a / root) / 2
        loop.until(abs(step), below=1e-13) if ending == "until" else loop.exit_if(abs(step) < 1e-13)
        root -= step
    (slope,) = p.gradients(root, [a])
    p.output("slope", slope)
    p.output("curvature", p.gradients(slope, [a])[0])
    plan = device.compile(p)
    for value in (2.0, 1e6):
        assert_gives(plan, {"a": value}, {"slope": value**-0.5 / 2, "curvature": -(value**-1.5) / 4})


def test_a_norm_of_zero_that_ends_a_loop_gives_no_nan():
    p, b = program_with(b=np.array([3.0, 4]))
    x, residual = p.copy(np.zeros(2)), b.copy()
    with p.loop(5) as loop:
        residual[...] = b - x
        norm = np.sqrt(np.sum(residual * residual))
        loop.exit_if(norm < 1e-9)
        x += residual / norm * norm
    p.output("g", p.gradients(np.sum(x * x), [b])[0])
    assert_gives(scheduler.compile(p), {"b": np.array([3.0, 4])}, {"g": np.array([6.0, 8])})


def used_only_after_the_exit(p, b):
    x, r = np.zeros_like(b), b.copy()
    with p.loop(10) as loop:
        alpha = (r @ r) / (r @ (2 * r))
        s = r - alpha * 2 * r
        length = np.sqrt(s @ s)
        x += alpha * r
        loop.exit_if(length < 1e-9)
        r[...] = s / length
    return x @ x


def checked_in_the_next_round(p, b):
    x, length = np.zeros_like(b), np.sqrt(b @ b)
    with p.loop(9) as loop:
        loop.exit_if(length < 1e-9)
        x += 0.5 * length * ((b - 2 * x) / length)
        length[...] = np.sqrt(np.sum((b - 2 * x) ** 2))
    return x @ x


def unused_for_two_rounds(p, b):
    x, first, second, pushed, W = (np.zeros_like(b), b / 4, b / 4, b.copy(), np.outer(b, b))
    with p.loop(2):
        x += first
        first[...] = second
        with p.loop(2):
            pushed[...] = ((pushed / (b - b))[None] @ W)[0]
        second[...] = np.sqrt(pushed)
    return x @ x


@pytest.mark.parametrize(
    "build", [used_only_after_the_exit, checked_in_the_next_round, unused_for_two_rounds]
)
def test_what_the_last_rounds_compute_in_vain_gives_no_nan(device, build):
    inputs = {"b": np.ones(4)}  # Each finds x = b / 2.
    assert_gives(device.compile(with_gradients(build, inputs)), inputs, {"y": 1.0, "b": np.full(4, 0.5)})


IDS = np.array([3, 0, 3, 7, 7, 1] * 5)


def step_by_computed_indices(U, X, E, ids, i, take, sin):
    U[i + 1] = sin((U[i - 1] + 1) * X[i + 1] + E[ids[i]]) + take(E, ids[i]) * take(U, ids[i])
    U[(i + 2) % 5, 1:] += X[i + 1, 1:] * X[i, 0]
    U[ids[i]] = X[i + 1, 0]


def test_computed_indices_cost_a_round_only_their_rows(device):
    def ours(p, start, X, E):
        U, ids = start.copy(), p.constant(IDS)
        with p.loop(len(IDS)) as loop:
            step_by_computed_indices(U, X, E, ids, loop.index, p.take_rows, np.sin)
        return np.sum(U * U)

    def theirs(start, X, E):
        U = start.clone()
        for i in range(len(IDS)):
            step_by_computed_indices(U, X, E, IDS, i, lambda table, row: table[row].clone(), torch.sin)
        return torch.sum(U * U)

    inputs = {name: 0.5 * normal(31, 3, seed=seed) for seed, name in enumerate(["start", "X", "E"])}
    plan = device.compile(with_gradients(ours, inputs))
    assert_gives(plan, inputs, pytorchs(theirs, inputs))
    whole = [each for each in plan.commands if each.scope and each.out.size >= 31 * 2]
    assert all(each.op in ("scatter", "write_round") or each.beta for each in whole)
    assert all(each.out.buffer in [view.buffer for view in each.reads] for each in whole)


def test_the_time_of_a_round(device):
    p = scheduler.Program()
    dt, total = p.constant(np.array(0.25)), p.copy(0.0)
    with p.loop(5) as loop:
        i = loop.index
        total += np.sin(1.5 + i * 0.1) + 0.3 * (i + 1) + i / 2 + dt * i
        assert (i * 2.0).dtype == np.int64
    p.output("total", total)
    i = np.arange(5)
    expected = np.sum(np.sin(1.5 + i * 0.1) + 0.3 * (i + 1) + i / 2 + 0.25 * i)
    assert_gives(device.compile(p), {}, {"total": expected})


def test_an_inner_loop_reads_a_table_that_the_outer_one_is_filling():
    def ours(p, x):
        table, total = p.buffer((3, 5), x.dtype), p.copy(np.ones(5))
        with p.loop(3) as outer:
            table[outer.index] = np.sin(x * total)
            with p.loop(40):
                total[...] = np.cos(total * table[outer.index])
        return np.sum(total)

    def theirs(x):
        total = torch.ones_like(x)
        for _ in range(3):
            row = torch.sin(x * total)
            for _ in range(40):
                total = torch.cos(total * row)
        return total.sum()

    inputs = {"x": normal(5)}
    assert_gives(scheduler.compile(with_gradients(ours, inputs)), inputs, pytorchs(theirs, inputs))


@pytest.mark.parametrize("budget", [None, "40KiB"])
def test_dropout_keeps_each_rounds_mask(device, budget):
    """The result is linear in x, so it is the gradient times x if both passes drop the same."""
    inputs = {"x": 1 + normal(1, 1, 8, 16), "keys": normal(1, 1, 8, 4)}
    p, x, keys = program_with(**inputs)
    h, scale = x.copy(), p.copy(1.0)
    with p.loop(47):
        h[...] = p.attention(keys * scale, keys, h, dropout=0.2)
        scale *= 1.01
    p.output("y", y := np.sum(h))
    p.output("g", p.gradients(y, [x])[0])
    plan = device.compile(p, memory_budget=budget, disable="stage")
    assert ("keeps a checkpoint" in plan.explain()) == bool(budget)
    first, second = (scheduler.run(plan, inputs) for _ in range(2))
    assert first["y"] != second["y"]
    for found in first, second:
        assert np.sum(found["g"] * inputs["x"]) == pytest.approx(found["y"])


def test_a_step_of_descent_through_a_loop_may_itself_be_in_a_loop():
    def descended(repeat, **options):
        p, start = program_with(start=FIELD["start"])
        c = p.state("c", FIELD["c"])
        repeat(p, lambda: p.add(c, p.gradients(wave(p, c, start, 30), [c])[0], alpha=-1e-5, out=c))
        return checked_plan(p, {"start": FIELD["start"]}, disable="stage", **options).state["c"]

    def in_a_loop(p, step):
        with p.loop(2):
            step()

    expected = descended(lambda p, step: [step(), step()])
    np.testing.assert_allclose(descended(in_a_loop, memory_budget=30 * FIELD_BYTES), expected)


def test_a_view_that_the_loop_overwrites():
    p, x = program_with(x=normal(3))
    h, total = x.copy(), p.copy(0.0)
    with p.loop(3):
        total += np.sum(h)
        h *= 2
    before = len(p._editor.commands)
    with pytest.raises(ValueError, match=r"the loop at .*test_loop_gradients\.py.* work on a copy"):
        p.gradients(total, [h])
    assert len(p._editor.commands) == before
    p.output("last", p.gradients(np.sum(h * h), [h])[0])
    assert_gives(scheduler.compile(p), {"x": normal(3)}, {"last": 16 * normal(3)})


def test_loops_too_deep_for_a_tape_are_refused():
    p, x = program_with(x=normal(3))
    h = x.copy()
    with p.loop(2), p.loop(2), p.loop(2), p.loop(2), p.loop(2):
        np.sin(h, out=h)
    y, before = np.sum(h), list(p._editor.commands)
    with pytest.raises(ValueError, match="5 nested loops, but the most is 4"):
        p.gradients(y, [x])
    assert p._editor.commands == before
    assert not p._editor.scope


def test_a_backward_index_stays_inside_its_table(device):
    p, table = program_with(table=np.arange(3.0))
    editor, total, found = p._editor, p.input("total", (), "int64"), p.buffer((2,), "float64")
    with p.loop(2) as loop:
        index = editor.emit("count_down", (loop.count, total), rounds=3)
        found[loop.index] = editor.emit("read_round", (table, index))
        with pytest.raises(ValueError, match="count of a loop"):
            index += 1
        with pytest.raises(ValueError, match="the table needs an axis"):
            editor.emit("read_round", (table[1:], index))
    p.output("found", found)
    plan = device.compile(p)
    for given, expected in ((2, [1, 0]), (-5, [0, 0]), (10**12, [2, 2])):
        assert scheduler.run(plan, {"table": np.arange(3.0), "total": given})["found"].tolist() == expected


@pytest.mark.parametrize("dtype", ["float16", "bfloat16"])
def test_a_training_step_converts_to_16_bits(dtype):
    inputs = {name: (array / 2).astype(np.float32) for name, array in SEQUENCE.items()}
    expected = pytorchs(pytorchs_lstm, inputs)
    p, x = program_with(x=inputs["x"])
    weights = [p.state(name, inputs[name]) for name in ("w_ih", "w_hh", "bias")]
    for weight, gradient in zip(weights, p.gradients(lstm(p, x, *weights), weights), strict=True):
        weight -= gradient
    narrow = scheduler.convert(p, dtype)
    plan = pickle.loads(pickle.dumps(scheduler.compile(narrow)))
    assert any(view.dtype.name == dtype for each in plan.commands if each.scope for view in each.inputs)
    scheduler.run(plan, {"x": inputs["x"]})
    for name in ("w_ih", "w_hh", "bias"):
        moved = inputs[name] - plan.state[name]
        np.testing.assert_allclose(moved, expected[name], atol=0.03 * np.abs(expected[name]).max())
    assert max(row.error for row in scheduler.compare(p, narrow, {"x": inputs["x"]})) < 0.2


def test_a_16_bit_gradient_is_added_up_in_float32():
    p, x = program_with(x=np.ones(2, np.float16))
    total = p.copy(np.zeros(2, np.float16))
    with p.loop(4096):
        total += x
    p.output("g", p.gradients(np.sum(total), [x])[0])
    assert_gives(scheduler.compile(p, disable="stage"), {"x": np.ones(2, np.float16)}, {"g": 4096})


# Under a budget.


@pytest.mark.parametrize(("steps", "last"), [(53, None), (53, 31)])
def test_checkpoints_meet_a_budget_and_survive_saving(device, steps, last):
    plan = device.compile(wave_program(steps, last=last), memory_budget=35 * FIELD_BYTES, disable="stage")
    assert plan.explain().count("keeps a checkpoint") == 1
    loaded = pickle.loads(pickle.dumps(plan))
    assert loaded.memory.total == plan.memory.total <= 35 * FIELD_BYTES
    assert_gives(loaded, FIELD, pytorchs_wave(last or steps, exits=last is not None))


def test_the_tables_of_segments_do_not_grow_with_the_rounds():
    plan = scheduler.compile(wave_program(10**10, last=5), memory_budget="200MB", disable="stage")
    assert (
        max(view.size for each in plan.commands for view in each.reads if view.dtype == np.int64) < 2 * 10**4
    )
    assert_gives(plan, FIELD, pytorchs_wave(5, exits=True))


def test_a_budget_that_fits_adds_no_checkpoints():
    plan = scheduler.compile(wave_program(101), memory_budget=120 * FIELD_BYTES, disable="stage")
    assert "checkpoint" not in plan.explain()


def test_the_least_budget_has_checkpoints_between_checkpoints():
    with pytest.raises(ValueError, match="is known to work") as refusal:
        scheduler.compile(wave_program(211), memory_budget=FIELD_BYTES, disable="stage")
    assert refusal.value.enough < 45 * FIELD_BYTES
    plan = scheduler.compile(wave_program(211), memory_budget=refusal.value.enough, disable="stage")
    assert_gives(plan, FIELD, pytorchs_wave(211))
    assert "it costs up to" in plan.explain()  # Its loops are counted in full.


def test_checkpoints_serve_two_gradients_of_nested_loops():
    p, c, start = program_with(**FIELD)
    scale, total = c.copy(), p.copy(0.0)
    with p.loop(3):
        total += wave(p, scale, start, 67)
        scale *= 0.9
    p.output("first", p.gradients(total, [c])[0])
    p.output("second", p.gradients(total * total, [c])[0])
    expected = scheduler.run(scheduler.compile(p, disable="stage"), FIELD)
    assert_gives(scheduler.compile(p, memory_budget=90 * FIELD_BYTES, disable="stage"), FIELD, expected)
