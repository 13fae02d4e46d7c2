import numpy as np
import pytest

import pykernels as pk
import scheduler
from scheduler.ir import emit
from tests.support import plans
from tests.support.plans import normal, ops, program_with, temporaries

X = {"x": normal(4, 4)}
OTHERS = ("simplify", "fuse", "reorder")


def checked_plan(p, inputs, disable=()):
    """Checks the program with all the passes too, but gives the plan in which merge has all the work."""
    disable = [disable] if isinstance(disable, str) else list(disable)
    plans.checked_plan(p, inputs, disable=disable)
    return plans.checked_plan(p, inputs, disable=[*disable, *OTHERS])


def test_a_chain_of_copies_and_in_place_ops_reaches_a_fixed_point():
    p, x = program_with(**X)
    y = x @ x
    for _ in range(10):
        y = p.tanh(p.copy(y))
    p.output("y", y)
    plan = checked_plan(p, X)
    assert ops(plan) == ["matmul"] + ["tanh"] * 10
    assert plan.memory.arena == 0


@pytest.mark.parametrize(
    ("disable", "copies"),
    [((), 0), ("merge.left", 1), ("merge.right", 1), ("merge.assignments", 2), ("merge", 2)],
)
def test_left_and_right_merges_can_be_turned_off_apart(disable, copies):
    p, x = program_with(**X)
    top = p.copy((x @ x)[:2])  # Only its target is whole.
    both = p.buffer((4, 4), "float64")
    p.copy(top @ x, out=both[:2])  # Only its source is whole.
    p.tanh(x[:2], out=both[2:])
    p.fill(p.buffer(1000, "float64"), 0)  # The peak is here, so merges elsewhere cannot raise it.
    p.output("y", both @ both)
    plan = checked_plan(p, X, disable=disable)
    assert (ops(plan).count("copy"), temporaries(plan)) == (copies, 3 + copies)


def test_in_place_merges_can_be_turned_off():
    p, x = program_with(**X)
    p.output("y", p.relu(p.copy(x @ x)))
    assert temporaries(checked_plan(p, X)) == 0
    assert temporaries(checked_plan(p, X, disable="merge.in_place")) == 1


def test_concatenation_is_free():
    p, x = program_with(**X)
    parts = [p.tanh(x), p.relu(x)]
    both = p.buffer((4, 8), "float64")
    both[:, :4], both[:, 4:] = parts
    p.output("y", both)
    assert ops(checked_plan(p, X)) == ["tanh", "relu"]


def test_a_late_zeroing_of_the_kept_buffer_comes_before_the_merged_value():
    p, x = program_with(**X)
    value = p.tanh(x)
    wide = p.fill(p.buffer((4, 8), "float64"), 0)
    wide[:, :4] = value
    p.output("y", wide)
    assert ops(checked_plan(p, X)) == ["fill", "tanh"]


def test_a_late_zeroing_stays_behind_an_earlier_write_that_it_erases():
    p, x = program_with(**X)
    wide, value = p.buffer((4, 8), "float64"), p.tanh(x)
    p.relu(x, out=wide[:, 4:])
    p.fill(wide, 0)
    wide[:, :4] = value
    p.output("y", wide)
    assert not scheduler.run(checked_plan(p, X), X)["y"][:, 4:].any()


def test_a_late_zeroing_of_the_dropped_buffer_does_not_erase_the_source():
    p, x = program_with(**X)
    value = x @ x
    target = p.fill(p.buffer((4, 4), "float64"), 0)
    p.relu(value, out=target)
    p.output("y", target @ x)
    assert ops(checked_plan(p, X)) == ["matmul", "relu", "matmul"]


@pytest.mark.parametrize("disable", ["merge.left", "merge.right"])
def test_a_zeroing_is_not_lost_with_the_dropped_buffer(disable):
    p, x = program_with(**X)
    mostly_zero = p.fill(p.buffer((4, 4), "float64"), 0)
    mostly_zero[0] = x[0]
    p.output("y", p.copy(mostly_zero) @ x)
    plan = checked_plan(p, X, disable=disable)
    assert "fill" in ops(plan)
    assert temporaries(plan) == 1


