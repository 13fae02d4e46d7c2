"""Saves plans and pickles into a folder, each beside what it gave. check.py loads them.

This runs on the last release, so `scheduler`, `tests` and `examples` are that release's.
"""

import pickle
import sys
from pathlib import Path

import numpy as np
import torch

import pykernels as pk
import scheduler
from examples import conjugate_gradients, hmm_forward, pagerank, train_digits
from pykernels._dtypes import NUMBERS
from tests.scheduler.test_ops import CASES, differentiated
from tests.support import networks, sparse
from tests.support.programs import RandomProgram

OPTIONS = [{}, {"optimize": False}, {"disable": ["merge.left", "pack"]}, {"max_inplace_grad_add": 0}]


def plans():
    """Each with its name, its inputs, and the relative error that another order of sums may bring."""
    for name in CASES:
        yield f"op {name}", scheduler.compile(differentiated(name, "float64")[0]), {}, 1e-9
    for seed in range(60):
        made = RandomProgram(np.random.default_rng(seed))
        yield f"random {seed}", scheduler.compile(made.p, **OPTIONS[seed % 4]), made.inputs, 1e-9
    yield from imported_models()
    yield from examples()


def imported_models():
    torch.manual_seed(0)
    for name, (build, shape) in networks.NETWORKS.items():
        model, batch = networks.used(networks.classifier(build())), networks.batch(shape)
        inputs = networks.as_numpy(batch)
        for kind, options in ((torch.optim.SGD, {}), (torch.optim.AdamW, {"memory_budget": "1GiB"})):
            step = scheduler.from_torch(model, batch, optimizer=kind(model.parameters(), 0.01))
            yield f"{name} with {kind.__name__}", scheduler.compile(step, **options), inputs, 1e-6
        gradients = scheduler.from_torch(model, batch, optimizer=networks.plain_sgd(model), part="gradients")
        yield f"{name}'s gradients", scheduler.compile(gradients), inputs, 1e-9
        yield (
            f"{name}'s inference",
            scheduler.compile(scheduler.from_torch(model.eval(), batch)),
            inputs,
            1e-9,
        )


def examples():
    rng = np.random.default_rng(0)
    weights, images = train_digits.initial_weights(rng), {"images": rng.random((4, 1, 8, 8), np.float32)}
    training, inference = (
        train_digits.training_program(weights, 4),
        train_digits.evaluation_program(weights, 4),
    )
    batch = images | {"labels": np.arange(4), "rate": np.float32(0.01)}
    yield "digits", scheduler.compile(training), batch, 1e-4
    yield "digits, saving bfloat16", scheduler.compile(training, saved_dtype="bfloat16"), batch, 0.1
    for dtype in ("float16", "bfloat16"):
        yield f"digits in {dtype}", scheduler.compile(scheduler.convert(training, dtype)), batch, 0.1
    in_int8 = scheduler.convert(inference, "int8", calibration=[images])
    yield "digits in int8", scheduler.compile(in_int8), images, 0.02

    solver = conjugate_gradients.solver_program(pk.SparseMatrix(conjugate_gradients.laplacian(6)))
    yield "conjugate gradients", scheduler.compile(solver), {"b": rng.random(36)}, 1e-6
    chain = hmm_forward.forward_program(hmm_forward.random_model(5), 20)
    yield "hidden Markov model", scheduler.compile(chain), {"symbols": rng.integers(8, size=20)}, 1e-9
    yield "PageRank", scheduler.compile(pagerank.pagerank_program(pagerank.random_graph(200))), {}, 1e-6


def outcome(plan, inputs):
    results = scheduler.run(plan, {name: array.copy() for name, array in inputs.items()})
    return [{name: np.array(each) for name, each in group.items()} for group in (results, plan.state)]


def main(folder):
    for name, plan, inputs, tolerance in plans():
        outcome(plan, inputs)  # So that the state is no longer the program's own.
        plan.save(folder / f"{name}.plan")
        record = {"pickle": pickle.dumps(plan), "inputs": inputs, "tolerance": tolerance}
        (folder / f"{name}.outcome").write_bytes(pickle.dumps(record | {"outcome": outcome(plan, inputs)}))

    rng = np.random.default_rng(0)
    for dtype in NUMBERS:
        for number, choice in enumerate([{}, {"specialize": False}, {"threshold": 3}]):
            A = pk.SparseMatrix.from_csr(*sparse.random_csr(rng, dtype, small=True), **choice)
            (folder / f"{dtype} {number}.matrix").write_bytes(pickle.dumps((A, A.dtype, A.to_scipy())))


if __name__ == "__main__":
    main(Path(sys.argv[1]))
