"""Modules with sparse tensors, against eager PyTorch."""

import numpy as np
import pytest
import torch
from torch import nn
from torch.nn import functional

import scheduler
from tests.support.networks import Function, check_training, plain_sgd, step
from tests.support.plans import normal, ops

pytestmark = pytest.mark.filterwarnings("ignore:Sparse")

DENSE = torch.tensor([[1.0, 0, 2], [0, 0, 0], [0, -3, 4], [5, 0, 6]], dtype=torch.float64)
SHUFFLED = torch.tensor([[3, 0, 2, 0, 3, 2], [2, 2, 1, 0, 0, 2]])  # The same places.
REPEATED = torch.tensor([[3, 0, 2, 0, 3, 3], [2, 2, 1, 0, 0, 2]])
X = torch.tensor(normal(3, 2))


def coo(indices, values, size=(4, 3)):
    return torch.sparse_coo_tensor(indices, values, size)


def module_with(body):
    module = Function(
        body, w=nn.Parameter(torch.tensor(normal(6))), scale=nn.Parameter(torch.tensor(normal(2)))
    )
    compressed = DENSE.to_sparse_csr()
    buffers = {
        "coo": DENSE.to_sparse(),
        "csr": compressed,
        "csc": DENSE.to_sparse_csc(),
        "raw": coo(REPEATED, torch.tensor(normal(6, seed=1))),
        "shuffled": SHUFFLED,
        "repeated": REPEATED.clone(),
        "starts": compressed.crow_indices().clone(),
        "columns": compressed.col_indices().clone(),
    }
    for name, tensor in buffers.items():
        module.register_buffer(name, tensor)
    module.plain = DENSE.to_sparse()
    return module


def assert_same_result(module, **inputs):
    plan = scheduler.compile(scheduler.from_torch(module, inputs))
    np.testing.assert_allclose(
        scheduler.run(plan, inputs)["output"], module(*inputs.values()).detach(), atol=1e-12
    )
    return plan


def products(m, x):
    y = m.coo @ x
    return torch.cat(
        [
            *(torch.sparse.mm(A, x) for A in (m.coo, m.csr, m.csc, m.raw, m.plain)),
            *(product(m.csr, x) for product in (torch.mm, torch.spmm, torch.matmul, torch.Tensor.mm)),
            torch.addmm(m.scale, m.coo, x, beta=0.5, alpha=2),
            torch.sparse.addmm(y, m.csr, x),
            torch.sparse.mm(m.csr, x, "mean"),
            torch.stack([m.coo @ x[:, 0], torch.mv(m.csr, x[:, 1])], 1),
            m.coo.T @ y,
            m.csr.t() @ y,
            m.raw.transpose(0, -1) @ y.relu_(),
            (y.t() @ m.csr).t(),
            functional.linear(x.t(), m.coo).t(),
        ]
    )


def test_the_spellings_of_a_product():
    plan = assert_same_result(module_with(products), x=X)
    assert not {"matmul", "spmv_values", "gather", "take_rows"} & set(ops(plan))


def functions(m, x):
    degrees = torch.sparse.sum(m.raw, 1).to_dense()
    parts = m.raw.coalesce()
    matrices = (
        (2 * m.csr).to(x.device, x.dtype).detach(),
        -m.raw / 3,
        m.coo.float().double(),
        m.coo * degrees[:, None],
        m.coo + m.raw - m.plain,
        m.raw.to_sparse_csr(),
        m.raw.to_dense(),
        DENSE + m.raw,
        coo(parts.indices(), parts.values().exp() / parts._nnz(), parts.shape),
        coo(m.raw._indices().flip(0), m.raw._values().abs(), (3, 4)).t(),
        torch.sparse.softmax(m.raw, 1),
        torch.sparse.softmax(coo(m.shuffled, m.w), 0),
    )
    return torch.cat([A @ x for A in matrices if A.size(0) == 4 and (A.is_sparse or A.dim() == 2)])


