"""Plans for several shapes, on external state and in one arena."""

import weakref

import numpy as np
import pytest

import pykernels as pk
import scheduler
from scheduler.plan import executor_of
from scheduler.plan_cache import MOST_PLANS, PlanCache

WIDTH = 16


def step_for(rows, table=1):
    p = scheduler.Program()
    x, w = p.input("x", (rows, WIDTH), "float64"), p.state("w", np.zeros((WIDTH, WIDTH)))
    w += 1e-3 * x.T @ p.tanh(p.tanh(x @ w) @ w) * p.sum(p.constant(np.ones(table)) * x[0, 0])
    return p


def expected(w, x):
    return w + 1e-3 * x.T @ np.tanh(np.tanh(x @ w) @ w) * x[0, 0]


def placed(device, cache, values):
    array = values.copy(order="K") if device.device == "cpu" else pk.to_device(values)
    return array, cache.device.take("test", "w", array, 0, True)


def arena_of(plan):
    return executor_of(plan)._arena


@pytest.mark.parametrize("order", "CF")
def test_plans_work_in_external_state_while_it_and_the_arena_move(device, order):
    rng, cache = np.random.default_rng(0), PlanCache("test", device.device, {})
    w = rng.standard_normal((WIDTH, WIDTH)).copy(order)
    array, external = placed(device, cache, w)
    for turn, rows in enumerate([4, 4, 4, 64, 4, 4, 4, 64, 64, 8, 4, 64]):
        if turn == 9:
            old, last = array, np.array(array)
            array, external = placed(device, cache, np.asarray(w, order=order))
            for each in cache.plans:
                executor_of(each).rebind({"w": external})
        plan, x = (
            cache.get(rows) or cache.add(rows, step_for(rows), {"w": external}),
            rng.random((rows, WIDTH)),
        )
        scheduler.run(plan, {"x": x})
        plan.synchronize()
        w = expected(w, x)
        np.testing.assert_allclose(np.asarray(array), w, rtol=1e-9)
    assert np.array_equal(old, last)
    assert len({id(arena_of(each)) for each in cache.plans}) == 1
    assert arena_of(plan).shape == (max(each.memory.arena for each in cache.plans),)


def test_the_plan_that_has_waited_longest_is_dropped_with_its_arena():
    cache, external = PlanCache("test", "cpu", {"disable": "stage"}), {"w": np.ones((WIDTH, WIDTH))}
    largest = cache.add("largest", step_for(1000), external)
    arena = weakref.ref(arena_of(largest))
    scheduler.run(largest, {"x": np.zeros((1000, WIDTH))})
    for rows in range(1, MOST_PLANS + 2):
        cache.add(rows, step_for(rows), external)
        assert cache.get(1)
    assert (len(cache.plans), cache.get("largest"), cache.get(2)) == (MOST_PLANS, None, None)
    assert arena() is None
    x = np.full((1000, WIDTH), 0.1)
    scheduler.run(largest, {"x": x})
    np.testing.assert_allclose(external["w"], expected(np.ones((WIDTH, WIDTH)), x))


def test_a_budget_holds_for_the_plans_together():
    table, external = 10_000, {"w": np.ones((WIDTH, WIDTH))}
    budget = scheduler.compile(step_for(8, table)).memory.total + 8 * table + 1000
    cache = PlanCache("test", "cpu", {"memory_budget": budget})
    counts = [cache.add(rows, step_for(rows, table), external) and len(cache.plans) for rows in (5, 6, 7, 8)]
    assert counts == [1, 2, 2, 2]


def test_a_plan_that_has_waited_keeps_no_commands_but_still_explains_and_saves(device, tmp_path):
    rng, cache = np.random.default_rng(0), PlanCache("test", device.device, {})
    w, x = rng.standard_normal((WIDTH, WIDTH)), rng.random((4, WIDTH))
    array, external = placed(device, cache, w)
    plan = cache.add(4, step_for(4, table=1000), {"w": external})
    explanation, listing = plan.explain(), weakref.ref(plan._compiled.listing)
    plan.report(tmp_path / "before.html")
    for rows in 5, 6:
        cache.add(rows, step_for(rows), {"w": external})
        assert listing() is None
        assert plan.explain() == explanation
        listing = weakref.ref(plan._compiled.listing)
    plan.report(tmp_path / "after.html")
    assert (tmp_path / "after.html").read_text() == (tmp_path / "before.html").read_text()
    plan.save(tmp_path / "plan")
    for each in plan, (loaded := scheduler.load(tmp_path / "plan")):
        scheduler.run(each, {"x": x})
        each.synchronize()
    np.testing.assert_allclose(loaded.state["w"], w + 1000 * (expected(w, x) - w))
    np.testing.assert_allclose(np.asarray(array), loaded.state["w"])
