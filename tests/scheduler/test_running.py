import pickle
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch

import scheduler
from tests.support.arrays import Placed, generators
from tests.support.plans import normal, program_with

X = normal(4, 4)


def square_plan(donate=""):
    """Reads each input after it has begun to write its outputs and state."""
    p, a, b = program_with(donate, a=X, b=X)
    s = p.state("s", X)
    s += 1
    p.output("first", p.tanh(a, out=a if donate else None) @ b)
    p.output("second", b.T + b)
    return scheduler.compile(p)


def assert_right(results, a=X, b=X):
    np.testing.assert_allclose(results["first"], np.tanh(a) @ b, atol=1e-12)
    np.testing.assert_allclose(results["second"], b.T + b, atol=1e-12)


def test_arrays_of_any_layout_go_in_and_out():
    plan = square_plan()
    for rng in generators(30):
        a, b, first = (Placed(rng, X) for _ in range(3))
        results = scheduler.run(plan, {"a": a.array, "b": b.array}, outputs={"first": first.array})
        assert results["first"] is first.array
        assert_right(results)
        first.assert_nothing_else_written()


def test_no_later_run_changes_a_result():
    plan = square_plan()
    results = scheduler.run(plan, {"a": X, "b": X})
    scheduler.run(plan, {"a": -X, "b": 2 * X})
    assert_right(results)


@pytest.mark.parametrize("donate", ["", "a"])
def test_arrays_that_overlap_act_as_separate_ones(donate):
    plan, shared = square_plan(donate), X.copy()
    assert_right(scheduler.run(plan, {"a": X.copy(), "b": plan.state["s"]}))
    assert_right(scheduler.run(plan, {"a": shared, "b": shared}))
    assert_right(scheduler.run(plan, {"a": shared, "b": shared}, outputs={"first": shared}))


def test_two_written_arrays_may_not_overlap_but_may_interleave():
    plan, wide = square_plan(), np.zeros((4, 8))
    for outputs, message in (
        ({"first": wide[:, :4], "second": wide[:, 3:7]}, "'first' and 'second' overlap"),
        ({"first": plan.state["s"].T}, "overlaps the state 's'"),
        ({"first": np.lib.stride_tricks.as_strided(wide, (4, 4), (8, 8))}, "overlaps itself"),
    ):
        with pytest.raises(ValueError, match=message):
            scheduler.run(plan, {"a": X, "b": X}, outputs=outputs)
    np.testing.assert_array_equal(plan.state["s"], X)
    assert_right(
        scheduler.run(plan, {"a": X, "b": X}, outputs={"first": wide[:, ::2], "second": wide[:, 1::2]})
    )


def test_results_come_in_the_first_inputs_library():
    given = torch.zeros(4, 4, dtype=torch.float64)
    results = scheduler.run(square_plan(), {"a": torch.tensor(X), "b": X}, outputs={"second": given})
    assert isinstance(results["first"], torch.Tensor)
    assert given._version > 0
    assert_right(results)


@pytest.mark.parametrize(
    ("arguments", "error", "message"),
    [
        ({"inputs": {"a": X.copy()}}, ValueError, "needs the input 'b'"),
        ({"inputs": {"a": X, "b": X, "c": X}}, ValueError, "no input named 'c'"),
        ({"inputs": [X, X]}, TypeError, "dict"),
        ({"inputs": {"a": X.copy(), "b": X[:2]}}, ValueError, r"'b' is \(2, 4\), but must be \(4, 4\)"),
        ({"inputs": {"a": X.copy(), "b": X.astype("float32")}}, TypeError, "float32, but must be float64"),
        ({"inputs": {"a": np.broadcast_to(X, (4, 4)), "b": X}}, ValueError, "'a' is read-only"),
        ({"inputs": {"a": X.copy(), "b": X}, "outputs": {"third": X}}, ValueError, "no output named 'third'"),
        ({"inputs": {"a": X.copy(), "b": X}, "stream": 1}, ValueError, "no stream"),
    ],
)
def test_bad_arguments_change_nothing(arguments, error, message):
    plan = square_plan(donate="a")
    with pytest.raises(error, match=message):
        scheduler.run(plan, **arguments)
    np.testing.assert_array_equal(plan.state["s"], X)


@pytest.mark.parametrize("label", [-1, 4, 2**40])
def test_a_bad_label_stops_the_run_before_the_update(label):
    p, x, labels = program_with(x=X, labels=np.zeros(4, int))
    w = p.state("w", X)
    w -= p.gradients(p.cross_entropy(x @ w, labels), [w])[0]
    plan = scheduler.compile(p)
    with pytest.raises(
        ValueError, match=rf"cross_entropy at test_running\.py:\d+: label {label} at position 2"
    ):
        scheduler.run(plan, {"x": X, "labels": [0, 1, label, 3]})
    np.testing.assert_array_equal(plan.state["w"], X)


def counter(size=3):
    p = scheduler.Program()
    count = p.state("count", np.zeros(size))
    count[...] = p.sqrt((count + 1) * (count + 1))
    return p


