import importlib
import re
import sys

import numpy as np
import pytest
import scipy.io
import scipy.sparse.linalg
import torch

import pykernels as pk
import scheduler
from examples import conjugate_gradients, convert_digits, hmm_forward, krylov_solvers, pagerank, train_digits
from tests.support.arrays import SCALE, random_values
from tests.support.backends import Cpu
from tests.support.digits import pytorch_loss


@pytest.mark.parametrize("optimize", [True, False])
def test_the_digits_gradients_and_updates_match_pytorchs(device, optimize):
    rng = np.random.default_rng(0)
    weights = train_digits.initial_weights(rng)
    plan = device.compile(train_digits.training_program(weights, batch=8), optimize=optimize)
    w = {
        name: torch.tensor(array, dtype=torch.float64, requires_grad=True) for name, array in weights.items()
    }
    optimizer = torch.optim.SGD(w.values(), lr=0.01, momentum=train_digits.MOMENTUM)
    for step in range(3):
        images, labels = rng.standard_normal((8, 1, 8, 8), np.float32), rng.integers(10, size=8)
        loss = scheduler.run(plan, {"images": images, "labels": labels, "rate": 0.01})["loss"]
        optimizer.zero_grad()
        expected = pytorch_loss(torch.tensor(images).double(), torch.tensor(labels), w)
        expected.backward()
        optimizer.step()
        assert loss == pytest.approx(expected.item(), rel=1e-5)
        for name, tensor in w.items():
            np.testing.assert_allclose(np.array(plan.state[name]), tensor.detach(), atol=1e-5, err_msg=name)
            if step == 0:  # The velocity starts at zero, so it now is the gradient.
                np.testing.assert_allclose(
                    np.array(plan.state[f"{name}.velocity"]), tensor.grad, atol=1e-5, err_msg=name
                )


def test_the_digits_example_reaches_its_accuracy(monkeypatch, capsys):
    monkeypatch.setattr(sys, "argv", ["train_digits.py", "--device", "cpu"])
    train_digits.main()
    assert float(re.search(r"held-out accuracy: ([\d.]+)%", capsys.readouterr().out)[1]) >= 97


@pytest.mark.skipif(SCALE == 1, reason="it trains three times; PYKERNELS_TEST_SCALE=2 runs it")
def test_the_digits_network_keeps_its_accuracy_in_narrow_types():
    found = convert_digits.outcomes("cpu", seed=0)
    exact = found["float32 training"]
    for dtype in ("float16", "bfloat16"):
        assert found[f"{dtype} training"].accuracy >= exact.accuracy - 0.005
        assert found[f"{dtype} training"].arena <= 0.6 * exact.arena
    assert found["int8 inference"].accuracy >= exact.accuracy - 0.01


def test_pagerank_agrees_with_networkx(device, tmp_path, monkeypatch, capsys):
    networkx, rng = pytest.importorskip("networkx"), np.random.default_rng(0)
    weights = rng.standard_normal((60, 60)) * (rng.random((60, 60)) < 0.04)
    scipy.io.mmwrite(path := str(tmp_path / "graph.mtx"), scipy.sparse.coo_array(weights))
    assert not abs(weights).sum(axis=1).all()
    graph = networkx.from_numpy_array(abs(weights), create_using=networkx.DiGraph)
    expected = np.array(list(networkx.pagerank(graph, pagerank.DAMPING, tol=1e-13, max_iter=1000).values()))

    rank, _ = pagerank.converge(device.compile(pagerank.pagerank_program(pagerank.read_graph(path))), "")
    np.testing.assert_allclose(rank, expected, atol=1e-8)
    monkeypatch.setattr(sys, "argv", ["pagerank.py", path, "--device", device.device])
    pagerank.main()
    assert re.search(r"row (\d+)", capsys.readouterr().out)[1] == str(expected.argmax() + 1)


@pytest.mark.parametrize("states", [1, 5, 70])
def test_the_forward_algorithm_agrees_with_hmmlearn(device, states):
    model, symbols = hmm_forward.random_model(states), np.random.default_rng(0).integers(8, size=120)
    results = scheduler.run(device.compile(hmm_forward.forward_program(model, 120)), {"symbols": symbols})
    peer = pytest.importorskip("hmmlearn.hmm").CategoricalHMM(states)
    peer.startprob_, peer.transmat_, peer.emissionprob_ = (
        model.start,
        model.transitions.toarray(),
        model.emissions,
    )
    log_likelihood, posteriors = peer.score_samples(symbols[:, None])
    assert results["log_likelihood"] == pytest.approx(log_likelihood, rel=1e-12)
    np.testing.assert_allclose(results["belief"], posteriors[-1], atol=1e-12)


def test_an_impossible_sequence_has_no_likelihood():
    model = hmm_forward.Model(np.array([1.0, 0]), scipy.sparse.eye_array(2), np.eye(2))
    plan = scheduler.compile(hmm_forward.forward_program(model, 3))
    assert scheduler.run(plan, {"symbols": [0, 1, 0]})["log_likelihood"] == -np.inf


def test_conjugate_gradients_agree_with_scipy(device):
    matrix, b = conjugate_gradients.laplacian(20), np.random.default_rng(0).standard_normal(400)
    plan, steps = device.compile(conjugate_gradients.solver_program(pk.SparseMatrix(matrix))), []
    expected, _ = scipy.sparse.linalg.cg(matrix, b, rtol=conjugate_gradients.TOLERANCE, callback=steps.append)
    x, rounds = conjugate_gradients.solve(plan, b)
    assert rounds == len(steps)
    np.testing.assert_allclose(x, expected, atol=1e-9)
    assert not conjugate_gradients.solve(plan, 0 * b)[0].any()


