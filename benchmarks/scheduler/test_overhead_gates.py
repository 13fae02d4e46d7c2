"""What the scheduler itself costs: to compile a long program, and to run one on tiny data."""

import timeit

import numpy as np
import pytest

import scheduler
from benchmarks.scheduler import long_programs, tiny_programs


def seconds_to_compile(program, rounds):
    return timeit.timeit(lambda: scheduler.compile(program), number=rounds) / rounds


def compile_times(short, long):
    """The short one is timed on both sides of the long one, since a shared machine's speed drifts."""
    before, between, after = map(seconds_to_compile, (short, long, short), (2, 1, 2))
    return (before + after) / 2, between


@pytest.mark.parametrize("family", long_programs.FAMILIES)
def test_compile_time(family, benchmark, report, small):
    programs = [family(commands // 100 if small else commands) for commands in (10_000, 100_000)]
    short, long = benchmark.pedantic(compile_times, programs, rounds=1)
    assert len(programs[0]._editor.commands) >= (100 if small else 10_000) - 5
    if not small:
        report.append(
            f"compile {family.__name__:<14}{short:>6.2f} s for 10,000, and {long / short:.1f} times that"
        )
        assert short < 5
        assert long <= 15 * short


def times_of(pair, small):
    """Ours and NumPy's, taking turns."""
    plan = scheduler.compile(pair.p)
    pair.with_numpy()
    for _ in range(2):
        np.testing.assert_allclose(scheduler.run(plan, pair.inputs)["y"], pair.expected, rtol=1e-3, atol=1e-5)
    contenders, number = (lambda: scheduler.run(plan, pair.inputs), pair.with_numpy), 1 if small else 1000
    rounds = [[timeit.timeit(each, number=number) / number for each in contenders] for _ in range(10)]
    return np.min(rounds, axis=0)


@pytest.mark.parametrize("commands", [12, 102])
def test_run_on_tiny_data(commands, benchmark, report, small):
    pairs = {family.__name__: family(commands) for family in tiny_programs.FAMILIES}
    times = benchmark.pedantic(
        lambda: {name: times_of(pair, small) for name, pair in pairs.items()}, rounds=1
    )
    if not small:
        for name, (ours, numpy) in times.items():
            report.append(
                f"run {commands:>4} {name:<14}{ours * 1e6:>7.2f} us, {numpy / ours:.1f} times NumPy's speed"
            )
        assert min(numpy / ours for ours, numpy in times.values()) >= 3
