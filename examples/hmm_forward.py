"""The forward algorithm of a hidden Markov model: the likelihood of a whole sequence, in one `run(plan)`."""

import argparse
import time
from typing import Any, NamedTuple

import numpy as np
import scipy.sparse
from numpy.typing import NDArray

import pykernels as pk
import scheduler


class Model(NamedTuple):
    start: NDArray[Any]
    transitions: Any  # Sparse. Row i is where state i goes next.
    emissions: NDArray[Any]  # Row i is what state i emits.


def random_model(states: int, symbols: int = 8, links_each: int = 5) -> Model:
    rng, links_each = np.random.default_rng(0), min(links_each, states)
    targets = np.concatenate([rng.choice(states, links_each, replace=False) for _ in range(states)])
    weights = rng.dirichlet(np.ones(links_each), states).ravel()
    transitions = scipy.sparse.csr_array(
        (weights, targets, np.arange(states + 1) * links_each), (states, states)
    )
    return Model(np.full(states, 1 / states), transitions, rng.dirichlet(np.ones(symbols), states))


def forward_program(model: Model, steps: int) -> scheduler.Program:
    """Its outputs are the log-likelihood of `symbols`, and the distribution of the last state given them."""
    step = pk.SparseMatrix(model.transitions.T, dtype="float64")
    p = scheduler.Program()
    symbols, by_symbol = p.input("symbols", (steps,), "int64"), p.constant(model.emissions.T)
    predicted, belief = p.copy(model.start), p.buffer(model.start.shape, "float64")
    likelihoods = p.buffer((steps,), "float64")  # Of each symbol, given those before it.
    with p.loop(steps) as loop:
        weighted = predicted * p.take_rows(by_symbol, symbols[loop.index])
        likelihood = p.sum(weighted)
        p.div(weighted, likelihood, out=belief)
        p.spmv(step, belief, out=predicted)
        likelihoods[loop.index] = likelihood
    total = p.sum(p.log(likelihoods))
    p.output(
        "log_likelihood", p.where(p.isfinite(total), total, -np.inf)
    )  # An impossible symbol gives 0 / 0.
    p.output("belief", belief)
    return p


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--states", type=int, default=64)
    parser.add_argument("--steps", type=int, default=10_000)
    parser.add_argument("--device", default="cpu", help="cpu or cuda")
    options = parser.parse_args()
    if min(options.states, options.steps) < 1:
        parser.error("--states and --steps must be at least 1")
    model = random_model(options.states)
    try:
        plan = scheduler.compile(forward_program(model, options.steps), options.device)
    except (RuntimeError, ValueError) as error:
        parser.error(str(error))
    symbols = np.random.default_rng(1).integers(model.emissions.shape[1], size=options.steps)
    start = time.perf_counter()
    results = scheduler.run(plan, {"symbols": symbols})
    each = 1e9 * (time.perf_counter() - start) / options.steps
    print(
        f"log-likelihood {results['log_likelihood']:.3f}, likeliest last state {results['belief'].argmax()}"
    )
    print(
        f"{options.steps:,} steps over {options.states:,} states took {each:,.0f} ns each on {plan.device}."
    )


if __name__ == "__main__":
    main()