def test_state_is_live_and_assigning_copies_in():
    plan = scheduler.compile(counter())
    live, new = plan.state["count"], np.arange(3.0)
    plan.state["count"] = new
    scheduler.run(plan)
    np.testing.assert_array_equal([live, new], [[1, 2, 3], [0, 1, 2]])
    for value, error in ((np.zeros(2), ValueError), (np.zeros(3, np.float32), TypeError)):
        with pytest.raises(error, match="'count' is"):
            plan.state["count"] = value
    with pytest.raises(KeyError, match="no state named 'other'"):
        plan.state["other"] = new
    with pytest.raises(ValueError, match=r"'count' is \(2,\) float64 here, but \(3,\)"):
        scheduler.compile(counter(2), share_state=plan)


def test_state_prints_its_names_shapes_and_types():
    p = scheduler.Program()
    p.state("w", np.ones((2, 3), np.float32))
    assert repr(scheduler.compile(p).state) == "<State {'w': (2, 3) float32}>"


def test_runs_that_share_state_take_turns():
    first = scheduler.compile(counter(50_000))
    second = scheduler.compile(counter(50_000), share_state=first, optimize=False)
    with ThreadPoolExecutor(8) as pool:
        list(pool.map(scheduler.run, [first, second] * 100))
    assert (first.state["count"] == 200).all()


def test_memory_is_known_before_it_is_taken():
    p = scheduler.Program()
    huge = p.fill(p.buffer((2**26, 2**26), "float32"), 1)
    p.output("y", p.state("s", np.ones(4, np.float32)) + huge[0, :4])
    plan = scheduler.compile(p, disable="simplify")
    assert (plan.memory.arena, plan.memory.lower_bound, plan.memory.total) == (2**54, 2**54, 2**54 + 32)
    assert {(b.role, b.start, b.end) for b in plan.buffers} == {
        ("temporary", 0, 2),
        ("state", 1, 2),
        ("output", 1, 2),
    }
    with pytest.raises(MemoryError, match=str(2**54)):
        scheduler.run(plan)


def test_sharing_no_state_at_all_is_a_mistake():
    with pytest.raises(ValueError, match=r"\['s'\] and this program has \['count'\]"):
        scheduler.compile(counter(), share_state=square_plan())


@pytest.mark.parametrize("dtype", ["float16", "float32", "float64"])
def test_a_number_is_converted_alike_on_every_run(dtype):
    p = scheduler.Program()
    p.output("y", p.copy(p.input("rate", (), dtype)))
    plan = scheduler.compile(p)
    for rate in (
        0.1,
        0.1,
        -0.0,
        np.inf,
        3,
        np.array(0.3, dtype),
        pickle.loads(pickle.dumps(np.array(2, dtype))),
    ):
        assert scheduler.run(plan, {"rate": rate})["y"].tobytes() == np.array(rate, dtype).tobytes()
    if dtype != "float64":
        with pytest.raises(ValueError, match="does not fit"):
            scheduler.run(plan, {"rate": 1e39})


def read_only(array):
    array.flags.writeable = False
    return array


@pytest.mark.parametrize(
    "arrange",
    [
        lambda a, b, y, state: ({"a": a, "b": b}, {"y": y}),
        lambda a, b, y, state: ({"a": a, "b": b}, {"z": y}),
        lambda a, b, y, state: ({"a": a, "b": a}, None),
        lambda a, b, y, state: ({"a": state, "b": b}, None),
        lambda a, b, y, state: ({"a": a, "b": state}, None),
        lambda a, b, y, state: ({"a": a.T, "b": b}, {"y": y.T}),
        lambda a, b, y, state: ({"a": a, "b": b}, {"y": a, "z": b}),
        lambda a, b, y, state: ({"a": a, "b": b}, {"y": y, "z": y}),
        lambda a, b, y, state: ({"a": a, "b": b}, {"y": state}),
        lambda a, b, y, state: ({"a": a, "b": b}, {"y": read_only(y)}),
        lambda a, b, y, state: ({"a": a, "b": read_only(b)}, None),
        lambda a, b, y, state: ({"a": a.astype(">f8"), "b": b}, None),
        lambda a, b, y, state: ({"a": a.view("int64"), "b": b}, None),
        lambda a, b, y, state: ({"a": a.ravel(), "b": b}, None),
        lambda a, b, y, state: ({"a": a, "c": b}, None),
        lambda a, b, y, state: ({"a": a, "b": b, "c": b}, None),
        lambda a, b, y, state: ({"a": a, "b": b}, {"w": y}),
        lambda a, b, y, state: (None, None),
        lambda a, b, y, state: ([a, b], None),
    ],
)
def test_a_later_run_takes_and_refuses_what_the_first_does(arrange):
    """Only later runs try the direct road."""
    p = scheduler.Program()
    a, b = p.input("a", (3, 3), "float64"), p.input("b", (3, 3), "float64", donate=True)
    state = p.state("s", np.ones((3, 3)))
    b += 1
    state *= b
    p.output("y", a @ state)
    p.output("z", a @ b)

    outcomes = []
    for earlier_runs in (0, 1):
        plan = scheduler.compile(p)
        for _ in range(earlier_runs):
            scheduler.run(plan, {"a": np.zeros((3, 3)), "b": np.zeros((3, 3))})
        inputs, outputs = arrange(*np.arange(27.0).reshape(3, 3, 3), plan.state["s"])
        try:
            results = scheduler.run(plan, inputs, outputs=outputs)
        except (TypeError, ValueError) as error:
            outcomes.append(repr(error))
        else:
            assert all(results[name] is array for name, array in (outputs or {}).items())
            outcomes.append((list(results), results, plan.state["s"]))
    np.testing.assert_equal(*outcomes)
