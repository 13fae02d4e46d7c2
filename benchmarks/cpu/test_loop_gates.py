"""Loops: sparse products that are repeated, and the gradient of a simulation."""

import time
from functools import partial

import numpy as np
import pytest
import scipy.sparse.linalg
from hmmlearn.hmm import CategoricalHMM

import pykernels as pk
import scheduler
from benchmarks import contest, work
from benchmarks.contest import OURS, Case
from benchmarks.cpu import spmv_cases, wave_cases
from examples import conjugate_gradients, hmm_forward

STAGED = ("5x5", "Ragusa16", "ash219", "west0479")


@pytest.fixture
def race(benchmark, report, small, machine_limits):
    """Each peer's time over ours, for each case. There are none when nothing is timed."""

    def ratios(cases, rounds=contest.ROUNDS):
        if small:
            assert benchmark(lambda: [contest.check(case) for case in cases])
            return []
        outcomes = benchmark.pedantic(lambda: [contest.compete(case, rounds) for case in cases], rounds=1)
        found = [
            {peer: time / each.seconds[OURS] for peer, time in each.seconds.items() if peer != OURS}
            for each in outcomes
        ]
        for outcome, by_peer in zip(outcomes, found, strict=True):
            against = ", ".join(f"{ratio:.2f} times {peer}" for peer, ratio in by_peer.items())
            report.append(f"{outcome.name:<36}{outcome.seconds[OURS] * 1e3:>10.3f} ms: {against}")
        return found

    return ratios


def hmm_case(states, steps):
    model = hmm_forward.random_model(states)
    symbols = np.random.default_rng(1).integers(model.emissions.shape[1], size=steps)
    plan = scheduler.compile(hmm_forward.forward_program(model, steps))
    step, by_symbol = model.transitions.T.tocsr(), model.emissions.T.copy()

    def with_scipy():
        predicted, likelihoods = model.start.copy(), np.empty(steps)
        for at, symbol in enumerate(symbols.tolist()):
            predicted *= by_symbol[symbol]
            likelihoods[at] = total = predicted.sum()
            predicted /= total
            predicted = step @ predicted
        return np.log(likelihoods).sum()

    peer = CategoricalHMM(states, implementation="scaling")  # Several times as fast as its default.
    peer.startprob_, peer.transmat_, peer.emissionprob_ = (
        model.start,
        model.transitions.toarray(),
        model.emissions,
    )
    return Case(
        f"HMM, {states} states",
        lambda: scheduler.run(plan, {"symbols": symbols})["log_likelihood"],
        {"SciPy": with_scipy, "hmmlearn": partial(peer.score, symbols[:, None])},
        work=0,
        tolerance=1e-9,
    )


@pytest.mark.parametrize(("states", "floor"), [(5, 30), (64, 15), (1000, 3)])
def test_hmm(race, small, states, floor):
    for ratios in race([hmm_case(states, 10 if small else 10_000)], rounds=2 if states > 100 else 10):
        assert ratios["SciPy"] >= floor
        assert ratios["hmmlearn"] > 1


def repeated(matrix, specialize, rounds):
    """As many products as a loop has rounds."""
    A, p = pk.SparseMatrix(matrix, specialize=specialize), scheduler.Program()
    x, y = p.input("x", A.shape[1], A.dtype), p.buffer(A.shape[0], A.dtype)
    with p.loop(rounds):
        p.spmv(A, x, out=y)
    p.output("y", y)
    plan, inputs = (
        scheduler.compile(p),
        {"x": np.random.default_rng(0).standard_normal(x.shape).astype(A.dtype)},
    )
    return lambda: scheduler.run(plan, inputs)["y"]


def against_plain_rows(matrices, specialize, small):
    for name, matrix in matrices:
        rounds = 100 if small or matrix.nnz > 10**4 else 2000
        calls = [repeated(matrix, each, 2 if matrix.nnz > 10**6 else rounds) for each in (specialize, False)]
        yield Case(f"{name}, specialize={specialize}", calls[0], {"plain CSR": calls[1]}, work=0)


