"""No array is held twice, and zeros are not held at all."""

import copy
import gc
import io
import itertools
import tracemalloc
import weakref
from contextlib import contextmanager

import numpy as np
import pytest

import scheduler
from pykernels._internal import DTYPES
from scheduler.plan import executor_of
from scheduler.program import editor_of
from scheduler.storage.container import Reader
from scheduler.storage.reading import read_plan
from tests.support.arrays import FLOATS, pick
from tests.support.plans import large_constants, normal

pytestmark = pytest.mark.filterwarnings("error::RuntimeWarning")
SCALE = normal(128)


@contextmanager
def allocating_under(nbytes):
    tracemalloc.start()
    try:
        yield
        assert tracemalloc.get_traced_memory()[1] < nbytes
    finally:
        tracemalloc.stop()


@pytest.mark.parametrize("dtype", DTYPES)
def test_a_program_keeps_zeros_as_one_element(dtype):
    p, dense = scheduler.Program(), np.zeros((3000, 1000), dtype)
    with allocating_under(2**21):
        views = (
            p.state("a", dense),
            p.constant(dense.T),
            p.state("b", np.broadcast_to(dense[0, 0], (2**20,) * 2)),
        )
    for view in views:
        assert (view.buffer.initial.strides, view.buffer.initial.dtype) == ((0, 0), dtype)


@pytest.mark.parametrize("value", [0.0, -0.0, 5e-324, np.nan])
@pytest.mark.parametrize("place", [0, -1, ...])
def test_only_zeros_are_taken_for_zeros(device, value, place):
    values, p = np.zeros(70_000), scheduler.Program()
    values[place] = value
    p.state("s", values)
    p.output("c", p.constant(values))
    expected = values.tobytes()
    values[:] = 1
    plan = device.compile(p)
    assert np.asarray(plan.state["s"]).tobytes() == expected
    if value == value and device.device == "cpu":
        assert scheduler.run(plan)["c"].tobytes() == expected


def matrix(*shape, seed=0, dtype="float32"):
    return (normal(*shape, seed=seed) / np.sqrt(shape[-1])).astype(dtype)


def memory_of(array):
    """The object that owns its bytes."""
    while isinstance(array, np.ndarray) and array.base is not None:
        array = array.base
    return array.obj if isinstance(array, memoryview) else array


def stored_in(plan):
    """The bytes of each array in its file, by name."""
    listing, _ = read_plan(Reader(io.BytesIO(plan.__reduce__()[1][0])))
    return {each.name: each.initial.tobytes() for each in listing.buffers() if each.initial is not None}


def network(rows=20, seed=0, dtype="float32"):
    """Its weights are plain, packed, folded and rearranged. It also gives them by name."""
    arrays = {
        "table": matrix(300, 128, dtype=dtype),
        "by_rows": matrix(128, 272, seed=seed, dtype=dtype),
        "by_columns": matrix(256, 272, dtype=dtype),
        "folded": matrix(256, 128, dtype=dtype),
    }
    p = scheduler.Program()
    table, by_rows, by_columns, folded = (p.constant(values, name=name) for name, values in arrays.items())
    x = p.take_rows(table, p.input("ids", (rows,), "int64"))
    p.output("y", p.tanh(p.tanh(x @ by_rows) @ by_columns.T) @ folded * SCALE.astype(dtype))
    return p, arrays


def assert_is_right(plan, arrays, tolerance=1e-4):
    ids = np.arange(executor_of(plan).inputs["ids"].size)
    table, by_rows, by_columns, folded = (each.astype(float) for each in arrays.values())
    expected = np.tanh(np.tanh(table[ids] @ by_rows) @ by_columns.T) @ folded * SCALE
    found = np.asarray(scheduler.run(plan, {"ids": ids})["y"], float)
    np.testing.assert_allclose(found, expected, atol=tolerance * np.abs(expected).max())
    assert stored_in(plan).items() >= {name: values.tobytes() for name, values in arrays.items()}.items()


def test_a_plan_keeps_nothing_of_its_program(device):
    p, arrays = network()
    total = p.state("total", matrix(300, 200))
    total += 1
    buffers = {view.buffer for command in editor_of(p).commands for view in command.views}
    references = {
        each.name: weakref.ref(memory_of(each.initial)) for each in buffers if each.name in {*arrays, "total"}
    }
    references["program"] = weakref.ref(p)
    plan = device.compile(p)
    assert plan.commands
    del p, total, buffers
    gc.collect()
    adopted = ["table"] if device.device == "cpu" else []
    assert [name for name, reference in references.items() if reference() is not None] == adopted
    assert large_constants(plan) == sum(each.nbytes for each in arrays.values())
    assert_is_right(plan, arrays)


