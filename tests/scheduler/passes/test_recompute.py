import re
from dataclasses import replace

import numpy as np
import pytest

import scheduler
from scheduler.passes.recompute import eviction, search, values
from scheduler.program import editor_of
from tests.scheduler.test_random_programs import assert_agree, outcome
from tests.support.arrays import generators, pick
from tests.support.interpreter import Interpreter
from tests.support.plans import normal, ops, program_with
from tests.support.programs import RandomProgram

X = normal(256, 32).astype("f4")


def deep_network(layers=16, rounds=None):
    p, x = program_with(x=X)
    weights = [p.state(f"w{i}", (normal(32, 32, seed=i) / 5).astype("f4")) for i in range(layers)]

    def step():
        h = x
        for w in weights:
            h = p.tanh(h @ w) * h + 0.25
        for w, gradient in zip(weights, p.gradients(p.mean(h * h), weights), strict=True):
            p.add(w, gradient, alpha=-0.01, out=w)

    if rounds is None:
        step()
    else:
        with p.loop(rounds):
            step()
    return p


def least_budget(compile, p, **options):
    with pytest.raises(ValueError, match="is known to work") as error:
        compile(p, memory_budget=0, **options)
    return int(re.search(r"memory_budget=(\d+) is known", str(error.value))[1])


def operations(plan):
    """Not the commands, since on a GPU a repeated one may share a launch."""
    return sum(command.row.cost(command) for command in plan.commands)


def trained(plan):
    for _ in range(2):
        scheduler.run(plan, {"x": X})
    return {name: np.array(each) for name, each in plan.state.items()}