@pytest.mark.parametrize("role", ["input", "constant", "state", "output"])
def test_what_the_caller_needs_is_never_overwritten(role):
    p, x = program_with(**X)
    source = {"input": x, "constant": p.constant(X["x"]), "state": p.state("s", X["x"]), "output": x @ x}[
        role
    ]
    if role == "output":
        p.output("source", source)
    copied = p.copy(source)
    copied += 1
    p.output("y", copied @ p.tanh(source))
    assert temporaries(checked_plan(p, X)) == (2 if role == "output" else 3)


def test_a_donated_input_is_worked_on_in_place():
    for donate, needed in (("x", 0), ("", 1)):
        p, x = program_with(donate, **X)
        squashed = p.tanh(x)
        p.output("y", squashed @ squashed)
        assert temporaries(checked_plan(p, X)) == needed


def test_a_large_buffer_is_not_kept_alive_for_a_small_view():
    inputs = {"x": normal(32, 32)}
    p, x = program_with(**inputs)
    row = p.copy((x @ x)[0])
    p.output("y", (x.T @ x) @ row)
    plan = checked_plan(p, inputs)
    assert plan.memory.lower_bound == (32 * 32 + 32) * 8
    assert "would raise the peak" in plan.explain()


def test_a_scaled_copy_works_in_place_but_stays_a_command():
    p, x = program_with(**X)
    p.output("y", p.copy(x @ x, alpha=3))
    plan = checked_plan(p, X)
    assert (ops(plan), temporaries(plan)) == (["matmul", "copy"], 0)


@pytest.mark.parametrize("other", [lambda t: t[::-1], lambda t: t.T, lambda t: t[:1]])
def test_nothing_works_in_place_on_operands_that_overlap_out_of_line(other):
    p, x = program_with(**X)
    t = x @ x
    p.output("y", (t * other(t)) @ x)
    plan = checked_plan(p, X)
    assert temporaries(plan) == 2
    assert "copied" not in plan.explain()


def test_a_shifted_update_reads_the_old_elements():
    p = scheduler.Program()
    x = p.state("x", np.zeros(4))
    p.add(x[:3], 1, out=x[1:])
    p.output("x", x)
    np.testing.assert_array_equal(scheduler.run(scheduler.compile(p))["x"], [0, 1, 1, 1])


def test_a_value_that_the_next_round_reads_is_not_overwritten():
    p, x = program_with(**X)
    carried, total = x @ x, p.fill(p.buffer((4, 4), "float64"), 0)
    with p.loop(3):
        total += p.tanh(carried) @ x
        total += p.sum(x.T @ x)  # Must not be packed over `carried` either.
    p.output("y", total)
    checked_plan(p, X)


def test_an_update_assigned_back_to_state_works_in_place():
    p, x = program_with(**X)
    w = p.state("w", X["x"])
    w[...] = w - x
    assert ops(checked_plan(p, X)) == ["sub"]


def test_a_contiguous_buffer_is_merged_only_into_a_dense_part():
    for part, copies in ((np.s_[:, :4], 1), (np.s_[:2], 0)):
        p, x = program_with(**X)
        wide = p.fill(p.buffer((4, 8), "float64"), 1)
        dense = p.buffer(wide[part].shape, "float64", contiguous=True)
        wide[part] = p.tanh(x.reshape(dense.shape), out=dense)
        p.output("y", wide)
        assert ops(checked_plan(p, X)).count("copy") == copies


def test_a_result_that_nobody_reads_shares_memory_with_nothing_alive():
    inputs = {"a": np.array([[1.0, 2], [3, 4]]), "b": np.array([[5.0, 6], [7, 8]])}
    p, a, b = program_with(**inputs)
    p.matmul(a, a)
    p.output("y", a @ b - b @ a)
    results = scheduler.run(scheduler.compile(p, disable=("addto", "merge")), inputs)
    np.testing.assert_array_equal(results["y"], [[-4, -12], [12, 4]])