def test_a_program_is_unchanged_by_its_plans_and_by_the_arrays_that_it_was_given(device):
    first, p = matrix(64, 64), scheduler.Program()
    given = first.copy()
    total = p.state("total", given)
    total += p.constant(given)
    given[...] = 7
    for program in (p, p, twin := copy.deepcopy(p), twin):
        plan = device.compile(program)
        scheduler.run(plan)
        np.testing.assert_array_equal(np.asarray(plan.state["total"]), 2 * first)


def test_a_dropped_program_is_collected_before_the_first_run(monkeypatch):
    monkeypatch.setattr("scheduler.runtime.executor.LEAST_RECLAIMED", 1)
    p, arrays = network()
    plan, reference = scheduler.compile(p), weakref.ref(p)
    gc.collect(1)  # It is now too old for any but a full collection.
    del p
    assert_is_right(plan, arrays)
    assert reference() is None


@pytest.mark.parametrize("rows", [*itertools.permutations((1, 4, 20), 2), (20, 50)])
def test_plans_for_other_shapes_hold_one_copy_of_the_weights(rows, tmp_path):
    (p, arrays), (other, _) = map(network, rows)
    first = scheduler.compile(p)
    scheduler.compile(other).save(tmp_path / "plan")
    plans = scheduler.compile(other, share_state=first), scheduler.load(tmp_path / "plan", share_state=first)
    assert large_constants(first, *plans) == sum(each.nbytes for each in arrays.values())
    del first, p, other
    for plan in plans:
        assert_is_right(plan, arrays)


def test_only_equal_constants_are_shared(device):
    p, arrays = network()
    first = device.compile(p)
    second = device.compile(network(5)[0], share_state=first)
    nbytes = sum(each.nbytes for each in arrays.values())
    assert large_constants(first, second) == nbytes
    other, other_arrays = network(5, seed=1)
    with pytest.warns(RuntimeWarning, match="'by_rows', which is a constant there, with other values"):
        third = device.compile(other, share_state=second)
    assert large_constants(first, third) == nbytes + arrays["by_rows"].nbytes
    assert_is_right(second, arrays)
    assert_is_right(third, other_arrays)


@pytest.mark.parametrize(
    "change", [np.flip, np.transpose, lambda w: w.astype(float), lambda w: w.view(np.int32)]
)
def test_the_same_values_in_another_order_or_type_are_not_shared(device, change):
    def plan_for(table, **options):
        p = scheduler.Program()
        p.output("y", p.take_rows(p.constant(table), p.input("ids", (64,), "int64")))
        return device.compile(p, **options)

    first = plan_for(matrix(64, 64))
    second = plan_for(table := change(matrix(64, 64)), share_state=first)
    np.testing.assert_array_equal(scheduler.run(second, {"ids": np.arange(64)})["y"], table)


def test_state_with_no_namesake_is_refused_unless_constants_are_shared():
    first, (p, _), alone = scheduler.compile(network()[0]), network(), scheduler.Program()
    for each in (p, alone):
        each.state("count", np.zeros(1))
    assert large_constants(first, scheduler.compile(p, share_state=first)) == large_constants(first)
    with pytest.raises(ValueError, match="nothing would be shared"):
        scheduler.compile(alone, share_state=first)