def test_conjugate_gradients_say_when_they_fail():
    plan = scheduler.compile(conjugate_gradients.solver_program(pk.SparseMatrix([[0.0, 1], [-1, 0]])))
    with pytest.raises(RuntimeError, match="positive definite"):
        conjugate_gradients.solve(plan, np.ones(2))


def solutions(device, name, matrix, bs, M=None, maxiter=200):
    """Ours and SciPy's x, info and rounds, for each right-hand side."""
    matrix = scipy.sparse.csr_array(matrix)
    M = scipy.sparse.eye_array(matrix.shape[0], dtype=matrix.dtype) if M is None else M
    options = {"maxiter": maxiter} | ({"restart": 4} if name == "gmres" else {})
    plan = device.compile(getattr(krylov_solvers, name)(*map(pk.SparseMatrix, (matrix, M)), **options))
    for b in np.array(bs, matrix.dtype):
        steps = []
        with np.errstate(all="ignore"):
            if name == "gmres":  # SciPy would apply M on the left.
                u, info = scipy.sparse.linalg.gmres(
                    matrix @ M, b, callback=steps.append, callback_type="x", **options
                )
                x = M @ u
            else:
                x, info = getattr(scipy.sparse.linalg, name)(matrix, b, M=M, callback=steps.append, **options)
        found = scheduler.run(plan, {"b": b})
        np.testing.assert_allclose(found["x"], x, atol=1e-8)
        assert (found["info"], found["rounds"]) == (info, len(steps))
        yield info, len(steps)


def test_the_gradient_through_gmres():
    matrix, b = krylov_solvers.convection_diffusion(4, 0.3), np.random.default_rng(0).standard_normal(16)
    p = krylov_solvers.gmres(pk.SparseMatrix(matrix), pk.SparseMatrix(np.eye(16)), rtol=1e-8, maxiter=2)
    x = p._editor.outputs["x"][0]
    p.output("g", p.gradients(x @ x, [scheduler.View(p._editor.named["b"])])[0])
    found, inverse = scheduler.run(scheduler.compile(p), {"b": b}), np.linalg.inv(matrix.toarray())
    np.testing.assert_allclose(found["g"], 2 * inverse.T @ inverse @ b)


@pytest.mark.parametrize(
    ("name", "wind"),
    [
        ("cg", 0),
        ("cg", 0.2j),
        ("bicgstab", 0.3),
        ("bicgstab", 0.3 + 0.1j),
        ("gmres", 0.3),
        ("gmres", 0.3 + 0.1j),
    ],
)
def test_krylov_solvers_take_scipys_steps(device, name, wind):
    rng = np.random.default_rng(0)
    matrix = krylov_solvers.convection_diffusion(5, wind) + scipy.sparse.diags_array(3 * rng.random(25))
    jacobi, b = scipy.sparse.diags_array(1 / matrix.diagonal()), random_values(rng, 25, matrix.dtype)
    converged, at_once = solutions(device, name, matrix, [b, 0 * b], jacobi)
    assert (converged[0], converged[1] > 1, at_once) == (0, True, (0, 0))


@pytest.mark.parametrize("dtype", [float, complex])
@pytest.mark.parametrize(
    ("name", "matrix", "b", "end"),
    [
        ("cg", np.diag([1, -1]), [1, 1], (3, 3)),  # It divides by zero, and goes on with NaN.
        ("cg", np.diag([1, 2, 3, 4, 5]), [1] * 5, (3, 3)),
        ("bicgstab", np.diag([2, 2]), [1, 3], (0, 0)),  # Half a round solves it.
        ("bicgstab", [[0, 1], [-1, 0]], [1, 1], (-11, 0)),
        ("bicgstab", [[1, 0, 1], [1, 1, 0], [0, 1, 1]], [1, 0, 0], (-10, 1)),
        ("gmres", np.diag([2, 2, 3]), [1, 1, 0], (0, 1)),  # The basis ends with the solution in it.
        ("gmres", np.diag([1, 0]), [0, 1], (3, 1)),
        ("gmres", [[0, 1, 0], [0, 0, 0], [0, 0, 1]], [0, 1, 0], (3, 1)),
        ("gmres", np.roll(np.eye(8), 1, 0), np.eye(8)[0], (3, 3)),  # No round makes any progress.
    ],
)
def test_krylov_solvers_end_as_scipys_do(name, matrix, b, end, dtype):
    assert list(solutions(Cpu(), name, np.array(matrix, dtype), [b], maxiter=3)) == [end]


@pytest.mark.parametrize(
    ("example", "pattern"),
    [
        (hmm_forward, r"log-likelihood -2\d{4}\."),
        (conjugate_gradients, r"relative residual: \d\.\de-06"),
        (krylov_solvers, r"(.*info 0 .*\de-06\n){4}"),
    ],
)
def test_the_sparse_examples_run_as_programs(example, pattern, monkeypatch, capsys):
    monkeypatch.setattr(sys, "argv", ["example.py"])
    example.main()
    assert re.search(pattern, capsys.readouterr().out)


def test_descent_through_a_wave_recovers_its_speed(tmp_path, monkeypatch, capsys):
    picture = tmp_path / "speed.png"
    options = ["--size", "32", "--iterations", "30", "--memory-budget", "1MiB", "--picture", str(picture)]
    monkeypatch.setattr(sys, "argv", ["wave_speed.py", *options])
    pytest.importorskip("matplotlib")
    importlib.import_module("examples.wave_speed").main()
    assert int(re.search(r"(\d+)% is left", capsys.readouterr().out)[1]) < 25
    assert picture.read_bytes().startswith(b"\x89PNG")
