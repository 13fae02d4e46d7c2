from collections import Counter
from itertools import count, cycle, islice

import numpy as np
import pytest

import scheduler
from scheduler.planner.pipeline import PIPELINE
from tests.support.arrays import SCALE, generators, pick, seeded
from tests.support.interpreter import Interpreter
from tests.support.programs import RandomProgram

EXACT_PASSES = [
    "reorder",
    "merge",
    "pack",
    "graph",
    "bundle",
    "merge.left",
    "merge.right",
    "merge.assignments",
    "merge.in_place",
]


ROUNDING_PASSES = ["simplify", "fuse", "addto"]


@pytest.fixture(autouse=True)
def _small_programs_count_as_large(monkeypatch):
    """So that they reach the index of a long history, the fences of reorder, cut products and chunks."""
    monkeypatch.setattr("scheduler.analysis.history._SHORT", 6)
    monkeypatch.setattr("scheduler.analysis.history._MOST_MISSES", 1)
    monkeypatch.setattr("scheduler.passes.reorder._MOST_DEPENDENCES", 3)
    monkeypatch.setattr("scheduler.passes.split._THINNEST", 1)
    monkeypatch.setattr("scheduler.passes.bundle._LEAST_SAVED", 1)
    for name in ("_LEAST_ROWS", "_LEAST_BYTES"):
        monkeypatch.setattr(f"scheduler.passes.chunk.rewriting.{name}", 1)


def outcome(plan, inputs, runs=2):
    """Results and state after a second run, which also shows whether the first left state right."""
    given = {name: array.copy() for name, array in inputs.items()}
    for _ in range(runs):
        results = scheduler.run(plan, given | {"donated": inputs["donated"].copy()})
    for name, array in inputs.items():
        np.testing.assert_array_equal(given[name], array)
    return results | {name: np.array(values) for name, values in plan.state.items()}


def assert_agree(actual, expected, tolerance):
    assert actual.keys() == expected.keys()
    for name, values in expected.items():
        np.testing.assert_allclose(actual[name], values, rtol=0, atol=tolerance, err_msg=name)


def product_kernels(plan):
    """Merging can change a product's strides, and with them its kernel and the order of its sum."""
    pairs = zip(plan.commands, plan._compiled.assembly.kernels, strict=True)
    return Counter(kernel.split(",")[0] for command, kernel in pairs if command.op == "matmul")


def well_behaved_programs(rngs, **kind):
    """With what the NumPy references give. Values that have blown up would hide errors."""
    for rng in rngs:
        made = RandomProgram(rng, **kind)
        reference = Interpreter(made.p)
        reference.run(made.inputs)
        expected = reference.run(made.inputs) | reference.named("state")
        if reference.largest < 1e4:
            yield made, expected, 1e-10 * reference.largest**2


@pytest.mark.parametrize("half", [0, 1])
def test_plans_agree_with_their_unoptimised_plans(half):
    """The long run, in halves that can go side by side."""
    for made, _, tolerance in islice(well_behaved_programs(seeded(count(10**6 + half, 2))), 100 * SCALE):
        plain, optimised = (scheduler.compile(made.p, optimize=optimize) for optimize in (False, True))
        assert_agree(outcome(optimised, made.inputs), outcome(plain, made.inputs), tolerance)


def test_staged_plans_agree_with_interpreted_ones(device, monkeypatch):
    joined = 0
    monkeypatch.setattr("scheduler.passes.stage._LEAST_WORK", 0)
    for made, _, tolerance in well_behaved_programs(generators(device.share(60))):
        off = ["bundle", *pick(made.rng, [], [], ["merge"], ["reorder"], ["simplify"])]
        staged, plain = (device.compile(made.p, disable=off + more) for more in ([], ["stage"]))
        has_sum = any(command.staging and command.staging.summed is not None for command in staged.commands)
        assert_agree(outcome(staged, made.inputs), outcome(plain, made.inputs), tolerance * has_sum)
        assert staged.memory.lower_bound <= plain.memory.lower_bound or has_sum
        joined += any(command.op == "staged" for command in staged.commands)
    assert joined > device.share(15)


@pytest.mark.gpu
def test_bundled_plans_agree_with_those_of_single_launches(monkeypatch):
    saved = 0
    for made, _, tolerance in well_behaved_programs(generators(30)):
        has_sums = pick(made.rng, False, True)
        monkeypatch.setattr("scheduler.passes.bundle._LEAST_SUMS", 1 if has_sums else 2**62)
        monkeypatch.setattr("scheduler.ops.bundled._TERMS_A_BLOCK", pick(made.rng, 16, 4096))
        monkeypatch.setattr("scheduler.passes.stage._LEAST_WORK", pick(made.rng, 0, 2**62))
        off = pick(made.rng, [], [], ["merge"], ["reorder"], ["simplify"])
        bundled, plain = (scheduler.compile(made.p, "cuda", disable=off + more) for more in ([], ["bundle"]))
        assert_agree(outcome(bundled, made.inputs), outcome(plain, made.inputs), tolerance * has_sums)
        assert bundled.memory.lower_bound <= plain.memory.lower_bound or has_sums
        saved += len(plain.commands) - len(bundled.commands)
    assert saved > 25


