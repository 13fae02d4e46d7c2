"""What cannot be imported is named, all at once."""

import copy
import re

import pytest
import torch
from torch import nn

import scheduler
from tests.support.networks import Function, assert_same_state, plain_sgd

X = {"x": torch.ones(2, 4, 4, 4)}


class Reversed(torch.autograd.Function):
    @staticmethod
    def forward(context, x):
        return x.clone()

    @staticmethod
    def backward(context, gradient):
        return -gradient


def refusal(module, **options):
    with pytest.raises(ValueError, match="from_torch") as caught:
        scheduler.from_torch(module, X, **options)
    return str(caught.value)


def test_every_unsupported_op_is_listed_with_each_of_its_places():
    head = Function(lambda m, x: x.cumsum(1).inverse().median(0)[0].nonzero().float().digamma())
    first, second = (nn.FractionalMaxPool2d(1, 4, _random_samples=torch.zeros(2, 4, 2)) for _ in range(2))
    message = refusal(nn.Sequential(first, nn.Conv2d(4, 4, 1), nn.Sequential(nn.ReLU(), second), head))
    assert re.search(r"aten\.fractional_max_pool2d, in 0\b.*; 2\.1\b", message)
    for op in (r"inverse \(it needs aten\.linalg_inv_ex\)", "median", r"nonzero \(the shape .*\)", "digamma"):
        assert re.search(rf"aten\.{op}, in 3 at networks.py:\d+", message)
    assert len(message.splitlines()) == 6


def test_gradients_that_the_graph_does_not_show_are_refused_only_in_training():
    def loss(m, x):
        y = m.layer(x)
        y.register_hook(lambda gradient: 2 * gradient)
        return Reversed.apply(y).sum()

    module = Function(loss, layer=nn.Conv2d(4, 4, 1))
    module.layer.register_full_backward_hook(lambda *_: None)
    module.layer.bias.register_hook(lambda gradient: 0 * gradient)
    message = refusal(module, optimizer=torch.optim.RMSprop(module.parameters()))
    for part in ("Reversed", "backward hook, in layer", "layer.bias", "test_refusals.py:", "RMSprop"):
        assert part in message
    plan = scheduler.compile(scheduler.from_torch(Function(lambda m, x: Reversed.apply(x)), X))
    assert torch.equal(scheduler.run(plan, X)["output"], X["x"])


@pytest.mark.parametrize(
    ("body", "cause"),
    [
        (lambda m, x: x if x.sum() > 0 else -x, "could not trace"),
        (lambda m, x: m.plain.add_(1) + x, "register it as a buffer"),
        (lambda m, x: x * x.data, "use .detach()"),
        (lambda m, x: torch.embedding_bag(x[0, 0], *[torch.arange(2)] * 2), "only PyTorch's gradient"),
        (lambda m, x: x.view(torch.int32), "reads the bits"),
        (lambda m, x: torch.complex(x, x)[1:].mT.sin(), "aten.sin (a tensor is complex64, but must be"),
        (lambda m, x: x.to(torch.uint8), "uint8"),
        (lambda m, x: setattr(m, "plain", m.plain + 1) or x + m.plain, "replacing the attribute"),
        (lambda m, x: torch.add(x, x, out=x.new_empty(3)), "aten.add with out="),
        (lambda m, x: m.kept.squeeze_() * x, "reshaping the buffer in place (use a view of it), in kept"),
        (lambda m, x: None, "returns no tensor"),
    ],
)
def test_other_causes(body, cause):
    assert cause in refusal(Function(body, plain=torch.zeros(4), kept=nn.Buffer(torch.ones(1, 4))))


def test_what_pytorch_would_train_differently_is_refused():
    def loss(m, x):
        with torch.inference_mode():
            target = m.teacher(x)
        return (m.second(m.first(x)) * m.loose + target + m.step).sum()

    module = Function(loss, **{name: nn.Linear(4, 4) for name in ("first", "second", "teacher")})
    module.second.weight = nn.Parameter(module.first.weight.t())
    module.loose = torch.ones((), requires_grad=True)
    module.register_buffer("step", torch.zeros(()))
    optimizer = torch.optim.SGD([*module.parameters(), module.loose], 0.1)
    torch.optim.lr_scheduler.OneCycleLR(optimizer, 1, 10)
    message = refusal(module, optimizer=optimizer)
    for part in ("use no_grad", "in loose", "second.weight", "in step", "cycle_momentum"):
        assert part in message


def test_an_input_that_is_named_as_another_argument_gets_a_warning():
    class Difference(nn.Module):
        def forward(self, a, b):
            return a - b

    with pytest.warns(RuntimeWarning, match="'.' is given as the module's"):
        scheduler.from_torch(Difference(), {"b": X["x"], "a": X["x"]})


def test_bad_arguments():
    layer = nn.Conv2d(4, 4, 1)
    assert "must return the loss first" in refusal(layer, optimizer=plain_sgd(layer))
    assert "no parameter" in refusal(Function(lambda m, x: x.sum()), optimizer=plain_sgd(layer))
    assert "part is 'update'" in refusal(layer, part="update")
    assert "TorchScript" in refusal(torch.jit.script(layer))
    for module, inputs, optimizer, cause in (
        (torch.relu, X, None, "torch.nn.Module"),
        (layer, X["x"], None, "dict of example arrays"),
        (layer, {3: X["x"]}, None, "must be a str"),
        (layer, {"x": 3}, None, "must be an array"),
        (layer, X, "sgd", "torch.optim.SGD"),
    ):
        with pytest.raises(TypeError, match=cause):
            scheduler.from_torch(module, inputs, optimizer=optimizer)


def test_writing_back_to_another_module_or_optimizer_writes_nothing():
    def model(outs):
        return Function(
            lambda m, x: m.net(x).sum(), net=nn.Sequential(nn.Conv2d(4, 4, 1), nn.Conv2d(4, outs, 1))
        )

    module = model(2)
    plan = scheduler.compile(
        scheduler.from_torch(module, X, optimizer=torch.optim.AdamW(module.parameters()))
    )
    for other, cause in (
        (module.net, "has no 'net.0.weight'"),
        (model(3), "in the module"),
        (model(2), "another kind"),
    ):
        before = copy.deepcopy(other)
        with pytest.raises(ValueError, match=cause):
            scheduler.to_torch(plan, other, plain_sgd(other))
        assert_same_state(other, before, 0)