def test_explain_gives_the_reason_and_the_users_line():
    p, x = program_with(**X)
    t = x @ x
    p.output("y", p.relu(t) @ t)
    (refusal,) = (
        line for line in scheduler.compile(p, disable=OTHERS).explain().splitlines() if "  refused" in line
    )
    assert "test_merge.py:" in refusal
    assert "still needs" in refusal


def test_workspace_counts_towards_the_peak():
    p, x = program_with(x=normal(64, 64))
    s = p.state("s", normal(64, 64))
    small = p.tanh(p.exp(x)[:1])
    p.matmul(s, x, out=s)  # It copies s.
    p.output("y", p.sum(small))
    assert checked_plan(p, {"x": normal(64, 64)}).memory.lower_bound == (64 + 1) * 64 * 8


def concatenation(parts, contiguous=False):
    """All the parts are alive at the peak, so the first alone would raise it."""
    p, x = program_with(**X)
    pieces = [
        p.matmul(x, x, p.buffer((4, 4), "float64", contiguous=contiguous), alpha=k + 1) for k in range(parts)
    ]
    wide = p.matmul(x, p.constant(normal(4, 256)))
    p.output("z", p.sum(wide))
    joined = p.buffer((4, 4 * parts), "float64")
    for index, piece in enumerate(pieces):
        joined[:, 4 * index : 4 * index + 4] = piece
    p.output("y", x @ joined)
    return p


@pytest.mark.parametrize("parts", [2, 5, 70])
def test_a_concatenation_is_free(parts):
    plan = checked_plan(concatenation(parts), X)
    assert ("copy" not in ops(plan), temporaries(plan)) == (True, 2)
    unmerged = checked_plan(concatenation(parts), X, disable="merge")
    assert plan.memory.lower_bound <= unmerged.memory.lower_bound


def test_contiguous_parts_stay_apart_whatever_the_passes():
    assert ops(plans.checked_plan(concatenation(3, contiguous=True), X)).count("copy") == 3


def test_parts_that_together_raise_the_peak_are_all_left_alone():
    p, x = program_with(**X)
    first, second = x @ x, x.T @ x
    p.output("z", p.sum(x @ p.constant(normal(4, 256))))
    joined = p.fill(p.buffer((4, 64), "float64"), 1)
    joined[:, :4], joined[:, 4:8] = first, second
    p.output("y", x @ joined)
    plan = checked_plan(p, X)
    assert ops(plan).count("copy") == 2
    assert plan.memory.lower_bound == (256 + 8) * 4 * 8
    assert plan.explain().count("would raise the peak") == 2


def test_a_copy_stays_if_a_kernel_would_make_it_again_in_its_workspace():
    p, x = program_with(**X)
    A = pk.SparseMatrix.from_csr(np.arange(4.0), [3, 2, 1, 0], [0, 1, 2, 3, 4], (4, 4))
    p.output("y", p.spmv(A, p.copy(x[:, 1])))
    plan = checked_plan(p, X)
    assert ops(plan) == ["copy", "spmv"]
    assert "one element at a time" in plan.explain()


def test_an_empty_write_does_not_keep_a_copy_from_an_input():
    p, x = program_with(**X)
    y = p.copy(x)
    y[:0] = 1
    p.output("y", y @ y)
    assert ops(checked_plan(p, X)) == ["fill", "matmul"]


def test_a_scatter_that_is_assigned_back_to_state_works_in_place(device):
    p = scheduler.Program()
    table, rows = p.state("table", np.zeros((1000, 8))), p.input("rows", (3, 1), "int64")
    table[...] = emit("scatter", table, rows, 1.0, axis=0, combine="add", wraps=False)
    p.output("total", p.sum(rows))
    plan = device.compile(p)
    assert sorted(command.op for command in plan.commands) == ["scatter", "sum"]
    assert plan.memory.arena < table.size
    scheduler.run(plan, {"rows": np.array([[5], [7], [5]])})
    with pytest.raises(ValueError, match="index 1000"):
        scheduler.run(plan, {"rows": np.array([[0], [1000], [2]])})
    np.testing.assert_array_equal(
        np.asarray(plan.state["table"])[:, 0], np.bincount([5, 7, 5], minlength=1000)
    )
