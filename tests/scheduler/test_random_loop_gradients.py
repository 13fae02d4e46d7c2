"""Gradients through random loops agree with those of the same programs unrolled."""

import pickle
from itertools import count, islice

import numpy as np
import pytest

import scheduler
from scheduler.passes.checkpoints.spacing import Spacing, pooled_spacing
from tests.support.arrays import SCALE, pick, seeded
from tests.support.fields import RandomSimulation
from tests.support.interpreter import Interpreter
from tests.support.programs import RandomProgram
from tests.support.unrolling import Unrolled


def random_program(rng):
    made = RandomProgram(rng, differentiable=True, exits=True)
    views = [made.readable() for _ in range(4)]
    made.y = sum(made.p.sum(view * made.values(view.shape)) for view in views)
    return made


def seeds_with(op, make, how_many):
    """Generators for programs whose gradient has that op, since many go through no loop."""

    def has_op(seed):
        made = make(np.random.default_rng(seed))
        made.p.gradients(made.y, list(made.read_only.values()))
        return any(command.op == op for command in made.p._editor.commands)

    return seeded(islice(filter(has_op, count()), how_many * SCALE))


def differentiated(make, rngs):
    """Each program, with its gradients as outputs, and their values. Huge values would hide errors."""
    for rng in rngs:
        made = make(rng)
        flat, wrt = Unrolled(made.p, made.inputs), list(made.read_only.values())
        for p, y, views in (made.p, made.y, wrt), (flat.p, flat.view(made.y), list(map(flat.view, wrt))):
            p.output("y", y)
            for name, gradient in zip(made.read_only, p.gradients(y, views), strict=True):
                p.output(name, gradient)
        reference = Interpreter(flat.p)
        expected = reference.run(made.inputs)
        if reference.largest < 1e4:
            yield made, expected, 1e-10 * reference.largest**2


def assert_gives(plan, made, expected, tolerance):
    found = scheduler.run(plan, {name: array.copy() for name, array in made.inputs.items()})
    for name, values in expected.items():
        np.testing.assert_allclose(found[name], values, rtol=0, atol=tolerance, err_msg=name)


@pytest.fixture(autouse=True)
def _no_code_is_generated(monkeypatch):
    """It would take most of the time, and has its own tests."""
    monkeypatch.setattr("scheduler.passes.stage._LEAST_WORK", 2**62)


@pytest.mark.parametrize("make", [random_program, RandomSimulation])
def test_gradients_agree_with_the_unrolled_programs(device, make):
    through_loops = 0
    for made, expected, tolerance in differentiated(make, seeds_with("count_down", make, device.share(5))):
        plan = device.compile(made.p, optimize=bool(made.rng.random() < 0.8))
        if made.rng.random() < 0.3:
            plan = pickle.loads(pickle.dumps(plan))
        assert_gives(plan, made, expected, tolerance)
        through_loops += any(command.op == "count_down" for command in plan.commands)
    assert through_loops


@pytest.mark.parametrize("make", [random_program, RandomSimulation])
def test_any_spacing_of_checkpoints_gives_the_same(device, make, monkeypatch):
    """These loops are too short to gain by checkpoints, so the choice is made for them."""
    cuts = 0
    monkeypatch.setattr("scheduler.passes.context.MemoryPressure.choose", lambda self, options: options[-1])
    for made, expected, tolerance in differentiated(make, seeds_with("tape", make, device.share(4))):

        def any_spacing(rounds, *sizes, rng=made.rng):
            length = int(rng.integers(1, min(rounds, 6) + 1))
            return Spacing([*range(length, rounds, length), rounds], -(2 ** int(rng.integers(30, 34))))

        def pooled(*arguments, rng=made.rng):
            return pooled_spacing(*arguments)._replace(nbytes=pick(rng, 0, -(2**40)))

        monkeypatch.setattr("scheduler.passes.checkpoints.segments.even_spacing", any_spacing)
        monkeypatch.setattr("scheduler.passes.checkpoints.segments.pooled_spacing", pooled)
        monkeypatch.setattr("scheduler.passes.checkpoints._MOST_LEVELS", pick(made.rng, 1, 1, 2, 3))
        plan = device.compile(made.p, memory_budget=2**40)
        assert_gives(plan, made, expected, tolerance)
        cuts += "keeps a checkpoint" in plan.explain()
    assert cuts
