"""Long chains of views."""

import copy
import pickle
import sys
from unittest.mock import patch

import numpy as np
import pytest

import scheduler
from tests.scheduler.test_views import NUMBERS, random_step
from tests.support.arrays import generators

VALUES = np.arange(6.0).reshape(2, 3)
STEPS = {
    "copying": lambda v: v.T.reshape(2, 3),
    "flips": lambda v: v[None][0, ::-1].T,
    "reshapes": lambda v: v.reshape(6)[::-1].reshape(2, 3),
    "broadcasts": lambda v: np.broadcast_to(v, (2, 2, 3))[1, ::-1],
}


def chained(step, view, count):
    for _ in range(count):
        view = step(view)
    return view


@pytest.mark.parametrize("kind", ["copying", "flips", "reshapes"])
def test_a_chain_longer_than_the_stack_is_copied_differentiated_and_saved(kind):
    count, p = 1501, scheduler.Program()
    assert count > sys.getrecursionlimit()
    x = p.input("x", (2, 3), "float64")
    view, expected = (chained(STEPS[kind], each, count) for each in (x, VALUES))
    p.output("y", view)
    p.output("slope", p.gradients(p.sum(view * view), [x])[0])
    assert len(repr(view)) < 500
    plan = scheduler.compile(copy.deepcopy(p), disable=["merge", "reorder"])
    results = scheduler.run(pickle.loads(pickle.dumps(plan)), {"x": VALUES})
    np.testing.assert_array_equal(results["y"], expected)
    np.testing.assert_array_equal(results["slope"], 2 * VALUES)


@pytest.mark.parametrize("kind", STEPS)
def test_reading_every_view_of_a_chain_takes_linear_work(kind):
    def views_made(count):
        p = scheduler.Program()
        view, values, total, expected = p.input("x", (2, 3), "float64"), VALUES, 0, 0
        with patch.object(
            scheduler.View, "__init__", autospec=True, side_effect=scheduler.View.__init__
        ) as made:
            for _ in range(count):
                view, values = STEPS[kind](view), STEPS[kind](values)
                total, expected = total + view[0, 1], expected + values[0, 1]
            p.output("total", total)
            plan = copy.copy(scheduler.compile(p, optimize=False))
        assert scheduler.run(plan, {"x": VALUES})["total"] == expected
        return made.call_count

    assert views_made(120) < 2.5 * views_made(60)


def test_a_write_reaches_the_start_of_a_chain_and_is_seen_at_its_end(device):
    p, places = scheduler.Program(), chained(STEPS["copying"], np.arange(6).reshape(2, 3), 31)
    state = p.state("s", VALUES)
    view = chained(STEPS["copying"], state, 31)
    p.output("before", view + 0)
    view[0] = -1
    p.output("after", view + 0)
    with p.loop(2):
        state += p.sum(view)
    p.output("last", view + 0)
    written = np.where(np.isin(VALUES, places[0]), -1, VALUES)
    expected = [VALUES, written, written + 8 * written.sum()]
    for found, values in zip(scheduler.run(device.compile(p)).values(), expected, strict=True):
        np.testing.assert_array_equal(np.asarray(found), values.ravel()[places])


def test_random_chains_read_and_write_the_elements_that_numpy_would(monkeypatch):
    monkeypatch.setattr("scheduler.ir.views._SHORT", 3)
    for rng in generators(40):
        p, expected = scheduler.Program(), []
        base = p.state("s", NUMBERS * 1.0)
        view, numbers, total = base, NUMBERS, 0
        for _ in range(25):
            step = random_step(rng, view.shape)
            if 2 * step(numbers).size > numbers.size and step(numbers).ndim < 6:
                view, numbers = step(view), step(numbers)
                if rng.random() < 0.2:
                    p.output(str(len(expected)), view + 0)
                    expected.append(numbers)
                    total = total + p.sum(view)
        p.output("slope", p.gradients(total + p.sum(view), [base])[0])
        slope = sum(np.isin(NUMBERS, each) for each in (*expected, numbers))
        view[...] = -1
        plan = copy.copy(scheduler.compile(p))
        for found, values in zip(scheduler.run(plan).values(), (*expected, slope), strict=True):
            np.testing.assert_array_equal(found, values)
        np.testing.assert_array_equal(plan.state["s"], np.where(np.isin(NUMBERS, numbers), -1, NUMBERS))
