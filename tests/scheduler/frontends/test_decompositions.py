"""Ops that OpInfo has no entry for, and how decomposed calls meet writes in place and `no_grad`."""

import pytest
import torch
from torch import nn
from torch.nn import functional as F

import scheduler
from scheduler.frontends.aten import DECOMPOSITIONS, RULES
from scheduler.frontends.aten.call import rule
from tests.support.backends import Cpu
from tests.support.networks import Function, check_training

aten = torch.ops.aten
# FFTs, and those whose result's shape, or a number in Python, depends on values.
LEFT_OUT = {"_fft_c2r", "_fft_r2c", "_fft_c2c", "nonzero", "_local_scalar_dense"}
OLD = pytest.mark.xfail(
    torch.__version__ < "2.13",
    reason="older versions may trace it wrongly, and it is refused",
    raises=ValueError,
)


def test_each_core_op_has_a_rule_or_a_decomposition():
    lacking = set()
    for name in torch._C._dispatch_get_all_op_names():
        namespace, _, name = name.partition("::")
        op, _, overload = name.partition(".")
        if namespace != "aten" or overload == "out" or op.startswith("sym_"):  # Tracing works sizes out.
            continue
        function = getattr(getattr(aten, op), overload or "default")
        if function._schema.is_mutable:  # Functionalization turns those into others.
            continue
        names = {f"aten.{op}", f"aten.{op}.{overload or 'default'}"}
        is_theirs = function in torch._decomp.decomposition_table or function._can_decompose()
        if torch.Tag.core in function.tags and not is_theirs and names.isdisjoint({*RULES, *DECOMPOSITIONS}):
            lacking.add(op)
    assert lacking - LEFT_OUT == {"scalar_tensor"}  # It reads no tensor, so it becomes a constant.


def test_an_op_has_only_one_rule():
    with pytest.raises(ValueError, match="twice"):
        rule("add")(lambda c: None)


def gradient_ops(x):
    w, dy, pooled = x[:, :, :3, :2], x[:, :2, :2, :3], x[:, :, :2, :2]
    indices = F.max_pool2d(x, 2, return_indices=True)[1]
    stats = [each.detach() for each in aten.native_group_norm(x, None, None, 2, 4, 16, 2, 1e-5)[1:]]
    rows = [each.detach() for each in aten.native_layer_norm(x, [4], None, None, 1e-5)[1:]]
    return (
        *aten.convolution_backward(dy, x, w, [2], [1, 1], [0, 0], [1, 1], False, [0, 0], 1, [True] * 3),
        aten.avg_pool2d_backward(pooled, x, [3, 3], [2, 2], [1, 1], False, False, None),
        aten._adaptive_avg_pool2d_backward(x[:, :, :3, :2], x),
        aten.max_pool2d_with_indices_backward(pooled, x, [2, 2], [2, 2], [0, 0], [1, 1], False, indices),
        aten.embedding_dense_backward(x[0, 0], torch.tensor([1, 0, 1, 2]), 3, 2, False),
        *aten.native_group_norm_backward(x.sin(), x, *stats, x[0, 0, 0], 2, 4, 16, 2, [True] * 3),
        *aten.native_layer_norm_backward(x.sin(), x, [4], *rows, x[0, 0, 0], x[0, 0, 1], [True] * 3),
    )


def other_core_ops(x):
    vector = x[0, 0, 0].detach()
    return (
        F.fold(x.flatten(2), (5, 5), 2),
        aten._native_batch_norm_legit_no_training(x, vector, None, vector, vector.exp(), 0.1, 1e-5)[0],
        aten._adaptive_avg_pool3d(x, [3, 2, 1]),
        aten.native_dropout(x, 0.5, False)[0],
        aten.reflection_pad3d(x, [1, 0, 2, 1, 0, 3]),
        aten.replication_pad2d(x, [1, 0, 2, 1]),
        torch.scalar_tensor(2.5, dtype=x.dtype) * x,
    )


def writes(x):
    y = x * 2
    copies, same = torch.unbind_copy(y), torch.atleast_1d(y)
    y.diagonal(0, 2, 3).erf_()
    y[1].hypot_(x[0]).lerp_(x[1], 0.25).pow_(2).index_add_(0, torch.tensor([1, 1]), x[0, :2])
    y[y > 1] = -1
    y[:, torch.tensor([0, -1])] += 3
    steps = torch.linspace(0, 1, 4, dtype=x.dtype)
    steps[1:].mul_(x[0, 0, 0, 1:])
    return y, same, *copies, steps


def with_out(x):
    y = x * 2
    row, total = y[1], x.new_empty(4, 4, 4)
    torch.add(y, x, alpha=2, out=y)
    torch.logaddexp(x[0], y[0], out=y[0])
    torch.matmul(x[0], row, out=total)
    return y, row, torch.sum(x, 0, out=x.new_empty(4, 4, 4)), total, torch.polar(torch.ones_like(x), x)


def writes_through_dropout(x):
    y = x * 2
    F.dropout(y, training=False).chunk(2)[1].neg_()
    return [y]


def without_gradient(x):
    with torch.no_grad():
        fixed = torch.logaddexp(x, x.roll(1)).tril_()
    return [fixed * x]


@pytest.mark.parametrize(
    "body", [gradient_ops, other_core_ops, writes, with_out, writes_through_dropout, without_gradient]
)
def test_results_and_gradients(body):
    torch.manual_seed(0)
    x = torch.randn(2, 4, 4, 4, dtype=torch.float64)
    plan = scheduler.compile(scheduler.from_torch(Function(lambda m, x: body(x)), {"x": x}))
    torch.testing.assert_close([*scheduler.run(plan, {"x": x}).values()], [*body(x)])
    if body in (other_core_ops, without_gradient):  # PyTorch would refuse to train through the writes.
        loss = Function(lambda m, x: sum(y.sin().sum() for y in body(x * m.w)), w=nn.Parameter(x.cos()))
        check_training(Cpu(), loss, [{"x": x}])


@pytest.mark.parametrize(
    "make",
    [
        pytest.param(lambda: nn.LSTM(4, 5, 2, batch_first=True, bidirectional=True, proj_size=3), marks=OLD),
        lambda: nn.GRU(4, 3, bias=False, bidirectional=True),
        lambda: nn.RNN(4, 3, 2, nonlinearity="relu"),
        lambda: nn.TransformerEncoderLayer(4, 2, 8, dropout=0, batch_first=True),
    ],
    ids=["lstm", "gru", "rnn", "transformer"],
)
def test_layers_over_sequences(make):
    def loss(m, x):
        return sum(
            (y.cumsum(0).cumsum(1).cumsum(2)).sin().sum() for y in torch.utils._pytree.tree_leaves(m.net(x))
        )

    torch.manual_seed(0)
    check_training(Cpu(), Function(loss, net=make()).double(), [{"x": torch.randn(2, 3, 4).double()}])


@OLD
def test_spectral_norm_iterates_as_it_trains():
    torch.manual_seed(0)
    layer = nn.utils.parametrizations.spectral_norm(nn.Linear(4, 3))
    module = Function(lambda m, x: m.layer(x).sin().sum(), layer=layer).double()
    check_training(Cpu(), module, [{"x": torch.randn(2, 4).double()}] * 3)


def test_as_strided_is_refused_if_an_example_is_not_contiguous():
    with pytest.raises(ValueError, match="not contiguous"):
        scheduler.from_torch(Function(lambda m, x: x.as_strided((2, 2), (1, 2))), {"x": torch.ones(3, 4).t()})