def awkward(rng, values):
    """With zeros of both signs and subnormal numbers, which no product gives back."""
    places = rng.integers(values.size, size=min(30, values.size // 4))
    values.flat[places] = rng.choice([0, -0.0, 1e-44, -1e-39, 1e-310, 2, 1e-37], len(places))
    return values


def test_a_file_has_the_very_weights_that_were_folded_or_packed(backend):
    for rng in backend.generators(12):
        dtype, taps = pick(rng, "float32", "float64"), pick(rng, 1, 3)
        filters, channels = pick(rng, 16, 48, 261), pick(rng, 66, 130)
        w, slope, v = (
            awkward(rng, rng.standard_normal(shape).astype(dtype))
            for shape in ((filters, channels, taps, taps), (filters, 1, 1), (channels, 70))
        )
        narrow = rng.standard_normal((300, 257)).astype(pick(rng, *FLOATS))
        p, factor = scheduler.Program(), pick(rng, 0.3, normal(70).astype(dtype))
        x, row = p.input("x", (2, channels, 5, 7), dtype), p.input("row", (1, 300), narrow.dtype)
        weights = p.constant(w, name="w")[:: pick(rng, 1, -1)]
        p.output("y", p.conv2d(x, weights, padding=taps // 2) * slope)
        p.output("z", p.tanh(x[0, :, 0].T) @ (p.constant(v.T, name="v").T * factor))
        p.output("r", row @ p.constant(narrow, name="narrow")[:, :: pick(rng, 1, -1)])
        plan = backend.compile(p)
        assert "is folded" in plan.explain()
        assert "is packed" in plan.explain() or backend.device != "cpu"
        assert large_constants(plan) < 1.05 * (w.nbytes + v.nbytes + narrow.nbytes)
        expected = {"w": w.tobytes(), "v": v.T.tobytes(), "narrow": narrow.tobytes()}
        assert stored_in(plan).items() >= expected.items()


def test_a_constant_that_cannot_be_made_again_is_kept_once_for_saving(device):
    def plan_for(**options):
        p = scheduler.Program()
        p.output("y", p.input("x", (64, 64), "float32") + p.tanh(p.constant(matrix(64, 64), name="w")))
        return device.compile(p, **options)

    first = plan_for()
    second = plan_for(share_state=first)
    assert large_constants(first, second) == 2 * matrix(64, 64).nbytes
    assert stored_in(second)["w"] == matrix(64, 64).tobytes()


def test_a_loaded_plan_works_in_the_arrays_that_it_read(tmp_path, monkeypatch):
    monkeypatch.setattr("scheduler.runtime.arrays._LEAST_STATE_BLOCK", 4096)
    p, read, array = scheduler.Program(), [], Reader.array
    monkeypatch.setattr(Reader, "array", lambda *given: read.append(array(*given)) or read[-1])
    total = p.state("total", first := matrix(300, 200))
    p.output("before", p.copy(total))
    total += p.input("x", total.shape, "float32")
    scheduler.compile(p).save(tmp_path / "plan")
    plan = scheduler.load(tmp_path / "plan")
    assert np.shares_memory(plan.state["total"], read[0])
    for factor in (2, 4, 8):
        scheduler.run(plan, {"x": plan.state["total"]})
        np.testing.assert_array_equal(plan.state["total"], factor * first)
    with pytest.raises(ValueError, match="overlaps the state 'total'"):
        scheduler.run(plan, {"x": first}, outputs={"before": plan.state["total"]})


def test_converting_copies_no_constant_that_keeps_its_type_and_makes_no_zeros():
    p = scheduler.Program()
    x, zeros = p.input("x", (4, 1000), "float32"), np.broadcast_to(np.float32(0), (1000, 4000))
    p.output("y", x @ p.state("moment", zeros) @ p.constant(zeros).T)
    p.output("table", table := p.constant(np.arange(1000)))
    with allocating_under(2**21):
        converted = scheduler.convert(p, "bfloat16")
    assert editor_of(converted).outputs["table"][0].buffer.initial is table.buffer.initial
    assert not scheduler.run(scheduler.compile(converted), {"x": matrix(4, 1000)})["y"].any()


def test_a_few_rows_read_the_panels_of_a_plan_for_many(backend):
    for rng in backend.generators(10):
        dtype, depth, columns = (
            pick(rng, "float32", "float64"),
            pick(rng, 131, 1100),
            pick(rng, 64, 304, 1101),
        )
        w, bias, plans = matrix(depth, columns, dtype=dtype), matrix(columns, dtype=dtype), [None]
        for rows in (60, pick(rng, 1, 2, 3)):
            p, x = scheduler.Program(), matrix(rows, depth, dtype=dtype)
            p.output("y", p.matmul(p.input("x", x.shape, dtype), w, bias=bias, activation="relu"))
            plans.append(backend.compile(p, share_state=plans[-1]))
        assert large_constants(*plans[1:]) == large_constants(plans[1])
        expected = np.maximum(x.astype(float) @ w + bias, 0)
        found = scheduler.run(plans[2], {"x": x})["y"]
        np.testing.assert_allclose(found, expected, rtol=0, atol=100 * np.finfo(dtype).eps)