def test_every_choice_of_passes_agrees_with_the_references(device):
    changes, exact = Counter(), []
    for made, expected, tolerance in well_behaved_programs(generators(device.share(300))):
        plain_plan = device.compile(made.p, optimize=False)
        plain = outcome(plain_plan, made.inputs)
        assert_agree(plain, expected, tolerance)
        for disable in (
            pick(made.rng, *ROUNDING_PASSES, "merge", "layout", "chunk", "attention", ("simplify", "fuse")),
            (),
        ):
            plan = device.compile(made.p, disable=disable)
            assert_agree(outcome(plan, made.inputs), expected, tolerance)
        changes.update({record.pass_name for record in plan._compiled.listing.records if not record.refusal})
        for off in ([], [pick(made.rng, *EXACT_PASSES)]):
            plan = device.compile(made.p, disable=[*ROUNDING_PASSES, "attention", "chunk", *off])
            exact.append(device.device == "cpu" or product_kernels(plan) == product_kernels(plain_plan))
            assert_agree(outcome(plan, made.inputs), plain, 0 if exact[-1] else tolerance)
    assert np.mean(exact) > 0.9
    assert min(changes[name] for name in (*ROUNDING_PASSES, "layout", "reorder", "merge")) > device.share(20)


def test_programs_with_exits_agree_with_the_references_with_each_pass_on_and_off(device, monkeypatch):
    switches = cycle(sorted({name for stage in PIPELINE for name in stage.switches} | {*EXACT_PASSES}))
    exits = 0
    for made, expected, tolerance in well_behaved_programs(generators(device.share(60)), exits=True):
        monkeypatch.setattr("scheduler.passes.stage._LEAST_WORK", pick(made.rng, 0, *[2**62] * 7))
        for options in ({"optimize": False}, {}, {"disable": next(switches)}):
            plan = device.compile(made.p, **options)
            assert_agree(outcome(plan, made.inputs), expected, tolerance)
        exits += any(command.op == "exit_if" for command in plan.commands)
    assert exits > device.share(20)


def follows_its_rows(made):
    """An exit may skip the commands that do."""
    reference = Interpreter(made.p)
    reference.run(made.inputs)
    return any(view.buffer is made.rows.buffer for command in reference.ran for view in command.inputs)


@pytest.mark.parametrize(("exits", "programs", "least"), [(False, 400, 70), (True, 50, 4)])
def test_a_bad_index_leaves_state_as_it_does_without_the_passes(device, monkeypatch, exits, programs, least):
    stopped = 0
    for made, _, tolerance in well_behaved_programs(generators(device.share(programs)), exits=exits):
        monkeypatch.setattr("scheduler.passes.stage._LEAST_WORK", 2**62 * (stopped % 5))
        if not follows_its_rows(made):
            continue
        plans = [device.compile(made.p, optimize=optimize) for optimize in (True, False)]
        for plan in plans:
            with pytest.raises(ValueError, match=r"take_rows at programs\.py:\d+: index 3 at position 1"):
                outcome(plan, made.inputs | {"rows": np.array([0, 3, 0])})
        assert_agree(*({name: np.array(a) for name, a in plan.state.items()} for plan in plans), tolerance)
        stopped += 1
    assert stopped > device.share(least)


def test_merging_never_raises_the_peak():
    for rng in generators(140):
        p, others = RandomProgram(rng).p, pick(rng, [], ["reorder"], ROUNDING_PASSES)
        merged, unmerged = (scheduler.compile(p, disable=others + off) for off in ([], ["merge"]))
        assert merged.memory.lower_bound <= unmerged.memory.lower_bound


def test_gradients_agree_with_finite_differences():
    checked = 0
    for rng in generators(170):
        made = RandomProgram(rng, differentiable=True)
        reference, p = Interpreter(made.p), made.p
        reference.run(made.inputs)
        if reference.largest > 100:
            continue
        y = sum(p.sum(view * made.values(view.shape)) for view in [made.readable() for _ in range(4)])
        p.output("y", y)
        direction = {name: made.values(view.shape) for name, view in made.read_only.items()}
        ends = []
        for step in (1e-6, -1e-6):
            nudged = {name: made.inputs[name] + step * values for name, values in direction.items()}
            ends.append(Interpreter(p).run(made.inputs | nudged)["y"])

        gradients = p.gradients(y, list(made.read_only.values()))
        for name, gradient in zip(direction, gradients, strict=True):
            p.output(name, gradient)
        for optimize in (True, False):
            results = outcome(scheduler.compile(p, optimize=optimize), made.inputs, runs=1)
            slope = sum((results[name] * values).sum() for name, values in direction.items())
            assert slope == pytest.approx((ends[0] - ends[1]) / 2e-6, rel=1e-4, abs=1e-5)
        checked += slope != 0
    assert checked > 60