def test_functions_of_a_sparse_tensor():
    assert_same_result(module_with(functions), x=X)


def test_the_parts_of_a_constants_transpose():
    def parts(m, x):
        sorted_ones = [m.coo.t().coalesce(), m.raw.T.coalesce(), m.csr.t().to_sparse_coo().coalesce()]
        found = [each for A in sorted_ones for each in (A.values(), A.indices().flatten())]
        return torch.cat([*found, m.csr.t().to_sparse_csr().values(), m.raw.t()._values()]) * x[0, 0]

    assert_same_result(module_with(parts), x=X)


def test_is_coalesced_is_pytorchs():
    def answers(m, x):
        found = [(m.coo / 2).is_coalesced(), torch.sparse.softmax(m.raw, 1).is_coalesced()]
        for A in (
            m.coo,
            m.raw,
            coo(m.shuffled, m.w),
            coo(m.shuffled, m.w).coalesce(),
            coo(m.shuffled[:, :1], m.w[:1]),
        ):
            forms = (
                A,
                A * 2,
                -A,
                A.t(),
                (2 * A).t(),
                A.t().t(),
                A.float(),
                A.clone(),
                A.coalesce(),
            )
            found += [each.is_coalesced() for each in forms]
        return torch.tensor(found) * x[0, 0]

    assert_same_result(module_with(answers), x=X)


WEIGHTED = {
    "fixed": lambda m: m.raw,
    "by rows": lambda m: torch.sparse_csr_tensor(m.starts, m.columns, m.w, (4, 3)),
    "on a buffer's pattern": lambda m: coo(m.coo.indices(), m.coo.values() * m.w.sigmoid()),
    "unsorted and repeated": lambda m: coo(m.repeated, m.w).coalesce(),
    "computed indices": lambda m: coo(
        torch.cat([m.shuffled, torch.arange(3).expand(2, 3)], 1), m.w.repeat(2)[:9]
    ),
    "attention": lambda m: torch.sparse.softmax(coo(m.shuffled, m.w), 1),
}


@pytest.mark.parametrize("name", WEIGHTED)
def test_training_through_edge_weights(name):
    module = module_with(lambda m, x: torch.sparse.mm(WEIGHTED[name](m), x * m.scale).square().sum())
    plan = scheduler.compile(scheduler.from_torch(module, {"x": X}, optimizer=plain_sgd(module)))
    assert ("spmv_values_backward" in ops(plan)) == (name != "fixed")
    np.testing.assert_allclose(scheduler.run(plan, {"x": X})["output"], (loss := module(X)).detach())
    loss.backward()
    plain_sgd(module).step()
    for key in plan.state.keys() & {"w", "scale"}:
        np.testing.assert_allclose(plan.state[key], getattr(module, key).detach())


def test_weights_and_even_indices_may_be_inputs():
    weights = torch.tensor(normal(6))
    plan = assert_same_result(module_with(lambda m, x, w: coo(m.repeated, w) @ x), x=X, w=weights)
    assert "spmv_values" in ops(plan)
    module = Function(lambda m, x, w, edges: coo(edges, w) @ x)
    plan = assert_same_result(module, x=X, w=weights, edges=REPEATED)
    other = scheduler.run(plan, {"x": X, "w": weights, "edges": SHUFFLED})["output"]
    np.testing.assert_allclose(other, module(X, weights, SHUFFLED))


class GraphNetwork(nn.Module):
    def __init__(self, adjacency):
        super().__init__()
        self.adjacency = adjacency  # Not a buffer, since those are compared as dense tensors.
        self.first, self.norm, self.second = nn.Linear(5, 8, bias=False), nn.BatchNorm1d(8), nn.Linear(8, 3)

    def forward(self, x, labels):
        hidden = self.norm(torch.sparse.mm(self.adjacency, self.first(x))).relu_()
        return functional.cross_entropy(self.adjacency @ self.second(hidden), labels)


