"""Writes in place, and the tensors that share their memory, against eager PyTorch."""

import copy
from math import inf

import numpy as np
import pytest
import torch
from torch import nn, tensor
from torch.nn import functional as F

import scheduler
from tests.support.networks import Function, as_numpy, assert_same_state, check_training, plain_sgd


def imported(device, module, x):
    plan = device.compile(scheduler.from_torch(module, {"x": x}))
    return lambda: [*map(torch.as_tensor, scheduler.run(plan, as_numpy({"x": x})).values())], plan


def test_dropout_in_evaluation_returns_its_operand(device):
    net = nn.Sequential(nn.Dropout(), nn.ReLU(inplace=True)).eval()
    run, _ = imported(device, Function(lambda m, x: m.net(h := x * 1) + h, net=net), tensor([-1.0, 2]))
    assert run()[0].tolist() == [0, 4]


def test_a_broadcast_view_follows_its_base(device):
    def body(m, x):
        y = x * 1
        z = torch.broadcast_tensors(y[0], y)[0]
        y += 1
        return z

    assert imported(device, Function(body), torch.zeros(2, 2))[0]()[0].tolist() == [[1, 1], [1, 1]]


@pytest.mark.parametrize("copied", [lambda x: x.contiguous(), lambda x: x.reshape(-1).view(x.shape)])
def test_the_examples_strides_decide_what_is_a_copy(device, copied):
    module = Function(lambda m, x: copied(x).add_(1) + x)
    assert (imported(device, module, torch.zeros(2, 3).t())[0]()[0] == 1).all()
    with pytest.warns(RuntimeWarning, match="changes its input 'x' in place"):
        assert (imported(device, module, torch.zeros(3, 2))[0]()[0] == 2).all()


def test_an_example_whose_strides_the_module_cannot_take_is_traced_as_contiguous(device):
    x = torch.arange(6.0).reshape(2, 3).t()
    assert imported(device, Function(lambda m, x: x.view(-1)), x)[0]()[0].tolist() == [0, 3, 1, 4, 2, 5]


VIEWS = {
    "expand": lambda y: y.expand(2, 3, 4)[1],
    "unfold with gaps": lambda y: y.unfold(1, 1, 2),
    "unfold that overlaps": lambda y: y.unfold(1, 2, 1)[:, 1],
    "as_strided": lambda y: y.as_strided((2, 2), (5, 2), 1),
    "einsum": lambda y: torch.einsum("ii->i", y[:, 1:]),
    "meshgrid": lambda y: torch.meshgrid(y[0], y[1], indexing="ij")[1][0],
    "split": lambda y: y.t().split([1, 3])[1],
    "unbind": lambda y: y.unbind(-1)[2],
    "to": lambda y: y.to(y.dtype).type_as(y),
    "t_": lambda y: y[1:].t_().unsqueeze_(0),
    "a copy": lambda y: y.t().flatten(),
    "after a write": lambda y: (y.t() * 1).masked_fill_(y.t() > 0, 2).cumsum_(0).t().view(-1),
}


def through_each_view(x):
    for name, view in VIEWS.items():
        if x.requires_grad and name in ("split", "unbind"):  # Autograd forbids writing their results.
            continue
        y = x * 2
        part = view(y)
        y += 1
        seen = part + 0
        part.mul_(3).add_(x[0, 0])
        yield from (seen, y, part)


def test_a_view_and_its_base_see_each_others_writes(device):
    torch.manual_seed(0)
    x = torch.randn(3, 4, dtype=torch.float64)
    run, _ = imported(device, Function(lambda m, x: [*through_each_view(x)]), x)
    torch.testing.assert_close(run(), [*through_each_view(x)])
    loss = Function(
        lambda m, x: sum(y.sin().sum() for y in through_each_view(x * m.w)), w=nn.Parameter(x.cos())
    )
    check_training(device, loss, [{"x": x}])


def test_a_write_through_an_expanded_view_is_exact(device):
    def body(m, x):
        (y := x * 1).expand(1, 2).fill_(1)
        return y

    assert imported(device, Function(body), tensor([1e8, inf]))[0]()[0].tolist() == [1, 1]


def detached_and_then_trained(m, x):
    y = x * 2
    total = y.detach()
    total += x * m.w
    return (total * y).sum()


def detached_and_then_written(m, x):
    y = x * m.w
    old = y.detach()[1:]
    with torch.no_grad():
        view = y[:2]
    y += 1
    return (y[1:] * old).sum() + view.detach().sum() * y[0]