@pytest.mark.parametrize("rounds", [None, 2])
def test_a_smaller_budget_repeats_more_and_changes_no_bit(device, rounds):
    p = deep_network(rounds=rounds)
    plain, least = device.compile(p), least_budget(device.compile, p)
    assert least < 0.5 * plain.memory.total
    expected, counts = trained(plain), []
    for budget in (plain.memory.total, (plain.memory.total + least) // 2, least):
        plan = device.compile(p, memory_budget=budget)
        assert plan.memory.total <= budget
        assert_agree(trained(plan), expected, 0)
        counts.append(operations(plan))
    assert operations(plain) == counts[0] < counts[1] < counts[2]
    assert "made again" in plan.explain()


def test_cheap_values_go_first():
    p = deep_network()
    plain = scheduler.compile(p)
    plan = scheduler.compile(p, memory_budget=plain.memory.total - 3 * X.nbytes)
    assert ops(plan).count("matmul") == ops(plain).count("matmul")


def test_a_value_whose_operand_has_changed_is_not_made_from_the_new_one():
    p, x = program_with(x=X)
    w = p.state("w", np.ones(32, "f4"))
    early = p.exp(x * w)
    w += p.sum(early, 0)
    wide = p.tanh(x @ np.ones((32, 200), "f4") * w[0])
    p.output("y", p.sum(early * p.sum(wide @ wide.T)))
    plan = scheduler.compile(p, memory_budget=least_budget(scheduler.compile, p))
    assert scheduler.run(plan, {"x": X})["y"] == scheduler.run(scheduler.compile(p), {"x": X})["y"]


def test_random_programs_give_the_same_bits():
    leaner = 0
    for rng in generators(140):
        made = RandomProgram(rng, differentiable=rng.random() < 0.6)
        made.add_commands(10)
        y = sum(made.p.sum(made.readable()) for _ in range(4))
        made.p.output("y", y)
        if made.differentiable:
            made.p.output("slope", made.p.gradients(y, [made.read_only["x"]])[0])
        options = {"disable": pick(rng, ["merge"], ["merge", "reorder"], ["merge", "simplify", "fuse"])}
        budget = least_budget(scheduler.compile, made.p, **options)
        plain, plan = (scheduler.compile(made.p, memory_budget=each, **options) for each in (None, budget))
        assert plan.memory.total <= budget
        assert_agree(outcome(plan, made.inputs), outcome(plain, made.inputs), 0)
        leaner += budget < plain.memory.total
    assert leaner > 30


@pytest.mark.parametrize(("dtype", "error"), [("float16", 2**-9), ("bfloat16", 2**-6)])
def test_saved_values_are_narrow_and_the_forward_pass_is_not(device, dtype, error):
    p, x = program_with(x=X)
    h = x
    for i in range(12):
        h = p.tanh(h @ (normal(32, 32, seed=i) / 5).astype("f4"))
    p.output("y", p.mean(p.max(h, 1)))
    p.output("slope", p.gradients(p.sum(p.max(h, 1)), [x])[0])
    plain, narrow = (device.compile(p, saved_dtype=each) for each in (None, dtype))
    assert narrow.memory.arena < 0.7 * plain.memory.arena
    expected, actual = (scheduler.run(plan, {"x": X}) for plan in (plain, narrow))
    assert actual["y"] == expected["y"]
    assert 0 < np.linalg.norm(actual["slope"] - expected["slope"]) < error * np.linalg.norm(expected["slope"])


def test_both_options_are_saved(tmp_path):
    p = deep_network()
    plan = scheduler.compile(
        p, saved_dtype="bfloat16", memory_budget=least_budget(scheduler.compile, p, saved_dtype="bfloat16")
    )
    plan.save(tmp_path / "plan")
    loaded = scheduler.load(tmp_path / "plan")
    assert loaded.memory == plan.memory
    assert_agree(trained(loaded), trained(plan), 0)


def test_a_saved_budget_that_cannot_be_met_here_still_opens(tmp_path):
    plan = scheduler.compile(deep_network(4))
    plan._compiled = plan._compiled._replace(options=replace(plan._compiled.options, memory_budget=1))
    plan.save(tmp_path / "plan")
    with pytest.warns(RuntimeWarning, match="over its memory_budget of 1"):
        assert_agree(trained(scheduler.load(tmp_path / "plan")), trained(plan), 0)


@pytest.mark.parametrize(
    ("given", "budget"),
    [
        ("400MiB", 400 << 20),
        (" 1.5 GB", 15 * 10**8),
        ("70000", 70000),
        ("64kib", 65536),
        (1e6, 10**6),
        (np.int64(10**5), 10**5),
    ],
)
def test_ways_to_write_a_budget(given, budget):
    assert (
        scheduler.compile(scheduler.Program(), memory_budget=given)._compiled.options.memory_budget == budget
    )


@pytest.mark.parametrize(
    ("options", "error", "message"),
    [
        ({"memory_budget": "400M"}, ValueError, "like '400MiB'"),
        ({"memory_budget": -1}, ValueError, "from 0 to"),
        ({"memory_budget": float("nan")}, ValueError, "from 0 to"),
        ({"memory_budget": True}, TypeError, "must be bytes"),
        ({"saved_dtype": "float32"}, TypeError, "one of float16, bfloat16"),
        ({"memory_budget": "700KiB", "disable": "recompute"}, ValueError, "is known to work"),
    ],
)
def test_bad_options(options, error, message):
    with pytest.raises(error, match=message):
        scheduler.compile(deep_network(), **options)


def program_for_any_limit(rng):
    kind = pick(rng, {"differentiable": True}, {"differentiable": True}, {"exits": True}, {})
    made = RandomProgram(rng, **kind)
    made.add_commands(10)
    made.p.output("y", y := sum(made.p.sum(made.readable()) for _ in range(4)))
    if made.differentiable:
        made.p.output("slope", made.p.gradients(y, [made.read_only["x"]])[0])
    return made


def test_a_schedule_for_any_limit_agrees_with_the_unoptimised_plan(device, monkeypatch):
    """It is compiled whether or not it lowers the total, and short chains and small values count as long."""
    repeated = copied = 0

    def any_plan(fitting, budget, plain):
        nonlocal repeated, copied
        whole = fitting._search(0).unlimited
        limit, pricing = int(whole.peak * rng.random()), pick(rng, *search._PRICINGS)
        schedule = eviction.scheduled(whole.values, limit, 2**63, pricing) or whole
        repeated += schedule.extra_time > 0
        copied += any(step.copied for step in schedule.steps)
        return fitting._finished(0, schedule)

    monkeypatch.setattr("scheduler.planner.budget._Fitting.plan_within", any_plan)
    for rng in generators(device.share(45)):
        monkeypatch.setattr(values, "_LONGEST_DEAD_CHAIN", pick(rng, 0, 1, 8))
        monkeypatch.setattr(values, "_SMALL_SHARE", pick(rng, 2, 64, 64))
        made = program_for_any_limit(rng)
        reference = Interpreter(made.p)
        for _ in range(2):
            reference.run(made.inputs)
        if reference.largest < 1e4:
            off = pick(rng, [], [], ["merge"], ["reorder"], ["simplify"], ["simplify", "fuse", "merge"])
            plan = device.compile(made.p, memory_budget=0, disable=off)
            expected = outcome(scheduler.compile(made.p, optimize=False), made.inputs)
            assert_agree(outcome(plan, made.inputs), expected, 1e-10 * reference.largest**2)
    assert repeated > device.share(15)
    assert copied or device.device != "cpu"


def test_dropout_keeps_bools_for_the_backward_pass(device):
    p, x = program_with(x=X)
    y, key = x, p.input("key", (), "int64")
    for layer in range(8):
        is_kept = editor_of(p).emit("dropout_mask", (key + layer,), shape=X.shape, chance=0.25)
        y = (y @ (normal(32, 32, seed=layer) / 5).astype("f4")) * p.where(
            is_kept, np.float32(4 / 3), np.float32(0)
        )
    p.output("slope", p.gradients(p.sum(y * y), [x])[0])
    plan, plain = device.compile(p), device.compile(p, optimize=False)
    assert plan.memory.arena < (8 / 4 + 3) * X.nbytes
    found, expected = (scheduler.run(each, {"x": X, "key": np.array(5)})["slope"] for each in (plan, plain))
    np.testing.assert_allclose(found, expected, rtol=1e-4, atol=1e-4)


def test_a_mask_that_has_changed_is_not_read_again():
    given = {"x": normal(64, 8)}
    p, x = program_with(**given)
    mask = p.state("mask", normal(64, 8, seed=1) > 0)
    y = p.sum(x * x * p.where(mask, 2.0, 0.0))
    mask[...] = ~mask
    p.output("slope", p.gradients(y, [x])[0])
    plan, plain = scheduler.compile(p), scheduler.compile(p, optimize=False)
    for _ in range(2):
        np.testing.assert_allclose(*(scheduler.run(each, given)["slope"] for each in (plan, plain)))