def test_a_graph_network_trains(device):
    torch.manual_seed(0)
    adjacency = (torch.rand(30, 30) * (torch.rand(30, 30) < 0.2)).double().to_sparse()
    batch = {"x": torch.randn(30, 5).double(), "labels": torch.randint(3, (30,))}
    plan = check_training(device, GraphNetwork(adjacency).double(), [batch] * 3)
    matrices = [command.attributes["matrix"] for command in plan.commands if command.op == "spmv"]
    assert (len(matrices), len(set(matrices))) == (4, 2)


def test_a_train_step_follows_its_graph():
    def loss(m, x):
        return (coo(m.coo.indices(), m.w) @ x + m.csr @ x + coo(m.repeated, m.w) @ x).square().mean()

    ours, theirs = module_with(loss), module_with(loss)
    train, optimizer = scheduler.TrainStep(ours, plain_sgd(ours)), plain_sgd(theirs)
    for width, change in (
        (2, None),
        (3, lambda m: m.repeated.copy_(SHUFFLED)),
        (3, lambda m: m.csr.values().neg_()),
    ):
        for module in (ours, theirs) if change else ():
            change(module)
        x = torch.tensor(normal(3, width))
        np.testing.assert_allclose(train(x), step(theirs, optimizer, {"x": x}))
    assert {"spmv", "spmv_values"} <= set(ops(train.plan))


def test_a_train_step_takes_a_sparse_argument():
    ours, theirs = (module_with(lambda m, x, A: torch.spmm(A, x * m.scale).square().mean()) for _ in range(2))
    train, optimizer, plans = scheduler.TrainStep(ours, plain_sgd(ours)), plain_sgd(theirs), set()
    first = DENSE.to_sparse()
    for graph in (lambda: first, lambda: first, first.neg_, (DENSE + 1).to_sparse_csr):
        A = graph()
        np.testing.assert_allclose(train(X, A), step(theirs, optimizer, {"x": X, "A": A}))
        plans.add(train.plan)
    assert len(plans) == 3


@pytest.mark.parametrize(
    ("body", "message"),
    [
        (lambda m, x: m.coo.sin() @ x, r"sin cannot be imported for a sparse tensor.*test_sparse\.py"),
        (lambda m, x: m.coo.mul_(2) @ x, "mul_ cannot be imported for a sparse tensor"),
        (lambda m, x: torch.cat([m.coo, m.coo]) @ x, "cat cannot be imported for a sparse tensor"),
        (lambda m, x: torch.sparse.mm(m.coo, m.coo.t()), "this form of sparse_mm cannot be imported"),
        (lambda m, x: m.coo @ x.float(), "torch.float64 tensor and a torch.float32 one"),
        (lambda m, x: m.coo @ x.t(), r"as \(4, 3\) and \(2, 3\)"),
        (lambda m, x: x.to_sparse().t() @ x, "entries depend on a dense one's values"),
        (lambda m, x: coo(m.repeated, m.w, (3, 3)) @ x, r"an entry is in row 3, outside the range \[0, 3\)"),
        (lambda m, x: coo(m.shuffled, m.w).coalesce().values(), "indices repeat or are out of order"),
        (lambda m, x: torch.sparse.softmax(coo(m.repeated, m.w), 1) @ x, "indices repeat;"),
        (lambda m, x: x * (m.coo + m.coo).is_coalesced(), "this form of is_coalesced cannot"),
        (lambda m, x: 2 * m.coo, "it returns a sparse tensor"),
    ],
)
def test_what_cannot_be_imported_is_named(body, message):
    with pytest.raises(ValueError, match=message):
        scheduler.from_torch(module_with(body), {"x": X})


def test_a_sparse_parameter_is_constant_or_refused():
    module = Function(lambda m, x: (m.A @ x).sum(), A=nn.Parameter(DENSE.to_sparse()))
    assert_same_result(module, x=X)
    with pytest.raises(ValueError, match="a sparse parameter cannot be trained"):
        scheduler.from_torch(module, {"x": X}, optimizer=plain_sgd(module))
