"""A few random modules, and proof that the check can fail. `python -m tests.random_modules` runs many."""

import os
from collections import Counter
from dataclasses import replace

import pytest

import scheduler
from scheduler.frontends.aten import RULES
from tests.random_modules import __main__ as survey
from tests.random_modules.case import INFERENCE, TRAINING, Case
from tests.random_modules.checking import AGREES, CRASHED, REFUSED, SET_ASIDE, WRONG, check, check_task
from tests.random_modules.generating import generate, is_defined
from tests.random_modules.shrinking import shrink
from tests.support.arrays import SCALE

SEEDS = {"cpu": range(16 * SCALE), "cuda": range(10**6, 10**6 + 4 * SCALE)}
LEAST_AGREEING = {"cpu": 0.75, "cuda": 0.5}  # Or refusing everything would pass.
SMALL = Case(
    setup=("self.w0 = nn.Parameter(draw(0, (2, 3)))", "self.b1 = nn.Buffer(draw(1, (3,)))"),
    inputs=(("x2", "draw(2 + run, (3,))"),),
    body=("v3 = x2 + self.w0", "v4 = v3[0]", "v3 += self.b1", "self.b1 += 1", "v5 = v4.sin()"),
    results=("v3", "v5"),
    terms=("v3", "v5"),
    modes=(False, True),
    optimizer="SGD(module.parameters(), 0.1, momentum=0.9)",
)


def outcomes(case):
    return [each.outcome for each in check(case)]


def test_random_modules_do_what_eager_pytorch_does(device):
    counts = Counter()
    for seed in SEEDS[device.device]:
        for verdict in check(generate(seed), device.device):
            assert not verdict.is_failure, f"python -m tests.random_modules --show {seed}: {verdict}"
            counts[verdict.outcome] += 1
    assert counts[AGREES] >= LEAST_AGREEING[device.device] * counts.total(), counts


def test_a_seed_always_gives_the_same_module():
    assert generate(1).source == generate(1).source != generate(2).source


@pytest.mark.parametrize(
    ("fault", "expected"),
    [
        (lambda c, x: c.emit("sin", x), [AGREES, AGREES]),
        (lambda c, x: c.emit("sin", x) * (1 + 1e-10), [WRONG, WRONG]),
        (lambda c, x: c.detached(c.emit("sin", x)), [AGREES, WRONG]),
        (lambda c, x: x.missing, [CRASHED, CRASHED]),
    ],
    ids=["none", "the tenth digit", "gradient", "crash"],
)
def test_a_fault_planted_in_a_rule_is_found(monkeypatch, fault, expected):
    monkeypatch.setitem(RULES, "aten.sin", fault)
    assert outcomes(SMALL) == expected


@pytest.mark.parametrize(
    ("right", "wrong", "reason"),
    [
        ("v3[0]", "v3[0].clone()", "values of result"),
        ("self.b1 += 1", "self.b1 += 2", "values of state"),
        ("v4.sin()", "v4.sin().float()", "shape or type of result"),
    ],
    ids=["a stale view", "a buffer", "a type"],
)
def test_importing_another_module_is_found(monkeypatch, right, wrong, reason):
    other = replace(SMALL, body=tuple(line.replace(right, wrong) for line in SMALL.body))
    program = scheduler.from_torch(other.make(INFERENCE)[0], other.inputs_of(0))
    monkeypatch.setattr(scheduler, "from_torch", lambda *_, **__: program)
    assert check_task(SMALL, INFERENCE)[1:3] == (WRONG, (reason,))


@pytest.mark.parametrize(
    ("message", "change", "expected"),
    [("from_torch: no", 0, REFUSED), ("no", 0, CRASHED), ("from_torch: no", 1, WRONG)],
)
def test_a_refusal_must_be_ours_and_leave_the_module_alone(monkeypatch, message, change, expected):
    def refuse(module, *_, **__):
        module.b1 += change
        raise ValueError(message)

    monkeypatch.setattr(scheduler, "from_torch", refuse)
    assert outcomes(SMALL) == [expected] * 2


def test_what_rounding_decides_is_set_aside(monkeypatch):
    monkeypatch.setitem(RULES, "aten.sin", lambda c, x: c.emit("sin", x) * (1 + 2**-52))
    case = replace(SMALL, body=(*SMALL.body[:-1], "v5 = (v4.sin() * 1e16).cos()"))
    assert check_task(case, INFERENCE).outcome == SET_ASIDE


def test_a_partly_overlapping_write_is_left_out():
    for write, expected in (("v3[:, 0] += v3[:, 1]", True), ("v3[:, 1:] += v3[:, :-1]", False)):
        assert is_defined(replace(SMALL, body=(SMALL.body[0], write, *SMALL.body[1:])), TRAINING) == expected


def test_a_failure_shrinks_to_its_cause(monkeypatch):
    monkeypatch.setitem(RULES, "aten.sin", lambda c, x: c.emit("cos", x))
    case, _ = shrink(SMALL, check_task(SMALL, INFERENCE))
    assert (case.body, case.results) == (("v3 = x2 + self.w0", "v4 = v3[0]", "v5 = v4.sin()"), ("v5",))


def test_the_long_run_outlives_a_worker(monkeypatch, capsys):
    monkeypatch.setattr(survey, "generate", lambda seed: os._exit(3) if seed == 1 else seed)
    monkeypatch.setattr(survey, "check", lambda *_: [survey.Verdict(INFERENCE, AGREES)])
    assert not survey._survey(range(4), 2, "cpu")
    printed = capsys.readouterr().out
    assert "Seed 1, either, crashed: the process ended with status 3" in printed
    assert "4 modules: 3 agrees; 0 set aside; 0 refused; 0 wrong; 1 crashed" in printed