def written_where_nothing_reads_again(m, x):
    y = x * m.w
    loss = y.sum()
    with torch.no_grad():
        m.total.add_(y)
    return loss * y.detach().add_(1).sum()


@pytest.mark.parametrize(
    "body", [detached_and_then_trained, detached_and_then_written, written_where_nothing_reads_again]
)
def test_a_detached_tensor_shares_values_but_not_gradients(device, body):
    module = Function(body, w=nn.Parameter(tensor([1.0, 2, 3])))
    module.register_buffer("total", torch.zeros(3))
    check_training(device, module.double(), [{"x": tensor([0.5, -1, 2]).double()}] * 2)


@pytest.mark.parametrize(
    "write",
    [
        lambda y: y.detach()[0].add_(1),
        lambda y: y.detach().mul_(2).add_(1),
        torch.no_grad()(lambda y: y.clamp_(min=3)),
        torch.no_grad()(torch.Tensor.t_),
    ],
)
def test_a_write_that_autograd_does_not_see_is_refused_only_on_the_way_to_the_loss(device, write):
    module = Function(lambda m, x: [y := x * m.w, write(y)][0][0].sum(), w=nn.Parameter(torch.ones(2, 2)))
    x = tensor([[1.0, 2], [4, 8]])
    assert imported(device, module, x)[0]() == [module(x)]
    beside = Function(lambda m, x: ((x * m.inner.w).sum(), m.inner(x)), inner=module)
    check = scheduler.compile(scheduler.from_torch(beside, {"x": x}, optimizer=plain_sgd(beside)))
    assert scheduler.run(check, {"x": x})["output.1"] == module(x)  # No gradient goes through it.
    with pytest.raises(ValueError, match=r"that has a gradient\), in the module itself"):
        scheduler.from_torch(module, {"x": x}, optimizer=plain_sgd(module))


def test_a_buffer_that_becomes_a_view_of_a_trained_parameter_is_refused():
    module = Function(lambda m, x: setattr(m, "old", m.w.detach()) or m.w @ x, w=nn.Parameter(torch.ones(2)))
    module.register_buffer("old", torch.zeros(2))
    with pytest.raises(ValueError, match=r"shares no memory\), in old"):
        scheduler.from_torch(module, {"x": torch.ones(2)}, optimizer=plain_sgd(module))


def test_a_write_that_would_reach_a_parameter_on_the_next_call_is_refused():
    def body(m, x):
        m.old.mul_(3)
        m.old = m.w.detach()
        return x + 1

    module = Function(body, w=nn.Parameter(torch.ones(2)), old=nn.Buffer(torch.zeros(2)))
    with pytest.raises(ValueError, match=r"shares no memory\), in old"):
        scheduler.from_torch(module, {"x": torch.ones(2)})


def test_buffers_of_one_name_in_several_layers_are_assigned_apart(device):
    def counter(step, **members):
        def body(m, x):
            m.total, m.last = m.total + step * x, m.total
            return m.inner(m.total) + m.last

        module = Function(body, **members)
        for name in ("total", "last"):
            module.register_buffer(name, torch.zeros(2))
        return module

    module, x = counter(1, inner=counter(10, inner=nn.Identity())), tensor([1.0, 2])
    (run, plan), twin = imported(device, module, x), copy.deepcopy(module)
    for _ in range(3):
        torch.testing.assert_close(run(), [twin(x)])
    scheduler.to_torch(plan, module)
    assert_same_state(module, twin)


def test_an_empty_out_a_mask_as_out_and_a_write_that_does_nothing(device):
    def body(m, x):
        return (
            torch.add(x, x, out=x.new_empty(0)),
            torch.lt(x, 2, out=x > 5),
            F.dropout(x + 1, 0, inplace=True),
        )

    x = tensor([[1.0, 2], [3, 4]])
    torch.testing.assert_close(imported(device, Function(body), x)[0](), [*body(None, x)])


@pytest.mark.parametrize("is_training", [False, True])
def test_filling_a_tensor_by_rows_never_copies_all_of_it(is_training):
    def body(m, x):
        y, row = x.new_zeros(20, 64), x
        for at in range(20):
            y[at] = row = (row * m.w).sin()
            y[at, ::2] += 1
        return (y * y).sum()

    module = Function(body, w=nn.Parameter(torch.ones(64)))
    p = scheduler.from_torch(
        module, {"x": np.ones(64, np.float32)}, optimizer=plain_sgd(module) if is_training else None
    )
    assert sum(command.out.size == 20 * 64 for command in scheduler.compile(p).commands) <= 4