def test_generated_code(race, small, pytestconfig):
    chosen = [each for each in work.small_matrices(pytestconfig.getoption("matrices")) if each[0] in STAGED]
    if found := race(against_plain_rows(chosen, True, small)):
        assert contest.geometric_mean(ratios["plain CSR"] for ratios in found) >= 1.5


def test_auto_does_not_lose(race, small, pytestconfig):
    matrices = work.matrices(small, pytestconfig.getoption("matrices"))
    for ratios in race(against_plain_rows(matrices, "auto", small)):
        assert ratios["plain CSR"] >= 0.9  # The same kernel against itself can fall this low.


def test_a_million_rows(race, small):
    cases = [spmv_cases.case(name, matrix) for name, matrix in work.large_matrices(small)]
    for ratios, floor in zip(race(cases), (2.5, 1.8), strict=False):
        assert ratios["SciPy"] >= floor


def test_conjugate_gradients(race, small):
    matrix = scipy.sparse.csr_array(conjugate_gradients.laplacian(30 if small else 1000))
    plan, b = (
        scheduler.compile(conjugate_gradients.solver_program(pk.SparseMatrix(matrix))),
        np.ones(matrix.shape[0]),
    )
    peers = {"SciPy": lambda: scipy.sparse.linalg.cg(matrix, b, rtol=conjugate_gradients.TOLERANCE)[0]}
    case = Case("conjugate gradients", lambda: conjugate_gradients.solve(plan, b)[0], peers, work=0)
    for ratios in race([case], rounds=2):
        assert ratios["SciPy"] >= 2


def wave_size(small):
    """The cells along a side, and the time steps."""
    return (16, 200) if small else (256, 1000)


def wave_gradient(form, small, **options):
    size, steps = wave_size(small)
    plan, given = scheduler.compile(wave_cases.program(form, size, steps), **options), wave_cases.inputs(size)
    return lambda: scheduler.run(plan, given)["gradient"]


@pytest.mark.parametrize("form", wave_cases.FORMS)
def test_a_waves_gradient_compiles_quickly_and_is_right(benchmark, report, small, form):
    (size, steps), start = wave_size(small), time.perf_counter()
    gradient = benchmark.pedantic(wave_gradient, (form, small), rounds=1)
    seconds = time.perf_counter() - start
    plan = scheduler.compile(wave_cases.program(form, size, steps, "float64"))
    given, direction = wave_cases.inputs(size, "float64"), np.random.default_rng(1).random((size, size))
    nudged = (given | {"speed": given["speed"] + step * direction} for step in (1e-7, -1e-7))
    above, below = (scheduler.run(plan, each)["energy"] for each in nudged)
    exact = scheduler.run(plan, given)["gradient"]
    assert np.sum(exact * direction) == pytest.approx((above - below) / 2e-7, rel=1e-5)
    np.testing.assert_allclose(gradient(), exact, atol=1e-3 * np.abs(exact).max())
    if not small:
        report.append(f"the gradient of a wave ({form}) is built and compiled in {seconds:.2f} s")
        assert seconds < 2


@pytest.mark.parametrize("form", wave_cases.FORMS)
def test_a_waves_gradient_against_jax(race, small, form):
    jax, (size, steps) = pytest.importorskip("jax"), wave_size(small)
    peers = wave_cases.with_jax(jax, form, steps, wave_cases.inputs(size))
    peers = dict([peers.popitem()]) if small else peers  # Each takes a second to compile.
    for ratios in race(
        [Case(f"wave's gradient, {form}", wave_gradient(form, small), peers, work=0)], rounds=5
    ):
        assert min(ratios.values()) >= 1.5


@pytest.mark.parametrize("form", wave_cases.FORMS)
def test_a_waves_gradient_in_a_budget(race, small, form):
    lean = wave_gradient(form, small, memory_budget=100 * wave_size(small)[0] ** 2 * 4)
    case = Case(f"in 100 fields, {form}", lean, {"no budget": wave_gradient(form, small)}, work=0)
    for ratios in race([case], rounds=5):
        assert 1 / ratios["no budget"] <= 1.6
